//! The stand-in driver's faults for a sweep over the calls of the library under test.

use std::ffi::c_char;
use std::sync::OnceLock;

use cudarc::driver::sys;

use crate::driver_present;
use crate::stand_in::c_name;

/// Fails and counts the calls of every thread, except those made [with a context current](crate::Gpu::with_current)
/// by this crate, and those that are [spared](Self::spare).
#[derive(Clone, Copy, Debug)]
pub struct Sweep {
    spare: extern "C" fn(is_spared: bool) -> bool,
    aim: unsafe extern "C" fn(function: *const c_char, nth: u64, lasts: bool) -> bool,
    tally: unsafe extern "C" fn(function: *const c_char, failed: bool) -> i64,
}

impl Sweep {
    /// `None` on a real driver, or with none.
    pub fn get() -> Option<Self> {
        static FOUND: OnceLock<Option<Sweep>> = OnceLock::new();
        // SAFETY: the library is present, is never unloaded, and these are the types of the stand-in's exports.
        *FOUND.get_or_init(|| unsafe {
            let library = driver_present().then(|| sys::culib())?;
            Some(Self {
                spare: *library.get(b"standInSpare").ok()?,
                aim: *library.get(b"standInAim").ok()?,
                tally: *library.get(b"standInTally").ok()?,
            })
        })
    }

    /// Runs `body` with this thread's calls, and the work that they queue, neither counted nor failed.
    pub fn spare<T>(body: impl FnOnce() -> T) -> T {
        let Some(Self { spare, .. }) = Self::get() else { return body() };
        let was_spared = spare(true);
        let value = body();
        spare(was_spared);
        value
    }

    /// Ends the last fault, zeroes the counts, and has the `nth` next call of `function` fail, unless that is 0.
    ///
    /// A fault that `lasts` is like a kernel's crash: queued work is dropped, and all later calls fail too.
    pub fn aim(&self, function: &str, nth: u64, lasts: bool) {
        // SAFETY: the name ends in a NUL.
        let known = unsafe { (self.aim)(c_name(function).as_ptr(), nth, lasts) };
        assert!(known, "the stand-in has no function {function}");
    }

    /// How often `function` has been called since [`aim`](Self::aim).
    pub fn calls(&self, function: &str) -> u64 {
        self.count(function, false)
    }

    /// How many of those calls the fault has failed.
    pub fn failures(&self, function: &str) -> u64 {
        self.count(function, true)
    }

    fn count(&self, function: &str, failed: bool) -> u64 {
        // SAFETY: the name ends in a NUL.
        let count = unsafe { (self.tally)(c_name(function).as_ptr(), failed) };
        count.try_into().unwrap_or_else(|_| panic!("the stand-in has no function {function}"))
    }
}
