//! Copies between a caller's buffer and host memory: a link's slots, or a message that is already in this process.

use super::connection::{Connection, no_path};
use super::kernel_use::{linger, suits_kernel};
use super::packing::copy_view;
use super::resources::{Held, Resources};
use super::transfer::{Progress, TransferState};
use crate::cuda::kernels_reach;
use crate::error::{Error, Result};
use crate::gdr::SMALL_COPY_LIMIT;
use crate::gpu::{CopyKind, Job};
use crate::layout::View;
use crate::link::{Capabilities, Direction, Received, Slot};
use crate::mapping::host::COPY_STEP;
use crate::memory::KeepAlive;
use crate::os::Span;
use crate::protocol::{GpuId, Violation};
use crate::route::{Allowed, Copier, FallbackCause, Path, Reason};

/// A message this long and its staging memory push each other out of a core's own cache.
const UNCACHED: usize = 1 << 20;
/// Stores that bypass the caches were measured to gain nothing at this length, and to gain above it.
const UNCACHED_TO_GPU: usize = 256 << 10;

/// All that such a copy may touch. A message that is in this process may have outlived its `connection`.
pub(crate) struct Staging<'a> {
    pub transfer: &'a mut TransferState,
    pub resources: &'a mut Resources,
    pub connection: Option<&'a mut Connection>,
}

impl Staging<'_> {
    /// Copies the next bytes of the send buffer into `slot`. Returns the slot if it is filled already; otherwise it
    /// comes back as [`Held::OutgoingSlot`].
    pub(super) fn copy_out(&mut self, slot: Slot) -> Result<Option<Slot>> {
        if let Some(copied) = self.copy_if_registered(Direction::Outgoing, slot.span()) {
            let Err(error) = copied else { return Ok(Some(slot)) };
            self.release(Held::OutgoingSlot(slot));
            return Err(error);
        }
        let (transfer, staging) = (&mut *self.transfer, slot.span());
        let Some(gpu) = transfer.buffer.gpu() else {
            if transfer.buffer.layout.is_some() {
                // SAFETY: the slot is reserved, and the buffer is valid host memory.
                unsafe { View::from(staging).copy_from(&transfer.take_view(staging.len)) };
                return Ok(Some(slot));
            }
            // A copy engine is to read the slot, and finds it no sooner in a cache.
            let is_for_gpu = Capabilities::of(transfer.link).is_local && transfer.remote.gpu.is_some();
            let bypasses_caches = is_for_gpu && transfer.cursor.len() >= UNCACHED_TO_GPU;
            let source = transfer.cursor.take(staging.len);
            // SAFETY: the slot is reserved, and the buffer is valid host memory.
            unsafe { if bypasses_caches { staging.copy_uncached_from(source) } else { staging.copy_from(source) } };
            return Ok(Some(slot));
        };
        match self.copy_if_short(gpu, Direction::Outgoing, staging) {
            Ok(true) => Ok(Some(slot)),
            Ok(false) => self.copy_on_gpu(gpu, Direction::Outgoing, staging, Held::OutgoingSlot(slot)).map(|()| None),
            Err(error) => {
                self.release(Held::OutgoingSlot(slot));
                Err(error)
            }
        }
    }

    /// Copies as much of `payload` as fits to the next place in the receive buffer, and releases it. An inline payload
    /// gives [`Progress::NoRoom`] while there is no pinned memory to copy it through.
    pub fn copy_in(&mut self, payload: Received) -> Progress {
        let source = payload.span().part(0, payload.span().len.min(self.transfer.cursor.left()));
        let held = if let Received::Slot(slot) = payload { Held::IncomingSlot(slot) } else { Held::Nothing };
        if let Some(copied) = self.copy_if_registered(Direction::Incoming, source) {
            self.release(held);
            return copied.map_or_else(Progress::Failed, |()| done_if_all_moved(self.transfer));
        }
        let Some(gpu) = self.transfer.buffer.gpu() else {
            let transfer = &mut *self.transfer;
            // SAFETY: the buffer is valid host memory, and the payload is readable until it is released.
            unsafe {
                if transfer.buffer.layout.is_some() {
                    transfer.take_view(source.len).copy_from(&source.into());
                } else if transfer.cursor.len() >= UNCACHED {
                    transfer.cursor.take(source.len).copy_uncached_from(source);
                } else {
                    transfer.cursor.take(source.len).copy_from(source);
                }
            };
            self.release(held);
            return done_if_all_moved(self.transfer);
        };
        let copied = match (self.copy_if_short(gpu, Direction::Incoming, source), held) {
            // SAFETY: the payload is readable during this call.
            (Ok(false), Held::Nothing) => match self.resources.gpus[gpu].pin_copy_of(unsafe { source.bytes() }) {
                Some(pinned) => self.copy_on_gpu(gpu, Direction::Incoming, pinned, Held::Pinned(gpu, pinned)),
                None => return Progress::NoRoom,
            },
            (Ok(false), slot) => self.copy_on_gpu(gpu, Direction::Incoming, source, slot),
            (copied, held) => {
                self.release(held);
                copied.map(drop)
            }
        };
        copied.map_or_else(Progress::Failed, |()| done_if_all_moved(self.transfer))
    }

    /// Copies the next part of a message out of `source`, which is ready, and is on `source_gpu` or in host memory.
    pub fn copy_within_process(&mut self, source: &View, source_gpu: Option<GpuId>, memory: &KeepAlive) -> Progress {
        // Only a peer that breaks a channel's protocol has a message kept for its mailbox.
        if self.transfer.buffer.registered.is_some() {
            return Progress::Failed(Violation("a channel's step did not wait for its receive").into());
        }
        let (offset, target_gpu) = (self.transfer.cursor.moved(), self.transfer.buffer.gpu());
        // A copy to or from pageable memory keeps the lock for as long as it takes.
        let limit = if source_gpu.is_some() && target_gpu.is_some() { usize::MAX } else { COPY_STEP };
        let source = source.part(offset, limit.min(self.transfer.cursor.left()));
        match target_gpu.or(source_gpu) {
            Some(gpu) if source.layout().is_some() || self.transfer.buffer.layout.is_some() => {
                let suits_kernel = source_gpu == Some(gpu) && kernels_reach(&self.resources.gpus[gpu].gpu, &source);
                let held = Held::Memory(memory.clone());
                copy_view(self.transfer, self.resources, (gpu, CopyKind::WithinGpu), (source, suits_kernel), held);
            }
            Some(gpu) => {
                let (target, token) = self.transfer.begin_copy(source.len(), Held::Memory(memory.clone()));
                // SAFETY: the copy is counted, and holds its source.
                unsafe { self.resources.gpus[gpu].copy_on_device(target, source.extent(), true, token) };
            }
            // SAFETY: both are valid host memory.
            None => unsafe { self.transfer.take_view(source.len()).copy_from(&source) },
        }
        done_if_all_moved(self.transfer)
    }

    /// Gives back what a copy has used, with nothing sent on.
    #[inline(always)]
    pub fn release(&mut self, held: Held) {
        match (held, &mut self.connection) {
            (Held::Pinned(gpu, span), _) => self.resources.gpus[gpu].free_pinned(span),
            (Held::Mapping(mapping), _) => drop(mapping),
            (Held::Mappings(mappings), _) => drop(mappings),
            (Held::Memory(memory), _) => drop(memory),
            (Held::DeviceBounce(memory), _) => drop(memory),
            (Held::Nothing, _) | (_, None) => {}
            (Held::OutgoingSlot(slot), Some(connection)) => connection.transport.unreserve(slot),
            (Held::IncomingSlot(slot), Some(connection)) => connection.transport.release(slot),
            (Held::OwnRingPart(part), Some(connection)) => self.resources.free_ring_part(connection.id, part),
            (Held::PeerRingPart(mapping, part), Some(connection)) => {
                drop(mapping);
                connection.release_ring_part(part);
            }
        }
    }

    /// The paths that both sides allow.
    pub fn paths(&self) -> Allowed<Path> {
        self.connection.as_ref().map_or(self.resources.settings.paths, |connection| connection.paths)
    }

    /// Fails a message that may not be copied in the only way that is left.
    pub fn forbid(&self) -> Progress {
        Progress::Failed(no_path(
            self.connection.as_deref(),
            self.resources,
            self.transfer.envelope.peer,
            Reason::Forbidden,
        ))
    }

    /// Copies a short message there and then, by GDRCopy or the network card. Returns false if it takes the GPU.
    fn copy_if_short(&mut self, gpu: GpuId, direction: Direction, host: Span) -> Result<bool> {
        let (cursor, Resources { gdr, gpus, .. }) = (&mut self.transfer.cursor, &mut *self.resources);
        if cursor.len() > SMALL_COPY_LIMIT || self.transfer.buffer.layout.is_some() {
            return Ok(false);
        }
        // SAFETY: both spans are valid during this call, and the copy is over when it returns.
        match unsafe { gdr.copy_small(&gpus[gpu].gpu, direction, cursor.peek(host.len), host) } {
            Ok(Copier::CopyEngine) => Ok(false),
            Ok(copier) => {
                cursor.take(host.len);
                self.note_staged(copier, host.len);
                self.resources.schedule_sweep();
                Ok(true)
            }
            Err(cause) => Err(self.cannot_stage(cause)),
        }
    }

    /// Copies there and then, by a network card, if the buffer is registered memory.
    #[inline]
    fn copy_if_registered(&mut self, direction: Direction, host: Span) -> Option<Result<()>> {
        let memory = self.transfer.buffer.registered.as_ref()?;
        // SAFETY: both spans are valid during this call, and the copy is over when it returns.
        let copied = unsafe { memory.copy(direction, self.transfer.cursor.take(host.len), host) };
        Some(copied.map_err(|cause| self.cannot_stage(cause)))
    }

    fn cannot_stage(&self, FallbackCause { reason, detail }: FallbackCause) -> Error {
        let text = format_args!("cannot stage the message: {reason}: {detail}");
        Error::no_path(reason, text).about(self.transfer.envelope.peer)
    }

    /// Has the GPU copy between the next bytes of the buffer and `staging`, which lies in `held`.
    fn copy_on_gpu(&mut self, gpu: GpuId, direction: Direction, staging: Span, held: Held) -> Result<()> {
        let Resources { gpus, settings, model, .. } = &mut *self.resources;
        let (device, transfer, len) = (&mut gpus[gpu], &mut *self.transfer, staging.len);
        if let Some(connection) = self.connection.as_mut().filter(|_| !matches!(held, Held::Pinned(..)))
            && let Err(error) = connection.transport.pin(direction, &device.gpu)
        {
            self.release(held);
            return Err(Error::copy_failed(error));
        }
        if transfer.buffer.layout.is_some() {
            let kind = if direction == Direction::Outgoing { CopyKind::ToHost } else { CopyKind::FromHost };
            let is_by_kernel = copy_view(transfer, self.resources, (gpu, kind), (staging.into(), true), held);
            self.note_staged(if is_by_kernel { Copier::GpuKernel } else { Copier::CopyEngine }, len);
            return Ok(());
        }
        let (on_device, token) = transfer.begin_copy(len, held);
        let job = match direction {
            Direction::Outgoing => Job { target: staging, source: on_device, kind: CopyKind::ToHost },
            Direction::Incoming => Job { target: on_device, source: staging, kind: CopyKind::FromHost },
        };
        // The persistent kernel takes only a whole message, since chunks must end in order.
        let may_use_kernel = len == transfer.cursor.len() && settings.copiers.contains(Copier::GpuKernel);
        let connection = self.connection.as_deref().filter(|_| may_use_kernel);
        let linger = connection.and_then(|connection| linger(connection, (gpu, device), settings));
        let linger = linger.filter(|_| suits_kernel(&transfer.buffer, on_device, &device.gpu));
        // SAFETY: the copy is counted, and holds its staging memory.
        let Err(token) = (unsafe { device.offer_to_persistent(job, linger, token) }) else {
            connection.inspect(|connection| connection.ownership.time_copy(gpu, device, len, model.gpu_switch));
            self.note_staged(Copier::GpuKernel, len);
            return Ok(());
        };
        let more_follows = !transfer.cursor.is_done();
        // The sender of a message that is longer than a slot needs its slots back at once to go on.
        let fits_slot = || self.connection.as_ref().is_some_and(|it| transfer.cursor.len() <= it.transport.max_slot());
        // SAFETY: as above.
        unsafe {
            match direction {
                Direction::Outgoing => device.stage_out(staging, on_device, more_follows, token),
                Direction::Incoming => device.stage_in(on_device, staging, more_follows && fits_slot(), token),
            }
        }
        self.note_staged(Copier::CopyEngine, len);
        Ok(())
    }

    fn note_staged(&mut self, copier: Copier, len: usize) {
        self.transfer.copier = Some(copier);
        self.resources.counters.staged_bytes += len as u64;
    }
}

#[inline]
pub(super) fn done_if_all_moved(transfer: &TransferState) -> Progress {
    if transfer.cursor.is_done() { Progress::Done } else { Progress::Wait }
}
