//! How two ends find each other and build their mailbox. Each opening has a thread, so that ranks may open any number
//! of channels, and wait for them, in any order.
//!
//! The sender's hello matches by the channel's tag and names a session, over which the two ends then negotiate.

use std::os::fd::AsFd;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant};

use zerocopy::little_endian::U64;
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes};

use super::end::End;
use super::proxy::Proxy;
use super::room::Room;
use super::session::{GOODBYE, Session};
use crate::bootstrap::Address;
use crate::config::Size;
use crate::cuda::{IpcHandle, Pinnable, is_backlog_full};
use crate::endpoint::Endpoint;
use crate::engine::{Params, PeerName};
use crate::error::{Error, ErrorKind, Result};
use crate::gdr::RegisteredMemory;
use crate::gpu::MailboxMemory;
use crate::gpu::bounce::ContextState;
use crate::gpu::layout_steps::ChannelLayout;
use crate::gpu::mailbox::{Control, Side, StepKind, StepWait, Stepper};
use crate::link::Direction;
use crate::log::log_warning;
use crate::memory::Placed;
use crate::os::{Mapping, Span, poll_until, random};
use crate::protocol::{Envelope, Violation};
use crate::report::Transfer;
use crate::request::Request;
use crate::route::{Allowed, FallbackCause, Link, Named, Path, Plan, Reason, Route};

const FOR_EVER: Duration = Duration::from_secs(u32::MAX as u64);
/// The message that shows whether a rail joins the two rooms.
static TRIAL_MESSAGE: [u8; 64] = [0; _];

/// An end that has matched, and the memory that its steps use.
pub(super) struct Opened {
    pub stepper: Stepper,
    pub layout: Option<ChannelLayout>,
    pub cuda: Arc<ContextState>,
    pub control: Arc<Control>,
    device_room: Option<DeviceRoom>,
    pinned: Pinnable,
}

/// A mailbox's room, if that is on a GPU.
enum DeviceRoom {
    /// On the receiver's GPU, for both ends.
    Shared(MailboxMemory),
    /// On this end's GPU, for its network cards.
    Registered(Arc<RegisteredMemory>),
}

impl Opened {
    /// Lets the channel's memory be reused. No step of `end` may be queued, and no graph have it.
    pub fn give_up_memory(&self, end: &End) {
        if end.side == Side::Sending {
            self.control.mark_sender_gone();
        }
        // After a miss or a refusal, steps count as passed that will yet touch the control.
        if end.steps(&end.state.lock()).is_err() {
            return;
        }
        self.layout.iter().for_each(ChannelLayout::allow_reuse);
        if end.is_proxied() {
            self.pinned.allow_reuse();
            if let Some(DeviceRoom::Registered(memory)) = &self.device_room {
                memory.allow_reuse();
            }
        }
    }
}

pub(super) struct Opening {
    pub end: Arc<End>,
    pub endpoint: Endpoint,
    pub proxy: Arc<Proxy>,
    pub buffer: Placed,
    pub shape_digest: u64,
    pub timeout: Option<Duration>,
}

#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct EndInfo {
    len: U64,
    shape_digest: U64,
    gpu: [u8; 16],
    /// The bits of the allowed paths, and [`WANTS_PROXY`].
    paths: u8,
}

/// This side asks that the proxies carry the channel on one host too. It cannot free shared memory for now, whereas a
/// proxy's memory is private and can be reused.
const WANTS_PROXY: u8 = 1 << 6;

/// How a step of the IPC trial went: 0, or one more than the number of a reason.
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct TrialResult {
    failure: u8,
    handle: IpcHandle,
}

struct Negotiation<'a> {
    opening: &'a Opening,
    session: Session,
    /// Whether the proxies carry the messages, each from a mailbox of its own.
    is_proxied: bool,
}

impl Opening {
    pub fn run(self) -> Result<Opened> {
        let opened = match self.find_other_end() {
            Ok(session) => {
                let is_proxied = session.peer.link() != Link::Shm;
                let mut negotiation = Negotiation { opening: &self, session, is_proxied };
                let opened = negotiation.build().map_err(|error| self.end.explain(&error));
                let mut state = self.end.state.lock();
                state.control = opened.as_ref().ok().map(|opened| Control::clone(&opened.control));
                state.control.iter().filter(|_| state.is_leaving).for_each(Control::release);
                state.is_leaving |= opened.is_err();
                self.proxy.adopt(negotiation.session);
                opened
            }
            Err(error) => {
                self.end.state.lock().has_left = true;
                Err(self.end.explain(&error))
            }
        };
        self.end.state.lock().is_opening = false;
        opened
    }

    fn find_other_end(&self) -> Result<Session> {
        let (engine, End { side, peer: PeerName { id, .. }, tag, .. }) = (self.endpoint.context().engine(), &*self.end);
        let deadline = Instant::now() + self.timeout.unwrap_or(FOR_EVER).min(FOR_EVER);
        let our_salt = self.proxy.salt(*id);
        let ours = [&our_salt.to_le_bytes(), self.proxy.context.address()?.as_bytes()].concat();
        let theirs = self.poll(deadline, || engine.introduce_proxies(*id, &ours).transpose())?;
        let theirs = theirs.split_first_chunk().and_then(|(salt, rest)| Some((salt, Address::from_bytes(rest).ok()?)));
        let (their_salt, address) = theirs.ok_or(Violation("a proxy's introduction is malformed"))?;
        let peer = self.proxy.context.connect_to(&address)?;
        let hello: Request<[u8; 8]> = match side {
            Side::Sending => {
                let session_id = random().map_err(Error::system("get random bytes"))?;
                peer.tag(tag ^ u64::from_le_bytes(*their_salt)).synchronous().send_owned(session_id)
            }
            Side::Receiving => peer.tag(tag ^ our_salt).recv_owned([0; _]),
        };
        // The proxies stay connected when the peer closes its endpoint.
        let (hello, session_id) = self.finish(deadline, hello, || engine.check_connected(*id))?;
        check_whole(&hello, size_of_val(&session_id))?;
        Ok(Session::new(Arc::clone(&self.end), peer, u64::from_le_bytes(session_id)))
    }

    /// Polls until `ready` has an outcome. It gives up at `deadline`, or when the channel is closed.
    fn poll<T>(&self, deadline: Instant, mut ready: impl FnMut() -> Option<Result<T>>) -> Result<T> {
        let mut outcome = None;
        poll_until(deadline, || {
            outcome = ready().or_else(|| self.end.state.lock().cause.clone().map(Err));
            outcome.is_some()
        });
        outcome.unwrap_or_else(|| {
            let (name, peer) = (self.end.name(), self.end.peer);
            let text = format!("{peer} did not open the other end of {name} in time");
            Err(Error::new(ErrorKind::Timeout, text).about(peer.id))
        })
    }

    /// Waits for `request`. It gives up as [`poll`](Self::poll) does, and when `check` fails.
    fn finish<B>(
        &self,
        deadline: Instant,
        request: Request<B>,
        check: impl Fn() -> Result<()>,
    ) -> Result<(Transfer, B)> {
        let interruption =
            self.poll(deadline, || if request.is_finished() { Some(Ok(())) } else { check().err().map(Err) });
        request.cancel();
        match request.wait() {
            (Ok(transfer), buffer) => Ok((transfer, buffer)),
            (Err(error), _) => Err(interruption.err().unwrap_or(error)),
        }
    }
}

impl Negotiation<'_> {
    fn build(&mut self) -> Result<Opened> {
        let Opening { end, buffer: Placed { cuda, span, dependencies, .. }, endpoint, .. } = self.opening;
        let our_paths = endpoint.context().engine().settings().paths.bits();
        let our_paths = our_paths | if is_backlog_full() { WANTS_PROXY } else { 0 };
        let [len, shape_digest] = [end.len as u64, self.opening.shape_digest].map(U64::new);
        let theirs = self.swap(EndInfo { len, shape_digest, gpu: cuda.gpu.uuid, paths: our_paths })?;
        if theirs.len != len {
            let (name, End { peer, len, .. }) = (end.name(), &**end);
            let text = format!("{name} has {len} bytes here and {} at {peer}", theirs.len);
            return Err(Error::new(
                ErrorKind::InvalidArgument,
                text + "; give both ends buffers or layouts of one size",
            ));
        }
        if theirs.shape_digest != shape_digest {
            let text = format!("the face has another shape at {}; give both grids the same lengths along it", end.peer);
            return Err(Error::new(ErrorKind::InvalidArgument, text));
        }
        let paths = Allowed::<Path>::from_bits(our_paths & theirs.paths);
        let wants_proxy = (our_paths | theirs.paths) & WANTS_PROXY != 0;
        self.is_proxied |= wants_proxy && paths.contains(Path::Staged);
        let device_room = match self.session.peer.link() {
            Link::Shm if self.is_proxied => Err(Reason::StreamOrdered),
            Link::Shm if paths.contains(Path::CudaIpc) => self.try_cuda_ipc()?.map(DeviceRoom::Shared),
            Link::Shm => Err(Reason::Forbidden),
            Link::Tcp => Err(Reason::NotRdma),
            Link::Rdma => self.try_gdr(paths)?.map(DeviceRoom::Registered),
        };
        let route = match device_room {
            Ok(DeviceRoom::Shared(_)) => Route { path: Path::CudaIpc, plan: Plan::Ring, reason: None },
            Ok(DeviceRoom::Registered(_)) => Route { path: Path::Gdr, plan: Plan::ZeroCopy, reason: None },
            Err(reason) if paths.contains(Path::Staged) => {
                Route { path: Path::Staged, plan: Plan::Pipeline, reason: Some(reason) }
            }
            Err(reason) => {
                let detail = end.state.lock().fallback_detail.take().map(|it| format!(" ({it})")).unwrap_or_default();
                let text = format!(
                    "no path can carry this channel: {reason}{detail}, and the two sides' GDRT_PATHS leave out staged"
                );
                return Err(Error::no_path(reason, text));
            }
        };
        let device_room = device_room.ok();

        let host_payload_len = if device_room.is_some() { 0 } else { end.len };
        let mut pinned = self.host_memory(Control::LEN + host_payload_len)?;
        let on_gpu = pinned.map(&cuda.gpu)?;
        let layout = end.has_layout.then(|| ChannelLayout::new(&cuda.gpu, self.opening.buffer.view())).transpose()?;
        // Neither end is usable unless both are.
        self.swap(0u8)?;
        for dependency in dependencies {
            self.opening.poll(Instant::now() + FOR_EVER, || match dependency.is_open() {
                Ok(is_open) => is_open.then_some(Ok(())),
                Err(error) => Some(Err(error.into())),
            })?;
        }

        let stepper = Stepper {
            kernels: cuda.kernels,
            side: end.side,
            buffer: Span { len: end.len, ..*span },
            control: on_gpu,
            payload: match &device_room {
                Some(DeviceRoom::Shared(memory)) => memory.span().address,
                Some(DeviceRoom::Registered(memory)) => memory.span().address,
                None => on_gpu + Control::LEN,
            },
            waiting: if cuda.gpu.mps { StepWait::Spinning } else { StepWait::InStream },
            on_one_gpu: route.path == Path::CudaIpc && theirs.gpu == cuda.gpu.uuid,
            kind: StepKind::Repeated,
        };
        let envelope = Envelope { peer: end.peer.id, tag: end.tag, word: 0, len: end.len };
        let report = Transfer { envelope, route, link: self.session.peer.link(), copier: None };
        let control = Control::at(Arc::clone(pinned.mapping()), 0);
        if let Some(DeviceRoom::Shared(memory)) = &device_room {
            memory.allow_reuse(control.clone());
        }
        if self.is_proxied {
            end.remote_peer.get_or_init(|| self.session.peer.id());
            let room = match &device_room {
                Some(DeviceRoom::Registered(memory)) if end.len > 0 => Room::Device(Arc::clone(memory), end.len),
                _ => Room::Host(pinned.span().part(Control::LEN, host_payload_len)),
            };
            self.session.mailbox = Some((control.clone(), room));
        }
        end.state.lock().report = Some(report);
        let (cuda, control) = (Arc::clone(cuda), Arc::new(control));
        Ok(Opened { stepper, layout, cuda, control, device_room, pinned })
    }

    /// Tries to put this end's mailbox in device memory that its network cards reach. The inner error says why it has
    /// to be in host memory. The peer decides for its own.
    fn try_gdr(&mut self, paths: Allowed<Path>) -> Result<Result<Arc<RegisteredMemory>, Reason>> {
        let (Opening { end, endpoint, .. }, may_stage) = (self.opening, paths.contains(Path::Staged));
        let mut memory = if !paths.contains(Path::Gdr) {
            Err(Reason::Forbidden)
        } else if may_stage && end.len < endpoint.context().engine().settings().gdr_min_size.0.max(1) {
            Err(Reason::Short)
        } else {
            self.register(may_stage).map_err(|cause| self.note_fallback(cause, may_stage))
        };
        let peer_has_registered = self.swap(u8::from(memory.is_ok()))? != 0;
        if memory.is_ok() || peer_has_registered {
            let route = self.pass_trial_message(memory.as_ref().ok())?;
            if let Ok(unreached) = &memory
                && route.path != Path::Gdr
            {
                unreached.allow_reuse();
                memory = Err(route.reason.unwrap_or(Reason::Unusable));
            }
        }
        self.session.peer_takes_gdr = self.swap(u8::from(memory.is_ok()))? != 0;
        Ok(memory)
    }

    /// Makes a room on the GPU that begins with the trial message, so that the peer sees none of its old contents.
    fn register(&self, may_stage: bool) -> Result<Arc<RegisteredMemory>, FallbackCause> {
        let (Opening { end, proxy, buffer, .. }, message) = (self.opening, Span::of(&TRIAL_MESSAGE));
        let memory = proxy.allocator.lock().allocate(&buffer.cuda.gpu, end.len.max(message.len), may_stage)?;
        // SAFETY: the memory is new, and the message is only read.
        unsafe { memory.copy(Direction::Incoming, memory.span().part(0, message.len), message) }?;
        Ok(Arc::new(memory))
    }

    /// Keeps the detail for `explain` or the error, and says once in a process for each reason that channels are staged.
    fn note_fallback(&self, FallbackCause { reason, detail }: FallbackCause, may_stage: bool) -> Reason {
        static SAID: AtomicU64 = AtomicU64::new(0);
        let bit = 1 << reason as u32;
        if may_stage && SAID.fetch_or(bit, Relaxed) & bit == 0 {
            let remedy = reason.remedy().unwrap_or_default();
            log_warning(format_args!("staging a channel, although the link is rdma: {reason} ({detail}); {remedy}"));
        }
        self.opening.end.state.lock().fallback_detail = Some(detail);
        reason
    }

    /// Passes a message as a step would go, from or to `memory` if this end has any, and returns this side's route.
    fn pass_trial_message(&mut self, memory: Option<&Arc<RegisteredMemory>>) -> Result<Route> {
        let (Session { peer, .. }, deadline) = (&self.session, self.deadline());
        let room = memory.map(|memory| Room::Device(Arc::clone(memory), TRIAL_MESSAGE.len()));
        if self.opening.end.side == Side::Sending {
            let params = Params { tag: self.session.outgoing_tag(), synchronous: true, ..Params::default() };
            let outgoing = room.unwrap_or(Room::Host(Span::of(&TRIAL_MESSAGE))).send(peer, params);
            return self.opening.finish(deadline, outgoing, || Ok(())).map(|(sent, _)| sent.route);
        }
        let tag = self.session.incoming_tag();
        let message = match room {
            Some(room) => self.hear(deadline, room.recv(peer, tag))?.0,
            None => self.hear(deadline, peer.tag(tag).recv_owned(TRIAL_MESSAGE))?.0,
        };
        check_whole(&message, TRIAL_MESSAGE.len())?;
        Ok(message.route)
    }

    /// Tries to put the mailbox in device memory that both ends map. The inner error says why it has to be in host memory.
    fn try_cuda_ipc(&mut self) -> Result<Result<MailboxMemory, Reason>> {
        let (cuda, len, seed) = (&*self.opening.buffer.cuda, self.opening.end.len, self.session.id);
        let nothing = [0; _];
        if self.opening.end.side == Side::Receiving {
            let made = MailboxMemory::new(cuda, len, seed);
            let handle = made.as_ref().map_or(nothing, |(_, handle)| *handle);
            let made = self.agree(made.map_err(log_fallback), handle)?.0;
            let opened = self.agree(made, nothing)?.0;
            let checked = opened.and_then(|(device_memory, _)| {
                device_memory.check(cuda, !seed).map(|()| device_memory).map_err(log_fallback)
            });
            Ok(self.agree(checked, nothing)?.0)
        } else {
            let (made, handle) = self.agree(Ok(()), nothing)?;
            let opened = made.and_then(|()| MailboxMemory::open(cuda, len, seed, handle).map_err(log_fallback));
            let opened = self.agree(opened, nothing)?.0;
            Ok(self.agree(opened, nothing)?.0)
        }
    }

    /// Swaps the outcome of a stage of the trial. Returns a failure if either side has one, and the peer's handle.
    fn agree<T>(&mut self, ours: Result<T, Reason>, handle: IpcHandle) -> Result<(Result<T, Reason>, IpcHandle)> {
        let theirs =
            self.swap(TrialResult { failure: ours.as_ref().err().map_or(0, |reason| reason.number() + 1), handle })?;
        let failure =
            theirs.failure.checked_sub(1).map(|number| Reason::from_number(number).unwrap_or(Reason::Unusable));
        Ok((ours.and_then(|ours| failure.map_or(Ok(ours), Err)), theirs.handle))
    }

    /// The channel's host memory, which begins with the control of an empty mailbox. Unless the proxies carry the
    /// messages, the receiver allocates it and shares it with the sender.
    fn host_memory(&mut self, len: usize) -> Result<Pinnable> {
        let (Opening { end, buffer, .. }, peer) = (self.opening, self.session.peer.clone());
        let engine = peer.context().engine();
        let emptied = |memory: Pinnable| {
            Control::at(Arc::clone(memory.mapping()), 0).reset(end.len);
            memory
        };
        if self.is_proxied {
            return Pinnable::new_or_spare(&buffer.cuda.gpu, len).map(emptied);
        }
        if end.side == Side::Receiving {
            let failed = Error::system(format!("allocate {} for a channel", Size(len)));
            let (mapping, descriptor) = Mapping::shared(len).map_err(failed)?;
            let memory = emptied(Pinnable::new(Arc::new(mapping), 0, len));
            return self.swap(U64::from(engine.share(peer.id(), descriptor.as_fd(), len)?)).map(|_| memory);
        }
        let mapping = engine.take_shared(peer.id(), self.swap(U64::ZERO)?.get())?;
        if mapping.span().len != len {
            return Err(Violation("a channel's memory has the wrong length").into());
        }
        Ok(Pinnable::new(Arc::new(mapping), 0, len))
    }

    fn swap<T: FromBytes + IntoBytes + Immutable + 'static>(&mut self, ours: T) -> Result<T> {
        let deadline = self.deadline();
        let outgoing = self.session.peer.tag(self.session.outgoing_tag()).send_owned([ours]);
        let incoming = self.session.peer.tag(self.session.incoming_tag()).recv_owned(<[T; 1]>::new_zeroed());
        let (message, [theirs]) = self.hear(deadline, incoming)?;
        check_whole(&message, size_of::<T>())?;
        self.opening.finish(deadline, outgoing, || Ok(())).map(|_| theirs)
    }

    /// Waits for the peer's next message, which must not be its goodbye.
    fn hear<B>(&mut self, deadline: Instant, incoming: Request<B>) -> Result<(Transfer, B)> {
        let (name, peer) = (self.opening.end.name(), self.opening.end.peer);
        let (message, buffer) = self.opening.finish(deadline, incoming, || Ok(()))?;
        self.session.has_heard_goodbye = message.word() == GOODBYE;
        if self.session.has_heard_goodbye {
            let text = format!("{peer} gave up its end of {name}; its own error says why");
            return Err(Error::new(ErrorKind::PeerFailed, text));
        }
        Ok((message, buffer))
    }

    fn deadline(&self) -> Instant {
        Instant::now() + self.session.peer.context().engine().settings().connect_timeout
    }
}

/// Refuses a short message, whose missing bytes would read as zeros, which mean success.
fn check_whole(message: &Transfer, len: usize) -> Result<(), Violation> {
    if message.len() == len { Ok(()) } else { Err(Violation("a step of a channel's opening is cut short")) }
}

fn log_fallback(FallbackCause { reason, detail }: FallbackCause) -> Reason {
    crate::log::warn!(%detail, remedy = reason.remedy(), "a faster path failed for a channel: {reason}");
    reason
}
