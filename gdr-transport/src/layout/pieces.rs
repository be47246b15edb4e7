//! The kinds of layout, and the walk over their pieces.

use std::ops::Range;

use zerocopy::IntoBytes;

use super::members::Member;
use super::{check_count, invalid, overflow};
use crate::error::Result;

pub(crate) const MAX_DIMENSIONS: usize = 8;

/// The contiguous pieces of a layout, in the order of the message. All offsets and lengths are in bytes.
#[derive(Debug, PartialEq)]
pub(crate) enum Pieces {
    Strided(Strided),
    Blocks {
        len: usize,
        indices: Vec<u32>,
    },
    /// For each range, its offset in the buffer and where it ends in the message.
    Ranges(Vec<[usize; 2]>),
    /// Separate buffers. A kernel or a peer is given one at a time, or their ranges.
    Members(Vec<Member>),
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
#[repr(C)]
pub(crate) struct Dimension {
    pub count: usize,
    pub stride: isize,
}

impl Dimension {
    /// The distance between its first piece and its last.
    pub(super) fn reach(self) -> Option<usize> {
        self.stride.unsigned_abs().checked_mul(self.count - 1)
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct Strided {
    /// That of its first piece, which is not the lowest if a stride is negative.
    pub offset: usize,
    /// The length of each piece.
    pub len: usize,
    rank: usize,
    dimensions: [Dimension; MAX_DIMENSIONS],
}

impl Strided {
    pub(super) fn contiguous(offset: usize, len: usize) -> Self {
        Self { offset, len, rank: 0, dimensions: Default::default() }
    }

    /// The fastest comes first. Each has a count of at least 2.
    pub fn dimensions(&self) -> &[Dimension] {
        &self.dimensions[..self.rank]
    }

    /// Adds a slower dimension. One that continues the last without a gap only makes that longer.
    pub(super) fn repeat(&mut self, Dimension { count, stride }: Dimension) -> Result<()> {
        let (last_count, last_stride) = match self.dimensions[..self.rank].last_mut() {
            Some(last) => (&mut last.count, last.stride),
            None => (&mut self.len, 1),
        };
        if isize::try_from(*last_count).is_ok_and(|count| count.checked_mul(last_stride) == Some(stride)) {
            *last_count = last_count.checked_mul(count).ok_or_else(overflow)?;
        } else if self.rank < MAX_DIMENSIONS {
            self.dimensions[self.rank] = Dimension { count, stride };
            self.rank += 1;
        } else {
            return Err(invalid(format_args!("it has more than {MAX_DIMENSIONS} strided dimensions; use ranges")));
        }
        Ok(())
    }
}

impl Pieces {
    pub(super) fn contiguous(offset: usize, len: usize) -> Self {
        Self::Strided(Strided::contiguous(offset, len))
    }

    pub(super) fn blocks(len: usize, indices: Vec<u32>) -> Self {
        let Some(&first) = indices.first().filter(|_| len > 0) else { return Self::contiguous(0, 0) };
        if indices.iter().zip(u64::from(first)..).all(|(index, next)| u64::from(*index) == next) {
            return Self::contiguous(len.saturating_mul(first as usize), len.saturating_mul(indices.len()));
        }
        Self::Blocks { len, indices }
    }

    /// It leaves out empty ranges, and if it `joins`, makes one of a range and the next that continues it.
    pub(super) fn ranges(ranges: impl Iterator<Item = Range<usize>>, joins: bool) -> Result<Self> {
        let (mut all, mut total, mut last_end) = (Vec::<[usize; 2]>::new(), 0usize, 0);
        for (at, Range { start, end }) in ranges.enumerate() {
            check_count(at + 1)?;
            let backwards = || invalid(format_args!("the range {start}..{end} ends before it starts"));
            let len = end.checked_sub(start).ok_or_else(backwards)?;
            if isize::try_from(end).is_err() {
                return Err(overflow());
            }
            total = total.checked_add(len).ok_or_else(overflow)?;
            match all.last_mut() {
                _ if len == 0 => continue,
                Some([_, message_end]) if joins && start == last_end => *message_end = total,
                _ => all.push([start, total]),
            }
            last_end = end;
        }
        Ok(match all[..] {
            [] => Self::contiguous(0, 0),
            [[offset, len]] => Self::contiguous(offset, len),
            _ => Self::Ranges(all),
        })
    }

    /// The length and the extent, unless they overflow.
    pub(super) fn measure(&self) -> Option<(usize, Range<usize>)> {
        match self {
            Self::Strided(strided) => {
                let (mut len, mut extent) = (strided.len, strided.offset..strided.offset.checked_add(strided.len)?);
                for dimension in strided.dimensions() {
                    len = len.checked_mul(dimension.count)?;
                    match dimension.stride {
                        0.. => extent.end = extent.end.checked_add(dimension.reach()?)?,
                        _ => extent.start = extent.start.checked_sub(dimension.reach()?)?,
                    }
                }
                Some((len, extent))
            }
            Self::Blocks { len, indices } => {
                let (low, high) = indices.iter().fold((u32::MAX, 0), |(low, high), it| (low.min(*it), high.max(*it)));
                let end = len.checked_mul(high as usize + 1)?;
                Some((len.checked_mul(indices.len())?, low as usize * len..end))
            }
            Self::Ranges(ranges) => Some((ranges.last()?[1], hull(self.walk_from(0))?)),
            Self::Members(members) => Some((members.last()?.end, hull(members.iter().map(Member::extent))?)),
        }
    }

    pub fn count(&self) -> usize {
        match self {
            Self::Strided(strided) => strided.dimensions().iter().map(|it| it.count).product(),
            Self::Blocks { indices, .. } => indices.len(),
            Self::Ranges(ranges) => ranges.len(),
            Self::Members(members) => members.iter().map(|it| it.layout.pieces().count()).sum(),
        }
    }

    /// The list of a layout that has one, as a kernel reads it.
    pub fn table(&self) -> &[u8] {
        match self {
            Self::Strided(_) | Self::Members(_) => &[],
            Self::Blocks { indices, .. } => indices.as_bytes(),
            Self::Ranges(ranges) => ranges.as_bytes(),
        }
    }

    /// A number that any power of two divides only if that divides the offset and the length of every piece.
    pub fn alignment_bits(&self) -> usize {
        match self {
            Self::Strided(it) => {
                it.dimensions().iter().fold(it.offset | it.len, |bits, it| bits | it.stride.unsigned_abs())
            }
            Self::Blocks { len, .. } => *len,
            Self::Ranges(ranges) => ranges.as_flattened().iter().fold(0, |bits, it| bits | it),
            Self::Members(_) => 1,
        }
    }

    /// The pieces from `position` of the message on, the first of which may be a part of one.
    pub(super) fn walk_from(&self, position: usize) -> Walk<'_> {
        let (index, skipped) = match self {
            Self::Strided(Strided { len, .. }) | Self::Blocks { len, .. } => {
                (position / len.max(&1), position % len.max(&1))
            }
            Self::Ranges(ranges) => {
                let index = ranges.partition_point(|[_, end]| *end <= position);
                (index, position - range_start(ranges, index))
            }
            Self::Members(members) => {
                let at = members.partition_point(|it| it.end <= position).min(members.len() - 1);
                return Walk::of_members(&members[at], position - members[at].start(), &members[at + 1..]);
            }
        };
        let (count, counters) = (self.count(), [0; _]);
        let mut walk = Walk { pieces: self, index, count, skipped, offset: 0, counters, base: 0, later: &[] };
        if let Self::Strided(strided) = self {
            let mut rest = index;
            walk.offset = strided.offset;
            for (counter, Dimension { count, stride }) in walk.counters.iter_mut().zip(strided.dimensions()) {
                (*counter, rest) = (rest % count, rest / count);
                walk.offset = walk.offset.wrapping_add_signed(*counter as isize * stride);
            }
        }
        walk
    }
}

fn hull(ranges: impl Iterator<Item = Range<usize>>) -> Option<Range<usize>> {
    ranges.reduce(|hull, it| hull.start.min(it.start)..hull.end.max(it.end))
}

/// Where the range at `index` begins in the message.
fn range_start(ranges: &[[usize; 2]], index: usize) -> usize {
    index.checked_sub(1).map_or(0, |before| ranges[before][1])
}

pub(super) struct Walk<'a> {
    pieces: &'a Pieces,
    index: usize,
    count: usize,
    /// How many bytes of the next piece to leave out.
    skipped: usize,
    /// Where the next strided piece is, in the buffer and in each dimension.
    offset: usize,
    counters: [usize; MAX_DIMENSIONS],
    /// In a list of members, the base of the one that has `pieces`, and those after it.
    base: usize,
    later: &'a [Member],
}

impl<'a> Walk<'a> {
    #[cold]
    fn of_members(member: &'a Member, position: usize, later: &'a [Member]) -> Self {
        Self { base: member.base, later, ..member.layout.pieces().walk_from(position) }
    }
}

impl Iterator for Walk<'_> {
    type Item = Range<usize>;

    #[inline(always)]
    fn next(&mut self) -> Option<Range<usize>> {
        if self.index >= self.count {
            let (next, later) = self.later.split_first()?;
            *self = Self::of_members(next, 0, later);
        }
        let (offset, len) = match self.pieces {
            Pieces::Strided(strided) => {
                let offset = self.offset;
                for (counter, Dimension { count, stride }) in self.counters.iter_mut().zip(strided.dimensions()) {
                    if *counter + 1 < *count {
                        (*counter, self.offset) = (*counter + 1, self.offset.wrapping_add_signed(*stride));
                        break;
                    }
                    (*counter, self.offset) = (0, self.offset.wrapping_add_signed(-(*counter as isize * stride)));
                }
                (offset, strided.len)
            }
            Pieces::Blocks { len, indices } => (indices[self.index] as usize * len, *len),
            Pieces::Ranges(ranges) => (ranges[self.index][0], ranges[self.index][1] - range_start(ranges, self.index)),
            Pieces::Members(_) => unreachable!("a member is no list"),
        };
        let offset = self.base + offset;
        self.index += 1;
        Some(offset + std::mem::take(&mut self.skipped)..offset + len)
    }
}
