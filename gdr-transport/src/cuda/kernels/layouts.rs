//! Launching the kernels that copy from one layout to another. The structs mirror those of `layouts.cu`.

use super::{Kernels, MAX_BLOCKS, Step, THREADS, launch};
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
            Some(Pieces::Members(_)) => unreachable!("each member has a launch of its own"),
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
struct Admission {
    step: Step,
    workspace: usize,
}

/// A step that `gdrt_step_layouts` does.
#[derive(Debug, Clone, Copy, Default)]
#[repr(C)]
pub(crate) struct LayoutStep {
    admission: Admission,
    copy: ViewCopy,
    blocks: usize,
}

#[derive(Default)]
#[repr(C)]
struct LayoutSteps {
    rows: [LayoutStep; Step::MOST_TOGETHER],
    next: [Admission; Step::MOST_TOGETHER],
    row_count: u32,
    next_count: u32,
}

impl LayoutStep {
    /// How much device memory the steps of one side of a mailbox need, ahead of their table. It must begin as zeros.
    pub const WORKSPACE_LEN: usize = 128;

    /// `buffer` takes the place of the step's own, and `room` is the mailbox's.
    pub fn new(step: Step, buffer: &View, room: usize, workspace: usize) -> Self {
        let room = (&View::from(Span { address: room, len: buffer.len() }), 0);
        let buffer = (buffer, workspace + Self::WORKSPACE_LEN);
        let copy =
            if step.flags & Step::SENDING != 0 { ViewCopy::new(room, buffer) } else { ViewCopy::new(buffer, room) };
        let blocks = copy.blocks().min(MAX_BLOCKS / Step::MOST_TOGETHER);
        Self { admission: Admission { step, workspace }, copy, blocks }
    }

    /// Launches `steps` together. The launch also waits for the turns of `next`, which must be launched after it.
    ///
    /// # Safety
    /// As for [`Queue::steps`], which holds for the workspaces and the tables too.
    pub unsafe fn launch(steps: &[Self], next: &[Self], kernels: &Kernels, queue: &Queue) -> CudaResult<()> {
        let mut all =
            LayoutSteps { row_count: steps.len() as u32, next_count: next.len() as u32, ..Default::default() };
        all.rows[..steps.len()].copy_from_slice(steps);
        all.next.iter_mut().zip(next).for_each(|(place, step)| *place = step.admission);
        let grid = [steps.iter().map(|it| it.blocks).max().unwrap_or(1), steps.len() + usize::from(!next.is_empty())];
        // SAFETY: passed on to the caller.
        unsafe { launch(kernels.step_layouts, grid, queue.stream, &all) }.map(|()| queue.has_launched.set(true))
    }
}
