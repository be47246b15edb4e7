//! Counts the calls of each function that can fail, and fails the one that a test names.
//!
//! A test names a call by its number, or asks for the next from a *site* that has not failed yet. Calls share a site if
//! they have the same function, device and nearest return addresses.

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::{CStr, CString, c_char};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use parking_lot::Mutex;

/// Enough to get past the wrappers and iterators of an unoptimised build, to the code that handles the failure.
const SITE_DEPTH: usize = 14;
/// In place of a countdown.
const NEW_SITE: u64 = u64::MAX;

static FAILED_SITES: Mutex<BTreeSet<u64>> = Mutex::new(BTreeSet::new());
static STAGE: AtomicU64 = AtomicU64::new(0);
/// No entry is ever removed.
static FUNCTIONS: Mutex<BTreeMap<CString, Tally>> = Mutex::new(BTreeMap::new());

#[derive(Clone, Copy, Default)]
#[repr(C)]
struct Tally {
    calls: u64,
    failures: u64,
    /// How many calls from now one is to fail, or 0, or [`NEW_SITE`].
    countdown: u64,
}

/// Lists a function that the program has loaded, whether or not it ever calls it.
pub fn declare(function: &CStr) {
    FUNCTIONS.lock().entry(function.into()).or_default();
}

/// Counts a call, and tells whether it is to fail.
pub fn strikes(function: &CStr) -> bool {
    strikes_on(function, None)
}

pub fn strikes_on(function: &CStr, device: Option<&CStr>) -> bool {
    strikes_at(function, || (device, callers()))
}

/// For work that fails after it was posted. Who finds that out matters less than what it was, and the test's stage.
pub fn strikes_work(function: &CStr, work: impl Hash) -> bool {
    strikes_at(function, || (work, STAGE.load(Relaxed)))
}

fn strikes_at<S: Hash>(function: &CStr, site: impl FnOnce() -> S) -> bool {
    let mut functions = FUNCTIONS.lock();
    let tally = functions.get_mut(function).expect("a declared function");
    tally.calls += 1;
    if tally.countdown != NEW_SITE {
        let strikes = tally.countdown == 1;
        tally.failures += u64::from(strikes);
        tally.countdown = tally.countdown.saturating_sub(1);
        return strikes;
    }
    let mut hasher = DefaultHasher::new();
    (function, site()).hash(&mut hasher);
    let strikes = FAILED_SITES.lock().insert(hasher.finish());
    if strikes {
        tally.failures += 1;
        functions.values_mut().filter(|it| it.countdown == NEW_SITE).for_each(|it| it.countdown = 0);
    }
    strikes
}

/// The nearest return addresses outside this library.
fn callers() -> Vec<usize> {
    let object = |address: usize| {
        // SAFETY: all zeros is a valid `Dl_info`, and any address may be asked about.
        unsafe {
            let mut info: libc::Dl_info = std::mem::zeroed();
            libc::dladdr(address as _, &mut info);
            info.dli_fbase
        }
    };
    let mut stack = [0usize; SITE_DEPTH + 8];
    // SAFETY: there is room for so many.
    let len = unsafe { libc::backtrace(stack.as_mut_ptr().cast(), stack.len() as _) } as usize;
    let own = object(stack[0]);
    stack[..len].iter().copied().skip_while(|address| object(*address) == own).take(SITE_DEPTH).collect()
}

#[unsafe(export_name = "gpuDirectStandInStage")]
extern "C" fn enter_stage(stage: u64) {
    STAGE.store(stage, Relaxed);
}

/// Has the `nth` call from now fail, or with 0 none. Of all the functions that are given [`NEW_SITE`], one call fails.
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
