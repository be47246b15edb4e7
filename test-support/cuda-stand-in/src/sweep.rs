//! Faults for a sweep, which hit the library under test and spare the test's own calls and work.

use std::cell::Cell;
use std::ffi::c_char;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::SeqCst};

use parking_lot::RwLock;

use crate::abi::In;
use crate::error::{Error, Result};
use crate::exports::{NAMES, index_of};

thread_local! {
    static IS_SPARED: Cell<bool> = const { Cell::new(false) };
}

static TALLIES: [Tally; NAMES.len()] = [const { Tally::new() }; NAMES.len()];
static FAULT_LASTS: AtomicBool = AtomicBool::new(false);
static HAS_CRASHED: AtomicBool = AtomicBool::new(false);
/// Shared by the work that is running, so that a crash can wait for it to stop.
static RUNNING: RwLock<()> = RwLock::new(());

/// Of one function, since the fault was last set.
struct Tally {
    calls: AtomicU64,
    failures: AtomicU64,
    /// 0 for none.
    failing_call: AtomicU64,
}

impl Tally {
    const fn new() -> Self {
        Self { calls: AtomicU64::new(0), failures: AtomicU64::new(0), failing_call: AtomicU64::new(0) }
    }
}

/// Runs a call of export number `index`, unless it is to fail.
pub fn call(index: usize, body: impl FnOnce() -> Result) -> Result {
    if IS_SPARED.get() {
        return body();
    }
    let tally = &TALLIES[index];
    if tally.calls.fetch_add(1, SeqCst) + 1 == tally.failing_call.load(SeqCst) {
        if !FAULT_LASTS.load(SeqCst) {
            tally.failures.fetch_add(1, SeqCst);
            return Err(Error::OUT_OF_MEMORY);
        }
        HAS_CRASHED.store(true, SeqCst);
    }
    // Looked at again afterwards, since a wait that the crash ended has not seen its work done.
    let outcome = (!is_cut_off()).then(body);
    outcome.filter(|_| !is_cut_off()).unwrap_or_else(|| {
        drop(RUNNING.write());
        tally.failures.fetch_add(1, SeqCst);
        Err(Error::LAUNCH_FAILED)
    })
}

/// Has queued work share the fate of the thread that queues it.
pub fn exposed(work: impl FnOnce() + Send) -> impl FnOnce() + Send {
    let is_spared = IS_SPARED.get();
    move || {
        IS_SPARED.set(is_spared);
        let _running = (!is_spared).then(|| RUNNING.read());
        if !is_cut_off() {
            work();
        }
    }
}

/// Whether a lasting fault has ended what this thread is doing.
pub fn is_cut_off() -> bool {
    HAS_CRASHED.load(SeqCst) && !IS_SPARED.get()
}

/// Returns the setting that this thread had.
#[unsafe(export_name = "standInSpare")]
extern "C" fn spare(is_spared: bool) -> bool {
    IS_SPARED.replace(is_spared)
}

/// Ends any earlier fault and zeroes the tallies. An `nth` of 0 sets no new one. False for an unknown function.
#[unsafe(export_name = "standInAim")]
extern "C" fn aim(function: In<c_char>, nth: u64, lasts: bool) -> bool {
    for Tally { calls, failures, failing_call } in &TALLIES {
        [failing_call, calls, failures].iter().for_each(|count| count.store(0, SeqCst));
    }
    HAS_CRASHED.store(false, SeqCst);
    FAULT_LASTS.store(lasts, SeqCst);
    index_of(&function).map(|index| TALLIES[index].failing_call.store(nth, SeqCst)).is_some()
}

/// Calls, or only the failed ones. -1 for an unknown function.
#[unsafe(export_name = "standInTally")]
extern "C" fn tally(function: In<c_char>, failed: bool) -> i64 {
    let count = |Tally { calls, failures, .. }: &Tally| if failed { failures } else { calls }.load(SeqCst) as i64;
    index_of(&function).map_or(-1, |index| count(&TALLIES[index]))
}
