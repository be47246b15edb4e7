//! Keeps messages in order while a receive that was given up is still moving its own.
//!
//! The library offers that message again only once it has arrived. A call that could match it waits here until then,
//! since it would otherwise take the next one.

use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Condvar, Mutex, PoisonError};
use std::time::{Duration, Instant};

use gdr_transport::{ErrorKind, PeerId};
use pyo3::prelude::*;

use crate::error::raise;
use crate::waiting::{in_slices, lock};

/// The messages that a call can match. With no peer, they are any peer's.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Filter {
    pub peer: Option<PeerId>,
    pub tag: u64,
    pub mask: u64,
}

impl Filter {
    fn overlaps(&self, other: &Self) -> bool {
        let shares_a_peer = self.peer.zip(other.peer).is_none_or(|(ours, theirs)| ours == theirs);
        shares_a_peer && (self.tag ^ other.tag) & self.mask & other.mask == 0
    }
}

/// The receives of one context whose messages are on their way back.
#[derive(Default)]
pub struct Returns {
    filters: Mutex<Vec<Filter>>,
    /// Their number, which spares the usual call the lock.
    count: AtomicUsize,
    ended: Condvar,
}

impl Returns {
    pub fn begin(&self, filter: Filter) {
        lock(&self.filters).push(filter);
        self.count.fetch_add(1, SeqCst);
    }

    pub fn end(&self, filter: Filter) {
        let mut filters = lock(&self.filters);
        let index = filters.iter().position(|it| *it == filter).expect("it has begun");
        filters.swap_remove(index);
        self.count.fetch_sub(1, SeqCst);
        self.ended.notify_all();
    }

    /// Whether none that `filter` could match is left within `timeout`.
    pub fn end_within(&self, filter: Filter, timeout: Duration) -> bool {
        let is_pending = |filters: &mut Vec<Filter>| filters.iter().any(|it| it.overlaps(&filter));
        self.count.load(SeqCst) == 0 || {
            let waited = self.ended.wait_timeout_while(lock(&self.filters), timeout, is_pending);
            !waited.unwrap_or_else(PoisonError::into_inner).1.timed_out()
        }
    }

    /// Waits until none that `filter` could match is left, and returns what is left of `timeout`.
    pub fn wait(&self, py: Python<'_>, filter: Filter, timeout: Option<Duration>) -> PyResult<Option<Duration>> {
        if self.count.load(SeqCst) == 0 {
            return Ok(timeout);
        }
        let start = Instant::now();
        match in_slices(py, timeout, |slice| self.end_within(filter, slice).then_some(()))? {
            Some(()) => Ok(timeout.map(|timeout| timeout.saturating_sub(start.elapsed()))),
            None => Err(raise(py, ErrorKind::Timeout, "the message of an interrupted receive has not arrived in time")),
        }
    }
}
