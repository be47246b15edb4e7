//! Copies of a caller's buffer, for when it is about to be overwritten or to go away, and the waits that come before them.

use std::sync::Arc;
use std::thread;
use std::time::{Duration, Instant};

use super::located::{BufferRef, cannot_order, dependencies};
use crate::cuda::{Dependency, Gpu, Kernels, after_synchronous_calls, copy_now, set_flag_ahead};
use crate::error::{Error, ErrorKind, Result};
use crate::gpu::bounce::Dependencies;
use crate::gpu::scratch::{Scratch, ScratchPool};
use crate::layout::{View, are_apart};
use crate::os::poll_until;

/// Copies a message out of the buffer that has received it.
///
/// # Safety
/// `source` must be valid and ready.
pub(crate) unsafe fn copy_to_host(source: &View) -> Result<Scratch> {
    let copy = Scratch::on_host(source.len())?;
    // SAFETY: passed on to the caller; the copy is ours.
    unsafe { copy_now(&copy.span().into(), source) }.map_err(|error| {
        Error::new(ErrorKind::Cuda, format_args!("cannot copy the message out of the buffer that kept it: {error}"))
    })?;
    Ok(copy)
}

/// A copy of `outgoing` to send in its place, if `incoming` is the same buffer. Any other overlap is an error,
/// unless a layout may keep the two apart. A buffer has none left of a layout that is all one piece, hence `names_layout`.
/// The wait for the buffer's streams is taken off `timeout`, since no match can be made meanwhile.
///
/// # Safety
/// `outgoing` must be valid during the call.
pub(crate) unsafe fn copy_if_in_place(
    outgoing: BufferRef,
    incoming: BufferRef,
    names_layout: bool,
    timeout: &mut Option<Duration>,
    scratch: &ScratchPool,
    spin_time: Duration,
) -> Result<Option<Scratch>> {
    let (source, target) = (outgoing.span, incoming.span);
    let distance = source.address.abs_diff(target.address);
    let lower = if source.address < target.address { source } else { target };
    if source.len == 0 || target.len == 0 || distance >= lower.len {
        return Ok(None);
    }
    let (has_layout, bytes) = (names_layout || outgoing.layout.or(incoming.layout).is_some(), outgoing.view());
    if has_layout && are_apart(&bytes, &incoming.view()) {
        return Ok(None);
    }
    if distance > 0 && !has_layout {
        let text = format!(
            "the send buffer of {} bytes at {:#x} and the receive buffer of {} bytes at {:#x} overlap in part; \
             give both the same address, or keep them apart",
            source.len, source.address, target.len, target.address
        );
        return Err(Error::new(ErrorKind::InvalidArgument, text));
    }
    let (gpu, dependencies) = find_dependencies(outgoing)?;
    let copy = gpu.map_or_else(|| Scratch::on_host(bytes.len()), |gpu| scratch.take(&gpu, bytes.len()))?;
    wait_for(&dependencies, spin_time, timeout)?;
    // SAFETY: the source is valid by the caller's promise, and ready; the copy is ours.
    unsafe { copy_now(&copy.span().into(), &bytes) }?;
    Ok(Some(copy))
}

/// Copies between two buffers of one length, after the work that each has to wait for.
///
/// # Safety
/// Both must be valid during the call, and `target` writable.
pub(crate) unsafe fn copy_when_ready(target: BufferRef, source: BufferRef) -> Result<()> {
    for buffer in [target, source] {
        wait_for(&find_dependencies(buffer)?.1, Duration::ZERO, &mut None)?;
    }
    // SAFETY: passed on to the caller.
    Ok(unsafe { copy_now(&target.view(), &source.view()) }?)
}

/// Makes the calls that may wait before a buffer becomes a region, so that no get or put has to. Returns true if the
/// buffer is in host memory.
pub(crate) fn prepare_region(buffer: BufferRef) -> Result<bool> {
    let (gpu, dependencies) = find_dependencies(buffer)?;
    wait_for(&dependencies, Duration::ZERO, &mut None)?;
    if let Some(gpu) = &gpu {
        set_flag_ahead(gpu);
        Kernels::preload(gpu);
    }
    Ok(gpu.is_none())
}

/// The GPU that a buffer is on, if any, and the events that it has to wait for.
fn find_dependencies(buffer: BufferRef) -> Result<(Option<Arc<Gpu>>, Dependencies)> {
    let pointer = if buffer.known_host || buffer.span.len == 0 { None } else { buffer.query()? };
    let gpu = pointer.map(|pointer| Gpu::open(pointer.ordinal, pointer.context)).transpose()?;
    let mut dependencies = dependencies(buffer.all_streams(), |it| Dependency::after(it, gpu.as_deref()))?;
    if let Some(gpu) = gpu.as_ref().filter(|_| !buffer.has_stream()) {
        after_synchronous_calls(gpu, |dependency| dependencies.push(dependency))?;
    }
    Ok((gpu, dependencies))
}

/// Polls the events for `spin_time`, and then sleeps between looks. It takes its time off `timeout`.
fn wait_for(dependencies: &[Dependency], spin_time: Duration, timeout: &mut Option<Duration>) -> Result<()> {
    let began = Instant::now();
    let spin_time = spin_time.min(timeout.unwrap_or(Duration::MAX));
    let deadline = timeout.and_then(|timeout| began.checked_add(timeout));
    for dependency in dependencies {
        let mut is_open = dependency.is_open();
        while is_open == Ok(false) && began.elapsed() < spin_time {
            thread::yield_now();
            is_open = dependency.is_open();
        }
        poll_until(deadline, || {
            is_open = is_open.and_then(|was_open| Ok(was_open || dependency.is_open()?));
            is_open != Ok(false)
        });
        if !is_open.map_err(cannot_order)? {
            let text = "the work on the buffer's stream did not finish in time, so nothing was sent or received";
            return Err(Error::new(ErrorKind::Timeout, text));
        }
    }
    *timeout = timeout.map(|timeout| timeout.saturating_sub(began.elapsed()));
    Ok(())
}
