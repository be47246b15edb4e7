//! How much memory this process holds.

use std::{fmt, fs};

use super::allocator::heap_bytes;

/// In bytes.
#[derive(Debug, Clone, Copy)]
pub struct Footprint {
    /// Allocated and not freed, whether touched or not.
    pub heap: usize,
    /// With shared memory that this process has touched.
    pub resident: usize,
}

impl Footprint {
    pub fn now() -> Self {
        let heap = heap_bytes();
        let pages: usize = fs::read_to_string("/proc/self/statm").unwrap().split(' ').nth(1).unwrap().parse().unwrap();
        Self { heap, resident: pages * rustix::param::page_size() }
    }

    pub fn growth(self) -> Self {
        let now = Self::now();
        Self { heap: now.heap.saturating_sub(self.heap), resident: now.resident.saturating_sub(self.resident) }
    }
}

impl fmt::Display for Footprint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} KiB of heap, {} KiB resident", self.heap >> 10, self.resident >> 10)
    }
}
