//! A message that a matched probe has claimed.

use crate::buffer::{RecvBuffer, Stream};
use crate::engine::{Remains, RequestId};
use crate::error::Result;
use crate::layout::Layout;
use crate::memory::BufferRef;
use crate::protocol::{Envelope, Role};
use crate::report::Transfer;
use crate::request::{Owner, Request};

/// A message that [`Options::claim`](crate::Options::claim) took out of matching. Dropping it discards the message.
#[derive(Debug)]
#[must_use = "dropping a claimed message discards it"]
pub struct Message {
    owner: Owner,
    op: Option<RequestId>,
    envelope: Envelope,
    layout: Option<Layout>,
}

impl Message {
    pub(super) fn new(owner: Owner, op: RequestId, envelope: Envelope, layout: Option<&Layout>) -> Self {
        Self { owner, op: Some(op), envelope, layout: layout.cloned() }
    }

    /// Its sender, tag, word and length.
    pub fn envelope(&self) -> Envelope {
        self.envelope
    }

    /// Has it received into the bytes that `layout` picks, in place of any layout that was named for the claim.
    pub fn layout(mut self, layout: &Layout) -> Self {
        self.layout = Some(layout.clone());
        self
    }

    /// Receives it, as [`Options::recv`](crate::Options::recv) would.
    pub fn recv<B: RecvBuffer + ?Sized>(mut self, buffer: &mut B) -> Result<Transfer> {
        let layout = self.layout.take();
        // SAFETY: `buffer` stays borrowed until the operation has ended.
        let op = buffer.describe_mut(|it| unsafe { self.post(it.picked_by(layout.as_ref(), Role::Recv)?) })?;
        self.owner.engine().wait(op)
    }

    /// Starts to receive it, as [`Options::recv_owned`](crate::Options::recv_owned) would.
    pub fn recv_owned<B: RecvBuffer + 'static>(self, buffer: B) -> Request<B> {
        self.start(buffer, None)
    }

    /// Like [`recv_owned`](Self::recv_owned), but leaves the buffer alone until the work now queued on `stream` has
    /// finished. A cudarc buffer is ordered after its own stream without this.
    pub fn recv_owned_after<'a, B: RecvBuffer + 'static>(self, buffer: B, stream: impl Into<Stream<'a>>) -> Request<B> {
        self.start(buffer, Some(stream.into()))
    }

    fn start<B: RecvBuffer + 'static>(mut self, buffer: B, stream: Option<Stream<'_>>) -> Request<B> {
        let layout = self.layout.take();
        // SAFETY: the request keeps the buffer in place until the operation has ended.
        Request::receiving(self.owner.clone(), buffer, layout.as_ref(), |it| unsafe {
            self.post(it.after(stream).picked_by(layout.as_ref(), Role::Recv)?)
        })
    }

    /// # Safety
    /// As for [`Options::post_recv`](crate::Options::post_recv).
    unsafe fn post(&mut self, buffer: BufferRef) -> Result<RequestId> {
        let op = self.op.expect("only consuming methods take it");
        // SAFETY: passed on to the caller.
        unsafe { self.owner.engine().recv_claimed(op, buffer) }?;
        self.op = None;
        Ok(op)
    }
}

impl Drop for Message {
    fn drop(&mut self) {
        if let Some(op) = self.op {
            let remains = || Remains { memory: Box::new(()), owner: Box::new(self.owner.clone()) };
            // SAFETY: there is no buffer.
            unsafe { self.owner.engine().disown(op, None, remains) };
        }
    }
}
