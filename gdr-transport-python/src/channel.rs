//! Persistent channels.

use std::sync::{Arc, Mutex, mpsc};
use std::task::Waker;

use gdr_transport::{ErrorKind, RawBuffer};
use pyo3::prelude::*;

use crate::array::{Array, Lifetime, named_stream};
use crate::chores::{Orphan, Progress};
use crate::error::{OrRaise, invalid, raise};
use crate::process::{Process, in_background};
use crate::report::Transfer;
use crate::running::Keeps;
use crate::waiting::{lock, until};

type Shared = Arc<gdr_transport::Channel<RawBuffer>>;

#[pyclass(frozen, module = "gdr_transport._native")]
pub struct Channel(Mutex<Option<Open>>);

/// It outlives the Python object for as long as a step, a graph or a thread uses the channel, and so the array.
struct Open {
    channel: Option<Shared>,
    keeps: Keeps,
}

impl Channel {
    pub fn new(channel: gdr_transport::Channel<RawBuffer>, keeps: Keeps) -> Self {
        Self(Mutex::new(Some(Open { channel: Some(Arc::new(channel)), keeps })))
    }

    fn get(&self, py: Python<'_>) -> PyResult<Shared> {
        let channel = lock(&self.0).as_ref().and_then(|open| open.channel.clone());
        channel.ok_or_else(|| raise(py, ErrorKind::Closed, "the channel has been closed"))
    }
}

#[pymethods]
impl Channel {
    /// The library's wait cannot be interrupted, so another thread does it.
    fn matched(&self, py: Python<'_>) -> PyResult<Transfer> {
        let (channel, (sender, mut receiver)) = (self.get(py)?, mpsc::channel());
        py.detach(|| in_background((channel, sender), |(channel, sender)| _ = sender.send(channel.matched())));
        let outcome = &mut receiver;
        until(py, move |slice| mpsc::Receiver::recv_timeout(outcome, slice).ok())?.map(Transfer).or_raise(py)
    }

    fn check(&self, py: Python<'_>) -> PyResult<u64> {
        let channel = self.get(py)?;
        py.detach(|| channel.check()).or_raise(py)
    }

    fn close(&self) {
        let open = lock(&self.0).take();
        if let Some(open) = open.filter(|open| !open.keeps.context.is_inherited()) {
            Process::get().chores.adopt(Box::new(open));
        }
    }
}

impl Drop for Channel {
    fn drop(&mut self) {
        self.close();
    }
}

impl Orphan for Open {
    fn poll(&mut self, _: &Waker) -> Progress {
        self.channel = self.channel.take().and_then(|shared| match Arc::try_unwrap(shared) {
            Ok(channel) => channel.into_buffer().err().map(Arc::new),
            Err(shared) => Some(shared),
        });
        if self.channel.is_some() { Progress::AskAgain } else { Progress::Finished }
    }
}

/// Puts a step of each channel on `stream`, or else on the current stream of the framework that `array` belongs to.
#[pyfunction]
pub fn start_channels(
    channels: Vec<Bound<'_, Channel>>,
    array: &Bound<'_, PyAny>,
    stream: Option<&Bound<'_, PyAny>>,
) -> PyResult<()> {
    let py = array.py();
    let stream = match stream {
        Some(stream) => named_stream(stream)?.get(),
        None => Array::of(array, Lifetime::Call, None)?
            .current_stream()
            .ok_or_else(|| invalid(py, "the channel's array does not tell its current stream; pass stream="))?,
    };
    let channels = channels.iter().map(|channel| channel.get().get(py)).collect::<PyResult<Vec<_>>>()?;
    py.detach(|| gdr_transport::Channel::start_all(channels.iter().map(|channel| &**channel), stream)).or_raise(py)
}
