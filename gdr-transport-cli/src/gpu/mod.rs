//! Finding GPUs, and using one as an application would.

mod allocation;
mod relay;
mod spin;

use std::mem::MaybeUninit;
use std::sync::Arc;

use anyhow::{Context as _, Result, ensure};
use cudarc::driver::{CudaContext, CudaStream, DriverError, result, sys};

pub use allocation::{Allocation, Kind};
pub use relay::Relay;
pub use spin::Spinner;

/// How many GPUs this process can use, or why it can use none. Creates no CUDA context.
pub fn count() -> Result<usize> {
    // SAFETY: loading the driver has no preconditions. Without it, any other call of cudarc's panics.
    ensure!(unsafe { sys::is_culib_present() }, "the CUDA driver (libcuda.so.1) cannot be loaded");
    let count = result::init().and_then(|()| result::device::get_count()).context("the CUDA driver does not start")?;
    ensure!(count > 0, "the CUDA driver sees no GPU");
    Ok(count as usize)
}

/// The primary context of one GPU, current on the thread that opened it, and a non-blocking stream.
#[derive(Debug, Clone)]
pub struct Gpu {
    stream: Arc<CudaStream>,
}

impl Gpu {
    pub fn open(ordinal: usize) -> Result<Self> {
        let count = count()?;
        ensure!(ordinal < count, "there is no GPU {ordinal}: this process sees {count}, numbered from 0");
        let stream = CudaContext::new(ordinal).and_then(|context| context.new_stream());
        Ok(Self { stream: stream.with_context(|| format!("cannot open GPU {ordinal}"))? })
    }

    pub fn ordinal(&self) -> usize {
        self.context().ordinal()
    }

    pub fn name(&self) -> Result<String> {
        self.context().name().context("cannot read the GPU's name")
    }

    /// Copies between any two kinds of memory, and waits until the GPU is idle.
    ///
    /// # Safety
    /// Both ranges must be allocated and apart, and nothing else may be using the target or writing the source.
    pub unsafe fn copy(&self, target: u64, source: u64, len: usize) -> Result<()> {
        // SAFETY: the caller's promise.
        let copied = unsafe { sys::cuMemcpy(target, source, len) }.result();
        copied.and_then(|()| self.context().synchronize()).context("cannot copy to or from the GPU")
    }

    /// Copies within the GPU on a stream, and waits for that stream.
    ///
    /// # Safety
    /// As for [`copy`](Self::copy), and both ranges must be in device memory.
    pub unsafe fn copy_on_device(&self, target: u64, source: u64, len: usize) -> Result<()> {
        // SAFETY: the caller's promise, which holds until the stream has been waited for.
        let queued = unsafe { result::memcpy_dtod_async(target, source, len, self.stream.cu_stream()) };
        queued.and_then(|()| self.stream.synchronize()).context("cannot copy within the GPU")
    }

    fn context(&self) -> &CudaContext {
        self.stream.context()
    }
}

/// Runs a driver call that returns a value through a pointer.
///
/// # Safety
/// `call` must initialise the value whenever it succeeds.
unsafe fn output<T>(call: impl FnOnce(*mut T) -> sys::CUresult) -> Result<T, DriverError> {
    let mut value = MaybeUninit::uninit();
    call(value.as_mut_ptr()).result()?;
    // SAFETY: the caller's promise.
    Ok(unsafe { value.assume_init() })
}
