//! The completion queue.

use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
use std::time::Duration;

use crate::context::{Context, Dependent};
use crate::engine::Completions;
use crate::error::{Error, ErrorKind, Result};
use crate::request::Request;

/// Tells which of many requests have finished, each by a value of the caller's choosing.
///
/// Its descriptor ([`AsFd`]) is readable while the queue holds a value, for use with `poll` or `epoll`. Don't read
/// from it: call [`poll`](Self::poll) until that returns `None`.
///
/// Once its context is closed and every watched request has been reported, the descriptor stays readable, and `poll`
/// and [`wait`](Self::wait) fail with [`ErrorKind::Closed`].
#[derive(derive_more::Debug)]
#[debug("CompletionQueue {{ .. }}")]
pub struct CompletionQueue {
    context: Context,
    completions: Arc<Completions>,
}

impl CompletionQueue {
    pub(crate) fn new(context: Context) -> Result<Self> {
        context.engine().check_process()?;
        let completions = Arc::new(Completions::new(2 * context.engine().settings().max_requests)?);
        context.add_dependent(&completions);
        Ok(Self { context, completions })
    }

    /// Queues `user_context` when `request` finishes, however it does, or now if it has. The request stays with the
    /// caller, who takes its outcome with [`Request::wait`]. Watching an unfinished request again replaces this.
    ///
    /// It fails, and leaves the request as it was, if the queue holds or awaits twice `GDRT_MAX_REQUESTS` values.
    pub fn watch<B>(&self, request: &Request<B>, user_context: u64) -> Result<()> {
        request.note_reported();
        match request.running() {
            Some((engine, op)) => engine.watch(op, &self.completions, user_context),
            None => self.completions.push(user_context),
        }
    }

    /// Makes progress, and takes the oldest value if there is one.
    pub fn poll(&self) -> Result<Option<u64>> {
        self.unless_ended(self.context.engine().poll_queue(&self.completions)?)
    }

    /// Waits for a value, at most for `timeout` if one is given; `None` if that passes.
    pub fn wait(&self, timeout: Option<Duration>) -> Result<Option<u64>> {
        self.unless_ended(self.context.engine().wait_queue(&self.completions, timeout)?)
    }

    fn unless_ended(&self, next: Option<u64>) -> Result<Option<u64>> {
        if next.is_none() && self.completions.has_ended() {
            return Err(Error::new(ErrorKind::Closed, "the queue is empty, and its context has been closed"));
        }
        Ok(next)
    }
}

impl Dependent for Completions {
    fn context_closed(&self) {
        self.close();
    }
}

impl AsFd for CompletionQueue {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.completions.descriptor()
    }
}
