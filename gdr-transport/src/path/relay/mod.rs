//! A relay puts pinned host memory in the place of a device buffer, so that the engine can move the message without a
//! CUDA call. A kernel copies between the two: one step of a [mailbox](super::mailbox) whose other side is the engine.
//!
//! Only making and starting a relay call the driver.

mod rooms;
mod site;

use std::fmt;
use std::sync::{Arc, OnceLock};

use rooms::Room;
pub(crate) use site::{Site, Watch};
use smallvec::SmallVec;

use super::mailbox::{Control, Side, Stepper, Waiting};
use crate::cuda::{CudaError, CudaResult, Gate, Loan, Queue};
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
    /// Why the step was refused, or else, if it is on a spare stream, that stream's loan.
    fate: Arc<OnceLock<CudaResult<Loan>>>,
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
        let (watch, launch) = (site.watch(), Launch { site, stepper, fate: Arc::default() });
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
            Side::Sending => unsafe { self.launch.apart(&gates) },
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
            let launch = delivered.map(|_| self.launch());
            // SAFETY: by the promise made to `start_apart`.
            self.launch.site.run_later(move || launch.into_iter().for_each(|launch| unsafe { launch.apart(&gates) }));
        }
    }

    pub fn will_miss(&self) -> bool {
        self.will_miss
    }

    /// `Some` once the step has passed, or never will.
    pub fn outcome(&self) -> Option<CudaResult<()>> {
        if self.is_void || self.control.has_passed(self.side(), THE_STEP) {
            return Some(Ok(()));
        }
        self.launch.refusal().or_else(|| self.watch.failure()).map(Err)
    }

    fn side(&self) -> Side {
        self.launch.stepper.side
    }
}

impl Launch {
    /// # Safety
    /// The queue must be of the site's context, and the relay and its buffer be kept as a started one's must.
    pub unsafe fn on(&self, queue: &Queue, gates: &[Gate]) -> CudaResult<()> {
        let gated = gates.iter().try_for_each(|gate| queue.wait_for(gate));
        // SAFETY: passed on to the caller.
        gated.and_then(|()| unsafe { Stepper::enqueue(&[self.stepper], queue, true) }).inspect_err(|error| {
            // A long step takes two launches, and the first may be at the buffer. Behind a gate it is going to miss.
            if queue.is_apart() && gates.iter().all(|gate| gate.is_open() == Ok(true)) {
                _ = queue.synchronize();
            }
            _ = self.fate.set(Err(*error));
        })
    }

    /// # Safety
    /// As for [`on`](Self::on).
    unsafe fn apart(&self, gates: &[Gate]) {
        // SAFETY: passed on to the caller.
        _ = self.fate.set(self.site.spares.lend(|queue| unsafe { self.on(queue, gates) }));
    }

    fn refusal(&self) -> Option<CudaError> {
        self.fate.get()?.as_ref().err().copied()
    }
}

impl Drop for Relay {
    fn drop(&mut self) {
        if self.launch.refusal().is_some() {
            // A part of the step may be on the stream, with nothing behind it to say when it has passed.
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
