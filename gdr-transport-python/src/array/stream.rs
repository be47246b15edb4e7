//! CUDA streams that come from Python.

use std::ptr;

use gdr_transport::Stream;
use pyo3::exceptions::PyTypeError;
use pyo3::intern;
use pyo3::prelude::*;

/// A stream that a framework has just named. 0 and 1 are the default stream, and 2 is the calling thread's.
pub fn from_handle(handle: usize) -> Stream<'static> {
    // SAFETY: the framework keeps the stream during the Python call that got it, and it is not used after that call.
    unsafe { Stream::from_raw(ptr::with_exposed_provenance_mut(handle)) }
}

/// The handle of a `stream` argument.
#[derive(Clone, Copy)]
pub struct NamedStream(pub usize);

impl NamedStream {
    pub fn get(self) -> Stream<'static> {
        from_handle(self.0)
    }
}

/// A bare number is refused, since the driver would crash on a wrong one.
pub fn named_stream(stream: &Bound<'_, PyAny>) -> PyResult<NamedStream> {
    let py = stream.py();
    if let Some(method) = stream.getattr_opt(intern!(py, "__cuda_stream__"))? {
        let (_version, handle): (u32, usize) = method.call0()?.extract()?;
        return Ok(NamedStream(handle));
    }
    // PyTorch's and CuPy's streams, in releases from before that protocol.
    for name in [intern!(py, "cuda_stream"), intern!(py, "ptr")] {
        if let Some(handle) = stream.getattr_opt(name)? {
            return Ok(NamedStream(handle.extract()?));
        }
    }
    let name = stream.get_type().name()?;
    Err(PyTypeError::new_err(format!("stream must be PyTorch's or CuPy's, or have __cuda_stream__; this is {name}")))
}
