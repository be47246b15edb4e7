//! The steps of ordinary transfers, which run on streams of our own.
//!
//! Streams share a few hardware queues, and under MPS only two. If none is idle, the driver may put a step behind a
//! stream that waits for a message, and that message may be the reply to this one. So the launch thread makes another
//! [attempt](super::attempts), on another stream, at a step that could have begun and has not.
//!
//! A `cudaFree` may block that thread at any call. So the earlier attempts stay in the race, and a later one can win only
//! once all of it is on its stream.

use std::collections::VecDeque;
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use smallvec::SmallVec;

use super::attempts::Attempts;
use super::launch::Launch;
use super::{Dependencies, cannot_copy};
use crate::cuda::{Dependency, Queue};
use crate::error::Result;
use crate::gpu::mailbox::Attempt;
use crate::log;

pub(super) const LOOK_INTERVAL: Duration = Duration::from_millis(1);
/// How long the first attempt has to begin. That doubles with each, so that few pile up while all queues are blocked.
const FIRST_PATIENCE: Duration = Duration::from_millis(2);
/// How long an attempt waits on the GPU for the rest of its launches.
const ISSUE_PATIENCE: Duration = Duration::from_millis(10);
/// So many later attempts take about four seconds.
const WARN_AT_RETRIES: u32 = 11;

type Steps = SmallVec<[Arc<Launch>; 2]>;

/// Puts `steps` on an idle stream, one after another and behind `dependencies`, and sees that they begin. With
/// `earlier`, that waits until it has an outcome: no event can stand for whichever of its attempts wins.
///
/// # Safety
/// Their buffers must stay valid until they have outcomes, or the first has failed.
pub(super) unsafe fn start(steps: &[&Arc<Launch>], dependencies: Arc<Dependencies>, earlier: Option<Arc<Launch>>) {
    let steps: Steps = steps.iter().copied().cloned().collect();
    steps[0].cuda.watchlist.destroy_spent_events();
    let earlier = earlier.filter(|earlier| earlier.outcome().is_none());
    if earlier.is_none() {
        // SAFETY: passed on to the caller.
        unsafe { first_attempt(&steps, &dependencies) };
    }
    let (cuda, steps) = (&steps[0].cuda, steps.iter().map(Arc::downgrade).collect());
    let earlier = earlier.as_ref().map(Arc::downgrade);
    if cuda.watchlist.add(Watched { steps, dependencies, earlier, due: None, retries: 0 }) {
        cuda.run_later(|| ());
    }
}

/// # Safety
/// As for [`start`].
unsafe fn first_attempt(steps: &Steps, dependencies: &[Dependency]) {
    let issued = steps[0].cuda.control().map(Arc::new).and_then(|race| {
        steps.iter().for_each(|step| _ = step.attempts.set(Attempts::new(Arc::clone(&race))));
        // SAFETY: passed on to the caller.
        unsafe { attempt(steps, dependencies) }
    });
    if let Err(error) = issued {
        steps[0].refuse(error);
    }
}

/// Makes an attempt at all of `steps`. If the driver refuses a launch, the attempt's outcome has the error.
///
/// # Safety
/// As for [`start`].
unsafe fn attempt(steps: &Steps, dependencies: &[Dependency]) -> Result<()> {
    let twins = steps.iter().map(|step| step.duplicate().map(Arc::new)).collect::<Result<Steps>>()?;
    let enqueue = |queue: &Queue| {
        let mut first = Attempt { race: 0, number: 0, patience: ISSUE_PATIENCE, insists: false };
        for (attempts, twin) in steps.iter().filter_map(|step| step.attempts.get()).zip(&twins) {
            (first.race, first.number) = (attempts.race.on_gpu(), attempts.add(twin));
        }
        steps.iter().filter(|step| step.is_stopped()).for_each(|step| step.stop());
        // No later attempt can be counted on, so the very first does not give up.
        first.insists = first.number == 1;
        let following = Attempt { patience: Duration::ZERO, insists: false, ..first };
        // SAFETY: passed on to the caller, and each twin keeps the race's control.
        let is_whole = unsafe {
            twins[0].enqueue(queue, dependencies, None, Some(first)).is_ok()
                && twins[1..].iter().all(|twin| twin.enqueue(queue, &[], None, Some(following)).is_ok())
        };
        if is_whole || first.insists {
            twins[0].bounce.get().inspect(|bounce| bounce.control.allow_claim());
        }
    };
    steps[0].cuda.streams.with_idle_stream(enqueue).map_err(cannot_copy)
}

#[derive(Default)]
pub(super) struct Watchlist {
    /// The steps that may not have begun. It is `None` while the launch thread has none, and so does not look.
    watched: Mutex<Option<VecDeque<Watched>>>,
    /// The events of transfers that may have finished. The program may be resetting the GPU, or exiting, so they are
    /// destroyed only when the next transfer starts.
    spent: Mutex<Vec<Arc<Dependencies>>>,
}

/// The steps of one transfer.
struct Watched {
    steps: SmallVec<[Weak<Launch>; 2]>,
    dependencies: Arc<Dependencies>,
    /// What the first attempt waits for, until that has been made.
    earlier: Option<Weak<Launch>>,
    due: Option<Instant>,
    retries: u32,
}

impl Watchlist {
    pub fn is_active(&self) -> bool {
        self.watched.lock().is_some()
    }

    fn destroy_spent_events(&self) {
        let spent = std::mem::take(&mut *self.spent.lock());
        drop(spent);
    }

    /// Returns whether the launch thread has to be woken.
    fn add(&self, watched: Watched) -> bool {
        let mut list = self.watched.lock();
        let was_idle = list.is_none();
        list.get_or_insert_default().push_back(watched);
        was_idle
    }

    /// The launch thread's round. One transfer at a time gets further attempts, since the others would fare no better.
    pub fn look(&self) {
        // The lock is not held meanwhile, since the driver may block.
        let mut list = {
            let mut slot = self.watched.lock();
            slot.take_if(|list| list.is_empty());
            slot.as_mut().map(std::mem::take).unwrap_or_default()
        };
        list.retain(|watched| {
            let is_unbegun = watched.unbegun().is_some();
            if !is_unbegun {
                self.spent.lock().push(Arc::clone(&watched.dependencies));
            }
            is_unbegun
        });
        list.iter_mut().for_each(Watched::follow_earlier);
        if list.front().is_some_and(Watched::could_begin) {
            list[0].retry_if_due();
        } else if let Some(waiting) = list.pop_front() {
            list.push_back(waiting);
        }
        if let Some(newer) = self.watched.lock().as_mut() {
            list.append(newer);
            *newer = list;
        }
    }
}

impl Watched {
    fn unbegun(&self) -> Option<Steps> {
        let steps: Steps = self.steps.iter().map(Weak::upgrade).collect::<Option<_>>()?;
        let is_unbegun = steps[0].attempts.get().is_none_or(Attempts::is_undecided) && steps[0].outcome().is_none();
        is_unbegun.then_some(steps)
    }

    fn follow_earlier(&mut self) {
        let is_over = |earlier: &mut Weak<Launch>| earlier.upgrade().is_none_or(|it| it.outcome().is_some());
        if let Some(steps) = self.earlier.take_if(is_over).and_then(|_| self.unbegun()) {
            // SAFETY: by the promise made to `start`, since they have no outcomes.
            unsafe { first_attempt(&steps, &self.dependencies) };
        }
    }

    fn could_begin(&self) -> bool {
        self.earlier.is_none() && self.dependencies.iter().all(|dependency| dependency.is_open() == Ok(true))
    }

    fn retry_if_due(&mut self) {
        let patience = FIRST_PATIENCE.saturating_mul(2u32.saturating_pow(self.retries));
        let is_due = Instant::now() >= *self.due.get_or_insert_with(|| Instant::now() + patience);
        let Some(steps) = self.unbegun().filter(|_| is_due) else { return };
        (self.due, self.retries) = (None, self.retries + 1);
        if self.retries == WARN_AT_RETRIES {
            log::warn!(
                "a device transfer has not begun in seconds: either a kernel takes the whole GPU, or streams that wait \
                 for messages block all hardware queues, of which CUDA_DEVICE_MAX_CONNECTIONS=32 gives more"
            );
        }
        let Some(attempts) = steps[0].attempts.get() else { return };
        // SAFETY: by the promise made to `start`. If they get outcomes meanwhile, this attempt misses.
        if let Some(Err(error)) = attempts.retry(|| unsafe { attempt(&steps, &[]) }) {
            log::debug!(%error, "cannot issue a step again");
        }
    }
}
