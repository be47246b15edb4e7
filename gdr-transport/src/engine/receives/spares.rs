//! Storage for eager messages that wait for their receives, which is used again so that steady traffic allocates nothing.

use smallvec::SmallVec;

use crate::config::MAX_EAGER_LIMIT;
use crate::error::{Error, ErrorKind, Result, with_remedy};
use crate::os;

const INLINE: usize = 32;
/// The most heap that a waiting message takes without its bytes, while the tables grow.
const MESSAGE_COST: usize = 512;
/// How many messages, and how many more eager bytes, may wait without a look at the memory limits. The margin that each
/// look leaves has room for them.
const FIRST_LOOK: usize = 1024;
const BYTES_PER_LOOK: usize = 1 << 20;

pub(super) type EagerBytes = SmallVec<[u8; INLINE]>;

#[derive(Default)]
pub(super) struct Spares {
    /// By the logarithm of their capacity.
    by_size: [Vec<EagerBytes>; MAX_EAGER_LIMIT.ilog2() as usize + 1],
    kept: usize,
    limit: usize,
    /// How many bytes have been taken from the heap since the last look at the memory limits.
    allocated: usize,
    /// How many messages may wait before the next look.
    headroom: usize,
}

impl Spares {
    /// It keeps enough for what one peer can have waiting, with each length rounded up to a power of two.
    pub fn new(eager_credit: usize) -> Self {
        Self { limit: 2 * eager_credit, headroom: FIRST_LOOK, ..Self::default() }
    }

    /// Checks that there is memory for more than so many `messages`, since a failed allocation aborts. A message cannot
    /// be refused, so after an error its sender is dropped.
    #[inline]
    pub fn check_memory(&mut self, messages: usize) -> Result<()> {
        if messages < self.headroom && self.allocated < BYTES_PER_LOOK {
            return Ok(());
        }
        os::check_memory(messages * MESSAGE_COST + BYTES_PER_LOOK).map_err(|error| {
            let text = format!("there is no memory for more messages that have no receive: {}", with_remedy(&error));
            Error::new(ErrorKind::Limit, text)
        })?;
        self.headroom = self.headroom.max(messages + messages / 4);
        self.allocated = 0;
        Ok(())
    }

    pub fn copy_of(&mut self, bytes: &[u8]) -> EagerBytes {
        let capacity = bytes.len().next_power_of_two();
        let spare = self.by_size[capacity.ilog2() as usize].pop().inspect(|_| self.kept -= capacity);
        if spare.is_none() && capacity > INLINE {
            self.allocated += capacity;
        }
        let mut copy = spare.unwrap_or_else(|| EagerBytes::with_capacity(capacity));
        copy.extend_from_slice(bytes);
        copy
    }

    pub fn recycle(&mut self, mut used: EagerBytes) {
        if !used.spilled() {
            return;
        }
        if self.kept + used.capacity() > self.limit {
            // They may all be of sizes that no longer come.
            (self.by_size, self.kept) = Default::default();
        }
        used.clear();
        self.kept += used.capacity();
        self.by_size[used.capacity().ilog2() as usize].push(used);
    }
}
