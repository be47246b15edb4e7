//! Putting a bounce's step on a stream, and telling when the stream is done with it.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, OnceLock};

use parking_lot::Mutex;

use super::attempts::Attempts;
use super::pool::{BounceBuffer, Kept, Reuse};
use super::{ContextState, cannot_copy};
use crate::cuda::{CudaResult, Dependency, Queue, Tracking};
use crate::error::{Error, Result};
use crate::gpu::layout_steps::{LayoutStepper, StepLayout, initial_contents};
use crate::gpu::mailbox::{Attempt, Control, Side, StepKind, StepWait, Stepper};
use crate::gpu::upload::Upload;
use crate::layout::View;
use crate::os::Span;

/// The device buffer of a step.
pub(super) struct StepBuffer {
    view: View,
    /// What a step with a layout needs on the GPU.
    upload: Option<Arc<Upload>>,
}

impl StepBuffer {
    pub fn new(cuda: &ContextState, view: View) -> Result<Self> {
        let view = view.flattened()?;
        let upload = view.layout().map(|_| cuda.uploads.take(&cuda.gpu, &initial_contents(&view))).transpose()?;
        Ok(Self { view, upload: upload.map(Arc::new) })
    }

    /// For a step that runs by attempts, each of which has an upload of its own.
    pub fn for_attempts(view: View) -> Result<Self> {
        Ok(Self { view: view.flattened()?, upload: None })
    }

    pub fn len(&self) -> usize {
        self.view.len()
    }
}

impl From<Span> for StepBuffer {
    fn from(span: Span) -> Self {
        Self { view: span.into(), upload: None }
    }
}

/// The step that copies between a device buffer and its bounce buffer. It is put on a stream once, or else has the outcome
/// of its [attempts](super::own_streams), which go on streams in its place.
pub(crate) struct Launch {
    pub(super) cuda: Arc<ContextState>,
    pub(super) side: Side,
    buffer: StepBuffer,
    /// The GPU's address of the copy's other end, if that is not in `bounce`, which then has only the control.
    elsewhere: Option<Span>,
    /// The address and the value of a word that the stream writes first.
    pub(super) mark: Option<(usize, u64)>,
    waiting: StepWait,
    kind: StepKind,
    /// The pinned bounce buffer. A receive into pageable memory has none until its message is in.
    pub(super) bounce: OnceLock<BounceBuffer>,
    /// Whether a stream may have been given anything that refers to the bounce buffer.
    is_queued: AtomicBool,
    /// Whether it has been given all of the step.
    is_issued: AtomicBool,
    is_stopped: AtomicBool,
    kept: Mutex<Vec<Kept>>,
    refusal: OnceLock<Refusal>,
    pub(super) attempts: OnceLock<Attempts>,
}

struct Refusal {
    error: Error,
    /// A long step takes two launches, and the first may be at the buffer when the second is refused.
    has_launched: bool,
}

impl Launch {
    pub(super) fn new(
        cuda: Arc<ContextState>,
        side: Side,
        buffer: StepBuffer,
        waiting: StepWait,
        kind: StepKind,
    ) -> Self {
        let [is_queued, is_issued, is_stopped] = Default::default();
        let kept = Mutex::new(buffer.upload.iter().map(|upload| Arc::clone(upload) as Kept).collect());
        let (elsewhere, mark, bounce, refusal, attempts) = Default::default();
        Self {
            cuda,
            side,
            buffer,
            elsewhere,
            mark,
            waiting,
            kind,
            bounce,
            is_queued,
            is_issued,
            is_stopped,
            kept,
            refusal,
            attempts,
        }
    }

    /// A step that copies between `buffer` and `other`, which is device memory too and lasts as long as `owner`.
    pub(super) fn on_device(cuda: Arc<ContextState>, side: Side, buffer: StepBuffer, other: Span, owner: Kept) -> Self {
        let kind = if side == Side::Sending { StepKind::Single } else { StepKind::Stoppable };
        let mut launch =
            Self::new(cuda, side, StepBuffer { view: buffer.view.part(0, other.len), ..buffer }, StepWait::Not, kind);
        launch.elsewhere = Some(other);
        launch.keep(owner);
        launch
    }

    /// Gives a step whose other end is elsewhere its mailbox, with its turn come.
    pub(super) fn set_control(&self, bounce: BounceBuffer) {
        bounce.control.reset(self.buffer.len());
        if self.side == Side::Receiving {
            bounce.control.mark_full(self.buffer.len());
        }
        _ = self.bounce.set(bounce);
    }

    /// Keeps `value` for as long as the step may run.
    pub(super) fn keep(&self, value: Kept) {
        self.kept.lock().push(value);
    }

    pub(super) fn buffer_for_attempts(&self) -> StepBuffer {
        StepBuffer { view: self.buffer.view.clone(), upload: None }
    }

    pub(super) fn has_layout(&self) -> bool {
        self.buffer.view.layout().is_some()
    }

    /// Has a step that can be stopped copy no more.
    pub(super) fn stop(&self) {
        self.is_stopped.store(true, SeqCst);
        self.bounce.get().inspect(|bounce| bounce.control.release());
        self.attempts.get().inspect(|attempts| attempts.stop());
    }

    pub(super) fn is_stopped(&self) -> bool {
        self.is_stopped.load(SeqCst)
    }

    pub(super) fn is_retrying(&self) -> bool {
        self.attempts.get().is_some_and(Attempts::is_retrying)
    }

    /// The control of a redirectable step, if only its message keeps it from running.
    pub(super) fn waiting_control(&self) -> Option<&Control> {
        let control = &self.bounce.get()?.control;
        (self.is_issued.load(SeqCst) && control.is_reached()).then_some(control)
    }

    /// Puts the step on `queue`, behind `dependencies` and in order with cudarc's work on the buffer.
    /// After an error too, the buffer is in use until there is an [`outcome`](Self::outcome).
    ///
    /// # Safety
    /// The queue must be of the bounce's CUDA context, and the buffer stay valid until there is an outcome.
    pub unsafe fn on(&self, queue: &Queue, dependencies: &[Dependency], tracking: Option<&Tracking>) -> Result<()> {
        // SAFETY: passed on to the caller.
        unsafe { self.enqueue(queue, dependencies, tracking, None) }
    }

    /// As [`on`](Self::on). With `attempt`, the step misses unless that wins.
    ///
    /// # Safety
    /// As for that, and the step must [keep](Self::keep) the control of the attempt's race.
    pub(super) unsafe fn enqueue(
        &self,
        queue: &Queue,
        dependencies: &[Dependency],
        tracking: Option<&Tracking>,
        attempt: Option<Attempt>,
    ) -> Result<()> {
        let bounce = self.bounce.get().expect("the step has its bounce buffer by now");
        let stepper = self.stepper(bounce);
        let (view, upload) = (&self.buffer.view.part(0, stepper.buffer.len), self.buffer.upload.as_deref());
        let layout = upload.map(|upload| StepLayout { view, memory: upload.address() });
        self.is_queued.store(true, SeqCst);
        if let Some((address, mark)) = self.mark {
            // SAFETY: the arena lasts as long as its pool, and its free waits for all streams. A peer that finds no
            // mark has the message staged.
            _ = unsafe { queue.write_value(address, mark) };
        }
        let enqueue = || -> CudaResult<()> {
            dependencies.iter().try_for_each(|dependency| queue.wait_for(dependency))?;
            tracking.map_or(Ok(()), |it| it.before_step(queue))?;
            // SAFETY: passed on to the caller. The bounce buffer and the upload are kept until the stream has passed them.
            unsafe {
                attempt.map_or(Ok(()), |attempt| stepper.enqueue_claim(queue, attempt))?;
                queue.upload(&self.cuda.kernels, upload.map(Upload::copy).as_slice())?;
                LayoutStepper::enqueue(&[LayoutStepper(&stepper, layout)], queue, true)?;
            }
            tracking.map_or(Ok(()), |it| it.after_step(queue))
        };
        enqueue().map(|()| self.is_issued.store(true, SeqCst)).map_err(cannot_copy).inspect_err(|error| {
            _ = self.refusal.set(Refusal { error: error.clone(), has_launched: queue.has_launched.get() });
            // SAFETY: as above.
            unsafe { self.cuda.abort_step(queue, &stepper, &bounce.control) };
        })
    }

    /// Moves a message from pageable memory to a bounce buffer of its length.
    ///
    /// # Safety
    /// `message` must be readable host memory.
    pub(super) unsafe fn pin_message(&self, message: Span) -> Result<()> {
        let bounce = self.cuda.buffer_for_ordinary(message.len)?;
        // SAFETY: passed on to the caller, and the bounce buffer is new.
        unsafe { bounce.bytes().copy_from(message) };
        bounce.control.mark_full(message.len);
        _ = self.bounce.set(bounce);
        Ok(())
    }

    /// A step that makes the same copy, with a control and an upload of its own.
    pub(super) fn duplicate(&self) -> Result<Self> {
        let payload = match self.bounce.get() {
            Some(bounce) => self.payload(bounce).part(0, bounce.control.message_len()),
            None => self.elsewhere.expect("the copy has its other end by now"),
        };
        let buffer = StepBuffer::new(&self.cuda, self.buffer.view.part(0, payload.len))?;
        let mut twin = Self::new(Arc::clone(&self.cuda), self.side, buffer, self.waiting, self.kind);
        (twin.elsewhere, twin.mark) = (Some(payload), self.mark);
        twin.set_control(self.cuda.control()?);
        Ok(twin)
    }

    /// `Some` once no kernel of the step will touch the buffer any more.
    pub fn outcome(&self) -> Option<Result<()>> {
        if let Some(outcome) = self.attempts.get().and_then(Attempts::outcome) {
            return Some(outcome);
        }
        // Read before the refusal, since an aborted step passes only after its refusal has been noted.
        let has_passed = self.bounce.get().is_some_and(|bounce| bounce.has_passed(self.side));
        match self.refusal.get() {
            Some(Refusal { error, has_launched }) if has_passed || !has_launched => Some(Err(error.clone())),
            None if has_passed => Some(Ok(())),
            _ => self.cuda.failure().map(|error| Err(cannot_copy(error))),
        }
    }

    /// Ends a step of which no stream has been given anything.
    pub(super) fn refuse(&self, error: Error) {
        _ = self.refusal.set(Refusal { error, has_launched: false });
    }

    pub(super) fn is_refused(&self) -> bool {
        self.refusal.get().is_some()
    }

    fn payload(&self, bounce: &BounceBuffer) -> Span {
        self.elsewhere.unwrap_or(Span { address: bounce.on_gpu() + Control::LEN, len: bounce.bytes().len })
    }

    fn stepper(&self, bounce: &BounceBuffer) -> Stepper {
        let payload = self.payload(bounce);
        Stepper {
            kernels: self.cuda.kernels,
            side: self.side,
            buffer: Span { address: self.buffer.view.extent().address, len: payload.len },
            control: bounce.on_gpu(),
            payload: payload.address,
            waiting: self.waiting,
            on_one_gpu: false,
            kind: self.kind,
        }
    }
}

impl Drop for Launch {
    fn drop(&mut self) {
        if let Some(attempts) = self.attempts.take() {
            attempts.retire(Arc::new((self.bounce.take(), std::mem::take(self.kept.get_mut()))));
        }
        let Some(mut bounce) = self.bounce.take().filter(|_| *self.is_queued.get_mut()) else { return };
        bounce.kept = std::mem::take(self.kept.get_mut());
        if self.cuda.failure().is_some() {
            // Nothing will say when the stream has passed the step.
            bounce.control.abandon(self.side);
            bounce.reuse = Reuse::Never;
        } else {
            bounce.reuse = if self.is_refused() { Reuse::OnceAborted(self.side) } else { Reuse::OncePassed(self.side) };
            self.cuda.keep_until_reusable(bounce);
        }
    }
}
