//! The request that `isend` and `irecv` return.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, OnceLock, PoisonError, RwLock};

use gdr_transport::{ErrorKind, RawBuffer, Result};
use pyo3::prelude::*;

use crate::asyncio::Notifier;
use crate::error::{OrRaise, raise};
use crate::report::Transfer;
use crate::running::{Keeps, Role, Running};
use crate::waiting::{duration, in_slices};

/// A send, receive, get or put in progress, which keeps its array alive. Call `wait`, await it, or make it a task.
///
/// If the request is dropped, a receive is cancelled and leaves its message for the next one. Any other goes on.
/// Cancelling the task that awaits it cancels it too, and loses no message.
#[pyclass(frozen, module = "gdr_transport")]
pub struct Request(Arc<State>);

/// It is dropped with the GIL held.
pub struct State {
    /// Waiting threads share the lock, so that another can cancel meanwhile.
    running: RwLock<Option<Running>>,
    /// It stays empty if the request has been given up.
    outcome: OnceLock<Result<gdr_transport::Transfer>>,
    /// Whether the program has waited for it or cancelled it, and so has not dropped it by mistake.
    is_attended: AtomicBool,
    /// Whether the program has cancelled it or stopped waiting for it, and so may repeat it.
    is_left: AtomicBool,
    /// Whether `running` is empty, or about to be.
    is_over: AtomicBool,
    /// Whether the library knows that a later receive runs into its array.
    shares_array: AtomicBool,
}

impl From<Running> for Request {
    fn from(running: Running) -> Self {
        let Keeps { role, address, context, .. } = &running.keeps;
        let receive = address.filter(|_| *role == Role::Receive).map(|address| (Arc::clone(context), address));
        let [is_attended, is_left, is_over, shares_array] = Default::default();
        let (running, outcome) = (RwLock::new(Some(running)), OnceLock::new());
        let state = Arc::new(State { running, outcome, is_attended, is_left, is_over, shares_array });
        receive.inspect(|(context, address)| context.shared_arrays.add(*address, &state));
        Self(state)
    }
}

impl State {
    /// `None` if it is no longer running.
    fn with<T>(&self, call: impl FnOnce(&gdr_transport::Request<RawBuffer>) -> T) -> Option<T> {
        self.is_attended.store(true, Relaxed);
        self.running.read().unwrap_or_else(PoisonError::into_inner).as_ref().map(|it| call(&it.request))
    }

    /// Takes the outcome if `is_finished` says that there is one, and returns what has to be dropped with the GIL.
    fn settle(&self, is_finished: impl FnOnce(&gdr_transport::Request<RawBuffer>) -> bool) -> Option<Option<Keeps>> {
        self.with(is_finished).unwrap_or(true).then(|| {
            let mut running = self.running.write().unwrap_or_else(PoisonError::into_inner);
            self.is_over.store(true, Relaxed);
            let (result, keeps) = running.take()?.finish();
            _ = self.outcome.set(result);
            Some(keeps)
        })
    }

    pub fn give_up(&self, py: Python<'_>) {
        if let Some(running) = py.detach(|| self.take()) {
            running.give_up(py);
        }
    }

    pub fn is_over(&self) -> bool {
        self.is_over.load(Relaxed)
    }

    pub fn is_left(&self) -> bool {
        self.is_left.load(Relaxed)
    }

    pub fn note_shared_array(&self, py: Python<'_>, address: usize) {
        if !self.shares_array.swap(true, Relaxed) {
            let running = || self.running.read().unwrap_or_else(PoisonError::into_inner);
            py.detach(|| running().iter().for_each(|it| it.request.note_shared_buffer(address)));
        }
    }

    fn take(&self) -> Option<Running> {
        self.is_over.store(true, Relaxed);
        self.running.write().unwrap_or_else(PoisonError::into_inner).take()
    }
}

#[pymethods]
impl Request {
    /// Wait until it has finished, and return its `Transfer` or raise its error. Later calls do the same at once.
    ///
    /// If `timeout` seconds pass first, it raises `TimeoutError`. That, like Ctrl-C, leaves the request running.
    /// Another receive into the same array then takes its place.
    #[pyo3(signature = (timeout=None))]
    fn wait(&self, py: Python<'_>, timeout: Option<f64>) -> PyResult<Transfer> {
        let is_finished = |slice| self.0.with(|it| it.finishes_within(slice)).unwrap_or(true).then_some(());
        let waited = in_slices(py, duration(py, timeout)?, is_finished).and_then(|finished| {
            py.check_signals()?;
            let text = "the request has not finished in time, and is still running";
            finished.ok_or_else(|| raise(py, ErrorKind::Timeout, text))
        });
        waited.inspect_err(|_| self.0.is_left.store(true, Relaxed))?;
        self.0.settle(|_| true);
        match self.0.outcome.get() {
            Some(result) => result.clone().map(Transfer).or_raise(py),
            None => Err(raise(py, ErrorKind::Cancelled, "the request's task was cancelled, or its receive repeated")),
        }
    }

    /// Tell whether it has finished, so that `wait` would not block.
    fn done(&self, py: Python<'_>) -> bool {
        py.detach(|| self.0.settle(|it| it.is_finished())).is_some()
    }

    /// Ask it to end with `CancelledError`. One that has matched runs to its end, so call `wait` to learn which.
    fn cancel(&self, py: Python<'_>) {
        py.detach(|| self.0.with(|it| it.cancel()));
        self.0.is_left.store(true, Relaxed);
    }

    fn __await__<'py>(this: &Bound<'py, Self>) -> PyResult<Bound<'py, PyAny>> {
        this.py().import("gdr_transport._asyncio")?.call_method1("transfer", (this,))?.call_method0("__await__")
    }

    /// Part of the coroutine protocol, for asyncio's tasks.
    fn send<'py>(this: &Bound<'py, Self>, _value: &Bound<'py, PyAny>) -> PyResult<Bound<'py, PyAny>> {
        this.py().import("gdr_transport._asyncio")?.call_method1("step", (this,))
    }

    /// Part of the coroutine protocol, for asyncio's tasks.
    fn throw<'py>(this: &Bound<'py, Self>, error: &Bound<'py, PyAny>) -> PyResult<Bound<'py, PyAny>> {
        this.py().import("gdr_transport._asyncio")?.call_method1("step", (this, error))
    }

    /// Part of the coroutine protocol, for asyncio's tasks. It cancels the request.
    fn close(&self, py: Python<'_>) {
        self.0.give_up(py);
    }

    fn _poll(&self, py: Python<'_>, notifier: &Notifier, key: usize) -> bool {
        py.detach(|| self.0.with(|it| it.poll_finished(&notifier.waker(key))).unwrap_or(true))
    }
}

impl Drop for State {
    fn drop(&mut self) {
        if let Some(running) = self.running.get_mut().unwrap_or_else(PoisonError::into_inner).take() {
            // SAFETY: a request is dropped by the interpreter, or by a call from it that has not released the GIL.
            running.collect(unsafe { Python::assume_attached() }, *self.is_attended.get_mut());
        }
    }
}
