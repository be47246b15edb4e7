//! What it takes to let another PCI device, or the CPU, reach a GPU's memory.

use std::ffi::{c_int, c_uint, c_void};
use std::os::fd::{FromRawFd, OwnedFd};

use smallvec::SmallVec;

use super::driver::*;
use super::pointer::MEMORY_TYPE_DEVICE;
use super::{Block, Gpu};
use crate::os::Span;

/// One allocation, or one chunk of virtual memory.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct Extent {
    /// The driver's id for it, which unlike the address is never reused within a process.
    pub buffer_id: u64,
    pub span: Span,
}

impl Extent {
    pub fn exists(&self) -> bool {
        Block::exists(self.buffer_id, self.span.address)
    }
}

/// Whether the pages of some memory can be held in place for another device. From best to worst.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Pinning {
    Offered,
    /// The driver does not promise it, but the attempt is harmless.
    Doubtful,
    /// The driver may move the pages. The text names the kind of memory.
    Impossible(&'static str),
}

/// What lies behind a range of device addresses.
#[derive(Debug)]
pub(crate) struct Backing {
    /// The extents in address order. There is at least one.
    pub extents: SmallVec<[Extent; 1]>,
    pub pinning: Pinning,
}

impl Backing {
    pub fn of(gpu: &Gpu, span: Span) -> CudaResult<Self> {
        let (mut extent, mut pinning) = extent_at(gpu, span.address)?;
        let mut extents = SmallVec::from_buf([extent]);
        while extent.span.end() < span.end() {
            let (next, next_pinning) = extent_at(gpu, extent.span.end())?;
            (extent, pinning) = (next, pinning.max(next_pinning));
            extents.push(extent);
        }
        Ok(Self { extents, pinning })
    }

    /// The span that covers all the extents.
    pub fn span(&self) -> Span {
        self.extents[0].span.hull(self.extents[self.extents.len() - 1].span)
    }
}

fn extent_at(gpu: &Gpu, address: usize) -> CudaResult<(Extent, Pinning)> {
    const NAMES: [c_uint; 8] = [1, 2, 7, 8, 11, 12, 15, 17];
    // Some are narrower than 64 bits, which on a little-endian machine leaves the upper half zero.
    let mut values = [0usize; NAMES.len()];
    let places = values.each_mut().map(|value| std::ptr::from_mut(value).cast::<c_void>());
    // SAFETY: each place is as large as its attribute.
    unsafe { cuPointerGetAttributes(NAMES.len() as c_uint, NAMES.as_ptr(), places.as_ptr(), address) }?;
    let [context, memory_type, buffer_id, managed, start, len, rdma_capable, pool] = values;
    if memory_type != MEMORY_TYPE_DEVICE as usize && managed == 0 {
        return Err(CudaError::Unmapped);
    }
    let mut span = Span { address: start, len };
    // For virtual memory, that was the whole reservation.
    if context == 0 && pool == 0 {
        let _current = gpu.enter()?;
        cuMemGetAddressRange_v2(&mut span.address, &mut span.len, address)?;
    }
    let pinning = match (managed != 0, rdma_capable != 0, pool != 0) {
        (true, _, _) => Pinning::Impossible("managed memory"),
        (false, true, _) => Pinning::Offered,
        (false, false, true) => Pinning::Impossible("memory from a stream-ordered pool"),
        (false, false, false) => Pinning::Doubtful,
    };
    Ok((Extent { buffer_id: buffer_id as u64, span }, pinning))
}

/// A descriptor for the pages that are behind a range now.
pub(crate) struct DmaBuf {
    pub descriptor: OwnedFd,
    /// Where in it the range starts.
    pub offset: usize,
}

impl DmaBuf {
    pub fn export(gpu: &Gpu, span: Span) -> CudaResult<Self> {
        const DMA_BUF: c_uint = 1;
        let pages = span.widened_to(rustix::param::page_size());
        let _current = gpu.enter()?;
        // SAFETY: the driver checks the range, and on success the descriptor is new and ours.
        let descriptor = unsafe {
            let raw = output(|raw| cuMemGetHandleForAddressRange(raw, pages.address, pages.len, DMA_BUF, 0))?;
            OwnedFd::from_raw_fd(raw)
        };
        Ok(Self { descriptor, offset: span.address - pages.address })
    }
}

const SCOPE_OWNER: c_int = 100;

/// Whether `gpu` needs [`flush_remote_writes`]. It does not if the hardware orders another device's writes by itself,
/// or if the driver offers no flush. Work that is submitted later sees the writes even then.
pub(crate) fn wants_flush(gpu: &Gpu) -> bool {
    const FLUSH_OPTIONS: c_uint = 117;
    const WRITES_ORDERING: c_uint = 118;
    const BY_HOST: c_int = 1;
    gpu.attribute(WRITES_ORDERING) < SCOPE_OWNER && gpu.attribute(FLUSH_OPTIONS) & BY_HOST != 0
}

/// Waits until what other devices have written is visible to `gpu`.
pub(crate) fn flush_remote_writes(gpu: &Gpu) -> CudaResult<()> {
    const CURRENT_CONTEXT: c_uint = 0;
    let _current = gpu.enter()?;
    cuFlushGPUDirectRDMAWrites(CURRENT_CONTEXT, SCOPE_OWNER as c_uint)
}
