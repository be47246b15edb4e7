//! The shared memory of one direction. Its sender makes it and its receiver maps it; both write to it.

use std::io;
use std::mem::offset_of;
use std::os::fd::{BorrowedFd, OwnedFd};
use std::sync::Arc;
use std::sync::atomic::AtomicU64;

use crate::config::MAX_STAGING_SIZE;
use crate::cuda::Pinnable;
use crate::os::{Mapping, Ranges, Span};
use crate::protocol::{MAX_OPEN_MESSAGES, MessageId};

pub(super) const RING_LEN: usize = 64 << 10;

const SLOT_FLAGS: usize = size_of::<Front>();
/// The largest page size of any machine with a GPU.
const STAGING_ALIGNMENT: usize = 64 << 10;

/// What every segment starts with. The flags of the staging slots follow, and then the staging memory.
#[repr(C)]
pub(super) struct Front {
    /// Set by the segment's maker before it sleeps; cleared by whoever then rings its bell.
    pub asleep: Apart,
    /// How far the maker has closed.
    pub state: Apart,
    /// Bytes of the ring that the receiver has finished with, ever.
    pub consumed: Apart,
    ring: [AtomicU64; RING_LEN / 8],
    messages: [MessageWords; MAX_OPEN_MESSAGES],
}

/// A word with a pair of cache lines to itself, since processors fetch lines in pairs.
#[repr(C, align(128))]
pub(super) struct Apart(pub AtomicU64);

/// What the two sides settle about an announced message without a frame.
#[repr(C)]
pub(super) struct MessageWords {
    /// The last claim that was made on a message in this slot.
    pub claim: AtomicU64,
    /// The steps of a CMA copy from both ends that neither side has taken.
    pub steps_left: AtomicU64,
}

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

    #[inline]
    pub fn front(&self) -> &Front {
        // SAFETY: the mapping is long enough, page-aligned, and lives as long as `self`; any bytes are valid atomics.
        unsafe { &*self.mapping.span().as_ptr() }
    }

    /// Non-zero while the receiver holds the slot at this offset of the staging memory.
    pub fn slot_flag(&self, offset: usize) -> &AtomicU64 {
        self.mapping.word(SLOT_FLAGS + offset / Ranges::GRANULE * 8)
    }

    pub fn staging(&self) -> Pinnable {
        Pinnable::new(Arc::clone(&self.mapping), staging_offset(self.staging_len), self.staging_len)
    }

    pub fn populate_ring(&self) {
        self.mapping.populate(0, offset_of!(Front, messages) + 4096);
    }
}

impl Front {
    #[inline]
    pub fn ring(&self) -> Span {
        Span { address: self.ring.as_ptr().expose_provenance(), len: RING_LEN }
    }

    /// The word at a position, which counts the ring's bytes over all its laps.
    #[inline]
    pub fn ring_word(&self, position: usize) -> &AtomicU64 {
        &self.ring[position % RING_LEN / 8]
    }

    pub fn message(&self, id: MessageId) -> &MessageWords {
        &self.messages[id.slot()]
    }
}

fn staging_offset(staging_len: usize) -> usize {
    (SLOT_FLAGS + staging_len.div_ceil(Ranges::GRANULE) * 8).next_multiple_of(STAGING_ALIGNMENT)
}
