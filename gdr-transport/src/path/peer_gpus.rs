//! The GPUs that one peer has introduced, and whether CUDA IPC works between them and ours.

use rustc_hash::FxHashMap;

use crate::cuda::Imported;
use crate::gpu::{MAX_GPUS, TrialOffer};
use crate::protocol::{GpuId, Violation};
use crate::route::Reason;

#[derive(Debug, Clone, Copy)]
pub(super) struct PeerGpu {
    pub uuid: [u8; 16],
    pub mps: bool,
    pub trial: Option<TrialOffer>,
}

#[derive(Default)]
pub(super) struct PeerGpus {
    /// By the peer's own numbers for them.
    all: Vec<Option<PeerGpu>>,
    /// The one that the peer named last.
    pub recent: Option<GpuId>,
    /// By our GPU and the peer's. A trial that passed keeps its mapping.
    pub trials: FxHashMap<(GpuId, GpuId), Result<Option<Imported>, Reason>>,
}

impl PeerGpus {
    pub fn add(&mut self, id: GpuId, gpu: PeerGpu) -> Result<(), Violation> {
        let index = usize::from(id);
        if self.get(id).is_some() || index >= MAX_GPUS {
            return Err(Violation("a GPU was introduced twice, or past the limit"));
        }
        self.all.resize(self.all.len().max(index + 1), None);
        self.all[index] = Some(gpu);
        self.recent = Some(id);
        // A GPU comes again after a reset. Its new trial buffer may have the old one's address, and cannot then be
        // opened while that is mapped.
        for ((_, theirs), trial) in &mut self.trials {
            if let Ok(mapping) = trial
                && self.all[usize::from(*theirs)].is_some_and(|it| it.uuid == gpu.uuid)
            {
                *mapping = None;
            }
        }
        Ok(())
    }

    #[inline]
    pub fn get(&self, id: GpuId) -> Option<&PeerGpu> {
        self.all.get(usize::from(id))?.as_ref()
    }

    pub fn has(&self, uuid: [u8; 16]) -> bool {
        self.all.iter().flatten().any(|gpu| gpu.uuid == uuid)
    }

    pub fn ids(&self) -> impl Iterator<Item = GpuId> {
        (0..self.all.len() as GpuId).filter(|id| self.get(*id).is_some())
    }
}
