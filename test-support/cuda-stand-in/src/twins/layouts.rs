//! The kernels of `gdr-transport/src/cuda/kernels/layouts.cu`.

use std::sync::atomic::Ordering::{Acquire, Release};

use super::mailbox::{ONE_GPU, SENDING, STEP_WORDS, Step, Verdict};
use super::{Launch, Twin, Work, operand};
use crate::context;
use crate::driver::{self, Driver};
use crate::error::{Error, Result, ensure, fatal};
use crate::memory::{Access, Span};
use crate::value::poll;

pub const TWINS: &[(&str, Twin)] = &[("gdrt_copy_layout", copy_layout), ("gdrt_step_layouts", step_layouts)];

const CONTIGUOUS: u32 = 0;
const STRIDED: u32 = 1;
const BLOCKS: u32 = 2;
const RANGES: u32 = 3;
const VIEW_WORDS: usize = 21;
const COPY_WORDS: usize = 2 * VIEW_WORDS + 2;
const MOST_STEPS: usize = 8;
const ADMISSION_WORDS: usize = STEP_WORDS + 1;
const ROW_WORDS: usize = ADMISSION_WORDS + COPY_WORDS + 1;
/// In a workspace's first word: an earlier launch has waited for the step's turn.
const TOGETHER: u32 = 1;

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
        check_on_own_gpu(&written, launched_in.gpu);
        flag.word64().store(ticket, Release);
    }))
}

fn check_on_own_gpu(written: &[Span], own: u8) {
    if written.iter().any(|span| span.gpu().is_some_and(|gpu| gpu != own)) {
        fatal("a kernel writes another GPU's memory with no system-wide fence");
    }
}

/// A step that a launch does, or only waits for.
struct Admission {
    step: Step,
    /// The four words that begin its workspace, and the two for the verdict's source and length.
    workspace: [Span; 6],
    copy: Option<[u64; COPY_WORDS]>,
}

impl Admission {
    fn new(driver: &Driver, words: &[u64]) -> Result<Self> {
        let (&[step @ .., workspace], rest): (&[u64; ADMISSION_WORDS], _) = words.split_first_chunk().expect("a row");
        let field = |offset, len| operand(driver, workspace + offset, len, Access::Write);
        let workspace = [field(0, 4)?, field(4, 4)?, field(8, 4)?, field(12, 4)?, field(16, 8)?, field(24, 8)?];
        Ok(Self { step: Step::new(driver, step, 0)?, workspace, copy: rest.first_chunk().copied() })
    }

    /// Returns false while it is still spinning.
    fn run(&self, own_gpu: u8) -> bool {
        let [sharing, begun, ended, admitted, source, len] = &self.workspace;
        let load = |word: &Span| word.word32().load(Acquire);
        if load(sharing) > TOGETHER || load(begun) != 0 || load(ended) != 0 {
            fatal("a step's workspace was not cleared");
        }
        if load(sharing) != TOGETHER || self.copy.is_none() {
            let verdict = self.step.try_admit();
            if let Verdict::Admitted(found_len, found_source) = verdict {
                source.word64().store(found_source.unwrap_or(0), Release);
                len.word64().store(found_len, Release);
            } else if let Verdict::Pending = verdict {
                return false;
            }
            admitted.word32().store(matches!(verdict, Verdict::Admitted(..)).into(), Release);
        }
        sharing.word32().store(if self.copy.is_none() { TOGETHER } else { 0 }, Release);
        let Some(mut arguments) = self.copy else { return true };
        if load(admitted) == 0 {
            self.step.mark_missed();
            return true;
        }
        let (source, len) = (source.word64().load(Acquire), len.word64().load(Acquire));
        if source != 0 && !self.step.has(SENDING) {
            arguments[VIEW_WORDS] = source;
        }
        let (from, [.., total, unit]) = (arguments[VIEW_WORDS], &mut arguments);
        (*total, *unit) = (len, if *unit == 0 { 0 } else { 1 << (*unit | len | from).trailing_zeros() });
        let written = copy(arguments);
        if self.step.has(ONE_GPU) {
            check_on_own_gpu(&written, own_gpu);
        }
        drop(written);
        self.step.publish();
        true
    }
}

fn step_layouts(driver: &Driver, launch: &Launch) -> Result<Work> {
    let [words @ .., counts]: [u64; MOST_STEPS * (ROW_WORDS + ADMISSION_WORDS) + 1] = launch.structure()?;
    let (row_count, next_count) = (counts as u32 as usize, (counts >> 32) as usize);
    ensure(launch.rows == row_count + usize::from(next_count > 0), Error::ILLEGAL_ADDRESS)?;
    let (rows, next) = words.split_at(MOST_STEPS * ROW_WORDS);
    let all = rows.chunks(ROW_WORDS).take(row_count).chain(next.chunks(ADMISSION_WORDS).take(next_count));
    let all: Vec<_> = all.map(|words| Admission::new(driver, words)).collect::<Result<_>>()?;
    let launched_in = driver.current()?;
    Ok(Box::new(move || {
        context::adopt(launched_in);
        // Backwards, since the rows of a grid run in no order.
        let mut waiting: Vec<_> = all.iter().rev().collect();
        poll(|| {
            waiting.retain(|it| !it.run(launched_in.gpu));
            waiting.is_empty()
        });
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
                (offset, index) = (offset.wrapping_add((index % count).wrapping_mul(*stride)), index / count);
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
