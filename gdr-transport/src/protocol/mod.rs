//! Frames, matching, credits, and the state machines of a send and a receive. Pure: no I/O, CUDA or clock.
//!
//! A short message travels in one [`Frame::Eager`], paid for with credit. Any other goes by rendezvous: it is announced
//! by its envelope (RTS), accepted by its receiver (CTS), and stays open until exactly one [`Frame::Closed`] (FIN).

#![forbid(unsafe_code)]

mod access;
mod buckets;
mod credit;
mod fifo;
mod frame;
mod history;
mod matching;
#[cfg(test)]
mod matching_simulation;
#[cfg(test)]
mod matching_tests;
mod open;
mod peer_id;
mod port;
mod recv;
mod send;
mod shape;
#[cfg(test)]
pub(crate) mod simulation;
mod wire;

pub(crate) use access::{Access, AccessId, AccessWindow, Refusal, RegionSecret};
pub(crate) use credit::{COST_PER_MESSAGE, CreditOwed, MAX_EAGER_LIMIT, SendCredit};
pub(crate) use fifo::Ticket;
pub(crate) use frame::{
    Acceptance, Ending, ExportId, Exposed, Frame, GpuId, HandleKind, MAX_WINDOWS, RemoteKeys, Urgency, Window,
};
pub(crate) use history::MatchHistory;
pub(crate) use matching::{Filter, Matcher, PostedKey, UnexpectedKey};
pub(crate) use open::{Inbox, MAX_OPEN_MESSAGES, MessageId, Outbox};
pub(crate) use peer_id::MAX_PEERS;
pub use peer_id::PeerId;
pub(crate) use port::{Bid, Port, Role, Verdict};
pub(crate) use recv::{Fate, RecvState};
pub(crate) use send::{SendState, Short};
pub(crate) use wire::MAX_HEADER_LEN;

/// What is known of a message before its bytes are received.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Envelope {
    pub(crate) peer: PeerId,
    pub(crate) tag: u64,
    pub(crate) word: u64,
    pub(crate) len: usize,
}

impl Envelope {
    /// The other side.
    pub fn peer(&self) -> PeerId {
        self.peer
    }

    /// The tag that it was sent with.
    pub fn tag(&self) -> u64 {
        self.tag
    }

    /// The user word that it was sent with.
    pub fn word(&self) -> u64 {
        self.word
    }

    /// Its length in bytes.
    pub fn len(&self) -> usize {
        self.len
    }

    /// Whether it has no bytes.
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }
}

/// Something that a correct peer never sends. It ends the connection.
#[derive(Debug, Clone, Copy, PartialEq, Eq, thiserror::Error)]
#[error("the peer broke the protocol: {0}")]
pub(crate) struct Violation(pub &'static str);

impl Violation {
    pub const BAD_ACCEPTANCE: Self = Self("a message was accepted in a way that it cannot take");
    pub const STRAY_BYTES: Self = Self("a control frame came with message bytes");
}

/// Where a counter that is too narrow, or is compared with a narrower copy, goes wrong. Tests start just below each.
#[cfg(test)]
pub(crate) const BOUNDARIES: [u64; 3] = [1 << 16, 1 << 31, 1 << 32];
