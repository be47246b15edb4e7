//! Persistent channels: matched once, then started any number of times on a stream or in a graph.

mod closing;
mod end;
mod halo;
mod opening;
mod order;
mod proxy;
mod room;
mod session;
mod starting;

use std::fmt;
use std::sync::{Arc, OnceLock};
use std::thread::JoinHandle;

use end::End;
pub use halo::Halo;
use opening::{Opened, Opening};
use order::Order;
use parking_lot::Mutex;
pub(crate) use proxy::Proxy;

use crate::buffer::Stream;
use crate::buffer::sealed::Ownership;
use crate::cuda::{RawStream, Tracking, drop_slice_later, free_backlog, free_beside_idle_graphs, free_dropped_slices};
use crate::endpoint::Endpoint;
use crate::engine::Params;
use crate::error::{Error, Result};
use crate::gpu::bounce::cannot_copy;
use crate::gpu::mailbox::Side;
use crate::memory::Placed;
use crate::os;
use crate::report::Transfer;

/// One end of a persistent channel, from [`Options::send_channel`](crate::Options::send_channel) or
/// [`Options::recv_channel`](crate::Options::recv_channel). Each step moves its whole buffer, or what the layout of
/// the options picks of it.
///
/// A channel holds one message, so a send step waits only for the receive step before, and two ranks may both send
/// first. Dropping the handle closes it, but not before its queued steps have run and the graphs that use it are gone.
///
/// ```no_run
/// # #[cfg(feature = "cudarc-0-19")]
/// # fn run(peer: &gdr_transport::Endpoint, stream: &std::sync::Arc<cudarc::driver::CudaStream>)
/// # -> Result<(), Box<dyn std::error::Error>> {
/// let outgoing = peer.tag(1).send_channel(stream.alloc_zeros::<f32>(1024)?);
/// let incoming = peer.tag(1).recv_channel(stream.alloc_zeros::<f32>(1024)?);
/// for _ in 0..1000 {
///     // Launch a kernel that reads `incoming.buffer()` and writes `outgoing.buffer()`, and then:
///     gdr_transport::Channel::start_all([&outgoing, &incoming], stream)?;
/// }
/// stream.synchronize()?;
/// assert_eq!(incoming.check()?, 1000);
/// # Ok(())
/// # }
/// ```
#[must_use = "dropping a channel closes it"]
pub struct Channel<B> {
    /// The channel, or why it could not begin to open.
    core: Result<Handle>,
    buffer: Arc<B>,
}

/// The application's reference to the core.
struct Handle(Arc<Core>);

/// All that a step uses.
struct Core {
    end: Arc<End>,
    opened: Arc<OnceLock<Result<Opened>>>,
    opening: Option<JoinHandle<()>>,
    /// The lock keeps tickets in the order of their steps. Unlike the end's, it is held across CUDA calls.
    order: Mutex<Order>,
    buffer: Option<Box<dyn Send + Sync>>,
    /// It has any if dropping the buffer may have cudarc free it.
    freeing_streams: Vec<RawStream>,
    endpoint: Endpoint,
}

impl<B: Send + Sync + 'static> Channel<B> {
    /// `placed` must lie in `buffer`, and not move with it. `tracking` must be the buffer's. The other end must have
    /// the same `shape_digest`, which is 0 for all but the faces of a halo.
    pub(crate) fn open(
        endpoint: &Endpoint,
        side: Side,
        params: Params,
        shape_digest: u64,
        buffer: B,
        tracking: Option<Tracking>,
        placed: Result<Placed>,
    ) -> Self
    where
        B: Ownership,
    {
        let buffer = Arc::new(buffer);
        let core = placed.and_then(|placed| {
            free_backlog();
            let proxy = endpoint.context().proxy()?;
            let end = proxy.add_end(side, endpoint.context().engine().name(endpoint.id())?, params.tag, &placed)?;
            let opening = Opening {
                end: Arc::clone(&end),
                endpoint: endpoint.clone(),
                proxy,
                buffer: placed,
                shape_digest,
                timeout: params.timeout,
            };
            let opened = Arc::<OnceLock<_>>::default();
            let thread = os::spawn("gdrt-channel", {
                let opened = Arc::clone(&opened);
                move || _ = opened.set(opening.run())
            });
            Ok(Handle(Arc::new(Core {
                end,
                opened,
                opening: Some(thread.map_err(Error::system("start a thread to open the channel"))?),
                order: Mutex::new(Order::new(tracking)),
                buffer: Some(Box::new(Arc::clone(&buffer))),
                freeing_streams: buffer.freeing_streams(),
                endpoint: endpoint.clone(),
            })))
        });
        Self { core, buffer }
    }
}

impl<B> Channel<B> {
    /// Waits until the peer has opened the other end, and tells which way the steps go. After the loss of a network card
    /// that may change from [`Gdr`](crate::Path::Gdr) to [`Staged`](crate::Path::Staged).
    ///
    /// It fails if the two buffers differ in size, or the time-out of the options passes first.
    pub fn matched(&self) -> Result<Transfer> {
        let core = self.core()?;
        core.opened()?;
        Ok(core.end.state.lock().report.expect("an end that has opened has a report"))
    }

    /// Puts one step on `stream` and returns. The first call waits as [`matched`](Self::matched) does. Any call outside a
    /// capture first waits for this context's ordinary device transfers whose bytes are already moving.
    ///
    /// Outside a capture, the steps of one end run in the order of these calls, on whichever streams. A captured step is
    /// ordered only as a captured kernel is. So capture an end's steps on one stream or join their streams by events, and
    /// order the graph's launches against the end's other steps in the same way.
    pub fn start<'a>(&self, stream: impl Into<Stream<'a>>) -> Result<()> {
        Self::start_all([self], stream)
    }

    /// As [`start`](Self::start) for each, but up to eight share a launch, which is most of what a short step costs.
    ///
    /// The sends go first, so a receive may have the buffer of a send. Otherwise the steps run in no particular order,
    /// and a send may wait until all can go. The channels must be distinct, and of one context and GPU. After an error
    /// of the kind [`Cuda`](crate::ErrorKind::Cuda) all are closed, and after any other none has been started.
    /// To start buffers of different types together, open their channels on [`RawBuffer`](crate::RawBuffer)s.
    pub fn start_all<'a, 'b>(channels: impl IntoIterator<Item = &'a Self>, stream: impl Into<Stream<'b>>) -> Result<()>
    where
        B: 'a,
    {
        starting::start(channels.into_iter().map(Self::core), stream.into().raw)
    }

    /// How many steps have moved their message so far. Call it once the stream has been waited for.
    ///
    /// After the peer's death or a close, a waiting step is skipped and leaves the buffer as it was. So do all later ones,
    /// and this then gives the cause. A send step counts once its buffer has been read, even if the peer never takes it.
    pub fn check(&self) -> Result<u64> {
        let core = self.core()?;
        core.end.retire();
        core.end.count_steps();
        core.steps()
    }

    /// The buffer, to pass to kernels. They may touch it wherever the stream orders them against the steps.
    ///
    /// cudarc's calls on a slice are ordered against the steps on any stream, as they are against each other.
    pub fn buffer(&self) -> &B {
        &self.buffer
    }

    /// # Safety
    /// The buffer must keep its memory.
    #[cfg(feature = "cudarc-0-19")]
    pub(crate) unsafe fn owner_mut(&mut self) -> &mut B {
        // SAFETY: the only other `Arc` is the core's, which keeps the buffer alive and never looks at it.
        unsafe { &mut *Arc::as_ptr(&self.buffer).cast_mut() }
    }

    /// Closes the channel and gives the buffer back, unless steps are still queued or a graph still has the channel.
    pub fn into_buffer(mut self) -> Result<B, Self> {
        if let Ok(Handle(core)) = &mut self.core {
            let is_idle = !core.is_inherited() && core.end.retire();
            let Some(core) = Arc::get_mut(core).filter(|_| is_idle) else { return Err(self) };
            core.buffer = None;
        }
        let Self { core, buffer } = self;
        drop(core);
        Ok(Arc::into_inner(buffer).expect("only the core had it too"))
    }

    fn core(&self) -> Result<&Arc<Core>> {
        let Handle(core) = self.core.as_ref().map_err(Error::clone)?;
        core.endpoint.context().engine().check_process().map(|()| core)
    }
}

impl Core {
    fn opened(&self) -> Result<&Opened> {
        self.opened.wait().as_ref().map_err(Error::clone)
    }

    /// How many steps have moved their message, unless one has not.
    fn steps(&self) -> Result<u64> {
        if let Some(opened) = self.opened.get() {
            let cuda = &opened.as_ref().map_err(Error::clone)?.cuda;
            cuda.failure().map_or(Ok(()), |error| Err(cannot_copy(error)))?;
        }
        self.end.steps(&self.end.state.lock())
    }

    /// Whether this is a forked child, which must leave it alone.
    fn is_inherited(&self) -> bool {
        self.endpoint.context().engine().check_process().is_err()
    }
}

impl Drop for Handle {
    fn drop(&mut self) {
        if self.0.is_inherited() {
            return std::mem::forget(Arc::clone(&self.0));
        }
        // Otherwise steps that have run would keep the channel alive until the proxy's next round.
        self.0.end.retire();
    }
}

impl Drop for Core {
    fn drop(&mut self) {
        self.end.state.lock().is_dropped = true;
        self.end.close_here();
        self.end.leave();
        _ = self.opening.take().map(JoinHandle::join);
        self.end.count_steps();
        if let Some(Ok(opened)) = self.opened.get() {
            opened.give_up_memory(&self.end);
        }
        if let Some(buffer) = self.buffer.take().filter(|_| !self.freeing_streams.is_empty()) {
            drop_slice_later(buffer, std::mem::take(&mut self.freeing_streams));
        }
        // The mailbox goes here, so that it is among what is freed.
        self.opened = Arc::default();
        free_dropped_slices();
        free_beside_idle_graphs();
    }
}

impl<B> fmt::Debug for Channel<B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let end = self.core.as_ref().map(|Handle(core)| (core.end.side, core.end.peer.id, core.end.tag));
        f.debug_tuple("Channel").field(&end).finish()
    }
}
