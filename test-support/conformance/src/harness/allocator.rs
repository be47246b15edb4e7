//! Counts this program's allocations and their bytes, which include the library's and not the driver's.

use std::alloc::{GlobalAlloc, Layout, System};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU64, AtomicUsize};

struct Counting {
    calls: AtomicU64,
    bytes: AtomicUsize,
}

#[global_allocator]
static ALLOCATOR: Counting = Counting { calls: AtomicU64::new(0), bytes: AtomicUsize::new(0) };

/// By all threads so far.
pub fn allocations() -> u64 {
    ALLOCATOR.calls.load(Relaxed)
}

/// Allocated and not yet freed.
pub(super) fn heap_bytes() -> usize {
    ALLOCATOR.bytes.load(Relaxed)
}

impl Counting {
    fn count(&self, layout: Layout) {
        self.calls.fetch_add(1, Relaxed);
        self.bytes.fetch_add(layout.size(), Relaxed);
    }
}

// SAFETY: every call goes on to the system's allocator.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        self.count(layout);
        // SAFETY: passed on to the caller.
        unsafe { System.alloc(layout) }
    }

    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        self.count(layout);
        // SAFETY: passed on to the caller.
        unsafe { System.alloc_zeroed(layout) }
    }

    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        self.bytes.fetch_sub(layout.size(), Relaxed);
        // SAFETY: passed on to the caller.
        unsafe { System.dealloc(block, layout) }
    }
}
