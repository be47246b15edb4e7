//! A stream of our own, for copies.

use std::sync::Arc;

use super::Gpu;
use super::driver::*;
use super::pointer::{MEMORY_TYPE_DEVICE, MEMORY_TYPE_HOST};
use crate::os::Span;

#[derive(Debug)]
pub(crate) struct Stream {
    stream: Handle,
    gpu: Arc<Gpu>,
}

impl Stream {
    /// It does not synchronise with the default stream, and has the highest priority.
    pub fn new(gpu: &Arc<Gpu>) -> CudaResult<Self> {
        const NON_BLOCKING: u32 = 1;
        let _current = gpu.enter()?;
        // SAFETY: destroyed on drop.
        let stream = unsafe {
            let highest = output(|highest| cuCtxGetStreamPriorityRange(&mut 0, highest))?;
            output(|stream| cuStreamCreateWithPriority(stream, NON_BLOCKING, highest))?
        };
        Ok(Self { stream, gpu: Arc::clone(gpu) })
    }

    /// # Safety
    /// Both spans must stay allocated, and `target` be ours to write, until the stream has done the copy.
    pub unsafe fn copy(&self, target: Span, source: Span) -> CudaResult<()> {
        assert_eq!(target.len, source.len);
        let _current = self.gpu.enter()?;
        // SAFETY: passed on to the caller.
        unsafe { cuMemcpyAsync(target.address, source.address, source.len, self.stream) }
    }

    /// Copies an even number of bytes from host to device as two rows.
    ///
    /// # Safety
    /// As for [`copy`](Self::copy).
    pub unsafe fn copy_as_two_rows(&self, target: Span, source: Span) -> CudaResult<()> {
        assert!(target.len == source.len && source.len.is_multiple_of(2));
        let width = source.len / 2;
        let side = |memory_type| Copy2dSide { memory_type, pitch: width, ..Default::default() };
        let source = Copy2dSide { host: source.address, ..side(MEMORY_TYPE_HOST) };
        let target = Copy2dSide { device: target.address, ..side(MEMORY_TYPE_DEVICE) };
        let _current = self.gpu.enter()?;
        // SAFETY: passed on to the caller.
        unsafe { cuMemcpy2DAsync_v2(&Copy2d { source, target, width, height: 2 }, self.stream) }
    }

    /// The address by which [`write_value`](Self::write_value) reaches pinned host memory.
    pub fn device_address(&self, host: usize) -> CudaResult<usize> {
        let _current = self.gpu.enter()?;
        // SAFETY: a plain query.
        output(|address| unsafe { cuMemHostGetDevicePointer_v2(address, host, 0) })
    }

    /// Stores `value` once all earlier work of the stream is visible.
    ///
    /// # Safety
    /// The eight bytes at `address` must stay pinned and ours until the stream has written them.
    pub unsafe fn write_value(&self, address: usize, value: u64) -> CudaResult<()> {
        let _current = self.gpu.enter()?;
        // SAFETY: passed on to the caller.
        unsafe { cuStreamWriteValue64_v2(self.stream, address, value, 0) }
    }

    pub fn is_idle(&self) -> CudaResult<bool> {
        let _current = self.gpu.enter()?;
        // SAFETY: we own the stream.
        finished(unsafe { cuStreamQuery(self.stream) })
    }

    pub fn synchronize(&self) -> CudaResult<()> {
        let _current = self.gpu.enter()?;
        // SAFETY: we own the stream.
        unsafe { cuStreamSynchronize(self.stream) }
    }
}

impl Drop for Stream {
    fn drop(&mut self) {
        // SAFETY: we own the stream. Waiting first lets whatever its work points at be freed next.
        self.gpu.clean_up(|| unsafe { cuStreamSynchronize(self.stream).and(cuStreamDestroy_v2(self.stream)) });
    }
}
