//! The process's driver state, behind one lock that is never held while waiting for queued work.

use std::collections::HashMap;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{LazyLock, OnceLock};

use parking_lot::{Mutex, MutexGuard};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

use crate::abi::{Handle, Out};
use crate::config::CONFIG;
use crate::context::Context;
use crate::error::{Error, Result, ensure};
use crate::event::Event;
use crate::kernel::{Function, Module};
use crate::memory::Memory;
use crate::queue::{Marker, Queue};
use crate::stream::Stream;

const VERSION: i32 = 12080;

static DRIVER: OnceLock<Mutex<Driver>> = OnceLock::new();
static FORKED: AtomicBool = AtomicBool::new(false);
/// Held by a call that drains the process's work, and passed through by every copy.
static DRAINING: Mutex<()> = Mutex::new(());

#[derive(Default)]
pub struct Driver {
    pub contexts: HashMap<Handle, Context>,
    pub streams: HashMap<Handle, Stream>,
    /// The last work of destroyed streams, which still runs.
    pub orphaned_work: Vec<(Handle, Marker)>,
    pub events: HashMap<Handle, Event>,
    pub modules: HashMap<Handle, Module>,
    pub functions: HashMap<Handle, Function>,
    pub memory: Memory,
}

impl Driver {
    /// Everything queued so far in the contexts that `wanted` picks.
    pub fn pending(&self, wanted: impl Fn(Handle) -> bool) -> Vec<Marker> {
        let live = self.streams.values().filter(|stream| wanted(stream.context)).map(|stream| &stream.queue);
        let orphaned = self.orphaned_work.iter().filter(|(context, _)| wanted(*context));
        live.map(Queue::tail).chain(orphaned.map(|(_, marker)| marker.clone())).collect()
    }
}

/// Tells this process from any other, whatever their pids.
pub static INSTANCE: LazyLock<u64> = LazyLock::new(random);

pub fn random() -> u64 {
    use std::hash::{BuildHasher, RandomState};
    RandomState::new().hash_one(())
}

/// A number for a new handle or id, above those that name the built-in streams.
pub fn fresh_id() -> u64 {
    static NEXT: AtomicU64 = AtomicU64::new(0x1000);
    NEXT.fetch_add(1, Ordering::Relaxed)
}

pub fn lock() -> Result<MutexGuard<'static, Driver>> {
    ensure(!FORKED.load(Ordering::Relaxed), Error::NOT_INITIALIZED)?;
    Ok(DRIVER.get().ok_or(Error::NOT_INITIALIZED)?.lock())
}

/// Locks the driver once the work queued so far, in any context, has finished.
pub fn lock_drained() -> Result<MutexGuard<'static, Driver>> {
    lock()?.current()?;
    let _draining = DRAINING.lock();
    let pending = lock()?.pending(|_| true);
    pending.iter().for_each(Marker::wait);
    lock()
}

/// Locks the driver once no other thread is draining it.
pub fn lock_for_copy() -> Result<MutexGuard<'static, Driver>> {
    ensure(!FORKED.load(Ordering::Relaxed), Error::NOT_INITIALIZED)?;
    let _draining = DRAINING.lock();
    lock()
}

pub fn init(flags: u32) -> Result {
    extern "C" fn note_fork() {
        FORKED.store(true, Ordering::Relaxed);
    }
    ensure(flags == 0, Error::INVALID_VALUE)?;
    ensure(!FORKED.load(Ordering::Relaxed), Error::NOT_INITIALIZED)?;
    ensure(!CONFIG.gpus.is_empty(), Error::NO_DEVICE)?;
    DRIVER.get_or_init(|| {
        let maximum = getrlimit(Resource::Nofile).maximum;
        let _ = setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum });
        // SAFETY: the handler only stores to an atomic, and this library is never unloaded.
        unsafe { libc::pthread_atfork(None, None, Some(note_fork)) };
        Mutex::default()
    });
    Ok(())
}

pub fn version(out: Out<i32>) -> Result {
    out.set(VERSION)
}
