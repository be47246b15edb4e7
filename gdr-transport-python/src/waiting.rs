//! Waiting with the GIL released, in slices between which Python's signal handlers run.

use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use pyo3::prelude::*;

use crate::error::invalid;

/// The longest that Ctrl-C goes unnoticed. Each slice begins with a spin, so shorter ones would cost an idle process CPU.
pub const SLICE: Duration = Duration::from_millis(100);

/// A `timeout` argument. One that is too long to count, such as infinity, is none.
pub fn duration(py: Python<'_>, seconds: Option<f64>) -> PyResult<Option<Duration>> {
    match seconds {
        Some(seconds) if seconds.is_nan() || seconds < 0.0 => {
            Err(invalid(py, format_args!("timeout is {seconds}; give a number of seconds from 0 up, or None")))
        }
        _ => Ok(seconds.and_then(|seconds| Duration::try_from_secs_f64(seconds).ok())),
    }
}

/// Calls `attempt` with the time that it may block for, until it gives a value or `timeout` has passed.
pub fn in_slices<T: Send>(
    py: Python<'_>,
    timeout: Option<Duration>,
    mut attempt: impl FnMut(Duration) -> Option<T> + Send,
) -> PyResult<Option<T>> {
    let deadline = timeout.and_then(|timeout| Instant::now().checked_add(timeout));
    loop {
        let left = deadline.map_or(Duration::MAX, |deadline| deadline.saturating_duration_since(Instant::now()));
        let value = py.detach(|| attempt(left.min(SLICE)));
        if value.is_some() || left <= SLICE {
            return Ok(value);
        }
        py.check_signals()?;
    }
}

/// As [`in_slices`], with no time-out.
pub fn until<T: Send>(py: Python<'_>, attempt: impl FnMut(Duration) -> Option<T> + Send) -> PyResult<T> {
    in_slices(py, None, attempt).map(|value| value.expect("there is no deadline"))
}

/// These locks are the standard library's because parking_lot's share a table, which a fork can leave locked.
pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
