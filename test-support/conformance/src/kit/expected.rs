//! Which way a message should go. This is the suite's only model of routing: a new link or path is added here.

use std::ops::Range;

use gdr_transport::{Copier, Link, Method, Path, Reason, Transfer};
use gpu_kit::StandIn;
use serde::{Deserialize, Serialize};

use super::{KIB, MIB, Mem, Settings};
use crate::harness::{Feature, RIG, mps_enabled};

// The cost model's break-even points lie somewhere in these bands, which scenarios keep out of.
const RING_BEATS_STAGING: Range<usize> = 200 * KIB..300 * KIB;
const COPY_BEATS_SWITCH: Range<usize> = 4 * MIB..5 * MIB;
const RING_BEATS_SWITCH: Range<usize> = 8 * MIB..10 * MIB;

/// The longest message that GDRCopy or loopback stages.
const SMALL_COPY_LIMIT: usize = 8 * KIB;

/// Whether a side's network card can reach its GPU.
#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
enum Gdr {
    Works,
    Unavailable,
    DropsWrites,
    /// A real machine lacks it for a reason of its own.
    Lacking,
}

/// What routing depends on, as one side was told it by its settings and its environment.
#[derive(Clone, Serialize, Deserialize)]
pub struct Facts {
    process: u32,
    /// The endpoint is to the context itself, and so is shm whatever the link under test.
    looped: bool,
    paths: Option<String>,
    eager_limit: usize,
    pull_only: bool,
    cross_memory: bool,
    free_switch: bool,
    /// The stand-in's number for GPU 0.
    gpu: String,
    unreachable: bool,
    drops_copies: bool,
    gdr: Gdr,
    gdr_min_size: usize,
    gdrcopy: bool,
    copiers: Option<String>,
}

#[derive(Debug, Clone, Copy)]
pub struct Route {
    pub path: Path,
    link: Link,
    /// `None` where the documentation leaves it open.
    pub method: Option<Method>,
    /// Likewise; `Some(None)` is that no reason is given.
    pub reason: Option<Option<Reason>>,
}

impl Route {
    fn by(path: Path) -> Self {
        Self { path, link: RIG.link, method: None, reason: None }
    }

    fn method(self, method: Method) -> Self {
        Self { method: Some(method), ..self }
    }

    fn because(self, reason: impl Into<Option<Reason>>) -> Self {
        Self { reason: Some(reason.into()), ..self }
    }

    fn not_eager(self) -> Self {
        if self.method == Some(Method::Eager) { self.method(Method::Pipelined) } else { self }
    }

    #[track_caller]
    pub fn check(self, transfer: &Transfer) {
        let agrees = transfer.path() == self.path
            && transfer.link() == self.link
            && self.method.is_none_or(|method| transfer.method() == method)
            && self.reason.is_none_or(|reason| transfer.reason() == reason);
        assert!(agrees, "expected {self:?}, but got {transfer}");
    }
}

impl Facts {
    pub fn new(settings: Settings) -> Self {
        let get = |name: &str| {
            let given = settings.iter().rfind(|(other, _)| *other == name);
            given.map(|(_, value)| (*value).to_owned()).or_else(|| std::env::var(name).ok())
        };
        let is = |name, value| get(name).is_some_and(|it| it == value);
        let no_dma_buf = is("GPUDIRECT_STAND_IN_DMA_BUF", "absent") || is("CUDA_STAND_IN_DMA_BUF", "off");
        let no_peer_memory = get("GPUDIRECT_STAND_IN_PEER_MEMORY").is_some_and(|it| it != "works");
        let gdr = match RIG.has(Feature::Gdr) {
            false => Gdr::Lacking,
            true if no_dma_buf && no_peer_memory => Gdr::Unavailable,
            true if is("GPUDIRECT_STAND_IN_NIC_WRITES", "drop") => Gdr::DropsWrites,
            true => Gdr::Works,
        };
        Self {
            process: std::process::id(),
            looped: false,
            gdr,
            gdr_min_size: get("GDRT_GDR_MIN_SIZE").map_or(8 * KIB, |size| size.parse().expect("a number of bytes")),
            gdrcopy: RIG.has(Feature::Gdrcopy) && !is("GPUDIRECT_STAND_IN_GDRDRV", "absent"),
            copiers: get("GDRT_COPIERS"),
            paths: get("GDRT_PATHS"),
            // An eager message has to fit the staging memory.
            eager_limit: if is("GDRT_STAGING_SIZE", "8 KiB") { 8 * KIB } else { 32 * KIB },
            pull_only: is("GDRT_PULL_ONLY", "on"),
            cross_memory: !is("GDRT_CROSS_MEMORY", "off"),
            free_switch: is("GDRT_GPU_SWITCH_TIME", "0"),
            gpu: get("CUDA_STAND_IN_GPUS").unwrap_or("0".to_owned()).split(',').take(1).collect(),
            unreachable: is("CUDA_STAND_IN_PEER_ACCESS", "off") || is("CUDA_STAND_IN_HIDDEN_GPUS", "isolated"),
            drops_copies: is("CUDA_STAND_IN_PEER_COPIES", "drop"),
        }
    }

    /// For the endpoint from a context to itself.
    pub fn looped(self) -> Self {
        Self { looped: true, ..self }
    }

    /// What this side reports of a lone message that it receives from `peer`, or `None` if it has no path.
    pub fn route(&self, peer: &Self, source: Mem, target: Mem, len: usize) -> Option<Route> {
        let route = match (source.is_host(), target.is_host()) {
            _ if len == 0 => return Some(Route { link: self.link(), ..Route::by(Path::Host) }),
            (true, true) => self.between_hosts(peer, source, target, len),
            _ if self.link() != Link::Shm => self.across_network(peer, source, target, len)?,
            (false, false) => self.between_gpus(peer, source, target, len),
            _ => Route::by(Path::Staged),
        };
        self.allows(peer, route.path).then_some(Route { link: self.link(), ..route })
    }

    /// What this side reports of a message that it sends. That differs when the send ends before the receive buffer is
    /// known, and across a network, where each side decides for its own device buffer.
    pub fn senders_route(&self, peer: &Self, source: Mem, target: Mem, len: usize) -> Option<Route> {
        if source.is_host() && self.sends_host_memory_eagerly(peer, len) {
            Some(Route::by(Path::Host).method(Method::Eager))
        } else if len > 0 && !source.is_host() && self.link() != Link::Shm {
            self.for_device_buffer(peer, source, len)
        } else {
            peer.route(self, source, target, len)
        }
    }

    /// Checks which copier this side reports for a transfer of its `mem` memory.
    #[track_caller]
    pub fn check_copier(&self, mem: Mem, is_sender: bool, transfer: &Transfer) {
        let is_allowed = |it: Copier| self.copiers.as_ref().is_none_or(|list| list.contains(it.name()));
        let has_nic = self.gdr == Gdr::Works && (self.link() == Link::Rdma || !is_allowed(Copier::CopyEngine));
        let longest_read_by_cpu = match () {
            () if has_nic && is_allowed(Copier::Loopback) => 512,
            () if is_allowed(Copier::CopyEngine) => 2 * KIB,
            () => SMALL_COPY_LIMIT,
        };
        let suits_cpu = !is_sender || transfer.len() <= longest_read_by_cpu;
        let expected = match transfer.len() {
            _ if mem.is_host() || transfer.path() != Path::Staged => None,
            len if len > SMALL_COPY_LIMIT || !mem.is_pinnable() => Some(Copier::CopyEngine),
            _ if self.gdrcopy && suits_cpu && is_allowed(Copier::Gdrcopy) => Some(Copier::Gdrcopy),
            // A real machine may have more than it is said to.
            _ if StandIn::get().is_none() => return assert!(transfer.copier().is_some_and(is_allowed), "{transfer}"),
            _ if has_nic && is_allowed(Copier::Loopback) => Some(Copier::Loopback),
            _ => Some(Copier::CopyEngine),
        };
        // The kernel stands in for the copy engine whenever it happens to be running.
        let suits_kernel = expected == Some(Copier::CopyEngine) && transfer.len() <= 32 * KIB;
        if !(suits_kernel && is_allowed(Copier::GpuKernel) && transfer.copier() == Some(Copier::GpuKernel)) {
            assert_eq!(transfer.copier(), expected, "{transfer}");
        }
    }

    fn link(&self) -> Link {
        if self.looped { Link::Shm } else { RIG.link }
    }

    /// Not where `gdr` is the only way into a GPU, since eager bytes would have to be staged.
    fn sends_host_memory_eagerly(&self, peer: &Self, len: usize) -> bool {
        let needs_gdr = self.link() == Link::Rdma && self.allows(peer, Path::Gdr) && !self.allows(peer, Path::Staged);
        len <= self.eager_limit && self.allows(peer, Path::Host) && (len == 0 || !needs_gdr)
    }

    /// The receiver's route. With a host buffer it reports the sender's, and it stages what was sent eagerly.
    fn across_network(&self, sender: &Self, source: Mem, target: Mem, len: usize) -> Option<Route> {
        let staged_eagerly = Route::by(Path::Staged).method(Method::Eager);
        if source.is_host() {
            let is_eager = sender.sends_host_memory_eagerly(self, len);
            return if is_eager {
                Some(staged_eagerly)
            } else {
                self.for_device_buffer(sender, target, len).map(Route::not_eager)
            };
        }
        let sent = sender.for_device_buffer(self, source, len)?;
        match sent.method {
            _ if target.is_host() && sent.method == Some(Method::Eager) => Some(staged_eagerly),
            _ if target.is_host() => Some(sent),
            Some(Method::Eager) => Some(sent),
            _ => self.for_device_buffer(sender, target, len).map(Route::not_eager),
        }
    }

    /// What this side does with its own device buffer across a network. The method is the one it would send by.
    fn for_device_buffer(&self, peer: &Self, mem: Mem, len: usize) -> Option<Route> {
        let may_stage = self.allows(peer, Path::Staged);
        let staged = Route::by(Path::Staged);
        let early = staged.method(if len <= self.eager_limit { Method::Eager } else { Method::Pipelined });
        let route = match self.gdr {
            _ if self.link() == Link::Tcp => early.because(Reason::NotRdma),
            _ if !self.allows(peer, Path::Gdr) => early.because(Reason::Forbidden),
            Gdr::Lacking if StandIn::get().is_none() => early,
            Gdr::Lacking | Gdr::Unavailable => early.because(Reason::GdrUnavailable),
            Gdr::DropsWrites => early.because(Reason::TrialCorrupt),
            Gdr::Works if len < self.gdr_min_size && may_stage => early.because(Reason::Short),
            Gdr::Works if !mem.is_pinnable() => staged.method(Method::Pipelined).because(Reason::NotRegistrable),
            Gdr::Works => return Some(Route::by(Path::Gdr).method(Method::Direct).because(None)),
        };
        may_stage.then_some(route)
    }

    fn allows(&self, peer: &Self, path: Path) -> bool {
        [self, peer].iter().all(|side| side.paths.as_ref().is_none_or(|list| list.contains(path.name())))
    }

    fn between_hosts(&self, peer: &Self, source: Mem, target: Mem, len: usize) -> Route {
        let host = Route::by(Path::Host);
        let pushed = target.is_exportable() && !self.pull_only && !peer.pull_only;
        if peer.sends_host_memory_eagerly(self, len) {
            host.method(Method::Eager)
        } else if self.link() != Link::Shm {
            host
        } else if self.process == peer.process || source.is_exportable() || pushed {
            host.method(Method::Direct)
        } else if self.cross_memory && peer.cross_memory {
            // The kernel has the say.
            host
        } else {
            host.method(Method::Pipelined)
        }
    }

    fn between_gpus(&self, peer: &Self, source: Mem, target: Mem, len: usize) -> Route {
        let (staged, ipc) = (Route::by(Path::Staged), Route::by(Path::CudaIpc));
        let direct = ipc.method(Method::Direct).because(None);
        if !self.allows(peer, Path::CudaIpc) {
            return staged.because(Reason::Forbidden);
        } else if self.process == peer.process {
            return direct;
        }

        let may_stage = self.allows(peer, Path::Staged);
        let may_push = !self.pull_only && !peer.pull_only && !mps_enabled();
        let switches = self.gpu == peer.gpu && !self.free_switch && !mps_enabled();
        let one_copy = source.is_exportable() || (target.is_exportable() && may_push);
        let obstacle = if target.is_exportable() { Reason::PullOnly } else { Reason::NotExportable };
        let broken = match self {
            _ if self.gpu == peer.gpu => None,
            Self { unreachable: true, .. } => Some(Reason::GpuUnreachable),
            Self { drops_copies: true, .. } => Some(Reason::TrialCorrupt),
            _ => None,
        };

        if may_stage && !one_copy && below(RING_BEATS_STAGING, len) {
            // Where two reasons hold, either may be given.
            if switches || broken.is_some() { staged } else { staged.because(obstacle) }
        } else if broken.is_some() {
            staged.because(broken)
        } else if may_stage && switches && below(if one_copy { COPY_BEATS_SWITCH } else { RING_BEATS_SWITCH }, len) {
            staged.because(Reason::SharedGpu)
        } else if one_copy {
            direct
        } else {
            ipc.method(Method::DeviceRing).because(obstacle)
        }
    }
}

fn below(band: Range<usize>, len: usize) -> bool {
    assert!(!band.contains(&len), "{len} bytes is too near a break-even point to predict");
    len < band.start
}
