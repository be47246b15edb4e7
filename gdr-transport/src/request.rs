//! Requests that own their buffers.

use std::mem;
use std::pin::Pin;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::task::{self, Poll};
use std::time::Duration;

use crate::buffer::StableBox;
use crate::buffer::sealed::{Ownership, Target};
use crate::context::ContextRef;
use crate::endpoint::Endpoint;
use crate::engine::{Engine, Remains, RequestId, Started};
use crate::error::{Error, Result};
use crate::layout::{Layout, View};
use crate::memory::BufferRef;
use crate::os::Span;
use crate::protocol::Role;
use crate::report::Transfer;

/// What an operation keeps open while it runs.
#[derive(Debug, Clone)]
pub enum Owner {
    Endpoint(Endpoint),
    Context(ContextRef),
}

impl Owner {
    #[inline]
    pub(crate) fn engine(&self) -> &Engine {
        match self {
            Self::Endpoint(endpoint) => endpoint.context().engine(),
            Self::Context(context) => context.get().engine(),
        }
    }
}

/// An operation that is cancelled and waited for if it is dropped, so that it cannot outlive its buffer.
pub(crate) struct Running<'a>(pub &'a Engine, pub RequestId);

impl Running<'_> {
    pub(crate) fn wait(self) -> Result<Transfer> {
        let Self(engine, id) = *mem::ManuallyDrop::new(self);
        engine.wait(id)
    }
}

impl Drop for Running<'_> {
    fn drop(&mut self) {
        self.0.abandon(self.1);
    }
}

/// A send or receive in progress that owns its buffer. It is a [`Future`] on any executor.
///
/// Its outcome is the result and the buffer, which comes back after an error too.
///
/// Dropping it cancels it without waiting, and the library keeps the buffer for as long as that is in use. A receive
/// that is dropped loses no message: if it has matched one, the next matching receive gets that. So it is cancel-safe,
/// as in a `select!`. A send that has matched goes on.
///
/// The library cannot keep a [`RawBuffer`](crate::RawBuffer)'s memory, so that drop waits until it is no longer in use.
/// Its message is kept unless [`is_finished`](Self::is_finished), [`finishes_within`](Self::finishes_within) or a
/// completion queue may have reported it.
#[must_use = "dropping a request cancels it"]
#[derive(derive_more::Debug)]
#[debug("Request {{ of: {owner:?}, .. }}")]
pub struct Request<B> {
    owner: Owner,
    /// `None` once the outcome has been taken.
    started: Option<Started>,
    /// An array's bytes must not move with the request.
    buffer: StableBox<B>,
    /// [`StableBox::keep`], if the library can keep the buffer.
    keep: Option<Keep<B>>,
    /// The buffer of a receive whose message a drop must not lose.
    target: Option<Span>,
    /// The layout of which `target` is the extent.
    layout: Option<Layout>,
    /// Whether the caller may know that it has finished, and so may have freed a `RawBuffer`'s memory.
    may_be_known_finished: AtomicBool,
}

type Keep<B> = unsafe fn(&mut StableBox<B>) -> Box<dyn Send>;

// SAFETY: the request owns the buffer as a `Box<B>` would.
unsafe impl<B: Send> Send for Request<B> {}
// SAFETY: no safe method on `&self` reaches the buffer.
unsafe impl<B> Sync for Request<B> {}
impl<B> Unpin for Request<B> {}

impl<B: 'static> Request<B> {
    /// `post` gets the buffer in the place where it stays until the operation has ended.
    #[inline(always)]
    pub(crate) fn start(owner: Owner, buffer: B, post: impl FnOnce(&mut B) -> Started) -> Self
    where
        B: Ownership,
    {
        let buffer = StableBox::new(buffer);
        // SAFETY: just allocated, and not shared.
        let started = Some(post(unsafe { buffer.pointer().as_mut() }));
        let keep = B::CAN_BE_KEPT.then_some(StableBox::keep as _);
        Self { owner, started, buffer, keep, target: None, layout: None, may_be_known_finished: AtomicBool::new(false) }
    }

    /// As [`start`](Self::start), for a receive whose message a drop must not lose. `post` applies `layout` too.
    #[inline(always)]
    pub(crate) fn receiving(
        owner: Owner,
        buffer: B,
        layout: Option<&Layout>,
        post: impl FnOnce(BufferRef) -> Result<RequestId>,
    ) -> Self
    where
        B: Target,
    {
        let (mut target, mut target_layout) = (None, None);
        let mut request = Self::start(
            owner,
            buffer,
            #[inline(always)]
            |buffer| {
                buffer.describe_mut(
                    #[inline(always)]
                    |it| {
                        target = Some(it.span);
                        if layout.is_some() || it.members.is_some() {
                            (target, target_layout) = picked_target(&it, layout);
                        }
                        post(it).into()
                    },
                )
            },
        );
        request.target = target;
        if target_layout.is_some() {
            request.layout = target_layout;
        }
        request
    }
}

/// The extent and the layout of a receive buffer, unless the receive is going to refuse them.
#[cold]
fn picked_target(buffer: &BufferRef, layout: Option<&Layout>) -> (Option<Span>, Option<Layout>) {
    buffer.picked_by(layout, Role::Recv).map_or((None, None), |it| (Some(it.span), it.layout.cloned()))
}

impl<B> Request<B> {
    /// Blocks until it has finished.
    ///
    /// # Panics
    /// If it has already returned its outcome as a future.
    #[inline(always)]
    pub fn wait(mut self) -> (Result<Transfer>, B) {
        self.finish()
    }

    /// Makes progress, and tells whether [`wait`](Self::wait) would now return at once.
    pub fn is_finished(&self) -> bool {
        self.finishes_by(|engine, op| engine.test(op, None))
    }

    /// Blocks until it has finished or `timeout` has passed, and tells whether [`wait`](Self::wait) would now return at
    /// once. Unlike [`Options::timeout`](crate::Options::timeout), it leaves the request running.
    pub fn finishes_within(&self, timeout: Duration) -> bool {
        self.finishes_by(|engine, op| engine.wait_at_most(op, timeout))
    }

    /// Why it could not start, if so. [`wait`](Self::wait) gives the same error.
    ///
    /// The peer knows nothing of such a request, so look here before waiting for an answer to it.
    pub fn start_error(&self) -> Option<&Error> {
        if let Some(Started::Over(Err(error))) = &self.started { Some(error) } else { None }
    }

    /// Asks for it to end with [`ErrorKind::Cancelled`](crate::ErrorKind::Cancelled). After a match it runs to its
    /// end as if nothing had been asked, so look at the outcome.
    pub fn cancel(&self) {
        if let Some((engine, op)) = self.running() {
            engine.cancel(op);
        }
    }

    /// Polls it as a future, but leaves the outcome for [`wait`](Self::wait). It is for the Python package.
    #[doc(hidden)]
    pub fn poll_finished(&self, waker: &task::Waker) -> bool {
        self.finishes_by(|engine, op| engine.test(op, Some(waker)))
    }

    /// Cancels a receive, and offers its message to the next at once, even if it has been reported as finished. The drop
    /// then waits for the bytes, and copies them. It is for the Python package, which leaves that to another thread.
    ///
    /// # Safety
    /// A [`RawBuffer`](crate::RawBuffer)'s memory must be valid until the drop, and no other method be called before that.
    #[doc(hidden)]
    pub unsafe fn put_back(&mut self) {
        *self.may_be_known_finished.get_mut() = false;
        if let Some(((engine, op), extent)) = self.running().zip(self.target) {
            engine.begin_put_back(op, &View::new(extent, self.layout.as_ref()));
        }
    }

    /// Notes that this receive runs into the same buffer as the others that are given `address`. A drop then leaves an
    /// error in the place of a message that one of those may have overwritten. It is for the Python package.
    #[doc(hidden)]
    pub fn note_shared_buffer(&self, address: usize) {
        if let Some((engine, op)) = self.running() {
            engine.note_shared_buffer(op, address);
        }
    }

    /// # Safety
    /// The outcome must not have been taken, and the operation must not write anything that `&B` reaches.
    /// `B` must be `Sync`.
    pub(crate) unsafe fn buffer(&self) -> &B {
        // SAFETY: passed on to the caller.
        unsafe { self.buffer.pointer().as_ref() }
    }

    /// # Safety
    /// As for [`buffer`](Self::buffer), and the memory that the operation uses must stay where it is.
    pub(crate) unsafe fn buffer_mut(&mut self) -> &mut B {
        // SAFETY: passed on to the caller.
        unsafe { self.buffer.pointer().as_mut() }
    }

    /// Whether it is over, or `test` finds it finished. The caller is told the answer.
    fn finishes_by(&self, test: impl FnOnce(&Engine, RequestId) -> bool) -> bool {
        let is_finished = self.running().is_none_or(|(engine, op)| test(engine, op));
        if is_finished {
            self.note_reported();
        }
        is_finished
    }

    pub(crate) fn note_reported(&self) {
        self.may_be_known_finished.store(true, Relaxed);
    }

    pub(crate) fn running(&self) -> Option<(&Engine, RequestId)> {
        Some((self.owner.engine(), self.started.as_ref()?.running()?))
    }

    #[inline(always)]
    fn finish(&mut self) -> (Result<Transfer>, B) {
        let result = match self.started.take().expect("the request has already returned its outcome") {
            Started::Running(id) => self.owner.engine().wait(id),
            Started::Over(result) => result,
        };
        // SAFETY: the operation has ended, and with `started` taken nothing else takes the buffer.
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
        let Some(started) = self.started.take() else { return };
        let (engine, mut is_kept) = (self.owner.engine(), false);
        let target = self.target.map(|extent| View::new(extent, self.layout.as_ref()));
        match (started.running(), self.keep, target.as_ref()) {
            (None, ..) => {}
            (Some(op), Some(keep), target) => {
                let remains = || {
                    is_kept = true;
                    // SAFETY: the buffer's type allows it, and the engine drops the box only once the operation has ended.
                    Remains { memory: unsafe { keep(&mut self.buffer) }, owner: Box::new(self.owner.clone()) }
                };
                // SAFETY: the target is in the buffer, which is ours until `remains` hands it over.
                unsafe { engine.disown(op, target, remains) };
            }
            // SAFETY: as far as the caller knows the operation is still running, so its buffer is valid.
            (Some(op), None, Some(target)) if !*self.may_be_known_finished.get_mut() => unsafe {
                engine.disown_with_copy(op, target);
            },
            (Some(op), None, _) => engine.abandon(op),
        }
        if !is_kept {
            // SAFETY: the operation has ended, and with `started` taken nothing else takes the buffer.
            drop(unsafe { self.buffer.take() });
        }
    }
}
