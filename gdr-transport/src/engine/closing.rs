//! Peers that leave.
//!
//! A peer leaves in three steps, whoever starts them. It *ends*: no more frames, and requests that cannot finish get
//! their errors. Each side *quiesces* once its own copies have drained. Buffers that were exposed are released, and the
//! link is dropped, only when the other side has quiesced or its process has exited.
//!
//! A close comes before those steps, and progress drives it, so nobody has to wait for it. It waits for the bytes of
//! completed sends for as long as the peer lives, and only for a while for transfers that have not begun.

use std::collections::BTreeSet;
use std::mem;
use std::time::{Duration, Instant};

use super::accesses::Addressee;
use super::patience::{Wait, lost_unconfirmed, timed_out};
use super::peer::{Closing, Peer};
use super::peers::{closed, context_closed};
use super::regions::asking;
use super::requests::{Orphan, RequestId};
use super::subscriptions::PeerEvent;
use super::worker::Worker;
use crate::error::{Error, ErrorKind, Result};
use crate::gpu::Device;
use crate::log::{self, log_error};
use crate::path::TransferState;
use crate::protocol::{Frame, PeerId, Role};

/// How long sends wait for their receives before the peer is asked to keep them, which takes its memory and a copy.
const PATIENCE_BEFORE_LEAVING: Duration = Duration::from_secs(1);

impl Worker {
    /// The transfers that need a peer's link, found without a look at those of other peers. One may come twice.
    fn transfers_with(&self, peer: PeerId) -> impl Iterator<Item = &TransferState> {
        let copying = self.env.resources.gpus.iter().flat_map(Device::tokens).map(|token| token.transfer);
        let transfer = |id| self.sends.transfer(id).or_else(|| self.receives.transfer_on_link(id));
        let named = self.env.peers[peer].requests().chain(copying).filter_map(transfer);
        named.filter(move |transfer| transfer.envelope.peer == peer)
    }

    fn requests_with(&self, peer: PeerId) -> BTreeSet<RequestId> {
        self.transfers_with(peer).map(|transfer| transfer.id).collect()
    }

    /// Whether anybody would miss the transfer if it were given up. The receiver would miss a dropped send that
    /// has matched.
    fn is_wanted(&self, transfer: &TransferState) -> bool {
        !self.env.requests.is_orphan(transfer.id)
            || (transfer.role == Role::Send && !self.sends.is_cancelling(transfer.id))
    }

    /// Marks the context as closed. Returns the peers that are connected, and those that were lost with messages that
    /// no close has reported yet.
    pub fn close_context(&mut self) -> Vec<PeerId> {
        self.env.peers.is_closed = true;
        self.subscriptions.wake_all(&mut self.env.requests);
        self.env.peers.ids().into_iter().chain(self.undelivered.iter().filter_map(Error::peer)).collect()
    }

    /// The next event of a subscription. There is no more to wait for once a closed context's last peer has ended.
    pub fn next_peer_event(&mut self, key: usize) -> Option<Result<PeerEvent>> {
        let peers = &mut self.env.peers;
        let is_over = peers.is_closed && peers.iter_mut().all(|peer| peer.has_ended());
        self.subscriptions.all[key].next().or_else(|| is_over.then(|| Err(context_closed())))
    }

    pub fn begin_close(&mut self, id: PeerId, has_caller: bool) {
        let (peers, mut is_awaited) = (&mut self.env.peers, has_caller);
        peers.records.entry(id).and_modify(|record| record.is_closed_here = true);
        if let Some(peer) = peers.get_mut(id) {
            let closing =
                peer.closing.get_or_insert_with(|| Closing { wait: Wait::new(), has_caller, lingering_since: None });
            closing.has_caller |= has_caller;
            is_awaited = closing.has_caller;
            peers.poll_set.activate(id);
        }
        if peers.live(id).is_err() {
            self.receives.forget_messages(&mut self.env, id, true);
        }
        if !is_awaited {
            self.undelivered.extract_if(.., |error| error.peer() == Some(id)).for_each(log_error);
        }
    }

    /// Whether a call that closes the peer may return. Past `GDRT_CLOSE_TIMEOUT` it leaves behind the requests whose
    /// buffers the peer may still touch, but never a copy of our own.
    pub fn has_closed(&mut self, id: PeerId) -> bool {
        let Some(peer) = self.env.peers.get_mut(id) else { return true };
        let bound = self.env.resources.settings.close_timeout;
        let is_over = |closing: &Closing| closing.lingering_since.is_none() && closing.wait.is_past(bound);
        peer.is_quiesced_here && peer.closing.as_ref().is_some_and(is_over)
    }

    /// Says goodbye to a peer that we are closing, once there is nothing more to wait for. Returns true if it has.
    pub fn advance_close(&mut self, id: PeerId) -> bool {
        let settings = &self.env.resources.settings;
        let (bound, patience) = (settings.close_timeout, settings.close_patience());
        let Ok(peer) = self.env.peers.live(id) else { return false };
        // The link needs room for the goodbye, too.
        let (is_flushed, name) = (peer.is_flushed() && peer.connection.transport.has_room(0), peer.name);
        let Some(Closing { wait, .. }) = &peer.closing else { return false };
        let (is_past_bound, is_impatient) = (wait.is_past(bound), self.is_exiting || wait.is_past(Some(patience)));
        let is_time_to_leave = wait.is_past(Some(PATIENCE_BEFORE_LEAVING));
        if !is_past_bound && !is_flushed {
            self.remark_on_close(id);
            return false;
        }
        if !is_past_bound && is_time_to_leave && self.waits_to_leave(id) {
            self.remark_on_close(id);
            return false;
        }
        if !is_past_bound && self.transfers_with(id).any(|it| !is_impatient || it.in_flight.is_copying()) {
            return false;
        }
        if !is_past_bound && !is_impatient && asking::is_unanswered(&mut self.env, id) {
            return false;
        }
        if !is_flushed {
            self.report_undelivered(id, timed_out(name));
        } else if self.is_exiting {
            self.log_unfinished_sends(id);
        } else if self.transfers_with(id).any(|transfer| self.is_wanted(transfer)) {
            let verb = if bound.is_some() { "raise" } else { "set" };
            let text = format!(
                "transfers with {name} were given up, since they had not finished {patience:?} into the close; wait for \
                 them first, or {verb} GDRT_CLOSE_TIMEOUT"
            );
            self.report_undelivered(id, name.error(ErrorKind::Timeout, text));
        }
        self.say_goodbye(id);
        true
    }

    /// Whether a close that [leaves its messages](Self::leaves_messages) has sends that the peer can still receive. It
    /// asks the peer to keep those that have no receive.
    fn waits_to_leave(&mut self, id: PeerId) -> bool {
        if !self.leaves_messages || !self.transfers_with(id).any(|it| it.role == Role::Send && self.is_wanted(it)) {
            return false;
        }
        let peer = &mut self.env.peers[id];
        if !mem::replace(&mut peer.knows_we_leave, true) {
            peer.connection.send(Frame::Leaving);
        }
        !peer.is_leaving
    }

    fn remark_on_close(&mut self, id: PeerId) {
        if let Peer { closing: Some(closing), name, .. } = &mut self.env.peers[id]
            && !self.is_exiting
        {
            closing.wait.remark("a close", name);
        }
    }

    /// Keeps `error` for the close that is to come or is waiting, and else logs it.
    fn report_undelivered(&mut self, id: PeerId, error: Error) {
        let has_room = self.undelivered.len() < self.env.resources.settings.max_peers;
        let is_awaited = match &self.env.peers[id].closing {
            Some(closing) => closing.has_caller,
            None => !self.is_exiting && !self.env.is_hidden && has_room,
        };
        if is_awaited {
            self.undelivered.push(error);
        } else if !self.env.is_hidden {
            log_error(error);
        }
    }

    fn say_goodbye(&mut self, id: PeerId) {
        let Peer { connection, closing, name, .. } = &mut self.env.peers[id];
        let error = closed(*name);
        // CUDA calls it undefined to free memory that a peer still maps, and the application may be about to.
        if let Some(closing) =
            closing.as_mut().filter(|_| connection.has_shared_memory() || !connection.capabilities.is_local)
        {
            closing.lingering_since = Some(Instant::now());
        }
        for request in self.requests_with(id) {
            self.sends.cancel(&mut self.env, request, error.clone());
        }
        self.env.peers[id].connection.send(Frame::Goodbye);
        self.end_peer(id, error);
    }

    #[cold]
    pub fn on_goodbye(&mut self, from: PeerId) {
        let name = self.env.peers[from].name;
        self.end_peer(from, name.error(ErrorKind::Closed, format_args!("{name} closed its endpoint")));
    }

    #[cold]
    pub fn lose_peer(&mut self, id: PeerId, cause: &Error) {
        let Peer { connection, closing, name, .. } = &self.env.peers[id];
        let (is_closing, lacks_messages, name) = (closing.is_some(), !connection.transport.has_delivered(), *name);
        let error = name.error(cause.kind(), format_args!("lost {name}: {cause}"));
        if !self.env.is_hidden {
            let error = error.clone();
            log::warn!("{error}");
        }
        self.env.peers.records.entry(id).and_modify(|record| record.lacks_messages = lacks_messages);
        if lacks_messages || (is_closing && self.transfers_with(id).any(|it| self.sends.is_undecided(it.id))) {
            self.report_undelivered(
                id,
                name.error(error.kind(), format_args!("messages may not have arrived: {error}")),
            );
        }
        self.end_peer(id, error.clone());
        if is_closing {
            self.receives.fail_posted(&mut self.env, None, &error);
        } else {
            self.receives.report_loss(&mut self.env, error);
        }
    }

    fn end_peer(&mut self, id: PeerId, error: Error) {
        let logged = error.clone();
        log::debug!(peer = id.serial(), error = %logged, "disconnected");
        if self.env.peers.record(id).is_ok_and(|record| record.is_published) {
            self.subscriptions.publish(&PeerEvent::of_end(id, &error), &mut self.env.requests);
        } else {
            // This may be the last peer of a context that is closing.
            self.subscriptions.wake_all(&mut self.env.requests);
        }
        let requests = self.requests_with(id);
        let Self { env, sends, receives, .. } = self;
        if let Some(Addressee::Put(admitted)) = env.peers[id].addressee.take() {
            env.peers[id].incoming_accesses.on_served(&admitted);
        }
        env.peers[id].connection.shut();
        env.peers.records.entry(id).and_modify(|record| record.ended = Some(error.clone()));
        receives.fail_posted(env, Some(id), &error);
        for request in requests {
            sends.on_peer_end(env, request, &error);
            receives.on_peer_end(env, request, &error);
        }
        asking::on_peer_end((env, sends, receives), id, &error);
        for (request, _) in mem::take(&mut env.peers[id].pings) {
            // A path that failed just before the peer was lost has failed because of that.
            if let Some(outcome) = env.requests.get_mut(request).and_then(|request| request.outcome_mut())
                && outcome.error.as_ref().is_some_and(|earlier| earlier.kind() == ErrorKind::NoPath)
                && error.kind() == ErrorKind::PeerLost
            {
                outcome.error = Some(error.clone());
            }
            env.on_ping_answered(request);
        }
        let is_closed_here = env.peers[id].closing.is_some();
        receives.forget_messages(env, id, is_closed_here);
    }

    /// Whether a link that we have said goodbye on may go. It says so if messages are lost with it.
    fn has_lingered(&mut self, id: PeerId) -> bool {
        let Peer { closing: Some(closing), connection, name, .. } = &mut self.env.peers[id] else { return true };
        let (Some(since), settings) = (closing.lingering_since, &self.env.resources.settings) else { return true };
        let (has_drained, has_delivered) = (connection.transport.has_drained(), connection.transport.has_delivered());
        let is_impatient = has_delivered && since.elapsed() >= settings.close_patience();
        if !(has_drained || is_impatient || closing.wait.is_past(settings.close_timeout)) {
            if !has_delivered {
                self.remark_on_close(id);
            }
            return false;
        }
        closing.lingering_since = None;
        self.env.requests.has_news = true;
        if !has_delivered {
            let error = if has_drained { lost_unconfirmed(*name) } else { timed_out(*name) };
            self.report_undelivered(id, error);
        }
        true
    }

    /// Takes a peer that has ended as far towards its departure as is safe now. Returns true if it has departed.
    pub fn wind_down(&mut self, id: PeerId) -> bool {
        self.sends.take_back_pieces(&mut self.env, id);
        if self.transfers_with(id).any(|transfer| transfer.in_flight.is_copying()) {
            self.has_lingered(id);
            return false;
        }
        let peer = &mut self.env.peers[id];
        peer.connection.quiesce(&mut self.env.resources);
        self.env.requests.has_news |= !mem::replace(&mut peer.is_quiesced_here, true);
        if !self.has_lingered(id) {
            return false;
        }
        let exposed = self.requests_with(id);
        if !exposed.is_empty() && !self.env.peers[id].connection.transport.peer_has_quiesced() {
            self.remark_on_close(id);
            return false;
        }
        let Self { env, sends, receives, .. } = self;
        for request in exposed {
            sends.on_peer_quiesced(env, request);
            receives.on_peer_quiesced(env, request);
        }
        // A put may still be on its way from a bounce buffer into its region.
        if !env.peers[id].incoming_accesses.is_idle() {
            return false;
        }
        env.peers.remove(id).connection.depart(&mut env.resources);
        receives.forget_if_unreachable(env, id);
        env.requests.has_news = true;
        true
    }

    /// The peers that an exit has to wait for.
    pub fn undelivered_peers(&mut self) -> Vec<PeerId> {
        let is_awaited = |peer: &&mut Peer| {
            let (is_closing, lacks_messages) = (peer.closing.is_some(), !peer.connection.transport.has_delivered());
            if peer.has_ended() { is_closing && lacks_messages } else { is_closing || lacks_messages }
        };
        self.env.peers.iter_mut().filter(is_awaited).map(|peer| peer.id()).collect()
    }

    /// How many of the program's sends to a peer would be cut off by an exit now.
    pub fn unfinished_sends(&self, to: PeerId) -> usize {
        let is_unfinished = |id: &RequestId| self.sends.is_left_unfinished(*id);
        if self.env.is_hidden { 0 } else { self.requests_with(to).into_iter().filter(is_unfinished).count() }
    }

    /// Says that an exit leaves sends to a peer behind, if it does.
    pub fn log_unfinished_sends(&self, to: PeerId) {
        let (count, name) = (self.unfinished_sends(to), self.env.peers[to].name);
        if count > 0 {
            log_error(format_args!(
                "the process exited with {count} of its sends to {name} unfinished, and an exit does not deliver \
                 those; wait for each send first"
            ));
        }
    }

    /// Has the peer send a frame, if its link learns only from those what it has received.
    pub fn ask_for_confirmation(&mut self, from: PeerId) {
        if self.env.peers.live(from).is_ok_and(|peer| peer.connection.capabilities.confirms_by_frames) {
            let ping = self.env.ping_all(&[from], None);
            self.env.requests.orphan(ping, Orphan { _memory: None, owner: None });
        }
    }
}

impl Drop for Worker {
    /// A close that has passed its bound can leave memory of ours exposed to a stopped peer. That must never be freed.
    fn drop(&mut self) {
        if self.env.peers.ids().into_iter().any(|id| self.transfers_with(id).any(|it| it.in_flight.is_exposed())) {
            mem::forget(mem::take(&mut self.env.requests));
        }
    }
}
