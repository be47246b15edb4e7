//! The engine's side of memory: allocations and registrations, and transfers in stream order.

use std::mem;
use std::sync::{Arc, mpsc};
use std::time::{Duration, Instant};

use super::calls::Engine;
use super::env::Env;
use super::requests::{Orphan, RequestId};
use super::sends::Params;
use super::worker::Worker;
use crate::config::Size;
use crate::cuda::{
    CudaResult, DeviceMemory, FreeGuard, Gpu, Queue, RawStream, Tracking, may_a_stream_wait, wait_for_background,
};
use crate::error::{Error, ErrorKind, Result};
use crate::gdr::RegisteredMemory;
use crate::gpu::bounce::{Bounce, ContextState, Dependencies};
use crate::gpu::scratch::Scratch;
use crate::gpu::{AwaitedStep, DriverGuard};
use crate::layout::View;
use crate::link::rdma::Nics;
use crate::memory::{self, BufferRef, KeepAlive, Located, Placed, query};
use crate::os::{self, Mapping, Span};
use crate::protocol::{Filter, PeerId, Role};

/// How long a drop waits for its free. That is enough unless a peer or a stream is busy, so that the program's own
/// next allocation finds the memory.
const QUICK_FREE: Duration = Duration::from_millis(5);

#[derive(Debug)]
pub(crate) enum Allocation {
    Host(Mapping),
    Device(DeviceMemory),
}

impl Allocation {
    pub fn address(&self) -> usize {
        match self {
            Self::Host(mapping) => mapping.span().address,
            Self::Device(memory) => memory.span().address,
        }
    }
}

impl Engine {
    pub fn alloc(&self, ordinal: Option<usize>, len: usize) -> Result<Allocation> {
        self.check_process()?;
        let Some(ordinal) = ordinal else {
            let resources = &mut self.lock()?.env.resources;
            let failed = Error::system(format!("allocate {} of host memory", Size(len)));
            let mapping = resources.shared_host.allocate(len).map_err(failed)?;
            resources.gdr.keep_host(mapping.span());
            return Ok(Allocation::Host(mapping));
        };
        let memory = Gpu::open(ordinal, None).and_then(|gpu| self.alloc_on(&gpu, len));
        let failed = |error| {
            Error::new(ErrorKind::Cuda, format_args!("cannot allocate {} on GPU {ordinal}: {error}", Size(len)))
        };
        memory.inspect(|memory| memory.allow_reuse(|| true)).map(Allocation::Device).map_err(failed)
    }

    /// Allocates device memory. It does so outside the lock, since a stream may be waiting for the engine.
    pub fn alloc_on(&self, gpu: &Arc<Gpu>, len: usize) -> CudaResult<DeviceMemory> {
        DeviceMemory::new_or_spare(gpu, len).or_else(|_| {
            // What the program has dropped may be all that is lacking.
            self.worker.lock_when_free().wait_for(|worker| (!worker.env.requests.has_pending_frees()).then_some(()));
            wait_for_background();
            DeviceMemory::new_or_spare(gpu, len)
        })
    }

    /// Has peers unmap the memory, and frees it. It waits for neither a peer nor a stream.
    pub fn free(&self, allocation: Allocation) {
        // A forked child must not call the driver.
        let Ok(mut worker) = self.lock() else { return mem::forget(allocation) };
        let env = &mut worker.env;
        let memory = match allocation {
            Allocation::Device(memory) => memory,
            // It simply lives on in a peer's mapping, so there is no answer to wait for.
            Allocation::Host(mapping) => {
                env.resources.shared_host.forget(&mapping);
                revoke(env, mapping.span());
                return drop(worker);
            }
        };
        let peers = revoke(env, memory.span());
        // Beside a waiting step the next allocation has to find it spare, however late the clean-up thread runs.
        if peers.is_empty() && may_a_stream_wait() {
            drop(worker);
            return memory.drop_without_waiting();
        }
        let (freed, awaited) = mpsc::channel::<()>();
        let unmapped = await_unmapping(env, &peers, self.settings.close_patience());
        env.requests.orphan(unmapped, Orphan { _memory: Some(KeepAlive::new(Box::new((memory, freed)))), owner: None });
        worker.remove_finished_orphans();
        worker.hand_over();
        drop(worker);
        // The clean-up thread would be waiting for itself.
        if !os::is_library_thread() {
            _ = awaited.recv_timeout(QUICK_FREE);
        }
    }

    pub fn release(&self, BufferRef { span, .. }: BufferRef) -> Result<()> {
        let mut worker = self.lock()?;
        let env = &mut worker.env;
        if env.resources.gdr.is_in_use(span) || env.peers.iter_mut().any(|peer| peer.connection.exports.is_in_use(span))
        {
            let text = "cannot release an allocation that a transfer is still using";
            return Err(Error::new(ErrorKind::InvalidArgument, text));
        }
        let peers = revoke(env, span);
        let unmapped = await_unmapping(env, &peers, self.settings.connect_timeout);
        worker.wait_for(|worker| worker.take_result(unmapped)).map(drop)
    }

    /// # Safety
    /// Host memory must stay mapped until it is released or the context is gone.
    pub unsafe fn register(&self, buffer: BufferRef) -> Result<()> {
        let (span, mut worker) = (buffer.span, self.lock()?);
        if worker.env.resources.gpus.guards.is_guarded() {
            drop(worker);
            // Device memory will be registered by its first transfer.
            if span.len > 0 && query(span)?.is_none() {
                self.lock()?.env.resources.gdr.keep_host(span);
            }
            return Ok(());
        }
        match worker.locate(buffer)?.gpu() {
            None if span.len > 0 => worker.env.resources.gdr.keep_host(span),
            // A failure is not an error here: the transfers will stage, and say why.
            Some(gpu) if self.nics.is_open() => drop(worker.env.resources.register_device(gpu, span)),
            _ => {}
        }
        Ok(())
    }

    pub fn nics(&self) -> &Arc<Nics> {
        &self.nics
    }

    /// Has the NICs nearest to the GPU in use, if there is one, carry this context's messages.
    pub fn find_nearest_nics(&self) {
        if self.nics.get().is_ok_and(|nics| nics.len() > 1)
            && let Ok(mut worker) = self.lock()
            && let Some(gpu) = worker.env.resources.gpus.in_use()
        {
            let resources = &mut worker.env.resources;
            resources.gdr.nearest_nic(&resources.gpus[gpu].gpu);
        }
    }

    /// See [`memory::copy_if_in_place`].
    ///
    /// # Safety
    /// `outgoing` must be valid during the call.
    pub unsafe fn copy_if_in_place(
        &self,
        outgoing: BufferRef,
        incoming: BufferRef,
        names_layout: bool,
        timeout: &mut Option<Duration>,
    ) -> Result<Option<Scratch>> {
        self.check_process()?;
        // SAFETY: passed on to the caller.
        unsafe {
            memory::copy_if_in_place(outgoing, incoming, names_layout, timeout, &self.scratch, self.settings.spin_time)
        }
    }

    /// Checks a buffer for stream-ordered use, on `stream` if that is known.
    pub fn place(&self, buffer: BufferRef, stream: Option<RawStream>) -> Result<Placed> {
        self.check_process()?;
        self.cuda_contexts.place(buffer, stream)
    }

    /// Guards the driver, once every CUDA call that unfinished requests still need has been issued. It waits for those
    /// whose bytes are moving. Meanwhile new transfers are bounced, so that steady traffic cannot keep it waiting.
    pub fn guard_driver(&self) -> Result<DriverGuard> {
        let (deadline, mut requested) = (Instant::now() + self.settings.connect_timeout, None);
        let guard = self.lock()?.wait_until(Some(deadline), |worker| {
            let guard = self.try_guard_driver(worker).transpose();
            if guard.is_none() && requested.is_none() {
                requested = Some(worker.env.resources.gpus.guards.request());
            }
            guard
        });
        guard.unwrap_or_else(|| {
            let text = "cannot make a stream wait: a transfer of device memory is still under way after \
                        GDRT_CONNECT_TIMEOUT, and its CUDA calls could be blocked by that wait; let it finish first";
            Err(Error::new(ErrorKind::Timeout, text))
        })
    }

    fn try_guard_driver(&self, Worker { env, sends, receives, .. }: &mut Worker) -> Result<Option<DriverGuard>> {
        if !env.resources.gpus.guards.is_guarded() {
            let sends_are_clear = sends.bounce_all(env, &self.cuda_contexts)?;
            if !(receives.bounce_all(env, &self.cuda_contexts)? && sends_are_clear) {
                return Ok(None);
            }
            receives.download_kept_messages();
        }
        Ok(Some(env.resources.gpus.guards.grant()))
    }

    /// Guards the driver until `steps` have passed. They need nothing of this engine, but the peer's steps may depend on
    /// an ordinary message.
    pub fn guard_driver_until(&self, steps: impl IntoIterator<Item = AwaitedStep>) -> Result<()> {
        let _meanwhile = self.guard_driver()?;
        let guards = &mut self.lock()?.env.resources.gpus.guards;
        steps.into_iter().for_each(|step| guards.extend_until(step));
        Ok(())
    }

    /// # Safety
    /// The buffer must stay valid until the request has finished.
    pub unsafe fn enqueue_send(
        &self,
        to: PeerId,
        stream: RawStream,
        buffer: Placed,
        tracking: Option<Tracking>,
        params: Params,
    ) -> Result<RequestId> {
        let (bounce, queue, dependencies) = self.bounce_on(stream, buffer, Bounce::enqueued_send)?;
        // SAFETY: the queue is of the buffer's CUDA context, and the request keeps the bounce buffer.
        let launched = unsafe { bounce.send_on(&queue, &dependencies, tracking.as_ref()) };
        let mut worker = self.lock()?;
        let Worker { env, sends, .. } = &mut *worker;
        let id = match launched {
            Ok(()) => sends.post(env, to, Located::bounced(bounce), &params),
            Err(error) if bounce.outcome().is_some() => return Err(error),
            // A launch that was accepted may still read the buffer, so the request fails only behind it.
            Err(error) => env.refuse(Role::Send, Located::bounced(bounce), error),
        };
        worker.hand_over();
        id
    }

    /// # Safety
    /// As for [`enqueue_send`](Self::enqueue_send).
    pub unsafe fn enqueue_recv(
        &self,
        from: Filter,
        stream: RawStream,
        buffer: Placed,
        tracking: Option<Tracking>,
        params: Params,
    ) -> Result<RequestId> {
        let (mut bounce, queue, dependencies) = self.bounce_on(stream, buffer, Bounce::enqueued_recv)?;
        bounce.keep_while_awaited((FreeGuard::new(), self.guard_driver()?));
        // Posted first: once the stream waits, another thread's `cudaFree` can hold up our next driver call until then.
        let (launch, mut worker) = (bounce.launch(), self.lock()?);
        let Worker { env, receives, .. } = &mut *worker;
        let id = receives.post(env, from, Located::bounced(bounce))?;
        env.requests.set_timeout(id, params.timeout);
        worker.hand_over();
        drop(worker);
        // SAFETY: the queue is of the buffer's CUDA context, and the request keeps the bounce buffer.
        match unsafe { launch.on(&queue, &dependencies, tracking.as_ref()) } {
            Ok(()) => {}
            Err(error) if launch.outcome().is_some() => {
                self.abandon(id);
                return Err(error);
            }
            // A launch that was accepted may still write the buffer, so the request fails only behind it.
            Err(error) => self.lock()?.cancel(id, error),
        }
        Ok(id)
    }

    /// Sends the first `len` bytes of `memory`, with no CUDA call. The send is synchronous, since a CPU would have to read
    /// an eager message.
    ///
    /// # Safety
    /// The memory must be registered with this engine's NICs, and stay unchanged until the request has finished.
    pub unsafe fn send_registered(
        &self,
        to: PeerId,
        memory: &Arc<RegisteredMemory>,
        len: usize,
        params: Params,
    ) -> Result<RequestId> {
        let Worker { env, sends, receives, .. } = &mut *self.lock()?;
        receives.check_room_for_request(env)?;
        sends.post(env, to, Located::in_registered(memory, len), &Params { synchronous: true, ..params })
    }

    /// Receives into the first `len` bytes of `memory`, with no CUDA call. The caller has to flush them.
    ///
    /// # Safety
    /// The memory must be registered with this engine's NICs, and otherwise unused until the request has finished.
    pub unsafe fn recv_registered(
        &self,
        from: Filter,
        memory: &Arc<RegisteredMemory>,
        len: usize,
    ) -> Result<RequestId> {
        let Worker { env, receives, .. } = &mut *self.lock()?;
        receives.check_room_for_request(env)?;
        receives.post(env, from, Located::in_registered(memory, len))
    }

    /// Makes a bounce buffer whose step is still to be launched, on the queue and after the events that come with it.
    fn bounce_on(
        &self,
        stream: RawStream,
        buffer: Placed,
        make: impl FnOnce(Arc<ContextState>, View) -> Result<Bounce>,
    ) -> Result<(Bounce, Queue, Dependencies)> {
        {
            let Worker { env, receives, .. } = &mut *self.lock()?;
            receives.check_room_for_request(env)?;
        }
        let (view, Placed { cuda, dependencies, .. }) = (buffer.view(), buffer);
        let queue = Placed::queue(&cuda.gpu, stream)?;
        if queue.capture()?.is_some() {
            let text = "the stream is being captured, and an enqueued call cannot be replayed; use a channel";
            return Err(Error::new(ErrorKind::InvalidArgument, text));
        }
        Ok((make(cuda, view)?, queue, dependencies))
    }
}

/// Has the network cards let go of `span`, and tells peers to unmap it. Returns the peers that had any of it.
fn revoke(env: &mut Env, span: Span) -> Vec<PeerId> {
    env.resources.gdr.release(span);
    let live = env.peers.iter_mut().map(|peer| &mut peer.connection).filter(|connection| !connection.is_shut());
    live.filter_map(|it| it.exports.revoke_overlapping(&mut *it.transport, span).then_some(it.id)).collect()
}

/// Returns a request that ends when the `peers` have unmapped what was [revoked](revoke).
fn await_unmapping(env: &mut Env, peers: &[PeerId], patience: Duration) -> RequestId {
    let id = env.ping_all(peers, None);
    env.requests.set_timeout(id, Some(patience));
    id
}
