//! Steps of [mailboxes](super::mailbox) of which some have a buffer with a layout. The room holds the message
//! contiguously, so the other side need not know.

use std::sync::Arc;

use smallvec::SmallVec;

use super::mailbox::{Side, Stepper};
use super::scratch::{Scratch, ScratchPool};
use crate::cuda::{CudaResult, Gpu, LayoutStep, Queue, Step, copy_now};
use crate::error::Result;
use crate::layout::{View, are_apart};
use crate::os::Span;

type Few<T> = SmallVec<[T; Step::MOST_TOGETHER]>;

/// A buffer with a layout whose table, if it has one, is in device memory.
pub(crate) struct StepLayout {
    view: View,
    table: Option<Scratch>,
}

impl StepLayout {
    /// It waits for the upload of the table.
    pub fn new(gpu: &Arc<Gpu>, pool: &ScratchPool, view: View) -> Result<Self> {
        let bytes = Span::of(view.layout().map_or(&[], |layout| layout.pieces().table()));
        let table = (bytes.len > 0).then(|| pool.take(gpu, bytes.len)).transpose()?;
        if let Some(table) = &table {
            // SAFETY: the view keeps its layout, and the memory is new.
            unsafe { copy_now(&table.span().into(), &bytes.into()) }?;
        }
        Ok(Self { view, table })
    }
}

/// One side's steps, and the layout of which their buffer is the extent.
#[derive(Clone, Copy)]
pub(crate) struct LayoutStepper<'a>(pub &'a Stepper, pub Option<&'a StepLayout>);

impl LayoutStepper<'_> {
    /// As [`Stepper::enqueue`].
    ///
    /// # Safety
    /// As for that. Each layout must be kept until its step has passed.
    pub unsafe fn enqueue(mut all: &[Self], queue: &Queue, has_ticket: bool) -> CudaResult<()> {
        if all.iter().all(|it| it.1.is_none()) {
            // SAFETY: passed on to the caller.
            return unsafe { Stepper::enqueue(&all.iter().map(|it| *it.0).collect::<Few<_>>(), queue, has_ticket) };
        }
        while let Some(Self(first, _)) = all.first() {
            let most = all.len().min(Step::MOST_TOGETHER);
            let can_join = |next: &usize| all[..*next].iter().all(|it| it.can_share_launch(&all[*next]));
            let together;
            (together, all) = all.split_at((1..most).find(|next| !can_join(next)).unwrap_or(most));
            let steps: Few<_> = together.iter().map(|it| it.step(has_ticket)).collect();
            // SAFETY: passed on to the caller.
            unsafe {
                together.iter().try_for_each(|it| it.0.enqueue_wait(queue))?;
                LayoutStep::launch(&steps, &first.kernels, queue)?;
            }
        }
        Ok(())
    }

    fn view(&self) -> View {
        self.1.map_or_else(|| self.0.buffer.into(), |layout| layout.view.clone())
    }

    /// A send never joins a receive, whose wait would hold it up.
    fn can_share_launch(&self, other: &Self) -> bool {
        self.0.side == other.0.side && (self.0.side == Side::Sending || are_apart(&self.view(), &other.view()))
    }

    fn step(&self, has_ticket: bool) -> LayoutStep {
        let table = self.1.and_then(|layout| layout.table.as_ref()).map_or(0, |table| table.span().address);
        LayoutStep::new(self.0.step(has_ticket), (&self.view(), table), self.0.payload)
    }
}
