//! The thread that drives progress when no other does, and the only one that sleeps on descriptors.
//!
//! While the application drives, it *stands by*: it leaves the links unarmed, so that messages cost no system call,
//! and looks now and then whether that is still so. Otherwise it drives, and then arms the links and *parks*.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use super::calls::Engine;
use super::lock::{Parked, WorkerLock};
use crate::error::{Error, Result};
use crate::os;

/// A transfer that its thread has left alone goes on after at most two of these.
const STANDBY_TICK: Duration = Duration::from_micros(500);
/// A frame that answers ours comes within this, so it pays not to sleep before.
const LINGER: Duration = Duration::from_micros(50);
const LONGEST_NAP: Duration = Duration::from_millis(1);
const SWEEP_CHECK_INTERVAL: Duration = Duration::from_millis(20);

/// Stops the thread when dropped.
pub(crate) struct ProgressThread {
    engine: Arc<Engine>,
    stop: Arc<AtomicBool>,
    thread: Option<JoinHandle<()>>,
}

impl ProgressThread {
    pub fn start(engine: Arc<Engine>) -> Result<Self> {
        let stop = Arc::new(AtomicBool::new(false));
        let thread = os::spawn("gdrt-progress", {
            let (engine, stop) = (Arc::clone(&engine), Arc::clone(&stop));
            move || {
                Background { lock: &engine.worker, seen_activity: 0, last_work: Instant::now(), last_access: None }
                    .run(&stop)
            }
        });
        Ok(Self { engine, stop, thread: Some(thread.map_err(Error::system("start the progress thread"))?) })
    }
}

impl Drop for ProgressThread {
    fn drop(&mut self) {
        let thread = self.thread.take().expect("dropped once");
        if self.engine.check_process().is_err() {
            return std::mem::forget(thread);
        }
        self.stop.store(true, Relaxed);
        self.engine.worker.poller.wake();
        // A waker that this thread runs may drop the context.
        if thread.thread().id() != thread::current().id() {
            _ = thread.join();
        }
    }
}

struct Background<'a> {
    lock: &'a WorkerLock,
    seen_activity: u64,
    last_work: Instant,
    last_access: Option<Instant>,
}

impl Background<'_> {
    fn run(&mut self, stop: &AtomicBool) {
        self.lock.background_thread.get_or_init(|| thread::current().id());
        let (mut ready, mut last_look) = (Vec::new(), Instant::now());
        let mut timeout = Some(Duration::ZERO);
        loop {
            let was_standing_by = timeout == Some(STANDBY_TICK);
            self.lock.poller.wait(timeout, !was_standing_by, &mut ready);
            if stop.load(Relaxed) {
                return;
            }
            // Standing by, it keeps off the lock: a waiter that finds it taken loses microseconds.
            if !was_standing_by || !ready.is_empty() || last_look.elapsed() >= SWEEP_CHECK_INTERVAL {
                last_look = Instant::now();
                self.look(&mut ready, last_look);
            }
            timeout = if self.application_drives() { Some(STANDBY_TICK) } else { self.drive() };
        }
    }

    fn look(&self, ready: &mut Vec<usize>, now: Instant) {
        let Ok(mut worker) = self.lock.lock() else { return };
        worker.set_parked(None);
        ready.drain(..).for_each(|index| worker.env.peers.on_readable(index));
        worker.run_slow_timers(now);
    }

    fn application_drives(&mut self) -> bool {
        let handed_over = self.lock.handed_over.swap(false, Relaxed);
        let before = std::mem::replace(&mut self.seen_activity, self.lock.activity.load(Relaxed));
        !handed_over && before != self.seen_activity
    }

    /// Makes progress for as long as there is any. Returns how long to sleep then.
    fn drive(&mut self) -> Option<Duration> {
        let began = Instant::now();
        while !self.application_drives() {
            let mut worker = self.lock.lock_when_free();
            let worked = worker.progress();
            let now = Instant::now();
            if worked {
                self.last_work = now;
            }
            let (idle, needs_polling) = (now - self.last_work, worker.needs_polling());
            if now - began >= LONGEST_NAP {
                // However busy one peer keeps it, it has to hear of another's death.
                return Some(Duration::ZERO);
            }
            let spin_time = worker.env.resources.settings.background_spin_time();
            // A peer that gets or puts would wait for this thread to wake, and mostly goes on to another.
            if worker.regions.take_activity() {
                self.last_access = Some(now);
            }
            let expects_more = needs_polling || self.last_access.is_some_and(|last| now - last < spin_time);
            let keep_going = worked || idle < if expects_more { spin_time } else { LINGER.min(spin_time) };
            if !keep_going
                && worker.env.peers.iter_mut().all(|peer| peer.has_ended() || peer.connection.transport.arm())
            {
                if needs_polling {
                    return Some((idle / 8).clamp(LINGER, LONGEST_NAP));
                }
                let until = worker.next_timer();
                worker.set_parked(Some(Parked { until }));
                worker.env.peers.needs_arming = false;
                return Some(until?.saturating_duration_since(now));
            }
            drop(worker);
            if !worked {
                thread::yield_now();
            }
        }
        Some(STANDBY_TICK)
    }
}
