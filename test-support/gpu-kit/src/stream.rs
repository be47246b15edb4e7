//! Streams, and slow kernels to put on them.

use std::ffi::CStr;
use std::ops::RangeBounds;
use std::time::Duration;

use cudarc::driver::result::stream::StreamKind;
use cudarc::driver::{result, sys};

use crate::{Buffer, Gpu, Kind};

// Few enough that every block is resident at once, so the delay is paid only once.
const GRID: (u32, u32, u32) = (32, 1, 1);
const BLOCK: (u32, u32, u32) = (256, 1, 1);

/// A non-blocking stream. Dropping it waits for its work.
#[derive(Debug)]
pub struct Stream {
    gpu: Gpu,
    raw: usize,
}

impl Stream {
    pub(crate) fn new(gpu: &Gpu) -> Self {
        let raw = gpu.with_current(|| result::stream::create(StreamKind::NonBlocking)).expect("cuStreamCreate");
        Self { gpu: gpu.clone(), raw: raw as usize }
    }

    /// The driver's handle.
    pub fn raw(&self) -> sys::CUstream {
        self.raw as sys::CUstream
    }

    /// Waits for the work queued so far.
    pub fn synchronize(&self) {
        // SAFETY: the stream lives as long as `self`.
        self.gpu.with_current(|| unsafe { result::stream::synchronize(self.raw()) }).expect("cuStreamSynchronize");
    }

    /// Whether all the work queued so far has finished.
    pub fn is_idle(&self) -> bool {
        // SAFETY: the stream lives as long as `self`.
        match self.gpu.with_current(|| unsafe { sys::cuStreamQuery(self.raw()) }) {
            sys::CUresult::CUDA_SUCCESS => true,
            sys::CUresult::CUDA_ERROR_NOT_READY => false,
            error => panic!("cuStreamQuery: {error:?}"),
        }
    }

    /// Queues a kernel that only keeps the stream and the GPU busy for `delay`.
    pub fn delay(&self, delay: Duration) {
        self.launch(c"delayed_fill", delay, 0, 0, 0);
    }

    /// Queues a kernel that waits for `delay` and then sets `range` of `buffer` to `byte`.
    pub fn fill_after(&self, delay: Duration, buffer: &Buffer, range: impl RangeBounds<usize>, byte: u8) {
        let range = buffer.checked(range);
        self.launch(c"delayed_fill", delay, kernel_address(buffer) + range.start as u64, range.len(), byte.into());
    }

    /// Queues a kernel that waits for `delay` and then copies all of `source` to the start of `target`.
    pub fn copy_after(&self, delay: Duration, source: &Buffer, target: &Buffer) {
        let len = target.checked(..source.len()).len();
        self.launch(c"delayed_copy", delay, kernel_address(target), len, kernel_address(source));
    }

    fn launch(&self, name: &CStr, delay: Duration, target: u64, len: usize, operand: u64) {
        let mut values = [delay.as_nanos() as u64, target, len as u64, operand];
        let mut parameters = values.each_mut().map(|value| std::ptr::from_mut(value).cast());
        self.gpu.with_current(|| {
            // SAFETY: both kernels take these four words, the ranges were checked, and a buffer waits for its GPU
            // before it is freed.
            unsafe { result::launch_kernel(self.gpu.kernel(name), GRID, BLOCK, 0, self.raw(), &mut parameters) }
                .expect("cuLaunchKernel");
        });
    }
}

fn kernel_address(buffer: &Buffer) -> u64 {
    assert_ne!(buffer.kind(), Kind::Pageable, "a kernel cannot reach pageable memory");
    buffer.address()
}

impl Drop for Stream {
    fn drop(&mut self) {
        // SAFETY: the stream is ours and is not used again.
        self.gpu.with_current(|| unsafe {
            let _ = result::stream::synchronize(self.raw());
            let _ = result::stream::destroy(self.raw());
        });
    }
}
