//! A rank's part of the grid, and the kernel that advances it.

use std::ops::Range;
use std::sync::Arc;

use cudarc::driver::{CudaContext, CudaFunction, CudaStream, LaunchConfig, PushKernelArg, sys};
use gdr_transport::{Context, Memory, SharedSlice};

use crate::Result;

const THREADS: u32 = 256;

pub struct Gpu {
    pub stream: Arc<CudaStream>,
    kernel: CudaFunction,
}

impl Gpu {
    /// Ranks share GPUs when their host has too few.
    pub fn for_local_rank(local_rank: usize) -> Result<Self> {
        // SAFETY: loading the driver has no preconditions. cudarc would panic without it.
        let count = unsafe { sys::is_culib_present() }.then(|| CudaContext::device_count().ok()).flatten();
        let count = count.filter(|count| *count > 0).ok_or("jacobi needs a GPU; ring does not")?;
        let context = CudaContext::new(local_rank % count as usize)?;
        // cudarc's events would add calls to each launch, and cannot be waited for in a capture.
        // SAFETY: the program has one stream, which orders all its work.
        unsafe { context.disable_event_tracking() };
        let kernel = context.load_module(include_str!("../kernels/jacobi.ptx").into())?.load_function("jacobi_step")?;
        Ok(Self { stream: context.new_stream()?, kernel })
    }

    pub fn memory(&self) -> Memory {
        Memory::Device(self.stream.context().ordinal())
    }
}

/// Rough everywhere, so that a halo which is late or lost changes the answer.
pub fn initial_value(at: usize) -> f64 {
    ((at as u64).wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 40) as f64 / f64::from(1 << 24)
}

/// Some rows of the grid, with a halo row above and below. Where there is no neighbour, the halo is the boundary.
pub struct Strip<'a> {
    pub gpu: &'a Gpu,
    pub rows: usize,
    columns: usize,
    /// Even steps write the first from the second, and odd steps the reverse. They come from the library, because
    /// a peer can map those, and cannot map cudarc's default memory.
    arrays: [SharedSlice<f64>; 2],
}

impl<'a> Strip<'a> {
    pub fn new(context: &Context, gpu: &'a Gpu, rows: Range<usize>, columns: usize) -> Result<Self> {
        let initial: Vec<f64> = (rows.start * columns..(rows.end + 2) * columns).map(initial_value).collect();
        let upload = || -> Result<SharedSlice<f64>> {
            let mut array = context.alloc_zeros(&gpu.stream, initial.len())?;
            gpu.stream.memcpy_htod(&initial, &mut array)?;
            gpu.stream.synchronize()?;
            Ok(SharedSlice::new(array))
        };
        Ok(Self { gpu, rows: rows.len(), columns, arrays: [upload()?, upload()?] })
    }

    /// Enqueues the kernel of one step.
    pub fn compute(&mut self, step: usize) -> Result {
        let [next, current] = self.arrays.get_disjoint_mut([step % 2, 1 - step % 2])?;
        let (mut next, current) = (next.view_mut(), current.view());
        let (rows, columns) = (self.rows as u64, self.columns as u64);
        let blocks = ((rows * columns) as u32).div_ceil(THREADS);
        let config = LaunchConfig { grid_dim: (blocks, 1, 1), block_dim: (THREADS, 1, 1), shared_mem_bytes: 0 };
        let mut launch = self.gpu.stream.launch_builder(&self.gpu.kernel);
        // SAFETY: the arguments are the kernel's, and both arrays have `rows + 2` rows.
        unsafe { launch.arg(&mut next).arg(&current).arg(&rows).arg(&columns).launch(config) }?;
        Ok(())
    }

    /// A row of the array that `step` writes. Row 0 is the upper halo.
    pub fn row(&self, step: usize, row: usize) -> Result<SharedSlice<f64>> {
        Ok(self.arrays[step % 2].slice(row * self.columns..(row + 1) * self.columns)?)
    }

    /// The strip's own rows, after an even number of steps.
    pub fn download(&self) -> Result<Vec<f64>> {
        let own = self.arrays[1].view().slice(self.columns..(self.rows + 1) * self.columns);
        let values = self.gpu.stream.clone_dtoh(&own)?;
        self.gpu.stream.synchronize()?;
        Ok(values)
    }
}
