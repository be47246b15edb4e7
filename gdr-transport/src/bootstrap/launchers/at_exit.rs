//! Saying goodbye to the launcher as the process exits.
//!
//! The launcher stops the job when a rank exits without a goodbye, so a rank that fails says none. It waits for the
//! exit because MPI may want the same session later.

use std::ffi::{c_int, c_void};
use std::sync::OnceLock;
use std::{mem, process, ptr};

/// With the pid that asked for it, since a forked child runs its parent's handlers too.
static GOODBYE: OnceLock<(u32, fn())> = OnceLock::new();

unsafe extern "C" {
    /// Unlike `atexit`, it tells the handler the exit status.
    fn on_exit(handler: extern "C" fn(c_int, *mut c_void), argument: *mut c_void) -> c_int;
}

/// A process has one launcher, so only the first call counts.
pub(super) fn at_successful_exit(goodbye: fn()) {
    extern "C" fn run(status: c_int, _: *mut c_void) {
        if let Some((_, goodbye)) = GOODBYE.get().filter(|(pid, _)| status == 0 && *pid == process::id()) {
            goodbye();
        }
    }
    if GOODBYE.set((process::id(), goodbye)).is_ok() {
        stay_loaded();
        // SAFETY: `run` stays mapped, and ignores the argument.
        unsafe { on_exit(run, ptr::null_mut()) };
    }
}

/// In case this code is in a plug-in that would be unloaded before the exit.
fn stay_loaded() {
    // SAFETY: zeros are a valid `Dl_info`, and `dladdr` gives it a C string when it succeeds.
    unsafe {
        let mut object: libc::Dl_info = mem::zeroed();
        if libc::dladdr(stay_loaded as *const c_void, &mut object) != 0 {
            libc::dlopen(object.dli_fname, libc::RTLD_LAZY | libc::RTLD_NOLOAD | libc::RTLD_NODELETE);
        }
    }
}
