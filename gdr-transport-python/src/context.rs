//! Contexts, their listeners and their peer events.

use std::collections::BTreeMap;
use std::future::poll_fn;
use std::pin::pin;
use std::sync::{Arc, Mutex};

use gdr_transport::{Address, Copier, Path, PeerEvent, Traffic};
use pyo3::prelude::*;

use crate::error::OrRaise;
use crate::operation::{Operation, none};
use crate::party::Party;
use crate::process::OpenContext;
use crate::region;
use crate::report::PeerId;
use crate::request::Request;
use crate::waiting::lock;

#[pyclass(frozen, module = "gdr_transport._native")]
pub struct Context(pub Arc<OpenContext>);

#[pymethods]
impl Context {
    #[new]
    fn new(py: Python<'_>, settings: Vec<(String, String)>) -> PyResult<Self> {
        let builder = settings.iter().fold(gdr_transport::Context::builder(), |it, (name, value)| it.set(name, value));
        Ok(Self(OpenContext::new(py.detach(|| builder.build()).or_raise(py)?)))
    }

    fn listen(&self, py: Python<'_>, host_port: &str) -> PyResult<Listener> {
        let listener = py.detach(|| self.0.listen(host_port)).or_raise(py)?;
        Ok(Listener { listener: Arc::new(listener), context: Arc::clone(&self.0) })
    }

    fn address(&self, py: Python<'_>) -> PyResult<Vec<u8>> {
        Ok(py.detach(|| self.0.address()).or_raise(py)?.as_bytes().to_vec())
    }

    fn connect(&self, host_port: String) -> Operation {
        let context = Arc::clone(&self.0);
        Operation::new(&self.0, async move { Ok(Party::peer(context.connect_async(&host_port).await?, &context)) })
    }

    fn connect_to(&self, py: Python<'_>, address: &[u8]) -> PyResult<Operation> {
        let (context, address) = (Arc::clone(&self.0), Address::from_bytes(address).or_raise(py)?);
        Ok(Operation::new(&self.0, async move { Ok(Party::peer(context.connect_to_async(&address).await?, &context)) }))
    }

    fn endpoint(&self, py: Python<'_>, peer: &PeerId) -> PyResult<Party> {
        Ok(Party::peer(py.detach(|| self.0.endpoint(peer.0)).or_raise(py)?, &self.0))
    }

    fn any_source(&self, ignore_losses: bool) -> Party {
        Party::any(ignore_losses, &self.0)
    }

    fn peer_events(&self, py: Python<'_>) -> PyResult<PeerEvents> {
        let events = py.detach(|| self.0.peer_events()).or_raise(py)?;
        Ok(PeerEvents { events: Arc::new(Mutex::new(events)), context: Arc::clone(&self.0) })
    }

    fn expose(
        &self,
        array: &Bound<'_, PyAny>,
        is_writable: bool,
        stream: Option<&Bound<'_, PyAny>>,
    ) -> PyResult<(Vec<u8>, usize, Request)> {
        region::expose(&self.0, array, is_writable, stream)
    }

    fn counters(&self, py: Python<'_>) -> BTreeMap<String, u64> {
        named_counters(&py.detach(|| self.0.counters()))
    }

    fn settings(&self) -> BTreeMap<String, String> {
        self.0.settings().iter().map(|setting| (setting.name().into(), setting.value().into())).collect()
    }

    fn close(&self) -> Operation {
        let context = Arc::clone(&self.0);
        Operation::new(&self.0, async move { context.close_async().await.map(none) })
    }
}

pub fn named_counters(counters: &gdr_transport::Counters) -> BTreeMap<String, u64> {
    let mut all = BTreeMap::from([
        ("staged_bytes".into(), counters.staged_bytes()),
        ("fallbacks".into(), counters.fallbacks()),
        ("mappings_opened".into(), counters.mappings_opened()),
        ("mappings_closed".into(), counters.mappings_closed()),
    ]);
    let mut add = |what: &str, by: &str, traffic: Traffic| {
        all.insert(format!("{what}.{by}.messages"), traffic.messages());
        all.insert(format!("{what}.{by}.bytes"), traffic.bytes());
    };
    for path in Path::ALL {
        add("sent", path.name(), counters.sent(*path));
        add("received", path.name(), counters.received(*path));
    }
    Copier::ALL.iter().for_each(|copier| add("copied", copier.name(), counters.copied_by(*copier)));
    all
}

/// It closes when it and its operations are gone.
#[pyclass(frozen, module = "gdr_transport._native")]
pub struct Listener {
    listener: Arc<gdr_transport::Listener>,
    context: Arc<OpenContext>,
}

#[pymethods]
impl Listener {
    fn address(&self) -> String {
        self.listener.local_addr().to_string()
    }

    fn accept(&self) -> Operation {
        let (listener, context) = (Arc::clone(&self.listener), Arc::clone(&self.context));
        Operation::new(&self.context, async move { Ok(Party::peer(listener.accept_async().await?, &context)) })
    }
}

#[pyclass(frozen, module = "gdr_transport._native")]
pub struct PeerEvents {
    events: Arc<Mutex<gdr_transport::PeerEvents>>,
    context: Arc<OpenContext>,
}

#[pymethods]
impl PeerEvents {
    /// Gives the event's kind, its peer, and the cause of a loss. Only the latest such operation is woken.
    fn next(&self) -> Operation {
        let events = Arc::clone(&self.events);
        Operation::new(&self.context, async move {
            loop {
                return Ok(match poll_fn(|task| pin!(lock(&events).wait_async()).poll(task)).await? {
                    PeerEvent::Connected(peer) => ("connected", PeerId(peer), None),
                    PeerEvent::Closed(peer) => ("closed", PeerId(peer), None),
                    PeerEvent::Lost(peer, error) => ("lost", PeerId(peer), Some(error.to_string())),
                    _ => continue,
                });
            }
        })
    }
}
