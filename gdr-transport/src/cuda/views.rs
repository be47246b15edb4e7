//! Copies between views by the driver's own calls, which need no kernel of ours and take any kind of memory.

use smallvec::SmallVec;

use super::driver::*;
use super::{DevicePointer, Gpu, Queue, Stream};
use crate::layout::View;
use crate::os::Span;

const MEMORY_TYPE_UNIFIED: u32 = 4;
/// The driver's limit for the distance between two rows.
const MAX_PITCH: usize = i32::MAX as usize;

/// Copies of one length at regular distances, which take one call.
#[derive(Clone, Copy)]
struct Rows {
    /// The target and the source of the first.
    first: (Span, Span),
    pitches: (usize, usize),
    count: usize,
}

impl Rows {
    /// Adds a copy if it continues the rows.
    fn add(&mut self, (to, from): (Span, Span)) -> bool {
        let pitch = |next: Span, first: Span, pitch: usize| {
            let pitch_now = next.address.checked_sub(first.address + (self.count - 1) * pitch)?;
            let is_regular = next.len == first.len && (self.count == 1 || pitch_now == pitch);
            (is_regular && (first.len..=MAX_PITCH).contains(&pitch_now)).then_some(pitch_now)
        };
        let pitches = pitch(to, self.first.0, self.pitches.0).zip(pitch(from, self.first.1, self.pitches.1));
        pitches.map(|pitches| (self.pitches, self.count) = (pitches, self.count + 1)).is_some()
    }

    /// # Safety
    /// As for [`copy_piecewise`].
    unsafe fn copy(&self, queue: &Queue) -> CudaResult<()> {
        let (Self { first: (to, from), pitches, count: height }, width) = (*self, self.first.0.len);
        let side = |it: Span, pitch| Copy2dSide {
            memory_type: MEMORY_TYPE_UNIFIED,
            device: it.address,
            pitch,
            ..Default::default()
        };
        let rows = Copy2d { source: side(from, pitches.1), target: side(to, pitches.0), width, height };
        // SAFETY: passed on to the caller.
        unsafe {
            // The driver refuses rows that lie in different allocations, or have no memory between them.
            if height > 1 && cuMemcpy2DAsync_v2(&rows, queue.stream).is_ok() {
                return Ok(());
            }
            (0..height).try_for_each(|row| {
                cuMemcpyAsync(to.address + row * pitches.0, from.address + row * pitches.1, width, queue.stream)
            })
        }
    }
}

/// Copies with a call for each piece, or for each run of equal pieces at regular distances.
///
/// # Safety
/// Both views must stay allocated, and `target` be ours to write, until the stream has done the copies. That holds
/// after an error too.
pub(crate) unsafe fn copy_piecewise(queue: &Queue, target: &View, source: &View) -> CudaResult<()> {
    let mut copies = target.copies_from(source).peekable();
    while let Some(first) = copies.next() {
        let mut rows = Rows { first, pitches: (0, 0), count: 1 };
        while copies.next_if(|copy| rows.add(*copy)).is_some() {}
        // SAFETY: passed on to the caller.
        unsafe { rows.copy(queue) }?;
    }
    Ok(())
}

/// Copies between any two kinds of memory, and waits for that. It may call the driver.
///
/// # Safety
/// Both views must be valid, ready and of one length, and nothing else may use `target` meanwhile.
pub(crate) unsafe fn copy_now(target: &View, source: &View) -> CudaResult<()> {
    if source.len() == 0 {
        return Ok(());
    }
    let query = |view: &View| DevicePointer::query(view.extent().address);
    let Some(pointer) = query(target)?.or(query(source)?) else {
        // SAFETY: passed on to the caller; both are in host memory.
        unsafe { target.copy_from(source) };
        return Ok(());
    };
    let stream = Stream::new(&Gpu::open(pointer.ordinal, pointer.context)?)?;
    // SAFETY: passed on to the caller; the copies have ended when this returns.
    stream.with_queue(|queue| unsafe { copy_piecewise(queue, target, source) }).and(stream.synchronize())
}

/// Whether `gpu`'s kernels may touch all of `view`, which is device or managed memory of this process. A fault would end
/// the whole CUDA context. Memory of another GPU must be known to have peer access.
pub(crate) fn kernels_reach(gpu: &Gpu, view: &View) -> bool {
    let mut buffers: SmallVec<[Span; 1]> = view.buffers().collect();
    buffers.sort_unstable_by_key(|span| span.address);
    // Most members of a list share an allocation or a chunk with the one before.
    let check = |reached, span: &Span| if span.end() <= reached { Some(reached) } else { reach_span(gpu, *span) };
    buffers.iter().try_fold(0, check).is_some()
}

/// Where the allocation or the last chunk of `span` ends, if the kernels reach it.
fn reach_span(gpu: &Gpu, span: Span) -> Option<usize> {
    let pointer = DevicePointer::query(span.address).ok()?.filter(|pointer| pointer.range.contains(span))?;
    let is_reached = match pointer.context {
        Some(context) => context == gpu.context || (pointer.is_fully_mapped && pointer.ordinal != gpu.ordinal),
        None if pointer.is_fully_mapped => pointer.ordinal == gpu.ordinal,
        None => return gpu.accessible_chunks(span),
    };
    is_reached.then_some(pointer.range.end())
}
