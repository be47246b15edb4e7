//! Consecutive bytes of a message, and where they lie in memory.

use std::{iter, mem};

use super::{Layout, Pieces};
use crate::error::Result;
use crate::os::Span;

/// As a [`Span`], it owns no memory and promises nothing.
#[derive(Debug, Clone, Default)]
pub(crate) struct View {
    /// The address that the layout's offsets count from, modulo 2^64. With no layout, that of the first byte.
    base: usize,
    layout: Option<Layout>,
    /// The position of its first byte among those that the layout picks.
    first: usize,
    len: usize,
}

impl From<Span> for View {
    #[inline]
    fn from(span: Span) -> Self {
        Self { base: span.address, layout: None, first: 0, len: span.len }
    }
}

impl View {
    /// All that `layout` picks, if its extent lies at `extent`.
    #[inline]
    pub fn new(extent: Span, layout: Option<&Layout>) -> Self {
        let Some(layout) = layout else { return extent.into() };
        assert_eq!(extent.len, layout.extent().len());
        let base = extent.address.wrapping_sub(layout.extent().start);
        Self { base, layout: Some(layout.clone()), first: 0, len: layout.len() }
    }

    /// As [`new`](Self::new), for an extent that is made of `parts`. `None` if that takes too long a list.
    pub fn across(parts: &[Span], layout: Option<&Layout>) -> Option<Self> {
        if let [extent] = parts {
            return Some(Self::new(*extent, layout));
        }
        let add = |end: &mut usize, part: &Span| {
            *end += part.len;
            Some(*end)
        };
        let ends: Vec<usize> = parts.iter().scan(0, add).collect();
        let whole = Self::new(Span { address: 0, len: *ends.last()? }, layout);
        if whole.layout().is_some_and(|it| it.pieces().count() > Layout::MAX_PIECES) {
            return None;
        }
        let ranges = whole.runs().flat_map(|run| {
            let from = ends.partition_point(|end| *end <= run.address);
            let within = parts[from..].iter().zip(&ends[from..]).map(move |(part, end)| {
                let start = end - part.len;
                let shared = run.intersection(Span { address: start, len: part.len });
                part.address + (shared.address - start)..part.address + (shared.end() - start)
            });
            within.take_while(|range| !range.is_empty())
        });
        let layout = Layout::of_list(ranges).ok()?;
        Some(Self { base: 0, first: 0, len: layout.len(), layout: Some(layout) })
    }

    /// The inverse of [`across`](Self::across): the layout that picks its bytes of `parts`, taken one after another.
    /// Those must be in the order of their addresses, and cover its runs.
    pub fn within(&self, parts: &[Span]) -> Option<Layout> {
        let starts: Vec<usize> = parts.iter().scan(0, |end, part| Some(mem::replace(end, *end + part.len))).collect();
        let offsets = |run: Span| {
            let at = parts.partition_point(|part| part.end() <= run.address);
            let start = starts[at] + (run.address - parts[at].address);
            start..start + run.len
        };
        Layout::ranges(self.runs().map(offsets)).ok()
    }

    pub fn len(&self) -> usize {
        self.len
    }

    pub fn layout(&self) -> Option<&Layout> {
        self.layout.as_ref()
    }

    pub fn base(&self) -> usize {
        self.base
    }

    pub fn first(&self) -> usize {
        self.first
    }

    /// A span that contains all of its bytes. With no layout, it has no others.
    pub fn extent(&self) -> Span {
        let extent = self.layout.as_ref().map_or(0..self.len, Layout::extent);
        Span { address: self.base.wrapping_add(extent.start), len: extent.len() }
    }

    /// Spans that contain all of its bytes, and each lie in one of the caller's buffers.
    pub fn buffers(&self) -> impl Iterator<Item = Span> {
        let is_list = self.layout().is_some_and(Layout::is_list);
        let are_runs = is_list && !matches!(self.layout().map(Layout::pieces), Some(Pieces::Members(_)));
        let extents = (!are_runs).then(|| self.by_member().map(|member| member.extent()));
        are_runs.then(|| self.runs()).into_iter().flatten().chain(extents.into_iter().flatten())
    }

    /// The same bytes, as one launch takes them. It fails for a list whose members have too many pieces for that.
    pub fn flattened(self) -> Result<Self> {
        if !matches!(self.layout().map(Layout::pieces), Some(Pieces::Members(_))) {
            return Ok(self);
        }
        let layout = Layout::of_list(self.runs().map(|run| run.address..run.end()))?;
        Ok(Self { base: 0, layout: Some(layout), first: 0, len: self.len })
    }

    /// Itself, or for a list of [members](Pieces::Members), its part in each. A kernel takes any of these.
    pub fn by_member(&self) -> impl Iterator<Item = Self> {
        let (members, whole) = match self.layout().map(Layout::pieces) {
            Some(Pieces::Members(members)) => (&members[members.partition_point(|it| it.end <= self.first)..], None),
            _ => (&[][..], Some(self.clone())),
        };
        let parts = members.iter().take_while(|it| it.start() < self.first + self.len).map(|member| {
            let (start, end) = (member.start().max(self.first), member.end.min(self.first + self.len));
            let (base, layout) = (self.base.wrapping_add(member.base), Some(member.layout.clone()));
            Self { base, layout, first: start - member.start(), len: end - start }
        });
        parts.chain(whole)
    }

    /// # Panics
    /// If the part is not within the view.
    #[track_caller]
    pub fn part(&self, offset: usize, len: usize) -> Self {
        assert!(offset <= self.len && len <= self.len - offset, "a part lies within its view");
        match self.layout {
            Some(_) => Self { first: self.first + offset, len, ..self.clone() },
            None => Span { address: self.base + offset, len }.into(),
        }
    }

    /// Its first `limit` bytes, or all if it has fewer.
    pub fn up_to(&self, limit: usize) -> Self {
        self.part(0, self.len.min(limit))
    }

    /// Its contiguous parts, in order.
    #[inline(always)]
    pub fn runs(&self) -> impl Iterator<Item = Span> {
        let (mut walk, mut left) = (self.layout().map(|it| Pieces::walk_from(it.pieces(), self.first)), self.len);
        iter::from_fn(move || {
            if left == 0 {
                return None;
            }
            let piece = walk.as_mut().map_or(Some(0..left), Iterator::next)?;
            let run = Span { address: self.base.wrapping_add(piece.start), len: left.min(piece.end - piece.start) };
            left -= run.len;
            Some(run)
        })
    }

    /// The contiguous copies, each a target and a source, that make up a copy from `source`.
    #[inline(always)]
    pub fn copies_from(&self, source: &Self) -> impl Iterator<Item = (Span, Span)> {
        assert_eq!(self.len, source.len);
        let (mut targets, mut sources) = (self.runs(), source.runs());
        let (mut to, mut from) = (Span::default(), Span::default());
        iter::from_fn(move || {
            if to.len == 0 {
                to = targets.next()?;
            }
            if from.len == 0 {
                from = sources.next()?;
            }
            let len = to.len.min(from.len);
            let take = |run: &mut Span| {
                *run = Span { address: run.address + len, len: run.len - len };
                Span { address: run.address - len, len }
            };
            Some((take(&mut to), take(&mut from)))
        })
    }

    /// # Safety
    /// Both must be host memory, `self` writable and `source` readable.
    pub unsafe fn copy_from(&self, source: &Self) {
        for (to, from) in self.copies_from(source) {
            // SAFETY: passed on to the caller.
            let copy = |len| unsafe { Span { len, ..to }.copy_from(Span { len, ..from }) };
            // A constant length spares a single number the call of `memmove`.
            match to.len {
                4 => copy(4),
                8 => copy(8),
                16 => copy(16),
                len => copy(len),
            }
        }
    }
}
