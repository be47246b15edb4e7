//! What belongs to the process as a whole: its open contexts, and their closing when they are collected or at exit.

use std::mem::{self, ManuallyDrop};
use std::ops::Deref;
use std::sync::atomic::AtomicPtr;
use std::sync::atomic::Ordering::{AcqRel, Acquire};
use std::sync::{Arc, Condvar, Mutex, OnceLock, PoisonError, Weak, mpsc};
use std::thread::{self, ThreadId};
use std::{process, ptr};

use gdr_transport::Context;
use pyo3::prelude::*;

use crate::chores::Chores;
use crate::shared_arrays::SharedArrays;
use crate::waiting::{lock, until};
use crate::world::Joining;

#[derive(Default)]
pub struct Process {
    id: u32,
    contexts: Mutex<Vec<Weak<OpenContext>>>,
    /// How many threads the exit has to wait for.
    awaited: Mutex<usize>,
    ended: Condvar,
    exiting_thread: OnceLock<ThreadId>,
    pub chores: Chores,
    pub interrupted_join: Mutex<Option<Joining>>,
}

impl Process {
    /// A forked child gets a new one, since its parent's threads may have held the locks.
    pub fn get() -> &'static Self {
        static CURRENT: AtomicPtr<Process> = AtomicPtr::new(ptr::null_mut());
        loop {
            let current = CURRENT.load(Acquire);
            // SAFETY: it is null or comes from a box that is never freed.
            if let Some(current) = unsafe { current.as_ref() }.filter(|it| it.id == process::id()) {
                return current;
            }
            let new = Box::into_raw(Box::new(Self { id: process::id(), ..Self::default() }));
            _ = CURRENT.compare_exchange(current, new, AcqRel, Acquire);
        }
    }

    pub fn is_exiting(&self) -> bool {
        self.exiting_thread.get().is_some()
    }

    pub fn is_exiting_on_another_thread(&self) -> bool {
        self.exiting_thread.get().is_some_and(|exiting| *exiting != thread::current().id())
    }

    /// As [`in_background`], for work that the exit waits for.
    pub fn before_exit<T: Send + 'static>(&'static self, value: T, work: impl FnOnce(T) + Send + Copy + 'static) {
        *lock(&self.awaited) += 1;
        in_background(value, move |value| {
            work(value);
            *lock(&self.awaited) -= 1;
            self.ended.notify_all();
        });
    }

    fn close_in_background(&'static self, context: Context) {
        self.before_exit(context, |context| {
            if let Err(error) = context.close_leaving_messages() {
                tracing::error!("{error}");
            }
        });
    }
}

/// Runs `work` on a new thread, or on this one if the process is at its limit on threads.
pub fn in_background<T: Send + 'static>(value: T, work: impl FnOnce(T) + Send + Copy + 'static) {
    let (sender, receiver) = mpsc::channel();
    _ = thread::Builder::new().name("gdrt-python".into()).spawn(move || receiver.recv().map(work));
    if let Err(mpsc::SendError(value)) = sender.send(value) {
        work(value);
    }
}

/// A context that closes in the background once nothing holds it, so that a garbage collection never waits for a peer.
///
/// Whatever has one of the library's handles on the context holds this too, in a later field.
pub struct OpenContext {
    context: ManuallyDrop<Context>,
    process: &'static Process,
    pub shared_arrays: SharedArrays,
    /// Held from a probe to the claim that relies on it.
    pub claiming: Mutex<()>,
}

impl OpenContext {
    pub fn new(context: Context) -> Arc<Self> {
        let process = Process::get();
        let open = Arc::new(Self {
            context: ManuallyDrop::new(context),
            process,
            shared_arrays: SharedArrays::default(),
            claiming: Mutex::default(),
        });
        let mut contexts = lock(&process.contexts);
        contexts.retain(|it| it.strong_count() > 0);
        contexts.push(Arc::downgrade(&open));
        open
    }

    pub fn is_inherited(&self) -> bool {
        self.process.id != process::id()
    }
}

impl Deref for OpenContext {
    type Target = Context;

    fn deref(&self) -> &Context {
        &self.context
    }
}

impl Drop for OpenContext {
    fn drop(&mut self) {
        // After the exit has closed it, freeing its resources would race with the CUDA driver's own shutdown.
        if !self.is_inherited() && !self.process.is_exiting() {
            // SAFETY: the field is not used again.
            self.process.close_in_background(unsafe { ManuallyDrop::take(&mut self.context) });
        }
    }
}

/// Closes every context, while the interpreter still keeps the arrays of unfinished sends alive.
#[pyfunction]
pub fn close_all(py: Python<'_>) -> PyResult<()> {
    let process = Process::get();
    let contexts: Vec<_> = mem::take(&mut *lock(&process.contexts)).iter().filter_map(Weak::upgrade).collect();
    _ = process.exiting_thread.set(thread::current().id());
    py.detach(|| contexts.iter().for_each(|open| process.close_in_background(Context::clone(open))));
    until(py, |slice| {
        let waited = process.ended.wait_timeout_while(lock(&process.awaited), slice, |count| *count > 0);
        (*waited.unwrap_or_else(PoisonError::into_inner).0 == 0).then_some(())
    })
}
