//! Stream capture, and the calls that it forbids.

use std::cell::Cell;
use std::sync::atomic::{AtomicU64, Ordering};

use rustix::thread::{Pid, gettid};

use crate::abi::{Handle, In, Out};
use crate::driver::{self, Driver, fresh_id};
use crate::error::{Error, Result, ensure};
use crate::graph::Graph;
use crate::stream::Stream;

const GLOBAL: u32 = 0;
const RELAXED: u32 = 2;

const NOT_CAPTURING: u32 = 0;
const ACTIVE: u32 = 1;
const INVALIDATED: u32 = 2;

static NEXT_ID: AtomicU64 = AtomicU64::new(1);

thread_local! {
    static THREAD_MODE: Cell<u32> = const { Cell::new(GLOBAL) };
}

pub struct Capture {
    /// The driver numbers a process's captures from 1.
    id: u64,
    pub graph: Handle,
    mode: u32,
    thread: Pid,
    invalidated: bool,
}

impl Capture {
    fn forbids_unsafe_calls(&self) -> bool {
        let own = self.mode != RELAXED && self.thread == gettid();
        match THREAD_MODE.get() {
            RELAXED => false,
            GLOBAL => own || self.mode == GLOBAL,
            _ => own,
        }
    }
}

impl Driver {
    /// Invalidates the captures that `broken` picks, and fails with `error` if there are any.
    pub fn break_captures(&mut self, error: Error, broken: impl Fn(Handle, &Stream, &Capture) -> bool) -> Result {
        let mut outcome = Ok(());
        for (&handle, stream) in &mut self.streams {
            if stream.capture.as_ref().is_some_and(|capture| broken(handle, stream, capture)) {
                stream.capture.iter_mut().for_each(|capture| capture.invalidated = true);
                outcome = Err(error);
            }
        }
        outcome
    }

    /// For what the driver's documentation calls a potentially unsafe call: an allocation, a query or a wait.
    pub fn check_capture_mode(&mut self) -> Result {
        self.break_captures(Error::STREAM_CAPTURE_UNSUPPORTED, |_, _, capture| capture.forbids_unsafe_calls())
    }

    /// The graph that takes the work of the stream with this key, if it is capturing.
    pub fn capturing_into(&self, stream: Handle) -> Result<Option<Handle>> {
        let Some(capture) = &self.streams[&stream].capture else { return Ok(None) };
        ensure(!capture.invalidated, Error::STREAM_CAPTURE_INVALIDATED).map(|()| Some(capture.graph))
    }
}

pub fn begin(stream: Handle, mode: u32) -> Result {
    let mut driver = driver::lock()?;
    let key = driver.own_stream(stream)?;
    let stream = driver.stream_mut(key)?;
    ensure(mode <= RELAXED, Error::INVALID_VALUE)?;
    ensure(!stream.is_legacy(), Error::STREAM_CAPTURE_UNSUPPORTED)?;
    ensure(stream.capture.is_none(), Error::ILLEGAL_STATE)?;
    let graph = fresh_id();
    stream.capture = Some(Capture {
        id: NEXT_ID.fetch_add(1, Ordering::Relaxed),
        graph,
        mode,
        thread: gettid(),
        invalidated: false,
    });
    driver.graphs.insert(graph, Graph::default());
    Ok(())
}

pub fn end(stream: Handle, out: Out<Handle>) -> Result {
    let mut driver = driver::lock()?;
    let key = driver.own_stream(stream)?;
    let capture = driver.stream_mut(key)?.capture.take().ok_or(Error::ILLEGAL_STATE)?;
    let outcome = ensure(capture.mode == RELAXED || capture.thread == gettid(), Error::STREAM_CAPTURE_WRONG_THREAD)
        .and(ensure(!capture.invalidated, Error::STREAM_CAPTURE_INVALIDATED));
    if outcome.is_err() {
        driver.graphs.remove(&capture.graph);
    }
    out.set(outcome.map_or(0, |()| capture.graph)).and(outcome)
}

/// The status, and the id and the graph of an active capture.
fn state(stream: Handle) -> Result<(u32, u64, Handle)> {
    let mut driver = driver::lock()?;
    let key = driver.stream_key(stream)?;
    let stream = &driver.streams[&key];
    let is_entangled = |other: &Stream| other.capture.is_some() && stream.is_legacy() && stream.waits_for(other);
    ensure(!driver.streams.values().any(is_entangled), Error::STREAM_CAPTURE_IMPLICIT)?;
    Ok(match &stream.capture {
        None => (NOT_CAPTURING, 0, 0),
        Some(capture) if capture.invalidated => (INVALIDATED, 0, 0),
        Some(capture) => (ACTIVE, capture.id, capture.graph),
    })
}

pub fn status(stream: Handle, out: Out<u32>) -> Result {
    out.set(state(stream)?.0)
}

pub fn info(
    stream: Handle,
    status: Out<u32>,
    id: Out<u64>,
    graph: Out<Handle>,
    dependencies: Out<usize>,
    dependency_count: Out<usize>,
) -> Result {
    let (state, number, handle) = state(stream)?;
    if state == ACTIVE {
        id.set_if_wanted(number);
        graph.set_if_wanted(handle);
        let mut driver = driver::lock()?;
        let nodes = &driver.graph(handle)?.handles;
        let last = &nodes[nodes.len().saturating_sub(1)..];
        dependencies.set_if_wanted(last.as_ptr().expose_provenance());
        dependency_count.set_if_wanted(last.len());
    }
    status.set(state)
}

pub fn exchange_mode(mode: Out<u32>) -> Result {
    let wanted = *In::from(&mode).get()?;
    ensure(wanted <= RELAXED, Error::INVALID_VALUE)?;
    mode.set(THREAD_MODE.replace(wanted))
}
