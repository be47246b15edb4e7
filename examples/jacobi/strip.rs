//! A rank's part of the grid, and the kernel that advances it.

use std::ops::Range;
use std::sync::Arc;

use cudarc::driver::{CudaContext, CudaFunction, CudaStream, LaunchConfig, PushKernelArg, result, sys};
use gdr_transport::{Buffer, Context, Memory, RawBuffer};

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
    arrays: [Buffer; 2],
}

impl<'a> Strip<'a> {
    pub fn new(context: &Context, gpu: &'a Gpu, rows: Range<usize>, columns: usize) -> Result<Self> {
        let initial: Vec<f64> = (rows.start * columns..(rows.end + 2) * columns).map(initial_value).collect();
        let upload = || -> Result<Buffer> {
            let array = context.alloc(gpu.memory(), size_of_val(&initial[..]))?;
            // SAFETY: the array is as long as the values, and both outlive the copy.
            unsafe { result::memcpy_htod_async(array.as_ptr() as u64, &initial, gpu.stream.cu_stream()) }?;
            gpu.stream.synchronize()?;
            Ok(array)
        };
        Ok(Self { gpu, rows: rows.len(), columns, arrays: [upload()?, upload()?] })
    }

    /// Enqueues the kernel of one step.
    pub fn compute(&self, step: usize) -> Result {
        let (next, current) = (self.address(step, 0), self.address(step + 1, 0));
        let (rows, columns) = (self.rows as u64, self.columns as u64);
        let blocks = ((rows * columns) as u32).div_ceil(THREADS);
        let config = LaunchConfig { grid_dim: (blocks, 1, 1), block_dim: (THREADS, 1, 1), shared_mem_bytes: 0 };
        let mut launch = self.gpu.stream.launch_builder(&self.gpu.kernel);
        // SAFETY: the arguments are the kernel's, and both arrays have `rows + 2` rows.
        unsafe { launch.arg(&next).arg(&current).arg(&rows).arg(&columns).launch(config) }?;
        Ok(())
    }

    /// A row of the array that `step` writes. Row 0 is the upper halo.
    ///
    /// # Safety
    /// Every transfer on it must end before the strip does, and be ordered against the kernels that use the row.
    pub unsafe fn row(&self, step: usize, row: usize) -> RawBuffer {
        // SAFETY: the caller's promise.
        unsafe { RawBuffer::new(self.address(step, row) as *const _, self.columns * size_of::<f64>()) }
    }

    /// The strip's own rows, after an even number of steps.
    pub fn download(&self) -> Result<Vec<f64>> {
        let mut values = vec![0.0; self.rows * self.columns];
        // SAFETY: the array has that many values after its halo, and both outlive the copy.
        unsafe { result::memcpy_dtoh_async(&mut values, self.address(1, 1), self.gpu.stream.cu_stream()) }?;
        self.gpu.stream.synchronize()?;
        Ok(values)
    }

    fn address(&self, step: usize, row: usize) -> u64 {
        assert!(row < self.rows + 2);
        self.arrays[step % 2].as_ptr() as u64 + (row * self.columns * size_of::<f64>()) as u64
    }
}
