//! Threads that take none of the program's signals, and log lines that raise none.
//!
//! The kernel gives a signal for the process to any thread that does not block it. A program that blocks one in its
//! own threads, to take it by `sigwait` or a signalfd, would be killed by way of ours.

use std::cell::Cell;
use std::io::{self, Write};
use std::thread::{self, JoinHandle};
use std::{mem, ptr};

use rustix::mm::MapFlags;

use super::limits::MemoryPermit;

/// The standard library gives each thread a stack of this length, whatever `ulimit -s` says.
const STACK_LEN: usize = 2 << 20;
/// The signals that a thread raises by its own fault. If it blocked one, the kernel would skip the program's handler.
const FAULTS: [libc::c_int; 6] = [libc::SIGSEGV, libc::SIGBUS, libc::SIGFPE, libc::SIGILL, libc::SIGTRAP, libc::SIGSYS];

thread_local! {
    static IS_LIBRARY_THREAD: Cell<bool> = const { Cell::new(false) };
}

/// Whether the calling thread was started by [`spawn`], and not by the program.
pub(crate) fn is_library_thread() -> bool {
    IS_LIBRARY_THREAD.get()
}

/// Starts a thread that blocks every signal but the faults, from its first instruction.
pub(crate) fn spawn<T: Send + 'static>(
    name: &str,
    body: impl FnOnce() -> T + Send + 'static,
) -> io::Result<JoinHandle<T>> {
    let body = || {
        IS_LIBRARY_THREAD.set(true);
        body()
    };
    let _permit = MemoryPermit::new(STACK_LEN, MapFlags::PRIVATE)?;
    with_signals_blocked(|| thread::Builder::new().name(name.into()).spawn(body)).map_err(|error| {
        if error.kind() != io::ErrorKind::WouldBlock {
            return error;
        }
        // The stack had room, so it is the number of threads that is at its limit, unless another thread took that room.
        let remedy = "raise the limit on threads with \"ulimit -u\", or the control group's pids.max";
        let otherwise = crate::error::memory_remedies().map(|it| format!("; or {it}")).unwrap_or_default();
        io::Error::new(io::ErrorKind::QuotaExceeded, format!("{error}; {remedy}{otherwise}"))
    })
}

/// Runs a call that may start threads, such as another library's initialization. They inherit the mask.
pub(crate) fn with_signals_blocked<T>(call: impl FnOnce() -> T) -> T {
    // SAFETY: zeroes are a valid set, and each call writes only to the sets that it is given.
    let saved = unsafe {
        let (mut blocked, mut saved) = mem::zeroed();
        libc::sigfillset(&mut blocked);
        for fault in FAULTS {
            libc::sigdelset(&mut blocked, fault);
        }
        libc::pthread_sigmask(libc::SIG_BLOCK, &blocked, &mut saved);
        saved
    };
    scopeguard::defer! {
        // SAFETY: the call only reads the set.
        unsafe { libc::pthread_sigmask(libc::SIG_SETMASK, &saved, ptr::null_mut()) };
    }
    call()
}

/// Writes `text`, or loses it if standard error is a closed pipe or a file at its size limit. It raises no signal,
/// which would kill the program that the library is in.
pub fn write_log(text: &str) {
    with_signals_blocked(|| {
        let Err(error) = io::stderr().write_all(text.as_bytes()) else { return };
        match error.raw_os_error() {
            Some(libc::EPIPE) => discard_pending(libc::SIGPIPE),
            Some(libc::EFBIG) => discard_pending(libc::SIGXFSZ),
            _ => {}
        }
    });
}

fn discard_pending(signal: libc::c_int) {
    // SAFETY: zeroes are an empty set and a time-out of none, and the calls touch only those.
    unsafe {
        let (mut signals, no_wait) = mem::zeroed();
        libc::sigaddset(&mut signals, signal);
        libc::sigtimedwait(&signals, ptr::null_mut(), &no_wait);
    }
}
