//! Safe wrappers that own the CUDA driver's objects. Nothing outside this module calls the driver.

mod backlog;
mod cleanup;
mod deferral;
mod dependency;
mod direct;
mod driver;
pub(crate) mod gdrcopy;
mod gpu;
mod kernels;
mod memory;
mod pointer;
mod queue;
mod replays;
mod sanitizer;
mod sharing;
mod slices;
mod stream;
mod synchronous;
mod tracking;
mod views;

pub(crate) use cleanup::{drop_in_background, spawn_cleanup, wait_for_background};
pub(crate) use deferral::{
    FreeGuard, StepCount, free_after_drop, free_backlog, free_beside_idle_graphs, is_backlog_due_beside_graphs,
    is_backlog_due_for_transfers, is_backlog_full, may_a_stream_wait,
};
pub(crate) use dependency::{Dependency, RawStream};
pub(crate) use direct::{Backing, DmaBuf, Extent, Pinning, flush_remote_writes, wants_flush};
pub(crate) use driver::{CudaError, CudaResult, IpcHandle};
pub(crate) use gpu::{Current, Gpu};
pub(crate) use kernels::{Batch, Claim, Kernels, LayoutCopy, LayoutStep, Move, PersistentLaunch, Reduction, Step};
pub(crate) use memory::{DeviceMemory, Pinnable};
pub(crate) use pointer::{Block, DevicePointer, Sharing};
pub(crate) use queue::{Capture, Queue, StreamId};
pub(crate) use replays::Replays;
pub(crate) use sanitizer::StreamPool;
pub(crate) use sharing::{Imported, export_descriptor, export_legacy};
#[cfg(feature = "cudarc-0-19")]
pub(crate) use slices::synchronize_unless_stalled;
pub(crate) use slices::{drop_slice_later, free_dropped_slices, has_dropped_slices};
pub(crate) use stream::Stream;
pub(crate) use synchronous::{
    SynchronousAllocations, after_synchronous_calls, forget_fired_fences, have_synchronous_calls_finished,
    set_flag_ahead,
};
pub(crate) use tracking::Tracking;
pub(crate) use views::{copy_now, copy_piecewise, kernels_reach};
