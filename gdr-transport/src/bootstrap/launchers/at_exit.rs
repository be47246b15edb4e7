//! Saying goodbye to a launcher as the process exits.
//!
//! A launcher fails the job if a rank exits without a goodbye. It cannot be said any sooner, because MPI may use the
//! same session later, and few launchers let a process begin a second.

use std::sync::OnceLock;

/// With the pid that asked for it, since a forked child runs its parent's handlers too.
static GOODBYE: OnceLock<(u32, fn())> = OnceLock::new();

/// A process has one launcher, so only the first call counts.
pub(super) fn at_exit(goodbye: fn()) {
    extern "C" fn run() {
        if let Some((_, goodbye)) = GOODBYE.get().filter(|(pid, _)| *pid == std::process::id()) {
            goodbye();
        }
    }
    if GOODBYE.set((std::process::id(), goodbye)).is_ok() {
        // SAFETY: `run` takes no arguments, and the C library runs it early if this library is unloaded.
        unsafe { libc::atexit(run) };
    }
}
