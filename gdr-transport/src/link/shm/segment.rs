//! The shared memory of one direction. Its sender makes it and its receiver maps it; both write to it.

use std::io;
use std::os::fd::{BorrowedFd, OwnedFd};
use std::sync::Arc;
use std::sync::atomic::AtomicU64;

use crate::config::MAX_STAGING_SIZE;
use crate::cuda::Pinnable;
use crate::os::{Mapping, Ranges, Span};
use crate::protocol::{MAX_OPEN_MESSAGES, MessageId};

pub(super) const RING_LEN: usize = 64 << 10;

// Each of the first words has a pair of cache lines to itself, since processors fetch lines in pairs.
const ASLEEP: usize = 0;
const STATE: usize = 128;
const CONSUMED: usize = 256;
const RING: usize = 4096;
const CLAIMS: usize = RING + RING_LEN;
const SLOT_FLAGS: usize = CLAIMS + 8 * MAX_OPEN_MESSAGES;
/// The largest page size of any machine with a GPU.
const STAGING_ALIGNMENT: usize = 64 << 10;

#[derive(Debug, Clone)]
pub(super) struct Segment {
    mapping: Arc<Mapping>,
    staging_len: usize,
}

impl Segment {
    pub fn create(staging_len: usize) -> io::Result<(Self, OwnedFd)> {
        let (mapping, descriptor) = Mapping::shared(staging_offset(staging_len) + staging_len)?;
        Ok((Self { mapping: Arc::new(mapping), staging_len }, descriptor))
    }

    pub fn attach(descriptor: BorrowedFd<'_>, staging_len: usize) -> io::Result<Self> {
        if staging_len > MAX_STAGING_SIZE {
            return Err(io::Error::new(io::ErrorKind::InvalidData, "the peer's staging memory is over the limit"));
        }
        let mapping = Mapping::attach(descriptor, staging_offset(staging_len) + staging_len)?;
        Ok(Self { mapping: Arc::new(mapping), staging_len })
    }

    /// Set by the segment's maker before it sleeps; cleared by whoever then rings its bell.
    pub fn asleep(&self) -> &AtomicU64 {
        self.mapping.word(ASLEEP)
    }

    /// How far the maker has closed.
    pub fn state(&self) -> &AtomicU64 {
        self.mapping.word(STATE)
    }

    /// Bytes of the ring that the receiver has finished with, ever.
    pub fn consumed(&self) -> &AtomicU64 {
        self.mapping.word(CONSUMED)
    }

    pub fn ring(&self) -> Span {
        self.mapping.span().part(RING, RING_LEN)
    }

    pub fn ring_word(&self, offset: usize) -> &AtomicU64 {
        self.mapping.word(RING + offset)
    }

    /// Holds the id of the last message in this slot that was matched or withdrawn.
    pub fn claim(&self, id: MessageId) -> &AtomicU64 {
        self.mapping.word(CLAIMS + 8 * id.slot())
    }

    /// Non-zero while the receiver holds the slot at this offset of the staging memory.
    pub fn slot_flag(&self, offset: usize) -> &AtomicU64 {
        self.mapping.word(SLOT_FLAGS + offset / Ranges::GRANULE * 8)
    }

    pub fn staging(&self) -> Pinnable {
        Pinnable::new(Arc::clone(&self.mapping), staging_offset(self.staging_len), self.staging_len)
    }

    pub fn populate_ring(&self) {
        self.mapping.populate(0, CLAIMS + 4096);
    }
}

fn staging_offset(staging_len: usize) -> usize {
    (SLOT_FLAGS + staging_len.div_ceil(Ranges::GRANULE) * 8).next_multiple_of(STAGING_ALIGNMENT)
}
