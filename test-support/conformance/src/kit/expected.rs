//! Which way a message should go. This is the suite's only model of routing: a new link or path is added here.

use std::ops::Range;

use gdr_transport::{Link, Method, Path, Reason, Transfer};
use serde::{Deserialize, Serialize};

use super::{KIB, MIB, Mem, Settings};
use crate::harness::{RIG, mps_enabled};

// The cost model's break-even points lie somewhere in these bands, which scenarios keep out of.
const RING_BEATS_STAGING: Range<usize> = 200 * KIB..300 * KIB;
const COPY_BEATS_SWITCH: Range<usize> = 4 * MIB..5 * MIB;
const RING_BEATS_SWITCH: Range<usize> = 8 * MIB..10 * MIB;

/// What routing depends on, as one side was told it by its settings and its environment.
#[derive(Clone, Serialize, Deserialize)]
pub struct Facts {
    process: u32,
    paths: Option<String>,
    eager_limit: usize,
    pull_only: bool,
    free_switch: bool,
    /// The stand-in's number for GPU 0.
    gpu: String,
    unreachable: bool,
    drops_copies: bool,
}

#[derive(Debug, Clone, Copy)]
pub struct Route {
    pub path: Path,
    /// `None` where the documentation leaves it open.
    pub method: Option<Method>,
    /// Likewise; `Some(None)` is that no reason is given.
    pub reason: Option<Option<Reason>>,
}

impl Route {
    fn by(path: Path) -> Self {
        Self { path, method: None, reason: None }
    }

    fn method(self, method: Method) -> Self {
        Self { method: Some(method), ..self }
    }

    fn because(self, reason: impl Into<Option<Reason>>) -> Self {
        Self { reason: Some(reason.into()), ..self }
    }

    #[track_caller]
    pub fn check(self, transfer: &Transfer) {
        let agrees = transfer.path() == self.path
            && transfer.link() == RIG.link
            && self.method.is_none_or(|method| transfer.method() == method)
            && self.reason.is_none_or(|reason| transfer.reason() == reason);
        assert!(agrees, "expected {self:?} over {}, but got {transfer}", RIG.link);
    }
}

impl Facts {
    pub fn new(settings: Settings) -> Self {
        let get = |name: &str| {
            let given = settings.iter().rfind(|(other, _)| *other == name);
            given.map(|(_, value)| (*value).to_owned()).or_else(|| std::env::var(name).ok())
        };
        let is = |name, value| get(name).is_some_and(|it| it == value);
        Self {
            process: std::process::id(),
            paths: get("GDRT_PATHS"),
            // An eager message has to fit the staging memory.
            eager_limit: if is("GDRT_STAGING_SIZE", "8 KiB") { 8 * KIB } else { 32 * KIB },
            pull_only: is("GDRT_PULL_ONLY", "on"),
            free_switch: is("GDRT_GPU_SWITCH_TIME", "0"),
            gpu: get("CUDA_STAND_IN_GPUS").unwrap_or("0".to_owned()).split(',').take(1).collect(),
            unreachable: is("CUDA_STAND_IN_PEER_ACCESS", "off") || is("CUDA_STAND_IN_HIDDEN_GPUS", "isolated"),
            drops_copies: is("CUDA_STAND_IN_PEER_COPIES", "drop"),
        }
    }

    /// What the receiver reports of a lone message between this side and `peer`, or `None` if it has no path.
    pub fn route(&self, peer: &Self, source: Mem, target: Mem, len: usize) -> Option<Route> {
        let route = match (source.is_host(), target.is_host()) {
            _ if len == 0 => return Some(Route::by(Path::Host)),
            (true, true) => self.between_hosts(peer, source, target, len),
            (false, false) => self.between_gpus(peer, source, target, len),
            _ => Route::by(Path::Staged),
        };
        self.allows(peer, route.path).then_some(route)
    }

    /// What the sender reports, which differs when its send ends before the receive buffer is known.
    pub fn senders_route(&self, peer: &Self, source: Mem, target: Mem, len: usize) -> Option<Route> {
        if source.is_host() && len <= self.eager_limit && self.allows(peer, Path::Host) {
            return Some(Route::by(Path::Host).method(Method::Eager));
        }
        self.route(peer, source, target, len)
    }

    fn allows(&self, peer: &Self, path: Path) -> bool {
        [self, peer].iter().all(|side| side.paths.as_ref().is_none_or(|list| list.contains(path.name())))
    }

    fn between_hosts(&self, peer: &Self, source: Mem, target: Mem, len: usize) -> Route {
        let host = Route::by(Path::Host);
        let pushed = target.is_exportable() && !self.pull_only && !peer.pull_only;
        if len <= self.eager_limit {
            host.method(Method::Eager)
        } else if RIG.link != Link::Shm {
            host
        } else if self.process == peer.process || source.is_exportable() || pushed {
            host.method(Method::Direct)
        } else {
            host.method(Method::Pipelined)
        }
    }

    fn between_gpus(&self, peer: &Self, source: Mem, target: Mem, len: usize) -> Route {
        let (staged, ipc) = (Route::by(Path::Staged), Route::by(Path::CudaIpc));
        let direct = ipc.method(Method::Direct).because(None);
        if RIG.link != Link::Shm {
            return staged;
        } else if !self.allows(peer, Path::CudaIpc) {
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
