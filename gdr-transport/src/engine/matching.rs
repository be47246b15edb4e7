//! Where messages meet receives and probes.

use std::mem;

use super::locating::Located;
use super::op::{Op, OpId, RemoteBuffer, Role, Stage};
use super::peer::Place;
use super::spares::EagerBytes;
use super::state::State;
use crate::error::{Error, ErrorKind, Result};
use crate::link::{Direction, Received};
use crate::protocol::{Ending, Envelope, Filter, Frame, MessageId, PeerId, UnexpectedKey, Violation, Window};
use crate::route::{Link, Route};

/// A message that has no receive yet.
#[derive(Debug)]
pub(super) enum Arrival {
    /// Copied off the link, so that it holds up nothing, and outlives its sender.
    Eager {
        bytes: EagerBytes,
        route: Route,
        link: Link,
    },
    Announced(Announcement),
}

#[derive(Debug, Clone, Copy)]
pub(super) struct Announcement {
    pub message: MessageId,
    pub source: RemoteBuffer,
    pub offer: Option<Window>,
}

impl State {
    #[inline(always)]
    pub fn post_recv(&mut self, filter: Filter, buffer: Located) -> Result<OpId> {
        self.post_blocked();
        let waiting = match self.take_waiting(filter) {
            Ok(waiting) => waiting,
            Err(error) => return self.refuse(Role::Recv, buffer, error),
        };
        let id = self.ops.insert(|| Op::new(Role::Recv, buffer));
        match waiting {
            Some((envelope, arrival)) => self.receive_arrival(id, envelope, arrival),
            None => {
                let key = self.matcher.post(filter, id);
                let op = &mut self.ops[id];
                (op.envelope.tag, op.stage) = (filter.tag, Stage::Posted(key));
            }
        }
        Ok(id)
    }

    /// An error if there is no message and none can come.
    pub fn probe(&mut self, filter: Filter) -> Result<Option<Envelope>> {
        match self.matcher.find_message(filter) {
            Some(key) => Ok(Some(self.matcher.envelope(key))),
            None => self.check_worth_waiting(filter).map(|()| None),
        }
    }

    pub fn claim(&mut self, filter: Filter) -> Result<Option<(OpId, Envelope)>> {
        self.check_room_for_request()?;
        let Some((envelope, arrival)) = self.take_waiting(filter)? else { return Ok(None) };
        let message = if let Arrival::Announced(it) = &arrival { Some(it.message) } else { None };
        let id = self.ops.insert(|| Op {
            envelope,
            stage: Stage::Claimed(arrival),
            ..Op::new(Role::Recv, Located::default())
        });
        if let Some(message) = message {
            self.peers[envelope.peer].inbox.place(message, Place::Op(id));
        }
        Ok(Some((id, envelope)))
    }

    pub fn receive_claimed(&mut self, id: OpId, buffer: Located) {
        let op = &mut self.ops[id];
        let Stage::Claimed(arrival) = mem::replace(&mut op.stage, Stage::Moving) else {
            unreachable!("it was claimed")
        };
        op.buffer = buffer;
        let envelope = op.envelope;
        self.receive_arrival(id, envelope, arrival);
    }

    #[inline]
    pub fn on_eager(&mut self, envelope: Envelope, route: Route, payload: Received) {
        let link = self.peers[envelope.peer].link;
        let mut receive = self.matcher.find_receive(&envelope);
        if receive.is_none() && self.blocked.takes(&envelope) {
            if self.serve_blocked(envelope, route, link, payload.span()) {
                self.discard(envelope.peer, payload);
                return self.return_credit(envelope);
            }
            self.post_blocked();
            receive = self.matcher.find_receive(&envelope);
        }
        if let Some(key) = receive {
            let id = self.matcher.take_receive(key);
            self.return_credit(envelope);
            self.receive_eager(id, envelope, route, link, payload);
        } else {
            // SAFETY: the payload is readable until it is released.
            let bytes = self.spares.copy_of(unsafe { payload.span().bytes() });
            self.discard(envelope.peer, payload);
            self.matcher.keep(envelope, Arrival::Eager { bytes, route, link });
            self.news = true;
        }
    }

    #[inline(always)]
    pub fn on_announce(&mut self, envelope: Envelope, announcement: Announcement) -> Result<(), Violation> {
        let (from, message) = (envelope.peer, announcement.message);
        self.peers[from].inbox.admit(message)?;
        self.post_blocked();
        match self.matcher.find_receive(&envelope) {
            Some(key) if self.secure(from, message) => {
                let id = self.matcher.take_receive(key);
                self.receive_announced(id, envelope, announcement);
            }
            Some(_) => {}
            None => {
                let key = self.matcher.keep(envelope, Arrival::Announced(announcement));
                self.peers[from].inbox.place(message, Place::Unexpected(key));
                self.news = true;
            }
        }
        Ok(())
    }

    pub fn on_withdraw(&mut self, from: PeerId, message: MessageId) {
        match self.peers[from].inbox.get(message) {
            Some(Place::Unexpected(key)) => {
                self.matcher.take_message(key);
                self.confirm_withdrawal(from, message);
            }
            // It may be long before its buffer is ready, and the sender would take the silence for death.
            Some(Place::Op(_)) => self.peers[from].send(Frame::Matched { id: message }),
            None => {}
        }
    }

    /// Forgets a peer's waiting messages: the announced ones, whose bytes can no longer come, or with `all`, every one.
    pub fn drop_waiting(&mut self, from: PeerId, all: bool) {
        let doomed = self.matcher.messages_from(from).filter(|(_, it)| all || matches!(it, Arrival::Announced(_)));
        for key in doomed.map(|(key, _)| key).collect::<Vec<UnexpectedKey>>() {
            self.matcher.take_message(key);
        }
    }

    #[inline(always)]
    fn take_waiting(&mut self, filter: Filter) -> Result<Option<(Envelope, Arrival)>> {
        if self.matcher.has_messages()
            && let Some(found) = self.take_message(filter)
        {
            return Ok(Some(found));
        }
        self.check_worth_waiting(filter).map(|()| None)
    }

    fn take_message(&mut self, filter: Filter) -> Option<(Envelope, Arrival)> {
        while let Some(key) = self.matcher.find_message(filter) {
            let (envelope, arrival) = self.matcher.take_message(key);
            match &arrival {
                Arrival::Announced(it) if !self.secure(envelope.peer, it.message) => continue,
                Arrival::Announced(_) => {}
                Arrival::Eager { .. } => self.return_credit(envelope),
            }
            return Some((envelope, arrival));
        }
        None
    }

    /// An error if no message can come. The peer that one may come from is watched closely from now on.
    #[inline(always)]
    pub fn check_worth_waiting(&mut self, filter: Filter) -> Result<()> {
        match filter.peer {
            Some(peer) => {
                self.peers.live(peer)?.carrier.expect_frames();
                self.peers.rota.rouse(peer);
                Ok(())
            }
            None if self.closed => Err(context_closed()),
            None => self.losses.pop_front().map_or(Ok(()), Err),
        }
    }

    /// Makes a match final. False if the sender has withdrawn the message first.
    #[inline(always)]
    fn secure(&mut self, from: PeerId, message: MessageId) -> bool {
        let secured = self.peers[from].claim(Direction::Incoming, message).unwrap_or(true);
        if !secured {
            self.confirm_withdrawal(from, message);
        }
        secured
    }

    fn confirm_withdrawal(&mut self, from: PeerId, message: MessageId) {
        let peer = &mut self.peers[from];
        peer.inbox.close(message);
        peer.send(Frame::Closed { id: message, ending: Ending::Withdrawn });
    }

    #[inline]
    pub fn return_credit(&mut self, envelope: Envelope) {
        if let Some(peer) = self.peers.get_mut(envelope.peer)
            && let Some(bytes) = peer.owed.matched(envelope.len)
        {
            peer.send(Frame::Credit { bytes });
        }
    }

    fn receive_arrival(&mut self, id: OpId, envelope: Envelope, arrival: Arrival) {
        match arrival {
            Arrival::Announced(announcement) => self.receive_announced(id, envelope, announcement),
            Arrival::Eager { bytes, route, link } => {
                self.receive_eager(id, envelope, route, link, Received::Inline(crate::os::Span::of(&bytes)));
                self.spares.keep(bytes);
            }
        }
    }
}

pub(super) fn context_closed() -> Error {
    Error::new(ErrorKind::Closed, "the context has been closed")
}
