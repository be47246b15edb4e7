//! What sends and receives both work on, and how each of them ends: its message first, and then its request.

use std::mem;

use tracing::level_filters::LevelFilter;

use super::closed_batch::ClosedBatch;
use super::peer::MessagePort;
use super::peers::Peers;
use super::requests::{Outcome, RequestId, Requests, Stage};
use crate::error::{Error, Result};
use crate::gpu::bounce::Bounce;
use crate::log;
use crate::memory::{InFlight, Located};
use crate::path::{AnyMover, Cx, Resources, Staging, TransferState};
use crate::protocol::{Ending, Frame, GpuId, PeerId, Role, Verdict};
use crate::report::Transfer;
use crate::route::Reason;

pub(super) struct Env {
    /// Dropped first, since that waits for copies to and from the requests' and the peers' memory.
    pub resources: Resources,
    pub requests: Requests,
    pub peers: Peers,
    pub closed: ClosedBatch,
    /// Whether the application knows nothing of this context.
    pub is_hidden: bool,
    /// Requests that wait for the steps of their bounce buffers.
    bouncing: Vec<RequestId>,
}

impl Env {
    pub fn new(resources: Resources) -> Self {
        Self {
            resources,
            requests: Requests::default(),
            peers: Peers::default(),
            closed: ClosedBatch::default(),
            is_hidden: false,
            bouncing: Vec::new(),
        }
    }

    /// What a mover needs, for a transfer whose peer is connected.
    #[inline]
    pub fn cx<'a>(&'a mut self, transfer: &'a mut TransferState) -> Cx<'a> {
        Cx { connection: &mut self.peers[transfer.envelope.peer].connection, resources: &mut self.resources, transfer }
    }

    /// What a copy to or from host memory needs, for a transfer whose peer may have gone.
    #[inline]
    pub fn staging<'a>(&'a mut self, transfer: &'a mut TransferState) -> Staging<'a> {
        let connection = self.peers.get_mut(transfer.envelope.peer).map(|peer| &mut peer.connection);
        Staging { transfer, resources: &mut self.resources, connection }
    }

    /// What a state machine needs, for a message whose peer is connected.
    #[inline]
    pub fn port<'a>(&'a mut self, peer: PeerId, role: Role, in_flight: Option<&'a mut InFlight>) -> MessagePort<'a> {
        MessagePort { peer: &mut self.peers[peer], resources: &self.resources, role, in_flight }
    }

    /// Ends a message whose buffer is free: tells the peer, and gives back what the transfer held.
    #[inline(always)]
    pub fn end_message(
        &mut self,
        transfer: &mut TransferState,
        mover: &mut AnyMover,
        verdict: &Verdict<Error>,
    ) -> Outcome {
        debug_assert!(transfer.in_flight.is_free());
        let (to, error) = (transfer.envelope.peer, verdict.outcome.as_ref().err());
        if let Some(peer) = self.peers.get_mut(to) {
            let cx = &mut Cx { transfer, connection: &mut peer.connection, resources: &mut self.resources };
            mover.stop(cx);
            let ending_of = |error: &Error| error.reason().map_or(Ending::Failed, |reason| Ending::NoPath { reason });
            let last_frame = verdict.last_frame(cx.transfer.role, cx.transfer.route, ending_of);
            let has_evicted = cx.transfer.leave(cx.connection);
            if error.is_none() && !cx.connection.is_shut() {
                AnyMover::note_delivery(cx);
            }
            if let Some(Frame::Closed { id, ending }) = last_frame {
                peer.inbox.close(id);
                self.closed.add(&mut self.peers, to, id, ending);
            } else if let Some(frame) = last_frame {
                peer.connection.send(frame);
            }
            // With no cache, the application may free the buffer as soon as the request has finished.
            if has_evicted && self.resources.settings.ipc_cache == 0 {
                self.ping(transfer.id, to, None);
            }
        }
        transfer.end_bounce(error.is_none(), &mut self.resources);
        let (report, len) = (transfer.report(), transfer.cursor.len());
        let is_truncated = transfer.role == Role::Recv && len < report.len();
        let error = error.cloned().or_else(|| is_truncated.then(|| Error::truncated(report, len)));
        if transfer.buffer.came_with_layout() && error.is_none() {
            self.resources.counters.with_layout.add(len);
        }
        Outcome { report: Some(report), error }
    }

    /// Fails a call that has no request yet. If its bounce buffer has a step on a stream, that takes a request after all.
    pub fn refuse(&mut self, role: Role, buffer: Located, error: Error) -> Result<RequestId> {
        if buffer.bounce.is_none() {
            return Err(error);
        }
        let id = self.requests.insert(Some(role), |_| Stage::Moving);
        self.fail(id, buffer, error);
        Ok(id)
    }

    /// Fails a request that has no message.
    pub fn fail(&mut self, id: RequestId, mut buffer: Located, error: Error) {
        if let Some(bounce) = &mut buffer.bounce {
            bounce.end(None);
        }
        self.conclude(id, Outcome { report: None, error: Some(error) }, buffer.bounce);
    }

    /// Finishes a request: now, or once its pings have been answered and the step of `bounce` has passed.
    #[inline(always)]
    pub fn conclude(&mut self, id: RequestId, outcome: Outcome, bounce: Option<Box<Bounce>>) {
        if bounce.is_none() && self.requests[id].pings == 0 {
            return self.finish(id, outcome);
        }
        self.requests[id].stage = Stage::Finishing(outcome, bounce);
        if !self.try_finish(id) {
            self.bouncing.push(id);
        }
    }

    /// Finishes a concluded request if nothing holds it back. Returns false while its bounce buffer does.
    pub fn try_finish(&mut self, id: RequestId) -> bool {
        let Some(request) = self.requests.get_mut(id) else { return true };
        let Stage::Finishing(outcome, bounce) = &mut request.stage else { return true };
        if let Some(step) = bounce {
            // A failed receive may be queued behind a wait that its owner means to cancel next.
            let cannot_wait = step.will_miss() && self.resources.gpus.guards.is_guarded();
            match step.final_outcome() {
                Some(Err(error)) => _ = outcome.error.get_or_insert(error),
                None if !cannot_wait => return false,
                _ => {}
            }
            *bounce = None;
        }
        if request.pings == 0 {
            let outcome = mem::take(outcome);
            self.finish(id, outcome);
        }
        true
    }

    #[inline]
    pub fn is_bouncing(&self) -> bool {
        !self.bouncing.is_empty()
    }

    /// Finishes the requests whose bounce buffers' steps have passed. Returns true if there were any.
    pub fn poll_bounces(&mut self) -> bool {
        let mut bouncing = mem::take(&mut self.bouncing);
        let before = bouncing.len();
        bouncing.retain(|id| !self.try_finish(*id));
        self.bouncing = bouncing;
        self.bouncing.len() < before
    }

    #[inline(always)]
    pub fn finish(&mut self, id: RequestId, outcome: Outcome) {
        let request = &self.requests[id];
        // A kept message was counted when it arrived.
        if let (Some(role), Some(report), None, None) =
            (request.role, &outcome.report, &outcome.error, request.delivery.kept)
        {
            self.count(role, report);
        }
        self.requests.finish(id, outcome);
    }

    #[inline(always)]
    pub fn count(&mut self, role: Role, transfer: &Transfer) {
        let counters = &mut self.resources.counters;
        let totals = if role == Role::Send { &mut counters.sent } else { &mut counters.received };
        totals[transfer.path() as usize].add(transfer.len());
        if let Some(copier) = transfer.copier {
            counters.copied[copier as usize].add(transfer.len());
        }
        counters.fallbacks += u64::from(transfer.reason().is_some_and(Reason::is_failure));
        if LevelFilter::current() == LevelFilter::TRACE && !self.is_hidden {
            trace(role, *transfer);
        }
    }

    /// Holds a request back until the peer has acted on every frame so far, or has gone. With `warm_up`, the peer first
    /// sets itself up for messages with us, and with that GPU of ours.
    pub fn ping(&mut self, id: RequestId, to: PeerId, warm_up: Option<Option<GpuId>>) {
        let (peer, gpu) = (&mut self.peers[to], warm_up.flatten());
        self.requests[id].pings += 1;
        peer.pings.push_back((id, gpu));
        peer.connection.send(Frame::Ping { warm: warm_up.is_some(), gpu });
    }

    /// Makes a request that only [pings](Self::ping) `peers`.
    pub fn ping_all(&mut self, peers: &[PeerId], warm_up: Option<Option<GpuId>>) -> RequestId {
        let id = self.requests.insert(None, |_| Stage::Moving);
        peers.iter().for_each(|peer| self.ping(id, *peer, warm_up));
        self.conclude(id, Outcome::default(), None);
        id
    }

    pub fn on_ping_answered(&mut self, id: RequestId) {
        // A request that has timed out no longer counts its pings.
        if let Some(request) = self.requests.get_mut(id).filter(|request| request.pings > 0) {
            request.pings -= 1;
            self.try_finish(id);
        }
    }
}

/// Logs a message at the trace level. It is apart so that a message that is not traced pays nothing for the fields.
#[cold]
pub(crate) fn trace(role: Role, transfer: Transfer) {
    log::defer(move || {
        tracing::trace!(
            ?role, peer = transfer.peer().serial(), tag = transfer.tag(), bytes = transfer.len(),
            path = %transfer.path(), method = %transfer.method(), reason = transfer.reason().map(Reason::name),
            "transfer"
        );
    });
}
