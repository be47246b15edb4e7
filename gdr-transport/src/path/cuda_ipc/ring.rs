//! Device memory of our own that peers can map, for messages whose buffers they cannot.

use crate::cuda::{CudaResult, DeviceMemory};
use crate::os::{Ranges, Span};
use crate::path::Device;

/// Few and large, because processes that share a GPU pay for a switch whenever the ring fills or empties.
const CHUNKS: usize = 2;

pub(in crate::path) struct DeviceRing {
    memory: DeviceMemory,
    free: Ranges,
    max_chunk: usize,
}

impl<A> Device<A> {
    /// The ring, which is allocated now if this is its first use.
    pub fn ring(&mut self, len: usize) -> CudaResult<Span> {
        let ring = match &self.ring {
            Some(ring) => ring,
            None => {
                let max_chunk = len / CHUNKS / Ranges::GRANULE * Ranges::GRANULE;
                self.ring.insert(DeviceRing {
                    memory: DeviceMemory::new(&self.gpu, len)?,
                    free: Ranges::new(len),
                    max_chunk,
                })
            }
        };
        Ok(ring.memory.span())
    }

    /// A part of the ring for up to `len` bytes, and its offset. `None` while there is no room.
    pub fn take_ring_part(&mut self, len: usize) -> Option<(Span, usize)> {
        let ring = self.ring.as_mut()?;
        let len = len.min(ring.max_chunk);
        let offset = ring.free.take(len)?;
        Some((ring.memory.span().part(offset, len), offset))
    }

    pub fn free_ring_part(&mut self, offset: usize, len: usize) {
        self.ring.iter_mut().for_each(|ring| ring.free.give_back(offset, len));
    }
}
