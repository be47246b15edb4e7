//! Call counts, injected faults and leak counters: the exports that a real driver lacks.

use std::ffi::c_char;
use std::sync::atomic::{AtomicU32, AtomicU64, Ordering::SeqCst};

use crate::abi::In;
use crate::error::Result;
use crate::exports::{NAMES, index_of};
use crate::memory::Kind;
use crate::{driver, queue, sweep};

const EVERY_CALL: u64 = 0;

static METERS: [Meter; NAMES.len()] = [const { Meter::new() }; NAMES.len()];

/// Free of locks, so that a forked child can still be told that it has no driver.
struct Meter {
    calls: AtomicU64,
    failing_call: AtomicU64,
    code: AtomicU32,
}

impl Meter {
    const fn new() -> Self {
        Self { calls: AtomicU64::new(0), failing_call: AtomicU64::new(EVERY_CALL), code: AtomicU32::new(0) }
    }

    fn named(function: &In<c_char>) -> Option<&'static Self> {
        index_of(function).map(|index| &METERS[index])
    }
}

/// Counts a call of export number `index`, and runs it unless it is to fail.
pub fn dispatch(index: usize, body: impl FnOnce() -> Result) -> u32 {
    let meter = &METERS[index];
    let call = meter.calls.fetch_add(1, SeqCst) + 1;
    let code = meter.code.load(SeqCst);
    if code != 0 && [EVERY_CALL, call].contains(&meter.failing_call.load(SeqCst)) {
        return code;
    }
    // The other exports play the kernel's half of the driver, which a network card reaches without its locks.
    let is_public = NAMES[index].starts_with("cu");
    let outcome = if !is_public {
        body()
    } else if NAMES[index] == "cuStreamEndCapture" {
        // A capture ends even if this call fails.
        let ended = driver::admit().and_then(|()| body());
        sweep::call(index, || ended)
    } else {
        driver::admit().and_then(|()| sweep::call(index, body))
    };
    queue::wait_for_room();
    outcome.err().map_or(0, |error| error.0)
}

/// Has the `nth` next call, or every call if that is 0, return `code`; code 0 clears. False for an unknown function.
#[unsafe(export_name = "standInFail")]
extern "C" fn fail(function: In<c_char>, nth: u64, code: u32) -> bool {
    let Some(meter) = Meter::named(&function) else { return false };
    meter.code.store(0, SeqCst);
    meter
        .failing_call
        .store(if nth == EVERY_CALL { nth } else { meter.calls.load(SeqCst).saturating_add(nth) }, SeqCst);
    meter.code.store(code, SeqCst);
    true
}

/// -1 for an unknown function.
#[unsafe(export_name = "standInCalls")]
extern "C" fn calls(function: In<c_char>) -> i64 {
    Meter::named(&function).map_or(-1, |meter| meter.calls.load(SeqCst) as i64)
}

/// -1 for an unknown counter.
#[unsafe(export_name = "standInLive")]
extern "C" fn live(what: In<c_char>) -> i64 {
    let Ok(driver) = driver::lock() else { return 0 };
    let registered = || driver.memory.regions().filter(|region| matches!(region.kind, Kind::Registered));
    let count = match what.text() {
        Ok("ipc-imports") => driver.memory.ipc_opens(),
        Ok("vmm-imports") => driver.memory.vmm_imports(),
        Ok("registrations") => registered().count(),
        Ok("dangling-registrations") => registered().filter(|region| !is_mapped(region.start)).count(),
        Ok("pins") => driver.memory.pin_count(),
        Ok("streams") => driver.streams.values().filter(|stream| !stream.is_built_in()).count(),
        Ok("staged-copies") => driver.staged_copies,
        Ok("events") => driver.events.len(),
        Ok("allocations") => driver.memory.regions().filter(|region| matches!(region.kind, Kind::Device(_))).count(),
        _ => return -1,
    };
    count as i64
}

fn is_mapped(address: u64) -> bool {
    let page = address as usize & !(rustix::param::page_size() - 1);
    // SAFETY: with this flag the call only checks the range.
    unsafe { libc::msync(page as *mut _, 1, libc::MS_ASYNC) == 0 }
}
