//! Copies on a GPU between a caller's buffer and other memory, if either has a layout.

use super::connection::Connection;
use super::resources::{Held, Resources};
use super::transfer::{LayoutState, TransferState};
use crate::cuda::kernels_reach;
use crate::gpu::CopyKind;
use crate::gpu::packing::Packing;
use crate::layout::View;
use crate::protocol::{GpuId, Role};
use crate::route::Reason;

/// Copies between the next bytes of our buffer, which is on `gpu`, and the peer's memory, whose mapping is `held`.
pub(super) fn copy_view_with_peer(
    transfer: &mut TransferState,
    (connection, resources): (&Connection, &mut Resources),
    gpu: GpuId,
    theirs: View,
    held: Held,
) {
    let (ours, their_gpu) = (&resources.gpus[gpu].gpu, transfer.remote.gpu.and_then(|it| connection.gpus.get(it)));
    let kind = match transfer.role {
        _ if their_gpu.is_some_and(|theirs| theirs.uuid == ours.uuid) => CopyKind::WithinGpu,
        Role::Send => CopyKind::ToPeerGpu,
        Role::Recv => CopyKind::FromPeerGpu,
    };
    // What a peer in this process exposes is a bare address.
    let suits_kernel = !connection.is_same_process || kernels_reach(ours, &theirs);
    copy_view(transfer, resources, (gpu, kind), (theirs, suits_kernel), held);
}

/// Has `gpu` copy between the next bytes of our buffer and `other`, in order with earlier copies of that kind.
/// `suits_kernel` tells whether its kernels have access to `other`. Returns true if a kernel does the copy.
pub(super) fn copy_view(
    transfer: &mut TransferState,
    Resources { gpus, uploads, .. }: &mut Resources,
    (gpu, kind): (GpuId, CopyKind),
    (other, suits_kernel): (View, bool),
    held: Held,
) -> bool {
    let (ours, token) = transfer.begin_view_copy(other.len(), held);
    let (target, source) = if transfer.role == Role::Send { (other, ours) } else { (ours, other) };
    let (buffer, device) = (&transfer.buffer, &mut gpus[gpu]);
    let LayoutState { tables, kernels_reach_buffer, .. } = &mut **transfer.layouts.get_or_insert_default();
    let reaches_buffer =
        || buffer.gpu() == Some(gpu) && (buffer.is_fully_mapped() || kernels_reach(&device.gpu, &buffer.view()));
    let suits_kernel = suits_kernel && *kernels_reach_buffer.get_or_insert_with(reaches_buffer);
    let for_kernel = suits_kernel.then_some((tables, &*uploads));
    // SAFETY: the copy is counted and holds `other`, and the transfer keeps the tables.
    let is_by_kernel = unsafe { Packing { target, source, kind, for_kernel }.start(device, token) };
    if !is_by_kernel {
        transfer.route.reason = Some(Reason::NoKernel);
    }
    is_by_kernel
}
