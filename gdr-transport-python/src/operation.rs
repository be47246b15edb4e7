//! One of the library's async calls, which Python may block on or await. Blocking on it is what lets Ctrl-C end it.

use std::mem;
use std::pin::Pin;
use std::sync::{Arc, Mutex};
use std::task::{self, Poll, Wake, Waker};
use std::thread::{self, Thread};
use std::time::Instant;

use futures_channel::oneshot;
use gdr_transport::{ErrorKind, Result};
use pyo3::IntoPyObjectExt;
use pyo3::prelude::*;

use crate::asyncio::Notifier;
use crate::error::{OrRaise, raise};
use crate::process::{OpenContext, Process};
use crate::waiting::{SLICE, duration, lock};

/// Makes the Python value, which takes the GIL that a poll does not have.
type Outcome = Box<dyn FnOnce(Python<'_>) -> PyResult<Py<PyAny>> + Send>;

#[pyclass(frozen, weakref, module = "gdr_transport._native")]
pub struct Operation {
    state: Mutex<State>,
    _context: Arc<OpenContext>,
}

enum State {
    Running(Pin<Box<dyn Future<Output = Outcome> + Send>>, Waker),
    Finished(Outcome),
    Over,
}

impl Operation {
    pub fn new<T>(context: &Arc<OpenContext>, future: impl Future<Output = Result<T>> + Send + 'static) -> Self
    where
        T: for<'py> IntoPyObject<'py> + Send + 'static,
    {
        let future = async move {
            let result = future.await;
            Box::new(move |py: Python<'_>| result.or_raise(py)?.into_py_any(py)) as Outcome
        };
        let state = State::Running(Box::pin(future), Waker::noop().clone());
        Self { state: Mutex::new(state), _context: Arc::clone(context) }
    }

    /// As [`new`](Self::new), for a call that starts at once and runs to its end, which the exit waits for.
    pub fn unstoppable(context: &Arc<OpenContext>, future: impl Future<Output = Result<()>> + Send + 'static) -> Self {
        let mut future = Box::pin(future);
        // The first poll is this thread's, since the library takes the current CUDA context then.
        if let Poll::Ready(result) = future.as_mut().poll(&mut task::Context::from_waker(Waker::noop())) {
            return Self::new(context, async { result.map(none) });
        }
        let (sender, receiver) = oneshot::channel();
        Process::get().before_exit((future, sender), |(mut future, sender)| {
            let waker = Arc::new(Unpark(thread::current())).into();
            loop {
                match future.as_mut().poll(&mut task::Context::from_waker(&waker)) {
                    Poll::Ready(result) => break drop(sender.send(result)),
                    Poll::Pending => thread::park(),
                }
            }
        });
        Self::new(context, async { receiver.await.expect("the call has not panicked").map(none) })
    }

    fn poll_with(&self, waker: &Waker) -> bool {
        let mut state = lock(&self.state);
        let State::Running(future, latest) = &mut *state else { return true };
        latest.clone_from(waker);
        let Poll::Ready(outcome) = future.as_mut().poll(&mut task::Context::from_waker(waker)) else { return false };
        *state = State::Finished(outcome);
        true
    }
}

#[pymethods]
impl Operation {
    /// Blocks until it has finished, or `timeout` has passed. It is ended unless this returns true.
    fn finishes_within(&self, py: Python<'_>, timeout: Option<f64>) -> PyResult<bool> {
        let waker = Arc::new(Unpark(thread::current())).into();
        let deadline = duration(py, timeout)?.and_then(|timeout| Instant::now().checked_add(timeout));
        let finished = (|| {
            // Signal handlers run between a wait and the next poll, which may take what their error would then lose.
            while !py.detach(|| self.poll_with(&waker)) {
                let left = deadline.map_or(Some(SLICE), |deadline| deadline.checked_duration_since(Instant::now()));
                let Some(left) = left else { return Ok(false) };
                py.detach(|| thread::park_timeout(left.min(SLICE)));
                py.check_signals()?;
            }
            Ok(true)
        })();
        if !matches!(finished, Ok(true)) {
            self.end(py);
        }
        finished
    }

    fn wait(&self, py: Python<'_>) -> PyResult<Py<PyAny>> {
        self.finishes_within(py, None)?;
        match py.detach(|| mem::replace(&mut *lock(&self.state), State::Over)) {
            State::Finished(outcome) => outcome(py),
            _ => Err(raise(py, ErrorKind::Closed, "what this call was waiting on has been closed")),
        }
    }

    #[pyo3(name = "_poll")]
    fn poll(&self, py: Python<'_>, notifier: &Notifier, key: usize) -> bool {
        py.detach(|| self.poll_with(&notifier.waker(key)))
    }

    /// Drops the call. Whoever is waiting for it gets `ClosedError`.
    fn end(&self, py: Python<'_>) {
        py.detach(|| {
            let mut state = lock(&self.state);
            if let State::Running(_, waker) = &*state {
                waker.wake_by_ref();
                *state = State::Over;
            }
        });
    }
}

/// The outcome of a call that has no value. `()` would be an empty tuple.
pub fn none(_: ()) -> Option<bool> {
    None
}

struct Unpark(Thread);

impl Wake for Unpark {
    fn wake(self: Arc<Self>) {
        self.0.unpark();
    }
}
