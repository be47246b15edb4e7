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
use crate::graph::{Executable, Graph};
use crate::hardware_queues::HardwareQueues;
use crate::kernel::{Function, Module};
use crate::memory::Memory;
use crate::queue::{Marker, Queue};
use crate::stream::Stream;
use crate::user_object;

const VERSION: i32 = 12080;

static DRIVER: OnceLock<Mutex<Driver>> = OnceLock::new();
static FORKED: AtomicBool = AtomicBool::new(false);
/// Held by a call that drains the process's work, and passed through by every call.
static DRAINING: Mutex<()> = Mutex::new(());

#[derive(Default)]
pub struct Driver {
    pub contexts: HashMap<Handle, Context>,
    /// Contexts, each with one of another GPU whose `cuMemAlloc` memory it can reach.
    pub peer_access: Vec<(Handle, Handle)>,
    /// How many copies between GPUs a real driver would have staged through host memory.
    pub staged_copies: usize,
    pub streams: HashMap<Handle, Stream>,
    /// The handles of destroyed streams, which new ones take.
    pub spare_stream_handles: Vec<Handle>,
    /// The last work of destroyed streams, which still runs.
    pub orphaned_work: Vec<(Handle, Marker)>,
    /// Under a sanitizer, the point of each context's first launch.
    pub first_launches: HashMap<Handle, Marker>,
    pub hardware_queues: HardwareQueues,
    pub events: HashMap<Handle, Event>,
    pub modules: HashMap<Handle, Module>,
    pub functions: HashMap<Handle, Function>,
    pub graphs: HashMap<Handle, Graph>,
    pub executables: HashMap<Handle, Executable>,
    pub user_objects: HashMap<Handle, user_object::Owned>,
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

/// Locks the driver once the work queued so far, in any context, has finished. Every other thread's calls wait too.
pub fn lock_drained() -> Result<MutexGuard<'static, Driver>> {
    lock()?.current()?;
    let _draining = DRAINING.lock();
    let pending = lock()?.pending(|_| true);
    pending.iter().for_each(Marker::wait);
    lock()
}

/// Locks the driver for a call that the mode of a capture may forbid.
pub fn lock_outside_capture() -> Result<MutexGuard<'static, Driver>> {
    let mut driver = lock()?;
    driver.check_capture_mode().map(|()| driver)
}

/// Locks the driver for a call that takes memory away.
pub fn lock_to_free() -> Result<MutexGuard<'static, Driver>> {
    drop(lock_outside_capture()?);
    lock_drained()
}

/// Lets a call begin, once no other thread is draining the driver.
pub fn admit() -> Result {
    ensure(!user_object::in_destructor(), Error::NOT_PERMITTED)?;
    if !FORKED.load(Ordering::Relaxed) {
        drop(DRAINING.lock());
    }
    Ok(())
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
        // The real driver starts a thread here too, which inherits the caller's signal mask.
        let _ = std::thread::Builder::new().name("stand-in driver".into()).spawn(|| {
            loop {
                std::thread::park();
            }
        });
        Mutex::default()
    });
    Ok(())
}

pub fn version(out: Out<i32>) -> Result {
    out.set(VERSION)
}
