//! Of two processes that take turns on one GPU, one is its *holder*. While the GPU is [free](crate::route::Contention)
//! the holder does the device copies of both directions, so that the GPU never switches.
//!
//! The higher claim holds. A wrong belief costs only time: the receiver of each message still chooses its route.

use super::op::{OpId, Role};
use super::state::State;
use crate::protocol::{Frame, GpuId, PeerId, Violation};
use crate::route::{Plan, Reason};

/// A receiver that is pushed this many messages in a burst takes the GPU over, since pulling needs half the frames.
const PUSHES_TO_TAKE_OVER: u32 = 16;

#[derive(Debug, Clone, Copy, Default)]
pub(super) struct Holding {
    claim: u64,
    holder: Option<Holder>,
    /// Overlapping messages that have been pushed to us since we last sent one.
    pushes: u32,
}

#[derive(Debug, Clone, Copy)]
enum Holder {
    We(GpuId),
    Peer { gpu: GpuId, is_free: bool },
}

impl State {
    /// Whether we, and whether the peer, can copy between these two without a switch.
    #[inline]
    pub fn who_holds(&self, peer: PeerId, ours: Option<GpuId>, theirs: Option<GpuId>) -> (bool, bool) {
        match self.peers[peer].holding.holder {
            Some(Holder::We(gpu)) => (ours == Some(gpu) && self.devices[usize::from(gpu)].is_free(), false),
            Some(Holder::Peer { gpu, is_free }) => (false, theirs == Some(gpu) && is_free),
            None => (false, false),
        }
    }

    /// Learns from a message between GPUs whose route is settled.
    pub fn watch_shared_gpu(&mut self, id: OpId) {
        let op = &self.ops[id];
        let (to, route, role) = (op.peer(), op.route, op.role);
        let Some((gpu, peer)) = op.buffer.gpu.zip(self.peers.live(to).ok()) else { return };
        let (holding, is_in_burst) = (&mut peer.holding, peer.backlog > 0);
        match (role, route.plan, holding.holder) {
            (_, _, None) if route.reason == Some(Reason::SharedGpu) && self.settings.gpu_probe => {
                self.claim_gpu(to, gpu)
            }
            (_, _, Some(Holder::We(held))) if route.reason == Some(Reason::SharedGpu) && held == gpu => {
                if let Err(error) = self.devices[usize::from(gpu)].probe(self.model.gpu_switch) {
                    tracing::debug!(%error, "cannot probe the GPU");
                }
            }
            (Role::Recv, Plan::Push, Some(Holder::Peer { is_free: true, .. }))
                if is_in_burst && self.settings.gpu_probe =>
            {
                holding.pushes += 1;
                if holding.pushes >= PUSHES_TO_TAKE_OVER {
                    self.devices[usize::from(gpu)].take_over();
                    self.claim_gpu(to, gpu);
                }
            }
            (Role::Send, ..) => holding.pushes = 0,
            _ => {}
        }
    }

    /// Times the copy that was just issued, if we hold its GPU.
    pub fn time_copy(&mut self, peer: PeerId, gpu: usize, len: usize) {
        if matches!(self.peers[peer].holding.holder, Some(Holder::We(held)) if usize::from(held) == gpu) {
            self.devices[gpu].time_last_copy(len, self.model.gpu_switch);
        }
    }

    pub fn tell_whether_free(&mut self, gpu: GpuId) {
        let is_free = self.devices[usize::from(gpu)].is_free();
        tracing::debug!(gpu, is_free, "the load on a shared GPU has changed");
        for peer in
            self.peers.iter_mut().filter(|peer| matches!(peer.holding.holder, Some(Holder::We(it)) if it == gpu))
        {
            peer.send(Frame::Holding { claim: peer.holding.claim, gpu, is_free });
        }
    }

    pub fn on_holding(&mut self, from: PeerId, claim: u64, gpu: GpuId, is_free: bool) -> Result<(), Violation> {
        self.note_gpu(from, Some(gpu))?;
        let holding = &mut self.peers[from].holding;
        if claim >= holding.claim {
            *holding = Holding { claim, holder: Some(Holder::Peer { gpu, is_free }), pushes: 0 };
        }
        Ok(())
    }

    fn claim_gpu(&mut self, from: PeerId, gpu: GpuId) {
        self.introduce(from, Some(gpu));
        // The random half settles claims that cross.
        let tie_breaker = crate::os::random().map_or(0, u32::from_le_bytes);
        let (peer, is_free) = (&mut self.peers[from], self.devices[usize::from(gpu)].is_free());
        let claim = (peer.holding.claim | u64::from(u32::MAX)).saturating_add(1 + u64::from(tie_breaker));
        peer.holding = Holding { claim, holder: Some(Holder::We(gpu)), pushes: 0 };
        peer.send(Frame::Holding { claim, gpu, is_free });
    }
}
