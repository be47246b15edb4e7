//! Frames that wait for credit, and memory that waits to be read by the peer.

use std::collections::VecDeque;

use super::credits::Class;
use super::message_ring::MessageRing;
use super::rail::Rail;
use super::wire::Kind;
use crate::error::Result;
use crate::link::pool::Share;
use crate::link::{Direct, Direction, Slot};
use crate::protocol::{Frame, MAX_OPEN_MESSAGES, MessageId, Violation};

/// The most answers that may pile up. A peer that reads its frames never comes near it.
const MAX_BACKLOG: usize = 8 * MAX_OPEN_MESSAGES;

pub(super) enum Exposed {
    Slot(Slot),
    Direct(MessageId, Direct),
}

#[derive(Default)]
pub(super) struct Outgoing {
    backlog: VecDeque<(Kind, Frame, Box<[u8]>)>,
    /// How many frames have been sent or queued.
    pub frames: u64,
    /// Each with the number of frames up to and including its own.
    exposed: VecDeque<(u64, Exposed)>,
    /// The length of all the [`Direct`]s among them.
    pub direct_len: usize,
    /// How many have come back since this was last reset.
    pub directs_returned: usize,
    /// What the peer has said that it cannot read, since this was last reset.
    pub unreachable: Vec<(MessageId, usize)>,
}

impl Outgoing {
    pub fn has_room(&self, ring: &MessageRing) -> bool {
        self.backlog.is_empty() && ring.has_room(Class::Frame)
    }

    /// Keeps the memory that the next frame describes until the peer has read it.
    pub fn expose(&mut self, exposed: Exposed) {
        if let Exposed::Direct(_, direct) = &exposed {
            self.direct_len += direct.span.len;
        }
        self.exposed.push_back((self.frames + 1, exposed));
    }

    pub fn send(
        &mut self,
        ring: &mut MessageRing,
        rail: &mut Rail,
        kind: Kind,
        frame: &Frame,
        body: &[u8],
    ) -> Result<()> {
        self.frames += 1;
        if self.has_room(ring) {
            ring.send(rail, kind, &frame.encode(), body);
            return Ok(());
        }
        if self.backlog.len() == MAX_BACKLOG {
            return Err(Violation("it keeps asking and does not read the answers").into());
        }
        self.backlog.push_back((kind, *frame, body.into()));
        Ok(())
    }

    pub fn send_backlog(&mut self, ring: &mut MessageRing, rail: &mut Rail) {
        while let Some((kind, frame, body)) = self.backlog.pop_front_if(|_| ring.has_room(Class::Frame)) {
            ring.send(rail, kind, &frame.encode(), &body);
        }
    }

    /// Takes back the memory that the first `frames` frames exposed.
    pub fn take_back(&mut self, frames: u64, share: &mut Share) {
        while let Some((_, exposed)) = self.exposed.pop_front_if(|(number, _)| *number <= frames) {
            match exposed {
                Exposed::Slot(slot) => share.give_back(Direction::Outgoing, slot),
                Exposed::Direct(_, direct) => {
                    self.direct_len -= direct.span.len;
                    self.directs_returned += 1;
                }
            }
        }
    }

    /// Notes that a piece stays unread from `address` on, and gives the NICs that it is registered with.
    pub fn mark_unreachable(&mut self, message: MessageId, address: usize) -> Result<u64, Violation> {
        let registration = self.exposed.iter().find_map(|(_, exposed)| match exposed {
            Exposed::Direct(id, it) if *id == message && (it.span.address..it.span.end()).contains(&address) => {
                it.registration.as_ref()
            }
            _ => None,
        });
        let nics = registration.ok_or(Violation("it cannot read a piece that was not lent"))?.nics();
        self.unreachable.push((message, address));
        Ok(nics)
    }

    /// Once the rails are fenced, gives everything up. What the peer had not read does not count as returned.
    pub fn abandon(&mut self, share: &mut Share) {
        let directs_returned = self.directs_returned;
        self.take_back(u64::MAX, share);
        self.directs_returned = directs_returned;
        self.backlog = VecDeque::new();
    }

    pub fn is_empty(&self) -> bool {
        self.backlog.is_empty() && self.exposed.is_empty()
    }
}
