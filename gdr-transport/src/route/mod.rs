//! Facts in; the final plan and its reasons out. Pure: no I/O, CUDA or clock.

#![forbid(unsafe_code)]

mod cost;
mod heuristic;
mod names;
mod reason;
#[cfg(test)]
mod tests;

pub(crate) use cost::CostModel;
pub(crate) use heuristic::LaunchHeuristic;
pub(crate) use names::{Allowed, Named};
pub use names::{Copier, Link, Method, Path};
pub(crate) use reason::FallbackCause;
pub use reason::Reason;

/// Who copies what. A [`Method`], with the detail that only the library needs. Each is a module in `path`.
#[derive(Debug, Clone, Copy, PartialEq, Eq, strum::VariantArray)]
pub(crate) enum Plan {
    Eager,
    Pipeline,
    /// The receiver copies out of the send buffer.
    Pull,
    /// The sender copies into the receive buffer.
    Push,
    Ring,
    /// As `Pipeline`, but the link reads or writes the buffer itself.
    ZeroCopy,
    /// The receiver reads the send buffer while the sender writes the receive buffer, both through the kernel.
    Cma,
    /// Two copies through a bounce buffer on the sender's GPU, for when either side must make no later CUDA call.
    DeviceBounce,
}

impl Plan {
    /// Whether the bytes travel in `Chunk` frames, for which each side picks the mover that suits its own buffer.
    pub fn uses_chunk_frames(self) -> bool {
        matches!(self, Self::Pipeline | Self::ZeroCopy)
    }

    pub fn method(self) -> Method {
        match self {
            Self::Eager => Method::Eager,
            Self::Pipeline => Method::Pipelined,
            Self::Pull | Self::Push | Self::ZeroCopy | Self::Cma => Method::Direct,
            Self::Ring | Self::DeviceBounce => Method::DeviceRing,
        }
    }
}

impl Named for Plan {
    const EVERY: &'static [Self] = <Self as strum::VariantArray>::VARIANTS;
}

/// Aligned so that it moves as one word. Reading back what was stored in pieces stalls the processor.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[repr(align(4))]
pub(crate) struct Route {
    pub path: Path,
    pub plan: Plan,
    pub reason: Option<Reason>,
}

impl Route {
    /// Also the route of a message with no bytes, whatever its buffers.
    pub const EAGER_HOST: Self = Self { path: Path::Host, plan: Plan::Eager, reason: None };
    pub const GDR: Self = Self { path: Path::Gdr, plan: Plan::ZeroCopy, reason: None };

    /// The route of an eager message as its sender sees it. `staged` says why, if the bytes were on a GPU.
    #[inline]
    pub fn eager(from_device: bool, staged: Option<Reason>) -> Self {
        Self { path: if from_device { Path::Staged } else { Path::Host }, plan: Plan::Eager, reason: staged }
    }

    /// The route of an eager message as its receiver sees it, since the sender did not know the receive buffer.
    #[inline]
    pub fn into_buffer(self, to_device: bool) -> Self {
        if to_device { Self { path: Path::Staged, ..self } } else { Self { reason: None, ..self } }
    }
}

/// One of a transfer's two buffers.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct Side {
    pub on_device: bool,
    /// Whether the other side could be given access to it.
    pub exportable: bool,
    /// Whether its process has a shared GPU to itself for now, and so copies without a switch.
    pub owns_gpu: bool,
    pub has_layout: bool,
}

/// The plans that have been tried for a transfer, or for its pair of GPUs, and why they failed.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub(crate) struct Failures([Option<Reason>; Plan::EVERY.len()]);

impl Failures {
    pub fn of_all(reason: Reason) -> Self {
        Self([Some(reason); _])
    }

    pub fn note(&mut self, plan: Plan, reason: Reason) {
        self.0[plan as usize] = Some(reason);
    }

    pub fn or(self, other: Self) -> Self {
        Self(std::array::from_fn(|plan| self.0[plan].or(other.0[plan])))
    }

    pub fn check(&self, plan: Plan) -> Result<(), Reason> {
        self.0[plan as usize].map_or(Ok(()), Err)
    }
}

/// Everything that the choice depends on.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Facts {
    pub len: usize,
    /// Bytes of other GPU-to-GPU transfers from this peer that are under way.
    pub backlog: usize,
    pub link: Link,
    pub allowed: Allowed<Path>,
    pub source: Side,
    pub target: Side,
    /// Two processes take turns on one GPU: the same card, and no MPS.
    pub time_sliced: bool,
    pub may_push: bool,
    /// Whether either buffer is bounced.
    pub is_bounced: bool,
    /// Whether the sender is asking, before any match, for a message that may leave without its receive.
    pub is_unmatched: bool,
    /// Whether the send buffer is exposed by its address.
    pub has_address: bool,
    /// Whether a network link would read or write the host buffer of the side that asks, without staging.
    pub in_place: bool,
    pub failures: Failures,
}

/// A plan, and why it is not a more direct one.
type Offer = Result<(Plan, Option<Reason>), Reason>;

/// The first path that can carry the message, in order of preference; else the reason against the best allowed one
/// that is meant for such buffers.
pub(crate) fn choose(facts: &Facts, model: &CostModel) -> Result<Route, Reason> {
    if facts.is_unmatched && !facts.source.on_device && facts.len <= model.host_eager_limit(facts.link, facts.allowed) {
        return Ok(Route::EAGER_HOST);
    }
    let mut passed_over = None;
    for &path in Path::ALL {
        match offer(path, facts, model) {
            Ok((plan, reason)) => return Ok(Route { path, plan, reason: passed_over.or(reason) }),
            Err(reason) if is_candidate(path, facts) => passed_over = passed_over.or(Some(reason)),
            Err(_) => {}
        }
    }
    let allowed = Path::ALL.iter().filter(|path| facts.allowed.contains(**path));
    let mut reasons = allowed.filter_map(|path| offer(*path, facts, model).err());
    Err(reasons.find(|it| !matches!(it, Reason::HostMemory | Reason::DeviceMemory)).unwrap_or(Reason::Forbidden))
}

/// Why each path other than the chosen one is not taken.
pub(crate) fn passed_over(facts: &Facts, model: &CostModel) -> Vec<(Path, Reason)> {
    let chosen = choose(facts, model).ok().map(|route| route.path);
    let others = Path::ALL.iter().filter(|path| Some(**path) != chosen);
    others.map(|&path| (path, offer(path, facts, model).err().unwrap_or(Reason::Slower))).collect()
}

/// Whether `path` is meant for these buffers and this link, or for a better link to the same host, so that a user would ask why it was not taken.
fn is_candidate(path: Path, facts: &Facts) -> bool {
    fits(path, facts).map_or_else(|reason| reason == Reason::NotRdma && facts.link == Link::Tcp, |()| true)
}

fn fits(path: Path, facts: &Facts) -> Result<(), Reason> {
    let on_device = u8::from(facts.source.on_device) + u8::from(facts.target.on_device);
    match path {
        Path::CudaIpc if on_device < 2 => Err(Reason::HostMemory),
        Path::CudaIpc if facts.link != Link::Shm => Err(Reason::NotShm),
        Path::Gdr | Path::Staged if on_device == 0 => Err(Reason::HostMemory),
        Path::Gdr if facts.link != Link::Rdma => Err(Reason::NotRdma),
        Path::Host if on_device > 0 => Err(Reason::DeviceMemory),
        _ => Ok(()),
    }
}

fn offer(path: Path, facts: &Facts, model: &CostModel) -> Offer {
    fits(path, facts)?;
    if !facts.allowed.contains(path) {
        return Err(Reason::Forbidden);
    }
    match path {
        Path::CudaIpc => cuda_ipc(facts, model),
        Path::Gdr => gdr(facts, model),
        Path::Staged if facts.is_unmatched && facts.source.on_device && facts.len <= model.eager_limit => {
            Ok((Plan::Eager, None))
        }
        Path::Staged => Ok((Plan::Pipeline, None)),
        Path::Host => Ok(host(facts)),
    }
}

fn host(facts: &Facts) -> (Plan, Option<Reason>) {
    if facts.link != Link::Shm {
        return (if facts.in_place { Plan::ZeroCopy } else { Plan::Pipeline }, None);
    }
    let can_use_cma = facts.has_address && facts.failures.check(Plan::Cma).is_ok();
    let fallback = if can_use_cma { Plan::Cma } else { Plan::Pipeline };
    match one_copy(facts) {
        Ok(plan) => (plan, None),
        // Ordinary host memory cannot be shared, which is not worth a remark.
        Err(reason) => (fallback, reason.is_failure().then_some(reason)),
    }
}

fn gdr(facts: &Facts, model: &CostModel) -> Offer {
    facts.failures.check(Plan::ZeroCopy)?;
    if facts.len < model.gdr_min && facts.allowed.contains(Path::Staged) {
        return Err(Reason::Short);
    }
    Ok((Plan::ZeroCopy, None))
}

fn cuda_ipc(facts: &Facts, model: &CostModel) -> Offer {
    if facts.is_bounced {
        // That plan may have to be given up for staging at any time.
        let suits = facts.len >= CostModel::DEVICE_BOUNCE_MIN && facts.allowed.contains(Path::Staged);
        let is_possible = suits && facts.failures.check(Plan::DeviceBounce).is_ok();
        return if is_possible {
            Ok((Plan::DeviceBounce, Some(Reason::StreamOrdered)))
        } else {
            Err(Reason::StreamOrdered)
        };
    }
    if let Some(plan) = by_gpu_owner(facts) {
        return Ok((plan, None));
    }
    let (plan, reason) = match one_copy(facts) {
        Ok(plan) => (plan, None),
        // The ring has to be mapped too, and a mapping has just failed.
        Err(Reason::ImportFailed) if facts.allowed.contains(Path::Staged) => return Err(Reason::ImportFailed),
        Err(reason) => facts.failures.check(Plan::Ring).map(|()| (Plan::Ring, Some(reason)))?,
    };
    let bytes = facts.len.saturating_add(facts.backlog);
    // A layout is packed by a kernel, so staging it would spare no switch of a shared GPU.
    let has_layout = facts.source.has_layout || facts.target.has_layout;
    if facts.allowed.contains(Path::Staged) && !has_layout && model.staging_wins(bytes, plan, facts.time_sliced) {
        let failure = reason.filter(|reason| reason.is_failure() || !facts.time_sliced);
        return Err(failure.unwrap_or(Reason::SharedGpu));
    }
    Ok((plan, reason))
}

fn by_gpu_owner(facts: &Facts) -> Option<Plan> {
    let Facts { source, target, failures, .. } = facts;
    let pull = (target.owns_gpu && source.exportable).then_some(Plan::Pull);
    let push = (source.owns_gpu && target.exportable && facts.may_push).then_some(Plan::Push);
    pull.or(push).filter(|plan| facts.time_sliced && failures.check(*plan).is_ok())
}

/// Pulling comes first: it gives nobody the right to write our memory.
fn one_copy(facts: &Facts) -> Result<Plan, Reason> {
    let no_pull = match (facts.source.exportable, facts.failures.check(Plan::Pull)) {
        (true, Ok(())) => return Ok(Plan::Pull),
        (_, tried) => tried.err(),
    };
    let no_push = match (facts.target.exportable, facts.failures.check(Plan::Push)) {
        (_, Err(reason)) => reason,
        (false, _) => Reason::NotExportable,
        (true, _) if !facts.may_push => Reason::PullOnly,
        (true, _) => return Ok(Plan::Push),
    };
    Err(no_pull.unwrap_or(no_push))
}
