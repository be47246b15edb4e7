//! What two peers do before bytes can move: they introduce their GPUs, prove CUDA IPC, and map each other's memory.

use super::connection::Connection;
use super::peer_gpus::PeerGpu;
use super::resources::Resources;
use super::route_cache::RouteCache;
use crate::config::Settings;
use crate::cuda::{Gpu, Kernels, set_flag_ahead};
use crate::error::Result;
use crate::gdr::SMALL_COPY_LIMIT;
use crate::gpu::TrialOffer;
use crate::link::Direction;
use crate::log;
use crate::protocol::{Frame, GpuId, Violation};
use crate::route::{FallbackCause, Path, Reason};

/// Does for this thread's CUDA context, if it has one, what would otherwise hold up a message.
pub(crate) fn prepare_cuda_context(settings: &Settings) {
    let Some(gpu) = Gpu::of_this_thread() else { return };
    set_flag_ahead(&gpu);
    if settings.uses_kernels() {
        Kernels::preload(&gpu);
    }
}

impl Connection {
    /// Does ahead of time what a first message to or from `gpu` would have to.
    pub fn prepare(&mut self, resources: &mut Resources, gpu: Option<GpuId>) -> Result<()> {
        self.introduce(resources, gpu);
        self.transport.populate();
        let Some(gpu) = gpu.map(|gpu| &resources.gpus[gpu].gpu) else { return Ok(()) };
        if self.paths.contains(Path::Staged) {
            self.transport.pin(Direction::Outgoing, gpu)?;
            self.transport.pin(Direction::Incoming, gpu)?;
        }
        // These run the trials. Their verdicts are kept, and reported with the transfers that they affect.
        for len in [1, SMALL_COPY_LIMIT] {
            _ = resources.gdr.copier_for(gpu, len);
        }
        if self.capabilities.needs_registration && self.paths.contains(Path::Gdr) {
            _ = resources.gdr.check(gpu);
        }
        Ok(())
    }

    /// Tells the peer of one of our GPUs, ahead of the first frame that names it.
    #[inline]
    pub fn introduce(&mut self, resources: &mut Resources, gpu: Option<GpuId>) {
        if let Some(gpu) = gpu.filter(|gpu| self.introduced.iter().all(|known| known != gpu)) {
            self.send_introduction(resources, gpu);
        }
    }

    #[cold]
    fn send_introduction(&mut self, resources: &mut Resources, gpu: GpuId) {
        self.introduced.push(gpu);
        let (device, mut trial) = (&mut resources.gpus[gpu], None);
        if self.could_use_ipc() {
            trial = device.offer_trial().map_err(|cause| self.note(cause)).ok();
        }
        let (trial_seed, trial_slot) = trial.map_or((0, 0), |trial| (trial.seed, trial.slot));
        let frame = Frame::Gpu { gpu, uuid: device.gpu.uuid, mps: device.gpu.mps, trial_seed, trial_slot };
        self.send_with(frame, trial.as_ref().map_or(&[], |trial| &trial.handle));
    }

    fn could_use_ipc(&self) -> bool {
        self.paths.contains(Path::CudaIpc) && self.capabilities.is_local
    }

    /// Tells the peer how a shared `gpu` stands, if we own it.
    pub fn report_ownership(&mut self, resources: &mut Resources, gpu: GpuId) {
        if let Some(frame) = self.ownership.report(gpu, &resources.gpus[gpu]) {
            self.introduce(resources, Some(gpu));
            self.send(frame);
        }
    }

    /// As [`check_ipc`](Self::check_ipc), ahead of need. It does nothing if IPC is of no use, or the driver may not be called.
    pub fn try_ipc(&mut self, resources: &mut Resources, gpus: Option<(GpuId, GpuId)>) -> Option<Reason> {
        let gpus = gpus.filter(|_| self.could_use_ipc() && !resources.gpus.guards.is_guarded());
        self.check_ipc(resources, gpus).err()
    }

    /// Checks that IPC works between our GPU and the peer's. The first call for a pair runs the trial.
    #[inline]
    pub(super) fn check_ipc(&mut self, resources: &mut Resources, gpus: Option<(GpuId, GpuId)>) -> Result<(), Reason> {
        let Some(gpus) = gpus else { return Ok(()) };
        match self.gpus.trials.get(&gpus) {
            Some(Ok(_)) => Ok(()),
            Some(Err(reason)) => Err(*reason),
            None => self.run_trial(resources, gpus),
        }
    }

    #[cold]
    fn run_trial(&mut self, resources: &mut Resources, gpus: (GpuId, GpuId)) -> Result<(), Reason> {
        let (device, theirs) = (&mut resources.gpus[gpus.0], self.gpus.get(gpus.1).expect("it has been introduced"));
        let (same_gpu, same_process) = (device.gpu.uuid == theirs.uuid, self.is_same_process);
        let verdict = match theirs.trial {
            _ if same_gpu && same_process => Ok(None),
            Some(offer) => device.run_trial(&offer, same_gpu, same_process),
            None => Err(FallbackCause::of(Reason::ExportFailed)("the peer could not share a buffer for the trial")),
        };
        let (peer, works) = (self.id.serial(), verdict.is_ok());
        log::debug!(peer, same_gpu, works, "CUDA IPC trial");
        let verdict = verdict.map_err(|cause| self.note(cause));
        self.routes = RouteCache::default();
        self.gpus.trials.insert(gpus, verdict);
        self.check_ipc(resources, Some(gpus))
    }

    /// Acts on a frame that is about the connection's GPUs or memory, and about no one message.
    pub fn on_frame(&mut self, resources: &mut Resources, frame: Frame, payload: &[u8]) -> Result<(), Violation> {
        match frame {
            Frame::Gpu { gpu, uuid, mps, trial_seed: seed, trial_slot: slot } => {
                let trial = payload.try_into().ok().map(|handle| TrialOffer { handle, seed, slot });
                self.gpus.add(gpu, PeerGpu { uuid, mps, trial })?;
            }
            Frame::Owning { priority, gpu, is_uncontended } => {
                self.note_gpu(Some(gpu))?;
                self.ownership.on_report(priority, gpu, is_uncontended);
            }
            Frame::Export { export, kind, len, gpu } => {
                let local = self.transport.local().ok_or(Violation("memory was shared from another host"))?;
                // Under a guard, device memory is refused. It can only be for a push, which a bounced send declines anyway.
                let is_wanted = gpu.is_none() || !resources.gpus.guards.is_guarded();
                let gpu = gpu.filter(|gpu| is_wanted && resources.gpus.ids().contains(gpu));
                let gpu = gpu.map(|gpu| (gpu, &resources.gpus[gpu].gpu));
                match self.imports.open(local, export, kind, len, payload, gpu) {
                    Ok(()) => resources.counters.mappings_opened += 1,
                    Err(error) => {
                        if is_wanted {
                            self.note(FallbackCause::of(Reason::ImportFailed)(error));
                        }
                        self.send(Frame::Unmappable { export });
                    }
                }
            }
            Frame::Unmappable { export } => self.exports.forget(export),
            Frame::Revoke { export } => resources.counters.mappings_closed += u64::from(self.imports.close(export)),
            Frame::RingFree { export, offset } => {
                let parts = &mut self.ring_parts;
                let position = parts.iter().position(|part| part.export == export && part.place.offset == offset);
                let part = parts.swap_remove(position.ok_or(Violation("a part of the device ring was freed twice"))?);
                resources.free_ring_part(self.id, part);
            }
            _ => return Err(Violation("a frame came that nothing here acts on")),
        }
        Ok(())
    }
}
