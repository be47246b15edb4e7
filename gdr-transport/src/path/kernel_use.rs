//! When a transfer's copy may be left to the library's kernels.

use std::time::Duration;

use super::connection::Connection;
use super::resources::CopyToken;
use crate::config::Settings;
use crate::cuda::{Gpu, PersistentLaunch};
use crate::gpu::Device;
use crate::memory::Located;
use crate::os::Span;
use crate::protocol::GpuId;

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
