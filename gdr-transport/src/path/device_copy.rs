//! Copies between a caller's device buffer and other device memory, and the choice of what does them.

use std::time::Duration;

use super::connection::Connection;
use super::mover::Cx;
use super::resources::{CopyToken, Held};
use crate::config::Settings;
use crate::cuda::{Gpu, PersistentLaunch};
use crate::gpu::{CopyKind, Device, Job};
use crate::memory::Located;
use crate::os::Span;
use crate::protocol::{GpuId, Role};

/// Copies between the next bytes of our buffer, which is on `gpu`, and the peer's memory, whose mapping is `held`.
#[inline]
pub(super) fn copy_with_peer(cx: &mut Cx, gpu: GpuId, theirs: Span, held: Held) {
    let their_gpu = cx.transfer.remote.gpu.and_then(|gpu| cx.connection.gpus.get(gpu));
    let kind = match cx.transfer.role {
        _ if their_gpu.is_some_and(|theirs| theirs.uuid == cx.resources.gpus[gpu].gpu.uuid) => CopyKind::WithinGpu,
        Role::Send => CopyKind::ToPeerGpu,
        Role::Recv => CopyKind::FromPeerGpu,
    };
    copy_next(cx, gpu, kind, theirs, held);
    let device = &mut cx.resources.gpus[gpu];
    cx.connection.ownership.time_copy(gpu, device, theirs.len, cx.resources.model.gpu_switch);
}

/// Copies between the next bytes of our buffer, which is on `gpu`, and `other`. Copies may end in any order.
#[inline]
pub(super) fn copy_next(cx: &mut Cx, gpu: GpuId, kind: CopyKind, other: Span, held: Held) {
    let Cx { transfer, connection, resources } = cx;
    let device = &mut resources.gpus[gpu];
    let (ours, token) = transfer.begin_copy(other.len, held);
    let (target, source) = if transfer.role == Role::Send { (other, ours) } else { (ours, other) };
    // What a peer in this process exposes is a bare address, of which nothing is known.
    let suits_kernel = !connection.is_same_process && suits_kernel(&transfer.buffer, ours, &device.gpu);
    let linger = linger(connection, (gpu, device), &resources.settings).filter(|_| suits_kernel);
    // SAFETY: the copy is counted and holds `other`, which the peer keeps until it hears from us.
    unsafe {
        let Err(token) = device.offer_to_persistent(Job { target, source, kind }, linger, token) else { return };
        if suits_kernel && kind == CopyKind::WithinGpu {
            let opens_burst = resources.expects_burst && !device.copies_on_device();
            let more_follows = opens_burst && connection.transport.local().is_some_and(|local| local.has_frame());
            device.copy_within_gpu(target, source, more_follows, token);
        } else {
            device.copy_on_device(target, source, false, token);
        }
    }
}

/// Whether a kernel can be trusted with `part` of `buffer`. A fault would end the whole CUDA context.
#[inline]
pub(super) fn suits_kernel(buffer: &Located, part: Span, gpu: &Gpu) -> bool {
    buffer.is_fully_mapped() || (part.len <= PersistentLaunch::LIMIT && gpu.has_access_to(part))
}

/// How long the persistent kernel may linger for this peer's messages. `None` if it would keep the peer off their GPU.
#[inline]
pub(super) fn linger(
    connection: &Connection,
    (gpu, device): (GpuId, &Device<CopyToken>),
    settings: &Settings,
) -> Option<Duration> {
    let takes_turns = !device.gpu.mps && !connection.is_same_process && connection.gpus.has(device.gpu.uuid);
    let may_run = !takes_turns || connection.ownership.is_ours(gpu, device);
    Some(settings.resident_time).filter(|time| may_run && !time.is_zero())
}
