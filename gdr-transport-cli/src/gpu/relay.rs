//! A short kernel whose result depends on a message, and graphs of such work.

use anyhow::{Context as _, Result};
use cudarc::driver::{CudaGraph, CudaStream, result, sys};

use super::Gpu;

const PTX: &str = concat!(include_str!("relay.ptx"), "\0");
const THREADS: u32 = 256;

/// The loaded kernel, which adds one to each byte that it copies.
#[derive(Debug)]
pub struct Relay {
    kernel: sys::CUfunction,
    gpu: Gpu,
}

impl Relay {
    pub fn new(gpu: &Gpu) -> Result<Self> {
        // SAFETY: the text ends in a NUL. The module stays loaded as long as the context, which `gpu` holds.
        let kernel = unsafe {
            result::module::load_data(PTX.as_ptr().cast())
                .and_then(|module| result::module::get_function(module, c"relay".into()))
        };
        Ok(Self { kernel: kernel.context("cannot load the relay kernel")?, gpu: gpu.clone() })
    }

    pub fn stream(&self) -> &CudaStream {
        &self.gpu.stream
    }

    /// # Safety
    /// Both ranges must be in device memory, and used only in the stream's order until the kernel has ended.
    pub unsafe fn launch(&self, mut target: u64, mut source: u64, mut len: usize) -> Result<()> {
        let blocks = (len.div_ceil(THREADS as usize).max(1).try_into()?, 1, 1);
        let parameters = &mut [(&raw mut target).cast(), (&raw mut source).cast(), (&raw mut len).cast()];
        // SAFETY: the parameters match the kernel's; the rest is the caller's promise.
        unsafe { result::launch_kernel(self.kernel, blocks, (THREADS, 1, 1), 0, self.stream().cu_stream(), parameters) }
            .context("cannot launch the relay kernel")
    }

    /// Captures what `body` enqueues on the stream.
    pub fn capture(&self, body: impl FnOnce() -> Result<()>) -> Result<CudaGraph> {
        let stream = &self.gpu.stream;
        stream.begin_capture(sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_THREAD_LOCAL)?;
        let (enqueued, graph) = (body(), stream.end_capture(sys::CUgraphInstantiate_flags(0)));
        enqueued?;
        graph.context("cannot capture the steps")?.context("the capture gave no graph")
    }
}
