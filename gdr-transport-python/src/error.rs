//! The library's errors as the exceptions of `_errors.py`.

use std::fmt::Display;

use gdr_transport::{Error, ErrorKind};
use pyo3::exceptions::PySystemExit;
use pyo3::prelude::*;

use crate::process::Process;
use crate::report::{Envelope, PeerId};

pub trait OrRaise<T> {
    fn or_raise(self, py: Python<'_>) -> PyResult<T>;
}

impl<T> OrRaise<T> for Result<T, Error> {
    fn or_raise(self, py: Python<'_>) -> PyResult<T> {
        self.map_err(|error| exception(py, &error))
    }
}

#[cold]
pub fn exception(py: Python<'_>, error: &Error) -> PyErr {
    // The exit has closed a context under a daemon thread. Any other exception would print a traceback.
    if Process::get().is_exiting_on_another_thread() {
        return PySystemExit::new_err(());
    }
    let details = (error.peer().map(PeerId), error.envelope().map(Envelope), error.reason().map(|it| it.name()));
    make(py, error.kind(), error, details)
}

/// An error that this crate has found, and not the library.
#[cold]
pub fn raise(py: Python<'_>, kind: ErrorKind, text: impl Display) -> PyErr {
    make(py, kind, text, (None, None, None))
}

#[cold]
pub fn invalid(py: Python<'_>, text: impl Display) -> PyErr {
    raise(py, ErrorKind::InvalidArgument, text)
}

fn make(
    py: Python<'_>,
    kind: ErrorKind,
    text: impl Display,
    (peer, envelope, reason): (Option<PeerId>, Option<Envelope>, Option<&str>),
) -> PyErr {
    let arguments = (name(kind), text.to_string(), peer, envelope, reason);
    let made = py.import("gdr_transport._errors").and_then(|errors| errors.call_method1("make", arguments));
    made.map_or_else(|failure| failure, PyErr::from_value)
}

fn name(kind: ErrorKind) -> &'static str {
    match kind {
        ErrorKind::InvalidArgument => "invalid-argument",
        ErrorKind::Config => "config",
        ErrorKind::Timeout => "timeout",
        ErrorKind::Cancelled => "cancelled",
        ErrorKind::Truncated => "truncated",
        ErrorKind::NoPath => "no-path",
        ErrorKind::Limit => "limit",
        ErrorKind::Closed => "closed",
        ErrorKind::PeerLost => "peer-lost",
        ErrorKind::PeerFailed => "peer-failed",
        ErrorKind::Authentication => "authentication",
        ErrorKind::Protocol => "protocol",
        ErrorKind::Cuda => "cuda",
        ErrorKind::System => "system",
        ErrorKind::Forked => "forked",
        _ => "other",
    }
}
