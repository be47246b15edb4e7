//! cudarc slices that the library was the last to own.
//!
//! cudarc frees a slice on the slice's stream, which spoils a graph that the program is capturing there. A thread of the
//! library's cannot rule that out, since a capture may begin at any time. So slices wait for the program's next call.

use std::ffi::c_uint;
use std::mem;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use parking_lot::Mutex;

use super::deferral::unless_a_step_is_outstanding;
use super::driver::*;
use super::queue::Capture;
use super::{Current, RawStream};
use crate::os;

/// No driver call is made under this lock.
static DROPPED: Mutex<Vec<Slice>> = Mutex::new(Vec::new());
/// Whether `DROPPED` has any slice, for calls that cannot afford the lock.
static HAS_DROPPED: AtomicBool = AtomicBool::new(false);

struct Slice {
    owner: Box<dyn Send>,
    /// The slice's own stream, which lives as long as the slice. A list of slices has one for each.
    streams: Vec<RawStream>,
}

/// Leaves the `owner` of slices on `streams`, of which there is at least one, to [`free_dropped_slices`]. It makes no CUDA call.
pub(crate) fn drop_slice_later(owner: Box<dyn Send>, streams: Vec<RawStream>) {
    let mut dropped = DROPPED.lock();
    dropped.push(Slice { owner, streams });
    HAS_DROPPED.store(true, Relaxed);
}

#[inline]
pub(crate) fn has_dropped_slices() -> bool {
    HAS_DROPPED.load(Relaxed)
}

/// Frees the slices that can be freed now. No lock may be held, and it does nothing on the library's own threads.
pub(crate) fn free_dropped_slices() {
    if !has_dropped_slices() || os::is_library_thread() {
        return;
    }
    let mut dropped = DROPPED.lock();
    HAS_DROPPED.store(false, Relaxed);
    let slices = mem::take(&mut *dropped);
    drop(dropped);
    for slice in slices {
        if let Err(Slice { owner, streams }) = slice.free() {
            drop_slice_later(owner, streams);
        }
    }
}

impl Slice {
    /// Frees the slice, or returns it if that could spoil a capture, or block behind a step.
    fn free(self) -> Result<(), Self> {
        // cudarc either assumes that its context is current, or makes it so and does not change it back.
        let Ok(_current) = self.streams[0].context(None).and_then(Current::enter) else { return Err(self) };
        // SAFETY: the slice keeps its stream alive.
        let capture = |stream: &RawStream| unsafe { Capture::of(stream.stream) };
        if self
            .streams
            .iter()
            .map(capture)
            .any(|it| matches!(it, Ok(Some(_)) | Err(CudaError::Call(_, STREAM_CAPTURE_IMPLICIT))))
        {
            return Err(self);
        }
        if !has_pools() {
            return unless_a_step_is_outstanding(self, drop);
        }
        drop(self);
        Ok(())
    }
}

/// Synchronises the queue's stream, which gives back the `cuMemAlloc` memory that cudarc has freed on it. It waits for
/// kernels for as long as they take. A step may never pass, so past `patience` it returns false if one is outstanding.
#[cfg(feature = "cudarc-0-19")]
pub(crate) fn synchronize_unless_stalled(queue: &super::Queue, patience: std::time::Duration) -> CudaResult<bool> {
    // Unlike a query, an event on the default stream also covers the blocking streams that a synchronisation waits for.
    let (work, start) = (queue.dependency()?, std::time::Instant::now());
    let has_step = || unless_a_step_is_outstanding((), drop).is_err();
    loop {
        // Another thread may have queued a step behind the event.
        if work.is_open()? && (queue.is_idle()? || !has_step()) {
            // SAFETY: the stream is valid.
            return unsafe { cuStreamSynchronize(queue.stream) }.map(|()| true);
        }
        if start.elapsed() >= patience && has_step() {
            return Ok(false);
        }
        std::thread::sleep(super::deferral::POLL_INTERVAL);
    }
}

/// Whether the current GPU has memory pools. cudarc then frees in stream order, and else waits for every stream.
fn has_pools() -> bool {
    const MEMORY_POOLS_SUPPORTED: c_uint = 115;
    let supported = output(cuCtxGetDevice)
        .and_then(|device| output(|value| cuDeviceGetAttribute(value, MEMORY_POOLS_SUPPORTED, device)));
    supported.is_ok_and(|it| it != 0)
}
