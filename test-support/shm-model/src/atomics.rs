//! Loom's atomics, with a way to take away any one ordering that the library's source asks for.

use std::cell::{Cell, RefCell};
use std::collections::BTreeSet;
use std::panic::Location;
use std::sync::atomic::Ordering::{self, Relaxed};

/// An atomic operation or a fence in the source.
pub type Site = &'static Location<'static>;

// Loom runs all of a model's threads on the one that started it.
thread_local! {
    static USED: RefCell<BTreeSet<Site>> = RefCell::default();
    static WEAKENED: Cell<Option<Site>> = Cell::default();
}

/// The sites that have asked for more than `Relaxed` since the last call.
pub fn orderings_used() -> BTreeSet<Site> {
    USED.take()
}

/// From now on the operation there is `Relaxed`, or the fence there does nothing.
pub fn weaken(site: Option<Site>) {
    WEAKENED.set(site);
}

#[track_caller]
fn granted(asked: Ordering) -> Ordering {
    let site = Location::caller();
    if asked != Relaxed {
        USED.with_borrow_mut(|used| used.insert(site));
    }
    if WEAKENED.get() == Some(site) { Relaxed } else { asked }
}

#[track_caller]
pub fn fence(ordering: Ordering) {
    if granted(ordering) != Relaxed {
        loom::sync::atomic::fence(ordering);
    }
}

#[derive(Default)]
pub struct SharedWord(loom::sync::atomic::AtomicU64);

impl SharedWord {
    #[track_caller]
    pub fn load(&self, ordering: Ordering) -> u64 {
        self.0.load(granted(ordering))
    }

    #[track_caller]
    pub fn store(&self, value: u64, ordering: Ordering) {
        self.0.store(value, granted(ordering));
    }

    #[track_caller]
    pub fn swap(&self, value: u64, ordering: Ordering) -> u64 {
        self.0.swap(value, granted(ordering))
    }

    #[track_caller]
    pub fn fetch_max(&self, value: u64, ordering: Ordering) -> u64 {
        self.0.fetch_max(value, granted(ordering))
    }
}
