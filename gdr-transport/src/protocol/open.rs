//! The announced messages that are open between two peers.

use slab::Slab;

use super::Violation;
use super::wire::{Field, wire_fields};

const SLOT_BITS: u32 = 17;
/// The most messages that may be announced to one peer and not yet closed.
pub(crate) const MAX_OPEN_MESSAGES: usize = 1 << SLOT_BITS;

/// Names an announced message: a serial number, never 0, above a slot that no other open message has.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) struct MessageId(u64);

impl MessageId {
    pub fn slot(self) -> usize {
        self.0 as usize % MAX_OPEN_MESSAGES
    }

    pub fn from_bits(bits: u64) -> Self {
        Self(bits)
    }

    pub fn bits(self) -> u64 {
        self.0
    }

    /// Parses a frame's payload that is made of ids' [`bits`](Self::bits), in little-endian order.
    pub fn parse_list(payload: &[u8]) -> Result<impl Iterator<Item = Self>, Violation> {
        let (ids, []) = payload.as_chunks() else { return Err(Violation("a malformed list of messages")) };
        Ok(ids.iter().map(|id| Self(u64::from_le_bytes(*id))))
    }
}

wire_fields!(MessageId: 0);

/// The sender's half. A message stays open after its send has ended, until the receiver closes it.
#[derive(Debug)]
pub(crate) struct Outbox<S> {
    open: Slab<(MessageId, S)>,
    serial: u64,
}

impl<S: Copy> Outbox<S> {
    pub fn new() -> Self {
        Self { open: Slab::new(), serial: 0 }
    }

    /// `None` if too many are open.
    pub fn open(&mut self, send: S) -> Option<MessageId> {
        if self.open.len() == MAX_OPEN_MESSAGES {
            return None;
        }
        self.serial = self.serial % (u64::MAX >> SLOT_BITS) + 1;
        let id = MessageId(self.serial << SLOT_BITS | self.open.vacant_key() as u64);
        self.open.insert((id, send));
        Some(id)
    }

    pub fn get(&self, id: MessageId) -> Result<S, Violation> {
        let entry = self.open.get(id.slot()).filter(|(open, _)| *open == id);
        entry.map(|(_, send)| *send).ok_or(Violation("an answer to a message that is not open"))
    }

    pub fn close(&mut self, id: MessageId) -> Result<S, Violation> {
        self.get(id).map(|_| self.open.remove(id.slot()).1)
    }

    pub fn sends(&self) -> impl Iterator<Item = S> {
        self.open.iter().map(|(_, (_, send))| *send)
    }
}

/// The receiver's half: where each open message is. Frames about a closed one may still be on their way, so a failed
/// lookup is no violation.
#[derive(Debug)]
pub(crate) struct Inbox<P> {
    by_slot: Vec<Option<(MessageId, P)>>,
}

impl<P: Copy> Inbox<P> {
    pub fn new() -> Self {
        Self { by_slot: Vec::new() }
    }

    /// A sender uses a slot again only after it has heard that the last message there was closed.
    pub fn admit(&self, id: MessageId) -> Result<(), Violation> {
        match self.by_slot.get(id.slot()) {
            Some(Some(_)) => Err(Violation("a message was announced twice, or past the limit")),
            _ => Ok(()),
        }
    }

    pub fn place(&mut self, id: MessageId, place: P) {
        if self.by_slot.len() <= id.slot() {
            self.by_slot.resize(id.slot() + 1, None);
        }
        self.by_slot[id.slot()] = Some((id, place));
    }

    pub fn get(&self, id: MessageId) -> Option<P> {
        self.by_slot.get(id.slot())?.filter(|(open, _)| *open == id).map(|(_, place)| place)
    }

    pub fn close(&mut self, id: MessageId) {
        if self.get(id).is_some() {
            self.by_slot[id.slot()] = None;
        }
    }

    pub fn places(&self) -> impl Iterator<Item = P> {
        self.by_slot.iter().flatten().map(|(_, place)| *place)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::protocol::BOUNDARIES;

    #[test]
    fn a_list_is_of_whole_ids() {
        let bytes = [7u64, 1 << 40].map(u64::to_le_bytes).concat();
        assert!(MessageId::parse_list(&bytes).unwrap().eq([MessageId(7), MessageId(1 << 40)]));
        assert!(MessageId::parse_list(&bytes[1..]).is_err());
    }

    #[test]
    fn a_reused_slot_does_not_answer_to_the_old_id() {
        // The serial number crosses each boundary, then the whole id does, and then both wrap.
        let ends = BOUNDARIES.into_iter().chain([1 << (31 - SLOT_BITS), 1 << (32 - SLOT_BITS), 1 << (64 - SLOT_BITS)]);
        for end in ends {
            let mut outbox = Outbox { open: Slab::new(), serial: end - 2 };
            let old = outbox.open('a').unwrap();
            assert_eq!(outbox.close(old), Ok('a'));
            let new = outbox.open('b').unwrap();
            assert_eq!((new.slot(), outbox.get(new)), (old.slot(), Ok('b')));
            assert!(outbox.get(old).is_err() && new.bits() != 0);
        }
    }
}
