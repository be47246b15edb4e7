//! Events.

use std::sync::{Arc, OnceLock};
use std::time::Instant;

use crate::abi::{Handle, Out};
use crate::driver::{self, Driver, fresh_id};
use crate::error::{Error, Result, ensure};
use crate::graph::Node;
use crate::queue::{Marker, Queue};

const DISABLE_TIMING: u32 = 2;
const INTERPROCESS: u32 = 4;
const WAIT_EXTERNAL: u32 = 1;

pub struct Event {
    pub context: Handle,
    /// Reached already if the event was never recorded.
    marker: Marker,
    /// The capture in which it was last recorded.
    captured_in: Option<Handle>,
    timed: bool,
    fired_at: Option<Arc<OnceLock<Instant>>>,
}

impl Driver {
    fn event(&mut self, handle: Handle) -> Result<&mut Event> {
        self.events.get_mut(&handle).ok_or(Error::INVALID_HANDLE)
    }

    /// Has the event stand for a point that is on no stream, such as one in a graph that has just been launched.
    pub fn record_at(&mut self, handle: Handle, marker: Marker) -> Result {
        let event = self.event(handle)?;
        (event.marker, event.captured_in, event.fired_at) = (marker, None, None);
        Ok(())
    }

    /// What the host waits for.
    pub fn event_marker(&mut self, handle: Handle) -> Result<Marker> {
        if let Some(graph) = self.event(handle)?.captured_in {
            self.break_captures(Error::CAPTURED_EVENT, |_, _, capture| capture.graph == graph)?;
            return Err(Error::CAPTURED_EVENT);
        }
        Ok(self.event(handle)?.marker.clone())
    }
}

pub fn create(out: Out<Handle>, flags: u32) -> Result {
    let mut driver = driver::lock()?;
    let context = driver.current()?.handle;
    ensure(flags < INTERPROCESS, Error::NOT_SUPPORTED)?;
    let handle = fresh_id();
    out.set(handle)?;
    let timed = flags & DISABLE_TIMING == 0;
    driver
        .events
        .insert(handle, Event { context, marker: Marker::default(), captured_in: None, timed, fired_at: None });
    Ok(())
}

pub fn destroy(handle: Handle) -> Result {
    let mut driver = driver::lock()?;
    driver.current()?;
    driver.events.remove(&handle).map(drop).ok_or(Error::INVALID_HANDLE)
}

pub fn record(handle: Handle, stream: Handle) -> Result {
    let mut driver = driver::lock()?;
    ensure(driver.current()?.handle == driver.event(handle)?.context, Error::INVALID_HANDLE)?;
    let key = driver.own_stream(stream)?;
    let capture = driver.capturing_into(key)?;
    driver.event(handle)?.captured_in = capture;
    if capture.is_some() {
        return Ok(());
    }
    let fired_at = Arc::new(OnceLock::new());
    let stamp = Arc::clone(&fired_at);
    let marker = driver.enqueue(stream, None, move || _ = stamp.set(Instant::now()))?;
    let event = driver.event(handle)?;
    event.marker = marker;
    event.fired_at = event.timed.then_some(fired_at);
    Ok(())
}

/// Has the event stand for the work on all streams of the context.
pub fn record_context(context: Handle, handle: Handle) -> Result {
    let mut driver = driver::lock()?;
    ensure(driver.event(handle)?.context == context, Error::INVALID_HANDLE)?;
    driver.break_captures(Error::STREAM_CAPTURE_UNSUPPORTED, |_, stream, _| stream.context == context)?;
    let mut unfinished = driver.pending(|other| other == context);
    unfinished.retain(|marker| !marker.is_reached());
    let marker = if unfinished.is_empty() { Marker::default() } else { Queue::new().push(unfinished, || ()) };
    driver.record_at(handle, marker)
}

pub fn query(handle: Handle) -> Result {
    ensure(driver::lock_outside_capture()?.event_marker(handle)?.is_reached(), Error::NOT_READY)
}

pub fn synchronize(handle: Handle) -> Result {
    let mut driver = driver::lock_outside_capture()?;
    driver.current()?;
    let marker = driver.event_marker(handle)?;
    drop(driver);
    marker.wait();
    Ok(())
}

pub fn elapsed_ms(out: Out<f32>, start: Handle, end: Handle) -> Result {
    let mut driver = driver::lock()?;
    driver.current()?;
    let mut fired_at = |handle| {
        let stamp = driver.event(handle)?.fired_at.as_ref().ok_or(Error::INVALID_HANDLE)?;
        stamp.get().copied().ok_or(Error::NOT_READY)
    };
    out.set(fired_at(end)?.duration_since(fired_at(start)?).as_secs_f32() * 1e3)
}

/// The event may belong to another context.
pub fn make_stream_wait(stream: Handle, handle: Handle, flags: u32) -> Result {
    let mut driver = driver::lock()?;
    let key = driver.own_stream(stream)?;
    let Some(graph) = driver.capturing_into(key)? else {
        ensure(flags == 0, Error::ILLEGAL_STATE)?;
        let marker = driver.event_marker(handle)?;
        return driver.enqueue(stream, Some(marker), || ()).map(drop);
    };
    let event = driver.event(handle)?;
    if flags == WAIT_EXTERNAL {
        return driver.graph(graph).map(|graph| graph.push(Node::Wait(handle)));
    }
    let is_outside = event.captured_in.map_or(!event.marker.is_start(), |capture| capture != graph);
    driver.break_captures(Error::STREAM_CAPTURE_ISOLATION, |capturing, _, _| is_outside && capturing == key)
}
