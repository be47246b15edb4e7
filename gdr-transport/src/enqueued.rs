//! Enqueued calls: single transfers in stream order.

use std::fmt;
use std::marker::PhantomData;
use std::ops::Deref;

use crate::error::Result;
use crate::report::Transfer;
use crate::request::Request;

/// A [`Request`] from [`Options::enqueue_send`](crate::Options::enqueue_send) or
/// [`Options::enqueue_recv`](crate::Options::enqueue_recv), whose buffer can be passed to later kernels meanwhile.
///
/// It finishes once the message has moved and the stream has passed it. Dropping it cancels it, as for a
/// `Request`, except that a receive which has matched keeps its message, for the stream's later work.
#[must_use = "dropping an enqueued transfer cancels it"]
pub struct Enqueued<B> {
    request: Request<B>,
    _shares_the_buffer: PhantomData<B>,
}

impl<B> Enqueued<B> {
    pub(crate) fn new(request: Request<B>) -> Self {
        Self { request, _shares_the_buffer: PhantomData }
    }

    /// The buffer, to pass to kernels that the stream orders after the transfer. cudarc's calls on a slice are ordered
    /// after it on any stream.
    pub fn buffer(&self) -> &B {
        // SAFETY: only device memory is enqueued, which no reference points into, and `self` has not been polled.
        unsafe { self.request.buffer() }
    }

    /// Blocks until it has finished. See [`Request::wait`].
    pub fn wait(self) -> (Result<Transfer>, B) {
        self.request.wait()
    }

    /// The plain request, to await it.
    pub fn into_request(self) -> Request<B> {
        self.request
    }
}

impl<B> Deref for Enqueued<B> {
    type Target = Request<B>;

    fn deref(&self) -> &Request<B> {
        &self.request
    }
}

impl<B> fmt::Debug for Enqueued<B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Enqueued").field(&self.request).finish()
    }
}
