//! The parts of a step in `gdr-transport/src/cuda/kernels/mailbox.cuh`.

use std::sync::atomic::Ordering::{Acquire, Release};

use super::operand;
use crate::driver::Driver;
use crate::error::{Error, Result, ensure};
use crate::memory::{Access, Span};

const EMPTY: u32 = 1;
const FULL: u32 = 2;
const COUNT_SHIFT: u32 = 2;

pub const SENDING: u32 = 1;
pub const ADMIT: u32 = 2;
pub const MOVE: u32 = 4;
pub const PUBLISH: u32 = 8;
const SPIN: u32 = 16;
pub const ONE_GPU: u32 = 32;
const TICKET: u32 = 128;
const REDIRECTABLE: u32 = 256;
const STOPPABLE: u32 = 512;

pub const STEP_WORDS: usize = 5;

pub struct Step {
    flags: u32,
    len: u64,
    head: Span,
    missed: Span,
    sent_len: Span,
    steps: Span,
    tickets: Span,
    source: Span,
}

#[derive(Clone, Copy)]
pub enum Verdict {
    /// The step is to spin, and its turn has yet to come.
    Pending,
    Missed,
    /// With the message's length, and its address if the step has been redirected.
    Admitted(u64, Option<u64>),
}

impl Step {
    pub fn new(driver: &Driver, [control, _, _, len, flags]: [u64; STEP_WORDS], phases: u64) -> Result<Self> {
        ensure(control.is_multiple_of(16), Error::ILLEGAL_ADDRESS)?;
        let (flags, field) =
            ((flags | phases) as u32, |offset, len| operand(driver, control + offset, len, Access::Write));
        let side = u64::from(flags & SENDING);
        let (head, missed, sent_len) = (field(0, 8)?, field(6 + side, 1)?, field(8, 8)?);
        let (steps, tickets) = (field(16 + 16 * side, 8)?, field(24 + 16 * side, 8)?);
        Ok(Self { flags, len, head, missed, sent_len, steps, tickets, source: field(48, 8)? })
    }

    pub fn has(&self, flag: u32) -> bool {
        self.flags & flag != 0
    }

    pub fn try_admit(&self) -> Verdict {
        let head = self.head.word64().load(Acquire);
        let is_set = |byte: u32| head >> (8 * byte) & 0xff != 0;
        let (is_our_turn, is_released) = (head as u32 & if self.has(SENDING) { EMPTY } else { FULL } != 0, is_set(4));
        if self.has(SPIN) && !is_our_turn && !is_released {
            return Verdict::Pending;
        }
        if !is_our_turn || is_set(6 + (self.flags & SENDING)) {
            return Verdict::Missed;
        }
        let len =
            if self.has(STOPPABLE) && is_released { 0 } else { self.len.min(self.sent_len.word64().load(Acquire)) };
        Verdict::Admitted(len, Some(self.source.word64().load(Acquire)).filter(|it| self.has(REDIRECTABLE) && *it != 0))
    }

    pub fn mark_missed(&self) {
        self.missed.fill(1);
    }

    pub fn publish(&self) {
        let (count, their_turn) = (self.steps.word64().load(Acquire) + 1, if self.has(SENDING) { FULL } else { EMPTY });
        self.head.word32().store((count as u32) << COUNT_SHIFT | their_turn, Release);
        self.steps.word64().store(count, Release);
        self.tickets.word64().fetch_add(self.has(TICKET).into(), Release);
    }
}
