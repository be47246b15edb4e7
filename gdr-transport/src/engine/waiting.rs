//! The lock, and how a thread waits: it drives progress itself, then yields, then sleeps.

use std::ops::{Deref, DerefMut};
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};
use std::{hint, mem, panic, thread};

use parking_lot::MutexGuard;

use super::Engine;
use super::state::State;
use crate::error::Result;

/// Longer than a staged round trip. After it, the peer may be waiting for this very core.
const YIELD_AFTER: Duration = Duration::from_micros(30);
/// A transfer that is under way will end soon, and waking up would cost a good part of its time.
const TRANSFER_PATIENCE: u32 = 10;
const ROUNDS_PER_CLOCK_READING: u32 = 16;

/// The state, locked. Dropping it wakes whoever has to hear of what was done.
pub(super) struct Locked<'a> {
    engine: &'a Engine,
    guard: Option<MutexGuard<'a, State>>,
    was_panicking: bool,
}

impl Engine {
    pub(super) fn lock(&self) -> Result<Locked<'_>> {
        self.check_process()?;
        let guard = self.state.try_lock().unwrap_or_else(|| {
            self.callers.fetch_add(1, Relaxed);
            let guard = self.state.lock();
            self.callers.fetch_sub(1, Relaxed);
            guard
        });
        Ok(Locked::new(self, guard))
    }

    /// For a thread that only polls. It never queues for the lock, so it cannot hold up a call.
    pub(super) fn lock_when_free(&self) -> Locked<'_> {
        for attempt in 0u64.. {
            if self.callers.load(Relaxed) == 0
                && let Some(guard) = self.state.try_lock()
            {
                return Locked::new(self, guard);
            }
            match attempt {
                0..64 => hint::spin_loop(),
                64..256 => thread::yield_now(),
                // The holder is in a long driver call.
                _ => break,
            }
        }
        Locked::new(self, self.state.lock())
    }

    pub(super) fn lock_and_progress(&self) -> Result<Locked<'_>> {
        let mut state = self.lock()?;
        self.drive(&mut state);
        Ok(state)
    }

    /// A round of progress by one of the application's threads.
    pub(super) fn drive(&self, state: &mut State) -> bool {
        // The lock makes this the only writer.
        self.activity.store(self.activity.load(Relaxed).wrapping_add(1), Relaxed);
        state.progress()
    }

    /// Tells the background thread that this one will not drive progress for now.
    pub(super) fn hand_over(&self, state: &mut State) {
        self.handed_over.store(true, Relaxed);
        if state.parked.is_none() {
            self.poller.wake();
        }
    }

    /// Waits until `ready` gives a value, or else until `deadline`.
    pub(super) fn wait_until<T>(
        &self,
        deadline: Option<Instant>,
        mut ready: impl FnMut(&mut State) -> Option<T>,
    ) -> Result<Option<T>> {
        if let Some(value) = self.spin_until(deadline, &mut ready)? {
            return Ok(Some(value));
        }
        let is_background = self.background_thread.get() == Some(&thread::current().id());
        let mut state = self.lock()?;
        loop {
            let value = ready(&mut state);
            if value.is_some() || deadline.is_some_and(|deadline| deadline <= Instant::now()) {
                return Ok(value);
            }
            if is_background {
                // A waker is waiting on the very thread that would make the news.
                state.sleep(Some(Instant::now() + Duration::from_millis(1)));
                state.peers.iter_mut().for_each(|peer| peer.carrier.on_readable());
                while state.progress() {}
            } else {
                state.sleep(deadline);
            }
        }
    }

    /// Drives progress until `ready` gives a value. If nothing moves for too long, it hands over and gives up.
    pub(super) fn spin_until<T>(
        &self,
        deadline: Option<Instant>,
        ready: &mut impl FnMut(&mut State) -> Option<T>,
    ) -> Result<Option<T>> {
        let mut state = self.lock()?;
        let (mut idle_since, mut yielding) = (None, false);
        for round in 1u64.. {
            if let Some(value) = ready(&mut state) {
                return Ok(Some(value));
            }
            if self.drive(&mut state) {
                (idle_since, yielding) = (None, false);
                if let Some(value) = ready(&mut state) {
                    return Ok(Some(value));
                }
            }
            if yielding || round.is_multiple_of(ROUNDS_PER_CLOCK_READING.into()) {
                let now = Instant::now();
                let idle = now - *idle_since.get_or_insert(now);
                let patience = self.settings.spin_time * if state.is_transferring() { TRANSFER_PATIENCE } else { 1 };
                if idle >= patience || deadline.is_some_and(|deadline| deadline <= now) {
                    break;
                }
                yielding = idle >= YIELD_AFTER;
            }
            drop(state);
            if yielding {
                thread::yield_now()
            } else {
                hint::spin_loop()
            }
            state = self.lock_when_free();
        }
        self.hand_over(&mut state);
        Ok(None)
    }
}

impl<'a> Locked<'a> {
    fn new(engine: &'a Engine, guard: MutexGuard<'a, State>) -> Self {
        Self { engine, guard: Some(guard), was_panicking: thread::panicking() }
    }

    /// Until there is news. The background thread, or another waiter, makes it.
    fn sleep(&mut self, deadline: Option<Instant>) {
        let (news, guard) = (&self.engine.news, self.guard.as_mut().expect("held until dropped"));
        guard.sleepers += 1;
        match deadline {
            Some(deadline) => drop(news.wait_until(guard, deadline)),
            None => news.wait(guard),
        }
        guard.sleepers -= 1;
    }
}

impl Drop for Locked<'_> {
    fn drop(&mut self) {
        let Some(mut state) = self.guard.take() else { return };
        if thread::panicking() && !self.was_panicking {
            // Unwinding further would free buffers that posted operations, the GPU and peers still point at.
            std::process::abort();
        }
        if mem::take(&mut state.news) && state.sleepers > 0 {
            self.engine.news.notify_all();
        }
        let needs_arming = mem::take(&mut state.needs_arming);
        if let Some(parked) = state.parked {
            let timer_is_sooner =
                state.next_timer().is_some_and(|timer| parked.until.is_none_or(|until| timer < until));
            if needs_arming || timer_is_sooner || state.needs_polling() {
                state.parked = None;
                self.engine.poller.wake();
            }
        }
        if !state.wakers.is_empty() {
            let wakers = mem::take(&mut state.wakers);
            drop(state);
            // A waker's panic is not the business of whichever call happens to run it, whose own buffer may be in use.
            wakers.into_iter().for_each(|waker| drop(panic::catch_unwind(|| waker.wake())));
        }
    }
}

impl Deref for Locked<'_> {
    type Target = State;

    fn deref(&self) -> &State {
        self.guard.as_ref().expect("held until dropped")
    }
}

impl DerefMut for Locked<'_> {
    fn deref_mut(&mut self) -> &mut State {
        self.guard.as_mut().expect("held until dropped")
    }
}
