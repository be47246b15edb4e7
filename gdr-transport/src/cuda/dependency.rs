//! Ordering after the application's streams.

use std::sync::Arc;

use super::driver::*;
use super::gpu::{current_context, is_context_alive};
use super::{Current, Gpu};

/// An application's stream, valid for the duration of the call that names it.
#[derive(Debug, Clone, Copy)]
pub struct RawStream {
    pub(crate) stream: usize,
    pub(crate) context: Option<usize>,
}

impl RawStream {
    /// The stream's CUDA context. That of a default stream is `gpu`'s, or with no `gpu`, the calling thread's.
    pub(super) fn context(self, gpu: Option<&Gpu>) -> CudaResult<Handle> {
        match (self.context, gpu) {
            (Some(context), _) => Ok(context),
            // SAFETY: the stream is valid.
            _ if self.stream > PER_THREAD_STREAM => output(|context| unsafe { cuStreamGetCtx(self.stream, context) }),
            (None, Some(gpu)) => Ok(gpu.context),
            (None, None) => current_context(),
        }
    }

    /// Its GPU's ordinal and its context.
    pub(crate) fn place(self) -> CudaResult<(usize, Handle)> {
        let _current = Current::enter(self.context(None)?)?;
        Gpu::current()
    }
}

/// A CUDA event behind the work that was on a stream. It is *open* once that has finished. The host polls it: if one of
/// our streams waited for it, other messages would queue behind the application's kernel.
#[derive(Debug)]
pub(crate) struct Dependency {
    pub(super) event: Handle,
    pub(super) context: Handle,
    context_id: u64,
    /// The dependency that owns the event, if this one does not.
    owner: Option<Arc<Dependency>>,
}

/// An event in the current context.
pub(super) fn create_event() -> CudaResult<Handle> {
    const DISABLE_TIMING: u32 = 2;
    output(|event| cuEventCreate(event, DISABLE_TIMING))
}

impl Dependency {
    /// A dependency on the work that is on `stream` now, or `None` if it is idle. `gpu` is where the buffer is.
    pub fn after(stream: RawStream, gpu: Option<&Gpu>) -> CudaResult<Option<Self>> {
        let (context, stream) = (stream.context(gpu)?, stream.stream);
        let _current = Current::enter(context)?;
        // SAFETY: the stream is valid, and of that context.
        unsafe { if finished(cuStreamQuery(stream))? { Ok(None) } else { Self::record(stream, context).map(Some) } }
    }

    /// # Safety
    /// `stream` must be a stream of `context`, which is current.
    pub(super) unsafe fn record(stream: Handle, context: Handle) -> CudaResult<Self> {
        // SAFETY: passed on to the caller.
        let context_id = output(|id| unsafe { cuCtxGetId(context, id) })?;
        let dependency = Self { event: create_event()?, context, context_id, owner: None };
        // SAFETY: passed on to the caller.
        unsafe { cuEventRecord(dependency.event, stream) }.map(|()| dependency)
    }

    /// Its GPU's ordinal and its context.
    pub fn place(&self) -> CudaResult<(usize, Handle)> {
        let _current = Current::enter(self.context)?;
        Gpu::current()
    }

    /// A dependency that shares `other`'s event.
    pub(super) fn sharing(other: &Arc<Self>) -> Self {
        Self { owner: Some(Arc::clone(other)), ..**other }
    }

    /// False once its context has been reset or destroyed. The event's handle may be another's by then.
    pub(super) fn is_alive(&self) -> bool {
        is_context_alive(self.context, self.context_id)
    }

    pub fn is_open(&self) -> CudaResult<bool> {
        let _current = Current::enter(self.context)?;
        // SAFETY: we own the event.
        finished(unsafe { cuEventQuery(self.event) })
    }
}

impl Drop for Dependency {
    fn drop(&mut self) {
        if self.owner.is_none()
            && self.is_alive()
            && let Ok(_current) = Current::enter(self.context)
        {
            // SAFETY: we own the event.
            _ = unsafe { cuEventDestroy_v2(self.event) };
        }
    }
}
