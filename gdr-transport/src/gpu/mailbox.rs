//! Room for one message between a stream and its partner: another stream, or a thread that makes no CUDA call.
//!
//! The sender waits until the mailbox is empty, fills it and marks it full; the receiver waits until it is full,
//! copies it out and marks it empty. What a step waits for is the same each time, so a graph can replay it. A mailbox
//! that has been *released* keeps nobody waiting: a step that then finds it in the wrong state *misses*. It leaves its
//! buffer alone, as do all later steps of that side.

use std::mem::offset_of;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicU8, AtomicU32, AtomicU64};
use std::time::Duration;

use smallvec::SmallVec;

use crate::cuda::{Claim, CudaResult, Kernels, Move, Queue, Step};
use crate::os::{Mapping, Span};

const EMPTY: u32 = 1;
const FULL: u32 = 2;
const COUNT_SHIFT: u32 = 2;
/// `released`, in the word that begins with `state`.
const RELEASED: u64 = 1 << 32;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Side {
    Receiving,
    Sending,
}

/// Up to `source`, it is as in `mailbox.cuh`. The arrays are indexed by [`Side`].
#[repr(C)]
struct Fields {
    /// `EMPTY` or `FULL`, under the low bits of the count of messages.
    state: AtomicU32,
    released: AtomicU8,
    /// The sending end is gone, so nothing will write the room again. Only CPUs use this.
    is_sender_gone: AtomicU8,
    missed: [AtomicU8; 2],
    len: AtomicU64,
    records: [Record; 2],
    source: AtomicU64,
    /// It becomes 1 when the stream has reached a [redirectable](StepKind::Redirectable) step.
    is_reached: AtomicU64,
    /// It becomes 1 when the stream has got past a side's last step, which the driver had refused a part of.
    aborted: [AtomicU64; 2],
    /// It becomes 1 when the steps that a side had queued before it changed streams have passed.
    may_go_on: [AtomicU64; 2],
    /// It becomes 1 when this mailbox's [attempt](Attempt) may become the winner.
    may_claim: AtomicU64,
    /// The number of the attempt that has begun first, or 0.
    winner: AtomicU64,
}

#[repr(C)]
struct Record {
    steps: AtomicU64,
    /// How many of them had a ticket. A count, since steps on different streams need not run in the order of their start.
    tickets: AtomicU64,
}

/// The CPU's view of a mailbox. It makes no CUDA call.
#[derive(Debug, Clone)]
pub(crate) struct Control {
    mapping: Arc<Mapping>,
    offset: usize,
}

impl Control {
    pub const LEN: usize = 128;

    pub fn at(mapping: Arc<Mapping>, offset: usize) -> Self {
        assert!(offset.is_multiple_of(Self::LEN) && mapping.span().get(offset, Self::LEN).is_some());
        Self { mapping, offset }
    }

    /// Makes it an empty mailbox for `len` bytes. No stream may be using it.
    pub fn reset(&self, len: usize) {
        (0..size_of::<Fields>()).step_by(8).for_each(|at| self.mapping.word(self.offset + at).store(0, Relaxed));
        self.fields().len.store(len as u64, Relaxed);
        self.fields().state.store(EMPTY, Release);
    }

    pub fn is_full(&self) -> bool {
        self.fields().state.load(Acquire) & FULL != 0
    }

    /// The CPU's step as the sender.
    pub fn mark_full(&self, len: usize) {
        let Fields { state, len: length, .. } = self.fields();
        length.store(len as u64, Relaxed);
        state.store((state.load(Relaxed) & !EMPTY).wrapping_add(1 << COUNT_SHIFT) | FULL, Release);
    }

    /// As [`mark_full`](Self::mark_full), for a [redirectable](StepKind::Redirectable) step and a message at `source`.
    pub fn redirect(&self, source: Span) {
        self.fields().source.store(source.address as u64, Relaxed);
        self.mark_full(source.len);
    }

    pub fn is_reached(&self) -> bool {
        self.fields().is_reached.load(Acquire) != 0
    }

    /// The CPU's step as the receiver.
    pub fn mark_empty(&self) {
        let state = &self.fields().state;
        state.store(state.load(Relaxed) & !FULL | EMPTY, Release);
    }

    pub fn release(&self) {
        self.fields().released.store(1, Release);
    }

    /// Has every step of `side` that has not begun miss, and counts all as passed. It is for a CUDA context that has
    /// failed, since in any other a step that has begun would still be at its buffer.
    pub fn abandon(&self, side: Side) {
        self.fields().missed[side as usize].store(1, Release);
        self.release();
    }

    pub fn mark_aborted(&self, side: Side) {
        self.fields().aborted[side as usize].store(1, Release);
    }

    pub fn is_aborted(&self, side: Side) -> bool {
        self.fields().aborted[side as usize].load(Acquire) != 0
    }

    pub fn let_other_stream_go_on(&self, side: Side) {
        self.fields().may_go_on[side as usize].store(1, Release);
    }

    pub fn allow_claim(&self) {
        self.fields().may_claim.store(1, Release);
    }

    /// The number of the [attempt](Attempt) that runs, of those whose `race` this is.
    pub fn winner(&self) -> Option<usize> {
        Some(self.fields().winner.load(Acquire) as usize).filter(|number| *number != 0)
    }

    pub fn message_len(&self) -> usize {
        self.fields().len.load(Relaxed) as usize
    }

    pub fn mark_sender_gone(&self) {
        self.fields().is_sender_gone.store(1, Release);
    }

    pub fn is_sender_gone(&self) -> bool {
        self.fields().is_sender_gone.load(Acquire) != 0
    }

    pub fn has_missed(&self, side: Side) -> bool {
        self.fields().missed[side as usize].load(Acquire) != 0
    }

    /// How many of a stream's steps have moved their message.
    pub fn steps(&self, side: Side) -> u64 {
        self.fields().records[side as usize].steps.load(Acquire)
    }

    /// Whether all steps up to the one with `ticket`, counted from 1, are done with their buffer.
    pub fn has_passed(&self, side: Side, ticket: u64) -> bool {
        let recorded = self.fields().records[side as usize].tickets.load(Acquire);
        let has_recorded = recorded >= ticket || (recorded + 1 == ticket && self.is_aborted(side));
        // The state and the record are two stores, which may arrive in either order.
        let steps = self.steps(side) as u32;
        let state_before = match side {
            Side::Sending => steps.wrapping_sub(1) << COUNT_SHIFT | EMPTY,
            Side::Receiving => steps << COUNT_SHIFT | FULL,
        };
        (has_recorded && self.fields().state.load(Acquire) != state_before) || self.has_missed(side)
    }

    /// How many of the steps up to the one with `ticket` have yet to pass.
    pub fn outstanding(&self, side: Side, ticket: u64) -> u64 {
        let recorded = self.fields().records[side as usize].tickets.load(Acquire);
        if self.has_passed(side, ticket) { 0 } else { ticket.saturating_sub(recorded).max(1) }
    }

    fn fields(&self) -> &Fields {
        // SAFETY: aligned and in bounds by `at`, mapped while `self` lives, and made of atomics alone.
        unsafe { &*std::ptr::with_exposed_provenance(self.mapping.span().address + self.offset) }
    }
}

/// How a step waits for its turn.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum StepWait {
    /// It is known to have come.
    Not,
    /// In the stream, which leaves the GPU to other processes.
    InStream,
    /// In the kernel, which halves a step's time but would hold a time-sliced GPU for a whole slice.
    Spinning,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum StepKind {
    /// One of a channel's. Each of the others has its mailbox to itself.
    Repeated,
    Single,
    /// It can be told to take its message from elsewhere, once its stream has reached it.
    Redirectable,
    /// After a release it passes without its copy.
    Stoppable,
    /// Its copy to the host is not likely to be needed, and a release ends that at any time.
    Standby,
}

/// One of several issues of the same step, each with a mailbox of its own. The first to begin runs, and the rest miss.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Attempt {
    /// The GPU's address of the control in which they note the winner.
    pub race: usize,
    /// Counted from 1.
    pub number: usize,
    /// How long it waits for [`Control::allow_claim`].
    pub patience: Duration,
    /// Whether it can win even without that. If not, it then runs only if its number has won already.
    pub insists: bool,
}

/// One side's steps, as a GPU sees them.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Stepper {
    pub kernels: Kernels,
    pub side: Side,
    /// Of a buffer with a layout, only the length counts, which is that of the message.
    pub buffer: Span,
    /// The GPU's addresses of the control and of the room for the message.
    pub control: usize,
    pub payload: usize,
    pub waiting: StepWait,
    /// Whether the room and both buffers are on one GPU, so that a cheaper fence will do.
    pub on_one_gpu: bool,
    pub kind: StepKind,
}

impl Stepper {
    /// Puts a step of each on the queue, in as few launches as they can share. Those that share one run in no order. A
    /// step that a graph may replay has no ticket.
    ///
    /// # Safety
    /// The queue must be of the kernels' context. Each control, room and buffer must stay mapped there until its step
    /// has passed, and the room be as long as the buffer.
    pub unsafe fn enqueue(mut steppers: &[Self], queue: &Queue, has_ticket: bool) -> CudaResult<()> {
        while let Some(first) = steppers.first() {
            let most = steppers.len().min(Step::MOST_TOGETHER);
            let can_join = |next: &usize| steppers[..*next].iter().all(|it| it.can_share_launch(&steppers[*next]));
            let together;
            (together, steppers) = steppers.split_at((1..most).find(|next| !can_join(next)).unwrap_or(most));
            let steps: SmallVec<[Step; Step::MOST_TOGETHER]> = together.iter().map(|it| it.step(has_ticket)).collect();
            // SAFETY: passed on to the caller.
            unsafe {
                together.iter().try_for_each(|it| it.enqueue_wait(queue))?;
                queue.steps(&first.kernels, &steps)?;
            }
        }
        Ok(())
    }

    /// Has the stream wait for this side's turn, unless the kernel does that.
    ///
    /// # Safety
    /// As for [`enqueue`](Self::enqueue).
    pub(super) unsafe fn enqueue_wait(&self, queue: &Queue) -> CudaResult<()> {
        if self.waiting != StepWait::InStream {
            return Ok(());
        }
        if self.kind == StepKind::Redirectable {
            // SAFETY: passed on to the caller.
            unsafe { queue.write_value(self.control + offset_of!(Fields, is_reached), 1) }?;
        }
        let turn = if self.side == Side::Sending { EMPTY } else { FULL };
        // SAFETY: passed on to the caller.
        unsafe { queue.wait_for_any_bit(self.control, u64::from(turn) | RELEASED) }
    }

    /// Has the next step of the stream miss unless `attempt` wins.
    ///
    /// # Safety
    /// As for [`enqueue`](Self::enqueue), and the race's control must stay mapped as long.
    pub unsafe fn enqueue_claim(&self, queue: &Queue, attempt: Attempt) -> CudaResult<()> {
        let claim = Claim {
            state: self.control + offset_of!(Fields, state),
            may_claim: self.control + offset_of!(Fields, may_claim),
            winner: attempt.race + offset_of!(Fields, winner),
            attempt: attempt.number as u64,
            patience: attempt.patience.as_nanos() as u64,
            insists: attempt.insists.into(),
        };
        // SAFETY: passed on to the caller.
        unsafe { queue.claim(&self.kernels, &claim) }
    }

    /// Has the stream [mark the step as called off](Control::mark_aborted) when it gets here.
    ///
    /// # Safety
    /// As for [`enqueue`](Self::enqueue).
    pub unsafe fn enqueue_abort(&self, queue: &Queue) -> CudaResult<()> {
        // SAFETY: passed on to the caller.
        unsafe { queue.write_value(self.word_of_side(offset_of!(Fields, aborted)), 1) }
    }

    /// Has the stream wait for [`Control::let_other_stream_go_on`].
    ///
    /// # Safety
    /// As for [`enqueue`](Self::enqueue).
    pub unsafe fn enqueue_wait_for_other_stream(&self, queue: &Queue) -> CudaResult<()> {
        // SAFETY: passed on to the caller.
        unsafe { queue.wait_for_any_bit(self.word_of_side(offset_of!(Fields, may_go_on)), 1) }
    }

    /// The GPU's address of this side's word in an array of the control.
    fn word_of_side(&self, array: usize) -> usize {
        self.control + array + self.side as usize * size_of::<u64>()
    }

    /// Whether one block does the whole step, in one launch.
    fn is_short(&self) -> bool {
        self.buffer.len <= Step::ONE_BLOCK_LIMIT
    }

    /// The peer's send may be waiting for ours. So a receive joins a send only if its wait holds up nothing but itself.
    fn can_share_launch(&self, other: &Self) -> bool {
        let waits_alone = |it: &Self| it.waiting == StepWait::Spinning && it.is_short();
        let only_read = self.side == Side::Sending && other.side == Side::Sending;
        (self.side == other.side || (waits_alone(self) && waits_alone(other)))
            && (only_read || !self.buffer.overlaps(other.buffer))
    }

    pub(super) fn step(&self, has_ticket: bool) -> Step {
        let Self { side, buffer: Span { address, len }, control, payload, .. } = *self;
        let (to, from) = if side == Side::Sending { (payload, address) } else { (address, payload) };
        let options = [
            (side == Side::Sending, Step::SENDING),
            (self.waiting == StepWait::Spinning, Step::SPIN),
            (self.on_one_gpu, Step::ONE_GPU),
            (self.kind != StepKind::Repeated, Step::ONLY),
            (self.kind == StepKind::Redirectable, Step::REDIRECTABLE),
            (self.kind == StepKind::Stoppable, Step::STOPPABLE),
            (self.kind == StepKind::Standby, Step::STOPPABLE | Step::STANDBY),
            (has_ticket, Step::TICKET),
        ];
        let flags = options.iter().filter(|(holds, _)| *holds).fold(0, |flags, (_, flag)| flags | flag);
        Step { control, message: Move { to, from, len }, flags }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::protocol::BOUNDARIES;

    /// The test makes the two stores of `gdrt_step`, and the CPU's side takes its turns.
    #[test]
    fn steps_pass_in_turn_across_a_boundary() {
        let boundaries = || BOUNDARIES.into_iter().chain([1 << (32 - COUNT_SHIFT)]);
        for (boundary, side) in boundaries().flat_map(|it| [(it, Side::Sending), (it, Side::Receiving)]) {
            let control = Control::at(Arc::new(Mapping::private(Control::LEN).unwrap()), 0);
            let (Fields { state, records, .. }, counted) = (control.fields(), |steps| (steps as u32) << COUNT_SHIFT);
            let Record { steps, tickets } = &records[side as usize];
            let record = |step| [steps, tickets].into_iter().for_each(|count| count.store(step, Relaxed));
            record(boundary - 3);
            state.store(counted(boundary - 3) | EMPTY, Relaxed);
            for step in boundary - 2..boundary + 2 {
                if side == Side::Receiving {
                    control.mark_full(0);
                }
                assert!(control.is_full() == (side == Side::Receiving) && !control.has_passed(side, step));
                record(step);
                assert!(!control.has_passed(side, step), "step {step} has yet to store the state");
                state.store(counted(step) | if side == Side::Sending { FULL } else { EMPTY }, Relaxed);
                assert!(control.has_passed(side, step) && !control.has_passed(side, step + 1));
                control.mark_empty();
                assert!(control.has_passed(side, step) && control.steps(side) == step);
            }
        }
    }
}
