//! The two events by which cudarc orders the users of a slice across streams.
//!
//! cudarc has each reader wait for the `write` event and record the `read` event, and each writer wait for both and
//! record `write`. Every step takes part as a writer, a send too: a later reader on another stream would record `read`
//! over the send's, and the next writer would then not wait for the send.

use std::fmt;

use super::driver::*;
use super::queue::Capture;
use super::{Queue, Replays};

const WAIT_EXTERNAL: u32 = 1;

/// The events of a slice, or of each in a list.
pub struct Tracking(Vec<Events>);

struct Events {
    read: Handle,
    write: Handle,
    /// Whether cudarc uses them at present, which it does not with one stream or with tracking turned off.
    is_on: Box<dyn Fn() -> bool + Send + Sync>,
}

impl Tracking {
    /// # Safety
    /// The events must stay alive for as long as this is used.
    #[cfg(feature = "cudarc-0-19")]
    pub(crate) unsafe fn new(read: Handle, write: Handle, is_on: impl Fn() -> bool + Send + Sync + 'static) -> Self {
        Self(vec![Events { read, write, is_on: Box::new(is_on) }])
    }

    pub(crate) fn join(mut self, other: Self) -> Self {
        self.0.extend(other.0);
        self
    }

    fn in_use(&self) -> impl Iterator<Item = &Events> {
        self.0.iter().filter(|events| (events.is_on)())
    }

    /// Has the queue wait for the slice's earlier users.
    pub(crate) fn before_step(&self, queue: &Queue) -> CudaResult<()> {
        self.wait(queue.stream, 0)
    }

    /// Has the slice's later users wait for the queue's work so far.
    pub(crate) fn after_step(&self, queue: &Queue) -> CudaResult<()> {
        // SAFETY: the event is alive, and the stream is valid.
        self.in_use().try_for_each(|events| unsafe { cuEventRecord(events.write, queue.stream) })
    }

    /// Has each launch of the graph wait, at this point, for the slice's users before the launch.
    pub(crate) fn before_replays(&self, capture: &Capture, replays: &Replays) -> CudaResult<()> {
        if replays.has_events { self.wait(capture.stream, WAIT_EXTERNAL) } else { Ok(()) }
    }

    /// Has the slice's users after each launch of the graph wait for all of its steps.
    pub(crate) fn after_replays(&self, capture: &Capture, replays: &Replays) -> CudaResult<()> {
        self.in_use().filter(|_| replays.has_events).try_for_each(|events| replays.record_behind(capture, events.write))
    }

    fn wait(&self, stream: Handle, flags: u32) -> CudaResult<()> {
        for event in self.in_use().flat_map(|events| [events.read, events.write]) {
            // SAFETY: the event is alive, and the stream is valid.
            let waited = unsafe { cuStreamWaitEvent(stream, event, flags) };
            // SAFETY: the event is alive.
            let is_captured = || may_be_captured(unsafe { cuEventQuery(event) });
            // An event that was last recorded in a capture stands for no work outside it. A wait can give the same code
            // for other reasons, but then a query of the event succeeds.
            if !(flags == 0 && may_be_captured(waited) && is_captured()) {
                waited?;
            }
        }
        Ok(())
    }
}

/// Whether a call has failed as it does on an event that was last recorded in a capture.
fn may_be_captured(result: CudaResult<()>) -> bool {
    matches!(result, Err(CudaError::Call(_, INVALID_VALUE | CAPTURED_EVENT)))
}

impl fmt::Debug for Tracking {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_list().entries(self.0.iter().map(|events| (events.read, events.write))).finish()
    }
}
