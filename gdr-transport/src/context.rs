//! The context: one matching domain, with its peers and its background threads.

mod short_address;

use std::fmt;
use std::sync::{Arc, Weak};

use parking_lot::Mutex;

#[cfg(feature = "cudarc-0-19")]
use cudarc::driver::{CudaSlice, CudaStream, DeviceRepr, ValidAsZeroBits};

use crate::bootstrap::{Address, Bootstrap, Connector, ContextId};
use crate::buffer::{Buffer, Memory, RawBuffer, SendBuffer, sealed::Source};
use crate::channel::Proxy;
use crate::config::{Setting, Settings};
use crate::cuda::{forget_fired_fences, free_dropped_slices, spawn_cleanup, wait_for_background};
use crate::diagnosis::Diagnosis;
use crate::endpoint::{Endpoint, Listener};
use crate::engine::{Attachment, Engine, ProgressThread, context_closed, deliver_at_exit};
use crate::error::Result;
use crate::log::log_error;
use crate::memory::BufferRef;
use crate::offload;
use crate::options::Options;
use crate::peer_events::PeerEvents;
use crate::protocol::PeerId;
use crate::queue::CompletionQueue;
use crate::report::Counters;
use crate::route::{Link, Path};

/// One matching domain: messages from all its peers meet its receives here.
///
/// Clones share the context. It closes when the last clone, endpoint and request of it is gone. The drop of a `Context`
/// waits for that close, and the drop of an endpoint or a request leaves it to a thread.
#[derive(Clone)]
pub struct Context(Arc<Shared>);

struct Shared {
    engine: Arc<Engine>,
    bootstrap: Bootstrap,
    /// Started by the first channel.
    proxy: Mutex<Option<Arc<Proxy>>>,
    /// `None` once they have been told.
    dependents: Mutex<Option<Vec<Weak<dyn Dependent>>>>,
    _progress: ProgressThread,
}

/// A hold on a context whose drop never waits. If it is the last, the context closes on a thread of its own.
#[derive(Debug, Clone)]
pub struct ContextRef(Option<Context>);

impl ContextRef {
    pub(crate) fn new(context: Context) -> Self {
        Self(Some(context))
    }

    pub(crate) fn get(&self) -> &Context {
        self.0.as_ref().expect("taken on drop")
    }
}

impl Drop for ContextRef {
    fn drop(&mut self) {
        if let Some(shared) = self.0.take().and_then(|context| Arc::into_inner(context.0))
            && shared.engine.check_process().is_ok()
        {
            // Here, so that an exit which follows at once sees these closes through.
            shared.engine.begin_close_all();
            spawn_cleanup(|| drop(shared));
        }
    }
}

/// Something that threads wait on outside a context's engine, and that has to let them go when the context closes.
pub(crate) trait Dependent: Send + Sync {
    fn context_closed(&self);
}

impl Context {
    /// A context with the default settings, overridden by `GDRT_*` variables.
    ///
    /// It does not start CUDA. If this thread has a CUDA context, it loads the library's kernels into that, for which
    /// the driver may first wait for running ones.
    pub fn new() -> Result<Self> {
        Self::builder().build()
    }

    /// Starts on a context whose settings override the variables.
    pub fn builder() -> ContextBuilder {
        ContextBuilder::default()
    }

    /// Connects to a [`Listener`] at `host:port`, retrying until `GDRT_CONNECT_TIMEOUT` while nobody listens there or
    /// the name does not resolve.
    pub fn connect(&self, host_port: &str) -> Result<Endpoint> {
        self.engine().prepare_to_connect()?;
        Ok(Endpoint::adopt(self.clone(), self.0.bootstrap.connector.connect(host_port, &|| true)?))
    }

    /// [`connect`](Self::connect) without blocking the executor.
    ///
    /// It is not cancel-safe: a drop ends the attempt, and closes the connection if that has been made.
    pub async fn connect_async(&self, host_port: &str) -> Result<Endpoint> {
        let host_port = host_port.to_owned();
        self.connect_on_a_thread(move |connector, is_wanted| connector.connect(&host_port, is_wanted)).await
    }

    /// Listens at `host:port`. Port 0 picks a free one; see [`Listener::local_addr`].
    ///
    /// `0.0.0.0` means every interface, by IPv6 too. So does a name that peers resolve differently, such as this
    /// host's own where that means loopback. `localhost` takes calls only from this host.
    pub fn listen(&self, host_port: &str) -> Result<Listener> {
        self.engine().check_process()?;
        Ok(Listener::new(self.clone(), self.0.bootstrap.listen(host_port)?))
    }

    /// This context's address, to hand to peers by any means. From now on the context accepts them in the background.
    ///
    /// The address holds a secret that lets its bearer connect, so don't log it.
    pub fn address(&self) -> Result<Address> {
        self.engine().check_process()?;
        self.0.bootstrap.address()
    }

    /// The endpoint for the context that has `address`, which may be this one.
    ///
    /// Two contexts share one such connection, whichever of them asks first and even if both ask at once. It stays
    /// open, with or without handles, until either side closes it.
    pub fn connect_to(&self, address: &Address) -> Result<Endpoint> {
        self.connect_while(address, &|| true)
    }

    /// [`connect_to`](Self::connect_to), which stops trying once it is no longer wanted.
    pub(crate) fn connect_while(&self, address: &Address, is_wanted: &dyn Fn() -> bool) -> Result<Endpoint> {
        self.engine().prepare_to_connect()?;
        Ok(Endpoint::adopt(self.clone(), self.0.bootstrap.connector.connect_to(address, is_wanted)?))
    }

    /// [`connect_to`](Self::connect_to) without blocking the executor.
    ///
    /// It is cancel-safe: a connection that has been made stays, and the next call gives it.
    pub async fn connect_to_async(&self, address: &Address) -> Result<Endpoint> {
        let address = address.clone();
        self.connect_on_a_thread(move |connector, is_wanted| connector.connect_to(&address, is_wanted)).await
    }

    /// The endpoint for the peer that a [`Transfer`](crate::Transfer) or an [`Envelope`](crate::Envelope) names.
    pub fn endpoint(&self, peer: PeerId) -> Result<Endpoint> {
        Ok(Endpoint::adopt(self.clone(), self.engine().attach(peer)?))
    }

    /// Starts a receive or a probe that takes messages from any peer.
    ///
    /// When a connected peer dies, the receives of this kind that are waiting fail with
    /// [`ErrorKind::PeerLost`](crate::ErrorKind::PeerLost); if none is, the next that would have to wait does. A service
    /// that outlives its peers uses [`Options::ignore_losses`].
    pub fn any_source(&self) -> Options<'_, Context> {
        Options::new(self)
    }

    /// Tells of every peer that connects, closes or is lost from now on. It begins with those that are connected.
    pub fn peer_events(&self) -> Result<PeerEvents> {
        PeerEvents::new(self.clone())
    }

    /// A queue that tells which of many requests have finished.
    pub fn completion_queue(&self) -> Result<CompletionQueue> {
        CompletionQueue::new(self.clone())
    }

    /// Allocates `len` bytes that peers on this host can always reach in one copy. With cudarc, see `alloc_zeros`.
    pub fn alloc(&self, memory: Memory, len: usize) -> Result<Buffer> {
        Buffer::new(Arc::clone(&self.0.engine), memory, len)
    }

    /// As cudarc's `stream.alloc_zeros(len)`, but in memory that peers on this host and network cards can reach directly.
    ///
    /// The slice is cudarc's own, and may outlive the context. [`SharedSlice`](crate::SharedSlice) makes owned ranges of it.
    /// It takes a multiple of 2 MiB, so allocate a few long slices and keep them.
    ///
    /// CUDA gives the memory of a dropped slice back only when its stream is next synchronised. So this call synchronises
    /// `stream` once 256 MiB have been allocated on it, and if the GPU is out of memory, every stream that it has been given
    /// and that is not capturing. It then waits for their kernels, but only briefly while a channel's step or an enqueued
    /// receive is outstanding. What was dropped on a stream that is gone returns when you synchronise the CUDA context.
    ///
    /// It fails with [`InvalidArgument`](crate::ErrorKind::InvalidArgument) while `stream` is being captured, and leaves the
    /// capture intact. Do not drop the slice then either: CUDA refuses the free, which cudarc's next call reports.
    #[cfg(feature = "cudarc-0-19")]
    pub fn alloc_zeros<T: DeviceRepr + ValidAsZeroBits>(
        &self,
        stream: &Arc<CudaStream>,
        len: usize,
    ) -> Result<CudaSlice<T>> {
        crate::buffer::alloc_zeros(self.engine(), stream, len)
    }

    /// Lets network cards keep `buffer` registered between messages, until [`release`](Self::release).
    ///
    /// Without it, host memory is copied or is pinned anew for each message, since a free of it cannot be noticed.
    /// Device memory stays registered anyway; for it this only pays the cost ahead of time.
    ///
    /// # Safety
    /// Host memory must stay mapped until it is released or the context is gone. Otherwise a later buffer at its
    /// address would be sent from, or received into, the old pages.
    pub unsafe fn register(&self, buffer: RawBuffer) -> Result<()> {
        // SAFETY: passed on to the caller.
        buffer.describe(|buffer_ref| unsafe { self.engine().register(buffer_ref) })
    }

    /// Ends the registrations of the allocations that `buffer` lies in, and waits until every peer has unmapped them.
    ///
    /// Call it before freeing device memory that was sent or received. Without it the library notices the free within
    /// a quarter of a second, and the memory returns then. It fails while a transfer is using such a mapping.
    pub fn release<B: SendBuffer + ?Sized>(&self, buffer: &B) -> Result<()> {
        buffer.describe(|it| it.spans().try_for_each(|span| self.engine().release(BufferRef { span, ..it })))
    }

    /// Does the work that is ready, without waiting, and tells whether there was any. Calling it is never required.
    pub fn progress(&self) -> Result<bool> {
        self.engine().progress()
    }

    /// What this context has done so far.
    pub fn counters(&self) -> Counters {
        let mut counters = self.engine().counters();
        if let Some(proxy) = self.started_proxy() {
            counters.add_channels(&proxy.counters());
        }
        counters
    }

    /// Every setting, with the value in force.
    pub fn settings(&self) -> Vec<Setting> {
        self.engine().settings().list()
    }

    /// Lists this host's GPUs and network cards, and tries each way into each GPU's memory under these settings.
    ///
    /// What is missing or broken is a finding, not an error. It is meant for start-up and for tools: for its duration
    /// it has a CUDA context on every visible GPU, and it may wait for running kernels.
    pub fn diagnose(&self) -> Result<Diagnosis> {
        self.engine().check_process()?;
        Ok(Diagnosis::run(self.engine().settings()))
    }

    /// Stops accepting and closes every endpoint as [`Endpoint::close`] does, whatever handles remain.
    ///
    /// Calls that other threads are waiting in return, those on its completion queues and worlds included.
    /// Past `GDRT_CLOSE_TIMEOUT`, a call whose buffer a stopped peer can still touch returns only once that peer goes on.
    pub fn close(&self) -> Result<()> {
        self.0.close()
    }

    /// As [`close`](Self::close), but it gives up no send that its peer could still receive. A peer keeps those that have
    /// no receive, within a limit, so that they hold up no exit. It is for the Python package.
    #[doc(hidden)]
    pub fn close_leaving_messages(&self) -> Result<()> {
        self.engine().leave_messages().and_then(|()| self.close())
    }

    /// [`close`](Self::close) without blocking the executor, which the drop of a context's last handle would.
    ///
    /// It is cancel-safe: after a drop the close goes on, and logs any failure.
    pub async fn close_async(&self) -> Result<()> {
        self.engine().check_process()?;
        let context = self.clone();
        offload::close(move || context.close()).await
    }

    /// The thread does not keep the context open, so that an attempt that was dropped holds up no close.
    async fn connect_on_a_thread(
        &self,
        connect: impl FnOnce(&Connector, &dyn Fn() -> bool) -> Result<Attachment> + Send + 'static,
    ) -> Result<Endpoint> {
        self.engine().check_process()?;
        let (shared, connector) = (Arc::downgrade(&self.0), Arc::clone(&self.0.bootstrap.connector));
        offload::run(move |is_wanted| {
            let attachment = connect(&connector, is_wanted)?;
            Ok(Endpoint::adopt(Self(shared.upgrade().ok_or_else(context_closed)?), attachment))
        })
        .await
    }

    /// One that the library uses for itself, beside the application's.
    pub(crate) fn hidden(settings: Settings) -> Result<Self> {
        let context = Self::with_settings(settings)?;
        context.engine().hide().map(|()| context)
    }

    fn with_settings(settings: Settings) -> Result<Self> {
        let engine = Arc::new(Engine::new(settings)?);
        let bootstrap = Bootstrap::new(Arc::clone(&engine))?;
        let progress = ProgressThread::start(Arc::clone(&engine))?;
        deliver_at_exit(&engine);
        let dependents = Mutex::new(Some(Vec::new()));
        Ok(Self(Arc::new(Shared { engine, bootstrap, proxy: Mutex::default(), dependents, _progress: progress })))
    }

    pub(crate) fn add_dependent(&self, dependent: &Arc<impl Dependent + 'static>) {
        match &mut *self.0.dependents.lock() {
            Some(dependents) => {
                dependents.retain(|it| it.strong_count() > 0);
                dependents.push(Arc::downgrade(dependent) as _);
            }
            None => dependent.context_closed(),
        }
    }

    pub(crate) fn close_with(&self, other: &Self) {
        other.add_dependent(&self.0);
    }

    pub(crate) fn context_of(&self, peer: PeerId) -> Option<ContextId> {
        self.engine().check_process().ok()?;
        self.0.bootstrap.connector.context_of(peer)
    }

    pub(crate) fn proxy(&self) -> Result<Arc<Proxy>> {
        self.engine().check_open()?;
        let mut proxy = self.0.proxy.lock();
        if proxy.is_none() {
            deliver_at_exit(proxy.insert(Arc::new(Proxy::start(self.engine().settings())?)));
        }
        Ok(Arc::clone(proxy.as_ref().expect("just started")))
    }

    pub(crate) fn started_proxy(&self) -> Option<Arc<Proxy>> {
        self.engine().check_process().ok().and_then(|()| self.0.proxy.lock().clone())
    }

    pub(crate) fn close_channels(&self, peer: PeerId) -> Result<()> {
        self.0.close_channels(Some(peer))
    }

    pub(crate) fn engine(&self) -> &Arc<Engine> {
        &self.0.engine
    }
}

impl Shared {
    fn close(&self) -> Result<()> {
        self.engine.check_process()?;
        self.bootstrap.stop();
        let channels = self.close_channels(None);
        let closed = self.engine.close_all();
        let dependents = self.dependents.lock().take();
        dependents.iter().flatten().filter_map(Weak::upgrade).for_each(|it| it.context_closed());
        closed.and(channels)
    }

    fn close_channels(&self, peer: Option<PeerId>) -> Result<()> {
        self.engine.check_process()?;
        let proxy = self.proxy.lock().clone();
        proxy.map_or(Ok(()), |proxy| proxy.close(peer))
    }
}

impl Dependent for Shared {
    fn context_closed(&self) {
        if let Err(error) = self.close() {
            crate::log::debug!(%error, "closing a context along with its owner");
        }
    }
}

impl Drop for Shared {
    fn drop(&mut self) {
        if self.engine.check_process().is_err() {
            // A forked child shares the links' memory and sockets with its parent, so it must leave them as they are.
            std::mem::forget(Arc::clone(&self.engine));
            return;
        }
        let closed = self.close();
        if !self.engine.is_hidden() {
            closed.unwrap_or_else(log_error);
            // The program may reset its CUDA context next.
            wait_for_background();
            free_dropped_slices();
            forget_fired_fences();
        }
    }
}

impl fmt::Debug for Context {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Context").finish_non_exhaustive()
    }
}

/// Settings for a new [`Context`], which take precedence over the `GDRT_*` variables.
#[derive(Clone, Default)]
#[must_use]
pub struct ContextBuilder {
    overrides: Vec<(String, String)>,
}

impl ContextBuilder {
    /// Gives a setting the value that its variable could have: `set("GDRT_EAGER_LIMIT", "16 KiB")`.
    pub fn set(mut self, name: &str, value: impl fmt::Display) -> Self {
        self.overrides.push((name.to_owned(), value.to_string()));
        self
    }

    /// Allows only these paths, as `GDRT_PATHS` does.
    pub fn paths(self, paths: impl IntoIterator<Item = Path>) -> Self {
        self.set_list("GDRT_PATHS", paths.into_iter().map(Path::name))
    }

    /// Allows only these links, as `GDRT_LINKS` does.
    pub fn links(self, links: impl IntoIterator<Item = Link>) -> Self {
        self.set_list("GDRT_LINKS", links.into_iter().map(Link::name))
    }

    /// Makes the context. A bad value, or an unknown name given to [`set`](Self::set), is an error that names it.
    pub fn build(self) -> Result<Context> {
        let context = Context::with_settings(Settings::load(&self.overrides)?)?;
        context.engine().prepare_cuda_context();
        Ok(context)
    }

    fn set_list(self, name: &str, items: impl Iterator<Item = &'static str>) -> Self {
        // The comma keeps an empty list from reading as "not set".
        self.set(name, items.collect::<Vec<_>>().join(",") + ",")
    }
}

impl fmt::Debug for ContextBuilder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        // Names only: one of the values may be the secret.
        f.debug_set().entries(self.overrides.iter().map(|(name, _)| name)).finish()
    }
}
