//! Work that needs the GIL and arises on a thread that must not take it. One Python thread in `_process.py` does it.

use std::collections::HashMap;
use std::mem;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Condvar, Mutex};
use std::task::{Wake, Waker};
use std::time::Duration;

use pyo3::prelude::*;

use crate::process::Process;
use crate::waiting::lock;

/// How many log records may wait. A program that holds the GIL for long must not make them pile up without bound.
const MAX_RECORDS: usize = 65_536;
const RETRY_INTERVAL: Duration = Duration::from_millis(100);
const WARNING: u8 = 30;

/// Something that the program has let go of, and that keeps an array alive while the library uses it.
pub trait Orphan: Send {
    /// Whether it may be dropped. If not, it arranges for `waker` to be woken, or says that it cannot.
    fn poll(&mut self, waker: &Waker) -> Progress;
}

pub enum Progress {
    Finished,
    WillWake,
    AskAgain,
}

#[derive(Default)]
pub struct Chores {
    queue: Mutex<Queue>,
    has_work: Condvar,
    next_key: AtomicU64,
}

#[derive(Default)]
struct Queue {
    /// Each with its level in `logging`.
    records: Vec<(u8, String)>,
    discarded_records: usize,
    orphans: HashMap<u64, Box<dyn Orphan>>,
    woken: Vec<u64>,
    to_ask_again: Vec<u64>,
    garbage: Vec<Box<dyn Send>>,
}

impl Chores {
    pub fn log(&self, level: u8, text: String) {
        self.add(|queue| match queue.records.len() {
            MAX_RECORDS.. => queue.discarded_records += 1,
            _ => queue.records.push((level, text)),
        });
    }

    /// Keeps `orphan` until it has finished.
    pub fn adopt(&self, orphan: Box<dyn Orphan>) {
        let key = self.next_key.fetch_add(1, Relaxed);
        self.add(|queue| {
            queue.orphans.insert(key, orphan);
            queue.woken.push(key);
        });
    }

    /// Has `garbage` dropped with the GIL held.
    pub fn discard(&self, garbage: Box<dyn Send>) {
        self.add(|queue| queue.garbage.push(garbage));
    }

    fn add(&self, change: impl FnOnce(&mut Queue)) {
        change(&mut lock(&self.queue));
        self.has_work.notify_one();
    }

    /// Polls the orphans that are due, and moves those that have finished to the garbage.
    fn poll_orphans(&'static self) {
        let due = {
            let queue = &mut *lock(&self.queue);
            [mem::take(&mut queue.woken), mem::take(&mut queue.to_ask_again)].concat()
        };
        for key in due {
            let Some(mut orphan) = lock(&self.queue).orphans.remove(&key) else { continue };
            let progress = orphan.poll(&Arc::new(OrphanWaker { chores: self, key }).into());
            let mut queue = lock(&self.queue);
            match progress {
                Progress::Finished => queue.garbage.push(orphan),
                Progress::WillWake => _ = queue.orphans.insert(key, orphan),
                Progress::AskAgain => {
                    queue.orphans.insert(key, orphan);
                    queue.to_ask_again.push(key);
                }
            }
        }
    }
}

struct OrphanWaker {
    chores: &'static Chores,
    key: u64,
}

impl Wake for OrphanWaker {
    fn wake(self: Arc<Self>) {
        self.chores.add(|queue| queue.woken.push(self.key));
    }
}

/// Blocks until `do_chores` may have something to do.
#[pyfunction]
pub fn wait_for_chores(py: Python<'_>) {
    let chores = &Process::get().chores;
    py.detach(|| {
        let is_idle = |it: &mut Queue| it.records.is_empty() && it.woken.is_empty() && it.garbage.is_empty();
        let queue = lock(&chores.queue);
        if queue.to_ask_again.is_empty() {
            drop(chores.has_work.wait_while(queue, is_idle));
        } else {
            drop(chores.has_work.wait_timeout_while(queue, RETRY_INTERVAL, is_idle));
        }
    });
}

/// Lets go of the arrays that are no longer in use, and returns the log's records. Calls must not overlap.
#[pyfunction]
pub fn do_chores(py: Python<'_>) -> Vec<(u8, String)> {
    let chores = &Process::get().chores;
    py.detach(|| chores.poll_orphans());
    let garbage = mem::take(&mut lock(&chores.queue).garbage);
    drop(garbage);
    let mut queue = lock(&chores.queue);
    let mut records = mem::take(&mut queue.records);
    if let count @ 1.. = mem::take(&mut queue.discarded_records) {
        records.push((WARNING, format!("{count} log records were discarded, since they came too quickly")));
    }
    records
}
