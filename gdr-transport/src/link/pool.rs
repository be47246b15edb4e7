//! Staging memory that all of a context's links of one kind share, so that it does not grow with the number of peers.

use std::io;
use std::sync::Arc;

use parking_lot::Mutex;

use super::{Direction, Slot};
use crate::cuda::{CudaResult, Gpu, Pinnable};
use crate::os::{Mapping, Ranges, Span};

/// One link may hold this part of each area, so that a stalled peer leaves room for the others.
pub(super) const SHARES: usize = 4;

struct Area {
    memory: Pinnable,
    free: Ranges,
}

/// The directions have an area each: freeing an outgoing slot needs the peer to find an incoming one.
pub(super) struct Pool {
    areas: Mutex<[Area; 2]>,
    span: Span,
}

impl Pool {
    /// `share` is what one link may hold in each direction.
    pub fn new(share: usize) -> io::Result<Arc<Self>> {
        let len = (SHARES * share).next_multiple_of(rustix::param::page_size());
        let mapping = Arc::new(Mapping::private(2 * len)?);
        let area = |at| Area { memory: Pinnable::new(Arc::clone(&mapping), at, len), free: Ranges::new(len) };
        Ok(Arc::new(Self { areas: Mutex::new([0, len].map(area)), span: mapping.span() }))
    }

    /// Both areas.
    pub fn span(&self) -> Span {
        self.span
    }
}

/// One link's use of a pool. Whatever it holds goes back when it is dropped.
pub(super) struct Share {
    pool: Arc<Pool>,
    held: [Vec<Span>; 2],
}

impl Share {
    pub fn new(pool: Arc<Pool>) -> Self {
        Self { pool, held: Default::default() }
    }

    pub fn max_slot(&self) -> usize {
        (self.limit() / 2 / Ranges::GRANULE).max(1) * Ranges::GRANULE
    }

    /// A link that holds nothing may go past its share, as an eager message from a peer with larger settings needs.
    pub fn take(&mut self, direction: Direction, len: usize) -> Option<Slot> {
        let (limit, held) = (self.limit(), &mut self.held[direction as usize]);
        if !held.is_empty() && held.iter().map(|span| span.len.max(Ranges::GRANULE)).sum::<usize>() + len > limit {
            return None;
        }
        let area = &mut self.pool.areas.lock()[direction as usize];
        let span = area.memory.span().part(area.free.take(len)?, len);
        held.push(span);
        Some(Slot(span))
    }

    pub fn give_back(&mut self, direction: Direction, Slot(span): Slot) {
        self.held[direction as usize].retain(|held| *held != span);
        let area = &mut self.pool.areas.lock()[direction as usize];
        area.free.give_back(span.address - area.memory.span().address, span.len);
    }

    pub fn pin(&self, direction: Direction, gpu: &Arc<Gpu>) -> CudaResult<()> {
        self.pool.areas.lock()[direction as usize].memory.pin(gpu)
    }

    pub fn populate(&self) {
        self.pool.areas.lock().iter().for_each(|area| area.memory.populate());
    }

    fn limit(&self) -> usize {
        self.pool.span.len / 2 / SHARES
    }
}

impl Drop for Share {
    fn drop(&mut self) {
        for direction in [Direction::Outgoing, Direction::Incoming] {
            for span in std::mem::take(&mut self.held[direction as usize]) {
                self.give_back(direction, Slot(span));
            }
        }
    }
}
