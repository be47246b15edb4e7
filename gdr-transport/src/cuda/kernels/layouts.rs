//! Launching the kernels that copy from one layout to another. The structs mirror those of `layouts.cu`.

use super::{Kernels, MAX_BLOCKS, Move, PUBLISH, Step, StepBatch, THREADS, launch};
use crate::cuda::{CudaResult, Queue};
use crate::layout::{Dimension, MAX_DIMENSIONS, Pieces, View};
use crate::os::Span;

const CONTIGUOUS: u32 = 0;
const STRIDED: u32 = 1;
const BLOCKS: u32 = 2;
const RANGES: u32 = 3;

const WARP: usize = 32;
const TILE: usize = 2 << 10;
const WIDEST_UNIT: usize = 16;
/// From this average length on, a piece keeps all threads of a warp busy.
const LONG_PIECE: usize = WARP * WIDEST_UNIT;

#[derive(Debug, Clone, Copy, Default)]
#[repr(C)]
struct KernelView {
    base: usize,
    first: usize,
    kind: u32,
    count: u32,
    piece: usize,
    table: usize,
    dimensions: [Dimension; MAX_DIMENSIONS],
}

impl KernelView {
    fn new(view: &View, table: usize) -> Self {
        let mut it = Self { base: view.base(), first: view.first(), kind: CONTIGUOUS, table, ..Self::default() };
        match view.layout().map(|layout| layout.pieces()) {
            None => {}
            Some(Pieces::Strided(strided)) => {
                let dimensions = strided.dimensions();
                it.base = it.base.wrapping_add(strided.offset);
                (it.kind, it.count, it.piece) = (STRIDED, dimensions.len() as u32, strided.len);
                it.dimensions[..dimensions.len()].copy_from_slice(dimensions);
            }
            Some(Pieces::Blocks { len, .. }) => (it.kind, it.piece) = (BLOCKS, *len),
            Some(Pieces::Ranges(ranges)) => (it.kind, it.count) = (RANGES, ranges.len() as u32),
        }
        it
    }
}

#[derive(Debug, Clone, Copy, Default)]
#[repr(C)]
struct ViewCopy {
    to: KernelView,
    from: KernelView,
    len: usize,
    unit: usize,
}

impl ViewCopy {
    fn new((target, target_table): (&View, usize), (source, source_table): (&View, usize)) -> Self {
        assert_eq!(target.len(), source.len());
        let layouts = || [target, source].into_iter().filter_map(View::layout);
        let unit = if layouts().all(|it| it.len() / it.pieces().count() >= LONG_PIECE) {
            0
        } else {
            let bits = WIDEST_UNIT | source.len() | target.base() | target.first() | source.base() | source.first();
            1 << layouts().fold(bits, |bits, it| bits | it.pieces().alignment_bits()).trailing_zeros()
        };
        Self {
            to: KernelView::new(target, target_table),
            from: KernelView::new(source, source_table),
            len: source.len(),
            unit,
        }
    }

    /// How many blocks do it in one round.
    fn blocks(&self) -> usize {
        let bytes_per_thread = if self.unit == 0 { TILE / WARP } else { self.unit };
        self.len.div_ceil(bytes_per_thread * THREADS as usize).max(1)
    }
}

/// The arguments of one launch of `gdrt_copy_layout`.
#[derive(Debug)]
#[repr(C)]
pub(crate) struct LayoutCopy {
    copy: ViewCopy,
    arrivals: usize,
    flag: usize,
    ticket: u64,
}

impl LayoutCopy {
    /// Each view comes with the device address of its layout's [table](Pieces::table), if that has one.
    pub fn new(target: (&View, usize), source: (&View, usize)) -> Self {
        Self { copy: ViewCopy::new(target, source), arrivals: 0, flag: 0, ticket: 0 }
    }

    /// Has the kernel report its end as a [`Batch`](super::Batch) does. The target must be on the kernel's own GPU.
    pub fn report(&mut self, arrivals: usize, flag: usize, ticket: u64) {
        (self.arrivals, self.flag, self.ticket) = (arrivals, flag, ticket);
    }

    /// # Safety
    /// `kernels` must be of the queue's context, whose kernels must have access to both views and their tables until
    /// the copy has ended.
    pub unsafe fn launch(&self, kernels: &Kernels, queue: &Queue, most_blocks: usize) -> CudaResult<()> {
        // SAFETY: passed on to the caller.
        unsafe { launch(kernels.copy_layout, [self.copy.blocks().min(most_blocks), 1], queue.stream, self) }?;
        queue.has_launched.set(true);
        Ok(())
    }
}

#[derive(Debug, Clone, Copy, Default)]
#[repr(C)]
struct LayoutMove {
    copy: ViewCopy,
    control: usize,
    is_admitted: usize,
    is_sending: u32,
    spins: u32,
}

/// A step that `gdrt_admit_layouts` admits, `gdrt_move_layouts` moves, and `gdrt_step` publishes.
pub(crate) struct LayoutStep {
    step: Step,
    message: LayoutMove,
}

impl LayoutStep {
    /// `buffer` comes with its table, as for a [`LayoutCopy`], and takes the place of the step's own. The mailbox's
    /// messages must all have its length. `is_admitted` is a word of device memory that only this side's steps use.
    pub fn new(step: Step, buffer: (&View, usize), room: usize, is_admitted: usize) -> Self {
        let (room, is_sending) =
            (View::from(Span { address: room, len: buffer.0.len() }), step.flags & Step::SENDING != 0);
        let copy = if is_sending { ViewCopy::new((&room, 0), buffer) } else { ViewCopy::new(buffer, (&room, 0)) };
        let message = LayoutMove {
            copy,
            control: step.control,
            is_admitted,
            is_sending: is_sending.into(),
            spins: (step.flags & Step::SPIN != 0).into(),
        };
        Self { step: Step { message: Move { len: 0, ..step.message }, ..step }, message }
    }

    /// # Safety
    /// As for [`Queue::steps`].
    pub unsafe fn launch(steps: &[Self], kernels: &Kernels, queue: &Queue) -> CudaResult<()> {
        let (mut rows, mut messages) = ([Step::default(); _], [LayoutMove::default(); Step::MOST_TOGETHER]);
        (0..).zip(steps).for_each(|(at, it)| (rows[at], messages[at]) = (it.step, it.message));
        let blocks = messages.iter().map(|it| it.copy.blocks()).max().unwrap_or(1).min(MAX_BLOCKS / steps.len());
        // SAFETY: passed on to the caller.
        unsafe {
            launch(kernels.admit_layouts, [1, steps.len()], queue.stream, &messages)?;
            queue.has_launched.set(true);
            launch(kernels.move_layouts, [blocks, steps.len()], queue.stream, &messages)?;
            launch(kernels.step, [1, steps.len()], queue.stream, &StepBatch { rows, phases: PUBLISH })
        }
    }
}
