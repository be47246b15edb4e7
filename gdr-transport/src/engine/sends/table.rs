//! The sends of a context: their order on each link, and the frames and timers that concern them.

use std::cmp::Reverse;
use std::mem;
use std::time::Instant;

use super::send::{Params, Purpose, Send};
use crate::engine::by_request::ByRequest;
use crate::engine::env::Env;
use crate::engine::peer::Open;
use crate::engine::peers::closed;
use crate::engine::requests::{RequestId, Stage};
use crate::error::{Error, Result};
use crate::memory::{CudaContexts, Located};
use crate::os::Span;
use crate::path::{AnyMover, Cx, Held, Progress, TransferState};
use crate::protocol::{AccessId, Envelope, Frame, MessageId, PeerId, Role, SendState};
use crate::report::Transfer;
use crate::route::Route;

/// Sends a short message from host memory there and then, if nothing stands in the way. That needs no request. A
/// non-blocking send is `in_burst`: it may have to wait for others, to share a system call.
///
/// # Safety
/// `source` must be host memory that is ready, and valid during this call.
#[inline(always)]
pub unsafe fn send_at_once(
    env: &mut Env,
    to: PeerId,
    source: Span,
    params: &Params,
    in_burst: bool,
) -> Option<Transfer> {
    let (len, &Params { tag, word, synchronous, confirmed, .. }) = (source.len, params);
    let peer = env.peers.get_mut(to).filter(|peer| !peer.has_ended() && peer.closing.is_none())?;
    let (is_gathered, connection) = (in_burst && peer.gathers_sends(), &mut peer.connection);
    let is_eager = !synchronous && !confirmed && !is_gathered && len <= connection.host_eager_limit;
    if !(is_eager && peer.queue.sends.is_empty() && connection.credit.try_spend(len)) {
        return None;
    }
    let frame = Frame::Eager { tag, word, on_device: false, staged: None };
    // SAFETY: passed on to the caller.
    if !connection.transport.send_if_room(&frame, unsafe { source.bytes() }) {
        connection.credit.refund(len);
        return None;
    }
    peer.queue.burst += usize::from(in_burst);
    let envelope = Envelope { peer: to, tag, word, len };
    let transfer = Transfer { envelope, route: Route::EAGER_HOST, link: connection.link, copier: None };
    env.count(Role::Send, &transfer);
    Some(transfer)
}

#[derive(Default)]
pub(in crate::engine) struct Sends {
    all: ByRequest<Send>,
    /// Those that wait for their buffers' streams, or for a slot.
    polled: Vec<RequestId>,
    /// When to look next for short sends whose peers have not answered.
    next_silence_check: Option<Instant>,
}

impl Sends {
    pub fn post(&mut self, env: &mut Env, to: PeerId, buffer: Located, params: &Params) -> Result<RequestId> {
        let link = match env.peers.live(to) {
            Ok(peer) if peer.closing.is_none() => peer.connection.link,
            Ok(peer) => {
                let error = closed(peer.name);
                return env.refuse(Role::Send, buffer, error);
            }
            Err(error) => return env.refuse(Role::Send, buffer, error),
        };
        env.peers.poll_set.activate(to);
        let id = env.requests.insert(Some(Role::Send), |_| Stage::Moving);
        let envelope = Envelope { peer: to, tag: params.tag, word: params.word, len: buffer.len() };
        let send = self.all.insert(id, || Send {
            state: SendState::Eager,
            transfer: TransferState::new(id, Role::Send, envelope, link, buffer),
            mover: AnyMover::None,
            is_polled: false,
            is_confirmed: params.confirmed,
            is_cancellable: !params.is_blocking || params.timeout.is_some(),
            purpose: params.purpose,
        });
        let is_short = send.load(env, params.synchronous);
        if matches!(params.purpose, Purpose::Put(_)) {
            self.settle(env, id);
            return Ok(id);
        }
        let (peer, is_announced) = (&mut env.peers[to], send.state.id().is_some());
        let (is_gathered, is_first) = (peer.gathers_sends(), peer.queue.sends.is_empty());
        let leaves = send.state.is_queued() && is_first && !is_gathered && send.can_leave(peer);
        if leaves {
            send.leave(env);
        } else if send.state.is_queued() {
            peer.queue.sends.push_back(id);
            peer.queue.last_short = if is_short { Some(id) } else { peer.queue.last_short };
        }
        self.settle(env, id);
        if !leaves && !is_gathered {
            self.send_queued(env, to);
        }
        if is_short && (is_announced || !leaves) {
            self.watch_for_silence(env);
        }
        env.requests.set_timeout(id, params.timeout);
        Ok(id)
    }

    /// Puts queued sends on the link, in order, for as long as the first can leave. Returns true if any has.
    pub fn send_queued(&mut self, env: &mut Env, to: PeerId) -> bool {
        let mut worked = false;
        while let Some(&id) = env.peers[to].queue.sends.front() {
            if let Some(send) = self.all.get_mut(id).filter(|send| send.state.is_queued()) {
                if !send.can_leave(&mut env.peers[to]) {
                    break;
                }
                send.leave(env);
                self.settle(env, id);
            }
            let queue = &mut env.peers[to].queue;
            queue.sends.pop_front();
            queue.last_short.take_if(|last| *last == id);
            queue.is_stalled = false;
            worked = true;
        }
        worked
    }

    /// Announces a put whose request has just left.
    pub fn announce_put(&mut self, env: &mut Env, id: RequestId, access: AccessId) {
        self.update(env, id, |send, env| {
            send.purpose = Purpose::Put(Some(access));
            send.leave(env);
        });
    }

    /// Takes a send as far as it can go after an event, and ends it if its buffer is free.
    #[inline]
    fn settle(&mut self, env: &mut Env, id: RequestId) {
        let send = &mut self.all[id];
        if !send.advance(env) && !mem::replace(&mut send.is_polled, true) {
            self.polled.push(id);
        }
        if let SendState::Draining(verdict) = &send.state
            && send.transfer.in_flight.is_free()
            && !send.awaits_confirmation()
        {
            let outcome = env.end_message(&mut send.transfer, &mut send.mover, verdict);
            if let Purpose::Put(Some(access)) = send.purpose {
                send.await_owner(env, access, outcome.error.as_ref());
            }
            env.conclude(id, outcome, send.transfer.buffer.bounce.take());
            self.all.remove(id);
        }
    }

    /// Passes an event to a send, if that has not ended.
    #[inline]
    fn update(&mut self, env: &mut Env, id: RequestId, event: impl FnOnce(&mut Send, &mut Env)) {
        if let Some(send) = self.all.get_mut(id) {
            event(send, env);
            self.settle(env, id);
        }
    }

    /// Passes a receiver's frame to the send that it is about. A message stays open after its send has ended.
    #[inline(always)]
    pub fn on_frame(&mut self, env: &mut Env, (from, message): Open, frame: Frame, payload: &[u8]) -> Result<()> {
        let outbox = &mut env.peers[from].outbox;
        let id = if matches!(frame, Frame::Closed { .. }) { outbox.close(message) } else { outbox.get(message) }?;
        if let Some(send) = self.all.get_mut(id) {
            send.on_frame(env, frame, payload)?;
            self.settle(env, id);
        }
        Ok(())
    }

    pub fn on_copy(&mut self, env: &mut Env, id: RequestId, held: Held, result: Result<()>) {
        let (to, is_queued) = (self.all[id].transfer.envelope.peer, self.all[id].state.is_queued());
        self.update(env, id, |send, env| send.on_copy(env, held, result));
        if is_queued {
            self.send_queued(env, to);
        }
    }

    /// Ends the pieces that a network link has finished reading. Returns true if there were any.
    pub fn take_back_pieces(&mut self, env: &mut Env, from: PeerId) -> bool {
        let connection = &mut env.peers[from].connection;
        let returned = match connection.is_shut() {
            true if connection.transport.peer_has_quiesced() => connection.pieces.len(),
            true => 0,
            false => connection.transport.network().map_or(0, |network| network.take_returned()),
        };
        // These come first, since a send whose last piece comes back would otherwise count as delivered.
        for (message, address) in connection.transport.network().map(|it| it.take_unreachable()).unwrap_or_default() {
            if let Ok(id) = env.peers[from].outbox.get(message) {
                self.drive(env, id, |mover, cx| mover.on_unreachable(cx, address));
            }
        }
        for _ in 0..returned {
            let Some(id) = env.peers[from].connection.pieces.pop_front() else { break };
            self.on_copy(env, id, Held::Nothing, Ok(()));
        }
        returned > 0
    }

    /// Passes an event to the mover of a send whose bytes are moving. Returns false if that has found no room.
    pub fn drive(
        &mut self,
        env: &mut Env,
        id: RequestId,
        event: impl FnOnce(&mut AnyMover, &mut Cx) -> Progress,
    ) -> bool {
        let Some(send) = self.all.get_mut(id).filter(|send| matches!(send.state, SendState::Moving { .. })) else {
            return true;
        };
        let progress = event(&mut send.mover, &mut env.cx(&mut send.transfer));
        let had_room = !matches!(progress, Progress::NoRoom);
        send.apply(env, progress);
        self.settle(env, id);
        had_room
    }

    #[inline]
    pub fn needs_polling(&self) -> bool {
        !self.polled.is_empty()
    }

    /// Goes on with the sends that were waiting for their buffers or for slots. Returns true if any could.
    pub fn poll(&mut self, env: &mut Env) -> bool {
        let before = self.polled.len();
        for at in 0..before {
            self.update(env, self.polled[at], |send, _| send.is_polled = false);
        }
        self.polled.drain(..before);
        self.polled.len() < before
    }

    /// Ends a send with `error`, unless it has matched.
    pub fn cancel(&mut self, env: &mut Env, id: RequestId, error: Error) {
        let Some(send) = self.all.get_mut(id).filter(|send| !send.state.is_cancelling()) else { return };
        let to = send.transfer.envelope.peer;
        send.machine(env, |state, port| state.cancel(error, port));
        if send.state.is_cancelling() {
            env.peers.poll_set.activate(to);
            env.requests.set_timeout(id, Some(env.resources.settings.answer_patience()));
        }
        self.settle(env, id);
        // Sends that are cancelled behind one that cannot leave never reach the front of their queue.
        let queue = &mut env.peers[to].queue;
        if queue.sends.len() > 2 * env.requests.unfinished() {
            queue.sends.retain(|id| self.all.get(*id).is_some());
            queue.last_short = queue.last_short.and(queue.sends.back().copied());
        }
    }

    /// Ends a send with `error`, unless it has ended.
    pub fn fail(&mut self, env: &mut Env, id: RequestId, error: Error) {
        self.update(env, id, |send, _| send.state.decide(Err(error)));
    }

    /// Ends every cancellation that the peer has not answered. The newest goes first, so that the receiver undoes its
    /// matches in reverse.
    pub fn give_up_cancellations(&mut self, env: &mut Env, to: PeerId) {
        let mut sends: Vec<RequestId> = env.peers[to].outbox.sends().filter(|id| self.is_cancelling(*id)).collect();
        sends.sort_unstable_by_key(|id| Reverse(self.all[*id].transfer.message.map(MessageId::bits)));
        for id in sends {
            self.update(env, id, |send, env| send.machine(env, |state, port| state.give_up(port)));
        }
    }

    pub fn on_peer_end(&mut self, env: &mut Env, id: RequestId, error: &Error) {
        self.update(env, id, |send, env| {
            if send.awaits_confirmation() {
                send.state.decide(Err(error.clone()));
            }
            send.machine(env, |state, port| state.on_peer_end(error.clone(), port));
        });
    }

    /// Lets the short sends that lacked credit go on without their receives, as far as it now reaches.
    pub fn on_credit(&mut self, env: &mut Env, to: PeerId) {
        while let Some(&id) = env.peers[to].queue.without_credit.front() {
            let peer = &mut env.peers[to];
            if self.transfer(id).is_some_and(|send| !peer.connection.credit.covers(send.envelope.len)) {
                return;
            }
            peer.queue.without_credit.pop_front();
            self.update(env, id, |send, _| send.state.on_credit());
        }
    }

    pub fn on_peer_quiesced(&mut self, env: &mut Env, id: RequestId) {
        self.update(env, id, |send, _| send.transfer.in_flight.end_exposure());
    }

    #[inline]
    fn watch_for_silence(&mut self, env: &Env) {
        self.next_silence_check.get_or_insert_with(|| Instant::now() + env.resources.settings.answer_patience());
    }

    pub fn next_silence_check(&self) -> Option<Instant> {
        self.next_silence_check
    }

    /// Completes the short sends that have waited for their peers, for an answer or for room, since the check before.
    pub fn check_for_silence(&mut self, env: &mut Env) {
        self.next_silence_check = None;
        let (mut needs_another, mut overdue) = (false, Vec::new());
        for peer in env.peers.iter_mut().filter(|peer| !peer.has_ended()) {
            let has_short = peer.queue.last_short.is_some();
            peer.is_silent |= mem::replace(&mut peer.queue.is_stalled, has_short) && has_short;
            needs_another |= has_short;
            for id in peer.outbox.sends() {
                let Some(send) = self.all.get_mut(id) else { continue };
                needs_another |= send.state.on_silence();
                if send.state.wants_to_follow() && !send.is_polled {
                    peer.is_silent = true;
                    overdue.push(id);
                }
            }
        }
        overdue.into_iter().for_each(|id| self.settle(env, id));
        if needs_another {
            self.watch_for_silence(env);
        }
    }

    /// Bounces the buffers that need the driver. Returns false if some cannot be, since their bytes are moving.
    pub fn bounce_all(&mut self, env: &Env, contexts: &CudaContexts) -> Result<bool> {
        let mut is_clear = true;
        for send in self.all.values_mut().filter(|send| send.transfer.buffer.needs_driver()) {
            if send.has_not_begun() {
                send.transfer.bounce(contexts, &env.resources.gpus)?;
            } else {
                is_clear = false;
            }
        }
        Ok(is_clear)
    }

    #[inline]
    pub fn transfer(&self, id: RequestId) -> Option<&TransferState> {
        self.all.get(id).map(|send| &send.transfer)
    }

    pub fn is_queued(&self, id: RequestId) -> bool {
        self.all.get(id).is_some_and(|send| send.state.is_queued())
    }

    pub fn is_put(&self, id: RequestId) -> bool {
        self.all.get(id).is_some_and(|send| matches!(send.purpose, Purpose::Put(_)))
    }

    pub fn is_cancelling(&self, id: RequestId) -> bool {
        self.all.get(id).is_some_and(|send| send.state.is_cancelling())
    }

    /// Whether `id` is an undecided send that the program has started and not cancelled.
    pub fn is_left_unfinished(&self, id: RequestId) -> bool {
        self.is_undecided(id) && !self.is_cancelling(id) && !matches!(self.all[id].purpose, Purpose::Reply(_))
    }

    /// Whether `id` is a send whose outcome is still open.
    pub fn is_undecided(&self, id: RequestId) -> bool {
        self.all.get(id).is_some_and(|send| !matches!(send.state, SendState::Draining(_)))
    }
}
