//! The kernels of `gdr-transport/src/cuda/kernels/layouts.cu`.

use std::sync::atomic::Ordering::{Acquire, Release};

use super::{Launch, Twin, Work, operand};
use crate::context;
use crate::driver::{self, Driver};
use crate::error::{Error, Result, ensure, fatal};
use crate::memory::{Access, Span};
use crate::value::poll;

pub const TWINS: &[(&str, Twin)] =
    &[("gdrt_copy_layout", copy_layout), ("gdrt_admit_layouts", admit_layouts), ("gdrt_move_layouts", move_layouts)];

const CONTIGUOUS: u32 = 0;
const STRIDED: u32 = 1;
const BLOCKS: u32 = 2;
const RANGES: u32 = 3;
const VIEW_WORDS: usize = 13;
const COPY_WORDS: usize = 2 * VIEW_WORDS + 2;
const MOST_STEPS: usize = 8;
const EMPTY: u64 = 1;
const FULL: u64 = 2;

/// An address and a length.
type Run = (u64, u64);

fn copy_layout(driver: &Driver, launch: &Launch) -> Result<Work> {
    let [arguments @ .., arrivals, flag, ticket]: [u64; COPY_WORDS + 3] = launch.structure()?;
    let report = || operand(driver, arrivals, 4, Access::Write).and(operand(driver, flag, 8, Access::Write));
    let (flag, launched_in) = ((flag != 0).then(report).transpose()?, driver.current()?);
    Ok(Box::new(move || {
        context::adopt(launched_in);
        let written = copy(arguments);
        let Some(flag) = &flag else { return };
        if written.iter().any(|span| span.gpu().is_some_and(|gpu| gpu != launched_in.gpu)) {
            fatal("a kernel writes another GPU's memory with no system-wide fence");
        }
        flag.word64().store(ticket, Release);
    }))
}

struct Step {
    copy: [u64; COPY_WORDS],
    head: Span,
    missed: Span,
    is_admitted: Span,
    side: u64,
    spins: bool,
}

/// The rows of a launch, backwards, since they run in no order.
fn steps(driver: &Driver, launch: &Launch) -> Result<Vec<Step>> {
    let rows: [u64; MOST_STEPS * (COPY_WORDS + 3)] = launch.structure()?;
    let rows = rows.as_chunks::<{ COPY_WORDS + 3 }>().0.get(..launch.rows).ok_or(Error::ILLEGAL_ADDRESS)?;
    let step = |&[copy @ .., control, is_admitted, flags]: &[u64; COPY_WORDS + 3]| {
        let (side, field) = (flags & 1, |address, len| operand(driver, address, len, Access::Write));
        let (head, missed, is_admitted) = (field(control, 8)?, field(control + 6 + side, 1)?, field(is_admitted, 4)?);
        Ok(Step { copy, head, missed, is_admitted, side, spins: flags >> 32 != 0 })
    };
    rows.iter().rev().map(step).collect()
}

fn admit_layouts(driver: &Driver, launch: &Launch) -> Result<Work> {
    let steps = steps(driver, launch)?;
    let is_spinning = |step: &&Step| {
        let head = step.head.word64().load(Acquire);
        let (is_our_turn, byte) = (head & [FULL, EMPTY][step.side as usize] != 0, |at: u64| head >> (8 * at) & 0xff);
        if step.spins && !is_our_turn && byte(4) == 0 {
            return true;
        }
        let is_admitted = is_our_turn && byte(6 + step.side) == 0;
        if !is_admitted {
            step.missed.fill(1);
        }
        step.is_admitted.word32().store(is_admitted.into(), Release);
        false
    };
    Ok(Box::new(move || {
        let mut waiting: Vec<_> = steps.iter().collect();
        poll(|| {
            waiting.retain(is_spinning);
            waiting.is_empty()
        });
    }))
}

fn move_layouts(driver: &Driver, launch: &Launch) -> Result<Work> {
    let (steps, launched_in) = (steps(driver, launch)?, driver.current()?);
    Ok(Box::new(move || {
        context::adopt(launched_in);
        steps.iter().filter(|step| step.is_admitted.word32().load(Acquire) != 0).for_each(|step| drop(copy(step.copy)));
    }))
}

/// Returns what it has written to. The stream's earlier work may write the tables, so the operands are known only now.
fn copy([views @ .., len, unit]: [u64; COPY_WORDS]) -> Vec<Span> {
    let &[to, from] = views.as_chunks::<VIEW_WORDS>().0 else { unreachable!() };
    if len == 0 {
        return Vec::new();
    }
    let operands = |view, access| Operands::new(&runs(view, len, unit)?, access);
    let [Ok(to), Ok(from)] = [operands(to, Access::Write), operands(from, Access::Read)] else {
        fatal("a layout kernel was given memory that is not mapped, or not aligned to its unit");
    };
    let mut message = Vec::with_capacity(len as usize);
    from.each(|span, offset, len| message.extend(span.read_at(offset, len)));
    let mut rest = &message[..];
    to.each(|span, offset, len| span.write(offset, rest.split_off(..len).expect("the views are of one length")));
    to.spans
}

/// The contiguous parts of the first `len` bytes of a view.
fn runs(view: [u64; VIEW_WORDS], len: u64, unit: u64) -> Result<Vec<Run>> {
    let [base, first, kind_and_count, piece, table, dimensions @ ..] = view;
    let (kind, count) = (kind_and_count as u32, kind_and_count >> 32);
    let read_table = |len: u64| operand(&*driver::lock()?, table, len, Access::Read).map(|it| it.read(len as usize));
    let table = match kind {
        BLOCKS => read_table((first + len).div_ceil(piece) * 4)?,
        RANGES => read_table(count * 16)?,
        _ => Vec::new(),
    };
    let ranges: Vec<u64> = table.as_chunks().0.iter().map(|word| u64::from_le_bytes(*word)).collect();
    let ranges: &[[u64; 2]] = ranges.as_chunks().0;
    let locate = |position: u64| match kind {
        CONTIGUOUS => (position - first, u64::MAX),
        STRIDED => {
            let (mut index, mut offset) = (position / piece, position % piece);
            for [count, stride] in &dimensions.as_chunks().0[..count as usize] {
                (offset, index) = (offset + index % count * stride, index / count);
            }
            (offset, piece - position % piece)
        }
        BLOCKS => {
            let index = u32::from_le_bytes(table.as_chunks().0[(position / piece) as usize]);
            (u64::from(index) * piece + position % piece, piece - position % piece)
        }
        _ => {
            let at = ranges.partition_point(|[_, end]| *end <= position);
            let start = at.checked_sub(1).map_or(0, |before| ranges[before][1]);
            (ranges[at][0] + position - start, ranges[at][1] - position)
        }
    };
    let (mut runs, mut done) = (Vec::new(), 0);
    while done < len {
        let (offset, left) = locate(first + done);
        let run = (base.wrapping_add(offset), left.min(len - done));
        ensure(unit == 0 || (run.0 | run.1).is_multiple_of(unit), Error::ILLEGAL_ADDRESS)?;
        runs.push(run);
        done += run.1;
    }
    Ok(runs)
}

/// Runs that the kernel may touch.
struct Operands {
    /// One for all runs if they lie in one allocation, which spares a check of each.
    spans: Vec<Span>,
    /// The index of each run's span, its offset there, and its length.
    parts: Vec<(usize, usize, usize)>,
}

impl Operands {
    fn new(runs: &[Run], access: Access) -> Result<Self> {
        let driver = driver::lock()?;
        let (low, high) = runs.iter().fold((u64::MAX, 0), |(low, high), it| (low.min(it.0), high.max(it.0 + it.1)));
        if let Ok(hull) = operand(&driver, low, high - low, access) {
            let parts = runs.iter().map(|(start, len)| (0, (start - low) as usize, *len as usize)).collect();
            return Ok(Self { spans: vec![hull], parts });
        }
        let spans = runs.iter().map(|(start, len)| operand(&driver, *start, *len, access)).collect::<Result<_>>()?;
        Ok(Self { spans, parts: runs.iter().enumerate().map(|(at, run)| (at, 0, run.1 as usize)).collect() })
    }

    fn each(&self, mut visit: impl FnMut(&Span, usize, usize)) {
        self.parts.iter().for_each(|&(span, offset, len)| visit(&self.spans[span], offset, len));
    }
}
