//! The chain of options that ends in a send, a receive or a probe.

mod message;

use std::time::Duration;

pub use message::Message;

use crate::buffer::{RecvBuffer, SendBuffer, Stream};
use crate::channel::Channel;
use crate::context::{Context, ContextRef};
use crate::endpoint::Endpoint;
use crate::engine::{Params, RequestId, Started};
use crate::enqueued::Enqueued;
use crate::error::Result;
use crate::gpu::mailbox::Side;
use crate::gpu::scratch::Scratch;
use crate::layout::Layout;
use crate::memory::BufferRef;
use crate::protocol::{Envelope, Filter, PeerId, Role};
use crate::report::{Explanation, Transfer};
use crate::request::{Owner, Request, Running};
use crate::scope::{Pending, Scope};

/// Options for one send, receive or probe: `peer.tag(7).timeout(limit).recv(&mut buffer)`.
///
/// `P` is [`Endpoint`] for one peer, and [`Context`] after [`Context::any_source`], which cannot send.
#[derive(Debug)]
#[must_use]
pub struct Options<'a, P = Endpoint> {
    party: &'a P,
    mask: u64,
    ignores_losses: bool,
    params: Params,
    stream: Option<Stream<'a>>,
    send_layout: Option<&'a Layout>,
    recv_layout: Option<&'a Layout>,
}

/// Whom a receive listens to. Not nameable outside the crate, so nobody else can implement it.
pub trait Party {
    fn context(&self) -> &Context;
    fn peer(&self) -> Option<PeerId>;
    fn owner(&self) -> Owner;
}

impl Party for Endpoint {
    fn context(&self) -> &Context {
        self.context()
    }

    fn peer(&self) -> Option<PeerId> {
        Some(self.id())
    }

    fn owner(&self) -> Owner {
        Owner::Endpoint(self.clone())
    }
}

impl Party for Context {
    fn context(&self) -> &Context {
        self
    }

    fn peer(&self) -> Option<PeerId> {
        None
    }

    fn owner(&self) -> Owner {
        Owner::Context(ContextRef::new(self.clone()))
    }
}

impl<P> Clone for Options<'_, P> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<P> Copy for Options<'_, P> {}

impl<'a, P: Party> Options<'a, P> {
    pub(crate) fn new(party: &'a P) -> Self {
        Self {
            party,
            mask: u64::MAX,
            ignores_losses: false,
            params: Params::default(),
            stream: None,
            send_layout: None,
            recv_layout: None,
        }
    }

    /// The tag to send with, or to match.
    pub fn tag(mut self, tag: u64) -> Self {
        self.params.tag = tag;
        self
    }

    /// The bits of the tag that a receive or probe compares. 0 matches any tag.
    pub fn mask(mut self, mask: u64) -> Self {
        self.mask = mask;
        self
    }

    /// Gives up if no match is made within `timeout`. A transfer that has matched runs to its end.
    pub fn timeout(mut self, timeout: Duration) -> Self {
        self.params.timeout = Some(timeout);
        self
    }

    /// Leaves the buffer alone until the work now queued on `stream` has finished.
    ///
    /// A cudarc buffer is always ordered after its own stream. Any other comes after the program's synchronous calls,
    /// such as `cudaMemcpy`, but not after its kernels or asynchronous copies unless their stream is named here.
    pub fn stream(mut self, stream: impl Into<Stream<'a>>) -> Self {
        self.stream = Some(stream.into());
        self
    }

    /// Sends only the bytes of the buffer that `layout` picks, or receives into them, in its order.
    ///
    /// The peer's layout may be any other, or none. A short message fills the first of those bytes. In a
    /// [`sendrecv`](Options::sendrecv) it holds for both buffers.
    pub fn layout(mut self, layout: &'a Layout) -> Self {
        (self.send_layout, self.recv_layout) = (Some(layout), Some(layout));
        self
    }

    /// As [`layout`](Self::layout), for receives alone, such as that of a [`sendrecv`](Options::sendrecv).
    pub fn recv_layout(mut self, layout: &'a Layout) -> Self {
        self.recv_layout = Some(layout);
        self
    }

    /// Receives the earliest matching message. On return its bytes are visible to the CPU and to every stream.
    pub fn recv<B: RecvBuffer + ?Sized>(self, buffer: &mut B) -> Result<Transfer> {
        let (engine, timeout) = (self.party.context().engine(), self.params.timeout);
        buffer.describe_mut(|it| {
            let mut it = it.after(self.stream);
            it.pick(self.recv_layout, Role::Recv)?;
            // SAFETY: `buffer` stays borrowed during the call.
            unsafe { engine.recv_and_wait(self.filter(), &it, timeout) }
        })
    }

    /// Starts a receive into a borrowed buffer. See [`Context::scope`].
    pub fn start_recv<'scope, B: RecvBuffer + ?Sized>(
        self,
        scope: &'scope Scope<'scope, '_>,
        buffer: &'scope mut B,
    ) -> Pending<'scope> {
        // SAFETY: the scope waits for the operation before the borrow ends.
        scope.adopt(|| self.party.owner(), buffer.describe_mut(|it| unsafe { self.post_recv(it) }).into())
    }

    /// Starts a receive into an owned buffer, which the request gives back.
    #[inline(always)]
    pub fn recv_owned<B: RecvBuffer + 'static>(self, buffer: B) -> Request<B> {
        // SAFETY: the request keeps the buffer in place until the operation has ended.
        Request::receiving(self.party.owner(), buffer, self.recv_layout, |it| unsafe { self.post_recv(it) })
    }

    /// Puts a receive into device memory on `stream`, and returns. Later work there runs once the message is in.
    ///
    /// It matches any send. If it fails, is cancelled or times out, the stream goes on and the buffer is as it was.
    /// Until then its bounce buffer counts towards `GDRT_LANDING_LIMIT`. It cannot be captured in a graph.
    pub fn enqueue_recv<'s, B: RecvBuffer + 'static>(self, stream: impl Into<Stream<'s>>, buffer: B) -> Enqueued<B> {
        let (engine, stream) = (self.party.context().engine(), stream.into().raw);
        Enqueued::new(Request::start(self.party.owner(), buffer, |buffer| {
            // cudarc's guard ends here, since it would record its event over the step's.
            let tracking = buffer.tracking();
            let placed = buffer.describe_mut(|it| engine.place(self.target(it)?, Some(stream)));
            // SAFETY: the request keeps the buffer in place until the operation has ended.
            placed
                .and_then(|it| unsafe { engine.enqueue_recv(self.filter(), stream, it, tracking, self.params) })
                .into()
        }))
    }

    /// Waits until a matching message has arrived and describes it, leaving it for a receive.
    pub fn probe(self) -> Result<Envelope> {
        self.party.context().engine().probe(self.filter(), self.params.timeout)
    }

    /// [`probe`](Self::probe) without blocking the executor. It is cancel-safe, since it takes nothing.
    pub async fn probe_async(self) -> Result<Envelope> {
        self.party.context().engine().probe_async(self.filter(), self.params.timeout).await
    }

    /// Like [`probe`](Self::probe), but returns `None` rather than wait.
    pub fn try_probe(self) -> Result<Option<Envelope>> {
        self.party.context().engine().try_probe(self.filter())
    }

    /// A matched probe: waits for a matching message and takes it, so that no other thread can.
    ///
    /// It has no buffer, so a [`stream`](Self::stream) has no effect. Name that in [`Message::recv_owned_after`].
    pub fn claim(self) -> Result<Message> {
        let claimed = self.party.context().engine().claim(self.filter(), self.params.timeout)?;
        Ok(self.message(claimed))
    }

    /// [`claim`](Self::claim) without blocking the executor. It is cancel-safe: it takes a message only as it returns.
    pub async fn claim_async(self) -> Result<Message> {
        let claimed = self.party.context().engine().claim_async(self.filter(), self.params.timeout).await?;
        Ok(self.message(claimed))
    }

    /// Like [`claim`](Self::claim), but returns `None` rather than wait.
    pub fn try_claim(self) -> Result<Option<Message>> {
        Ok(self.party.context().engine().try_claim(self.filter())?.map(|claimed| self.message(claimed)))
    }

    fn filter(&self) -> Filter {
        Filter { peer: self.party.peer(), tag: self.params.tag, mask: self.mask, ignores_losses: self.ignores_losses }
    }

    fn message(&self, (op, envelope): (RequestId, Envelope)) -> Message {
        Message::new(self.party.owner(), op, envelope, self.recv_layout)
    }

    /// A receive buffer, with the stream and the layout that were named.
    #[inline(always)]
    fn target<'b>(&self, buffer: BufferRef<'b>) -> Result<BufferRef<'b>>
    where
        'a: 'b,
    {
        buffer.after(self.stream).picked_by(self.recv_layout, Role::Recv)
    }

    /// The same for a send buffer.
    #[inline(always)]
    fn source<'b>(&self, buffer: BufferRef<'b>) -> Result<BufferRef<'b>>
    where
        'a: 'b,
    {
        buffer.after(self.stream).picked_by(self.send_layout, Role::Send)
    }

    /// # Safety
    /// The buffer's bytes must stay in place, and otherwise unused, until the operation has ended.
    #[inline]
    unsafe fn post_recv(&self, buffer: BufferRef) -> Result<RequestId> {
        let (engine, mut buffer) = (self.party.context().engine(), buffer.after(self.stream));
        buffer.pick(self.recv_layout, Role::Recv)?;
        // SAFETY: passed on to the caller.
        unsafe { engine.recv(self.filter(), &buffer, self.params.timeout) }
    }
}

impl Options<'_, Context> {
    /// Has the receive or probe go on waiting when a peer is lost. [`Context::peer_events`] tells of that.
    ///
    /// A receive still fails if the peer whose message it has matched is lost before the bytes have come.
    pub fn ignore_losses(mut self) -> Self {
        self.ignores_losses = true;
        self
    }
}

impl<'a> Options<'a, Endpoint> {
    /// As [`layout`](Self::layout), for sends alone, such as that of a [`sendrecv`](Self::sendrecv).
    pub fn send_layout(mut self, layout: &'a Layout) -> Self {
        self.send_layout = Some(layout);
        self
    }
}

impl Options<'_, Endpoint> {
    /// A value that travels with the message, outside the buffer and the matching. See [`Transfer::word`].
    pub fn word(mut self, word: u64) -> Self {
        self.params.word = word;
        self
    }

    /// Makes the send complete only once a receive has matched it.
    pub fn synchronous(mut self) -> Self {
        self.params.synchronous = true;
        self
    }

    /// Makes the send complete only once the peer has answered that it has every byte, and fail if it ends first.
    ///
    /// A short message still needs no receive. With [`synchronous`](Self::synchronous) too, the bytes are in the
    /// receive's buffer. Once they have left, no cancel or time-out ends the wait for the answer.
    pub fn confirmed(mut self) -> Self {
        self.params.confirmed = true;
        self
    }

    /// As [`Endpoint::explain`], for a send with the [`layout`](Self::layout) that was named.
    pub fn explain<B: SendBuffer + ?Sized>(self, buffer: &B) -> Explanation {
        self.party.explain_with(buffer, self.send_layout)
    }

    /// Sends `buffer`. On return it may be reused; the peer need not have the bytes yet.
    ///
    /// Past `GDRT_EAGER_LIMIT` or `GDRT_EAGER_CREDIT` it waits for its receive, so two peers that both send that much
    /// first should use [`sendrecv`](Self::sendrecv).
    pub fn send<B: SendBuffer + ?Sized>(self, buffer: &B) -> Result<Transfer> {
        let engine = self.party.context().engine();
        buffer.describe(|it| {
            let mut it = it.after(self.stream);
            it.pick(self.send_layout, Role::Send)?;
            // SAFETY: `buffer` stays borrowed during the call.
            unsafe { engine.send_and_wait(self.party.id(), &it, &self.params) }
        })
    }

    /// Starts a send from a borrowed buffer. See [`Context::scope`].
    pub fn start_send<'scope, B: SendBuffer + ?Sized>(
        self,
        scope: &'scope Scope<'scope, '_>,
        buffer: &'scope B,
    ) -> Pending<'scope> {
        // SAFETY: the scope waits for the operation before the borrow ends.
        scope.adopt(|| self.party.owner(), buffer.describe(|it| unsafe { self.post_send(it) }))
    }

    /// Starts a send from an owned buffer, which the request gives back.
    #[inline(always)]
    pub fn send_owned<B: SendBuffer + 'static>(self, buffer: B) -> Request<B> {
        Request::start(self.party.owner(), buffer, |buffer| {
            // SAFETY: the request keeps the buffer in place until the operation has ended.
            buffer.describe(|it| unsafe { self.post_send(it) })
        })
    }

    /// Puts a send from device memory on `stream`, and returns. Later work there may overwrite the buffer.
    ///
    /// It matches any receive, and the stream does not wait for that. Until it has been received, its bounce buffer
    /// counts towards `GDRT_LANDING_LIMIT`. It cannot be captured in a graph.
    pub fn enqueue_send<'s, B: SendBuffer + 'static>(self, stream: impl Into<Stream<'s>>, buffer: B) -> Enqueued<B> {
        let (engine, stream) = (self.party.context().engine(), stream.into().raw);
        Enqueued::new(Request::start(self.party.owner(), buffer, |buffer| {
            let tracking = buffer.tracking();
            let placed = buffer.describe(|it| engine.place(self.source(it)?, Some(stream)));
            // SAFETY: the request keeps the buffer in place until the operation has ended.
            placed
                .and_then(|it| unsafe { engine.enqueue_send(self.party.id(), stream, it, tracking, self.params) })
                .into()
        }))
    }

    /// Begins to open a channel that sends `buffer`, which is device memory, at each step.
    ///
    /// It matches the peer's [`recv_channel`](Self::recv_channel) with the same tag, and never an ordinary receive.
    /// An error shows in the channel's methods.
    pub fn send_channel<B: SendBuffer + Send + Sync + 'static>(self, mut buffer: B) -> Channel<B> {
        let tracking = buffer.tracking();
        let placed = buffer.describe(|it| self.party.context().engine().place(self.source(it)?, None));
        Channel::open(self.party, Side::Sending, self.params, 0, buffer, tracking, placed)
    }

    /// Begins to open a channel that fills `buffer`, which is device memory, at each step.
    pub fn recv_channel<B: RecvBuffer + Send + Sync + 'static>(self, mut buffer: B) -> Channel<B> {
        let tracking = buffer.tracking();
        let placed = buffer.describe_mut(|it| self.party.context().engine().place(self.target(it)?, None));
        Channel::open(self.party, Side::Receiving, self.params, 0, buffer, tracking, placed)
    }

    /// Sends and receives at once, so that two peers can both call it. Returns the receive's report.
    ///
    /// Two [`RawBuffer`](crate::RawBuffer)s may begin at the same address, at the cost of a copy. Any other overlap is an error,
    /// unless a side has a layout. Two boxes of one array that share no element need no copy.
    /// That copy waits for the buffer's stream before a match can be made, which counts towards the time-out.
    ///
    /// If the send fails, the receive is cancelled. If a message had come by then, [`Error::envelope`](crate::Error::envelope) describes it.
    pub fn sendrecv<S, R>(mut self, outgoing: &S, incoming: &mut R) -> Result<Transfer>
    where
        S: SendBuffer + ?Sized,
        R: RecvBuffer + ?Sized,
    {
        let engine = self.party.context().engine();
        let copy = self.copy_if_in_place(outgoing, incoming, &mut self.params.timeout)?;
        // SAFETY: `incoming` stays borrowed until `Running` has seen the operation end, on every way out.
        let recv = Running(engine, incoming.describe_mut(|it| unsafe { self.post_recv(it) })?);
        match copy.map_or_else(|| self.send(outgoing), |copy| Self { send_layout: None, ..self }.send(&copy)) {
            Ok(_) => recv.wait(),
            Err(error) => {
                engine.cancel(recv.1);
                Err(error.with_envelope(recv.wait().map_or_else(|it| it.envelope(), |it| Some(it.envelope))))
            }
        }
    }

    /// What a `sendrecv` has to send in place of `outgoing`, if `incoming` would overwrite that. It takes the time that it
    /// waits off `timeout`. It is for the C library.
    #[doc(hidden)]
    pub fn copy_if_in_place<S, R>(
        self,
        outgoing: &S,
        incoming: &mut R,
        timeout: &mut Option<Duration>,
    ) -> Result<Option<impl SendBuffer + use<S, R>>>
    where
        S: SendBuffer + ?Sized,
        R: RecvBuffer + ?Sized,
    {
        if S::CAN_BE_KEPT && R::CAN_BE_KEPT && !R::MAY_SHARE_BYTES {
            return Ok(None::<Scratch>);
        }
        let (engine, has_layout) = (self.party.context().engine(), self.send_layout.or(self.recv_layout).is_some());
        incoming.describe_mut(|incoming| {
            // SAFETY: `outgoing` stays borrowed during the call.
            outgoing.describe(|it| unsafe {
                engine.copy_if_in_place(self.source(it)?, self.target(incoming)?, has_layout, timeout)
            })
        })
    }

    /// # Safety
    /// The buffer's bytes must stay in place, and unchanged, until the operation has ended.
    #[inline]
    unsafe fn post_send(&self, buffer: BufferRef) -> Started {
        let (engine, mut buffer) = (self.party.context().engine(), buffer.after(self.stream));
        match buffer.pick(self.send_layout, Role::Send) {
            // SAFETY: passed on to the caller.
            Ok(()) => unsafe { engine.send(self.party.id(), &buffer, &self.params) },
            Err(error) => Started::Over(Err(error)),
        }
    }
}
