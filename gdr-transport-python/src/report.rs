//! What the library reports, as immutable Python objects.

use gdr_transport::{Copier, Method, Path, Reason};
use pyo3::prelude::*;

use crate::error::invalid;

/// The name of a peer within its context. `Context.endpoint` and `World.rank_of` look it up.
#[pyclass(frozen, eq, hash, module = "gdr_transport")]
#[derive(PartialEq, Eq, Hash)]
pub struct PeerId(pub gdr_transport::PeerId);

#[pymethods]
impl PeerId {
    fn __repr__(&self) -> String {
        self.0.to_string()
    }
}

/// What is known of a message before its bytes are received.
#[pyclass(frozen, eq, module = "gdr_transport")]
#[derive(PartialEq)]
pub struct Envelope(pub gdr_transport::Envelope);

#[pymethods]
impl Envelope {
    /// The sender.
    #[getter]
    fn peer(&self) -> PeerId {
        PeerId(self.0.peer())
    }

    /// The message's tag.
    #[getter]
    fn tag(&self) -> u64 {
        self.0.tag()
    }

    /// The word that was sent with the message.
    #[getter]
    fn word(&self) -> u64 {
        self.0.word()
    }

    /// The message's length in bytes.
    #[getter]
    fn nbytes(&self) -> usize {
        self.0.len()
    }

    fn __repr__(&self) -> String {
        format!("<Envelope: {} bytes with tag {} from {}>", self.0.len(), self.0.tag(), self.0.peer())
    }
}

/// The report of a finished send or receive. It prints as a sentence.
#[pyclass(frozen, module = "gdr_transport")]
pub struct Transfer(pub gdr_transport::Transfer);

#[pymethods]
impl Transfer {
    /// The other side.
    #[getter]
    fn peer(&self) -> PeerId {
        PeerId(self.0.peer())
    }

    /// The message's tag.
    #[getter]
    fn tag(&self) -> u64 {
        self.0.tag()
    }

    /// The word that was sent with the message.
    #[getter]
    fn word(&self) -> u64 {
        self.0.word()
    }

    /// The message's length in bytes, which may be less than the receive's array holds.
    #[getter]
    fn nbytes(&self) -> usize {
        self.0.len()
    }

    /// The path that the bytes took: "cuda-ipc", "gdr", "staged" or "host".
    #[getter]
    fn path(&self) -> &'static str {
        self.0.path().name()
    }

    /// The link to the peer: "shm", "tcp" or "rdma".
    #[getter]
    fn link(&self) -> &'static str {
        self.0.link().name()
    }

    /// How the path moved the bytes, such as "eager".
    #[getter]
    fn method(&self) -> &'static str {
        self.0.method().name()
    }

    /// What copied between this side's GPU and host memory, if this side staged.
    #[getter]
    fn copier(&self) -> Option<&'static str> {
        self.0.copier().map(Copier::name)
    }

    /// The name of the reason why a more direct way was passed over, if one was.
    #[getter]
    fn reason(&self) -> Option<&'static str> {
        self.0.reason().map(Reason::name)
    }

    fn __str__(&self) -> String {
        self.0.to_string()
    }

    fn __repr__(&self) -> String {
        format!("<Transfer: {}>", self.0)
    }
}

/// Which path an array would take to a peer, and why not the others. It prints with the remedies.
#[pyclass(frozen, module = "gdr_transport")]
pub struct Explanation(pub gdr_transport::Explanation);

#[pymethods]
impl Explanation {
    /// The path that would be taken, or None if the transfer would fail for lack of one.
    #[getter]
    fn path(&self) -> Option<&'static str> {
        self.0.path().map(Path::name)
    }

    /// The link to the peer.
    #[getter]
    fn link(&self) -> &'static str {
        self.0.link().name()
    }

    /// How the path would move the bytes.
    #[getter]
    fn method(&self) -> Option<&'static str> {
        self.0.method().map(Method::name)
    }

    /// What would copy between this side's GPU and host memory, if this side would stage.
    #[getter]
    fn copier(&self) -> Option<&'static str> {
        self.0.copier().map(Copier::name)
    }

    /// The name of the reason why a more direct way would be passed over, if one would.
    #[getter]
    fn reason(&self) -> Option<&'static str> {
        self.0.reason().map(Reason::name)
    }

    /// Return the name of the reason why `path` would not be taken, or None if it would.
    fn why_not(&self, py: Python<'_>, path: &str) -> PyResult<Option<&'static str>> {
        let Some(path) = Path::ALL.iter().find(|it| it.name() == path) else {
            let names: Vec<_> = Path::ALL.iter().map(|it| it.name()).collect();
            return Err(invalid(py, format_args!("there is no path {path:?}; the paths are {}", names.join(", "))));
        };
        Ok(self.0.why_not(*path).map(Reason::name))
    }

    fn __repr__(&self) -> String {
        self.0.to_string()
    }
}
