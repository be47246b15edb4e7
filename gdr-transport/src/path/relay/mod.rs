//! A relay puts pinned host memory in the place of a device buffer, so that the engine can move the message without a
//! CUDA call. A kernel copies between the two: one step of a [mailbox](super::mailbox) whose other side is the engine.
//!
//! Only making and starting a relay call the driver.

mod rooms;
mod site;

use std::fmt;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, fence};
use std::sync::{Arc, OnceLock};

use rooms::Room;
pub(crate) use site::{Site, Watch};
use smallvec::SmallVec;

use super::mailbox::{Control, Side, Stepper, Waiting};
use crate::cuda::{CudaError, CudaResult, Gate, Queue};
use crate::error::Result;
use crate::os::Span;

const THE_STEP: u64 = 1;

pub(crate) type Gates = SmallVec<[Gate; 1]>;

pub(crate) struct Relay {
    room: Room,
    control: Control,
    launch: Launch,
    /// For a receive whose step is not on a stream yet, what that step has to wait for.
    unissued: Option<Gates>,
    /// Its step will not be issued after all.
    is_void: bool,
    /// Its step has been released, and will touch nothing but the control.
    will_miss: bool,
    /// What has to last for as long as the stream waits for us.
    while_awaited: Option<Box<dyn Send>>,
    watch: Watch,
}

/// What it takes to put a relay's step on a stream, once.
#[derive(Clone)]
pub(crate) struct Launch {
    site: Arc<Site>,
    stepper: Stepper,
    refusal: Arc<Refusal>,
}

#[derive(Default)]
struct Refusal {
    /// From then on the control no longer tells whether the step has passed.
    has_begun: AtomicBool,
    /// Set once the relay may end.
    error: OnceLock<CudaError>,
}

/// A relay that has been started must be kept until [`outcome`](Self::outcome) has one, or it
/// [`will_miss`](Self::will_miss).
impl Relay {
    pub fn new(site: Arc<Site>, side: Side, buffer: Span) -> Result<Self> {
        let room = site.rooms.take(&site.gpu, buffer.len)?;
        let (control, (control_on_gpu, bytes_on_gpu)) = (room.control(), room.on_gpu());
        control.reset(buffer.len);
        let stepper = Stepper {
            kernels: site.kernels,
            side,
            buffer,
            control: control_on_gpu,
            room: bytes_on_gpu,
            waiting: Waiting::Not,
            on_one_gpu: false,
            is_one_shot: true,
        };
        let (watch, launch) = (site.watch(), Launch { site, stepper, refusal: Arc::default() });
        Ok(Self { room, control, launch, unissued: None, is_void: false, will_miss: false, while_awaited: None, watch })
    }

    /// Has a receive's step wait on its stream until [`end`](Self::end), and keeps `meanwhile` for that long.
    pub fn wait_in_stream(&mut self, meanwhile: impl Send + 'static) {
        self.while_awaited = Some(Box::new(meanwhile));
        let Launch { stepper, site, .. } = &mut self.launch;
        // Every block of a longer step would spin, and could keep the sender's kernels off the GPU.
        stepper.waiting = if site.gpu.mps && stepper.is_short() { Waiting::Spinning } else { Waiting::InStream };
    }

    /// To start it on the application's stream.
    pub fn launch(&self) -> Launch {
        self.launch.clone()
    }

    /// Starts it for an ordinary transfer, on a stream of its own. A receive's step is issued only once its message
    /// is here, since a stream that waited for it would hold up every `cudaFree` until then.
    ///
    /// # Safety
    /// The buffer must stay valid until there is an outcome.
    pub unsafe fn start_apart(&mut self, gates: Gates) {
        match self.side() {
            Side::Receiving => self.unissued = Some(gates),
            // SAFETY: passed on to the caller.
            Side::Sending => unsafe { self.launch.apart(&self.control, &gates) },
        }
    }

    /// `Some` once the engine may touch the bytes, or never may.
    pub fn readiness(&self) -> Option<CudaResult<()>> {
        if self.side() == Side::Sending { self.outcome() } else { Some(Ok(())) }
    }

    /// Where the engine finds, or puts, the message.
    pub fn bytes(&self) -> Span {
        self.room.bytes()
    }

    /// Lets a receive's step run: with the first `delivered` bytes, or else to miss.
    pub fn end(&mut self, delivered: Option<usize>) {
        if self.side() == Side::Receiving {
            delivered.map_or_else(|| self.control.release(), |len| self.control.mark_full(len));
        }
        self.will_miss = self.while_awaited.take().is_some() && delivered.is_none();
        if let Some(gates) = self.unissued.take() {
            self.is_void = delivered.is_none();
            let due = delivered.map(|_| (self.launch(), self.room.control()));
            // SAFETY: by the promise made to `start_apart`.
            let issue = move || due.iter().for_each(|(launch, control)| unsafe { launch.apart(control, &gates) });
            self.launch.site.run_later(issue);
        }
    }

    pub fn will_miss(&self) -> bool {
        self.will_miss
    }

    /// `Some` once the step has passed, or never will.
    pub fn outcome(&self) -> Option<CudaResult<()>> {
        let Refusal { has_begun, error } = &*self.launch.refusal;
        if self.is_void || (self.control.has_passed(self.side(), THE_STEP) && !has_begun.load(SeqCst)) {
            return Some(Ok(()));
        }
        error.get().copied().or_else(|| self.watch.failure()).map(Err)
    }

    fn side(&self) -> Side {
        self.launch.stepper.side
    }
}

impl Launch {
    /// # Safety
    /// The queue must be of the site's context, and the relay and its buffer be kept as a started one's must.
    pub unsafe fn on(&self, queue: &Queue, gates: &[Gate]) -> CudaResult<()> {
        // SAFETY: passed on to the caller.
        unsafe { self.enqueue(queue, gates) }.inspect_err(|error| self.refuse(*error))
    }

    /// # Safety
    /// As for [`on`](Self::on). `control` must be the relay's.
    unsafe fn apart(&self, control: &Control, gates: &[Gate]) {
        let lent = self.site.spares.lend(|queue| {
            // SAFETY: passed on to the caller.
            unsafe { self.enqueue(queue, gates) }.inspect_err(|_| self.call_off(control, queue, gates))
        });
        _ = lent.map_err(|error| self.refuse(error));
    }

    /// # Safety
    /// As for [`on`](Self::on).
    unsafe fn enqueue(&self, queue: &Queue, gates: &[Gate]) -> CudaResult<()> {
        gates.iter().try_for_each(|gate| queue.wait_for(gate))?;
        // SAFETY: passed on to the caller.
        unsafe { Stepper::enqueue(&[self.stepper], queue, true) }
    }

    /// A long step takes two launches, and the first may be at the buffer when the second is refused.
    fn call_off(&self, control: &Control, queue: &Queue, gates: &[Gate]) {
        self.refusal.has_begun.store(true, SeqCst);
        control.abandon(self.stepper.side);
        // Behind a gate that is still shut after this, it is going to miss.
        fence(SeqCst);
        if gates.iter().all(|gate| gate.is_open() == Ok(true)) {
            _ = queue.synchronize();
        }
    }

    fn refuse(&self, error: CudaError) {
        _ = self.refusal.error.set(error);
    }
}

impl Drop for Relay {
    fn drop(&mut self) {
        if self.launch.refusal.error.get().is_some() || self.watch.failure().is_some() {
            // A part of the step may be on the stream, with nothing behind it to say when it has passed. In a context
            // that has failed, the courier may yet call it off.
            self.control.abandon(self.side());
            self.room.abandon();
        } else if self.will_miss && !self.control.has_missed(Side::Receiving) {
            self.launch.site.rooms.keep_until_missed(&mut self.room);
        }
    }
}

impl fmt::Debug for Relay {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.launch.stepper.fmt(f)
    }
}
