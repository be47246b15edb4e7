//! Device addresses: a range in which the CPU faults, handed out lowest first so that addresses recur.

use std::collections::BTreeMap;

use rustix::mm::{MapFlags, ProtFlags, mmap_anonymous};

use super::vmm::GRANULARITY;
use crate::error::{Error, Result, ensure, fatal};

const SIZE: usize = 256 << 30;

pub struct Arena {
    base: u64,
    /// The end of each range in use, by its start.
    used: BTreeMap<u64, u64>,
}

impl Default for Arena {
    fn default() -> Self {
        let flags = MapFlags::PRIVATE | MapFlags::NORESERVE;
        // SAFETY: the kernel chooses the address.
        let base = unsafe { mmap_anonymous(std::ptr::null_mut(), SIZE + GRANULARITY, ProtFlags::empty(), flags) };
        let base = base.unwrap_or_else(|error| fatal(format_args!("cannot reserve device addresses: {error}")));
        Self { base: (base as usize).next_multiple_of(GRANULARITY) as u64, used: BTreeMap::new() }
    }
}

impl Arena {
    pub fn take(&mut self, len: usize, alignment: usize) -> Result<u64> {
        ensure(len <= SIZE && alignment <= SIZE, Error::OUT_OF_MEMORY)?;
        let (len, alignment) = (len as u64, alignment as u64);
        let mut start = self.base.next_multiple_of(alignment);
        for (&used_start, &used_end) in &self.used {
            if start + len <= used_start {
                break;
            }
            start = used_end.next_multiple_of(alignment);
        }
        ensure(self.contains(start + len), Error::OUT_OF_MEMORY)?;
        self.used.insert(start, start + len);
        Ok(start)
    }

    pub fn give_back(&mut self, start: u64) {
        self.used.remove(&start);
    }

    pub fn contains(&self, address: u64) -> bool {
        (self.base..self.base + SIZE as u64).contains(&address)
    }
}
