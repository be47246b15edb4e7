//! The bounce of a caller's buffer. One with a layout passes through contiguous device memory: a kernel packs it there
//! before the bounce's step, or unpacks it from there afterwards.

use std::fmt;
use std::sync::{Arc, OnceLock};

use parking_lot::Mutex;

use crate::cuda::{Dependency, Queue, StreamPool, spawn_before_exit};
use crate::error::{Error, Result};
use crate::gpu::bounce::{Bounce, ContextState, Dependencies, DeviceBounce, FromDevice, PeerArena, cannot_copy};
use crate::gpu::mailbox::Side;
use crate::gpu::packing::{MOST_BLOCKS, Tables};
use crate::gpu::scratch::{Scratch, ScratchPool};
use crate::layout::View;
use crate::os::Span;

/// What the bounces with layouts of one CUDA context share.
pub(super) struct Packer {
    pub cuda: Arc<ContextState>,
    streams: StreamPool,
    scratch: ScratchPool,
}

impl Packer {
    pub fn new(cuda: Arc<ContextState>) -> Self {
        Self { streams: StreamPool::new(&cuda.gpu), scratch: ScratchPool::default(), cuda }
    }
}

/// A buffer with a layout, and the device memory that holds its bytes contiguously.
struct Packed {
    packer: Arc<Packer>,
    buffer: View,
    memory: Scratch,
    tables: Mutex<Tables>,
    /// Why the kernel was not launched. The step behind it tells when the stream has passed what was queued.
    failure: OnceLock<Error>,
    /// Why no stream was given anything.
    refusal: OnceLock<Error>,
}

impl Packed {
    /// Copies the first `len` bytes on a stream of its own, and has `step` queue a bounce's step behind that.
    ///
    /// # Safety
    /// This and the buffer must be kept until that step has passed, or there is a refusal.
    unsafe fn copy(&self, side: Side, len: usize, dependencies: &[Dependency], step: impl FnOnce(&Queue)) {
        let Packer { cuda, streams, scratch } = &*self.packer;
        let (scattered, packed) = (self.buffer.up_to(len), View::from(self.memory.span().part(0, len)));
        let (target, source) = if side == Side::Sending { (packed, scattered) } else { (scattered, packed) };
        // SAFETY: passed on to the caller. The stream is of the buffer's CUDA context.
        let launch = |queue: &Queue| unsafe {
            // An upload may wait for its stream, so it comes ahead of the dependencies.
            let copy = self.tables.lock().prepare((&cuda.gpu, queue), scratch, &target, &source)?;
            dependencies.iter().try_for_each(|it| queue.wait_for(it)).map_err(cannot_copy)?;
            copy.launch(&cuda.kernels, queue, MOST_BLOCKS).map_err(cannot_copy)
        };
        let enqueue = |queue: &Queue| {
            _ = launch(queue).map_err(|error| self.failure.set(error));
            // A step that the driver refuses then still has to wait for the stream.
            queue.has_launched.set(true);
            step(queue);
        };
        _ = streams.with_idle_stream(enqueue).map_err(|error| self.refusal.set(cannot_copy(error)));
    }

    /// The outcome of the copy, given that of the step behind it.
    fn outcome(&self, of_step: Option<Result<()>>) -> Option<Result<()>> {
        let failed = |error: &Error| Err(error.clone());
        self.refusal
            .get()
            .map(failed)
            .or_else(|| Some(of_step?.and_then(|()| self.failure.get().map_or(Ok(()), failed))))
    }
}

enum Packing {
    /// A send, whose step reads the packed bytes.
    BeforeStep(Packed),
    /// A receive, whose step writes them.
    AfterStep {
        packed: Arc<Packed>,
        /// How many have been delivered, until their unpacking has been started.
        due: Option<usize>,
        is_started: bool,
        /// A step of no bytes behind the unpacking.
        end: Bounce,
    },
}

/// It must be kept for as long as a [`Bounce`] must, and its methods mean the same.
pub(crate) struct Bounced {
    bounce: Bounce,
    packing: Option<Box<Packing>>,
}

impl From<Bounce> for Bounced {
    fn from(bounce: Bounce) -> Self {
        Self { bounce, packing: None }
    }
}

impl Bounced {
    /// Makes and starts the bounce of an ordinary transfer whose device buffer has a layout.
    ///
    /// # Safety
    /// The buffer must stay valid until there is an outcome, and the GPU's kernels have access to it.
    pub(super) unsafe fn with_layout(
        packer: Arc<Packer>,
        side: Side,
        buffer: View,
        dependencies: &mut Dependencies,
    ) -> Result<Self> {
        let (cuda, len) = (Arc::clone(&packer.cuda), buffer.len());
        let memory = packer.scratch.take(&cuda.gpu, len)?;
        let mut bounce = Bounce::ordinary(Arc::clone(&cuda), side, memory.span())?;
        let (failure, refusal) = Default::default();
        let packed = Packed { packer, buffer, memory, tables: Mutex::default(), failure, refusal };
        let packing = if side == Side::Sending {
            // SAFETY: passed on to the caller. The outcome has any error.
            unsafe { packed.copy(side, len, dependencies, |queue| _ = bounce.send_on(queue, &[], None)) };
            dependencies.clear();
            Packing::BeforeStep(packed)
        } else {
            let end = Bounce::ordinary(cuda, Side::Sending, Span::default())?;
            // SAFETY: the step writes only the packed memory, which is kept with it.
            unsafe { bounce.start_apart(std::mem::take(dependencies)) };
            Packing::AfterStep { packed: Arc::new(packed), due: None, is_started: false, end }
        };
        Ok(Self { bounce, packing: Some(Box::new(packing)) })
    }

    pub fn has_layout(&self) -> bool {
        self.packing.is_some()
    }

    pub fn readiness(&self) -> Option<Result<()>> {
        match self.packing.as_deref() {
            Some(Packing::BeforeStep(packed)) => packed.outcome(self.bounce.readiness()),
            _ => self.bounce.readiness(),
        }
    }

    /// The outcome of its step, which for a receive with a layout has yet to be unpacked.
    pub fn step_outcome(&self) -> Option<Result<()>> {
        match self.packing.as_deref() {
            Some(Packing::BeforeStep(packed)) => packed.outcome(self.bounce.outcome()),
            _ => self.bounce.outcome(),
        }
    }

    pub fn on_device(&self) -> Option<&Arc<DeviceBounce>> {
        self.bounce.on_device()
    }

    pub fn cuda(&self) -> &ContextState {
        self.bounce.cuda()
    }

    pub fn receive_from_device(&mut self, source: Span, arena: &Arc<PeerArena>) -> FromDevice {
        self.bounce.receive_from_device(source, arena)
    }

    pub fn stop_early_copy(&self) {
        self.bounce.stop_early_copy();
    }

    pub fn bytes(&self) -> Span {
        self.bounce.bytes()
    }

    pub fn end(&mut self, delivered: Option<usize>) {
        self.bounce.end(delivered);
        if let Some(Packing::AfterStep { due, .. }) = self.packing.as_deref_mut() {
            *due = delivered.filter(|len| *len > 0);
        }
    }

    pub fn will_miss(&self) -> bool {
        self.bounce.will_miss()
    }

    /// It makes no CUDA call: a thread of its own launches the unpacking, once the step has passed.
    pub fn poll_outcome(&mut self) -> Option<Result<()>> {
        let of_step = self.bounce.final_outcome();
        match self.packing.as_deref_mut() {
            None => of_step,
            Some(Packing::BeforeStep(packed)) => packed.outcome(of_step),
            Some(Packing::AfterStep { packed, due, is_started, end }) => {
                if let Some(len) = due.take_if(|_| matches!(of_step, Some(Ok(())))) {
                    let (for_thread, end) = (Arc::clone(packed), end.launch());
                    // SAFETY: by the promise made to `with_layout`. The outcome has any error.
                    let unpack = move || unsafe {
                        for_thread.copy(Side::Receiving, len, &[], |queue| _ = end.on(queue, &[], None));
                    };
                    _ = spawn_before_exit("gdrt-unpack", unpack).map_err(|error| packed.refusal.set(error));
                    *is_started = true;
                }
                if *is_started { packed.outcome(end.outcome()) } else { of_step }
            }
        }
    }
}

impl fmt::Debug for Bounced {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.bounce.fmt(f)
    }
}
