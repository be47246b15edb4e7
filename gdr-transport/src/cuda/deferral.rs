//! Frees that must not run while a stream waits for a message.
//!
//! Freeing, unmapping and unpinning wait for all of a context's streams, and block every other thread's calls
//! meanwhile. The call that they block may be the very send that the awaited message answers.
//! [compute-sanitizer](super::sanitizer) makes more calls behave so.
//!
//! So while a [`FreeGuard`] exists they go into a [backlog](super::backlog), which is freed with the last guard. A
//! graph or a busy stream may keep a guard for good, so past a bound the program's calls free the backlog whenever no
//! step is outstanding. Only a thread of the program can: it is then not launching a graph, which nothing announces.

use std::sync::Weak;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::thread;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use slab::Slab;

use super::backlog::{Backlog, PendingFree};
use super::cleanup::{finish_before_exit, spawn_cleanup, wait_for_background};
use crate::os;

/// How long a call waits for the next step to pass before it leaves the backlog as it is.
const PATIENCE: Duration = Duration::from_millis(50);
pub(super) const POLL_INTERVAL: Duration = Duration::from_micros(100);

struct Deferral {
    /// Each guard's steps, or `None` if it has no way to tell whether its stream waits.
    guards: Slab<Option<Weak<dyn StepCount>>>,
    /// How many of the guards are those of graphs, which outlast their steps.
    graphs: usize,
    backlog: Backlog,
}

/// The state is for the whole process, as the driver's lock is. No driver call is made under this lock.
static DEFERRAL: Mutex<Deferral> = Mutex::new(Deferral { guards: Slab::new(), graphs: 0, backlog: Backlog::new() });
/// Held from the check for guards to the end of a free. A new step takes and releases it before it is queued.
static FREEING: Mutex<()> = Mutex::new(());
/// Copies of the backlog's answers, for calls that cannot afford the lock.
static IS_DUE_FOR_TRANSFERS: AtomicBool = AtomicBool::new(false);
static IS_DUE_BESIDE_GRAPHS: AtomicBool = AtomicBool::new(false);
static IS_FULL: AtomicBool = AtomicBool::new(false);

/// A channel's end or a graph, which can tell whether it has steps that may be waiting.
pub(crate) trait StepCount: Send + Sync {
    /// How many steps are queued and have not passed. A graph's launches count as one, since nothing tells how many.
    fn outstanding(&self) -> u64;
}

/// Defers frees, on behalf of a stream that may be waiting. Dropping it makes no CUDA call, and does not block.
#[derive(Debug)]
pub(crate) struct FreeGuard {
    key: usize,
    is_for_graph: bool,
}

impl FreeGuard {
    /// A guard for a step that waits for as long as the guard exists.
    pub fn new() -> Self {
        let guard = Self::add(None, false);
        Self::let_frees_finish();
        guard
    }

    /// A guard for steps that come and go. Call [`let_frees_finish`](Self::let_frees_finish) before queueing each.
    pub fn watching(steps: Weak<dyn StepCount>) -> Self {
        Self::add(Some(steps), false)
    }

    /// As [`watching`](Self::watching), for the launches of a graph.
    pub(super) fn for_graph(launches: Weak<dyn StepCount>) -> Self {
        Self::add(Some(launches), true)
    }

    fn add(steps: Option<Weak<dyn StepCount>>, is_for_graph: bool) -> Self {
        finish_before_exit();
        update(|deferral| {
            deferral.graphs += usize::from(is_for_graph);
            Self { key: deferral.guards.insert(steps), is_for_graph }
        })
    }

    /// Waits for a free that began before the caller's step counted as outstanding, and would wait for it.
    pub fn let_frees_finish() {
        drop(FREEING.lock());
    }
}

impl Drop for FreeGuard {
    fn drop(&mut self) {
        let items = update(|deferral| {
            deferral.graphs -= usize::from(self.is_for_graph);
            deferral.guards.remove(self.key);
            if deferral.is_guarded() { Vec::new() } else { deferral.backlog.take_all() }
        });
        if !items.is_empty() {
            spawn_cleanup(|| items.into_iter().for_each(free_or_defer));
        }
    }
}

impl Deferral {
    fn is_guarded(&self) -> bool {
        !self.guards.is_empty()
    }
}

fn update<T>(change: impl FnOnce(&mut Deferral) -> T) -> T {
    let mut deferral = DEFERRAL.lock();
    let value = change(&mut deferral);
    IS_DUE_FOR_TRANSFERS.store(deferral.backlog.is_due_for_transfers(), Relaxed);
    IS_DUE_BESIDE_GRAPHS.store(deferral.graphs > 0 && deferral.backlog.is_past_bound(), Relaxed);
    IS_FULL.store(deferral.backlog.is_full(), Relaxed);
    value
}

/// Makes a driver call only if no [`FreeGuard`] exists.
pub(super) fn unless_a_stream_waits(call: impl FnOnce()) {
    if !DEFERRAL.lock().is_guarded() {
        let _freeing = FREEING.lock();
        if !DEFERRAL.lock().is_guarded() {
            call();
        }
    }
}

/// Adds `pending` to the backlog, or returns it if no [`FreeGuard`] exists.
fn defer_if_guarded(pending: PendingFree) -> Option<PendingFree> {
    update(|deferral| {
        if !deferral.is_guarded() {
            return Some(pending);
        }
        deferral.backlog.push(pending);
        None
    })
}

/// Frees `pending` now, or while a [`FreeGuard`] exists, adds it to the backlog without blocking.
pub(super) fn free_or_defer(pending: PendingFree) {
    let Some(pending) = defer_if_guarded(pending) else { return };
    let _freeing = FREEING.lock();
    if let Some(pending) = defer_if_guarded(pending) {
        pending.item.free();
    }
}

/// As [`free_or_defer`], for a caller that must not call the driver.
pub(super) fn spawn_free_or_defer(pending: PendingFree) {
    if let Some(pending) = defer_if_guarded(pending) {
        finish_before_exit();
        spawn_cleanup(|| free_or_defer(pending));
    }
}

pub(super) fn with_backlog<T>(change: impl FnOnce(&mut Backlog) -> T) -> T {
    update(|deferral| change(&mut deferral.backlog))
}

/// Whether a step has kept so much from being freed that transfers and channels must take ways that leave nothing more.
#[inline]
pub(crate) fn is_backlog_full() -> bool {
    IS_FULL.load(Relaxed)
}

#[inline]
pub(crate) fn is_backlog_due_for_transfers() -> bool {
    IS_DUE_FOR_TRANSFERS.load(Relaxed)
}

#[inline]
pub(crate) fn is_backlog_due_beside_graphs() -> bool {
    IS_DUE_BESIDE_GRAPHS.load(Relaxed)
}

/// Frees the backlog if it is past its bound and no step is outstanding. It is for the start of a call that acquires
/// more, with no lock held, and does nothing on the library's own threads.
pub(crate) fn free_backlog() {
    if !os::is_library_thread() && with_backlog(|backlog| backlog.is_due()) {
        free_once_steps_have_passed();
    }
}

/// Frees the backlog if a graph keeps it past its bound and no step is outstanding. It waits for no step, and is
/// otherwise as [`free_backlog`].
pub(crate) fn free_beside_idle_graphs() {
    if is_backlog_due_beside_graphs() && !os::is_library_thread() {
        _ = unless_a_step_is_outstanding((), |()| free_while_no_step_waits());
    }
}

/// As [`free_beside_idle_graphs`], for a call that has just left device memory for the clean-up thread to drop.
pub(crate) fn free_after_drop() {
    if DEFERRAL.lock().graphs > 0 && !os::is_library_thread() {
        wait_for_background();
        free_beside_idle_graphs();
    }
}

/// Passes `value` to `free`, or gives it back if a step is outstanding. It is for a thread of the program.
pub(super) fn unless_a_step_is_outstanding<T>(value: T, free: impl FnOnce(T)) -> Result<(), T> {
    let _freeing = FREEING.lock();
    if outstanding_steps() > 0 {
        return Err(value);
    }
    free(value);
    Ok(())
}

/// Waits for as long as steps keep passing, so that a stream that is never idle does not keep the backlog for good.
fn free_once_steps_have_passed() {
    let waits = with_backlog(|backlog| backlog.is_worth_a_wait());
    let (mut fewest, mut deadline) = (u64::MAX, Instant::now());
    loop {
        let freeing = FREEING.lock();
        let outstanding = outstanding_steps();
        if outstanding == 0 {
            return free_while_no_step_waits();
        }
        drop(freeing);
        if outstanding < fewest {
            (fewest, deadline) = (outstanding, Instant::now() + PATIENCE);
        }
        if !waits || Instant::now() >= deadline {
            return with_backlog(|backlog| backlog.note_stall(waits));
        }
        thread::sleep(POLL_INTERVAL);
    }
}

/// Frees the backlog. The caller's lock on `FREEING` does not stop a graph's launch, so each free checks again.
fn free_while_no_step_waits() {
    for pending in with_backlog(Backlog::take_all) {
        let unguarded = if outstanding_steps() == 0 { Some(pending) } else { defer_if_guarded(pending) };
        if let Some(pending) = unguarded {
            pending.item.free();
        }
    }
}

fn outstanding_steps() -> u64 {
    let guards = DEFERRAL.lock().guards.clone();
    let outstanding = guards.into_iter().map(|(_, steps)| match steps {
        Some(steps) => steps.upgrade().map_or(0, |steps| steps.outstanding()),
        None => 1,
    });
    outstanding.fold(0, u64::saturating_add)
}
