//! Requests that own their buffers.

use std::pin::Pin;
use std::task::{self, Poll};
use std::{fmt, mem};

use crate::buffer::Anchored;
use crate::context::Context;
use crate::endpoint::Endpoint;
use crate::engine::{Engine, OpId};
use crate::error::{Error, Result};
use crate::report::Transfer;

/// What an operation keeps open while it runs.
#[derive(Debug, Clone)]
pub enum Owner {
    Endpoint(Endpoint),
    Context(Context),
}

impl Owner {
    pub(crate) fn engine(&self) -> &Engine {
        match self {
            Self::Endpoint(endpoint) => endpoint.context().engine(),
            Self::Context(context) => context.engine(),
        }
    }
}

/// An operation that is cancelled and waited for if it is dropped, so that it cannot outlive its buffer.
pub(crate) struct Running<'a> {
    engine: &'a Engine,
    op: OpId,
}

impl<'a> Running<'a> {
    pub(crate) fn new(engine: &'a Engine, op: OpId) -> Self {
        Self { engine, op }
    }

    pub(crate) fn cancel(self) -> Result<Transfer> {
        self.engine.cancel(self.op);
        self.wait()
    }

    pub(crate) fn wait(self) -> Result<Transfer> {
        let this = mem::ManuallyDrop::new(self);
        this.engine.wait(this.op)
    }
}

impl Drop for Running<'_> {
    fn drop(&mut self) {
        self.engine.abandon(self.op);
    }
}

/// A send or receive in progress that owns its buffer. It is a [`Future`] on any executor.
///
/// Its outcome is the result and the buffer, which comes back after an error too. Dropping it cancels it, and blocks
/// until the buffer is no longer in use if it had already matched.
#[must_use = "dropping a request cancels it"]
pub struct Request<B> {
    owner: Owner,
    /// The operation, or why it could not start. `None` once the outcome has been taken.
    op: Option<Result<OpId>>,
    /// An array's bytes must not move with the request.
    buffer: Anchored<B>,
}

// SAFETY: the request owns the buffer as a `Box<B>` would.
unsafe impl<B: Send> Send for Request<B> {}
// SAFETY: no method on `&self` reaches the buffer.
unsafe impl<B> Sync for Request<B> {}
impl<B> Unpin for Request<B> {}

impl<B> Request<B> {
    pub(crate) fn start(owner: Owner, buffer: B, post: impl FnOnce(&mut B) -> Result<OpId>) -> Self {
        let buffer = Anchored::new(buffer);
        // SAFETY: just allocated, and not shared.
        let op = Some(post(unsafe { buffer.pointer().as_mut() }));
        Self { owner, op, buffer }
    }

    /// Blocks until it has finished.
    ///
    /// # Panics
    /// If it has already returned its outcome as a future.
    pub fn wait(mut self) -> (Result<Transfer>, B) {
        self.finish()
    }

    /// Makes progress, and tells whether [`wait`](Self::wait) would now return at once.
    pub fn is_finished(&self) -> bool {
        self.running().is_none_or(|(engine, op)| engine.test(op, None))
    }

    /// Why it could not start, if so. [`wait`](Self::wait) gives the same error.
    ///
    /// The peer knows nothing of such a request, so look here before waiting for an answer to it.
    pub fn start_error(&self) -> Option<&Error> {
        self.op.as_ref()?.as_ref().err()
    }

    /// Asks for it to end with [`ErrorKind::Cancelled`](crate::ErrorKind::Cancelled). After a match it runs to its
    /// end as if nothing had been asked, so look at the outcome.
    pub fn cancel(&self) {
        if let Some((engine, op)) = self.running() {
            engine.cancel(op);
        }
    }

    /// # Safety
    /// The outcome must not have been taken, and the operation must not write anything that `&B` reaches.
    pub(crate) unsafe fn buffer(&self) -> &B {
        // SAFETY: passed on to the caller.
        unsafe { self.buffer.pointer().as_ref() }
    }

    pub(crate) fn running(&self) -> Option<(&Engine, OpId)> {
        Some((self.owner.engine(), *self.op.as_ref()?.as_ref().ok()?))
    }

    fn finish(&mut self) -> (Result<Transfer>, B) {
        let op = self.op.take().expect("the request has already returned its outcome");
        let result = op.and_then(|op| self.owner.engine().wait(op));
        // SAFETY: the operation has ended, and with `op` taken nothing else takes the buffer.
        (result, unsafe { self.buffer.take() })
    }
}

impl<B> Future for Request<B> {
    type Output = (Result<Transfer>, B);

    fn poll(mut self: Pin<&mut Self>, task: &mut task::Context<'_>) -> Poll<Self::Output> {
        if self.running().is_none_or(|(engine, op)| engine.test(op, Some(task.waker()))) {
            Poll::Ready(self.finish())
        } else {
            Poll::Pending
        }
    }
}

impl<B> Drop for Request<B> {
    fn drop(&mut self) {
        if self.op.is_some() {
            self.cancel();
            drop(self.finish());
        }
    }
}

impl<B> fmt::Debug for Request<B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Request").field("of", &self.owner).finish_non_exhaustive()
    }
}
