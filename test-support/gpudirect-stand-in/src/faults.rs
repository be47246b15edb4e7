//! Counts the calls of each function that can fail, and fails the one that a test names.

use std::collections::BTreeMap;
use std::ffi::{CStr, CString, c_char};

use parking_lot::Mutex;

/// No entry is ever removed.
static FUNCTIONS: Mutex<BTreeMap<CString, Tally>> = Mutex::new(BTreeMap::new());

#[derive(Clone, Copy, Default)]
#[repr(C)]
struct Tally {
    calls: u64,
    failures: u64,
    /// How many calls from now one is to fail, or 0.
    countdown: u64,
}

/// Lists a function that the program has loaded, whether or not it ever calls it.
pub fn declare(function: &CStr) {
    FUNCTIONS.lock().entry(function.into()).or_default();
}

/// Counts a call, and tells whether it is to fail.
pub fn strikes(function: &CStr) -> bool {
    let mut functions = FUNCTIONS.lock();
    let tally = functions.get_mut(function).expect("a declared function");
    let strikes = tally.countdown == 1;
    tally.calls += 1;
    tally.failures += u64::from(strikes);
    tally.countdown = tally.countdown.saturating_sub(1);
    strikes
}

/// Has the `nth` call from now fail, or with 0 none.
#[unsafe(export_name = "gpuDirectStandInFail")]
unsafe extern "C" fn fail(function: *const c_char, nth: u64) {
    // SAFETY: the caller passes a C string.
    FUNCTIONS.lock().entry(unsafe { CStr::from_ptr(function) }.into()).or_default().countdown = nth;
}

/// Gives the name of the function at `index` and its tally, or null past the last.
#[unsafe(export_name = "gpuDirectStandInTally")]
extern "C" fn tally(index: usize, tally: &mut Tally) -> *const c_char {
    FUNCTIONS.lock().iter().nth(index).map_or(std::ptr::null(), |(name, found)| {
        *tally = *found;
        name.as_ptr()
    })
}
