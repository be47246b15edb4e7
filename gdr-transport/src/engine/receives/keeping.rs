//! How a message comes to be [kept](super::kept), and stands among the waiting ones again in its old place.

use std::mem;
use std::sync::Arc;
use std::time::Duration;

use super::kept::{Kept, leaves_no_message};
use super::matching::{Announced, Arrival, Message, Receive, Receives};
use super::put_backs::PutBack;
use super::recv::Source;
use crate::engine::env::Env;
use crate::engine::peer::{Open, Place};
use crate::engine::requests::{KeptId, Orphan, Outcome, RequestId, Stage};
use crate::error::{Error, ErrorKind, Result};
use crate::gpu::scratch::Scratch;
use crate::layout::View;
use crate::memory::{BufferRef, CudaContexts, KeepAlive, Located, copy_to_host};
use crate::os::{Span, check_memory};
use crate::path::Resources;
use crate::protocol::{Envelope, Fate, PeerId, RecvState, Role, UnexpectedKey, Verdict};
use crate::report::Transfer;
use crate::route::{Path, Route};

/// Well below the rate of any copy within a process, in bytes a second.
const SLOWEST_COPY: f64 = 200e6;
/// Well above what it takes to start such a copy and see it end.
const COPY_LATENCY: Duration = Duration::from_millis(10);
/// How many bytes a context keeps, at most, so that their senders can exit.
const MOST_KEPT_FOR_EXITS: usize = 4 << 30;

impl Receives {
    /// The message of the receive `id`, if it has one that the application may still want.
    pub fn message_to_keep(&self, env: &Env, id: RequestId) -> Option<Transfer> {
        let (report, error) = match (&env.requests[id].stage, self.matched.get(id)) {
            (Stage::Finishing(outcome, _) | Stage::Done(outcome), _) => (outcome.report?, outcome.error.as_ref()),
            (_, Some(recv)) => match &recv.state {
                RecvState::Draining(Verdict { outcome, .. }) => (recv.transfer.report(), outcome.as_ref().err()),
                _ => (recv.transfer.report(), None),
            },
            _ => return None,
        };
        (is_wanted(env, report.peer()) && !error.is_some_and(leaves_no_message)).then_some(report)
    }

    /// Keeps the [message](Self::message_to_keep) of a dropped receive in its buffer, `target`, which `memory` owns.
    pub fn keep_in_place(&mut self, env: &mut Env, id: RequestId, report: Transfer, target: &View, memory: KeepAlive) {
        let request = &env.requests[id];
        let gpu = self.matched.get(id).map_or(request.delivery.gpu, |recv| recv.transfer.buffer.gpu());
        let kept = self.kept.insert(Kept::new(report, request.delivery.arrival, target, gpu, Some(memory)));
        match &request.stage {
            Stage::Finishing(outcome, Some(bounce)) if request.delivery.is_bounced => {
                self.kept[kept].arrive(outcome, Some(bounce.bytes()));
            }
            Stage::Finishing(outcome, _) | Stage::Done(outcome) => self.kept[kept].arrive(outcome, None),
            _ => {
                self.matched[id].fills = Some(kept);
                self.matched[id].transfer.wants_host_copy = true;
            }
        }
        self.offer(env, kept);
    }

    /// Gives the [message](Self::message_to_keep) of a dropped receive its place again, ahead of its bytes. Those follow
    /// in [`end_put_back`](Self::end_put_back), and other receives leave `buffer` alone until then.
    pub fn begin_put_back(&mut self, env: &mut Env, id: RequestId, buffer: &View) {
        if self.put_backs.all.iter().any(|it| it.id == id) {
            return;
        }
        self.give_back(env, id, Error::cancelled());
        self.cancel(env, id, Error::cancelled());
        let (message, arrival) = (self.message_to_keep(env, id), env.requests[id].delivery.arrival);
        let (is_overwritten, posted) = self.put_backs.remove_sharer(&env.requests, id, message.is_some());
        let kept = message.map(|report| self.kept.insert(Kept::new(report, arrival, &View::default(), None, None)));
        self.put_backs.all.push(PutBack { id, buffer: buffer.clone(), kept, is_overwritten, gate: Arc::default() });
        for id in posted {
            let Stage::Posted(key) = env.requests[id].stage else { continue };
            let on_host = self.matcher.receive_mut(key).host.take();
            self.put_backs.hold_back(self.buffers.insert(id, || on_host.expect("it has no other buffer").into()));
        }
        if let Some(kept) = kept {
            self.offer(env, kept);
        }
    }

    /// Ends the put-back of a receive that is done. `copy` has the bytes of its message, if it has received one.
    pub fn end_put_back(&mut self, env: &mut Env, id: RequestId, copy: Option<Result<Scratch>>) {
        let at = self.put_backs.all.iter().position(|it| it.id == id).expect("it has begun");
        let PutBack { kept, is_overwritten, .. } = self.put_backs.all.swap_remove(at);
        let Some((kept_id, kept)) = kept.and_then(|id| Some((id, self.kept.get_mut(id)?))) else { return };
        kept.arrive(env.requests[id].outcome_mut().expect("it is done"), None);
        if kept.has_bytes() {
            let text = "the message was lost: its receive was cancelled after another had run into the same buffer; \
                        give each running receive a buffer of its own";
            let overwritten = || Err(Error::new(ErrorKind::InvalidArgument, text));
            kept.move_to(if is_overwritten { overwritten() } else { copy.unwrap_or_else(|| Err(Error::cancelled())) });
        }
        if kept.is_gone() && kept.place.is_some() {
            self.discard_kept(env, kept_id);
        }
    }

    /// Whether the receive `id` has matched a message whose put-back has not ended.
    pub(super) fn awaits_put_back(&self, env: &Env, id: RequestId) -> bool {
        env.requests[id].delivery.kept.is_some_and(|kept| self.put_backs.all.iter().any(|it| it.kept == Some(kept)))
    }

    /// Gives a kept message to the oldest receive that takes it, or else its place among the waiting ones.
    fn offer(&mut self, env: &mut Env, kept: KeptId) {
        let Kept { report: Transfer { envelope, .. }, arrival: ticket, .. } = self.kept[kept];
        self.post_blocked(env);
        if let Some(key) = self.matcher.find_receive(&envelope) {
            let receive = self.unpost(env, key);
            return self.deliver(env, receive, Message { envelope, ticket, arrival: Arrival::Kept(kept) });
        }
        self.kept[kept].place = Some(self.matcher.restore(ticket, envelope, Arrival::Kept(kept)));
        self.probes.wake_for(&mut env.requests, &envelope);
        self.forget_if_unreachable(env, envelope.peer);
        env.requests.has_news = true;
    }

    /// Ends a receive that has matched a kept message with `error`, and offers that again.
    pub fn give_back(&mut self, env: &mut Env, id: RequestId, error: Error) {
        let Some(kept) = env.requests[id].delivery.kept.take() else { return };
        if let Some(outcome) = env.requests[id].outcome_mut() {
            outcome.error = Some(error.clone());
        }
        if let Some(recv) = self.matched.get_mut(id) {
            self.kept[kept].was_cut_off |= recv.transfer.cursor.moved() > 0;
            recv.state = RecvState::Draining(Verdict { outcome: Err(error), unreported: None });
            self.settle(env, id);
        }
        if is_wanted(env, self.kept[kept].report.peer()) && !self.kept[kept].is_gone() {
            self.offer(env, kept);
        } else {
            self.discard_kept(env, kept);
        }
    }

    /// Notes how the receive that fills `kept` has ended, unless the message has been discarded meanwhile.
    pub(super) fn on_kept_arrived(&mut self, env: &mut Env, id: KeptId, outcome: &Outcome, bounced: Option<Span>) {
        let Some(kept) = self.kept.get_mut(id) else { return };
        kept.arrive(outcome, bounced);
        if kept.is_gone() && kept.place.is_some() {
            self.discard_kept(env, id);
        }
    }

    pub fn discard_kept(&mut self, env: &mut Env, id: KeptId) {
        let Kept { report, place, is_paid, .. } = self.kept.remove(id).expect("the message is kept");
        if let Some(key) = place {
            self.matcher.take_message(key);
        }
        if let Some(peer) = env.peers.get_mut(report.peer()).filter(|_| is_paid) {
            peer.return_credit(report.len());
        }
    }

    /// Discards every kept message that no receive has matched.
    pub fn discard_all_kept(&mut self, env: &mut Env) {
        let waiting: Vec<KeptId> =
            self.kept.iter().filter(|(_, kept)| kept.place.is_some()).map(|(id, _)| id).collect();
        waiting.into_iter().for_each(|id| self.discard_kept(env, id));
    }

    /// How long a poll of this receive is to wait for its copy, if the receive before it was dropped in the middle of
    /// the same copy. A loop that drops its receives sooner than a copy takes would otherwise never get the message.
    #[inline]
    pub fn patience_for_kept(&mut self, id: RequestId) -> Option<Duration> {
        let recv = self.matched.get(id).filter(|recv| recv.transfer.cursor.moved() > 0)?;
        let Source::Kept(kept) = recv.source else { return None };
        let copy_time = Duration::from_secs_f64(recv.transfer.cursor.len() as f64 / SLOWEST_COPY);
        mem::take(&mut self.kept.get_mut(kept)?.was_cut_off).then_some(COPY_LATENCY + copy_time)
    }

    /// Receives a short message that has no receive into memory of our own, by a path that is allowed.
    pub(super) fn on_keep(&mut self, env: &mut Env, (from, message): Open, len: usize) -> Result<()> {
        env.peers[from].owed.admit(len)?;
        let kept = match env.peers[from].inbox.get(message) {
            Some(Place::Unexpected(key)) if self.matcher.envelope(key).len == len => {
                self.keep_unexpected(env, key, true)
            }
            _ => None,
        };
        if kept.is_none() {
            env.peers[from].return_credit(len);
        }
        Ok(())
    }

    /// Receives the messages that have no receive into memory of our own, as far as [`MOST_KEPT_FOR_EXITS`] reaches,
    /// since their sender waits for that to exit.
    pub fn on_leaving(&mut self, env: &mut Env, from: PeerId) {
        let peer = &mut env.peers[from];
        if mem::replace(&mut peer.is_leaving, true) || peer.closing.is_some() {
            return;
        }
        let mut room = self.kept.values().fold(MOST_KEPT_FOR_EXITS, |room, it| room.saturating_sub(it.report.len()));
        let announced = self.matcher.messages_from(from).filter(|(_, it)| matches!(it, Arrival::Announced(_)));
        for key in announced.map(|(key, _)| key).collect::<Vec<_>>() {
            let len = self.matcher.envelope(key).len;
            let fits = len <= room && check_memory(len).is_ok() && self.check_room_for_request(env).is_ok();
            if fits && self.keep_unexpected(env, key, false).is_some() {
                room -= len;
            }
        }
    }

    /// Returns `None` if the message has been withdrawn, or there is no memory for it. One that `is_paid` is short.
    fn keep_unexpected(&mut self, env: &mut Env, key: UnexpectedKey, is_paid: bool) -> Option<()> {
        let (envelope, ticket) = (self.matcher.envelope(key), self.matcher.arrival_of(key));
        let Arrival::Announced(Announced { state, source, .. }) = self.matcher.message_mut(key) else { return None };
        let from = envelope.peer;
        if envelope.len == 0 && is_paid {
            return None;
        }
        // A long message takes no device memory from the program if it may be staged.
        let is_staged = !is_paid && env.peers[from].connection.paths.contains(Path::Staged);
        let (memory, buffer) = allocate(env, envelope, source.on_device && !is_staged)?;
        if state.on_match(&mut env.port(from, Role::Recv, None)) == Fate::Withdrawn {
            self.matcher.take_message(key);
            return None;
        }
        let memory = KeepAlive::new(Box::new(memory));
        let report =
            Transfer { envelope, route: Route::EAGER_HOST, link: env.peers[from].connection.link, copier: None };
        let kept = Kept::new(report, ticket, &buffer.view(), buffer.gpu(), Some(memory.clone()));
        let kept = self.kept.insert(Kept { place: Some(key), is_paid, ..kept });
        let arrival = mem::replace(self.matcher.message_mut(key), Arrival::Kept(kept));

        let id = env.requests.insert(Some(Role::Recv), |_| Stage::Moving);
        env.requests.orphan(id, Orphan { _memory: Some(memory), owner: None });
        self.deliver(env, Receive { id, buffer, posting: None }, Message { envelope, ticket, arrival });
        match (self.matched.get_mut(id), env.requests[id].outcome_mut()) {
            (Some(recv), _) => recv.fills = Some(kept),
            (None, outcome) => {
                let outcome = outcome.expect("the receive has ended").clone();
                self.on_kept_arrived(env, kept, &outcome, None);
            }
        }
        Some(())
    }

    /// Bounces the buffers that need the driver. Returns false if some cannot be, since their bytes are moving.
    pub fn bounce_all(&mut self, env: &mut Env, contexts: &CudaContexts) -> Result<bool> {
        for buffer in self.buffers.values_mut().filter(|buffer| buffer.needs_driver()) {
            let gpu = buffer.gpu();
            // SAFETY: a request keeps its buffer until it has finished.
            unsafe { contexts.bounce(buffer, Role::Recv, &env.resources.gpus) }?;
            if let Some(gpu) = gpu {
                env.resources.gpus[gpu].note_unposted(buffer.len());
            }
        }
        let mut is_clear = true;
        for recv in self.matched.values_mut().filter(|recv| recv.needs_driver()) {
            if recv.has_not_begun() {
                recv.transfer.bounce(contexts, &env.resources.gpus)?;
            } else {
                is_clear = false;
            }
        }
        Ok(is_clear)
    }

    /// Moves every kept message that has arrived on a GPU to host memory. It calls the driver.
    pub fn download_kept_messages(&mut self) {
        for kept in self.kept.values_mut().filter(|kept| kept.gpu.is_some() && kept.has_bytes()) {
            // SAFETY: the bytes have arrived, and the message keeps their memory.
            kept.move_to(unsafe { copy_to_host(&kept.bytes) });
        }
    }
}

fn is_wanted(env: &Env, peer: PeerId) -> bool {
    !env.peers.is_closed && env.peers.records.get(&peer).is_none_or(|record| !record.is_closed_here)
}

/// Allocates memory of the sender's kind, so that the message can come without staging.
fn allocate(env: &mut Env, envelope: Envelope, is_from_device: bool) -> Option<(Scratch, Located)> {
    let Resources { gpus, scratch, .. } = &mut env.resources;
    let (memory, known_host) = match is_from_device.then(|| gpus.in_use()).flatten() {
        Some(gpu) => (scratch.take(&gpus[gpu].gpu, envelope.len).ok()?, false),
        None if is_from_device && env.peers[envelope.peer].connection.capabilities.is_local => return None,
        None => (Scratch::on_host(envelope.len).ok()?, true),
    };
    let buffer = BufferRef { known_host, ..BufferRef::unknown(memory.span().address, envelope.len) };
    Some((memory, Located::find(buffer, gpus, None).ok()?))
}
