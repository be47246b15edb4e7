//! A stream of our own, for copies.

use std::sync::Arc;
use std::thread;

use super::driver::*;
use super::pointer::{MEMORY_TYPE_DEVICE, MEMORY_TYPE_HOST};
use super::{Dependency, Gpu, Queue};
use crate::os::Span;

#[derive(Debug)]
pub(crate) struct Stream {
    pub(super) stream: Handle,
    pub(super) gpu: Arc<Gpu>,
}

/// A stream in the current context that does not synchronise with the default stream, and has the highest priority.
pub(super) fn create() -> CudaResult<Handle> {
    const NON_BLOCKING: u32 = 1;
    let highest = output(|highest| cuCtxGetStreamPriorityRange(&mut 0, highest))?;
    output(|stream| cuStreamCreateWithPriority(stream, NON_BLOCKING, highest))
}

impl Stream {
    pub fn new(gpu: &Arc<Gpu>) -> CudaResult<Self> {
        let _current = gpu.enter()?;
        Ok(Self { stream: create()?, gpu: Arc::clone(gpu) })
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

    /// Stores `value` once all earlier work of the stream is visible.
    ///
    /// # Safety
    /// The eight bytes at `address` must stay pinned and ours until the stream has written them.
    pub unsafe fn write_value(&self, address: usize, value: u64) -> CudaResult<()> {
        // SAFETY: passed on to the caller.
        self.with_queue(|queue| unsafe { queue.write_value(address, value) })
    }

    /// Lets `enqueue` put work on it.
    pub fn with_queue<T>(&self, enqueue: impl FnOnce(&Queue) -> CudaResult<T>) -> CudaResult<T> {
        // SAFETY: we own the stream.
        enqueue(&unsafe { Queue::new(self.stream, self.gpu.enter()?) })
    }

    /// A dependency on the stream's work so far.
    pub fn dependency(&self) -> CudaResult<Dependency> {
        let _current = self.gpu.enter()?;
        // SAFETY: we own the stream.
        unsafe { Dependency::record(self.stream, self.gpu.context) }
    }

    pub fn is_idle(&self) -> CudaResult<bool> {
        self.with_queue(Queue::is_idle)
    }

    pub fn synchronize(&self) -> CudaResult<()> {
        let _current = self.gpu.enter()?;
        // SAFETY: we own the stream.
        unsafe { cuStreamSynchronize(self.stream) }
    }

    /// As [`synchronize`](Self::synchronize), but it waits for no other stream even under a [sanitizer](super::sanitizer).
    pub fn synchronize_by_event(&self) -> CudaResult<()> {
        let by_event = |end: Dependency| {
            while !end.is_open()? {
                thread::yield_now();
            }
            Ok(())
        };
        // Callers release the buffers of the stream's work next, so this has to wait even if the event fails.
        self.dependency().and_then(by_event).or_else(|_| self.synchronize())
    }
}

impl Drop for Stream {
    fn drop(&mut self) {
        // SAFETY: we own the stream. Waiting first lets whatever its work points at be freed next.
        self.gpu.clean_up(|| unsafe { cuStreamSynchronize(self.stream).and(cuStreamDestroy_v2(self.stream)) });
    }
}
