//! Steps of [mailboxes](super::mailbox) of which some have a buffer with a layout. The room holds the message
//! contiguously, so the other side need not know.
//!
//! Such a step takes many blocks, and those must not wait for a peer, whose kernel might then find no room on the GPU.
//! So each launch has one block wait for the turns of the next. A halo exchange is thus a launch for its sends, which
//! seldom have to wait, and one for its receives.

use std::sync::Arc;

use smallvec::SmallVec;

use super::mailbox::{Side, StepWait, Stepper};
use crate::cuda::{CudaResult, DeviceMemory, Gpu, LayoutStep, Queue, Step, copy_now};
use crate::error::Result;
use crate::layout::{View, are_apart};
use crate::os::Span;

type Few<T> = SmallVec<[T; Step::MOST_TOGETHER]>;

/// The longest send that is launched with nothing ahead of it to wait for its turn. If that is late, one block copies
/// the whole message.
const UNAWAITED_LIMIT: usize = 4 << 20;

/// What the device memory of the steps on `view` has to begin with, in two parts: their workspace and their table.
pub(super) fn initial_contents(view: &View) -> [&[u8]; 2] {
    [&[0; LayoutStep::WORKSPACE_LEN], view.layout().map_or(&[], |layout| layout.pieces().table())]
}

/// A channel's buffer with a layout, and the device memory that its steps need.
pub(crate) struct ChannelLayout {
    view: View,
    /// Not from a pool: after a miss, steps count as passed that will yet use it, and only a free waits for those.
    memory: DeviceMemory,
}

impl ChannelLayout {
    /// It waits for the upload of the layout's table.
    pub fn new(gpu: &Arc<Gpu>, view: View) -> Result<Self> {
        let view = view.flattened()?;
        let contents = initial_contents(&view).concat();
        let memory = DeviceMemory::new_or_spare(gpu, contents.len())?;
        // SAFETY: the memory is new.
        unsafe { copy_now(&memory.span().part(0, contents.len()).into(), &Span::of(&contents).into()) }?;
        Ok(Self { view, memory })
    }

    pub fn for_step(&self) -> StepLayout<'_> {
        StepLayout { view: &self.view, memory: self.memory.span().address }
    }

    /// Lets its memory serve as a spare block. All of its steps must have run.
    pub fn allow_reuse(&self) {
        self.memory.allow_reuse(|| true);
    }
}

/// What takes the place of a step's buffer.
#[derive(Clone, Copy)]
pub(crate) struct StepLayout<'a> {
    pub view: &'a View,
    /// The address of device memory that was given the view's [`initial_contents`], and that only this side's steps use.
    pub memory: usize,
}

/// One side's steps, and their layout if they have one.
#[derive(Clone, Copy)]
pub(crate) struct LayoutStepper<'a>(pub &'a Stepper, pub Option<StepLayout<'a>>);

impl LayoutStepper<'_> {
    /// As [`Stepper::enqueue`]. Steps with a layout share no launch with those that have none.
    ///
    /// # Safety
    /// As for that. Each layout's memory must be kept until its step has passed.
    pub unsafe fn enqueue(all: &[Self], queue: &Queue, has_ticket: bool) -> CudaResult<()> {
        for alike in all.chunk_by(|a, b| a.1.is_some() == b.1.is_some()) {
            let with_layouts: Few<_> = alike.iter().filter_map(|it| Some((it.0, it.1?))).collect();
            let without: Few<_> = alike.iter().filter(|it| it.1.is_none()).map(|it| *it.0).collect();
            // SAFETY: passed on to the caller.
            unsafe {
                enqueue_with_layouts(&with_layouts, queue, has_ticket)?;
                Stepper::enqueue(&without, queue, has_ticket)?;
            }
        }
        Ok(())
    }
}

type WithLayout<'a> = (&'a Stepper, StepLayout<'a>);

/// # Safety
/// As for [`LayoutStepper::enqueue`].
unsafe fn enqueue_with_layouts(mut rest: &[WithLayout], queue: &Queue, has_ticket: bool) -> CudaResult<()> {
    let Some((Stepper { kernels, waiting, side, .. }, _)) = rest.first() else { return Ok(()) };
    let steps = |together: &[WithLayout]| -> Few<_> {
        let step =
            |(it, layout): &WithLayout| LayoutStep::new(it.step(has_ticket), layout.view, it.payload, layout.memory);
        together.iter().map(step).collect()
    };
    let (spins, mut together) = (*waiting == StepWait::Spinning, take_launch(&mut rest));
    let is_short = |(_, layout): &WithLayout| layout.view.len() <= UNAWAITED_LIMIT;
    // Receives hold a rank back until its peers have caught up. Without any behind them, sends often have to wait.
    let seldom_waits = *side == Side::Sending && !rest.is_empty() && together.iter().all(is_short);
    let mut now = steps(together);
    // SAFETY: passed on to the caller.
    unsafe {
        if spins && !seldom_waits {
            LayoutStep::launch(&[], &now, kernels, queue)?;
        }
        while !together.is_empty() {
            together.iter().try_for_each(|(stepper, _)| stepper.enqueue_wait(queue))?;
            together = take_launch(&mut rest);
            let next = steps(together);
            LayoutStep::launch(&now, if spins { &next } else { &[] }, kernels, queue)?;
            now = next;
        }
    }
    Ok(())
}

/// Takes as many of the first steps as can share a launch.
fn take_launch<'a, 'b>(all: &mut &'a [WithLayout<'b>]) -> &'a [WithLayout<'b>] {
    let most = all.len().min(Step::MOST_TOGETHER);
    let can_join = |next: &usize| all[..*next].iter().all(|it| can_share_launch(*it, all[*next]));
    let count = (1..most).find(|next| !can_join(next)).unwrap_or(most);
    all.split_off(..count).expect("there are that many")
}

/// A send never joins a receive, whose wait would hold it up.
fn can_share_launch((a, of_a): WithLayout, (b, of_b): WithLayout) -> bool {
    a.side == b.side && (a.side == Side::Sending || are_apart(of_a.view, of_b.view))
}
