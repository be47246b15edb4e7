//! One end of a channel, as its handle, its opening and the proxy share it. Nothing here calls the CUDA driver.

use std::sync::{Arc, OnceLock};
use std::thread::Thread;

use parking_lot::Mutex;
use tracing::level_filters::LevelFilter;

use super::Core;
use crate::cuda::{FreeGuard, StepCount, spawn_cleanup};
use crate::engine::{PeerName, trace};
use crate::error::{Error, ErrorKind, Result};
use crate::gpu::bounce::{HealthWatch, cannot_copy};
use crate::gpu::mailbox::{Control, Side};
use crate::protocol::{PeerId, Role};
use crate::report::{Counters, Transfer};
use crate::route::{Link, Path, Reason, Route};

pub(super) struct End {
    pub side: Side,
    pub peer: PeerName,
    pub tag: u64,
    pub len: usize,
    pub has_layout: bool,
    /// The proxy's own name for the peer. It is set only if the end [is proxied](Self::is_proxied).
    pub remote_peer: OnceLock<PeerId>,
    /// The messages of all of the context's channels, including those that are gone.
    pub totals: Arc<Mutex<Counters>>,
    pub state: Mutex<State>,
    pub proxy: Thread,
}

#[derive(Default)]
pub(super) struct State {
    /// The mailbox's control. `None` until the ends have matched.
    pub control: Option<Control>,
    /// Which way the steps go. `None` until the ends have matched.
    pub report: Option<Transfer>,
    /// What the driver or the system said when `gdr` was tried and failed.
    pub fallback_detail: Option<String>,
    pub is_opening: bool,
    /// Why no more messages will come or go.
    pub cause: Option<Error>,
    pub is_closed_here: bool,
    /// The driver has refused a call that a step needed.
    pub is_refused: bool,
    /// The proxy is to say goodbye, once it has passed on the step that is in the mailbox.
    pub is_leaving: bool,
    /// That step is not to be waited for: nobody will take it, or the close has run out of time.
    pub drops_unsent: bool,
    /// Why a step that had completed was lost, until a close or an exit has reported it.
    pub loss: Option<Error>,
    /// The process is exiting, so the proxy drops the steps that come.
    pub discards: bool,
    pub has_left: bool,
    /// No handle, step or graph has the channel any more.
    pub is_dropped: bool,
    /// The ticket of the last step that was started outside a graph.
    pub started: u64,
    /// The ticket of the step that a step on another stream waits for.
    pub awaited: Option<u64>,
    pub queued: Option<QueuedSteps>,
    pub graphs: usize,
    /// How many steps are in the totals.
    counted: u64,
}

/// What has to last until the steps that were started have passed.
pub(super) struct QueuedSteps {
    pub watch: HealthWatch,
    pub _keep_alive: KeepAlive,
    pub _free_guard: FreeGuard,
}

/// Keeps a channel alive for a stream or a graph. Any thread may drop it.
pub(super) struct KeepAlive {
    core: Option<Arc<Core>>,
    is_for_graph: bool,
}

impl KeepAlive {
    pub fn for_stream(core: &Arc<Core>) -> Self {
        Self { core: Some(Arc::clone(core)), is_for_graph: false }
    }

    pub fn for_graph(core: &Arc<Core>) -> Self {
        core.end.state.lock().graphs += 1;
        core.end.proxy.unpark();
        Self { core: Some(Arc::clone(core)), is_for_graph: true }
    }
}

impl Drop for KeepAlive {
    fn drop(&mut self) {
        let core = self.core.take().expect("dropped once");
        if self.is_for_graph {
            core.end.state.lock().graphs -= 1;
        }
        if let Some(core) = Arc::into_inner(core) {
            spawn_cleanup(|| drop(core));
        }
    }
}

impl End {
    /// What messages call it. The program does not know the tags of a halo.
    pub fn name(&self) -> String {
        match super::halo::axis_of(self.tag) {
            Some(axis) => format!("the channel of a halo's face on axis {axis}"),
            None => format!("the channel with tag {}", self.tag),
        }
    }

    /// Whether the proxy is the mailbox's other side, rather than the peer's stream.
    pub fn is_proxied(&self) -> bool {
        self.remote_peer.get().is_some()
    }

    /// Notes that nothing more will come or go, and lets waiting steps through.
    pub fn fail(&self, cause: &Error) {
        let mut state = self.state.lock();
        state.cause.get_or_insert_with(|| self.explain(cause));
        state.control.iter().for_each(Control::release);
    }

    /// Closes the end, since a step could not be put on its stream whole. The earlier steps still run or miss, and keep
    /// the buffer until then.
    pub fn refuse(&self, cause: &Error) {
        let mut state = self.state.lock();
        state.is_refused = true;
        state.is_leaving = true;
        state.cause = Some(cause.clone());
        state.control.iter().for_each(Control::release);
        self.proxy.unpark();
    }

    /// Rewords an error of the proxy's, which names peers by numbers that the application has never seen.
    pub fn explain(&self, cause: &Error) -> Error {
        let (name, peer, kind) = (self.name(), self.peer, cause.kind());
        let error = match kind {
            _ if cause.peer().is_none_or(|named| named == peer.id) => cause.clone(),
            ErrorKind::Closed => self.closed_by_peer(),
            ErrorKind::PeerLost => Error::new(kind, format_args!("lost {peer}, and with it {name}")),
            _ if let Some(reason) = cause.reason() => {
                Error::no_path(reason, format_args!("no path can carry {name} to {peer}: {reason}"))
            }
            _ => Error::new(kind, format_args!("{name} to {peer} failed in its proxy: {cause}")),
        };
        error.about(peer.id)
    }

    pub fn closed_by_peer(&self) -> Error {
        let (name, peer) = (self.name(), self.peer);
        Error::new(ErrorKind::Closed, format_args!("{peer} closed {name}")).about(peer.id)
    }

    /// The number of steps that have moved their message, unless one has missed.
    pub fn steps(&self, state: &State) -> Result<u64> {
        match &state.control {
            // A peer on this host releases the mailbox itself, before its goodbye is heard.
            Some(control) if state.is_refused || control.has_missed(self.side) => {
                Err(state.cause.clone().unwrap_or_else(|| self.closed_by_peer()))
            }
            Some(control) => Ok(control.steps(self.side)),
            None => Ok(0),
        }
    }

    /// Brings the context's counters and the trace up to date with this end's steps. No CPU takes part in a step, so
    /// messages are counted afterwards, from the number of steps that the kernel keeps.
    pub fn count_steps(&self) {
        let mut state = self.state.lock();
        let Some((control, report)) = state.control.as_ref().zip(state.report) else { return };
        let steps = control.steps(self.side).saturating_sub(state.counted);
        if steps == 0 {
            return;
        }
        state.counted += steps;
        self.add_to_totals(&report, steps);
        drop(state);
        self.trace_steps(report, steps);
    }

    /// Notes the route of the step that the proxy has just carried, after `earlier` others.
    pub fn note_route(&self, route: Route, earlier: u64) {
        let mut state = self.state.lock();
        let Some(old) = state.report.filter(|report| report.route != route) else { return };
        let new = *state.report.insert(Transfer { route, ..old });
        // A send step may have been counted while it lay in the mailbox. The totals wrap, so that can be taken back.
        let (uncounted, miscounted) = (earlier.saturating_sub(state.counted), state.counted.saturating_sub(earlier));
        state.counted += uncounted;
        self.add_to_totals(&old, uncounted.wrapping_sub(miscounted));
        self.add_to_totals(&new, miscounted);
        drop(state);
        self.trace_steps(old, uncounted);
    }

    fn trace_steps(&self, report: Transfer, steps: u64) {
        if is_tracing() {
            let role = if self.side == Side::Sending { Role::Send } else { Role::Recv };
            (0..steps).for_each(|_| trace(role, report));
        }
    }

    /// A line for `explain`, if the end is open over `rdma`, where each side chooses its own path.
    pub fn describe(&self) -> Option<String> {
        let state = self.state.lock();
        let report = state.report.filter(|report| report.link == Link::Rdma && !state.is_leaving)?;
        let verb = if self.side == Side::Sending { "sends" } else { "receives" };
        let detail = state.fallback_detail.as_ref().map(|detail| format!(" ({detail})")).unwrap_or_default();
        let remedy = report.reason().and_then(Reason::remedy).map(|remedy| format!("; {remedy}")).unwrap_or_default();
        Some(format!("{} {verb} {report}{detail}{remedy}", self.name()))
    }

    fn add_to_totals(&self, report: &Transfer, steps: u64) {
        let (totals, bytes) = (&mut *self.totals.lock(), steps.wrapping_mul(self.len as u64));
        let by_path = if self.side == Side::Sending { &mut totals.sent } else { &mut totals.received };
        by_path[report.path() as usize].add_many(steps, bytes);
        if self.has_layout {
            totals.with_layout.add_many(steps, bytes);
        }
        if report.path() == Path::Staged {
            totals.staged_bytes = totals.staged_bytes.wrapping_add(bytes);
        }
        if report.reason().is_some_and(Reason::is_failure) {
            totals.fallbacks = totals.fallbacks.wrapping_add(steps);
        }
    }

    /// An error if a step started now would be sure to miss, or its message to be lost.
    pub fn check_usable(&self, state: &State) -> Result<()> {
        self.steps(state)?;
        let has_mail = self.side == Side::Receiving && state.control.as_ref().is_some_and(Control::is_full);
        match &state.cause {
            Some(cause) if state.is_closed_here || !has_mail => Err(cause.clone()),
            _ => Ok(()),
        }
    }

    /// Has the proxy tell the last step's stream when the steps before that one have passed. False if they have.
    pub fn watch_earlier_steps(&self) -> bool {
        let mut state = self.state.lock();
        let earlier = state.started - 1;
        if state.control.as_ref().is_none_or(|control| control.has_passed(self.side, earlier)) {
            return false;
        }
        state.awaited = Some(earlier);
        self.proxy.unpark();
        true
    }

    /// Lets go of what was kept for steps that have passed. True if none is left.
    pub fn retire(&self) -> bool {
        let mut state = self.state.lock();
        if let Some(error) = state.queued.as_ref().and_then(|queued| queued.watch.failure()) {
            // The CUDA context has failed and runs no more steps, so the end closes.
            state.is_leaving = true;
            state.cause = Some(cannot_copy(error));
            state.control.iter().for_each(|control| control.abandon(self.side));
            self.proxy.unpark();
        }
        let has_passed = |ticket| state.control.as_ref().is_none_or(|control| control.has_passed(self.side, ticket));
        let is_idle = has_passed(state.started);
        if state.awaited.is_some_and(has_passed) {
            state.control.iter().for_each(|control| control.let_other_stream_go_on(self.side));
            state.awaited = None;
        }
        // Under the lock, so that whoever finds none left also finds the channel let go.
        if is_idle {
            state.queued = None;
        }
        state.queued.is_none()
    }

    /// Whether the proxy has yet to pass on what the stream has sent.
    pub fn has_unsent(&self) -> bool {
        self.holds_unsent(&self.state.lock())
    }

    fn holds_unsent(&self, state: &State) -> bool {
        let is_sent_by_proxy = self.side == Side::Sending && self.is_proxied();
        is_sent_by_proxy
            && !state.drops_unsent
            && !state.has_left
            && state.control.as_ref().is_some_and(Control::is_full)
    }

    pub fn owes_goodbye(&self) -> bool {
        let state = self.state.lock();
        state.is_leaving && !state.has_left
    }

    /// Notes that the peer takes no more steps, because of `cause`.
    pub fn drop_unsent(&self, cause: &Error) {
        let mut state = self.state.lock();
        if self.holds_unsent(&state) && cause.kind() != ErrorKind::Closed {
            let text = format_args!("a step may not have arrived: {}", self.explain(cause));
            state.loss = Some(Error::new(cause.kind(), text).about(self.peer.id));
        }
        state.drops_unsent = true;
    }

    /// Refuses later steps. A receiving end leaves at once, which lets its waiting steps through.
    pub fn close_here(&self) {
        let mut state = self.state.lock();
        state.is_closed_here = true;
        let text = format_args!("{} to {} has been closed", self.name(), self.peer);
        state.cause.get_or_insert_with(|| Error::new(ErrorKind::Closed, text).about(self.peer.id));
        drop(state);
        if self.side == Side::Receiving {
            self.leave();
        }
    }

    /// Lets waiting steps through, and has the proxy say goodbye.
    pub fn leave(&self) {
        let mut state = self.state.lock();
        state.is_leaving = true;
        state.control.iter().for_each(Control::release);
        self.proxy.unpark();
    }
}

impl StepCount for End {
    fn outstanding(&self) -> u64 {
        let state = self.state.lock();
        state.control.as_ref().map_or(0, |control| control.outstanding(self.side, state.started))
    }
}

pub(super) fn is_tracing() -> bool {
    LevelFilter::current() == LevelFilter::TRACE
}
