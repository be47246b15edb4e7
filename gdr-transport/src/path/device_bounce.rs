//! A long message whose send or receive is [bounced](crate::gpu::bounce): two copies, through the sender's GPU.
//!
//! A bounced receive may be unable to make its copy soon, and the sender must not depend on that. So if it has not begun
//! in about the time that staging takes, the message is staged.

use std::sync::Arc;
use std::time::Instant;

use super::exposure::on_decline_or_other;
use super::mover::{Cx, Mover, Progress};
use super::packing::copy_view;
use super::resources::Held;
use crate::gpu::CopyKind;
use crate::gpu::bounce::{self, FromDevice, Mapper, PeerArena, Whereabouts};
use crate::link::Received;
use crate::protocol::{Frame, Violation, Window};
use crate::route::{CostModel, Path, Reason};

const STAGE_INSTEAD: Progress = Progress::Retry(Reason::StreamOrdered);

#[derive(Default)]
pub(crate) enum DeviceBounce {
    #[default]
    Unoffered,
    Sending(Arc<bounce::DeviceBounce>),
    Receiving {
        arena: Arc<PeerArena>,
        offset: usize,
        deadline: Instant,
    },
}

impl Mover for DeviceBounce {
    fn start_recv(&mut self, cx: &mut Cx) -> Progress {
        cx.send_accept(&[])
    }

    fn on_accept(&mut self, cx: &mut Cx, _: &[Window]) -> Result<Progress, Violation> {
        let is_possible = cx.connection.capabilities.is_local && cx.transfer.buffer.is_on_device();
        if is_possible && cx.transfer.route.path == Path::CudaIpc {
            Ok(Progress::Wait)
        } else {
            Err(Violation::BAD_ACCEPTANCE)
        }
    }

    /// Offers the bounce buffer, once that is filled. The send ends with the receiver's `Closed`.
    fn start_send(&mut self, cx: &mut Cx) -> Progress {
        let Some(gpu) = cx.transfer.buffer.gpu() else {
            let Some(filled) = cx.transfer.buffer.bounce.as_ref().and_then(|it| it.on_device()) else {
                return STAGE_INSTEAD;
            };
            *self = Self::Sending(Arc::clone(filled));
            return self.offer(cx);
        };
        let (device, len) = (&mut cx.resources.gpus[gpu], cx.transfer.cursor.len());
        let Some(bounce) = cx.resources.device_pool.take(&device.gpu, len).map(Arc::new) else { return STAGE_INSTEAD };
        let held = Held::DeviceBounce(bounce.clone());
        if cx.transfer.buffer.layout.is_some() {
            device.mark_bounce(&bounce);
            copy_view(cx.transfer, cx.resources, (gpu, CopyKind::WithinGpu), (bounce.span().into(), true), held);
        } else {
            let (source, token) = cx.transfer.begin_copy(len, held);
            // SAFETY: the copy is counted, and holds the bounce buffer.
            unsafe { device.fill_bounce(&bounce, source, token) };
        }
        *self = Self::Sending(bounce);
        Progress::Wait
    }

    fn on_copy(&mut self, cx: &mut Cx, held: Held) -> Progress {
        cx.staging().release(held);
        if cx.transfer.in_flight.is_copying() { Progress::Wait } else { self.offer(cx) }
    }

    fn on_frame(&mut self, cx: &mut Cx, frame: Frame, payload: Received) -> Result<Progress, Violation> {
        let (Frame::OfferBounce { mark, offset, .. }, Self::Unoffered) = (frame, &self) else {
            return on_decline_or_other(cx, frame, payload);
        };
        let handle = payload.into_control()?[..].try_into().map_err(|_| Violation("a malformed handle"))?;
        let mapper = match (cx.transfer.buffer.gpu(), &cx.transfer.buffer.bounce) {
            (Some(gpu), _) => Mapper::ThisThread(&cx.resources.gpus[gpu].gpu),
            (None, Some(bounce)) => Mapper::LaunchThread(bounce.cuda()),
            (None, None) => return Ok(STAGE_INSTEAD),
        };
        let Some(arena) = cx.connection.arenas.get(Whereabouts { handle, mark, offset }, mapper) else {
            return Ok(STAGE_INSTEAD);
        };
        let deadline = Instant::now() + CostModel::patience_for_device_bounce(cx.transfer.cursor.len());
        *self = Self::Receiving { arena, offset, deadline };
        Ok(Progress::More)
    }

    /// Looks whether the receiver's copy can begin, or has ended.
    fn step(&mut self, cx: &mut Cx) -> Progress {
        let Self::Receiving { arena, offset, deadline } = self else { return Progress::Wait };
        let (len, transfer) = (cx.transfer.cursor.len(), &mut *cx.transfer);
        let pending = if Instant::now() < *deadline { Progress::More } else { STAGE_INSTEAD };
        let Some(mapping) = arena.mapping() else { return pending };
        let Some(memory) = mapping else { return STAGE_INSTEAD };
        let Some(source) = memory.get(*offset, len) else {
            return Progress::Failed(Violation("a bounce buffer lies outside its allocation").into());
        };
        if let Some(gpu) = transfer.buffer.gpu() {
            let held = Held::DeviceBounce(arena.clone());
            if transfer.buffer.layout.is_some() {
                copy_view(transfer, cx.resources, (gpu, CopyKind::FromPeerGpu), (source.into(), true), held);
                return Progress::Done;
            }
            let (target, token) = transfer.begin_copy(len, held);
            // SAFETY: the copy is counted, and holds its mapping.
            unsafe { cx.resources.gpus[gpu].copy_on_device(target, source, true, token) };
            return Progress::Done;
        }
        let Some(bounce) = transfer.buffer.bounce.as_mut().filter(|_| !transfer.wants_host_copy) else {
            return STAGE_INSTEAD;
        };
        match bounce.receive_from_device(source, arena) {
            FromDevice::Pending => pending,
            FromDevice::Failed => STAGE_INSTEAD,
            FromDevice::Done => Progress::Done,
            FromDevice::Running => {
                transfer.begin_step();
                Progress::Done
            }
        }
    }

    fn stop(&mut self, cx: &mut Cx) {
        cx.transfer.buffer.bounce.iter().for_each(|bounce| bounce.stop_early_copy());
    }
}

impl DeviceBounce {
    fn offer(&self, cx: &mut Cx) -> Progress {
        let Self::Sending(bounce) = self else { return Progress::Wait };
        let Whereabouts { handle, mark, offset } = bounce.whereabouts();
        cx.transfer.in_flight.expose();
        cx.connection.knows_our_arenas = true;
        cx.connection.send_with(Frame::OfferBounce { id: cx.message(), mark, offset }, &handle);
        Progress::Wait
    }
}
