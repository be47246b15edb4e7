//! Steps of [mailboxes](super::mailbox) of which some have a buffer with a layout. The room holds the message
//! contiguously, so the other side need not know.

use std::sync::Arc;

use smallvec::SmallVec;

use super::mailbox::{Side, Stepper};
use crate::cuda::{CudaResult, DeviceMemory, Gpu, LayoutStep, Queue, Step, copy_now};
use crate::error::Result;
use crate::layout::{View, are_apart};
use crate::os::Span;

type Few<T> = SmallVec<[T; Step::MOST_TOGETHER]>;

/// Where the table begins in a [`StepLayout`]'s memory. A word for the kernels comes first.
const TABLE: usize = 16;

/// A buffer with a layout, and the device memory that its steps need.
pub(crate) struct StepLayout {
    view: View,
    /// Not from a pool: after a miss, steps count as passed that will yet use it, and only a free waits for those.
    memory: DeviceMemory,
}

impl StepLayout {
    /// It waits for the upload of the layout's table.
    pub fn new(gpu: &Arc<Gpu>, view: View) -> Result<Self> {
        let table = Span::of(view.layout().map_or(&[], |layout| layout.pieces().table()));
        let memory = DeviceMemory::new_or_spare(gpu, TABLE + table.len)?;
        // SAFETY: the view keeps its layout, and the memory is new.
        unsafe { copy_now(&memory.span().part(TABLE, table.len).into(), &table.into()) }?;
        Ok(Self { view, memory })
    }

    /// Lets its memory serve as a spare block. All of its steps must have run.
    pub fn allow_reuse(&self) {
        self.memory.allow_reuse(|| true);
    }
}

/// One side's steps, and the layout of which their buffer is the extent.
#[derive(Clone, Copy)]
pub(crate) struct LayoutStepper<'a>(pub &'a Stepper, pub Option<&'a StepLayout>);

impl LayoutStepper<'_> {
    /// As [`Stepper::enqueue`]. Steps with a layout share no launch with those that have none.
    ///
    /// # Safety
    /// As for that. Each layout must be kept until its step has passed.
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

type WithLayout<'a> = (&'a Stepper, &'a StepLayout);

/// # Safety
/// As for [`LayoutStepper::enqueue`].
unsafe fn enqueue_with_layouts(mut all: &[WithLayout], queue: &Queue, has_ticket: bool) -> CudaResult<()> {
    let step = |(stepper, StepLayout { view, memory }): &WithLayout| {
        let own = memory.span().address;
        LayoutStep::new(stepper.step(has_ticket), (view, own + TABLE), stepper.payload, own)
    };
    while let Some((first, _)) = all.first() {
        let most = all.len().min(Step::MOST_TOGETHER);
        let can_join = |next: &usize| all[..*next].iter().all(|it| can_share_launch(*it, all[*next]));
        let together;
        (together, all) = all.split_at((1..most).find(|next| !can_join(next)).unwrap_or(most));
        // SAFETY: passed on to the caller.
        unsafe {
            together.iter().try_for_each(|(stepper, _)| stepper.enqueue_wait(queue))?;
            LayoutStep::launch(&together.iter().map(step).collect::<Few<_>>(), &first.kernels, queue)?;
        }
    }
    Ok(())
}

/// A send never joins a receive, whose wait would hold it up.
fn can_share_launch((a, of_a): WithLayout, (b, of_b): WithLayout) -> bool {
    a.side == b.side && (a.side == Side::Sending || are_apart(&of_a.view, &of_b.view))
}
