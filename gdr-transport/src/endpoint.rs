//! Endpoints, and the listeners that accept them.

use std::fmt;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use crate::bootstrap::BoundListener;
use crate::buffer::{Memory, RecvBuffer, SendBuffer, Stream};
use crate::context::{Context, ContextRef};
use crate::cuda::Gpu;
use crate::engine::Attachment;
use crate::error::Result;
use crate::layout::Layout;
use crate::offload;
use crate::options::Options;
use crate::protocol::PeerId;
use crate::report::{Explanation, Transfer};
use crate::route::Link;

/// One peer of a [`Context`]: another process, another context of this process, or the context itself.
///
/// Clones share the endpoint. One from [`Context::connect`] or [`Listener::accept`] closes when the last clone and
/// the last request on it are gone. That drop does not wait: the close goes on in the background, and logs any failure.
#[derive(Clone)]
pub struct Endpoint(Arc<Handle>);

struct Handle {
    context: ContextRef,
    attachment: Attachment,
}

impl Endpoint {
    pub(crate) fn adopt(context: Context, attachment: Attachment) -> Self {
        Self(Arc::new(Handle { context: ContextRef::new(context), attachment }))
    }

    /// Sends `buffer` with tag 0. See [`Options::send`].
    pub fn send<B: SendBuffer + ?Sized>(&self, buffer: &B) -> Result<Transfer> {
        self.options().send(buffer)
    }

    /// Receives a message with tag 0. See [`Options::recv`].
    pub fn recv<B: RecvBuffer + ?Sized>(&self, buffer: &mut B) -> Result<Transfer> {
        self.options().recv(buffer)
    }

    /// Exchanges messages with tag 0. See [`Options::sendrecv`].
    pub fn sendrecv<S, R>(&self, outgoing: &S, incoming: &mut R) -> Result<Transfer>
    where
        S: SendBuffer + ?Sized,
        R: RecvBuffer + ?Sized,
    {
        self.options().sendrecv(outgoing, incoming)
    }

    /// Starts a chain of options with the defaults: tag 0, every bit of it significant, no time-out.
    pub fn options(&self) -> Options<'_> {
        Options::new(self)
    }

    /// Starts a chain of options with [`Options::tag`].
    pub fn tag(&self, tag: u64) -> Options<'_> {
        self.options().tag(tag)
    }

    /// Starts a chain of options with [`Options::mask`].
    pub fn mask(&self, mask: u64) -> Options<'_> {
        self.options().mask(mask)
    }

    /// Starts a chain of options with [`Options::timeout`].
    pub fn timeout(&self, timeout: Duration) -> Options<'_> {
        self.options().timeout(timeout)
    }

    /// Starts a chain of options with [`Options::stream`].
    pub fn stream<'a>(&'a self, stream: impl Into<Stream<'a>>) -> Options<'a> {
        self.options().stream(stream)
    }

    /// Starts a chain of options with [`Options::layout`].
    pub fn layout<'a>(&'a self, layout: &'a Layout) -> Options<'a> {
        self.options().layout(layout)
    }

    /// Which path `buffer` would take to a buffer of the same kind at the peer, and why not the others.
    ///
    /// For a device buffer it first settles what [`warm_up`](Self::warm_up) would, giving the peer a second to answer.
    pub fn explain<B: SendBuffer + ?Sized>(&self, buffer: &B) -> Explanation {
        self.options().explain(buffer)
    }

    pub(crate) fn explain_with<B: SendBuffer + ?Sized>(&self, buffer: &B, layout: Option<&Layout>) -> Explanation {
        let mut explanation = buffer.describe(|it| self.context().engine().explain(self.0.attachment, it, layout));
        explanation.details.extend(self.context().started_proxy().iter().flat_map(|proxy| proxy.describe(self.id())));
        explanation
    }

    /// Pays now what the first message between `memory` and this peer would pay: streams, pinning and the IPC trial.
    ///
    /// It also loads the kernels that batch short copies, for which the driver may wait for running ones.
    /// The peer need not call anything. It prepares the GPU that it is using, if any, in the background.
    pub fn warm_up(&self, memory: Memory) -> Result<()> {
        self.context().engine().warm_up(self.id(), memory.ordinal())
    }

    /// [`warm_up`](Self::warm_up) without blocking the executor. It is cancel-safe: after a drop the work goes on.
    pub async fn warm_up_async(&self, memory: Memory) -> Result<()> {
        self.context().engine().check_process()?;
        // The program's CUDA context need not be its GPU's primary one, which a new thread would start.
        let (endpoint, current) = (self.clone(), memory.ordinal().and_then(|_| Gpu::of_this_thread()));
        offload::run_before_exit(move |_| {
            let _current = current.as_ref().map(|gpu| gpu.enter()).transpose()?;
            endpoint.warm_up(memory)
        })
        .await
    }

    /// The name by which transfers and errors refer to this peer.
    pub fn id(&self) -> PeerId {
        self.0.attachment.peer
    }

    /// The link that carries this endpoint's frames.
    pub fn link(&self) -> Link {
        self.0.attachment.link
    }

    /// The context that this endpoint belongs to.
    pub fn context(&self) -> &Context {
        self.0.context.get()
    }

    /// Closes the endpoint for all its clones, and waits until what was sent has reached the peer's host.
    ///
    /// It waits for as long as the peer lives, unless `GDRT_CLOSE_TIMEOUT` sets a bound. Sends that have not finished
    /// get 5 s, or that bound, to find their receives. It fails if anything was given up, or lost with the peer.
    /// Receives that have not matched fail with [`ErrorKind::Closed`](crate::ErrorKind::Closed), as do gets and puts that
    /// have not finished in that time. Its channels close too.
    pub fn close(&self) -> Result<()> {
        let channels = self.context().close_channels(self.id());
        self.context().engine().close(self.id()).and(channels)
    }

    /// [`close`](Self::close) without blocking the executor.
    ///
    /// It is cancel-safe: after a drop the close goes on, and logs any failure.
    pub async fn close_async(&self) -> Result<()> {
        self.context().engine().check_process()?;
        let endpoint = self.clone();
        offload::close(move || endpoint.close()).await
    }
}

impl Drop for Handle {
    fn drop(&mut self) {
        self.context.get().engine().detach(self.attachment.peer);
    }
}

impl fmt::Debug for Endpoint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Endpoint").field("id", &self.id()).field("link", &self.link()).finish()
    }
}

/// A port at which a context accepts peers that prove its secret.
///
/// Handshakes run in the background, so a peer's `connect` returns before `accept` is called. Dropping the listener
/// closes the peers that were never accepted.
pub struct Listener {
    bound: BoundListener,
    context: Context,
}

impl Listener {
    pub(crate) fn new(context: Context, bound: BoundListener) -> Self {
        Self { bound, context }
    }

    /// Waits for the next peer.
    ///
    /// It fails with [`ErrorKind::System`](crate::ErrorKind::System) if a caller has proved the secret and cannot
    /// connect, because either process is at a resource limit. The listener can be used again.
    pub fn accept(&self) -> Result<Endpoint> {
        self.next(None)
    }

    /// Waits for the next peer, at most for `timeout`.
    pub fn accept_timeout(&self, timeout: Duration) -> Result<Endpoint> {
        self.next(Some(timeout))
    }

    /// [`accept`](Self::accept) without blocking the executor. It is cancel-safe: no peer is lost.
    pub async fn accept_async(&self) -> Result<Endpoint> {
        self.context.engine().check_process()?;
        Ok(self.adopt(self.bound.accept_async().await?))
    }

    /// The address and port that it listens at.
    pub fn local_addr(&self) -> SocketAddr {
        self.bound.local_addr()
    }

    fn next(&self, timeout: Option<Duration>) -> Result<Endpoint> {
        self.context.engine().prepare_to_connect()?;
        Ok(self.adopt(self.bound.accept(timeout)?))
    }

    fn adopt(&self, attachment: Attachment) -> Endpoint {
        self.context.engine().publish_peer(attachment.peer);
        Endpoint::adopt(self.context.clone(), attachment)
    }
}

impl fmt::Debug for Listener {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Listener").field(&self.local_addr()).finish()
    }
}
