//! The library's segment in miniature, so that a few records go round its ring.

use std::rc::Rc;

use crate::atomics::SharedWord;
use crate::cuda::Pinnable;
use crate::memory::{Area, FirstWord, Span};
use crate::os::Ranges;
use crate::protocol::MessageId;

pub(super) const RING_LEN: usize = 4096;

pub(super) struct Front {
    pub asleep: Apart,
    pub state: Apart,
    pub consumed: Apart,
    ring: Rc<Area>,
    message: MessageWords,
    /// One slot.
    staging: Rc<Area>,
    slot_flag: SharedWord,
}

#[derive(Default)]
pub(super) struct Apart(pub SharedWord);

#[derive(Default)]
pub(super) struct MessageWords {
    pub claim: SharedWord,
    pub steps_left: std::sync::atomic::AtomicU64,
}

#[derive(Clone)]
pub(super) struct Segment(Rc<Front>);

// SAFETY: loom runs all of a model's threads on one, in turn.
unsafe impl Send for Segment {}

impl Segment {
    pub fn new() -> Self {
        let (asleep, state, consumed, message, slot_flag) = Default::default();
        let (ring, staging) = (Area::new(RING_LEN), Area::new(Ranges::GRANULE));
        Self(Rc::new(Front { asleep, state, consumed, ring, message, staging, slot_flag }))
    }

    pub fn front(&self) -> &Front {
        &self.0
    }

    pub fn slot_flag(&self, offset: usize) -> &SharedWord {
        assert_eq!(offset, 0);
        &self.0.slot_flag
    }

    pub fn staging(&self) -> Pinnable {
        Pinnable(self.0.staging.span())
    }

    pub fn populate_ring(&self) {}
}

impl Front {
    pub fn ring(&self) -> Span {
        self.ring.span()
    }

    pub fn ring_word(&self, position: usize) -> &FirstWord {
        self.ring.word(position % RING_LEN)
    }

    pub fn message(&self, id: MessageId) -> &MessageWords {
        assert_eq!(id.slot(), 0);
        &self.message
    }
}
