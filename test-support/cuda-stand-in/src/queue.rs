//! A thread that runs one stream's work, in order and a little late.

use std::cell::Cell;
use std::mem::ManuallyDrop;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, mpsc};
use std::thread;
use std::time::{Duration, Instant};

use parking_lot::{Condvar, Mutex};

use crate::config::CONFIG;
use crate::error::fatal;
use crate::sweep;

const USUAL_DELAY_US: std::ops::Range<u64> = 10..80;
/// Now and then work stalls for long enough that whole messages on other streams overtake it.
const STALL_US: std::ops::Range<u64> = 300..1000;
const STALL_ONE_IN: u32 = 64;
/// How much unfinished work a queue holds before it makes its callers wait.
const DEPTH: u64 = 1024;

thread_local! {
    /// With no destructor it stays usable from exit handlers.
    static ROOM: Cell<ManuallyDrop<Option<Marker>>> = const { Cell::new(ManuallyDrop::new(None)) };
}

/// Waits until the queue that this thread has just pushed to is no longer overfull. No lock may be held.
pub fn wait_for_room() {
    ManuallyDrop::into_inner(ROOM.take()).iter().for_each(Marker::wait);
}

/// Dropping a queue lets its thread finish the work and end.
pub struct Queue {
    jobs: mpsc::Sender<Job>,
    tail: Marker,
    jitter: fastrand::Rng,
}

struct Job {
    due: Instant,
    after: Vec<Marker>,
    work: Box<dyn FnOnce() + Send>,
}

/// A point in a queue.
#[derive(Clone, Default)]
pub struct Marker {
    progress: Arc<Progress>,
    position: u64,
}

#[derive(Default)]
struct Progress {
    finished: Mutex<u64>,
    advanced: Condvar,
}

impl Queue {
    pub fn new() -> Self {
        static QUEUES: AtomicU64 = AtomicU64::new(0);
        let seed = CONFIG.seed.rotate_left(32) ^ QUEUES.fetch_add(1, Ordering::Relaxed);
        let (jobs, inbox) = mpsc::channel();
        let tail = Marker::default();
        let progress = Arc::clone(&tail.progress);
        if let Err(error) = thread::Builder::new().name("stand-in stream".into()).spawn(move || run(inbox, &progress)) {
            fatal(format_args!("cannot start a stream's thread: {error}"));
        }
        Self { jobs, tail, jitter: fastrand::Rng::with_seed(seed) }
    }

    /// The point after all the work queued so far.
    pub fn tail(&self) -> Marker {
        self.tail.clone()
    }

    /// The point after the next piece of work.
    pub fn next(&self) -> Marker {
        Marker { position: self.tail.position + 1, ..self.tail() }
    }

    pub fn push(&mut self, after: Vec<Marker>, work: impl FnOnce() + Send + 'static) -> Marker {
        let range = if self.jitter.u32(..STALL_ONE_IN) == 0 { STALL_US } else { USUAL_DELAY_US };
        let due = Instant::now() + CONFIG.delay + Duration::from_micros(self.jitter.u64(range));
        if self.jobs.send(Job { due, after, work: Box::new(sweep::exposed(work)) }).is_err() {
            fatal("a stream's thread has died");
        }
        self.tail.position += 1;
        let room = Marker { position: self.tail.position.saturating_sub(DEPTH), ..self.tail() };
        drop(ManuallyDrop::into_inner(ROOM.replace(ManuallyDrop::new(Some(room)))));
        self.tail()
    }
}

fn run(inbox: mpsc::Receiver<Job>, progress: &Progress) {
    // The default slack of 50 µs would swamp the delays.
    let _ = rustix::thread::set_current_timer_slack(std::num::NonZeroU64::new(1000));
    for job in inbox {
        job.after.iter().for_each(Marker::wait);
        thread::sleep(job.due.saturating_duration_since(Instant::now()));
        (job.work)();
        *progress.finished.lock() += 1;
        progress.advanced.notify_all();
    }
}

impl Marker {
    /// Whether no work comes before it.
    pub fn is_start(&self) -> bool {
        self.position == 0
    }

    pub fn is_reached(&self) -> bool {
        *self.progress.finished.lock() >= self.position
    }

    pub fn wait(&self) {
        self.progress.advanced.wait_while(&mut self.progress.finished.lock(), |finished| *finished < self.position);
    }
}
