//! A long kernel, to stand for an application that is computing.

use std::ptr;
use std::sync::atomic::{AtomicU32, Ordering};

use anyhow::{Context as _, Result};
use cudarc::driver::{result, sys};

use super::{Allocation, Gpu, Kind};

const PTX: &str = concat!(include_str!("spin.ptx"), "\0");
const BLOCKS: u32 = 16;
const THREADS: u32 = 32;

/// The loaded kernel, and the flag in pinned memory that stops it.
#[derive(Debug)]
pub struct Spinner {
    kernel: sys::CUfunction,
    flag: Allocation,
}

impl Spinner {
    pub fn new(gpu: &Gpu) -> Result<Self> {
        let flag = Allocation::new(gpu, Kind::Pinned, size_of::<AtomicU32>())?;
        // SAFETY: the text ends in a NUL. The module stays loaded as long as the context, which `flag` holds.
        let kernel = unsafe {
            result::module::load_data(PTX.as_ptr().cast())
                .and_then(|module| result::module::get_function(module, c"spin".into()))
        };
        Ok(Self { kernel: kernel.context("cannot load the spin kernel, which needs compute capability 7.0")?, flag })
    }

    /// Launches the kernel.
    pub fn start(&self) -> Result<()> {
        self.flag().store(1, Ordering::Release);
        let (stream, mut address) = (self.flag.gpu().stream.cu_stream(), self.flag.address());
        let parameters = &mut [(&raw mut address).cast()];
        // SAFETY: the parameter matches the kernel's, and freeing pinned memory waits for running kernels.
        unsafe { result::launch_kernel(self.kernel, (BLOCKS, 1, 1), (THREADS, 1, 1), 0, stream, parameters) }
            .context("cannot launch the spin kernel")
    }

    /// Tells the kernel to end, without waiting for it.
    pub fn stop(&self) {
        self.flag().store(0, Ordering::Release);
    }

    /// Ends the kernel, if it is running.
    pub fn finish(&self) -> Result<()> {
        self.stop();
        self.flag.gpu().stream.synchronize().context("the spin kernel failed")
    }

    fn flag(&self) -> &AtomicU32 {
        // SAFETY: the memory is aligned and ours, the CPU can reach it, and the kernel only reads it.
        unsafe { AtomicU32::from_ptr(ptr::with_exposed_provenance_mut(self.flag.address() as usize)) }
    }
}
