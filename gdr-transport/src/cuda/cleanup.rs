//! Clean-up on threads of its own, which the end of the process waits for.
//!
//! The application cannot join them. A free that was under way while the driver's exit handlers ran could crash it.

use std::collections::VecDeque;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::sync::{OnceLock, mpsc};
use std::time::{Duration, Instant};
use std::{iter, mem, process};

use parking_lot::Mutex;

use crate::error::{Error, ErrorKind, Result};
use crate::os;

/// How long the exit waits for clean-up threads. A free may be waiting for a kernel that never ends.
const PATIENCE_AT_EXIT: Duration = Duration::from_secs(2);

static RUNNING: AtomicUsize = AtomicUsize::new(0);
static IS_EXITING: AtomicBool = AtomicBool::new(false);
/// The process that installed the exit handler. A forked child inherits the handler and the count, but not the threads.
static OWNER: OnceLock<u32> = OnceLock::new();

struct Running(());

impl Running {
    /// Counts a clean-up thread, unless the process is exiting. Counting first means that an exit cannot miss it.
    fn begin() -> Option<Self> {
        RUNNING.fetch_add(1, SeqCst);
        Some(Self(())).filter(|_| !IS_EXITING.load(SeqCst))
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        RUNNING.fetch_sub(1, SeqCst);
    }
}

/// Has the exit wait for clean-up threads. Call it after the driver has started, since exit handlers run last first.
pub(super) fn finish_before_exit() {
    extern "C" fn wait() {
        IS_EXITING.store(true, SeqCst);
        let have_ended = || OWNER.get() != Some(&process::id()) || RUNNING.load(SeqCst) == 0;
        os::poll_until(Instant::now() + PATIENCE_AT_EXIT, have_ended);
    }
    OWNER.get_or_init(|| {
        // SAFETY: `wait` is a plain function, and unloading this library runs and removes it.
        unsafe { libc::atexit(wait) };
        process::id()
    });
}

/// Runs `task` on a thread of its own, for a caller that must not call the driver. With no thread to be had, or once
/// the process is exiting, what it owns is leaked.
pub(crate) fn spawn_cleanup(task: impl FnOnce() + Send + 'static) {
    let task = mem::ManuallyDrop::new(task);
    warn_of_leak(spawn_before_exit(|| mem::ManuallyDrop::into_inner(task)()));
}

/// Runs `task` on a thread of its own, which the end of the process waits for. After an error the caller's thread drops it.
fn spawn_before_exit(task: impl FnOnce() + Send + 'static) -> Result<()> {
    let running = Running::begin().ok_or_else(|| Error::new(ErrorKind::Closed, "the process is exiting"))?;
    let work = || {
        task();
        drop(running);
    };
    os::spawn("gdrt-clean-up", work).map(drop).map_err(Error::system("start the clean-up thread"))
}

type Task = Box<dyn FnOnce() + Send>;

struct Background {
    tasks: VecDeque<Task>,
    /// The process in which a thread is working through them. A forked child inherits them, but not the thread.
    running_in: Option<u32>,
}

static BACKGROUND: Mutex<Background> = Mutex::new(Background { tasks: VecDeque::new(), running_in: None });

/// Runs `task` after earlier ones, on a thread that lasts while there are any. It may wait for a stream, but not for a
/// peer. After an error, or once the process is exiting, it never runs and what it owns is leaked.
fn in_background(task: impl FnOnce() + Send + 'static) -> Result<()> {
    let task = mem::ManuallyDrop::new(task);
    let mut background = BACKGROUND.lock();
    if background.running_in != Some(process::id()) {
        background.tasks.drain(..).for_each(mem::forget);
        spawn_before_exit(|| iter::from_fn(next_task).for_each(|task| task()))?;
        background.running_in = Some(process::id());
    }
    background.tasks.push_back(Box::new(mem::ManuallyDrop::into_inner(task)));
    Ok(())
}

fn next_task() -> Option<Task> {
    let mut background = BACKGROUND.lock();
    if background.tasks.is_empty() || IS_EXITING.load(SeqCst) {
        background.running_in = None;
        return None;
    }
    background.tasks.pop_front()
}

pub(crate) fn drop_in_background(value: impl Send + 'static) {
    warn_of_leak(in_background(|| drop(value)));
}

fn warn_of_leak(started: Result<()>) {
    if let Err(error) = started
        && error.kind() != ErrorKind::Closed
    {
        crate::log::warn!(%error, "memory that was given back cannot be freed");
    }
}

/// Waits for what has been [dropped in the background](drop_in_background) so far.
pub(crate) fn wait_for_background() {
    let (done, awaited) = mpsc::channel::<()>();
    let is_running = BACKGROUND.lock().running_in == Some(process::id());
    if is_running && in_background(|| drop(done)).is_ok() {
        while awaited.recv_timeout(PATIENCE_AT_EXIT) == Err(mpsc::RecvTimeoutError::Timeout) {
            if IS_EXITING.load(SeqCst) {
                return;
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use std::thread;

    use super::*;
    use crate::cuda::FreeGuard;

    #[test]
    fn an_exit_waits_for_a_task_and_begins_no_other() {
        if std::env::var_os("TEST_EXITING_CHILD").is_some() {
            drop(FreeGuard::new());
            spawn_cleanup(|| {
                while !IS_EXITING.load(SeqCst) {
                    thread::yield_now();
                }
                spawn_cleanup(|| eprintln!("begun too late"));
                thread::sleep(Duration::from_millis(20));
                eprintln!("finished");
            });
            process::exit(0);
        }
        let mut child = process::Command::new(std::env::current_exe().unwrap());
        child
            .args(["--nocapture", "--exact", "cuda::cleanup::tests::an_exit_waits_for_a_task_and_begins_no_other"])
            .env("TEST_EXITING_CHILD", "");
        assert_eq!(String::from_utf8_lossy(&child.output().unwrap().stderr), "finished\n");
    }
}
