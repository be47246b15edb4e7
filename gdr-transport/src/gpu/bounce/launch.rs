//! Putting a bounce's step on a stream, and telling when the stream is done with it.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use parking_lot::Mutex;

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
#[derive(Clone)]
pub(super) struct StepBuffer {
    view: View,
    /// What a step with a layout needs on the GPU. Steps that share it must run one after another.
    upload: Option<Arc<Upload>>,
}

impl StepBuffer {
    pub fn new(cuda: &ContextState, view: View) -> Result<Self> {
        let view = view.flattened()?;
        let upload = view.layout().map(|_| cuda.uploads.take(&cuda.gpu, &initial_contents(&view))).transpose()?;
        Ok(Self { view, upload: upload.map(Arc::new) })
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

/// The step that copies between a device buffer and its bounce buffer. It is put on a stream once. On
/// [streams of our own](super::own_streams) it is the first of a chain of attempts, and has the winner's outcome.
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
    kept: Mutex<Vec<Kept>>,
    refusal: OnceLock<Refusal>,
    /// The control in which its attempts note the winner.
    race: OnceLock<Arc<BounceBuffer>>,
    successor: OnceLock<Box<Self>>,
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
        let [is_queued, is_issued] = Default::default();
        let kept = Mutex::new(buffer.upload.iter().map(|upload| Arc::clone(upload) as Kept).collect());
        let (elsewhere, mark, bounce, refusal, race, successor) = Default::default();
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
            kept,
            refusal,
            race,
            successor,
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

    pub(super) fn buffer(&self) -> StepBuffer {
        self.buffer.clone()
    }

    pub(super) fn has_layout(&self) -> bool {
        self.buffer.upload.is_some()
    }

    /// Has a step that can be stopped copy no more.
    pub(super) fn stop(&self) {
        self.attempts().filter_map(|attempt| attempt.bounce.get()).for_each(|bounce| bounce.control.release());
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

    /// As [`on`](Self::on), for its latest attempt, which waits for up to `patience` to be [allowed](Self::allow_claim).
    ///
    /// # Safety
    /// As for that.
    pub(super) unsafe fn attempt_on(
        &self,
        queue: &Queue,
        dependencies: &[Dependency],
        patience: Duration,
    ) -> Result<()> {
        let race = self.race.get().expect("it has entered a race").on_gpu();
        let attempt = Attempt { race, number: self.attempts().count(), patience };
        // SAFETY: passed on to the caller. The first attempt keeps the race's control for all.
        unsafe { self.latest().enqueue(queue, dependencies, None, Some(attempt)) }
    }

    /// # Safety
    /// As for [`on`](Self::on).
    unsafe fn enqueue(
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

    pub(super) fn enter_race(&self, race: &Arc<BounceBuffer>) {
        self.keep(race.clone());
        _ = self.race.set(Arc::clone(race));
    }

    /// Lets its latest attempt become the winner.
    pub(super) fn allow_claim(&self) {
        self.latest().bounce.get().inspect(|bounce| bounce.control.allow_claim());
    }

    pub(super) fn has_winner(&self) -> bool {
        self.race.get().is_some_and(|race| race.control.winner().is_some())
    }

    /// Makes another attempt at the same copy, for [`add_attempt`](Self::add_attempt).
    pub(super) fn duplicate(&self) -> Result<Self> {
        let bounce = self.bounce.get().expect("the first attempt has its bounce buffer");
        let payload = self.payload(bounce).part(0, bounce.control.message_len());
        // Each attempt writes to its upload, even if it misses.
        let buffer = StepBuffer::new(&self.cuda, self.buffer.view.part(0, payload.len))?;
        let mut next = Self::new(Arc::clone(&self.cuda), self.side, buffer, self.waiting, self.kind);
        (next.elsewhere, next.mark) = (Some(payload), self.mark);
        next.set_control(self.cuda.buffer_for_ordinary(0)?);
        Ok(next)
    }

    pub(super) fn add_attempt(&self, next: Self) {
        _ = self.latest().successor.set(Box::new(next));
    }

    /// `Some` once no kernel of the step will touch the buffer any more.
    pub fn outcome(&self) -> Option<Result<()>> {
        let Some(race) = self.race.get() else { return self.own_outcome() };
        match race.control.winner() {
            Some(number) => self.attempts().nth(number - 1)?.own_outcome(),
            // Passing means nothing here: a later attempt may have won since, and the first have missed.
            None => self.own_outcome().filter(Result::is_err),
        }
    }

    fn own_outcome(&self) -> Option<Result<()>> {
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

    fn attempts(&self) -> impl Iterator<Item = &Self> {
        std::iter::successors(Some(self), |attempt| attempt.successor.get().map(Box::as_ref))
    }

    fn latest(&self) -> &Self {
        self.attempts().last().unwrap_or(self)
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

    /// Takes the bounce buffer, with all that has to last for as long as a stream may refer to it.
    fn retire(&mut self) -> Option<BounceBuffer> {
        let mut bounce = self.bounce.take()?;
        bounce.kept = std::mem::take(self.kept.get_mut());
        bounce.successor = self.successor.get_mut().and_then(|successor| successor.retire()).map(Box::new);
        bounce.reuse = if !*self.is_queued.get_mut() {
            Reuse::AtOnce
        } else if self.cuda.failure().is_some() {
            // Nothing will say when the stream has passed the step.
            bounce.control.abandon(self.side);
            Reuse::Never
        } else if self.is_refused() {
            Reuse::OnceAborted(self.side)
        } else {
            Reuse::OncePassed(self.side)
        };
        Some(bounce)
    }
}

impl Drop for Launch {
    fn drop(&mut self) {
        if let Some(bounce) = self.retire().filter(|_| self.cuda.failure().is_none()) {
            self.cuda.keep_until_reusable(bounce);
        }
    }
}
