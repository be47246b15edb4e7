//! Buffers that kernels read or write in stream order: those of channels and enqueued calls, and while the driver is
//! guarded, all that are on a GPU. Nothing here runs under the engine's lock, except when a guard is being raised.

use std::mem;
use std::sync::Arc;

use parking_lot::Mutex;

use super::located::{BufferRef, Located, cannot_order, dependencies, query};
use crate::cuda::{
    Dependency, DevicePointer, Gpu, Queue, RawStream, after_synchronous_calls, free_dropped_slices, set_flag_ahead,
};
use crate::error::{Error, ErrorKind, Result};
use crate::gpu::Gpus;
use crate::gpu::bounce::{Bounce, ContextState, Dependencies, DevicePool};
use crate::gpu::mailbox::Side;
use crate::layout::{Layout, View};
use crate::os::Span;
use crate::protocol::Role;

/// The CUDA contexts in which a context of ours has bounced buffers or run steps.
pub(crate) struct CudaContexts {
    all: Mutex<Vec<Arc<ContextState>>>,
    landing_limit: usize,
    device_pool: Arc<DevicePool>,
}

/// A device buffer that kernels will read or write.
pub(crate) struct Placed {
    pub cuda: Arc<ContextState>,
    /// With a layout, its extent.
    pub span: Span,
    pub layout: Option<Layout>,
    /// The events behind the work on the buffer's own stream.
    pub dependencies: Dependencies,
}

impl Placed {
    pub fn view(&self) -> View {
        View::new(self.span, self.layout.as_ref())
    }

    pub fn queue(gpu: &Gpu, stream: RawStream) -> Result<Queue> {
        let text = "the stream belongs to another CUDA context than the buffer; use a stream of the buffer's GPU";
        Queue::on(gpu, stream).map_err(cannot_order)?.ok_or_else(|| Error::new(ErrorKind::InvalidArgument, text))
    }
}

impl CudaContexts {
    pub fn new(landing_limit: usize, device_pool: Arc<DevicePool>) -> Self {
        Self { all: Mutex::default(), landing_limit, device_pool }
    }

    /// Checks a buffer for stream-ordered use, on `stream` if that is known.
    pub fn place(&self, buffer: BufferRef, stream: Option<RawStream>) -> Result<Placed> {
        let BufferRef { span, known_host, streams, .. } = buffer;
        free_dropped_slices();
        let stream_of_work = streams[0].or(stream);
        let pointer = match span.len {
            _ if known_host => None,
            // Any address will do for no bytes, but it may be all that names a GPU.
            0 => stream_of_work.map_or_else(|| query(span).ok().flatten(), |_| None),
            _ => buffer.query()?,
        };
        if pointer.is_none() && span.len > 0 {
            let text = "stream-ordered transfers take device or managed memory, and this buffer is in host memory; \
                        use an ordinary send or receive, with a stream to order it after";
            return Err(Error::new(ErrorKind::InvalidArgument, text));
        }
        let cuda = self.of(pointer, stream_of_work)?;
        buffer.view().buffers().try_for_each(|span| cuda.gpu.check_mapped(span))?;
        set_flag_ahead(&cuda.gpu);
        let others = buffer.all_streams().filter(|own| stream.is_none_or(|it| it.stream != own.stream));
        let dependencies = dependencies(others, |it| Dependency::after(it, Some(&cuda.gpu)))?;
        Ok(Placed { dependencies, cuda, span, layout: buffer.layout.cloned() })
    }

    /// Does what [`Located::find`] does, for an ordinary transfer that must not call the driver later.
    ///
    /// # Safety
    /// The buffer must stay valid until its request has finished.
    pub unsafe fn locate(&self, buffer: BufferRef, role: Role) -> Result<Located> {
        let (BufferRef { known_host, streams, .. }, mut located) = (buffer, Located::on_host(&buffer));
        let pointer = if known_host { None } else { buffer.query()? };
        let stream = streams[0].or(streams[1]);
        if pointer.is_some() || stream.is_some() {
            let cuda = self.of(pointer, stream)?;
            located.dependencies =
                dependencies(buffer.all_streams(), |it| Dependency::after_even_if_idle(it, Some(&cuda.gpu)))?;
            if stream.is_none() {
                after_synchronous_calls(&cuda.gpu, |dependency| located.dependencies.push(dependency))?;
            }
            // SAFETY: passed on to the caller.
            unsafe { self.bounce_in(cuda, &mut located, pointer.is_some(), role) }?;
        }
        Ok(located)
    }

    /// Bounces a buffer that [needs the driver](Located::needs_driver), and that nothing has touched yet.
    ///
    /// # Safety
    /// As for [`locate`](Self::locate).
    pub unsafe fn bounce<A>(&self, buffer: &mut Located, role: Role, gpus: &Gpus<A>) -> Result<()> {
        let (ordinal, context) = match buffer.gpu() {
            Some(gpu) => gpus[gpu].gpu.place(),
            None => buffer.dependencies[0].place()?,
        };
        // SAFETY: passed on to the caller.
        unsafe { self.bounce_in(self.get(ordinal, Some(context))?, buffer, buffer.gpu().is_some(), role) }
    }

    /// Has a transfer go on without CUDA calls. A host buffer stays where it is, and waits for a step of no bytes.
    ///
    /// # Safety
    /// The buffer must stay valid until its request has finished.
    unsafe fn bounce_in(
        &self,
        cuda: Arc<ContextState>,
        buffer: &mut Located,
        on_device: bool,
        role: Role,
    ) -> Result<()> {
        let side = if on_device && role == Role::Recv { Side::Receiving } else { Side::Sending };
        if on_device {
            buffer.view().buffers().try_for_each(|span| cuda.gpu.check_mapped(span))?;
        }
        let mut bounce = Bounce::ordinary(cuda, side, if on_device { buffer.view() } else { View::default() })?;
        // SAFETY: passed on to the caller.
        unsafe { bounce.start_apart(mem::take(&mut buffer.dependencies)) };
        if on_device {
            *buffer = Located { gates: buffer.gates.take(), ..Located::bounced(bounce) };
        } else {
            buffer.bounce = Some(Box::new(bounce));
        }
        Ok(())
    }

    fn get(&self, ordinal: usize, context: Option<usize>) -> Result<Arc<ContextState>> {
        let mut all = self.all.lock();
        if let Some(known) = all.iter().rfind(|cuda| cuda.gpu.serves(ordinal, context)) {
            return Ok(Arc::clone(known));
        }
        // A reset of a CUDA context leaves its bounce buffers and its thread behind.
        all.retain(|cuda| cuda.gpu.is_alive());
        let cuda = Arc::new(ContextState::new(
            Gpu::open(ordinal, context)?,
            self.landing_limit,
            Arc::clone(&self.device_pool),
        )?);
        all.push(Arc::clone(&cuda));
        Ok(cuda)
    }

    /// The context of a device buffer. For a buffer of no bytes, or in host memory, it is that of `stream`.
    fn of(&self, pointer: Option<DevicePointer>, stream: Option<RawStream>) -> Result<Arc<ContextState>> {
        let of_stream = || stream.map(RawStream::place).transpose().map_err(cannot_order);
        match pointer {
            Some(DevicePointer { ordinal, context: context @ Some(_), .. }) => self.get(ordinal, context),
            Some(pointer) => {
                let context = of_stream().ok().flatten().filter(|(ordinal, _)| *ordinal == pointer.ordinal);
                self.get(pointer.ordinal, context.map(|(_, context)| context))
            }
            None => {
                let (ordinal, context) = of_stream()?.map_or_else(Gpu::current, Ok)?;
                self.get(ordinal, Some(context))
            }
        }
    }
}

impl Drop for CudaContexts {
    fn drop(&mut self) {
        self.all.get_mut().iter().for_each(|cuda| cuda.finish_tasks());
    }
}
