//! The owner's side: its regions, and the sends and receives that it starts for its peers.

use std::collections::{HashMap, VecDeque};
use std::mem;

use rustc_hash::FxHashMap;

use crate::engine::accesses::Admitted;
use crate::engine::env::Env;
use crate::engine::receives::{Addressed, Receives, notify, reject_claimed, waiting_messages};
use crate::engine::requests::{Orphan, Outcome, RequestId, Stage};
use crate::engine::sends::{Params, Purpose, Sends};
use crate::error::{Error, ErrorKind, Result};
use crate::log;
use crate::memory::{BufferRef, Located};
use crate::os::Span;
use crate::protocol::{Access, Envelope, Frame, PeerId, Refusal, RegionSecret, Role};

/// A context at which this many messages wait refuses accesses that notify. No credit bounds notifications.
const MAX_WAITING_MESSAGES: usize = 1 << 20;

/// The memory of a region.
pub(in crate::engine) struct Exposed {
    pub secret: RegionSecret,
    pub span: Span,
    pub is_on_host: bool,
    pub is_writable: bool,
}

struct Region {
    exposed: Exposed,
    /// How many jobs there are in it.
    jobs: usize,
    is_closing: bool,
}

/// An access that has passed its checks. Its region's memory stays valid until the job has ended.
pub(in crate::engine) struct Job {
    peer: PeerId,
    admitted: Admitted,
    region: RequestId,
    /// Its bytes in the region, or with a layout, their extent.
    span: Span,
    is_on_host: bool,
    /// For a put, the request that has claimed its message.
    claimed: Option<RequestId>,
}

impl Job {
    pub fn buffer(&self) -> (BufferRef<'_>, Role) {
        let layout = self.admitted.layout.as_ref().filter(|layout| layout.pieces().count() > 1);
        let buffer = BufferRef::unknown(self.span.address, self.span.len);
        let role = if self.admitted.access.is_put { Role::Recv } else { Role::Send };
        (BufferRef { layout, known_host: self.is_on_host, ..buffer }, role)
    }
}

type StartThread = Box<dyn Fn() -> Result<()> + Send>;

/// A region is a request, which a cancel closes. It finishes once its last job has ended.
#[derive(Default)]
pub(in crate::engine) struct Regions {
    all: FxHashMap<RequestId, Region>,
    /// Those that are not closing. Peers choose what is looked up, so the hash is keyed.
    by_secret: HashMap<RegionSecret, RequestId>,
    /// By the send or receive that moves their bytes.
    running: FxHashMap<RequestId, Job>,
    /// Jobs whose buffers take driver calls that may wait. A thread makes those outside the lock.
    deferred: VecDeque<Job>,
    has_thread: bool,
    was_accessed: bool,
    start_thread: Option<StartThread>,
}

impl Regions {
    /// The thread that `start_thread` starts has to [`start`](Self::start) each [deferred](Self::next_deferred) job.
    pub fn expose(&mut self, env: &mut Env, exposed: Exposed, start_thread: StartThread) -> RequestId {
        let id = env.requests.insert(None, |_| Stage::Exposing);
        self.by_secret.insert(exposed.secret, id);
        self.all.insert(id, Region { exposed, jobs: 0, is_closing: false });
        self.start_thread = Some(start_thread);
        id
    }

    /// Refuses new accesses, and takes back the replies that their gets have not matched.
    pub fn close(&mut self, env: &mut Env, sends: &mut Sends, id: RequestId) {
        let Some(region) = self.all.get_mut(&id) else { return };
        region.is_closing = true;
        self.by_secret.remove(&region.exposed.secret);
        for (request, _) in self.running.iter().filter(|(_, job)| job.region == id) {
            sends.cancel(env, *request, Error::cancelled());
        }
        self.finish_if_unused(env, id);
    }

    pub fn is_serving(&self) -> bool {
        !self.running.is_empty()
    }

    /// Whether an access has begun or ended since the last call.
    pub fn take_activity(&mut self) -> bool {
        mem::take(&mut self.was_accessed)
    }

    /// Acts on a get, or on a put and its message.
    pub fn on_access(
        &mut self,
        (env, sends, receives): (&mut Env, &mut Sends, &mut Receives),
        peer: PeerId,
        admitted: Admitted,
        message: Option<Addressed>,
    ) {
        let is_closing = env.peers[peer].closing.is_some();
        let (region, span) = match if is_closing { Err(Refusal::Closing) } else { self.check(receives, &admitted) } {
            Ok(found) => found,
            Err(refusal) => {
                // The answer goes first, so that a put fails with its cause.
                answer(env, peer, &admitted, Some(refusal));
                return message.into_iter().for_each(|message| message.reject(env));
            }
        };
        let claimed = match message.map(|message| message.claim(receives, env)) {
            Some(None) => return answer(env, peer, &admitted, Some(Refusal::Failed)),
            claimed => claimed.flatten(),
        };
        let entry = self.all.get_mut(&region).expect("it has been checked");
        entry.jobs += 1;
        self.was_accessed = true;
        let job = Job { peer, admitted, region, span, is_on_host: entry.exposed.is_on_host, claimed };
        match locate_at_once(env, job.buffer().0).transpose() {
            Some(located) => self.start((env, sends, receives), job, located),
            None => self.defer((env, sends, receives), job),
        }
    }

    /// The region that an access names, and its bytes there.
    fn check(&self, receives: &Receives, admitted: &Admitted) -> Result<(RequestId, Span), Refusal> {
        let Access { secret, is_put, offset, len, notifies, .. } = admitted.access;
        let id = *self.by_secret.get(&secret).ok_or(Refusal::NoRegion)?;
        let Exposed { span, is_writable, .. } = self.all[&id].exposed;
        if is_put && !is_writable {
            return Err(Refusal::ReadOnly);
        }
        if notifies && waiting_messages(receives) >= MAX_WAITING_MESSAGES {
            return Err(Refusal::TooManyNotifications);
        }
        let extent = admitted.layout.as_ref().map_or(0..len, |layout| layout.extent());
        Ok((id, span.get(offset + extent.start, extent.len()).ok_or(Refusal::OutOfBounds)?))
    }

    fn defer(&mut self, parts: (&mut Env, &mut Sends, &mut Receives), job: Job) {
        if !self.has_thread
            && let Err(error) = self.start_thread.as_ref().expect("a region has been exposed")()
        {
            return self.start(parts, job, Err(error));
        }
        self.has_thread = true;
        self.deferred.push_back(job);
    }

    /// After `None` the thread has to end.
    pub fn next_deferred(&mut self) -> Option<Job> {
        self.has_thread = !self.deferred.is_empty();
        self.deferred.pop_front()
    }

    /// Starts a job's send or receive, as an orphan. [`on_finished`](Self::on_finished) has to hear of its end.
    pub fn start(
        &mut self,
        (env, sends, receives): (&mut Env, &mut Sends, &mut Receives),
        job: Job,
        buffer: Result<Located>,
    ) {
        let Admitted { id, access: Access { tag, word, .. }, .. } = job.admitted;
        let started = match (job.claimed, buffer) {
            (None, buffer) => {
                let params = Params { tag, word, ..Params::for_access(Purpose::Reply(id)) };
                buffer.and_then(|buffer| sends.post(env, job.peer, buffer, &params))
            }
            (Some(claimed), Ok(buffer)) => {
                receives.receive_claimed(env, claimed, buffer);
                Ok(claimed)
            }
            (Some(claimed), Err(error)) => {
                reject_claimed(receives, env, claimed, error);
                Ok(claimed)
            }
        };
        match started {
            Ok(request) => {
                env.requests.orphan(request, Orphan { _memory: None, owner: None });
                self.running.insert(request, job);
            }
            Err(error) => self.end(env, receives, job, Some(error)),
        }
    }

    /// Acts on the end of an orphan, if that was a job's.
    pub fn on_finished(&mut self, env: &mut Env, receives: &mut Receives, request: RequestId, error: Option<Error>) {
        if let Some(job) = self.running.remove(&request) {
            self.end(env, receives, job, error);
        }
    }

    fn end(&mut self, env: &mut Env, receives: &mut Receives, job: Job, error: Option<Error>) {
        let Job { peer, admitted, region, .. } = job;
        let Access { len, notifies, tag, word, .. } = admitted.access;
        let entry = self.all.get_mut(&region).expect("a region outlasts its jobs");
        entry.jobs -= 1;
        self.was_accessed = true;
        let refusal = match error {
            None => None,
            Some(error) if error.kind() == ErrorKind::Cancelled && entry.is_closing => Some(Refusal::NoRegion),
            Some(error) if error.kind() == ErrorKind::Closed => Some(Refusal::Closing),
            Some(error) => {
                // The peer's own failures, cancels and death are reported elsewhere.
                if error.peer().is_none() && error.kind() != ErrorKind::Cancelled {
                    log::warn!(peer = peer.serial(), %error, "cannot serve a get or put");
                }
                Some(Refusal::Failed)
            }
        };
        if refusal.is_none() {
            env.resources.counters.served.add(len);
            if notifies && env.peers.live(peer).is_ok() {
                notify(receives, env, Envelope { peer, tag, word, len: 0 });
            }
        }
        answer(env, peer, &admitted, refusal);
        self.finish_if_unused(env, region);
    }

    fn finish_if_unused(&mut self, env: &mut Env, id: RequestId) {
        if self.all[&id].is_closing && self.all[&id].jobs == 0 {
            self.all.remove(&id);
            env.conclude(id, Outcome { report: None, error: Some(Error::cancelled()) }, None);
        }
    }
}

fn answer(env: &mut Env, to: PeerId, admitted: &Admitted, refusal: Option<Refusal>) {
    if let Some(peer) = env.peers.get_mut(to) {
        peer.incoming_accesses.on_served(admitted);
        peer.connection.send(Frame::Served { id: admitted.id, refusal });
    }
}

/// Locates a job's buffer, unless that takes a driver call that may wait.
fn locate_at_once(env: &mut Env, buffer: BufferRef) -> Result<Option<Located>> {
    if buffer.known_host || buffer.span.len == 0 {
        return Ok(Some(Located::on_host(&buffer)));
    }
    if env.resources.bounces_new_transfers() {
        return Ok(None);
    }
    let gpus = &mut env.resources.gpus;
    let located = Located::find(buffer, gpus, None)?;
    let is_ordered = |gpu| gpus.is_synchronized(gpu, located.legacy_buffer_id(), buffer.span.address);
    Ok(located.gpu().is_none_or(is_ordered).then_some(located))
}
