//! Ordering after the program's "synchronous" copies and fills.
//!
//! `cudaMemcpy` and `cudaMemset` may return while their work is still queued on a default stream, which the library's
//! streams, a peer and a network card do not wait for. The context flag `CU_CTX_SYNC_MEMOPS` has them finish first, for
//! every kind of memory. It cannot reach a call that was made before it was set, so an event on the default stream
//! covers those, once. Ordering every message after that stream would hold it up behind unrelated kernels.
//!
//! That event must not come behind a step that waits for a message, since the message may depend on ours. So the flag is
//! set [ahead of need](set_flag_ahead), before any step.

use std::ffi::c_uint;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use rustc_hash::FxHashSet;

use super::driver::*;
use super::gpu::current_context;
use super::queue::Capture;
use super::{Current, Dependency, Gpu};
use crate::error::{Error, ErrorKind, Result};
use crate::os::poll_until;

const SYNC_MEMOPS: c_uint = 0x80;
/// How long a call waits for a new fence. On idle streams it fires well within that, and the first message can go eagerly.
const FENCE_PATIENCE: Duration = Duration::from_millis(20);

/// For each context, by its id, the event behind the calls that came before its flag, until that has fired.
static FENCES: Mutex<Vec<(u64, Arc<Dependency>)>> = Mutex::new(Vec::new());
/// False only while `FENCES` is empty, and no thread is about to add to it.
static HAS_FENCES: AtomicBool = AtomicBool::new(false);

/// Whether a buffer on `gpu` that comes with no stream is sure to have nothing to wait for, as is the rule. It only
/// reads the flags, each time, because `cudaSetDeviceFlags` replaces them all.
///
/// A copy runs in the context that is current, so this thread's counts too if it is another.
#[inline]
pub(crate) fn have_synchronous_calls_finished(gpu: &Gpu) -> bool {
    let has_flag = || flags().map(|flags| flags & SYNC_MEMOPS != 0);
    let have_flags = match current_context() {
        Ok(current) if current == gpu.context => has_flag(),
        Ok(_) if has_flag() == Ok(false) => Ok(false),
        _ => Current::enter(gpu.context).and_then(|_entered| has_flag()),
    };
    have_flags == Ok(true) && !HAS_FENCES.load(SeqCst)
}

/// The `cudaMalloc` allocations that have no synchronous call to wait for, now or later, by their buffer ids.
///
/// Reading the flags is a sixth of what a message in a burst costs. Such memory can have the same flag as an attribute
/// of its own, which the program's `cudaSetDeviceFlags` does not clear.
#[derive(Default)]
pub(crate) struct SynchronousAllocations(FxHashSet<u64>);

impl SynchronousAllocations {
    /// As [`have_synchronous_calls_finished`], for a buffer at `address` in such an allocation.
    #[inline]
    pub fn have_calls_finished(&mut self, gpu: &Gpu, buffer_id: u64, address: usize) -> bool {
        self.0.contains(&buffer_id) || self.add(gpu, buffer_id, address)
    }

    #[cold]
    fn add(&mut self, gpu: &Gpu, buffer_id: u64, address: usize) -> bool {
        const ATTRIBUTE: c_uint = 6;
        const MOST_REMEMBERED: usize = 4096;
        // The attribute comes first. It covers later calls, and the context's flag those up to now.
        // SAFETY: it only sets an attribute.
        let has_attribute =
            gpu.enter().and_then(|_current| unsafe { cuPointerSetAttribute(&1, ATTRIBUTE, address) }).is_ok();
        let have_finished = have_synchronous_calls_finished(gpu);
        if self.0.len() == MOST_REMEMBERED {
            self.0.clear();
        }
        self.0.extend((has_attribute && have_finished).then_some(buffer_id));
        have_finished
    }
}

/// Passes `add` what a buffer on `gpu` that comes with no stream has to wait for.
///
/// Setting the flag waits for the context's kernels. So this is for
/// a thread of the program, with no lock held.
pub(crate) fn after_synchronous_calls(gpu: &Gpu, mut add: impl FnMut(Dependency)) -> Result<()> {
    if have_synchronous_calls_finished(gpu) {
        return Ok(());
    }
    // The thread may have no context, or one that has been destroyed.
    let other = current_context().ok().filter(|current| *current != gpu.context && flags().is_ok());
    for context in other.into_iter().chain([gpu.context]) {
        set_flag_or_check_fence(context)?.into_iter().for_each(&mut add);
    }
    Ok(())
}

/// Sets the flag now, so that the first buffer with no stream need not wait for the default stream's later work. That
/// buffer's call reports any failure. It is for the same threads as [`after_synchronous_calls`].
pub(crate) fn set_flag_ahead(gpu: &Gpu) {
    _ = after_synchronous_calls(gpu, drop);
}

fn set_flag_or_check_fence(context: Handle) -> Result<Option<Dependency>> {
    let _relaxed = Current::enter(context)?;
    let mut fences = FENCES.lock();
    HAS_FENCES.store(true, SeqCst);
    // SAFETY: a plain query.
    let id = output(|id| unsafe { cuCtxGetId(context, id) })?;
    let before = flags()?;
    if before & SYNC_MEMOPS == 0 {
        cuCtxSetFlags(before | SYNC_MEMOPS).map_err(no_flag)?;
        // Without its fence, the flag would tell the next message that all is well.
        let fence = after_default_streams(context).inspect_err(|_| _ = cuCtxSetFlags(before))?;
        poll_until(Instant::now() + FENCE_PATIENCE, || fence.is_open() != Ok(false));
        fences.push((id, Arc::new(fence)));
    }
    forget_fired(&mut fences);
    Ok(fences.iter().rfind(|(of, _)| *of == id).map(|(_, fence)| Dependency::sharing(fence)))
}

fn no_flag(error: CudaError) -> Error {
    let cause = match error {
        CudaError::NoSymbol(name) => format!("the driver has no {name}"),
        other => other.to_string(),
    };
    let remedy = match error {
        CudaError::Call(_, STREAM_CAPTURE_UNSUPPORTED) => "call warm_up before the capture begins",
        _ => "install a driver for CUDA 12.1 or later",
    };
    let text = format_args!(
        "a device buffer with no stream needs the flag CU_CTX_SYNC_MEMOPS to come after cudaMemcpy, but {cause}; \
         {remedy}, or name a stream in the call"
    );
    Error::new(ErrorKind::Cuda, text)
}

/// Destroys the events that are no longer needed, for when no message may come to do so.
pub(crate) fn forget_fired_fences() {
    if HAS_FENCES.load(SeqCst) {
        forget_fired(&mut FENCES.lock());
    }
}

fn forget_fired(fences: &mut Vec<(u64, Arc<Dependency>)>) {
    fences.retain(|(_, fence)| fence.is_alive() && fence.is_open() != Ok(true));
    HAS_FENCES.store(!fences.is_empty(), SeqCst);
}

fn flags() -> CudaResult<c_uint> {
    output(cuCtxGetFlags)
}

/// An event on the legacy stream comes after every thread's default stream, which a query of it need not see. Using that
/// stream would spoil the capture of a blocking one, and this thread's default stream then stands in.
fn after_default_streams(context: Handle) -> CudaResult<Dependency> {
    // SAFETY: a context always has these streams, and this one is current.
    unsafe {
        match Capture::of(LEGACY_STREAM) {
            Err(CudaError::Call(_, STREAM_CAPTURE_IMPLICIT)) if Capture::of(PER_THREAD_STREAM)?.is_none() => {
                Dependency::record(PER_THREAD_STREAM, context)
            }
            other => other.and_then(|_| Dependency::record(LEGACY_STREAM, context)),
        }
    }
}
