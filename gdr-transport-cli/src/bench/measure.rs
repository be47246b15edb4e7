//! The figures of one size, taken step for step as `benches/baseline/mpi_p2p.c` takes them. Both sides run this.

use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use gdr_transport::Transfer;

use super::control::{Control, Tag};
use super::plan::{Rank, Size};
use super::route::Route;
use super::samples::{MAX_ROUNDS, MIN_ROUNDS, Samples, WARM_UP_ROUNDS, rounds_for};
use super::side::Side;
use super::slots::Slots;
use crate::storage::Storage;

/// A check of more bytes than this runs once, not three times.
const LONG_CHECK: usize = 16 << 20;

/// What one side saw. Times are of whole round trips, windows and copies.
#[derive(Debug)]
pub struct Figures {
    pub first: Duration,
    pub idle: Samples,
    pub busy: Samples,
    pub window: Samples,
    pub copy: Option<Samples>,
    /// Of the last idle message from source to destination.
    pub route: Route,
    pub window_route: Route,
}

/// What the two sides have settled for the whole run.
#[derive(Debug)]
pub struct Session<'a> {
    control: Control<'a>,
    side: &'a Side,
    /// Counts the checks, so that no two use the same contents.
    checks: u64,
}

impl<'a> Session<'a> {
    /// Pays the library's set-up cost, and then pins this thread.
    pub fn start(control: Control<'a>, side: &'a Side) -> Result<Self> {
        control.peer.warm_up(side.memory())?;
        control.barrier()?;
        // Only now, so that the library's and the driver's threads do not inherit the core.
        if let Err(error) = crate::affinity::pin_thread(control.rank as usize, 2) {
            tracing::warn!(%error, "cannot pin the measuring thread to a core");
        }
        Ok(Self { control, side, checks: 0 })
    }

    /// Measures one size on new buffers, calling `announce` before each phase.
    pub fn measure(&mut self, size: Size, time_copy: bool, announce: impl Fn(&str)) -> Result<Figures> {
        announce("allocating");
        let context = self.control.peer.context();
        let (outgoing, incoming) = (Slots::new(context, self.side, size)?, Slots::new(context, self.side, size)?);
        let mut trial = Trial { session: self, size, outgoing, incoming };
        let figures = trial.run(time_copy, announce);
        let freed = trial.outgoing.free().and(trial.incoming.free());
        figures.and_then(|figures| freed.map(|()| figures))
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum Step {
    RoundTrip,
    Window,
}

struct Trial<'s, 'a> {
    session: &'s mut Session<'a>,
    size: Size,
    outgoing: Slots<'a>,
    incoming: Slots<'a>,
}

impl Trial<'_, '_> {
    fn run(&mut self, time_copy: bool, announce: impl Fn(&str)) -> Result<Figures> {
        let Session { control, side, .. } = *self.session;
        self.outgoing.fill(self.size.window(), 0)?;
        announce("latency");
        control.barrier()?;
        let (first, _) = self.time(Step::RoundTrip)?;
        let (idle, route) = self.sample(Step::RoundTrip)?;
        announce("latency while computing");
        let (busy, _) = side.while_busy(|| self.sample(Step::RoundTrip))?;
        announce("bandwidth");
        let (window, window_route) = self.sample(Step::Window)?;
        announce("checking the data");
        self.check(Step::RoundTrip)?;
        self.check(Step::Window)?;

        // The barriers keep the other side off the GPU while the plain copy runs.
        control.barrier()?;
        let copy = if time_copy { self.sample_plain_copy()? } else { None };
        control.barrier()?;
        Ok(Figures { first, idle, busy, window, copy, route, window_route })
    }

    /// Runs one step. The report is of a message from source to destination.
    fn time(&mut self, step: Step) -> Result<(Duration, Transfer)> {
        let control = self.session.control;
        let start = Instant::now();
        let transfer;
        match (step, control.rank) {
            (Step::RoundTrip, Rank::Source) => {
                transfer = self.outgoing.send(control.on(Tag::RoundTrip))?;
                self.incoming.recv(control.on(Tag::RoundTrip))?;
            }
            (Step::RoundTrip, Rank::Destination) => {
                transfer = self.incoming.recv(control.on(Tag::RoundTrip))?;
                self.outgoing.send(control.on(Tag::RoundTrip))?;
            }
            (Step::Window, Rank::Source) => {
                transfer = self.outgoing.send_all(control.on(Tag::Window))?;
                control.recv_word()?;
            }
            (Step::Window, Rank::Destination) => {
                transfer = self.incoming.recv_all(control.on(Tag::Window))?;
                control.send_word(0)?;
            }
        }
        Ok((start.elapsed(), transfer))
    }

    fn sample(&mut self, step: Step) -> Result<(Samples, Route)> {
        let mut last = self.time(step)?;
        for _ in 1..WARM_UP_ROUNDS {
            last = self.time(step)?;
        }
        let rounds = self.agree_on_rounds(last.0)?;
        let mut times = Vec::with_capacity(rounds as usize);
        for _ in 0..rounds {
            last = self.time(step)?;
            times.push(last.0);
        }
        Ok((Samples::new(times), Route::of(last.1)))
    }

    fn agree_on_rounds(&self, one_round: Duration) -> Result<u64> {
        let control = self.session.control;
        if control.rank == Rank::Source {
            let rounds = rounds_for(one_round);
            return control.send_word(rounds).map(|()| rounds);
        }
        let rounds = control.recv_word()?;
        ensure!(
            (MIN_ROUNDS..=MAX_ROUNDS).contains(&rounds),
            "the other side asked for {rounds} rounds; the limits are {MIN_ROUNDS} and {MAX_ROUNDS}"
        );
        Ok(rounds)
    }

    /// Runs `step` on fresh contents and compares what arrived.
    fn check(&mut self, step: Step) -> Result<()> {
        let rank = self.session.control.rank;
        let slots = if step == Step::Window { self.size.window() } else { 1 };
        let repeats = if slots * self.size.bytes() > LONG_CHECK { 1 } else { 3 };
        for _ in 0..repeats {
            self.session.checks += 1;
            let seed = 2 * self.session.checks;
            self.outgoing.fill(slots, seed + rank as u64)?;
            self.time(step)?;
            if step == Step::RoundTrip || rank == Rank::Destination {
                self.incoming.verify(slots, seed + rank.other() as u64)?;
            }
        }
        Ok(())
    }

    /// Times one copy of the whole window within this side's GPU: the most that a transfer there could reach.
    fn sample_plain_copy(&mut self) -> Result<Option<Samples>> {
        let (Storage::Cuda(source), Storage::Cuda(target)) = (&self.outgoing.storage, &mut self.incoming.storage)
        else {
            return Ok(None);
        };
        let mut time = || {
            let start = Instant::now();
            target.copy_from(source).map(|()| start.elapsed())
        };
        let warm = (0..WARM_UP_ROUNDS).try_fold(Duration::ZERO, |_, _| time())?;
        Ok(Some(Samples::new((0..rounds_for(warm)).map(|_| time()).collect::<Result<_>>()?)))
    }
}
