//! Measures how much of the heap one thread holds.

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;

thread_local! {
    /// Bytes held now and at most, beyond those held when the measurement began.
    static HELD: Cell<(isize, isize)> = const { Cell::new((0, 0)) };
}

/// The system's allocator, with a count for each thread.
#[derive(Debug)]
pub struct WatchedHeap;

pub(super) fn peak_of<T>(body: impl FnOnce() -> T) -> (T, usize) {
    HELD.set((0, 0));
    (body(), HELD.get().1.cast_unsigned())
}

fn count(bytes: isize) {
    let (held, peak) = HELD.get();
    HELD.set((held.wrapping_add(bytes), peak.max(held.wrapping_add(bytes))));
}

// SAFETY: every call goes on to the system's allocator.
unsafe impl GlobalAlloc for WatchedHeap {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        count(layout.size().cast_signed());
        // SAFETY: passed on to the caller.
        unsafe { System.alloc(layout) }
    }

    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        count(layout.size().cast_signed());
        // SAFETY: passed on to the caller.
        unsafe { System.alloc_zeroed(layout) }
    }

    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        count(-layout.size().cast_signed());
        // SAFETY: passed on to the caller.
        unsafe { System.dealloc(block, layout) }
    }
}
