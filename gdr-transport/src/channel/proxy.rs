//! The thread that serves a context's channels. It makes no CUDA call, and shares no lock with code that does.
//!
//! For that it has a context of its own, whose buffers are host memory or registered ahead. Over it each channel has a
//! *session*: the messages with its tags, which end with a goodbye from each side. On one host a session only tells when
//! the peer has gone.

use std::hash::{BuildHasher, RandomState};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::mpsc::{Receiver, Sender, channel};
use std::sync::{Arc, Weak};
use std::task::{Wake, Waker};
use std::thread::{self, JoinHandle, Thread};
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use super::closing;
use super::end::{End, is_tracing};
use super::session::Session;
use crate::config::{Settings, Size};
use crate::context::Context;
use crate::cuda::wait_for_background;
use crate::engine::{LOCK_PATIENCE, PeerName, Undelivered};
use crate::error::{Error, ErrorKind, Result};
use crate::gdr::RegisteredAllocator;
use crate::gpu::DriverGuard;
use crate::gpu::mailbox::Side;
use crate::memory::Placed;
use crate::os;
use crate::protocol::PeerId;
use crate::report::Counters;
use crate::route::{Allowed, Path};

const SHORTEST_NAP: Duration = Duration::from_micros(50);
const LONGEST_NAP: Duration = Duration::from_millis(1);
/// How often the proxy checks whether steps that need nothing of it have passed.
const RETIRING_INTERVAL: Duration = Duration::from_millis(10);

pub(crate) struct Proxy {
    pub(super) context: Context,
    /// Only the threads that open channels take this lock, since it is held across CUDA calls.
    pub(super) allocator: Mutex<RegisteredAllocator>,
    totals: Arc<Mutex<Counters>>,
    ends: Mutex<Vec<Weak<End>>>,
    salts: RandomState,
    sessions: Sender<Session>,
    stop: Arc<AtomicBool>,
    thread: Option<JoinHandle<()>>,
    _guard: DriverGuard,
}

impl Proxy {
    pub fn start(settings: &Settings) -> Result<Self> {
        // Each channel has chosen its path when it opens. Only whether it may fall back to staging is left to the engine.
        let may_stage = settings.paths.contains(Path::Staged);
        let paths = if may_stage { Allowed::all() } else { Allowed::from_iter([Path::Gdr, Path::Host]) };
        let context = Context::hidden(Settings { paths, gdr_min_size: Size(0), ..settings.clone() })?;
        let engine = context.engine();
        let allocator = Mutex::new(RegisteredAllocator::new(Arc::clone(engine.settings()), Arc::clone(engine.nics())));
        let _guard = engine.guard_driver()?;
        let ((sessions, inbox), stop) = (channel(), Arc::<AtomicBool>::default());
        let serve = {
            let (stop, spin_time) = (Arc::clone(&stop), settings.spin_time);
            move || serve(&inbox, &stop, spin_time)
        };
        let thread = os::spawn("gdrt-proxy", serve);
        let thread = Some(thread.map_err(Error::system("start the channels' thread"))?);
        let (totals, ends) = Default::default();
        Ok(Self { context, allocator, totals, ends, salts: RandomState::new(), sessions, stop, thread, _guard })
    }

    pub(super) fn add_end(&self, side: Side, peer: PeerName, tag: u64, buffer: &Placed) -> Result<Arc<End>> {
        let mut ends = self.ends.lock();
        ends.retain(|end| end.strong_count() > 0);
        let mut alike =
            ends.iter().filter_map(Weak::upgrade).filter(|it| (it.side, it.peer.id, it.tag) == (side, peer.id, tag));
        if alike.any(|end| end.state.lock().is_opening) {
            let text = format!(
                "another channel in this direction with {peer} and tag {tag} has not matched yet, and the two could be \
                 mixed up; wait for it, or take another tag"
            );
            return Err(Error::new(ErrorKind::InvalidArgument, text).about(peer.id));
        }
        let (remote_peer, state) = Default::default();
        let (totals, proxy) = (Arc::clone(&self.totals), self.thread().clone());
        let (len, has_layout) = (buffer.view().len(), buffer.layout.is_some());
        let end = Arc::new(End { side, peer, tag, len, has_layout, remote_peer, totals, state, proxy });
        end.state.lock().is_opening = true;
        ends.push(Arc::downgrade(&end));
        Ok(end)
    }

    /// Two contexts may have several connections, whose channels all use the one between their proxies. Each mixes its
    /// salt into the tags that it receives hellos with.
    pub(super) fn salt(&self, peer: PeerId) -> u64 {
        self.salts.hash_one(peer)
    }

    pub(super) fn adopt(&self, session: Session) {
        self.sessions.send(session).unwrap_or_else(|_| unreachable!("the thread runs until the proxy is dropped"));
        self.thread().unpark();
    }

    /// The messages that the context's channels have moved so far.
    pub fn counters(&self) -> Counters {
        self.ends().iter().for_each(|end| end.count_steps());
        self.totals.lock().clone()
    }

    /// What `explain` says of the channels with `peer`.
    pub fn describe(&self, peer: PeerId) -> Vec<String> {
        self.ends().iter().filter(|end| end.peer.id == peer).filter_map(|end| end.describe()).collect()
    }

    /// Closes the channels with `peer`, or with `None`, all of them and the proxy's context.
    pub fn close(&self, peer: Option<PeerId>) -> Result<()> {
        let mut ends = self.ends();
        ends.retain(|end| peer.is_none_or(|peer| peer == end.peer.id));
        let delivered = closing::close(&ends, self.context.engine());
        if peer.is_none() {
            // Only goodbyes can be unconfirmed now, and those are no loss.
            _ = self.context.close();
        }
        delivered
    }

    fn ends(&self) -> Vec<Arc<End>> {
        self.ends.lock().iter().filter_map(Weak::upgrade).collect()
    }

    fn thread(&self) -> &Thread {
        self.thread.as_ref().expect("taken on drop").thread()
    }
}

impl Undelivered for Proxy {
    fn may_hold_any(&self) -> bool {
        self.context.engine().check_process().is_ok() && self.ends.try_lock().is_none_or(|ends| !ends.is_empty())
    }

    fn deliver(&self) {
        if self.context.engine().check_process().is_ok() && self.ends.try_lock_for(LOCK_PATIENCE).is_some() {
            closing::pass_on_at_exit(&self.ends(), self.context.engine());
        }
    }
}

impl Drop for Proxy {
    fn drop(&mut self) {
        let thread = self.thread.take().expect("dropped once");
        if self.context.engine().check_process().is_err() {
            return std::mem::forget(thread);
        }
        self.stop.store(true, Relaxed);
        thread.thread().unpark();
        _ = thread.join();
        // The last sessions' rooms are being freed, and the program may reset its CUDA context next.
        if self.allocator.get_mut().has_allocated() && !os::is_library_thread() {
            wait_for_background();
        }
    }
}

struct Unpark(Thread);

impl Wake for Unpark {
    fn wake(self: Arc<Self>) {
        self.0.unpark();
    }
}

fn serve(inbox: &Receiver<Session>, stop: &AtomicBool, spin_time: Duration) {
    let waker = Waker::from(Arc::new(Unpark(thread::current())));
    let (mut sessions, mut last_work) = (Vec::<Session>::new(), Instant::now());
    while !stop.load(Relaxed) {
        sessions.extend(inbox.try_iter());
        // Looked at first: a step that passes after this is still seen by the round below, or by the next.
        let any_queued = sessions.iter().filter(|session| !session.end.retire()).count() > 0;
        // The trace has a line for each replay too, and nothing tells when a graph has run.
        let traces_graphs = is_tracing() && sessions.iter().any(|session| session.end.state.lock().graphs > 0);
        if is_tracing() {
            sessions.iter().for_each(|session| session.end.count_steps());
        }
        let is_watching = sessions.iter().any(Session::awaits_stream);
        let idle = last_work.elapsed();
        let spins = is_watching && idle < spin_time;
        let mut worked = false;
        for session in &mut sessions {
            worked |= session.advance((!spins).then_some(&waker));
        }
        sessions.retain(|session| !session.is_over());
        if worked {
            last_work = Instant::now();
        } else if spins {
            thread::yield_now();
        } else if is_watching {
            thread::park_timeout((idle / 8).clamp(SHORTEST_NAP, LONGEST_NAP));
        } else if any_queued || traces_graphs {
            thread::park_timeout(RETIRING_INTERVAL);
        } else {
            thread::park();
        }
    }
}
