//! Data that changes with every run of a kernel, written and checked with no help from the host.

use crate::kernels::Kernel;
use crate::{Buffer, Gpu, Kind, Stream};

const NONE_WRONG: u64 = u64::MAX;

/// The [`pattern`](crate::pattern)s of consecutive seeds. The GPU keeps the place, so a graph moves on at each replay.
///
/// Creating one loads the kernels. After that only [`position`](Self::position) and dropping it wait for the GPU.
#[derive(Debug)]
pub struct Series {
    /// The next seed, and the first whose check failed.
    state: Buffer,
}

impl Series {
    /// A series that starts with the pattern of `seed`.
    pub fn new(gpu: &Gpu, seed: u64) -> Self {
        gpu.kernels();
        let state = gpu.alloc(Kind::Device, 16).expect("allocate a series");
        state.write(0, [seed, NONE_WRONG].map(u64::to_ne_bytes).as_flattened());
        Self { state }
    }

    /// Queues a kernel that stores the next pattern.
    ///
    /// # Safety
    /// The GPU must be able to write `len` bytes at `address` whenever the kernel runs, and the series must be alive.
    pub unsafe fn fill(&self, stream: &Stream, address: u64, len: usize) {
        // SAFETY: passed on to the caller.
        unsafe { self.launch(stream.gpu.kernels().fill_next, stream, address, len) }
    }

    /// Queues a kernel that compares with the next pattern.
    ///
    /// # Safety
    /// The GPU must be able to read `len` bytes at `address` whenever the kernel runs, and the series must be alive.
    pub unsafe fn check(&self, stream: &Stream, address: u64, len: usize) {
        // SAFETY: passed on to the caller.
        unsafe { self.launch(stream.gpu.kernels().check_next, stream, address, len) }
    }

    /// The next seed, or as an error the first whose check failed.
    pub fn position(&self) -> Result<u64, u64> {
        let state = self.state.read(..);
        let [next, first_wrong] = [0, 1].map(|index| u64::from_ne_bytes(state.as_chunks().0[index]));
        if first_wrong == NONE_WRONG { Ok(next) } else { Err(first_wrong) }
    }

    unsafe fn launch(&self, kernel: Kernel, stream: &Stream, address: u64, len: usize) {
        let state = self.state.address();
        // SAFETY: the state has both words, and the caller vouches for the rest.
        unsafe { kernel.launch(stream, [state, state + 8, address, len as u64]) }
    }
}
