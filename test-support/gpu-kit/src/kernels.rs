//! Loading and launching the kernels of `kernels.ptx` and `series.cu`.

use std::ffi::CStr;

use cudarc::driver::{result, sys};

use crate::Stream;

const DELAYED: &str = concat!(include_str!("kernels.ptx"), "\0");
const SERIES: &str = concat!(include_str!("series.ptx"), "\0");

/// Few enough that every block is resident at once, so a delay is paid only once.
const DELAYED_BLOCKS: u32 = 32;
const THREADS: u32 = 256;

#[derive(Debug)]
pub(crate) struct Kernels {
    pub(crate) delayed_fill: Kernel,
    pub(crate) delayed_copy: Kernel,
    pub(crate) fill_next: Kernel,
    pub(crate) check_next: Kernel,
}

/// A kernel of four 64-bit parameters. It stays loaded for as long as its context lives.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Kernel {
    function: usize,
    blocks: u32,
}

impl Kernels {
    /// Into the current context.
    pub(crate) fn load() -> Self {
        let (delayed, series) = (module(DELAYED), module(SERIES));
        Self {
            delayed_fill: Kernel::find(delayed, c"delayed_fill", DELAYED_BLOCKS),
            delayed_copy: Kernel::find(delayed, c"delayed_copy", DELAYED_BLOCKS),
            fill_next: Kernel::find(series, c"fill_next", 1),
            check_next: Kernel::find(series, c"check_next", 1),
        }
    }
}

fn module(ptx: &str) -> sys::CUmodule {
    // SAFETY: both texts end in a NUL.
    unsafe { result::module::load_data(ptx.as_ptr().cast()) }.expect("load the test kernels")
}

impl Kernel {
    /// From a module of its own, in the current context.
    pub(crate) fn fresh_delayed_fill() -> Self {
        Self::find(module(DELAYED), c"delayed_fill", 1)
    }

    fn find(module: sys::CUmodule, name: &CStr, blocks: u32) -> Self {
        // SAFETY: no module is ever unloaded.
        let function = unsafe { result::module::get_function(module, name.into()) }.expect("find a test kernel");
        Self { function: function as usize, blocks }
    }

    /// # Safety
    /// The memory that `values` name must be there whenever the kernel runs.
    pub(crate) unsafe fn launch(self, stream: &Stream, mut values: [u64; 4]) {
        let mut parameters = values.each_mut().map(|value| std::ptr::from_mut(value).cast());
        let (function, grid, block) = (self.function as sys::CUfunction, (self.blocks, 1, 1), (THREADS, 1, 1));
        // SAFETY: the kernel takes four words, and the caller vouches for them.
        let launch = || unsafe { result::launch_kernel(function, grid, block, 0, stream.raw(), &mut parameters) };
        stream.gpu.with_current(launch).expect("cuLaunchKernel");
    }
}
