//! A relay puts pinned host memory in the place of a device buffer, so that the engine can move the message without a
//! CUDA call. A kernel copies between the two: one step of a [mailbox](super::mailbox) whose other side is the engine.
//!
//! Only making a relay calls the driver.

mod rooms;
mod site;

use std::fmt;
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
    stepper: Stepper,
    /// For a receive whose step is not on a stream yet, what that step has to wait for.
    unissued: Option<Gates>,
    /// Its step will not be issued after all.
    is_void: bool,
    refusal: Arc<OnceLock<CudaError>>,
    /// What has to last for as long as the stream waits for us.
    while_awaited: Option<Box<dyn Send>>,
    watch: Watch,
    site: Arc<Site>,
}

/// A relay that has been started must be kept until [`outcome`](Self::outcome) has one.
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
        let watch = site.watch();
        Ok(Self {
            room,
            control,
            stepper,
            unissued: None,
            is_void: false,
            refusal: Arc::default(),
            while_awaited: None,
            watch,
            site,
        })
    }

    /// Puts the step on the application's stream. That of a receive waits there until [`end`](Self::end).
    ///
    /// # Safety
    /// The queue must be of the site's context, and the buffer stay valid until there is an outcome.
    pub unsafe fn start_on(
        &mut self,
        queue: &Queue,
        gates: &[Gate],
        while_awaited: Option<Box<dyn Send>>,
    ) -> CudaResult<()> {
        self.while_awaited = while_awaited;
        self.stepper.waiting = if self.stepper.side == Side::Receiving { Waiting::InStream } else { Waiting::Not };
        // SAFETY: passed on to the caller.
        unsafe { issue(&self.stepper, queue, gates) }.inspect_err(|error| _ = self.refusal.set(*error))
    }

    /// Starts it for an ordinary transfer, on a stream of its own. A receive's step is issued only once its message
    /// is here, since a stream that waited for it would hold up every `cudaFree` until then.
    ///
    /// # Safety
    /// The buffer must stay valid until there is an outcome.
    pub unsafe fn start_apart(&mut self, gates: Gates) {
        match self.stepper.side {
            Side::Receiving => self.unissued = Some(gates),
            // SAFETY: passed on to the caller.
            Side::Sending => unsafe { issue_apart(&self.site, &self.stepper, &gates, &self.refusal) },
        }
    }

    /// `Some` once the engine may touch the bytes, or never may.
    pub fn readiness(&self) -> Option<CudaResult<()>> {
        if self.stepper.side == Side::Sending { self.outcome() } else { Some(Ok(())) }
    }

    /// Where the engine finds, or puts, the message.
    pub fn bytes(&self) -> Span {
        self.room.bytes()
    }

    /// Lets a receive's step run: with the first `delivered` bytes, or else to miss.
    pub fn end(&mut self, delivered: Option<usize>) {
        if self.stepper.side == Side::Receiving {
            delivered.map_or_else(|| self.control.release(), |len| self.control.mark_full(len));
        }
        self.while_awaited = None;
        if let Some(gates) = self.unissued.take() {
            self.is_void = delivered.is_none();
            let (site, stepper, refusal) = (Arc::clone(&self.site), self.stepper, Arc::clone(&self.refusal));
            self.site.run_later(move || {
                if delivered.is_some() {
                    // SAFETY: by the promise made to `start_apart`.
                    unsafe { issue_apart(&site, &stepper, &gates, &refusal) }
                }
            });
        }
    }

    /// `Some` once the step has passed, or never will.
    pub fn outcome(&self) -> Option<CudaResult<()>> {
        if self.is_void || self.control.has_passed(self.stepper.side, THE_STEP) {
            return Some(Ok(()));
        }
        self.refusal.get().copied().or_else(|| self.watch.failure()).map(Err)
    }
}

/// # Safety
/// As for [`Stepper::enqueue`].
unsafe fn issue(stepper: &Stepper, queue: &Queue, gates: &[Gate]) -> CudaResult<()> {
    gates.iter().try_for_each(|gate| queue.wait_for(gate))?;
    // SAFETY: passed on to the caller.
    unsafe { stepper.enqueue(queue, Some(THE_STEP)) }
}

/// # Safety
/// As for [`Stepper::enqueue`].
unsafe fn issue_apart(site: &Site, stepper: &Stepper, gates: &[Gate], refusal: &OnceLock<CudaError>) {
    // SAFETY: passed on to the caller.
    let issued = Queue::apart(&site.gpu).and_then(|queue| unsafe { issue(stepper, &queue, gates) });
    _ = issued.map_err(|error| refusal.set(error));
}

impl Drop for Relay {
    fn drop(&mut self) {
        if self.refusal.get().is_some() {
            // A part of the step may be on the stream, with nothing behind it to say when it has passed.
            self.control.release();
            self.room.abandon();
        }
    }
}

impl fmt::Debug for Relay {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.stepper.fmt(f)
    }
}
