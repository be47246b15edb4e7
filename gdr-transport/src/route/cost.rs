//! The cost model behind the size thresholds.

use std::time::Duration;

use super::{Allowed, Link, Path, Plan};

/// What the device ring's round trip of frames adds to a message. Staging takes two copies as well.
const RING_OVERHEAD: Duration = Duration::from_micros(2);
/// What one more chunk costs, as the bytes that could have moved in that time: some 5 µs, to issue and report it.
const DEVICE_CHUNK_OVERHEAD: usize = 256 << 10;
/// The same between a GPU and a host buffer of one host: a driver call, at the speed of a CPU's copy.
const MIXED_CHUNK_OVERHEAD: usize = 64 << 10;
/// The same between host buffers: one frame.
const HOST_CHUNK_OVERHEAD: usize = 4 << 10;

#[derive(Debug, Clone, Copy)]
pub(crate) struct CostModel {
    pub gpu_switch: Duration,
    /// In bytes a second.
    pub staging_rate: u64,
    pub max_chunk: usize,
    pub gdr_min: usize,
    pub eager_limit: usize,
}

impl CostModel {
    /// The least average length of a layout's pieces for which a network card reads each. Shorter ones are packed, since
    /// a rail has only a few reads under way at a time.
    pub const SCATTER_PIECE_MIN: usize = 4 << 10;

    /// From this length, two copies on the GPU save a bounced message more than their launches cost.
    pub const DEVICE_BOUNCE_MIN: usize = 512 << 10;

    /// About how long it takes to stage a bounced message, which a CPU copies twice.
    pub fn patience_for_device_bounce(len: usize) -> Duration {
        Duration::from_millis(1) + Duration::from_nanos(len as u64 / 5)
    }

    /// The longest host buffer that is sent without waiting for its receive.
    pub fn host_eager_limit(&self, link: Link, allowed: Allowed<Path>) -> usize {
        // Eager bytes can reach a GPU only by staging.
        let needs_gdr = link == Link::Rdma && allowed.contains(Path::Gdr) && !allowed.contains(Path::Staged);
        if allowed.contains(Path::Host) && !needs_gdr { self.eager_limit } else { 0 }
    }

    /// A device copy takes next to no time per byte, so staging wins while it is shorter than `plan`'s fixed costs.
    pub fn staging_wins(&self, bytes: usize, plan: Plan, time_sliced: bool) -> bool {
        let (copying_processes, overhead) = if plan == Plan::Ring { (2, RING_OVERHEAD) } else { (1, Duration::ZERO) };
        let switches = if time_sliced { self.gpu_switch * copying_processes } else { Duration::ZERO };
        (bytes as f64) < (switches + overhead).as_secs_f64() * self.staging_rate as f64
    }

    /// A pipeline idles for one chunk's time and pays an overhead for each chunk. Their sum is least at the geometric
    /// mean of the length and the overhead.
    pub fn chunk_len(&self, len: usize, path: Path, cpu_copies: bool) -> usize {
        let overhead = match path {
            Path::Host => HOST_CHUNK_OVERHEAD,
            _ if cpu_copies => MIXED_CHUNK_OVERHEAD,
            _ => DEVICE_CHUNK_OVERHEAD,
        };
        let ideal = len.saturating_mul(overhead).isqrt().max(overhead);
        let even = len.div_ceil((len + ideal / 2).div_euclid(ideal).max(1));
        even.next_multiple_of(4096).min(self.max_chunk)
    }
}
