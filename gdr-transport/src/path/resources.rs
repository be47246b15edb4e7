//! What a context keeps for moving bytes, whatever the peer.

use std::sync::Arc;
use std::time::{Duration, Instant};

use crate::config::Settings;
use crate::cuda::is_backlog_full;
use crate::error::Result;
use crate::gdr::{self, Gdr};
use crate::gpu::bounce::DevicePool;
use crate::gpu::scratch::ScratchPool;
use crate::gpu::upload::UploadPool;
use crate::gpu::{Gpus, RingPlace};
use crate::link::rdma::Nics;
use crate::link::{Direct, Slot};
use crate::mapping::MappedRange;
use crate::mapping::host::SharedHostMemory;
use crate::memory::KeepAlive;
use crate::os::Span;
use crate::protocol::{ExportId, GpuId, PeerId, Window};
use crate::report::Counters;
use crate::route::{CostModel, FallbackCause, Link, Path};

/// With the answer's way back, freed memory returns to the GPU within a quarter of a second.
const SWEEP_INTERVAL: Duration = Duration::from_millis(200);
/// From this length, pinning a host buffer with one card for one message costs less than copying it.
const REGISTER_ONCE_FROM: usize = 1 << 20;

slotmap::new_key_type! {
    /// Names a transfer, and the request that it is for.
    pub(crate) struct TransferId;
}

/// What comes back from a GPU when a copy has ended.
pub(crate) struct CopyToken {
    pub transfer: TransferId,
    pub held: Held,
}

/// What a copy needs besides the caller's buffer, for as long as it runs.
#[repr(u64)]
pub(crate) enum Held {
    Nothing,
    OutgoingSlot(Slot),
    IncomingSlot(Slot),
    /// A pinned copy of an eager message.
    Pinned(GpuId, Span),
    Mapping(MappedRange),
    Mappings(Vec<MappedRange>),
    OwnRingPart(RingPart),
    PeerRingPart(MappedRange, Window),
    Memory(KeepAlive),
    /// Our bounce buffer on the GPU, or the arena of the peer's.
    DeviceBounce(Arc<dyn Send + Sync>),
}

/// A part of our device ring, which is exported as `export`.
#[derive(Debug, Clone, Copy)]
pub(crate) struct RingPart {
    pub gpu: GpuId,
    pub export: ExportId,
    pub place: RingPlace,
}

pub(crate) struct Resources {
    pub settings: Arc<Settings>,
    pub model: CostModel,
    pub gpus: Gpus<CopyToken>,
    pub gdr: Gdr,
    pub nics: Arc<Nics>,
    pub shared_host: SharedHostMemory,
    pub scratch: Arc<ScratchPool>,
    pub uploads: UploadPool,
    pub device_pool: Arc<DevicePool>,
    pub counters: Counters,
    /// Whether so many receives are posted that a waiting frame is likely to be the next message of a burst.
    pub expects_burst: bool,
    /// When to look next for exported or registered allocations that the application has freed.
    pub next_sweep: Option<Instant>,
}

impl Resources {
    pub fn new(settings: Arc<Settings>) -> Result<Self> {
        let nics = Arc::new(Nics::new(Arc::clone(&settings)));
        // What the user has named is checked now, rather than by whichever connection first needs it.
        gdr::check_topology_file(&settings)?;
        if !settings.rdma_devices.0.is_empty() && settings.links.contains(Link::Rdma) {
            nics.get()?;
        }
        Ok(Self {
            model: settings.cost_model(),
            gpus: Gpus::default(),
            gdr: Gdr::new(Arc::clone(&settings), Arc::clone(&nics)),
            nics,
            shared_host: SharedHostMemory::default(),
            scratch: Arc::default(),
            uploads: UploadPool::default(),
            device_pool: Arc::new(DevicePool::new(settings.landing_limit.0)),
            counters: Counters::default(),
            expects_burst: false,
            next_sweep: None,
            settings,
        })
    }

    /// Whether a transfer that starts now has its device buffer bounced. Such a transfer maps none of the peer's memory
    /// and pins none of the link's, so it also keeps a full backlog of frees from growing.
    #[inline]
    pub fn bounces_new_transfers(&mut self) -> bool {
        let guards = &mut self.gpus.guards;
        guards.is_guarded()
            || guards.is_requested()
            || (is_backlog_full() && self.settings.paths.contains(Path::Staged))
    }

    pub fn schedule_sweep(&mut self) {
        self.next_sweep.get_or_insert_with(|| Instant::now() + SWEEP_INTERVAL);
    }

    pub fn register_device(&mut self, gpu: GpuId, span: Span) -> Result<Direct, FallbackCause> {
        let registration = self.gdr.register_device(&self.gpus[gpu].gpu, span)?;
        self.schedule_sweep();
        Ok(Direct::new(span, Some(registration)))
    }

    pub(super) fn is_worth_registering(&self, host: Span) -> bool {
        host.len >= REGISTER_ONCE_FROM || self.gdr.is_kept(host)
    }

    pub(super) fn free_ring_part(&mut self, peer: PeerId, part: RingPart) {
        self.gpus[part.gpu].ring.as_mut().expect("the part was taken from it").free(peer, part.place);
    }
}
