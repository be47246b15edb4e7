//! The state that a world's collectives share, and the course of one: agree, move the data, and end together.

use std::mem;
use std::net::IpAddr;
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use super::fault::Fault;
use super::header::{Call, Header, Kind};
use super::interruption::wait_with_hook;
use super::peers::{Peers, send_notice};
use super::task::{Pattern, Task};
use super::tree::Tree;
use super::workspace::Workspace;
use super::{DataType, long, short};
use crate::bootstrap::Address;
use crate::bootstrap::launchers::RankInfo;
use crate::config::{Settings, Size};
use crate::context::{Context, ContextRef};
use crate::cuda::Dependency;
use crate::endpoint::Endpoint;
use crate::error::{Error, ErrorKind, Result};
use crate::memory::BufferRef;
use crate::os::{Span, poll_until};
use crate::report::Counters;
use crate::route::{Allowed, Link, Named, Path};

const LEAST_EAGER_LIMIT: Size = Size(4 << 10);
const LEAST_EAGER_CREDIT: Size = Size(64 << 10);

/// The context of a world that has only had barriers. It reaches peers as `context` does, but with small buffers, and
/// whatever limits `context` puts on messages.
pub(crate) fn control_context(context: &Context) -> Result<Context> {
    let mut settings = Settings::clone(context.engine().settings());
    // Queue pairs would be wasted on it, and whoever can be reached by rdma can be by tcp, which sets that up.
    let allowed = Link::EVERY.iter().copied().filter(|link| settings.links.contains(*link));
    settings.links = allowed.map(|link| if link == Link::Rdma { Link::Tcp } else { link }).collect();
    settings.paths = Allowed::all();
    settings.max_peers = 2 * RankInfo::MAX_NEIGHBOURS;
    (settings.eager_limit, settings.eager_credit) = (LEAST_EAGER_LIMIT, LEAST_EAGER_CREDIT);
    (settings.staging_size, settings.chunk_size) = (Size(128 << 10), Size(64 << 10));
    Context::hidden(settings).inspect(|private| private.close_with(context))
}

/// The context that takes its place at the first collective with data. It has the settings of `context`, but for what
/// rounds and notices need.
fn data_context(context: &Context) -> Result<Context> {
    let mut settings = Settings::clone(context.engine().settings());
    settings.paths =
        Path::EVERY.iter().copied().filter(|it| *it == Path::Host || settings.paths.contains(*it)).collect();
    settings.eager_limit = Size(settings.eager_limit.0.max(LEAST_EAGER_LIMIT.0));
    settings.eager_credit = Size(settings.eager_credit.0.max(LEAST_EAGER_CREDIT.0));
    Context::hidden(settings).inspect(|private| private.close_with(context))
}

/// What other threads can reach of a group while a collective has it.
pub(crate) struct GroupHandle {
    rank: usize,
    /// The failure that another thread has brought about.
    interruption: OnceLock<Fault>,
    /// The private context, and its endpoints for the neighbours.
    connections: Mutex<(ContextRef, Vec<Endpoint>)>,
}

impl GroupHandle {
    pub fn abort(&self) {
        self.interrupt(Fault::aborted());
    }

    /// Ends a call whose time-out has passed before its turn. The group cannot go on, since the other ranks would take
    /// this rank's next call for that one.
    pub fn time_out(&self) -> Error {
        let fault = Fault::timed_out("another thread's collective");
        self.interrupt(fault.clone());
        fault.error
    }

    /// The close wakes the thread that has the group.
    fn interrupt(&self, fault: Fault) {
        let notice = fault.notice(self.rank);
        if self.interruption.set(fault).is_ok() {
            let (context, neighbours) = &*self.connections.lock();
            neighbours.iter().for_each(|endpoint| _ = send_notice(endpoint, notice));
            context.get().engine().begin_close_all();
        }
    }

    pub fn counters(&self) -> Counters {
        self.connections.lock().0.get().counters()
    }

    fn connections_of(peers: &Peers) -> (ContextRef, Vec<Endpoint>) {
        (ContextRef::new(peers.context.clone()), peers.neighbours.iter().map(|it| it.endpoint.clone()).collect())
    }

    fn check(&self) -> Result<(), Fault> {
        self.interruption.get().cloned().map_or(Ok(()), Err)
    }
}

pub(crate) struct Group {
    pub handle: Arc<GroupHandle>,
    /// The IP addresses at which the other ranks try this one first.
    pub best_ips: Vec<IpAddr>,
    tree: Tree,
    workspace: Workspace,
    /// Whether a barrier has gone up the tree from here, and has yet to come down.
    is_in_barrier: bool,
    /// The first failure that left the ranks out of step.
    broken: Option<Error>,
    peers: Peers,
    /// The application's.
    context: ContextRef,
}

/// A collective's result, or else the failure that breaks the group.
type Outcome<T> = Result<Result<T>, Fault>;

impl Group {
    /// Connects `private` to this rank's neighbours. `addresses` are theirs, in the order of [`RankInfo::neighbours`].
    pub fn connect(context: &Context, private: Context, info: RankInfo, addresses: &[Address]) -> Result<Self> {
        let mut peers = Peers::new(private, info, Vec::new());
        for (rank, address) in info.neighbours().zip(addresses) {
            let failed =
                |error: Error| Error::new(error.kind(), format_args!("cannot join the job: rank {rank}: {error}"));
            let endpoint = peers.context.connect_to(address).map_err(failed)?;
            peers.add_neighbour(rank, endpoint)?;
        }
        let connections = Mutex::new(GroupHandle::connections_of(&peers));
        let handle = Arc::new(GroupHandle { rank: info.rank, interruption: OnceLock::new(), connections });
        let (best_ips, tree, workspace) = Default::default();
        let context = ContextRef::new(context.clone());
        Ok(Self { handle, best_ips, tree, workspace, is_in_barrier: false, broken: None, peers, context })
    }

    pub fn barrier(&mut self, deadline: Option<Instant>) -> Result<()> {
        self.attempt(Kind::Barrier, deadline, |group| {
            group.enter_barrier()?;
            group.is_in_barrier = false;
            group.tree.come_down(&mut group.peers).map(|all| verdict(&all))
        })
    }

    /// Runs each half of the barrier once that has no more to wait for, so that a drop never interrupts one.
    pub async fn barrier_async(&mut self) -> Result<()> {
        let (parent, children) = self.peers.parent_and_children();
        if self.broken.is_none() && !self.is_in_barrier {
            self.peers.hear_from(children).await;
        }
        self.attempt(Kind::Barrier, None, |group| group.enter_barrier().map(Ok))?;
        self.peers.hear_from(parent).await;
        self.barrier(None)
    }

    /// Every rank's `record`, in order of rank. `kind` is `Split` or `Join`.
    pub fn gather(&mut self, kind: Kind, record: &[u8], deadline: Option<Instant>) -> Result<Vec<u8>> {
        self.attempt(kind, deadline, |group| group.gather_records(kind, record))
    }

    pub fn refuse(&mut self, deadline: Option<Instant>) {
        _ = self.attempt(Kind::Refusal, deadline, Self::send_refusal);
    }

    /// Takes this rank out of a collective that the others have begun, and tells them.
    pub fn fail(&mut self, kind: Kind, error: Error) -> Error {
        self.attempt::<()>(kind, None, |_| Err(error.into())).expect_err("it was given a failure")
    }

    /// With no `output`, the call is in place.
    ///
    /// # Safety
    /// The buffers must be valid, and otherwise unused, during the call.
    pub(super) unsafe fn run(
        &mut self,
        (pattern, types): (Pattern, [Option<DataType>; 3]),
        (input, output): (BufferRef, Option<BufferRef>),
        deadline: Option<Instant>,
    ) -> Result<()> {
        self.attempt(pattern.kind(), deadline, |group| {
            let mut dependencies = Vec::new();
            let mut locate = |buffer| group.workspace.locate(&buffer, &mut dependencies);
            let operands = locate(input).and_then(|input| Ok((input, output.map(locate).transpose()?)));
            let task = match operands.and_then(|operands| Task::new(pattern, types, operands, group.peers.info)) {
                Ok(task) => task,
                // The others would wait for this rank in vain.
                Err(error) if error.kind() == ErrorKind::InvalidArgument => {
                    return group.send_refusal().map(|_| Err(error));
                }
                Err(error) => return Err(error.into()),
            };
            group.wait_for(&dependencies)?;
            // SAFETY: passed on to the caller, and the workspace finishes on every way out.
            let outcome = unsafe { group.move_data(&task) };
            let finished = group.workspace.finish();
            outcome.and_then(|outcome| Ok(finished.map(|()| outcome)?))
        })
    }

    /// # Safety
    /// As for [`long::run`].
    unsafe fn move_data(&mut self, task: &Task) -> Outcome<()> {
        let gpu = self.workspace.gpu_of(task.input).map(|gpu| gpu.uuid);
        let header = |has_bytes| Header::new(task.call(), has_bytes).offering(long::room(task), task.balance(), gpu);
        if !self.peers.reaches_all() {
            if let Err(error) = self.agree(header(false), &[])? {
                return Ok(Err(error));
            }
            self.move_to_data_context()?;
        }
        let may_stage = self.context.get().engine().settings().paths.contains(Path::Staged);
        let is_short = short::total_len(task).is_some()
            && (may_stage || !(task.input.is_on_device() || task.output.is_on_device()));
        // SAFETY: passed on to the caller. The contribution is the input, or the workspace's own.
        unsafe {
            let bytes = if is_short { short::contribute(task, &mut self.workspace)? } else { Span::default() };
            let all = match self.agree(header(is_short), bytes.bytes())? {
                Ok(all) => all,
                Err(error) => return Ok(Err(error)),
            };
            if all.has_bytes() {
                return short::conclude(task, &self.tree, &mut self.workspace).map(Ok);
            }
            long::run(task, &all, &mut self.peers, &mut self.workspace)?;
        }
        self.workspace.finish()?;
        self.end().map(Ok)
    }

    /// Keeps every rank in the call until all are done, so that each is there to pass a notice on, and gets it.
    fn end(&mut self) -> Result<(), Fault> {
        Ok(self.agree(Header::new(Call::new(Kind::End, 0), false), &[])?.map(drop)?)
    }

    fn move_to_data_context(&mut self) -> Result<(), Fault> {
        let context = data_context(self.context.get())?;
        let ours = context.address()?.preferring(self.best_ips.iter().copied());
        let table = self.gather_records(Kind::Join, ours.as_bytes())??;
        let addresses: Vec<_> = table.chunks(Address::LEN).map(Address::from_bytes).collect::<Result<_>>()?;
        let info = self.peers.info;
        let ranks = addresses.iter().enumerate().map(|(rank, address)| (address.context_id(), rank));
        context.engine().set_ranks(&Arc::new(ranks.collect()))?;
        let call = |rank| Ok((rank, self.peers.call(&context, rank, &addresses[rank])?));
        let neighbours: Vec<_> = info.neighbours().map(call).collect::<Result<_, Fault>>()?;
        let mut peers = Peers::new(context, info, addresses);
        neighbours.into_iter().try_for_each(|(rank, endpoint)| peers.add_neighbour(rank, endpoint))?;
        peers.deadline = self.peers.deadline;
        // Some ranks may get through the round although it fails here, and they listen only to the new context.
        self.end().inspect_err(|fault| peers.announce(fault))?;
        *self.handle.connections.lock() = GroupHandle::connections_of(&peers);
        self.peers = peers;
        self.handle.check()
    }

    fn gather_records(&mut self, kind: Kind, record: &[u8]) -> Outcome<Vec<u8>> {
        let len = record.len() * self.peers.info.size;
        match self.agree(Header::new(Call::new(kind, len), true), record)? {
            Ok(_) => self.tree.bytes(len).map(|bytes| Ok(bytes.to_vec())),
            Err(error) => Ok(Err(error)),
        }
    }

    fn agree(&mut self, ours: Header, bytes: &[u8]) -> Outcome<Header> {
        // The other ranks count a barrier whose future was dropped half-way.
        if mem::take(&mut self.is_in_barrier) {
            self.tree.come_down(&mut self.peers)?;
        }
        let all = self.tree.round(&mut self.peers, ours, bytes)?;
        if all.objection().is_none() && (all.call != ours.call || (all.has_bytes() && !ours.has_bytes())) {
            return Err(Fault::violation(0));
        }
        Ok(verdict(&all).map(|()| all))
    }

    fn send_refusal(&mut self) -> Outcome<Header> {
        self.agree(Header::new(Call::new(Kind::Refusal, 0), false), &[])
    }

    fn enter_barrier(&mut self) -> Result<(), Fault> {
        if mem::replace(&mut self.is_in_barrier, true) {
            return Ok(());
        }
        self.tree.go_up(&mut self.peers, Header::new(Call::new(Kind::Barrier, 0), false), &[])
    }

    /// Waits for the work on the buffers' streams, on the host, so that no stream of ours is ever held up.
    fn wait_for(&self, dependencies: &[Dependency]) -> Result<(), Fault> {
        for dependency in dependencies {
            let engine = self.context.get().engine();
            let (began, spin_time, mut state) = (Instant::now(), engine.settings().spin_time, Ok(false));
            let is_late = || self.peers.deadline.is_some_and(|deadline| deadline <= Instant::now());
            let mut is_over = || {
                state = self.handle.check().and_then(|()| Ok(dependency.is_open()?));
                !matches!(state, Ok(false))
            };
            while !is_over() && began.elapsed() < spin_time && !is_late() {
                std::thread::yield_now();
            }
            wait_with_hook(self.peers.deadline, |until| {
                poll_until(until, || is_over() || engine.check_open().is_err())
            });
            if !state? {
                return Err(Fault::timed_out("the work on the buffer's stream"));
            }
        }
        Ok(())
    }

    /// Runs one collective, unless the group is broken. A fault breaks it, here and on every other rank.
    fn attempt<T>(
        &mut self,
        kind: Kind,
        deadline: Option<Instant>,
        body: impl FnOnce(&mut Self) -> Outcome<T>,
    ) -> Result<T> {
        self.peers.deadline = deadline;
        let outcome = match &self.broken {
            Some(error) => Err(error.clone()),
            None => self.handle.check().and_then(|()| body(self)).unwrap_or_else(|fault| {
                // An abort or a close on this side looks to the collective like a neighbour's leaving.
                let fault = self.handle.check().err().unwrap_or(fault);
                self.context.get().engine().check_open()?;
                self.peers.announce(&fault);
                Err(self.broken.insert(fault.error).clone())
            }),
        };
        outcome.map_err(|error| match kind {
            Kind::Join => Error::new(error.kind(), format_args!("cannot join the job: {error}")),
            _ => Error::new(error.kind(), format_args!("the {} cannot complete: {error}", <&str>::from(kind))),
        })
    }
}

impl Drop for Group {
    fn drop(&mut self) {
        if self.context.get().engine().check_process().is_err() {
            // A forked child must not call the driver.
            mem::forget(mem::take(&mut self.workspace));
        }
    }
}

fn verdict(all: &Header) -> Result<()> {
    all.objection().map_or(Ok(()), |text| Err(Error::new(ErrorKind::InvalidArgument, text)))
}

pub(crate) fn deadline(timeout: Option<Duration>) -> Option<Instant> {
    timeout.and_then(|timeout| Instant::now().checked_add(timeout))
}
