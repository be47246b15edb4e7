//! The request that `isend` and `irecv` return.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{OnceLock, PoisonError, RwLock};

use gdr_transport::{ErrorKind, RawBuffer, Result};
use pyo3::prelude::*;

use crate::asyncio::Notifier;
use crate::error::{OrRaise, raise};
use crate::report::Transfer;
use crate::running::{Keeps, Running};
use crate::waiting::{duration, in_slices};

/// A send or receive in progress, which keeps its array alive. Call `wait`, or await it.
///
/// If the request is dropped, a send goes on, and a receive is cancelled and leaves its message for the next one.
/// Cancelling the task that awaits it cancels it too, and loses no message.
#[pyclass(frozen, module = "gdr_transport")]
pub struct Request {
    /// Waiting threads share the lock, so that another can cancel meanwhile.
    running: RwLock<Option<Running>>,
    /// It stays empty if the request has been given up.
    outcome: OnceLock<Result<gdr_transport::Transfer>>,
    /// Whether the program has waited for it or cancelled it, and so has not dropped it by mistake.
    is_attended: AtomicBool,
}

impl From<Running> for Request {
    fn from(running: Running) -> Self {
        Self { running: RwLock::new(Some(running)), outcome: OnceLock::new(), is_attended: AtomicBool::new(false) }
    }
}

impl Request {
    /// `None` if it is no longer running. The GIL must be released.
    fn with<T>(&self, call: impl FnOnce(&gdr_transport::Request<RawBuffer>) -> T) -> Option<T> {
        self.is_attended.store(true, Relaxed);
        self.running.read().unwrap_or_else(PoisonError::into_inner).as_ref().map(|it| call(&it.request))
    }

    /// Takes the outcome if `is_finished` says that there is one, and returns what has to be dropped with the GIL.
    fn settle(&self, is_finished: impl FnOnce(&gdr_transport::Request<RawBuffer>) -> bool) -> Option<Option<Keeps>> {
        self.with(is_finished).unwrap_or(true).then(|| {
            let mut running = self.running.write().unwrap_or_else(PoisonError::into_inner);
            let (result, keeps) = running.take()?.finish();
            _ = self.outcome.set(result);
            Some(keeps)
        })
    }
}

#[pymethods]
impl Request {
    /// Wait until it has finished, and return its `Transfer` or raise its error. Later calls do the same at once.
    ///
    /// If `timeout` seconds pass first, it raises `TimeoutError`. That, like Ctrl-C, leaves the request running.
    #[pyo3(signature = (timeout=None))]
    fn wait(&self, py: Python<'_>, timeout: Option<f64>) -> PyResult<Transfer> {
        if in_slices(py, duration(py, timeout)?, |slice| self.settle(|it| it.finishes_within(slice)))?.is_none() {
            return Err(raise(py, ErrorKind::Timeout, "the request has not finished in time, and is still running"));
        }
        match self.outcome.get() {
            Some(result) => result.clone().map(Transfer).or_raise(py),
            None => Err(raise(py, ErrorKind::Cancelled, "the task that awaited the request was cancelled")),
        }
    }

    /// Tell whether it has finished, so that `wait` would not block.
    fn done(&self, py: Python<'_>) -> bool {
        py.detach(|| self.settle(|it| it.is_finished())).is_some()
    }

    /// Ask it to end with `CancelledError`. One that has matched runs to its end, so call `wait` to learn which.
    fn cancel(&self, py: Python<'_>) {
        py.detach(|| self.with(|it| it.cancel()));
    }

    fn __await__<'py>(this: &Bound<'py, Self>) -> PyResult<Bound<'py, PyAny>> {
        this.py().import("gdr_transport._asyncio")?.call_method1("transfer", (this,))?.call_method0("__await__")
    }

    fn _poll(&self, py: Python<'_>, notifier: &Notifier, key: usize) -> bool {
        py.detach(|| self.with(|it| it.poll_finished(&notifier.waker(key))).unwrap_or(true))
    }

    fn _give_up(&self, py: Python<'_>) {
        if let Some(running) = py.detach(|| self.running.write().unwrap_or_else(PoisonError::into_inner).take()) {
            running.give_up(py);
        }
    }
}

impl Drop for Request {
    fn drop(&mut self) {
        if let Some(running) = self.running.get_mut().unwrap_or_else(PoisonError::into_inner).take() {
            // SAFETY: a request is dropped by the interpreter, or by a call from it that has not released the GIL.
            running.collect(unsafe { Python::assume_attached() }, *self.is_attended.get_mut());
        }
    }
}
