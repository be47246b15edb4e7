//! Chunks through the [device ring](crate::gpu::DeviceRing) on the sender's GPU, which the receiver maps.

use super::device_copy::{copy_next, copy_with_peer};
use super::exposure::{check_gpus, check_mapping_is_allowed, export, on_decline_or_other};
use super::mover::{Cx, Mover, Progress};
use super::packing::{copy_view, copy_view_with_peer};
use super::resources::{Held, RingPart};
use super::staging::done_if_all_moved;
use crate::cuda::CudaResult;
use crate::gpu::{CopyKind, DeviceRing};
use crate::link::Received;
use crate::log;
use crate::os::Span;
use crate::protocol::{ExportId, Frame, GpuId, Violation, Window};
use crate::route::{FallbackCause, Reason};

/// The sender's exports of the shared ring, and of this peer's reserve if it has needed that.
#[derive(Default)]
pub(crate) struct Ring {
    shared: ExportId,
    reserve: Option<ExportId>,
}

impl Mover for Ring {
    fn start_recv(&mut self, cx: &mut Cx) -> Progress {
        check_gpus(cx).map_or_else(Progress::Retry, |()| cx.send_accept(&[]))
    }

    fn on_accept(&mut self, cx: &mut Cx, _: &[Window]) -> Result<Progress, Violation> {
        check_mapping_is_allowed(cx)?;
        if cx.transfer.buffer.is_on_device() { Ok(Progress::Wait) } else { Err(Violation::BAD_ACCEPTANCE) }
    }

    fn start_send(&mut self, cx: &mut Cx) -> Progress {
        let (gpu, len) = (gpu(cx), cx.resources.settings.device_ring_size.0);
        let device = &mut cx.resources.gpus[gpu];
        let memory = match &device.ring {
            Some(ring) => Ok(ring.span()),
            None => DeviceRing::new(&device.gpu, len).map(|ring| device.ring.insert(ring).span()),
        };
        match export_area(cx, memory) {
            Ok(export) => self.shared = export,
            Err(cause) => return Progress::Retry(cx.connection.note(cause)),
        }
        Progress::More
    }

    /// Copies one chunk into the ring. The send ends with the receiver's `Closed`.
    fn step(&mut self, cx: &mut Cx) -> Progress {
        let Some(part) = self.take_part(cx) else { return Progress::NoRoom };
        let (span, held) = (part.place.span, Held::OwnRingPart(part));
        if cx.transfer.buffer.layout.is_some() {
            copy_view(cx.transfer, cx.resources, (part.gpu, CopyKind::WithinGpu), (span.into(), true), held);
            return if cx.transfer.cursor.is_done() { Progress::Wait } else { Progress::More };
        }
        // Chunks must end in order, so only a whole message may go to a kernel.
        if span.len == cx.transfer.cursor.len() {
            copy_next(cx, part.gpu, CopyKind::WithinGpu, span, held);
            return Progress::Wait;
        }
        let (source, token) = cx.transfer.begin_copy(span.len, held);
        // SAFETY: the copy is counted, and the ring lives as long as its device.
        unsafe { cx.resources.gpus[part.gpu].copy_on_device(span, source, true, token) };
        if cx.transfer.cursor.is_done() { Progress::Wait } else { Progress::More }
    }

    fn on_copy(&mut self, cx: &mut Cx, held: Held) -> Progress {
        match held {
            Held::OwnRingPart(part @ RingPart { export, place, .. }) => {
                cx.connection.ring_parts.push(part);
                cx.connection.send(Frame::RingChunk {
                    id: cx.message(),
                    export,
                    offset: place.offset,
                    len: place.span.len,
                });
            }
            other => cx.staging().release(other),
        }
        Progress::Wait
    }

    fn on_frame(&mut self, cx: &mut Cx, frame: Frame, payload: Received) -> Result<Progress, Violation> {
        let Frame::RingChunk { export, offset, len, .. } = frame else {
            return on_decline_or_other(cx, frame, payload);
        };
        let (gpu, window) = (gpu(cx), Window::new(export, offset, len));
        let Some(part) = cx.connection.imports.range(window, Some(gpu), false)? else {
            cx.connection.release_ring_part(window);
            return Ok(Progress::Retry(Reason::ImportFailed));
        };
        if len > cx.transfer.cursor.left() {
            return Err(Violation("a chunk runs past its message"));
        }
        let source = part.span;
        let held = Held::PeerRingPart(part, window);
        if cx.transfer.buffer.layout.is_some() {
            copy_view_with_peer(cx.transfer, (cx.connection, cx.resources), gpu, source.into(), held);
            return Ok(done_if_all_moved(cx.transfer));
        }
        if len == cx.transfer.cursor.len() {
            copy_with_peer(cx, gpu, source, held);
            return Ok(Progress::Done);
        }
        let (target, token) = cx.transfer.begin_copy(len, held);
        // SAFETY: the copy is counted, and holds its mapping.
        unsafe { cx.resources.gpus[gpu].copy_on_device(target, source, true, token) };
        Ok(done_if_all_moved(cx.transfer))
    }
}

impl Ring {
    /// Takes room for the next chunk: in the shared ring, or else in the peer's reserve.
    fn take_part(&mut self, cx: &mut Cx) -> Option<RingPart> {
        let (gpu, peer, left) = (gpu(cx), cx.connection.id, cx.transfer.cursor.left());
        if let Some(place) = ring(cx).take(peer, left) {
            return Some(RingPart { gpu, export: self.shared, place });
        }
        let memory = ring(cx).reserve(peer)?;
        if self.reserve.is_none() {
            match export_area(cx, memory) {
                Ok(export) => self.reserve = Some(export),
                Err(FallbackCause { detail, .. }) if ring(cx).note_reserve_failure() => {
                    log::warn!(%detail, "a transfer has to wait for the device ring, which other peers hold")
                }
                Err(_) => {}
            }
        }
        Some(RingPart { gpu, export: self.reserve?, place: ring(cx).take_from_reserve(peer, left)? })
    }
}

fn gpu(cx: &Cx) -> GpuId {
    cx.transfer.buffer.gpu().expect("the ring is for device buffers")
}

fn ring<'a>(cx: &'a mut Cx) -> &'a mut DeviceRing {
    let gpu = gpu(cx);
    cx.resources.gpus[gpu].ring.as_mut().expect("the send has started")
}

/// Has the peer map an area of the ring, if that could be allocated.
fn export_area(cx: &mut Cx, memory: CudaResult<Span>) -> Result<ExportId, FallbackCause> {
    let windows = export(cx, memory.map_err(FallbackCause::of(Reason::ExportFailed))?)?;
    Ok(windows[0].export.get())
}
