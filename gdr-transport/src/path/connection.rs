//! What a context keeps for moving bytes to and from one peer.

use std::collections::VecDeque;

use super::peer_gpus::PeerGpus;
use super::resources::{Resources, RingPart, TransferId};
use super::route_cache::RouteCache;
use crate::error::Error;
use crate::gpu::Ownership;
use crate::gpu::bounce::PeerArenas;
use crate::link::{Capabilities, Payload, Received, Transport};
use crate::log;
use crate::mapping::{Exports, Imports};
use crate::protocol::{Frame, GpuId, PeerId, SendCredit, Violation, Window};
use crate::route::{Allowed, FallbackCause, Link, Path, Reason};

pub(crate) struct Connection {
    pub id: PeerId,
    pub transport: Box<dyn Transport>,
    pub link: Link,
    pub capabilities: Capabilities,
    /// The paths that both sides allow.
    pub paths: Allowed<Path>,
    /// The longest host buffer that is sent without waiting for its receive.
    pub host_eager_limit: usize,
    pub credit: SendCredit,
    pub exports: Exports,
    pub imports: Imports,
    /// Transfers with more to copy, which take turns.
    pub turns: VecDeque<TransferId>,
    /// The sends whose buffers the link is reading, once for each piece, oldest first.
    pub pieces: VecDeque<TransferId>,
    pub last_fallback: Option<FallbackCause>,
    pub ownership: Ownership,
    pub(super) is_same_process: bool,
    pub(super) gpus: PeerGpus,
    /// Our GPUs that the peer has been told of.
    pub(super) introduced: Vec<GpuId>,
    pub(super) routes: RouteCache,
    /// Bytes of the GPU-to-GPU receives that are under way.
    pub(super) backlog: usize,
    /// The parts of our device ring that the peer has yet to copy out.
    pub(super) ring_parts: Vec<RingPart>,
    pub(super) arenas: PeerArenas,
    /// Whether the peer has been told of an arena of our device pool.
    pub(super) knows_our_arenas: bool,
    is_shut: bool,
}

impl Connection {
    /// `paths` and `credit` are the peer's settings.
    pub fn new(
        id: PeerId,
        mut transport: Box<dyn Transport>,
        (paths, credit): (Allowed<Path>, usize),
        resources: &Resources,
    ) -> Self {
        let (link, paths) = (transport.link(), Allowed::from_bits(paths.bits() & resources.settings.paths.bits()));
        let is_same_process = transport.local().map(|local| local.is_same_process());
        if is_same_process == Some(false) && paths.contains(Path::CudaIpc) {
            resources.device_pool.note_reader();
        }
        Self {
            id,
            link,
            capabilities: Capabilities::of(link),
            paths,
            host_eager_limit: resources.model.host_eager_limit(link, paths),
            credit: SendCredit::new(credit),
            exports: Exports::new(resources.settings.ipc_cache),
            imports: Imports::default(),
            turns: VecDeque::new(),
            pieces: VecDeque::new(),
            last_fallback: None,
            ownership: Ownership::default(),
            is_same_process: is_same_process == Some(true),
            gpus: PeerGpus::default(),
            introduced: Vec::new(),
            routes: RouteCache::default(),
            backlog: 0,
            ring_parts: Vec::new(),
            arenas: PeerArenas::default(),
            knows_our_arenas: false,
            is_shut: false,
            transport,
        }
    }

    pub fn send(&mut self, frame: Frame) {
        self.send_with(frame, &[]);
    }

    pub fn send_with(&mut self, frame: Frame, payload: &[u8]) {
        if !self.is_shut {
            self.transport.send(&frame, Payload::Inline(payload));
        }
    }

    /// Sends a frame of which the peer may not hear until it is woken. A run of them shares a fence or a system call.
    #[inline]
    pub fn send_unsignalled(&mut self, frame: Frame, payload: &[u8]) {
        if !self.is_shut {
            self.transport.send_unsignalled(&frame, payload);
        }
    }

    /// Hands a frame's payload back to the link.
    #[inline]
    pub fn release(&mut self, payload: Received) {
        if let Received::Slot(slot) = payload {
            self.transport.release(slot);
        }
    }

    /// Tells the peer that a part of its ring has been copied out, or is not wanted.
    pub(super) fn release_ring_part(&mut self, part: Window) {
        self.send(Frame::RingFree { export: part.export.get(), offset: part.offset.get() as usize });
    }

    /// Checks a GPU that a frame names.
    #[inline]
    pub fn note_gpu(&mut self, gpu: Option<GpuId>) -> Result<(), Violation> {
        if gpu.is_some_and(|gpu| self.gpus.get(gpu).is_none()) {
            return Err(Violation("a GPU was named that had not been introduced"));
        }
        self.gpus.recent = gpu.or(self.gpus.recent);
        Ok(())
    }

    /// Takes over the verdict of the peer's trial, if `reason` is one, so that neither side keeps trying in vain.
    pub fn learn(
        &mut self,
        ours: Option<GpuId>,
        theirs: Option<GpuId>,
        reason: Option<Reason>,
    ) -> Result<(), Violation> {
        self.note_gpu(theirs)?;
        if let (Some(pair), Some(reason)) = (ours.zip(theirs), reason)
            && self.capabilities.is_local
            && reason.holds_for_gpu_pair()
        {
            self.gpus.trials.entry(pair).or_insert(Err(reason));
            self.routes = RouteCache::default();
        }
        Ok(())
    }

    /// Keeps the details of a fallback for `explain`, and logs once that something failed.
    pub(super) fn note(&mut self, cause: FallbackCause) -> Reason {
        let reason = cause.reason;
        // Over rdma, routing warns when a message is staged.
        if reason.is_failure()
            && !self.capabilities.needs_registration
            && self.last_fallback.as_ref().is_none_or(|last| last.reason != reason)
        {
            let (peer, detail, remedy) = (self.id.serial(), cause.detail.clone(), reason.remedy());
            log::warn!(peer, %detail, remedy, "a faster path failed: {reason}");
        }
        if !cause.detail.is_empty() {
            self.last_fallback = Some(cause);
        }
        reason
    }

    /// Whether the peer may have memory of ours mapped.
    pub fn has_shared_memory(&self) -> bool {
        !self.exports.is_empty() || !self.introduced.is_empty() || self.knows_our_arenas
    }

    /// Ends the frames in both directions.
    pub fn shut(&mut self) {
        self.is_shut = true;
        self.transport.shut();
    }

    pub fn is_shut(&self) -> bool {
        self.is_shut
    }

    /// Unmaps the peer's memory, and tells it so. No copy may be using that any more.
    pub fn quiesce(&mut self, resources: &mut Resources) {
        resources.counters.mappings_closed += self.imports.close_all() as u64;
        self.gpus.trials.clear();
        self.arenas = PeerArenas::default();
        self.transport.quiesce();
    }

    /// Gives back the peer's share of the device rings, and drops the link.
    pub fn depart(self, resources: &mut Resources) {
        self.ring_parts.iter().for_each(|part| resources.free_ring_part(self.id, *part));
        for gpu in resources.gpus.ids() {
            if let Some(ring) = &mut resources.gpus[gpu].ring {
                ring.forget(self.id);
            }
        }
    }
}

/// The error for a message that no path can carry. There is no `connection` if the peer has gone.
#[cold]
pub(crate) fn no_path(connection: Option<&Connection>, resources: &Resources, peer: PeerId, reason: Reason) -> Error {
    let allowed = connection.map_or(resources.settings.paths, |connection| connection.paths);
    let cause = connection.and_then(|connection| connection.last_fallback.as_ref()).filter(|it| it.reason == reason);
    let detail = cause.map(|cause| format!(" ({})", cause.detail)).unwrap_or_default();
    let remedy = reason.remedy().map(|remedy| format!("; {remedy}")).unwrap_or_default();
    let text = format!(
        "no path can carry this message: the last candidate is ruled out because {reason}{detail}{remedy}. The two \
         sides' GDRT_PATHS allow [{allowed}]; host buffers need host, and staged carries any message with a device \
         buffer"
    );
    Error::no_path(reason, text).about(peer)
}
