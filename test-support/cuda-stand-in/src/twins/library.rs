//! The kernels of `gdr-transport/src/cuda/kernels/kernels.cu`.

use std::sync::atomic::Ordering::{Acquire, Release};
use std::time::{Duration, Instant};

use super::mailbox::{ADMIT, MOVE, ONE_GPU, PUBLISH, STEP_WORDS, Step, Verdict};
use super::{Launch, Twin, Work, operand};
use crate::context;
use crate::driver::{self, Driver};
use crate::error::{Error, Result, fatal};
use crate::memory::{Access, Span};
use crate::sweep::is_cut_off;
use crate::value::poll;

pub const TWINS: &[(&str, Twin)] = &[
    ("gdrt_claim", claim),
    ("gdrt_copy_batch", copy_batch),
    ("gdrt_gate", gate),
    ("gdrt_persistent", persistent),
    ("gdrt_step", steps),
    ("gdrt_nothing", |_, _| Ok(Box::new(|| ()))),
];

const BATCH_CAPACITY: usize = 64;
const MOST_STEPS: usize = 8;
const SLOTS: u64 = 64;
/// Beside the length in a command: the copy ends with a system-wide fence.
const OFF_GPU: u64 = 1 << 31;

struct Copy {
    to: Span,
    from: Span,
    len: u64,
}

impl Copy {
    fn new(driver: &Driver, [to, from, len]: [u64; 3]) -> Result<Self> {
        Ok(Self { to: operand(driver, to, len, Access::Write)?, from: operand(driver, from, len, Access::Read)?, len })
    }

    /// For a kernel that ends with a fence within its own GPU, after which another GPU might still lack the bytes.
    fn into_own_gpu(driver: &Driver, copy: [u64; 3]) -> Result<Self> {
        let (copy, own) = (Self::new(driver, copy)?, driver.current()?.gpu);
        if copy.to.gpu().is_some_and(|gpu| gpu != own) {
            fatal("a kernel writes another GPU's memory with no system-wide fence");
        }
        Ok(copy)
    }

    fn run(&self, limit: u64) {
        self.to.copy_from(0, &self.from, 0, self.len.min(limit) as usize);
    }
}

fn claim(driver: &Driver, launch: &Launch) -> Result<Work> {
    let [state, may_claim, winner, attempt, patience, insists] = launch.structure()?;
    let word = |address| operand(driver, address, 8, Access::Write);
    let (state, may_claim, winner) = (word(state)?, word(may_claim)?, word(winner)?);
    Ok(Box::new(move || {
        let deadline = Instant::now() + Duration::from_nanos(patience);
        let may_claim = || may_claim.word64().load(Acquire) != 0;
        poll(|| may_claim() || Instant::now() >= deadline);
        if may_claim() || insists != 0 {
            _ = winner.word64().compare_exchange(0, attempt, Release, Acquire);
        }
        if winner.word64().load(Acquire) != attempt {
            state.word32().store(0, Release);
        }
    }))
}

fn copy_batch(driver: &Driver, launch: &Launch) -> Result<Work> {
    let batch: [u64; 3 + 3 * BATCH_CAPACITY] = launch.structure()?;
    let [arrivals, flag, ticket, copies @ ..] = batch;
    let copies = copies.as_chunks().0.get(..launch.rows).ok_or(Error::ILLEGAL_ADDRESS)?;
    let copies: Vec<_> = copies.iter().map(|copy| Copy::into_own_gpu(driver, *copy)).collect::<Result<_>>()?;
    let report = || operand(driver, arrivals, 4, Access::Write).and(operand(driver, flag, 8, Access::Write));
    let flag = (flag != 0).then(report).transpose()?;
    Ok(Box::new(move || {
        // Backwards, since the rows of a grid run in no order.
        copies.iter().rev().for_each(|copy| copy.run(u64::MAX));
        flag.iter().for_each(|flag| flag.word64().store(ticket, Release));
    }))
}

/// The persistent kernel's pinned memory.
struct Commands {
    slots: Vec<[Span; 4]>,
    heartbeat: Span,
    patience: Span,
    done: Span,
    started: Span,
    running: Span,
    exited: Span,
}

impl Commands {
    fn at(driver: &Driver, address: u64) -> Result<Self> {
        let word = |index: u64| operand(driver, address + 8 * index, 8, Access::Write);
        let slot = |slot: u64| Ok([word(4 * slot)?, word(4 * slot + 1)?, word(4 * slot + 2)?, word(4 * slot + 3)?]);
        let after_slots = |index: u64| word(4 * SLOTS + index);
        Ok(Self {
            slots: (0..SLOTS).map(slot).collect::<Result<_>>()?,
            heartbeat: after_slots(0)?,
            patience: after_slots(1)?,
            done: after_slots(16)?,
            started: after_slots(32)?,
            running: after_slots(33)?,
            exited: after_slots(34)?,
        })
    }

    /// The target, the source, and the length with its flag.
    fn command(&self, ticket: u64) -> Option<[u64; 3]> {
        let [to, tagged_len, from, posted] = &self.slots[(ticket % SLOTS) as usize];
        (load(posted) == ticket).then(|| [load(to), load(from), load(tagged_len) % (2 * OFF_GPU)])
    }

    /// Waits for a command until `end`, or until the lease has lapsed. It may so leave one behind, as the real one does.
    fn await_command(&self, ticket: u64, heeds_heartbeat: bool, end: Instant) -> Option<[u64; 3]> {
        let (mut since, mut beat, mut command) = (Instant::now(), load(&self.heartbeat), None);
        poll(|| {
            let now = Instant::now();
            if heeds_heartbeat && beat != load(&self.heartbeat) {
                (since, beat) = (now, load(&self.heartbeat));
            }
            let has_lapsed = now >= end.min(since + Duration::from_nanos(load(&self.patience)));
            command = self.command(ticket).filter(|_| !has_lapsed);
            has_lapsed || command.is_some()
        });
        command
    }
}

fn load(word: &Span) -> u64 {
    word.word64().load(Acquire)
}

fn gate(driver: &Driver, launch: &Launch) -> Result<Work> {
    let [commands, _, number, first_ticket, lifetime] = launch.structure()?;
    let commands = Commands::at(driver, commands)?;
    Ok(Box::new(move || {
        commands.started.word64().store(number, Release);
        commands.await_command(first_ticket, true, Instant::now() + Duration::from_nanos(lifetime));
    }))
}

fn persistent(driver: &Driver, launch: &Launch) -> Result<Work> {
    let [commands, broadcast, number, first_ticket, lifetime] = launch.structure()?;
    let (commands, is_alone, launched_in) = (Commands::at(driver, commands)?, launch.columns == 1, driver.current()?);
    if !is_alone {
        operand(driver, broadcast, 256, Access::Write)?;
    }
    Ok(Box::new(move || {
        context::adopt(launched_in);
        [&commands.started, &commands.running].iter().for_each(|word| word.word64().store(number, Release));
        let end = Instant::now() + Duration::from_nanos(lifetime);
        for ticket in first_ticket.. {
            let mut command = commands.command(ticket).filter(|_| ticket == first_ticket);
            if command.is_none() && (is_alone || ticket != first_ticket) {
                command = commands.await_command(ticket, is_alone, end);
            }
            let Some([to, from, len]) = command else { break };
            let check = if len & OFF_GPU == 0 { Copy::into_own_gpu } else { Copy::new };
            let copy = driver::lock().and_then(|driver| check(&driver, [to, from, len % OFF_GPU]));
            copy.unwrap_or_else(|_| fatal("the persistent kernel was given memory that is not mapped")).run(u64::MAX);
            commands.done.word64().store(ticket, Release);
        }
        if !is_cut_off() {
            commands.exited.word64().store(number, Release);
        }
    }))
}

fn steps(driver: &Driver, launch: &Launch) -> Result<Work> {
    let [rows @ .., phases]: [u64; 5 * MOST_STEPS + 1] = launch.structure()?;
    let rows = rows.as_chunks().0.get(..launch.rows).ok_or(Error::ILLEGAL_ADDRESS)?;
    let steps: Vec<_> = rows.iter().map(|row| step(driver, *row, phases)).collect::<Result<_>>()?;
    Ok(Box::new(move || {
        // Backwards, since the rows of a grid run in no order.
        let mut waiting: Vec<_> = steps.iter().rev().collect();
        poll(|| {
            waiting.retain(|has_run| !has_run());
            waiting.is_empty()
        });
    }))
}

/// The result runs the step, or returns false if that is still spinning.
fn step(driver: &Driver, row: [u64; STEP_WORDS], phases: u64) -> Result<impl Fn() -> bool + use<>> {
    let (step, [_, to, from, len, _]) = (Step::new(driver, row, phases)?, row);
    let check = if step.has(ONE_GPU) { Copy::into_own_gpu } else { Copy::new };
    let (message, launched_in) = (check(driver, [to, from, len])?, driver.current()?);
    Ok(move || {
        match step.try_admit() {
            Verdict::Pending => return false,
            Verdict::Missed => {
                if step.has(ADMIT) {
                    step.mark_missed();
                }
                return true;
            }
            Verdict::Admitted(..) if !step.has(MOVE) => {}
            Verdict::Admitted(len, None) => message.run(len),
            Verdict::Admitted(len, Some(source)) => {
                context::adopt(launched_in);
                let copy = driver::lock().and_then(|driver| Copy::new(&driver, [to, source, len]));
                copy.unwrap_or_else(|_| fatal("a step was redirected to memory that is not mapped")).run(u64::MAX);
            }
        }
        if step.has(PUBLISH) {
            step.publish();
        }
        true
    })
}
