//! Capturing a stream's work, and replaying it.

use cudarc::driver::{DriverError, result, sys};

use crate::{Gpu, Stream};

/// An executable graph. The graph that it was made from is destroyed at once, so that only this one keeps things alive.
/// Dropping it does not wait for its launches.
#[derive(Debug)]
pub struct Graph {
    gpu: Gpu,
    executable: usize,
}

impl Graph {
    /// Captures what `body` queues on `stream`, in the global mode, which forbids the most. Fails if something
    /// invalidated the capture.
    pub fn capture(stream: &Stream, body: impl FnOnce()) -> Result<Self, DriverError> {
        let (gpu, mode) = (stream.gpu.clone(), sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_GLOBAL);
        // SAFETY: the stream is alive.
        gpu.with_current(|| unsafe { result::stream::begin_capture(stream.raw(), mode) })?;
        body();
        // SAFETY: the stream is alive, and the captured graph is ours.
        let executable = gpu.with_current(|| unsafe {
            let graph = result::stream::end_capture(stream.raw())?;
            let executable = result::graph::instantiate(graph, sys::CUgraphInstantiate_flags(0));
            result::graph::destroy(graph).and(executable)
        })?;
        Ok(Self { gpu, executable: executable as usize })
    }

    /// Queues `count` replays.
    pub fn launch(&self, stream: &Stream, count: u64) {
        // SAFETY: the graph and the stream are alive.
        let launch = |_| unsafe { result::graph::launch(self.executable as sys::CUgraphExec, stream.raw()) };
        self.gpu.with_current(|| (0..count).try_for_each(launch)).expect("cuGraphLaunch");
    }
}

impl Drop for Graph {
    fn drop(&mut self) {
        // SAFETY: the graph is ours and is not used again.
        let _ = self.gpu.with_current(|| unsafe { result::graph::exec_destroy(self.executable as sys::CUgraphExec) });
    }
}
