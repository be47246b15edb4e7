//! A bounce puts a host buffer in the place of a device buffer, so that the engine can move the message without a CUDA
//! call. A kernel copies between the two: one step of a [mailbox](super::mailbox) whose other side is the engine.
//!
//! A long send is copied to a bounce buffer on its GPU first. A receiver on this host copies from there if it can.
//! One that cannot needs the message in host memory, and by then the driver may be blocked. So a *standby* step that
//! copies it on to the host is always launched too, and is stopped when the message has gone.
//!
//! Only making and starting a bounce call the driver.

mod attempts;
mod context_state;
mod device_pool;
mod launch;
mod own_streams;
mod peer_arenas;
mod pool;

use std::sync::Arc;
use std::time::Instant;
use std::{fmt, mem};

pub(crate) use context_state::{ContextState, HealthWatch};
pub(crate) use device_pool::{DeviceBounce, DevicePool, Whereabouts};
use launch::{Launch, StepBuffer};
pub(crate) use peer_arenas::{Mapper, PeerArena, PeerArenas};
use pool::BounceBuffer;
use smallvec::SmallVec;

use super::mailbox::{Side, StepKind, StepWait};
use crate::config::Size;
use crate::cuda::{CudaError, Dependency, Queue, Step, Tracking};
use crate::error::{Error, ErrorKind, Result};
use crate::layout::View;
use crate::os::{Mapping, Span};
use crate::route::CostModel;

pub(crate) type Dependencies = SmallVec<[Dependency; 1]>;

pub(crate) struct Bounce {
    launch: Arc<Launch>,
    /// Where the engine finds, or puts, the message.
    bytes: Span,
    /// The memory behind `bytes`, for an ordinary receive whose capacity is too large to pin.
    pageable: Option<Arc<Mapping>>,
    phase: Phase,
    shortcut: Shortcut,
    _watch: HealthWatch,
}

/// How the message may keep off the host.
enum Shortcut {
    Untried,
    /// An enqueued receive, whose step was launched after this time, may be redirected.
    Redirectable(Instant),
    /// A send's step copies to a bounce buffer on the GPU.
    Sending {
        on_device: Arc<DeviceBounce>,
        standby: Arc<Launch>,
    },
    /// An enqueued receive's step has been told to read the sender's.
    Redirected,
    /// An ordinary receive's copy from the sender's GPU. The launch thread issues it, and may be blocked in the driver for
    /// any time. The message is then staged instead. The copy may still run, and read other bytes, so the step that
    /// brings the staged message comes after it.
    Early(Arc<Launch>),
}

/// How a receive's [copy from a GPU](Bounce::receive_from_device) stands.
pub(crate) enum FromDevice {
    /// The message may still be staged instead.
    Pending,
    /// The step is sure to run, and [`outcome`](Bounce::outcome) tells when it has.
    Running,
    Done,
    Failed,
}

/// How the step stands.
enum Phase {
    /// It needs nothing more of the bounce.
    Issued,
    /// It is an ordinary receive's, and not on a stream yet. It will have to wait for these.
    Unissued(Arc<Dependencies>),
    /// It will not be issued after all.
    Void,
    /// It is an enqueued receive's, whose stream waits for us. The value has to last for as long as that.
    Awaited { _kept: Box<dyn Send> },
    /// It has been released, and will touch nothing but the control.
    WillMiss,
}

/// A bounce that has been started must be kept until [`outcome`](Self::outcome) has one, or it
/// [`will_miss`](Self::will_miss).
impl Bounce {
    /// A bounce for an enqueued send, to be started by [`send_on`](Self::send_on).
    pub fn enqueued_send(cuda: Arc<ContextState>, buffer: View) -> Result<Self> {
        let buffer = StepBuffer::new(&cuda, buffer)?;
        Ok(Self::sending(cuda.buffer_for_enqueued(Side::Sending, buffer.len())?, cuda, buffer))
    }

    /// A bounce for an enqueued receive, to be started by its [`launch`](Self::launch). The step waits on its stream
    /// until [`end`](Self::end).
    pub fn enqueued_recv(cuda: Arc<ContextState>, buffer: View) -> Result<Self> {
        let buffer = StepBuffer::new(&cuda, buffer)?;
        let bounce = cuda.buffer_for_enqueued(Side::Receiving, buffer.len())?;
        // Every block of a longer step would spin, and could keep the sender's kernels off the GPU.
        let spins = cuda.gpu.mps && buffer.len() <= Step::ONE_BLOCK_LIMIT;
        let waiting = if spins { StepWait::Spinning } else { StepWait::InStream };
        let (kind, shortcut) = if buffer.len() < CostModel::DEVICE_BOUNCE_MIN {
            (StepKind::Single, Shortcut::Untried)
        } else {
            (StepKind::Redirectable, Shortcut::Redirectable(Instant::now()))
        };
        Ok(Self { shortcut, ..Self::with_buffer(Launch::new(cuda, Side::Receiving, buffer, waiting, kind), bounce) })
    }

    /// A bounce of any length for an ordinary transfer, to be started by [`start_apart`](Self::start_apart).
    pub fn ordinary(cuda: Arc<ContextState>, side: Side, buffer: View) -> Result<Self> {
        let (len, buffer) = (buffer.len(), StepBuffer::for_attempts(buffer)?);
        if side == Side::Sending {
            return Ok(Self::sending(cuda.buffer_for_ordinary(len)?, cuda, buffer));
        }
        let bounce = cuda.pooled_buffer_for_ordinary(len)?;
        let launch = Launch::new(cuda, side, buffer, StepWait::Not, StepKind::Single);
        if let Some(bounce) = bounce {
            return Ok(Self::with_buffer(launch, bounce));
        }
        // The message may be far shorter than the buffer, and only the pages that it fills take memory.
        let failed = Error::system(format!("reserve {} of host memory for a receive", Size(len)));
        let pageable = Mapping::sparse(len).map_err(failed)?;
        Ok(Self::new(launch, pageable.span(), Some(Arc::new(pageable))))
    }

    fn sending(bounce: BounceBuffer, cuda: Arc<ContextState>, buffer: StepBuffer) -> Self {
        let on_device = cuda.device_pool.take(&cuda.gpu, buffer.len()).map(Arc::new);
        let Some((on_device, control)) = on_device.and_then(|it| Some((it, cuda.control().ok()?))) else {
            return Self::with_buffer(
                Launch::new(cuda, Side::Sending, buffer, StepWait::Not, StepKind::Single),
                bounce,
            );
        };
        let mut first =
            Launch::on_device(Arc::clone(&cuda), Side::Sending, buffer, on_device.span(), on_device.clone());
        first.mark = Some(on_device.mark());
        first.set_control(control);
        let standby = Launch::new(cuda, Side::Sending, on_device.span().into(), StepWait::Not, StepKind::Standby);
        standby.keep(on_device.clone());
        let bytes = standby.bounce.get_or_init(|| bounce).bytes();
        Self { shortcut: Shortcut::Sending { on_device, standby: Arc::new(standby) }, ..Self::new(first, bytes, None) }
    }

    fn with_buffer(launch: Launch, bounce: BounceBuffer) -> Self {
        let bytes = launch.bounce.get_or_init(|| bounce).bytes();
        Self::new(launch, bytes, None)
    }

    fn new(launch: Launch, bytes: Span, pageable: Option<Arc<Mapping>>) -> Self {
        let (phase, shortcut) = (Phase::Issued, Shortcut::Untried);
        Self { _watch: launch.cuda.watch(), launch: Arc::new(launch), bytes, pageable, phase, shortcut }
    }

    /// Keeps `value` for as long as an enqueued receive's stream may wait for its message.
    pub fn keep_while_awaited(&mut self, value: impl Send + 'static) {
        self.phase = Phase::Awaited { _kept: Box::new(value) };
    }

    /// Puts a send's step on `queue`.
    ///
    /// # Safety
    /// As for [`Launch::on`].
    pub unsafe fn send_on(
        &self,
        queue: &Queue,
        dependencies: &[Dependency],
        tracking: Option<&Tracking>,
    ) -> Result<()> {
        // SAFETY: passed on to the caller.
        unsafe { self.launch.on(queue, dependencies, tracking) }?;
        let Shortcut::Sending { standby, .. } = &self.shortcut else { return Ok(()) };
        // Another stream would have to wait for this one, and under MPS two that wait hold up all others.
        // SAFETY: the step keeps both of its buffers. Its outcome has any error.
        _ = unsafe { standby.on(queue, &[], None) };
        Ok(())
    }

    /// A receive's step, for the caller to put on the application's stream.
    pub fn launch(&self) -> Arc<Launch> {
        Arc::clone(&self.launch)
    }

    /// Starts it for an ordinary transfer, on a stream of its own. A receive's step is issued only once its message
    /// is here, since a stream that waited for it would hold up every `cudaFree` until then.
    ///
    /// # Safety
    /// The buffer must stay valid until there is an outcome.
    pub unsafe fn start_apart(&mut self, dependencies: Dependencies) {
        let dependencies = Arc::new(dependencies);
        if self.launch.side == Side::Receiving {
            self.phase = Phase::Unissued(dependencies);
            return;
        }
        let steps: &[_] = match &self.shortcut {
            Shortcut::Sending { standby, .. } => &[&self.launch, standby],
            _ => &[&self.launch],
        };
        // SAFETY: passed on to the caller. A standby keeps both of its buffers.
        unsafe { own_streams::start(steps, dependencies, None) };
    }

    /// `Some` once the engine may touch the bytes, or never may.
    pub fn readiness(&self) -> Option<Result<()>> {
        match (&self.shortcut, self.launch.side) {
            (_, Side::Receiving) => Some(Ok(())),
            (Shortcut::Sending { standby, .. }, _) if matches!(self.outcome(), Some(Ok(()))) => standby.outcome(),
            _ => self.outcome(),
        }
    }

    /// A send's bounce buffer on its GPU, if it has one. The message is there once the [`outcome`](Self::outcome) is good.
    pub fn on_device(&self) -> Option<&Arc<DeviceBounce>> {
        if let Shortcut::Sending { on_device, .. } = &self.shortcut { Some(on_device) } else { None }
    }

    pub fn has_layout(&self) -> bool {
        self.launch.has_layout()
    }

    pub fn cuda(&self) -> &ContextState {
        &self.launch.cuda
    }

    /// Has a receive take its message from `source`, in `arena`. It is called until the answer is no longer `Pending`.
    pub fn receive_from_device(&mut self, source: Span, arena: &Arc<PeerArena>) -> FromDevice {
        match (&self.shortcut, &mut self.phase) {
            (Shortcut::Early(early), _) => match early.outcome() {
                None => FromDevice::Pending,
                Some(Err(_)) => FromDevice::Failed,
                Some(Ok(())) => {
                    self.end(None);
                    FromDevice::Done
                }
            },
            (_, Phase::Unissued(dependencies)) => {
                let (cuda, buffer) = (Arc::clone(&self.launch.cuda), self.launch.buffer_for_attempts());
                let early = Arc::new(Launch::on_device(cuda, Side::Receiving, buffer, source, arena.clone()));
                let dependencies = Arc::clone(dependencies);
                self.shortcut = Shortcut::Early(Arc::clone(&early));
                // SAFETY: by the promise made to `start_apart`, since `outcome` waits for this copy too.
                self.launch.cuda.run_later(move || unsafe { own_streams::start(&[&early], dependencies, None) });
                FromDevice::Pending
            }
            // compute-sanitizer ends a kernel that reads memory which was mapped after its launch.
            (&Shortcut::Redirectable(launched), _) if arena.was_mapped_before(launched) => {
                // A step that is behind other work could keep the sender waiting for a message that it has yet to send.
                let Some(control) = self.launch.waiting_control() else { return FromDevice::Pending };
                self.launch.keep(arena.clone());
                control.redirect(source);
                self.shortcut = Shortcut::Redirected;
                FromDevice::Running
            }
            _ => FromDevice::Failed,
        }
    }

    /// Stops a receive's copy from the sender's GPU, if that has not ended.
    pub fn stop_early_copy(&self) {
        if let Shortcut::Early(early) = &self.shortcut {
            early.stop();
        }
    }

    /// Where the engine finds, or puts, the message. After [`end`](Self::end) it may only read there.
    pub fn bytes(&self) -> Span {
        self.bytes
    }

    /// Lets a receive's step run: with the first `delivered` bytes, or else to miss.
    pub fn end(&mut self, delivered: Option<usize>) {
        let early = match &self.shortcut {
            Shortcut::Untried | Shortcut::Redirectable(_) => None,
            Shortcut::Sending { standby, .. } => return standby.stop(),
            Shortcut::Redirected => {
                self.phase = Phase::Issued;
                return;
            }
            Shortcut::Early(early) => Some(Arc::clone(early)),
        };
        if let Some(bounce) = self.launch.bounce.get().filter(|_| self.launch.side == Side::Receiving) {
            match delivered {
                Some(len) => bounce.control.mark_full(len),
                None => bounce.control.release(),
            }
        }
        let next = match (&self.phase, delivered) {
            (Phase::Unissued(_), None) | (Phase::Void, _) => Phase::Void,
            (Phase::Awaited { .. }, None) => Phase::WillMiss,
            _ => Phase::Issued,
        };
        let Phase::Unissued(dependencies) = mem::replace(&mut self.phase, next) else { return };
        let (due, pageable) = (delivered.map(|len| (self.launch(), len)), self.pageable.clone());
        // The launch thread gets a void step's dependencies too, since dropping them calls the driver.
        self.launch.cuda.run_later(move || {
            let Some((launch, len)) = due else { return };
            // SAFETY: the engine no longer writes the pageable memory.
            let pinned = pageable.map_or(Ok(()), |it| unsafe { launch.pin_message(it.span().part(0, len)) });
            match pinned {
                // SAFETY: by the promise made to `start_apart`.
                Ok(()) => unsafe { own_streams::start(&[&launch], dependencies, early) },
                Err(error) => launch.refuse(error),
            }
        });
    }

    /// As [`outcome`](Self::outcome), once its memory can serve another bounce too.
    pub fn final_outcome(&self) -> Option<Result<()>> {
        let outcome = self.outcome()?;
        if self.launch.is_retrying() || matches!(&self.shortcut, Shortcut::Early(early) if early.is_retrying()) {
            return None;
        }
        if let (Shortcut::Sending { standby, .. }, Ok(())) = (&self.shortcut, &outcome) {
            // Its failure matters only to a message that is staged, which has failed by it.
            _ = standby.outcome()?;
        }
        Some(outcome)
    }

    pub fn will_miss(&self) -> bool {
        matches!(self.phase, Phase::WillMiss)
    }

    /// `Some` once the step has passed, or never will.
    pub fn outcome(&self) -> Option<Result<()>> {
        if let Shortcut::Early(early) = &self.shortcut {
            // Its failure only has the message staged.
            _ = early.outcome()?;
        }
        if matches!(self.phase, Phase::Void) { Some(Ok(())) } else { self.launch.outcome() }
    }
}

impl fmt::Debug for Bounce {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Bounce").field(&self.launch.side).field(&self.bytes).finish()
    }
}

pub(crate) fn cannot_copy(error: CudaError) -> Error {
    Error::new(ErrorKind::Cuda, format_args!("cannot copy the message in stream order: {error}"))
}
