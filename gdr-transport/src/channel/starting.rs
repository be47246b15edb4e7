//! Putting a step of each of some channels on a stream.

use std::sync::Arc;

use parking_lot::MutexGuard;
use smallvec::SmallVec;

use super::Core;
use super::end::{KeepAlive, QueuedSteps};
use super::opening::Opened;
use super::order::Order;
use crate::cuda::{Capture, CudaResult, FreeGuard, Gpu, Queue, RawStream, Replays, Step, free_dropped_slices};
use crate::error::{Error, ErrorKind, Result};
use crate::gpu::AwaitedStep;
use crate::gpu::bounce::cannot_copy;
use crate::gpu::layout_steps::{ChannelLayout, LayoutStepper};
use crate::gpu::mailbox::Side;
use crate::memory::Placed;

type Few<T> = SmallVec<[T; 2 * Step::MOST_TOGETHER]>;

/// A channel whose step is being started.
struct Start<'a> {
    /// Its place in the caller's list.
    index: usize,
    core: &'a Arc<Core>,
    opened: &'a Opened,
    order: MutexGuard<'a, Order>,
}

pub(super) fn start<'a>(cores: impl Iterator<Item = Result<&'a Arc<Core>>>, stream: RawStream) -> Result<()> {
    let matched = |(index, core): (usize, Result<&'a Arc<Core>>)| core.and_then(|it| Ok((index, it, it.opened()?)));
    let mut channels: Few<_> = cores.enumerate().map(matched).collect::<Result<_>>()?;
    // All threads take the channels' locks in this order.
    channels.sort_unstable_by_key(|(_, core, _)| Arc::as_ptr(core));
    if let Some([(_, twice, _), _]) = channels.array_windows().find(|[(_, a, _), (_, b, _)]| Arc::ptr_eq(a, b)) {
        let text = format_args!("{} is listed twice, but its steps must not overlap", twice.end.name());
        return Err(Error::new(ErrorKind::InvalidArgument, text));
    }
    if channels.array_windows().any(|[(.., a), (.., b)]| !Arc::ptr_eq(&a.cuda, &b.cuda)) {
        let text = "channels that start together must be of one context, with their buffers on one GPU";
        return Err(Error::new(ErrorKind::InvalidArgument, text));
    }
    free_dropped_slices();
    // Held past a failure, so that no other thread's step gets behind one that is half enqueued.
    let mut starts: Few<_> = channels
        .into_iter()
        .map(|(index, core, opened)| Start { index, core, opened, order: core.order.lock() })
        .collect();
    starts.sort_unstable_by_key(|start| (start.core.end.side == Side::Receiving, start.index));
    enqueue(&mut starts, stream).inspect_err(|error| {
        // Whichever driver call fails, no peer must be left waiting for a step.
        starts.iter().filter(|_| error.kind() == ErrorKind::Cuda).for_each(|start| start.core.end.refuse(error));
    })
}

fn enqueue(starts: &mut [Start<'_>], stream: RawStream) -> Result<()> {
    let Some(Opened { cuda, .. }) = starts.first().map(|start| start.opened) else { return Ok(()) };
    let queue = Placed::queue(&cuda.gpu, stream)?;
    starts.iter().try_for_each(|Start { core, .. }| core.end.check_usable(&core.end.state.lock()))?;
    if let Some(capture) = queue.capture()? {
        // SAFETY: the queue is of the channels' CUDA context.
        return unsafe { put_in_graph(starts, &queue, &capture, &cuda.gpu) }.map_err(cannot_copy);
    }
    take_tickets(starts)?;
    // SAFETY: as above, and the tickets keep each core until its step has passed.
    unsafe { put_on_stream(starts, &queue) }.map_err(cannot_copy).inspect_err(|error| {
        for Start { core, opened, .. } in starts {
            core.end.refuse(error);
            // SAFETY: as above.
            unsafe { cuda.abort_step(&queue, &opened.stepper, &opened.control) };
        }
    })
}

/// # Safety
/// The queue must be of the channels' CUDA context, and each step have its ticket.
unsafe fn put_on_stream(starts: &mut [Start<'_>], queue: &Queue) -> CudaResult<()> {
    let id = queue.id()?;
    // SAFETY: passed on to the caller.
    unsafe {
        starts.iter_mut().try_for_each(|it| it.order.before_step(&it.core.end, &it.opened.stepper, queue, id))?;
        LayoutStepper::enqueue(&steppers(starts), queue, true)?;
    }
    starts.iter_mut().try_for_each(|start| start.order.after_step(queue))
}

/// # Safety
/// The queue must be of the channels' CUDA context, and `capture` be the queue's.
unsafe fn put_in_graph(starts: &mut [Start<'_>], queue: &Queue, capture: &Capture, gpu: &Arc<Gpu>) -> CudaResult<()> {
    let has_events = starts[0].core.endpoint.context().engine().settings().graph_events;
    let replays = Replays::of(capture, gpu, has_events)?;
    for start in starts.iter().filter(|start| !start.order.is_in(capture)) {
        capture.own(KeepAlive::for_graph(start.core))?;
        start.order.before_first_captured_step(capture, &replays)?;
    }
    // SAFETY: passed on to the caller, and the graph keeps each core.
    unsafe { LayoutStepper::enqueue(&steppers(starts), queue, false) }?;
    replays.follow(capture)?;
    let mut new = starts.iter_mut().filter(|start| !start.order.is_in(capture));
    new.try_for_each(|start| start.order.after_first_captured_step(capture, &replays))
}

fn steppers<'a>(starts: &[Start<'a>]) -> Few<LayoutStepper<'a>> {
    let stepper = |it: &'a Opened| LayoutStepper(&it.stepper, it.layout.as_ref().map(ChannelLayout::for_step));
    starts.iter().map(|start| stepper(start.opened)).collect()
}

/// Gives each step its ticket, and keeps what it needs until it has passed. After an error, no step has one.
fn take_tickets(starts: &[Start<'_>]) -> Result<()> {
    let next_step = |Start { core, opened, .. }: &Start<'_>| {
        let ticket = core.end.state.lock().started + 1;
        AwaitedStep { control: Arc::downgrade(&opened.control), side: core.end.side, ticket }
    };
    let steps: Few<_> = starts.iter().map(next_step).collect();
    // No end is locked meanwhile, since this may wait for driver calls.
    starts[0].core.endpoint.context().engine().guard_driver_until(steps)?;
    for Start { core, opened, .. } in starts {
        let (end, mut state) = (&core.end, core.end.state.lock());
        if state.queued.is_none() || end.is_proxied() {
            end.proxy.unpark();
        }
        state.queued.get_or_insert_with(|| QueuedSteps {
            watch: opened.cuda.watch(),
            _keep_alive: KeepAlive::for_stream(core),
            _free_guard: FreeGuard::watching(Arc::downgrade(end) as _),
        });
        state.started += 1;
    }
    FreeGuard::let_frees_finish();
    Ok(())
}
