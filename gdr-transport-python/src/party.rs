//! Sends, receives and probes, with one peer or with any.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use gdr_transport::{Endpoint, ErrorKind, Memory, Options, RawBuffer, Result, SendBuffer};
use pyo3::prelude::*;

use crate::array::{Access, Bytes, Lifetime};
use crate::channel::Channel;
use crate::error::{OrRaise, exception, invalid};
use crate::operation::{Operation, none};
use crate::process::OpenContext;
use crate::region::Remote;
use crate::report::{Envelope, Explanation, PeerId, Transfer};
use crate::request::Request;
use crate::running::{Keeps, Role, Running};
use crate::waiting::{duration, in_slices, lock};

type Object<'a, 'py> = &'a Bound<'py, PyAny>;

/// The other side of a call.
#[pyclass(frozen, module = "gdr_transport._native")]
#[derive(Clone)]
pub struct Party {
    who: Who,
    context: Arc<OpenContext>,
}

#[derive(Clone)]
enum Who {
    Peer(Endpoint),
    Any { ignores_losses: bool },
}

/// The arguments that choose a message, and limit the wait for it.
#[derive(Clone, Copy)]
struct Matching {
    tag: u64,
    mask: u64,
    timeout: Option<Duration>,
}

/// Evaluates `$body` with the party's `$options`, whose type differs between one peer and any.
macro_rules! with_options {
    ($party:expr, $matching:expr, $bytes:expr, |$options:ident| $body:expr) => {
        match &$party.who {
            Who::Peer(endpoint) => {
                let $options = configure!(endpoint.options(), $matching, $bytes);
                $body
            }
            Who::Any { ignores_losses } => {
                let any = $party.context.any_source();
                let $options = configure!(if *ignores_losses { any.ignore_losses() } else { any }, $matching, $bytes);
                $body
            }
        }
    };
}

macro_rules! configure {
    ($options:expr, $matching:expr, $bytes:expr) => {{
        let options = $options.tag($matching.tag).mask($matching.mask);
        let options = $matching.timeout.map_or(options, |timeout| options.timeout(timeout));
        let bytes: Option<&Bytes> = $bytes;
        let options = bytes.and_then(|it| it.layout.as_ref()).map_or(options, |layout| options.layout(layout));
        bytes.and_then(|it| it.stream).map_or(options, |stream| options.stream(stream))
    }};
}

impl Matching {
    fn new(tag: Object, mask: Option<Object>, timeout: Option<f64>) -> PyResult<Self> {
        let mask = mask.map_or(Ok(u64::MAX), |mask| unsigned("mask", mask))?;
        Ok(Self { tag: unsigned("tag", tag)?, mask, timeout: duration(tag.py(), timeout)? })
    }
}

pub fn unsigned(name: &str, value: Object) -> PyResult<u64> {
    let refuse = |_| invalid(value.py(), format_args!("{name} is {value:?}; give an integer from 0 to 2**64 - 1"));
    value.extract().map_err(refuse)
}

/// The options of a send.
struct Sending {
    matching: Matching,
    word: u64,
    is_synchronous: bool,
}

impl Sending {
    fn new(tag: Object, word: Object, timeout: Option<f64>, is_synchronous: bool) -> PyResult<Self> {
        Ok(Self { matching: Matching::new(tag, None, timeout)?, word: unsigned("word", word)?, is_synchronous })
    }

    fn options<'a>(&self, endpoint: &'a Endpoint, bytes: &'a Bytes) -> Options<'a> {
        let options = configure!(endpoint.options(), self.matching, Some(bytes)).word(self.word);
        if self.is_synchronous { options.synchronous() } else { options }
    }
}

impl Party {
    pub fn peer(endpoint: Endpoint, context: &Arc<OpenContext>) -> Self {
        Self { who: Who::Peer(endpoint), context: Arc::clone(context) }
    }

    pub fn any(ignores_losses: bool, context: &Arc<OpenContext>) -> Self {
        Self { who: Who::Any { ignores_losses }, context: Arc::clone(context) }
    }

    fn endpoint(&self) -> &Endpoint {
        let Who::Peer(endpoint) = &self.who else { unreachable!("only `Endpoint` has the methods that need a peer") };
        endpoint
    }

    fn start_recv(&self, matching: Matching, bytes: &Bytes) -> gdr_transport::Request<RawBuffer> {
        with_options!(self, matching, Some(bytes), |options| options.recv_owned(bytes.buffer))
    }

    fn message(&self, message: gdr_transport::Message) -> Message {
        Message { envelope: message.envelope(), message: Mutex::new(Some(message)), context: Arc::clone(&self.context) }
    }

    /// Repeats a probe whose time-out is one slice.
    fn look<T: Send>(py: Python<'_>, matching: Matching, probe: impl Fn(Matching) -> Result<T> + Sync) -> PyResult<T> {
        let mut timed_out = None;
        let found =
            in_slices(py, matching.timeout, |slice| match probe(Matching { timeout: Some(slice), ..matching }) {
                Err(error) if error.kind() == ErrorKind::Timeout => {
                    timed_out = Some(error);
                    None
                }
                result => Some(result),
            })?;
        found.or(timed_out.map(Err)).expect("there has been an attempt").or_raise(py)
    }

    /// Sends `outgoing` while `receiving` runs, and waits for both.
    fn exchange<B: SendBuffer + Send + 'static>(
        py: Python<'_>,
        receiving: Running,
        (keeps, options, outgoing): (Keeps, Options<'_>, B),
    ) -> PyResult<Transfer> {
        if let Err(error) = Running::run(py, keeps, || options.send_owned(outgoing)) {
            receiving.give_up(py);
            return Err(error);
        }
        receiving.wait(py)?.map(Transfer).or_raise(py)
    }
}

#[inline]
pub fn open(
    context: &Arc<OpenContext>,
    array: Object,
    stream: Option<Object>,
    (role, lifetime): (Role, Lifetime),
) -> PyResult<(Bytes, Keeps)> {
    let access = match role {
        Role::Send | Role::Region { is_writable: false } => Access::Read,
        Role::Receive | Role::Get | Role::Region { is_writable: true } => Access::Write,
    };
    let (bytes, hold) = Bytes::of(array, (access, lifetime), stream)?;
    let (address, context) = (bytes.address, Arc::clone(context));
    let shares_array = match (role, address) {
        (Role::Receive | Role::Get, Some(address)) => context.shared_arrays.make_way(array.py(), address)?,
        _ => false,
    };
    Ok((bytes, Keeps { role, array: hold, address, shares_array, context }))
}

#[pymethods]
impl Party {
    fn send(
        &self,
        array: Object,
        tag: Object,
        word: Object,
        timeout: Option<f64>,
        is_synchronous: bool,
        stream: Option<Object>,
    ) -> PyResult<Transfer> {
        let sending = Sending::new(tag, word, timeout, is_synchronous)?;
        let (bytes, keeps) = open(&self.context, array, stream, (Role::Send, Lifetime::Call))?;
        Running::run(array.py(), keeps, || sending.options(self.endpoint(), &bytes).send_owned(bytes.buffer))
            .map(Transfer)
    }

    fn isend(
        &self,
        array: Object,
        tag: Object,
        word: Object,
        timeout: Option<f64>,
        is_synchronous: bool,
        stream: Option<Object>,
    ) -> PyResult<Request> {
        let (py, sending) = (array.py(), Sending::new(tag, word, timeout, is_synchronous)?);
        let (bytes, keeps) = open(&self.context, array, stream, (Role::Send, Lifetime::Longer))?;
        let request = py.detach(|| sending.options(self.endpoint(), &bytes).send_owned(bytes.buffer));
        Running::new(py, request, keeps).map(Request::from)
    }

    fn recv(
        &self,
        array: Object,
        tag: Object,
        mask: Option<Object>,
        timeout: Option<f64>,
        stream: Option<Object>,
    ) -> PyResult<Transfer> {
        let matching = Matching::new(tag, mask, timeout)?;
        let (bytes, keeps) = open(&self.context, array, stream, (Role::Receive, Lifetime::Call))?;
        Running::run(array.py(), keeps, || self.start_recv(matching, &bytes)).map(Transfer)
    }

    fn irecv(
        &self,
        array: Object,
        tag: Object,
        mask: Option<Object>,
        timeout: Option<f64>,
        stream: Option<Object>,
    ) -> PyResult<Request> {
        let (py, matching) = (array.py(), Matching::new(tag, mask, timeout)?);
        let (bytes, keeps) = open(&self.context, array, stream, (Role::Receive, Lifetime::Longer))?;
        Running::new(py, py.detach(|| self.start_recv(matching, &bytes)), keeps).map(Request::from)
    }

    fn sendrecv(
        &self,
        outgoing: Object,
        incoming: Object,
        tag: Object,
        timeout: Option<f64>,
        stream: Option<Object>,
    ) -> PyResult<Transfer> {
        let (py, matching) = (tag.py(), Matching::new(tag, None, timeout)?);
        let (mut source, source_keeps) = open(&self.context, outgoing, stream, (Role::Send, Lifetime::Call))?;
        let (mut target, target_keeps) = open(&self.context, incoming, stream, (Role::Receive, Lifetime::Call))?;
        let mut sending = Sending { matching, word: 0, is_synchronous: false };
        let started = py.detach(|| {
            let options = configure!(self.endpoint().options(), matching, None);
            let options = source.layout.iter().fold(options, Options::send_layout);
            let options = target.layout.iter().fold(options, Options::recv_layout);
            let options = source.stream.into_iter().fold(options, Options::stream);
            let copy = options.copy_if_in_place(&source.buffer, &mut target.buffer, &mut sending.matching.timeout)?;
            Ok((copy, self.start_recv(sending.matching, &target)))
        });
        let (copy, request) = started.map_err(|error| exception(py, &error))?;
        let receiving = Running::new(py, request, target_keeps)?;
        source.layout.take_if(|_| copy.is_some());
        let options = sending.options(self.endpoint(), &source);
        match copy {
            Some(copy) => Self::exchange(py, receiving, (source_keeps, options, copy)),
            None => Self::exchange(py, receiving, (source_keeps, options, source.buffer)),
        }
    }

    fn probe(&self, py: Python<'_>, tag: Object, mask: Option<Object>, timeout: Option<f64>) -> PyResult<Envelope> {
        let probe = |matching: Matching| with_options!(self, matching, None, |options| options.probe());
        Self::look(py, Matching::new(tag, mask, timeout)?, probe).map(Envelope)
    }

    fn try_probe(&self, py: Python<'_>, tag: Object, mask: Option<Object>) -> PyResult<Option<Envelope>> {
        let matching = Matching::new(tag, mask, None)?;
        Ok(py.detach(|| with_options!(self, matching, None, |options| options.try_probe())).or_raise(py)?.map(Envelope))
    }

    fn try_claim(&self, py: Python<'_>, tag: Object, mask: Option<Object>) -> PyResult<Option<Message>> {
        let matching = Matching::new(tag, mask, None)?;
        let message = py.detach(|| with_options!(self, matching, None, |options| options.try_claim())).or_raise(py)?;
        Ok(message.map(|message| self.message(message)))
    }

    /// Claims the message that a probe has found, if it is still the next. Only a plain receive can come in between.
    fn claim_if_next(&self, py: Python<'_>, envelope: &Envelope) -> PyResult<Option<Message>> {
        let matching = Matching { tag: envelope.0.tag(), mask: u64::MAX, timeout: None };
        let message = py.detach(|| {
            let _claiming = lock(&self.context.claiming);
            let is_next = with_options!(self, matching, None, |options| options.try_probe())? == Some(envelope.0);
            if is_next { with_options!(self, matching, None, |options| options.try_claim()) } else { Ok(None) }
        });
        Ok(message.or_raise(py)?.map(|message| self.message(message)))
    }

    fn probe_async(&self, tag: Object, mask: Option<Object>, timeout: Option<f64>) -> PyResult<Operation> {
        let (party, matching) = (self.clone(), Matching::new(tag, mask, timeout)?);
        let probe = async move { with_options!(party, matching, None, |it| it.probe_async().await).map(Envelope) };
        Ok(Operation::new(&self.context, probe))
    }

    fn claim_async(&self, tag: Object, mask: Option<Object>, timeout: Option<f64>) -> PyResult<Operation> {
        let (party, matching) = (self.clone(), Matching::new(tag, mask, timeout)?);
        Ok(Operation::new(&self.context, async move {
            Ok(party.message(with_options!(party, matching, None, |options| options.claim_async().await)?))
        }))
    }

    fn open_channel(&self, array: Object, tag: Object, timeout: Option<f64>, sends: bool) -> PyResult<Channel> {
        let matching = Matching::new(tag, None, timeout)?;
        let role = if sends { Role::Send } else { Role::Receive };
        let (bytes, keeps) = open(&self.context, array, None, (role, Lifetime::Longer))?;
        let options = configure!(self.endpoint().options(), matching, Some(&bytes));
        let open = || if sends { options.send_channel(bytes.buffer) } else { options.recv_channel(bytes.buffer) };
        Ok(Channel::new(array.py().detach(open), keeps))
    }

    fn attach(&self, py: Python<'_>, key: &[u8]) -> PyResult<Remote> {
        Ok(Remote { remote: self.endpoint().attach(key).or_raise(py)?, context: Arc::clone(&self.context) })
    }

    fn explain(&self, py: Python<'_>, array: Object) -> PyResult<Explanation> {
        let (bytes, _keeps) = open(&self.context, array, None, (Role::Send, Lifetime::Call))?;
        let options = bytes.layout.iter().fold(self.endpoint().options(), Options::layout);
        Ok(Explanation(py.detach(|| options.explain(&bytes.buffer))))
    }

    fn warm_up(&self, py: Python<'_>, device: usize) -> Operation {
        let (endpoint, memory) = (self.endpoint().clone(), Memory::Device(device));
        py.detach(|| Operation::unstoppable(&self.context, async move { endpoint.warm_up_async(memory).await }))
    }

    fn close(&self) -> Operation {
        let endpoint = self.endpoint().clone();
        Operation::new(&self.context, async move { endpoint.close_async().await.map(none) })
    }

    fn id(&self) -> PeerId {
        PeerId(self.endpoint().id())
    }

    fn link(&self) -> &'static str {
        self.endpoint().link().name()
    }
}

#[pyclass(frozen, module = "gdr_transport._native")]
pub struct Message {
    envelope: gdr_transport::Envelope,
    message: Mutex<Option<gdr_transport::Message>>,
    context: Arc<OpenContext>,
}

impl Message {
    /// The array is checked first, so that a bad one leaves the message claimed.
    fn start(&self, array: Object, stream: Option<Object>) -> PyResult<Running> {
        let py = array.py();
        let (bytes, keeps) = open(&self.context, array, stream, (Role::Receive, Lifetime::Longer))?;
        let message = lock(&self.message).take();
        let message = message.ok_or_else(|| invalid(py, "the message has already been received or discarded"))?;
        let message = if let Some(layout) = &bytes.layout { message.layout(layout) } else { message };
        let request = py.detach(|| match bytes.stream {
            Some(stream) => message.recv_owned_after(bytes.buffer, stream),
            None => message.recv_owned(bytes.buffer),
        });
        Running::new(py, request, keeps)
    }
}

#[pymethods]
impl Message {
    fn envelope(&self) -> Envelope {
        Envelope(self.envelope)
    }

    fn recv(&self, py: Python<'_>, array: Object, stream: Option<Object>) -> PyResult<Transfer> {
        self.start(array, stream)?.wait(py)?.map(Transfer).or_raise(py)
    }

    fn irecv(&self, array: Object, stream: Option<Object>) -> PyResult<Request> {
        self.start(array, stream).map(Request::from)
    }

    fn discard(&self, py: Python<'_>) {
        let message = lock(&self.message).take();
        py.detach(|| drop(message));
    }
}
