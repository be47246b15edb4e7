//! Regions, and the gets and puts of their peers.

use std::sync::Arc;

use gdr_transport::{RawBuffer, RemoteOptions};
use pyo3::prelude::*;

use crate::array::{Blocks, Lifetime};
use crate::error::{OrRaise, invalid};
use crate::party::{open, unsigned};
use crate::process::OpenContext;
use crate::report::Transfer;
use crate::request::Request;
use crate::running::{Keeps, Role, Running};
use crate::waiting::duration;

type Object<'a, 'py> = &'a Bound<'py, PyAny>;
type Owned<'py> = Bound<'py, PyAny>;

/// Gives the key, the length, and a request that finishes once it has been cancelled and no peer can touch the array.
pub fn expose(
    context: &Arc<OpenContext>,
    array: Object,
    is_writable: bool,
    stream: Option<Object>,
) -> PyResult<(Vec<u8>, usize, Request)> {
    let py = array.py();
    let (bytes, keeps) = open(context, array, stream, (Role::Region { is_writable }, Lifetime::Longer))?;
    if bytes.layout.is_some() {
        return Err(invalid(
            py,
            "a region is one contiguous array; expose the one that this is a view of, or each of a list",
        ));
    }
    let access = if is_writable { gdr_transport::Access::ReadWrite } else { gdr_transport::Access::Read };
    let region = py.detach(|| context.expose_after(bytes.buffer, access, bytes.stream)).or_raise(py)?;
    Ok((region.key().to_vec(), region.len(), Running::new(py, region.into_request(), keeps)?.into()))
}

#[pyclass(frozen, module = "gdr_transport._native")]
pub struct Remote {
    pub remote: gdr_transport::Remote,
    pub context: Arc<OpenContext>,
}

/// The offset, the region's blocks, the notification's tag and word, the time-out and the stream.
type Arguments<'py> =
    (Owned<'py>, Option<Bound<'py, Blocks>>, Option<Owned<'py>>, Owned<'py>, Option<f64>, Option<Owned<'py>>);

impl Remote {
    /// Checks the arguments, and gives what starts the get or put without the GIL.
    fn prepare(
        &self,
        array: Object,
        (offset, blocks, tag, word, timeout, stream): Arguments,
        (is_put, lifetime): (bool, Lifetime),
    ) -> PyResult<(impl FnOnce() -> gdr_transport::Request<RawBuffer> + Send + use<'_>, Keeps)> {
        let (offset, timeout) = (unsigned("offset", &offset)? as usize, duration(array.py(), timeout)?);
        let (tag, word) = (tag.map(|tag| unsigned("notify", &tag)).transpose()?, unsigned("word", &word)?);
        let (theirs, role) = (blocks.map(|it| it.get().layout.clone()), if is_put { Role::Send } else { Role::Get });
        let (bytes, keeps) = open(&self.context, array, stream.as_ref(), (role, lifetime))?;
        let start = move || {
            let options = theirs.iter().fold(self.remote.at(offset).word(word), RemoteOptions::layout);
            let options = bytes.layout.iter().fold(options, RemoteOptions::local_layout);
            let options = tag.into_iter().fold(options, RemoteOptions::notify);
            let options = timeout.into_iter().fold(options, RemoteOptions::timeout);
            let options = bytes.stream.into_iter().fold(options, RemoteOptions::stream);
            if is_put { options.put_owned(bytes.buffer) } else { options.get_owned(bytes.buffer) }
        };
        Ok((start, keeps))
    }
}

#[pymethods]
impl Remote {
    fn nbytes(&self) -> usize {
        self.remote.len()
    }

    fn run(&self, array: Object, arguments: Arguments, is_put: bool) -> PyResult<Transfer> {
        let (start, keeps) = self.prepare(array, arguments, (is_put, Lifetime::Call))?;
        Running::run(array.py(), keeps, start).map(Transfer)
    }

    fn start(&self, array: Object, arguments: Arguments, is_put: bool) -> PyResult<Request> {
        let (start, keeps) = self.prepare(array, arguments, (is_put, Lifetime::Longer))?;
        Running::new(array.py(), array.py().detach(start), keeps).map(Request::from)
    }
}
