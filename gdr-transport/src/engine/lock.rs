//! The lock, and how a thread waits: it drives progress itself, then yields, then sleeps.

use std::mem::ManuallyDrop;
use std::ops::{Deref, DerefMut};
use std::sync::OnceLock;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize};
use std::task::Waker;
use std::thread::ThreadId;
use std::time::{Duration, Instant};
use std::{hint, mem, panic, thread};

use crossbeam_utils::CachePadded;
use parking_lot::{Condvar, Mutex, MutexGuard};
use smallvec::SmallVec;

use super::poller::Poller;
use super::worker::Worker;
use crate::error::{Error, ErrorKind, Result};
use crate::log;
use crate::os::{ForkWatch, takes_turns_on_core, yield_core};

/// Longer than a staged round trip. After it, the peer may be waiting for this very core.
const YIELD_AFTER: Duration = Duration::from_micros(30);
const ROUNDS_PER_CLOCK_READING: u64 = 64;
/// Looking at so few peers costs less than the call that does so.
const FEW_PEERS: usize = 8;
/// How many peers callers may poll before they wake the background thread. That takes about a tenth of its standby time.
const MAX_LOOKS: usize = 4096;

/// The background thread is asleep, and will not look again unless it is woken or this time comes.
#[derive(Debug, Clone, Copy)]
pub(super) struct Parked {
    pub until: Option<Instant>,
}

struct Guarded {
    worker: Worker,
    /// How many threads sleep until there is news.
    sleepers: usize,
    parked: Option<Parked>,
    /// How many peers calls have looked at on behalf of the parked background thread.
    looks: usize,
}

pub(super) struct WorkerLock {
    guarded: Mutex<Guarded>,
    /// Threads that have stopped spinning sleep here, until a request finishes or a message arrives.
    news: Condvar,
    /// Threads that want the lock for a call. Spinning threads stand back for them.
    callers: CachePadded<AtomicUsize>,
    /// Threads that want it only to poll. A spinning thread lets go of it between rounds for them.
    pollers: CachePadded<AtomicUsize>,
    /// Counts the application's rounds of progress. While it moves, the background thread stays out of the way.
    pub activity: CachePadded<AtomicU64>,
    /// Tells the background thread to take over at once, whatever `activity` says.
    pub handed_over: AtomicBool,
    pub poller: Poller,
    pub background_thread: OnceLock<ThreadId>,
    spin_time: Duration,
    fork: ForkWatch,
}

/// The worker, locked. Dropping it writes the log, and wakes whoever has to hear of what was done.
pub(super) struct Locked<'a> {
    lock: &'a WorkerLock,
    guard: ManuallyDrop<MutexGuard<'a, Guarded>>,
    /// Whether the thread was unwinding when it took the lock. A `bool` would be stored as a byte and moved as a word,
    /// which stalls the processor.
    was_panicking: u64,
}

impl WorkerLock {
    pub fn new(worker: Worker) -> Result<Self> {
        Ok(Self {
            spin_time: worker.env.resources.settings.spin_time,
            guarded: Mutex::new(Guarded { worker, sleepers: 0, parked: None, looks: 0 }),
            news: Condvar::new(),
            callers: CachePadded::default(),
            pollers: CachePadded::default(),
            activity: CachePadded::default(),
            handed_over: AtomicBool::new(false),
            poller: Poller::new().map_err(Error::system("create the context's event queue"))?,
            background_thread: OnceLock::new(),
            fork: ForkWatch::new().map_err(Error::system("allocate memory"))?,
        })
    }

    /// Fails in a forked child. It must come before any lock, since the thread that held that no longer exists there.
    #[inline]
    pub fn check_process(&self) -> Result<()> {
        if self.fork.in_child() {
            let text = "this context belongs to the process that forked this one; make a new context in the child";
            return Err(Error::new(ErrorKind::Forked, text));
        }
        Ok(())
    }

    #[inline]
    pub fn lock(&self) -> Result<Locked<'_>> {
        self.check_process()?;
        Ok(Locked::new(self, self.guarded.try_lock().unwrap_or_else(|| self.queue_for_lock())))
    }

    /// Looks at the worker if it is not locked, without waking or logging anything.
    pub fn peek<T>(&self, look: impl FnOnce(&mut Worker) -> T) -> Option<T> {
        self.guarded.try_lock().map(|mut guarded| look(&mut guarded.worker))
    }

    #[cold]
    fn queue_for_lock(&self) -> MutexGuard<'_, Guarded> {
        self.callers.fetch_add(1, Relaxed);
        let guard = self.guarded.lock();
        self.callers.fetch_sub(1, Relaxed);
        guard
    }

    pub fn lock_by(&self, deadline: Instant) -> Option<Locked<'_>> {
        self.callers.fetch_add(1, Relaxed);
        let guard = self.guarded.try_lock_until(deadline);
        self.callers.fetch_sub(1, Relaxed);
        guard.map(|guard| Locked::new(self, guard))
    }

    /// For a thread that only polls. It never queues for the lock, so it cannot hold up a call.
    pub fn lock_when_free(&self) -> Locked<'_> {
        let try_lock = || (self.callers.load(Relaxed) == 0).then(|| self.guarded.try_lock()).flatten();
        let guard = try_lock().unwrap_or_else(|| {
            self.pollers.fetch_add(1, Relaxed);
            let guard = (0..256).find_map(|attempt| {
                if attempt < 64 {
                    hint::spin_loop()
                } else {
                    thread::yield_now()
                };
                try_lock()
            });
            // Else the holder is in a long driver call.
            let guard = guard.unwrap_or_else(|| self.guarded.lock());
            self.pollers.fetch_sub(1, Relaxed);
            guard
        });
        Locked::new(self, guard)
    }

    fn lock_is_wanted(&self) -> bool {
        self.callers.load(Relaxed) + self.pollers.load(Relaxed) > 0
    }

    #[inline(never)]
    fn unlock_and_wake(&self, mut guarded: MutexGuard<'_, Guarded>) {
        let Guarded { worker, sleepers, parked, looks } = &mut *guarded;
        if mem::take(&mut worker.env.requests.has_news) && *sleepers > 0 {
            self.news.notify_all();
        }
        let needs_arming = mem::take(&mut worker.env.peers.needs_arming);
        if let Some(Parked { until }) = *parked {
            let timer_is_sooner = worker.next_timer().is_some_and(|timer| until.is_none_or(|until| timer < until));
            *looks += worker.env.peers.len().saturating_sub(FEW_PEERS);
            if needs_arming || timer_is_sooner || worker.needs_polling() || self.has_looked_too_often(looks) {
                *parked = None;
                self.poller.wake();
            }
        }
        let mut wakers = SmallVec::<[Waker; 64]>::new();
        wakers.extend(worker.env.requests.wakers.drain(..));
        drop(guarded);
        log::flush();
        // A waker's panic is not the business of whichever call happens to run it, whose own buffer may be in use.
        wakers.drain(..).for_each(|waker| drop(panic::catch_unwind(|| waker.wake())));
    }

    /// While the background thread is parked, every call looks at every peer for it. So a long run of calls counts as
    /// driving, which has that thread stand by.
    fn has_looked_too_often(&self, looks: &mut usize) -> bool {
        if *looks <= MAX_LOOKS {
            return false;
        }
        *looks = 0;
        if self.is_background_thread() {
            return false;
        }
        self.activity.fetch_add(1, Relaxed);
        true
    }

    fn is_background_thread(&self) -> bool {
        self.background_thread.get() == Some(&thread::current().id())
    }
}

impl<'a> Locked<'a> {
    #[inline]
    fn new(lock: &'a WorkerLock, guard: MutexGuard<'a, Guarded>) -> Self {
        log::begin_deferring();
        Self { lock, guard: ManuallyDrop::new(guard), was_panicking: thread::panicking().into() }
    }

    /// Makes a round of progress on one of the application's threads.
    #[inline]
    pub fn drive(&mut self) -> bool {
        // The lock makes this the only writer.
        self.lock.activity.store(self.lock.activity.load(Relaxed).wrapping_add(1), Relaxed);
        let worked = self.progress();
        if !worked {
            self.env.resources.gpus.keep_kernels_waiting();
        }
        worked
    }

    /// Tells the background thread that this one will not drive progress for now.
    pub fn hand_over(&mut self) {
        self.lock.handed_over.store(true, Relaxed);
        if self.guard.parked.is_none() {
            self.lock.poller.wake();
        }
    }

    pub fn set_parked(&mut self, parked: Option<Parked>) {
        self.guard.parked = parked;
    }

    /// Waits until `ready` gives a value.
    #[inline]
    pub fn wait_for<T>(self, ready: impl FnMut(&mut Worker) -> Option<T>) -> T {
        self.wait_until(None, ready).expect("there is no deadline")
    }

    /// Waits until `ready` gives a value, or else until `deadline`.
    #[inline]
    pub fn wait_until<T>(
        self,
        deadline: Option<Instant>,
        mut ready: impl FnMut(&mut Worker) -> Option<T>,
    ) -> Option<T> {
        let lock = self.lock;
        self.spin_until(deadline, &mut ready).or_else(|| lock.lock_when_free().sleep_until(deadline, &mut ready))
    }

    /// Drives progress until `ready` gives a value. If nothing moves for too long, it hands over and gives up.
    #[inline]
    pub fn spin_until<T>(
        mut self,
        deadline: Option<Instant>,
        mut ready: impl FnMut(&mut Worker) -> Option<T>,
    ) -> Option<T> {
        let lock = self.lock;
        let (mut idle_since, mut yielding, mut worked) = (None, false, false);
        for round in 0u64.. {
            if let Some(value) = ready(&mut self) {
                return Some(value);
            }
            let reads_clock = yielding || (round + 1).is_multiple_of(ROUNDS_PER_CLOCK_READING);
            if reads_clock {
                let now = Instant::now();
                let idle = now - *idle_since.get_or_insert(now);
                if idle >= lock.spin_time || deadline.is_some_and(|deadline| deadline <= now) {
                    break;
                }
                yielding = idle >= YIELD_AFTER || takes_turns_on_core();
            }
            // The lock is kept through rounds in which nobody wants it and there is nothing to tell anybody.
            if reads_clock || worked || lock.lock_is_wanted() {
                drop(self);
                if yielding {
                    yield_core()
                } else {
                    hint::spin_loop()
                };
                self = lock.lock_when_free();
            }
            worked = self.drive();
            if worked {
                idle_since = None;
            }
            yielding = !worked && (yielding || takes_turns_on_core());
        }
        self.hand_over();
        None
    }

    #[cold]
    fn sleep_until<T>(
        mut self,
        deadline: Option<Instant>,
        ready: &mut dyn FnMut(&mut Worker) -> Option<T>,
    ) -> Option<T> {
        let is_background = self.lock.is_background_thread();
        loop {
            let value = ready(&mut self);
            if value.is_some() || deadline.is_some_and(|deadline| deadline <= Instant::now()) {
                return value;
            }
            if is_background {
                // A waker is waiting on the very thread that would make the news.
                self.sleep(Some(Instant::now() + Duration::from_millis(1)));
                self.env.peers.refresh_links();
                while self.progress() {}
                // Letting go of the lock is what wakes other sleepers and runs other wakers.
                let lock = self.lock;
                drop(self);
                self = lock.lock_when_free();
            } else {
                self.sleep(deadline);
            }
        }
    }

    /// Sleeps until there is news. The background thread, or another waiter, makes it.
    fn sleep(&mut self, deadline: Option<Instant>) {
        let (news, guard) = (&self.lock.news, &mut *self.guard);
        guard.worker.env.peers.wake_the_unwoken();
        guard.sleepers += 1;
        match deadline {
            Some(deadline) => drop(news.wait_until(guard, deadline)),
            None => news.wait(guard),
        }
        guard.sleepers -= 1;
    }
}

impl Drop for Locked<'_> {
    #[inline]
    fn drop(&mut self) {
        // SAFETY: this is the last use of the field.
        let mut guarded = unsafe { ManuallyDrop::take(&mut self.guard) };
        if thread::panicking() && self.was_panicking == 0 {
            // Unwinding further would free buffers that requests, the GPU and peers still point at.
            std::process::abort();
        }
        let Guarded { worker, sleepers, parked, .. } = &mut *guarded;
        worker.env.peers.wake_the_unwoken();
        if *sleepers > 0 || parked.is_some() || !worker.env.requests.wakers.is_empty() {
            return self.lock.unlock_and_wake(guarded);
        }
        worker.env.requests.has_news = false;
        worker.env.peers.needs_arming = false;
        drop(guarded);
        log::flush();
    }
}

impl Deref for Locked<'_> {
    type Target = Worker;

    fn deref(&self) -> &Worker {
        &self.guard.worker
    }
}

impl DerefMut for Locked<'_> {
    fn deref_mut(&mut self) -> &mut Worker {
        &mut self.guard.worker
    }
}
