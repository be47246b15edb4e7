//! Gathers the facts that [`route`] decides on.

use std::mem;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use super::connection::{Connection, no_path};
use super::mover::Cx;
use super::resources::Resources;
use super::route_cache::Key;
use super::transfer::RemoteBuffer;
use crate::error::{Error, Result};
use crate::gdr::SMALL_COPY_LIMIT;
use crate::layout::Layout;
use crate::log::log_warning;
use crate::memory::{Located, Location};
use crate::protocol::{Exposed, GpuId, Role};
use crate::route::{self, CostModel, Facts, Failures, Path, Plan, Reason, Route, Side};

/// What a short send does when its receive is not in sight.
pub(crate) enum WithoutReceive {
    /// Its bytes follow the envelope, by this route.
    Follow(Route),
    /// It may not be staged, so the receiver takes it into memory of its own.
    Keep,
    /// Only the receive buffer can tell whether any path is allowed.
    Wait,
    Fail(Error),
}

/// Chooses the best route for a matched transfer, among those that have not failed.
#[inline(always)]
pub(super) fn choose(cx: &mut Cx) -> Result<Route> {
    let Cx { transfer, connection, resources } = cx;
    let is_first_choice = transfer.role == Role::Recv && transfer.failures == Failures::default();
    let key = connection.cache_key(resources, &transfer.buffer, transfer.remote).filter(|_| is_first_choice);
    let bytes = transfer.cursor.len().saturating_add(connection.backlog - transfer.backlog);
    if let Some(route) = connection.routes.get(Role::Recv, key, bytes) {
        debug_assert_eq!(choose_from_facts(cx).ok(), Some(route));
        return Ok(route);
    }
    choose_from_facts(cx).inspect(|route| cx.connection.routes.insert(Role::Recv, key, bytes, *route))
}

#[inline(never)]
fn choose_from_facts(Cx { transfer, connection, resources }: &mut Cx) -> Result<Route> {
    let (ours, theirs, len) = (&transfer.buffer, transfer.remote, transfer.cursor.len());
    let mut facts = connection.facts(resources, ours, theirs);
    if transfer.role == Role::Recv {
        mem::swap(&mut facts.source, &mut facts.target);
    }
    let facts = Facts {
        len,
        backlog: connection.backlog - transfer.backlog,
        has_address: ours.layout.is_none() && matches!(transfer.remote_exposure, Exposed::ByAddress { .. }),
        in_place: !ours.is_on_device() && connection.moves_in_place(resources, ours, len),
        failures: facts.failures.or(transfer.failures),
        ..facts
    };
    let route = route::choose(&facts, &resources.model)
        .map_err(|reason| no_path(Some(connection), resources, connection.id, reason))?;
    if ours.is_on_device() {
        warn_of_staging(connection, route);
    }
    Ok(route)
}

/// Says once in a process for each reason that device memory is staged over a link that could reach it.
fn warn_of_staging(connection: &Connection, route: Route) {
    static SAID: AtomicU64 = AtomicU64::new(0);
    let Some(reason) = route.reason.filter(|reason| reason.prevents_gdr()) else { return };
    let bit = 1 << reason as u32;
    if !connection.capabilities.needs_registration || SAID.fetch_or(bit, Relaxed) & bit != 0 {
        return;
    }
    let cause = connection.last_fallback.as_ref().filter(|cause| cause.reason == reason);
    let detail = cause.map(|cause| format!(" ({})", cause.detail)).unwrap_or_default();
    let remedy = reason.remedy().unwrap_or_default();
    log_warning(format_args!("staging device memory, although the link is rdma: {reason}{detail}; {remedy}"));
}

/// An exportable buffer on the peer's `gpu`. A GPU that the peer has not named is taken to be another than ours.
pub(super) fn device_buffer_on(gpu: Option<GpuId>) -> RemoteBuffer {
    RemoteBuffer { gpu, on_device: true, exportable: true, ..RemoteBuffer::default() }
}

impl Connection {
    /// Whether the peer could be given access to `buffer`, whichever GPU it uses.
    #[inline]
    pub fn is_exportable(&self, resources: &Resources, buffer: &Located) -> bool {
        match buffer.location {
            Location::Host => self.is_same_process || resources.shared_host.containing(buffer.span).is_some(),
            // Peer access covers no other device memory.
            Location::Device { .. } if self.is_same_process => buffer.legacy_buffer_id().is_some(),
            Location::Device { exportable, .. } => exportable,
            Location::Bounced | Location::Registered => false,
        }
    }

    /// Whether the link would read or write the first `len` bytes of this host buffer itself, without staging.
    pub(super) fn moves_in_place(&self, resources: &Resources, host: &Located, len: usize) -> bool {
        let link = self.capabilities;
        let is_reachable = || !link.needs_registration || resources.is_worth_registering(host.span.part(0, len));
        !link.is_local && host.layout.is_none() && is_reachable()
    }

    /// Our buffer and the peer's, as `route` sees them.
    #[inline(always)]
    fn sides(&self, resources: &Resources, ours: &Located, theirs: RemoteBuffer) -> [Side; 2] {
        let we_own = ours.gpu().is_some_and(|gpu| self.ownership.is_ours(gpu, &resources.gpus[gpu]));
        let they_own = theirs.gpu.is_some_and(|gpu| self.ownership.is_peers(gpu));
        // One GPU reaches all the memory that its process has on it.
        let reaches_all = self.is_same_process && self.is_one_gpu(resources, ours, theirs);
        let exportable = reaches_all || self.is_exportable(resources, ours);
        [
            Side { on_device: ours.is_on_device(), exportable, owns_gpu: we_own, has_layout: ours.layout.is_some() },
            Side {
                on_device: theirs.on_device,
                exportable: reaches_all || theirs.exportable,
                owns_gpu: they_own,
                has_layout: theirs.has_layout,
            },
        ]
    }

    fn is_one_gpu(&self, resources: &Resources, ours: &Located, theirs: RemoteBuffer) -> bool {
        let gpus = ours.gpu().zip(theirs.gpu.and_then(|gpu| self.gpus.get(gpu)));
        gpus.is_some_and(|(ours, theirs)| resources.gpus[ours].gpu.uuid == theirs.uuid)
    }

    #[inline(always)]
    fn cache_key(&self, resources: &Resources, ours: &Located, theirs: RemoteBuffer) -> Option<Key> {
        let (our_gpu, their_gpu) = ours.gpu().zip(theirs.gpu).filter(|_| !theirs.bounced)?;
        let [our_side, their_side] = self.sides(resources, ours, theirs);
        Some([(our_gpu, our_side), (their_gpu, their_side)])
    }

    /// The facts for sending all of `ours` to `theirs`.
    pub(super) fn facts(&mut self, resources: &mut Resources, ours: &Located, theirs: RemoteBuffer) -> Facts {
        let [source, target] = self.sides(resources, ours, theirs);
        let our_gpu = ours.gpu().map(|gpu| &resources.gpus[gpu].gpu);
        let (same_gpu, any_mps, both_mps) = match (our_gpu, theirs.gpu.and_then(|gpu| self.gpus.get(gpu))) {
            (Some(ours), Some(theirs)) => (ours.uuid == theirs.uuid, ours.mps || theirs.mps, ours.mps && theirs.mps),
            _ => (false, false, false),
        };
        let mut failures = match ours.gpu().zip(theirs.gpu).and_then(|pair| self.gpus.trials.get(&pair)) {
            Some(Err(reason)) => Failures::of_all(*reason),
            _ => Failures::default(),
        };
        // A process cannot map its own ring or bounce buffers.
        if self.is_same_process && failures.check(Plan::Ring).is_ok() {
            failures.note(Plan::Ring, Reason::NotExportable);
        }
        if self.is_same_process {
            failures.note(Plan::DeviceBounce, Reason::StreamOrdered);
        }
        // A card would reach only the bounce buffer, which is in host memory.
        if ours.is_bounced() {
            failures.note(Plan::ZeroCopy, Reason::StreamOrdered);
        }
        if ours.gpu().is_some() && ours.layout.as_ref().is_some_and(|layout| !self.suits_scatter_lists(layout)) {
            failures.note(Plan::ZeroCopy, Reason::Scattered);
        } else if let Some(gpu) =
            our_gpu.filter(|_| self.capabilities.needs_registration && self.paths.contains(Path::Gdr))
            && let Some(network) = self.transport.network()
            && let Err(cause) = resources.gdr.check_reach(gpu, network)
        {
            failures.note(Plan::ZeroCopy, self.note(cause));
        }
        // A buffer that is exposed for writing is free only when the writer is done or certainly dead. Under MPS even a
        // dead client's copy may still run.
        let sees_exit = self.transport.local().is_some_and(|local| local.sees_exit());
        Facts {
            len: ours.len(),
            backlog: 0,
            link: self.link,
            allowed: self.paths,
            source,
            target,
            time_sliced: same_gpu && !both_mps && !self.is_same_process && !resources.model.gpu_switch.is_zero(),
            may_push: sees_exit && !any_mps && !resources.settings.pull_only,
            is_bounced: ours.is_bounced() || theirs.bounced,
            is_unmatched: false,
            has_address: false,
            in_place: false,
            failures,
        }
    }

    /// Whether a network card should move the pieces of a device buffer, which takes it a request each.
    fn suits_scatter_lists(&self, layout: &Layout) -> bool {
        let count = layout.pieces().count();
        let is_worth_it = layout.len() / count >= CostModel::SCATTER_PIECE_MIN || !self.paths.contains(Path::Staged);
        // The members of a list have a registration each, and a transfer has only one.
        is_worth_it && count <= Layout::MAX_PIECES && !layout.is_list()
    }

    /// The route by which `buffer` can go without waiting for its receive, if it can.
    ///
    /// Device memory goes eagerly only if it would be staged whichever of the peer's GPUs receives it. The first
    /// message, which finds those out, so takes the same path as the second.
    #[inline(always)]
    pub fn eager_route(&mut self, resources: &mut Resources, buffer: &Located) -> Option<Route> {
        let len = buffer.len();
        if !buffer.is_on_device() {
            return (len <= self.host_eager_limit).then_some(Route::EAGER_HOST);
        }
        if buffer.is_bounced() || len > resources.model.eager_limit {
            return None;
        }
        let key = self.cache_key(resources, buffer, device_buffer_on(self.gpus.recent));
        if self.routes.get(Role::Send, key, len).is_some() {
            return None;
        }
        self.staged_route(resources, buffer)
    }

    #[inline(never)]
    fn staged_route(&mut self, resources: &mut Resources, buffer: &Located) -> Option<Route> {
        let mut gpus: smallvec::SmallVec<[_; 4]> = self.gpus.ids().map(Some).collect();
        if gpus.is_empty() {
            gpus.push(None);
        }
        let mut eager = None;
        for theirs in gpus.into_iter().map(device_buffer_on) {
            // Whether the receive buffer may be written is the receiver's to say.
            let facts = Facts { may_push: true, is_unmatched: true, ..self.facts(resources, buffer, theirs) };
            let route = route::choose(&facts, &resources.model).ok()?;
            if route.plan != Plan::Eager {
                let key = self.cache_key(resources, buffer, theirs);
                self.routes.insert(Role::Send, key, facts.len, route);
                return None;
            }
            warn_of_staging(self, route);
            eager = Some(route);
        }
        eager
    }

    /// Decides how a short send completes without its receive.
    pub fn without_receive(&mut self, resources: &mut Resources, buffer: &Located) -> WithoutReceive {
        let (len, may_stage) = (buffer.len(), self.paths.contains(Path::Staged));
        let usual = if len == 0 { Some(Route::EAGER_HOST) } else { self.eager_route(resources, buffer) };
        if let Some(route) = usual {
            return WithoutReceive::Follow(route);
        }
        match buffer.location {
            Location::Bounced if may_stage => {
                return WithoutReceive::Follow(Route::eager(true, Some(Reason::StreamOrdered)));
            }
            Location::Device { gpu, .. }
                if may_stage
                    && (len > SMALL_COPY_LIMIT
                        || buffer.layout.is_some()
                        || resources.gdr.copier_for(&resources.gpus[gpu].gpu, len).is_ok()) =>
            {
                return WithoutReceive::Follow(Route::eager(true, Some(Reason::NoReceive)));
            }
            _ => {}
        }
        let [to_host, to_device] = [RemoteBuffer::default(), device_buffer_on(None)].map(|theirs| {
            let facts = Facts { may_push: true, ..self.facts(resources, buffer, theirs) };
            route::choose(&facts, &resources.model)
        });
        match if buffer.is_on_device() { (to_device, to_host) } else { (to_host, to_device) } {
            (Ok(_), _) => WithoutReceive::Keep,
            (Err(_), Ok(_)) => WithoutReceive::Wait,
            (Err(reason), Err(_)) => WithoutReceive::Fail(no_path(Some(self), resources, self.id, reason)),
        }
    }
}
