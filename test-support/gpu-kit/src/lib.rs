//! What a test needs to play a CUDA application, on a real driver or on the stand-in.
//!
//! ```no_run
//! use gpu_kit::{Gpu, Kind};
//!
//! let gpu = Gpu::new(0)?;
//! let buffer = gpu.alloc(Kind::Pool, 1 << 20)?;
//! buffer.fill(7, ..);
//! assert_eq!(buffer.verify(7, ..), Ok(()));
//! # Ok::<(), gpu_kit::DriverError>(())
//! ```
//!
//! Opening a GPU and allocating return the driver's error, since a test may expect one. Any other failure panics.
//! Everything works from any thread and leaves that thread's current context as it was.

mod allocation;
mod buffer;
mod gpu;
mod graph;
mod kernels;
pub mod pattern;
mod series;
mod stand_in;
mod stream;
mod sweep;
mod vmm;

pub use allocation::Kind;
pub use buffer::{Buffer, Mismatch};
pub use cudarc::driver::{DriverError, sys};
pub use gpu::{Gpu, current_context, device_count, driver_present, primary_context_active};
pub use graph::Graph;
pub use series::Series;
pub use stand_in::StandIn;
pub use stream::Stream;
pub use sweep::Sweep;

/// Runs a driver call that writes one result through a pointer.
///
/// # Safety
/// `call` must initialise the value whenever it succeeds.
unsafe fn output<T>(call: impl FnOnce(*mut T) -> sys::CUresult) -> Result<T, DriverError> {
    let mut value = std::mem::MaybeUninit::uninit();
    call(value.as_mut_ptr()).result()?;
    // SAFETY: the caller's promise.
    Ok(unsafe { value.assume_init() })
}
