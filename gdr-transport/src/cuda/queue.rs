//! Putting stream-ordered work on a stream: the application's, or one that has no other work.

use std::cell::Cell;
use std::ffi::{c_uint, c_void};

use super::driver::*;
use super::gpu::current_context;
use super::{Current, Dependency, Gpu, RawStream};

const NOT_CAPTURING: c_uint = 0;

/// A stream, with its context current on this thread.
pub(crate) struct Queue {
    pub(super) stream: Handle,
    /// Whether the driver has accepted any launch of [`steps`](Self::steps) through this queue.
    pub has_launched: Cell<bool>,
    _current: Current,
}

/// A stream's id, which is unique in the process. The driver reuses a handle as soon as its stream is destroyed.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct StreamId(u64);

/// A graph that is being captured.
pub(crate) struct Capture {
    /// It is unique in the process.
    pub id: u64,
    pub(super) graph: Handle,
    pub(super) stream: Handle,
}

impl Queue {
    /// A queue on the application's `stream`, or `None` if that belongs to another CUDA context than `gpu`.
    pub fn on(gpu: &Gpu, stream: RawStream) -> CudaResult<Option<Self>> {
        if stream.context(Some(gpu))? != gpu.context {
            return Ok(None);
        }
        // SAFETY: the stream is valid during the call that names it, and of this context.
        Ok(Some(unsafe { Self::new(stream.stream, gpu.enter()?) }))
    }

    /// # Safety
    /// `stream` must be of the context that `_current` stands for, and outlive the queue.
    pub(super) unsafe fn new(stream: Handle, _current: Current) -> Self {
        Self { stream, has_launched: Cell::new(false), _current }
    }

    /// A number that no other stream has while this one exists.
    pub fn handle(&self) -> usize {
        self.stream
    }

    pub fn capture(&self) -> CudaResult<Option<Capture>> {
        // SAFETY: the stream is valid.
        unsafe { Capture::of(self.stream) }
    }

    /// Whether the stream is capturing, or is the default stream while a blocking one captures.
    #[cfg(feature = "cudarc-0-19")]
    pub fn is_held_by_capture(&self) -> CudaResult<bool> {
        match self.capture() {
            Err(CudaError::Call(_, STREAM_CAPTURE_IMPLICIT)) => Ok(true),
            other => other.map(|capture| capture.is_some()),
        }
    }

    /// The stream's id. The stream must not be capturing.
    pub fn id(&self) -> CudaResult<StreamId> {
        // SAFETY: the stream is valid.
        output(|id| unsafe { cuStreamGetId(self.stream, id) }).map(StreamId)
    }

    /// A dependency on the stream's work so far.
    pub fn dependency(&self) -> CudaResult<Dependency> {
        // SAFETY: the stream is valid, and its context is current.
        unsafe { Dependency::record(self.stream, current_context()?) }
    }

    pub fn is_idle(&self) -> CudaResult<bool> {
        // SAFETY: the stream is valid.
        finished(unsafe { cuStreamQuery(self.stream) })
    }

    pub fn synchronize(&self) -> CudaResult<()> {
        // SAFETY: the stream is valid.
        unsafe { cuStreamSynchronize(self.stream) }
    }

    pub fn wait_for(&self, dependency: &Dependency) -> CudaResult<()> {
        // SAFETY: the wait does not need the event to live on.
        unsafe { cuStreamWaitEvent(self.stream, dependency.event, 0) }
    }

    /// # Safety
    /// The eight bytes at `address` must stay pinned until the stream has passed.
    pub unsafe fn wait_for_any_bit(&self, address: usize, bits: u64) -> CudaResult<()> {
        const AND: c_uint = 2;
        // SAFETY: passed on to the caller.
        unsafe { cuStreamWaitValue64_v2(self.stream, address, bits, AND) }
    }

    /// Stores `value` once the stream's earlier work has finished.
    ///
    /// # Safety
    /// As for [`wait_for_any_bit`](Self::wait_for_any_bit).
    pub unsafe fn write_value(&self, address: usize, value: u64) -> CudaResult<()> {
        // SAFETY: passed on to the caller.
        unsafe { cuStreamWriteValue64_v2(self.stream, address, value, 0) }
    }
}

impl Capture {
    /// # Safety
    /// `stream` must be valid.
    pub(super) unsafe fn of(stream: Handle) -> CudaResult<Option<Self>> {
        let (mut status, mut capture) = (NOT_CAPTURING, Self { id: 0, graph: 0, stream });
        // SAFETY: passed on to the caller.
        unsafe { cuStreamGetCaptureInfo_v2(stream, &mut status, &mut capture.id, &mut capture.graph, None, None) }?;
        Ok((status != NOT_CAPTURING).then_some(capture))
    }

    /// The nodes that the stream's next work will depend on.
    pub(super) fn last_nodes(&self) -> CudaResult<Vec<Handle>> {
        let (mut nodes, mut count) = (std::ptr::null(), 0);
        // SAFETY: the stream is valid, and the driver's array stays so until the next call on the stream.
        unsafe {
            cuStreamGetCaptureInfo_v2(self.stream, &mut 0, &mut 0, &mut 0, Some(&mut nodes), Some(&mut count))?;
            Ok(if count == 0 { Vec::new() } else { std::slice::from_raw_parts(nodes, count).to_vec() })
        }
    }

    /// Adds a node that records `event` after `nodes`. The stream's later work does not depend on it.
    pub(super) fn add_record_node(&self, event: Handle, nodes: &[Handle]) -> CudaResult<Handle> {
        // SAFETY: the driver validates the handles, and reads as many nodes as there are.
        output(|node| unsafe { cuGraphAddEventRecordNode(node, self.graph, nodes.as_ptr(), nodes.len(), event) })
    }

    /// Has the graph own `value` for as long as it or an instance of it exists or runs. It is then dropped on a thread
    /// of the driver's, which must make no CUDA call.
    pub fn own<T: Send + 'static>(&self, value: T) -> CudaResult<()> {
        const NO_DESTRUCTOR_SYNC: c_uint = 1;
        const MOVE: c_uint = 1;
        unsafe extern "C" fn destroy<T>(value: *mut c_void) {
            // SAFETY: it is the box from below, and this runs once.
            drop(unsafe { Box::from_raw(value.cast::<Option<T>>()) });
        }
        let value = Box::into_raw(Box::new(Some(value)));
        // SAFETY: on every way out, exactly one of us, the object and the graph owns the box.
        unsafe {
            let object = output(|object| cuUserObjectCreate(object, value.cast(), destroy::<T>, 1, NO_DESTRUCTOR_SYNC));
            let object = object.inspect_err(|_| destroy::<T>(value.cast()))?;
            cuGraphRetainUserObject(self.graph, object, 1, MOVE).inspect_err(|_| {
                // First, since a context that has failed refuses the release too.
                *value = None;
                _ = cuUserObjectRelease(object, 1);
            })
        }
    }
}
