//! The name of a peer.

use std::num::NonZeroU64;

const INDEX_BITS: u32 = 24;
/// The most that a context can have at once.
pub(crate) const MAX_PEERS: usize = 1 << INDEX_BITS;

/// Names a peer within its context. It is never reused; [`Context::endpoint`](crate::Context::endpoint) looks it up.
#[derive(Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord, derive_more::Debug, derive_more::Display)]
#[debug("PeerId({})", self.serial())]
#[display("peer {}", self.serial())]
pub struct PeerId(NonZeroU64);

impl PeerId {
    /// Serial numbers count a process's connections from 1. Their 40 bits last 35 years at a thousand a second.
    pub(crate) const fn new(serial: u64, index: usize) -> Self {
        assert!(index < MAX_PEERS);
        Self(NonZeroU64::new(serial << INDEX_BITS | index as u64).expect("serial numbers begin at 1"))
    }

    pub(crate) fn serial(self) -> u64 {
        self.0.get() >> INDEX_BITS
    }

    /// Its place among the context's peers, which a later one may take.
    #[inline]
    pub(crate) fn index(self) -> usize {
        self.0.get() as usize % MAX_PEERS
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::protocol::BOUNDARIES;

    #[test]
    fn a_name_does_not_come_back_past_a_boundary() {
        for (boundary, index) in BOUNDARIES.into_iter().zip([0, 7, MAX_PEERS - 1]) {
            let (early, late) = (PeerId::new(1, index), PeerId::new(boundary + 1, index));
            assert!(early < late);
            assert_eq!((late.to_string(), late.index()), (format!("peer {}", boundary + 1), index));
        }
    }
}
