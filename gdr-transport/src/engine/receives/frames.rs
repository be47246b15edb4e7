//! The frames that a sender sends, and the other events that move a receive on.

use std::time::{Duration, Instant};

use super::addressed::await_refusal;
use super::blocked::Blocked;
use super::matching::{Announced, Arrival, Receive, Receives, copy_eager, note_match};
use super::recv::Event;
use crate::engine::env::Env;
use crate::engine::peer::{Open, Place};
use crate::engine::requests::{RequestId, Stage};
use crate::error::{Error, Result};
use crate::link::Received;
use crate::os::Span;
use crate::path::{self, AnyMover, Held, TransferState};
use crate::protocol::{Envelope, Fate, Frame, PeerId, RecvState, Role, Urgency};
use crate::report::Transfer;
use crate::route::{Path, Route};

/// How long an announced message waits for its receive before its sender is told. It is about what staging costs, so
/// a receive that is only just late keeps the direct path.
const PATIENCE_ALONE: Duration = Duration::from_micros(25);
/// A burst shares its launches on the direct path, and takes a copy for each message when staged, so it waits longer.
const PATIENCE_IN_BURST: Duration = Duration::from_millis(1);
/// How many more receives must be posted for a waiting frame to count as the next message of a burst.
const BURST: usize = 8;

impl Receives {
    #[inline(always)]
    pub fn on_eager(&mut self, env: &mut Env, envelope: Envelope, route: Route, payload: Received) -> Result<()> {
        let peer = &mut env.peers[envelope.peer];
        peer.owed.admit(envelope.len)?;
        let (link, paths, bytes) = (peer.connection.link, peer.connection.paths, payload.span());
        // SAFETY: a receive's buffer is valid until it has finished, and the payload until it is released.
        let copy_into =
            |target| unsafe { copy_eager(target, bytes, Transfer { envelope, route, link, copier: None }, paths) };
        let mut receive = self.matcher.find_receive(&envelope);
        if let (None, Blocked::Waiting { filter, target }) = (receive, &self.blocked)
            && filter.takes(&envelope)
        {
            if let Some(report) = copy_into(*target) {
                peer.connection.release(payload);
                note_match(peer, &envelope, self.matcher.skip_arrival(), true);
                env.count(Role::Recv, &report);
                env.requests.has_news = true;
                self.blocked = Blocked::Served(report);
                return Ok(());
            }
            self.post_blocked(env);
            receive = self.matcher.find_receive(&envelope);
        }
        let peer = &mut env.peers[envelope.peer];
        let Some(key) = receive else {
            // SAFETY: as above.
            let bytes = self.spares.copy_of(unsafe { bytes.bytes() });
            peer.connection.release(payload);
            self.matcher.add_message(envelope, Arrival::Eager { bytes, route, link });
            self.probes.wake_for(&mut env.requests, &envelope);
            env.requests.has_news = true;
            return self.spares.check_memory(self.matcher.messages());
        };
        let (posted, arrival) = (*self.matcher.receive(key), self.matcher.skip_arrival());
        note_match(peer, &envelope, arrival, true);
        env.requests[posted.id].delivery.arrival = arrival;
        if let Some(report) = posted.host.and_then(copy_into) {
            peer.connection.release(payload);
            self.matcher.take_receive(key);
            env.finish(posted.id, report.into());
        } else {
            let Receive { id, buffer, .. } = self.unpost(env, key);
            env.requests[id].stage = Stage::Moving;
            self.receive_eager(env, TransferState::new(id, Role::Recv, envelope, link, buffer), route, payload);
        }
        Ok(())
    }

    /// Ends the blocked receive with an inline host message, if it takes that without error. No receive may be posted.
    #[inline(always)]
    pub fn take_answer(&mut self, env: &mut Env, envelope: Envelope, bytes: Span) -> Option<Transfer> {
        let Blocked::Waiting { filter, target } = self.blocked else { return None };
        let peer = &mut env.peers[envelope.peer];
        let target = target.get(0, bytes.len).filter(|_| filter.takes(&envelope))?;
        if !peer.connection.paths.contains(Path::Host) || peer.owed.admit(bytes.len).is_err() {
            return None;
        }
        // SAFETY: the buffer is valid while its thread is blocked, and the bytes until the next frame is asked for.
        unsafe { target.copy_from(bytes) };
        peer.return_credit(bytes.len);
        let report = Transfer { envelope, route: Route::EAGER_HOST, link: peer.connection.link, copier: None };
        env.count(Role::Recv, &report);
        self.blocked = Blocked::Nobody;
        Some(report)
    }

    /// Acts on a later frame about an announced message. Frames about one that is closed may still be on their way.
    pub fn on_frame(&mut self, env: &mut Env, open @ (from, id): Open, frame: Frame, payload: Received) -> Result<()> {
        let place = env.peers[from].inbox.get(id);
        let (fate, place) = match (frame, place) {
            (Frame::Body { on_device, staged, .. }, _) => {
                return self.on_body(env, open, Route::eager(on_device, staged), payload);
            }
            (Frame::Keep { len, .. }, _) => return self.on_keep(env, open, len),
            (Frame::Withdraw { .. }, Some(place)) => {
                (self.machine(env, from, place, |it, port| it.on_withdraw(port)), place)
            }
            (Frame::Abort { ending, .. }, Some(place)) => {
                let has_begun = self.has_begun(place);
                (self.machine(env, from, place, |state, port| state.on_abort(ending, has_begun, port))?, place)
            }
            (_, Some(place @ Place::Matched(id))) => {
                self.matched[id].on_frame(env, frame, payload)?;
                (Fate::Stays, place)
            }
            _ => {
                path::discard(&mut env.peers[from].connection, frame, payload);
                return Ok(());
            }
        };
        match (fate, place) {
            (Fate::Withdrawn, Place::Unexpected(key)) => drop(self.matcher.take_message(key)),
            (Fate::Withdrawn, Place::Matched(id)) => {
                env.peers[from].history.undo(env.requests[id].delivery.arrival);
                self.matched[id].leave_message(env);
                if !await_refusal(self, env, from, id) {
                    self.undo_match(env, id);
                }
            }
            (Fate::Stays, Place::Matched(id)) => self.settle(env, id),
            _ => {}
        }
        Ok(())
    }

    #[inline(never)]
    pub fn on_announce(&mut self, env: &mut Env, from: PeerId, frame: &Frame, payload: Received) -> Result<()> {
        let &Frame::Announce { id, urgency, .. } = frame else { unreachable!() };
        let (envelope, mut message) = Announced::read(env, from, frame, payload, None)?;
        self.post_blocked(env);
        let Some(key) = self.matcher.find_receive(&envelope) else {
            let key = self.matcher.add_message(envelope, Arrival::Announced(message));
            env.peers[from].inbox.place(id, Place::Unexpected(key));
            self.probes.wake_for(&mut env.requests, &envelope);
            env.requests.has_news = true;
            match urgency {
                Urgency::None => {}
                Urgency::Alone => self.unmatched[0].push_back((Instant::now() + PATIENCE_ALONE, (from, id))),
                Urgency::InBurst => self.unmatched[1].push_back((Instant::now() + PATIENCE_IN_BURST, (from, id))),
            }
            return self.spares.check_memory(self.matcher.messages());
        };
        if message.state.on_match(&mut env.port(from, Role::Recv, None)) == Fate::Stays {
            let ticket = self.matcher.skip_arrival();
            note_match(&mut env.peers[from], &envelope, ticket, false);
            env.resources.expects_burst = self.matcher.receives() > BURST;
            let receive = self.unpost(env, key);
            env.requests[receive.id].on_match(ticket);
            self.attach(env, receive, envelope, message);
        }
        Ok(())
    }

    /// The open message at `place`, if no buffer has matched it yet.
    fn unattached(&mut self, place: Place) -> Option<&mut Arrival> {
        match place {
            Place::Unexpected(key) => Some(self.matcher.message_mut(key)),
            Place::Claimed(id) => self.claimed.get_mut(&id).map(|message| &mut message.arrival),
            Place::Matched(_) => None,
        }
    }

    /// Passes an event to the state machine of the open message at `place`.
    fn machine<T>(&mut self, env: &mut Env, from: PeerId, place: Place, event: impl Event<T>) -> T {
        if let Place::Matched(id) = place {
            return self.matched[id].machine(env, event);
        }
        let Some(Arrival::Announced(message)) = self.unattached(place) else { unreachable!("it is open") };
        event(&mut message.state, &mut env.port(from, Role::Recv, None))
    }

    fn has_begun(&self, place: Place) -> bool {
        let Place::Matched(id) = place else { return false };
        let TransferState { cursor, ref in_flight, .. } = self.matched[id].transfer;
        // A way that has been given up rewinds the cursor, while its last copies may still be running.
        self.matched[id].mover.has_begun(cursor) || in_flight.is_copying()
    }

    fn on_body(&mut self, env: &mut Env, (from, message): Open, route: Route, payload: Received) -> Result<()> {
        let (peer, len) = (&mut env.peers[from], payload.span().len);
        peer.owed.admit(len)?;
        let (link, mut place) = (peer.connection.link, peer.inbox.get(message));
        if let Some(open) = place {
            let envelope = match open {
                Place::Unexpected(key) => self.matcher.envelope(key),
                Place::Claimed(id) => self.claimed[&id].envelope,
                Place::Matched(id) => self.matched[id].transfer.envelope,
            };
            let can_take = len == envelope.len && !self.has_begun(open);
            if !self.machine(env, from, open, |state, port| state.on_body(route, can_take, port))? {
                place = None;
            }
        }
        if !matches!(place, Some(Place::Unexpected(_))) {
            env.peers[from].return_credit(len);
        }
        if let Some(Place::Matched(id)) = place {
            self.matched[id].leave_message(env);
            self.matched[id].take_eager(env, &mut self.spares, route, payload);
            self.settle(env, id);
            return Ok(());
        }
        if let Some(place) = place {
            // SAFETY: the payload is readable until it is released.
            let bytes = self.spares.copy_of(unsafe { payload.span().bytes() });
            *self.unattached(place).expect("it has no buffer") = Arrival::Eager { bytes, route, link };
        }
        env.peers[from].connection.release(payload);
        self.spares.check_memory(self.matcher.messages())
    }

    #[inline]
    pub fn on_copy(&mut self, env: &mut Env, id: RequestId, held: Held, result: Result<()>) {
        self.update(env, id, |recv, env| recv.on_copy(env, held, result));
    }

    pub fn take_turn(&mut self, env: &mut Env, id: RequestId) {
        self.update(env, id, |recv, env| {
            if matches!(recv.state, RecvState::Moving { .. }) {
                recv.mover(env, AnyMover::step);
            }
        });
    }

    pub fn on_peer_end(&mut self, env: &mut Env, id: RequestId, error: &Error) {
        self.update(env, id, |recv, _| {
            recv.transfer.unread = 0;
            recv.state.on_peer_end(error.clone());
        });
    }

    pub fn on_peer_quiesced(&mut self, env: &mut Env, id: RequestId) {
        self.update(env, id, |recv, _| recv.transfer.in_flight.end_exposure());
    }

    #[inline]
    pub fn needs_polling(&self) -> bool {
        !self.polled.is_empty() || self.unmatched.iter().any(|queue| !queue.is_empty())
    }

    /// Goes on with the receives that were waiting, and reports unmatched messages. Returns true if it did either.
    pub fn poll(&mut self, env: &mut Env) -> bool {
        let before = self.polled.len();
        for at in 0..before {
            self.update(env, self.polled[at], |recv, _| recv.is_polled = false);
        }
        self.polled.drain(..before);
        let mut worked = self.polled.len() < before;
        for queue in 0..self.unmatched.len() {
            while let Some(&(due, (from, message))) = self.unmatched[queue].front() {
                let place = env.peers.live(from).ok().and_then(|peer| peer.inbox.get(message));
                if let Some(Arrival::Announced(Announced { state, .. })) =
                    place.and_then(|place| self.unattached(place))
                {
                    if Instant::now() < due {
                        break;
                    }
                    state.report_unmatched(&mut env.port(from, Role::Recv, None));
                    worked = true;
                }
                self.unmatched[queue].pop_front();
            }
        }
        worked
    }
}
