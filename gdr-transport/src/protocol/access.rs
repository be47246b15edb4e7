//! Gets and puts. Each is an *access* to a region: a request, one announced message, and the owner's answer.
//!
//! ```text
//! get:  AccessLayout... Access  -->                  put:  AccessLayout... Access, Announce  -->
//!                       <--  Reply, Announce                    ... as for any message ...
//!            ... as for any message ...                                        <--  Served
//!                       <--  Served
//! ```
//!
//! That message takes no part in matching, since the frame before its `Announce` says whom it is for.

use super::Violation;
use super::wire::{Field, wire_enum, wire_fields};

/// Names an access from its request to its `Served`.
pub(crate) type AccessId = u16;
/// The part of a region's key that cannot be guessed.
pub(crate) type RegionSecret = [u8; 16];

/// What an access asks for.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct Access {
    pub secret: RegionSecret,
    pub is_put: bool,
    /// Where its bytes begin in the region, or what the offsets of its layout count from.
    pub offset: usize,
    pub len: usize,
    /// Whether the owner's program gets an empty message with this tag and word once the access has succeeded.
    pub notifies: bool,
    pub tag: u64,
    pub word: u64,
}

wire_fields!(Access: secret, is_put, offset, len, notifies, tag, word);

wire_enum! {
    /// Why an access has not succeeded at the owner.
    Refusal {
        0 NoRegion,
        1 ReadOnly,
        2 OutOfBounds,
        3 TooManyNotifications,
        4 Failed,
        5 Closing,
    }
}

/// What one peer's accesses may take of an owner's memory. Both sides count it, from each request to its `Served`.
#[derive(Debug, Default)]
pub(crate) struct AccessWindow {
    used: usize,
}

impl AccessWindow {
    /// With no layouts, the window has room for 1,025 accesses.
    const COST_PER_ACCESS: usize = 64 << 10;
    /// The longest layout fits on its own.
    const LIMIT: usize = (64 << 20) + Self::COST_PER_ACCESS + 8;

    /// Whether there is room for an access whose layout takes `layout_len` bytes on the wire.
    pub fn has_room(&self, layout_len: usize) -> bool {
        self.used + layout_len + Self::COST_PER_ACCESS <= Self::LIMIT
    }

    pub fn is_empty(&self) -> bool {
        self.used == 0
    }

    pub fn add(&mut self, layout_len: usize) {
        self.used += layout_len + Self::COST_PER_ACCESS;
    }

    pub fn remove(&mut self, layout_len: usize) {
        self.used -= layout_len + Self::COST_PER_ACCESS;
    }
}
