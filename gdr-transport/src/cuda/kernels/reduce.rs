//! Launching the kernel that reduces. The struct mirrors that of `reduce.cu`.

use super::{Kernels, MAX_BLOCKS, THREADS, launch};
use crate::cuda::{CudaResult, Stream};

/// What a thread loads of one rank at once.
const BYTES_PER_THREAD: usize = 16;

#[derive(Debug)]
#[repr(C)]
pub(crate) struct Reduction {
    /// The elements of `rank`. Each other rank's are in its slot.
    pub own: usize,
    pub slots: usize,
    pub stride: usize,
    /// The second may be 0.
    pub targets: [usize; 2],
    pub count: usize,
    pub rank: u32,
    pub ranks: u32,
    pub data_type: u32,
    pub op: u32,
}

impl Stream {
    /// # Safety
    /// `kernels` must be of this context. All that `reduction` points at must be aligned to `element_size`, and in reach of
    /// its kernels until the stream has done it.
    pub unsafe fn reduce(&self, kernels: &Kernels, reduction: &Reduction, element_size: usize) -> CudaResult<()> {
        let blocks = (reduction.count * element_size).div_ceil(BYTES_PER_THREAD * THREADS as usize);
        let _current = self.gpu.enter()?;
        // SAFETY: passed on to the caller.
        unsafe { launch(kernels.reduce, [blocks.clamp(1, MAX_BLOCKS), 1], self.stream, reduction) }
    }
}
