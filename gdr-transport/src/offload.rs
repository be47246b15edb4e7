//! Runs a blocking call on a thread of the library's, so that an executor can go on meanwhile.
//!
//! It serves the rare calls that wait for name servers, sockets or the driver. An executor's own pool would tie the
//! library to that executor, and its threads take the program's signals.

use std::process;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::time::{Duration, Instant};

use futures_channel::oneshot;

use crate::engine::{Undelivered, deliver_at_exit};
use crate::error::{Error, Result};
use crate::log::log_error;
use crate::os;

/// How long an exit waits for a call. The engine then sees to what was sent, as at any exit.
const PATIENCE_AT_EXIT: Duration = Duration::from_secs(2);

/// `call` is given a function that tells whether its result is still awaited.
pub(crate) async fn run<T: Send + 'static>(
    call: impl FnOnce(&dyn Fn() -> bool) -> Result<T> + Send + 'static,
) -> Result<T> {
    run_holding((), call).await
}

/// As [`run`]. `held` is dropped once the result has been handed over or dropped.
async fn run_holding<T: Send + 'static>(
    held: impl Send + 'static,
    call: impl FnOnce(&dyn Fn() -> bool) -> Result<T> + Send + 'static,
) -> Result<T> {
    let (sender, receiver) = oneshot::channel();
    let body = move || {
        let result = call(&|| !sender.is_canceled());
        _ = sender.send(result);
        drop(held);
    };
    os::spawn("gdrt-call", body).map_err(Error::system("start a thread for an async call"))?;
    receiver.await.expect("the call has not panicked")
}

/// As [`run`], for a call that an exit waits for even if its future was dropped.
pub(crate) async fn run_before_exit<T: Send + 'static>(
    call: impl FnOnce(&dyn Fn() -> bool) -> Result<T> + Send + 'static,
) -> Result<T> {
    let awaited = Arc::new(Awaited { process: process::id(), is_over: AtomicBool::new(false) });
    deliver_at_exit(&awaited);
    run_holding(scopeguard::guard(awaited, |awaited| awaited.is_over.store(true, SeqCst)), call).await
}

/// As [`run_before_exit`], for a close. Its error means lost messages, so that is logged if nobody takes it.
pub(crate) async fn close(call: impl FnOnce() -> Result<()> + Send + 'static) -> Result<()> {
    let logging = |result: Result<()>| scopeguard::guard(result, |result| result.unwrap_or_else(log_error));
    scopeguard::ScopeGuard::into_inner(run_before_exit(move |_| Ok(logging(call()))).await?)
}

/// A call that an exit waits for: a close, so that its peers hear a goodbye, or one that may be in the CUDA driver.
struct Awaited {
    /// A forked child has no thread that would end it.
    process: u32,
    is_over: AtomicBool,
}

impl Undelivered for Awaited {
    fn may_hold_any(&self) -> bool {
        self.process == process::id() && !self.is_over.load(SeqCst)
    }

    fn deliver(&self) {
        os::poll_until(Instant::now() + PATIENCE_AT_EXIT, || !self.may_hold_any());
    }
}
