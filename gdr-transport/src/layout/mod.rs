//! Layouts, which pick the bytes of a buffer that make up a message, and views, which place them in memory.

#[cfg(any(test, fuzzing))]
pub(crate) mod fuzzing;
mod members;
mod overlap;
mod pieces;
#[cfg(test)]
mod tests;
mod view;
mod wire;

use std::fmt;
use std::ops::Range;
use std::sync::{Arc, OnceLock};

pub(crate) use overlap::are_apart;
use pieces::Strided;
pub(crate) use pieces::{Dimension, MAX_DIMENSIONS, Pieces};
pub(crate) use view::View;
pub(crate) use wire::{MAX_ENCODED_LEN, decode, encode, encoded_len};

use crate::error::{Error, ErrorKind, Result};
use crate::os::Span;

/// Which bytes of a buffer make up a message, and in what order.
///
/// A message is just those bytes, so a send with any layout matches a receive with any other, or with none. A layout
/// names no buffer. It is cheap to clone, and can serve any number of transfers at once.
///
/// ```
/// # fn main() -> gdr_transport::Result<()> {
/// # let context = gdr_transport::Context::new()?;
/// # let peer = context.connect_to(&context.address()?)?;
/// let matrix = [[1u32, 2, 3], [4, 5, 6]];
/// let column = gdr_transport::Layout::subarray::<u32>([2, 3], [0, 1], [2, 1])?;
/// peer.layout(&column).send(&matrix)?;
///
/// let mut got = [0u32; 2];
/// peer.recv(&mut got)?;
/// assert_eq!(got, [2, 5]);
/// # Ok(())
/// # }
/// ```
///
/// A transfer fails with [`ErrorKind::InvalidArgument`], before any byte moves, if its layout runs past its buffer, or
/// if it is a receive and its layout names a byte twice.
#[derive(Clone)]
pub struct Layout(Arc<Checked>);

/// No offset or length in it exceeds `isize::MAX`, and no piece is empty unless it is the only one.
struct Checked {
    pieces: Pieces,
    len: usize,
    /// Whether its offsets are the addresses of separate buffers, so that nothing is known of the memory between them.
    is_list: bool,
    /// From the lowest byte that it picks to the highest.
    extent: Range<usize>,
    /// Why it cannot be received into. The first receive finds that out.
    overlap: OnceLock<Option<String>>,
}

impl Layout {
    /// The most blocks or ranges in a layout. A strided one may have any number of elements.
    pub const MAX_PIECES: usize = 1 << 22;

    /// A box within a row-major array of `T`: `size` elements from `start` on, in each dimension of `shape`.
    ///
    /// It may have eight dimensions, not counting those of size 1 and those that continue the next without a gap.
    pub fn subarray<T>(
        shape: impl AsRef<[usize]>,
        start: impl AsRef<[usize]>,
        size: impl AsRef<[usize]>,
    ) -> Result<Self> {
        Self::subarray_of(size_of::<T>(), shape.as_ref(), start.as_ref(), size.as_ref())
    }

    /// As [`subarray`](Self::subarray), for elements of `element` bytes. It is for the C library.
    #[doc(hidden)]
    pub fn subarray_of(element: usize, shape: &[usize], start: &[usize], size: &[usize]) -> Result<Self> {
        if start.len() != shape.len() || size.len() != shape.len() {
            return Err(invalid(format_args!(
                "its shape, start and size have {}, {} and {} dimensions",
                shape.len(),
                start.len(),
                size.len()
            )));
        }
        let (mut strides, mut stride, mut first) = (vec![0; shape.len()], 1usize, 0);
        for at in (0..shape.len()).rev() {
            if start[at].checked_add(size[at]).is_none_or(|end| end > shape[at]) {
                return Err(invalid(format_args!(
                    "in dimension {at}, {} elements from {} on run past the array's {}",
                    size[at], start[at], shape[at]
                )));
            }
            strides[at] = stride;
            stride = stride.checked_mul(shape[at]).ok_or_else(overflow)?;
            first = (start[at] * strides[at]).checked_add(first).ok_or_else(overflow)?;
        }
        Self::strided_of(element, first, size, &strides)
    }

    /// Elements of `T` at regular distances: the one at `[i, j, ..]` is element `start + i * strides[0] + j *
    /// strides[1] + ..` of the buffer, and the last index runs fastest.
    ///
    /// Dimensions are counted as for [`subarray`](Self::subarray). For distances in bytes, take `u8`.
    pub fn strided<T>(start: usize, size: impl AsRef<[usize]>, strides: impl AsRef<[usize]>) -> Result<Self> {
        Self::strided_of(size_of::<T>(), start, size.as_ref(), strides.as_ref())
    }

    /// As [`strided`](Self::strided), for elements of `element` bytes. It is for the C library.
    #[doc(hidden)]
    pub fn strided_of(element: usize, start: usize, size: &[usize], strides: &[usize]) -> Result<Self> {
        if size.len() != strides.len() {
            return Err(invalid(format_args!("it has {} sizes and {} strides", size.len(), strides.len())));
        }
        if element == 0 || size.contains(&0) {
            return Self::new(Pieces::contiguous(0, 0));
        }
        let bytes = |elements: usize| elements.checked_mul(element).ok_or_else(overflow);
        let mut strided = Strided::contiguous(bytes(start)?, element);
        for (&count, &stride) in size.iter().zip(strides).rev().filter(|(count, _)| **count > 1) {
            strided.repeat(Dimension { count, stride: bytes(stride)?.try_into().map_err(|_| overflow())? })?;
        }
        Self::new(Pieces::Strided(strided))
    }

    /// An array of any number of dimensions, each a size and a stride in bytes, which may be negative. Its first element
    /// begins at byte `start`. It is for the Python package.
    #[doc(hidden)]
    pub fn of_array(element: usize, start: usize, dimensions: &[(usize, isize)]) -> Result<Self> {
        if element == 0 || dimensions.iter().any(|(count, _)| *count == 0) {
            return Self::new(Pieces::contiguous(0, 0));
        }
        let mut strided = Strided::contiguous(start, element);
        let mut slower = dimensions.iter().rev().filter(|(count, _)| *count > 1).peekable();
        while slower.next_if(|&&(count, stride)| strided.repeat(Dimension { count, stride }).is_ok()).is_some() {}
        let inner = Self::new(Pieces::Strided(strided))?;
        if slower.peek().is_none() {
            return Ok(inner);
        }
        // The dimensions that a strided layout has no room for repeat its pieces as ranges.
        check_count(slower.clone().fold(inner.pieces().count(), |all, (count, _)| all.saturating_mul(*count)))?;
        let mut ranges: Vec<_> = inner.pieces().walk_from(0).collect();
        for &(count, stride) in slower {
            let shifted = |by, range: &Range<usize>| {
                let by = stride.checked_mul(by)?;
                Some(range.start.checked_add_signed(by)?..range.end.checked_add_signed(by)?)
            };
            let all = (0..count as isize).flat_map(|index| ranges.iter().map(move |range| shifted(index, range)));
            ranges = all.collect::<Option<_>>().ok_or_else(overflow)?;
        }
        Self::ranges(ranges)
    }

    /// Blocks of `len` bytes, in the order of `indices`. Block `i` begins at byte `i * len` of the buffer.
    pub fn blocks<I: Copy + TryInto<u64>>(len: usize, indices: &[I]) -> Result<Self> {
        check_count(indices.len())?;
        // Two loops with no early exit, so that both are vectorized.
        let wide = |index: &I| (*index).try_into().unwrap_or(u64::MAX);
        let all_bits = indices.iter().fold(0, |bits, index| bits | wide(index));
        if u32::try_from(all_bits).is_ok() {
            return Self::new(Pieces::blocks(len, indices.iter().map(|index| wide(index) as u32).collect()));
        }
        if let Some(at) = indices.iter().position(|index| (*index).try_into().is_err()) {
            return Err(invalid(format_args!("the index at position {at} is negative, or too large")));
        }
        let starts = indices.iter().map(|index| (wide(index) as usize).saturating_mul(len));
        Self::ranges(starts.map(|start| start..start.saturating_add(len)))
    }

    /// Ranges of bytes, in the order given.
    pub fn ranges(ranges: impl IntoIterator<Item = Range<usize>>) -> Result<Self> {
        Self::new(Pieces::ranges(ranges.into_iter(), true)?)
    }

    /// How many bytes it picks, which is the length of a message that is sent with it.
    pub fn len(&self) -> usize {
        self.0.len
    }

    /// Whether it picks no bytes.
    pub fn is_empty(&self) -> bool {
        self.0.len == 0
    }

    /// Where in its buffer the first byte that it picks lies. It is for the Python package.
    #[doc(hidden)]
    pub fn first_offset(&self) -> Option<usize> {
        (!self.is_empty()).then(|| self.pieces().walk_from(0).next()).flatten().map(|piece| piece.start)
    }

    /// The addresses of separate buffers, for a call whose own buffer is empty. It is for the C library.
    ///
    /// # Safety
    /// Each must be as for [`RawBuffer::new`](crate::RawBuffer::new), during every operation that is given the layout.
    #[doc(hidden)]
    pub unsafe fn of_addresses(buffers: impl IntoIterator<Item = Range<usize>>) -> Result<Self> {
        Self::of_list(buffers.into_iter())
    }

    /// Neighbours stay apart, since the driver refuses a copy across two allocations.
    pub(crate) fn of_list(buffers: impl Iterator<Item = Range<usize>>) -> Result<Self> {
        Self::checked(Pieces::ranges(buffers, false)?, true)
    }

    fn new(pieces: Pieces) -> Result<Self> {
        Self::checked(pieces, false)
    }

    fn checked(pieces: Pieces, is_list: bool) -> Result<Self> {
        let fits = |(len, extent): &(usize, Range<usize>)| isize::try_from(extent.end.max(*len)).is_ok();
        let (len, extent) = pieces.measure().filter(fits).ok_or_else(overflow)?;
        Ok(Self(Arc::new(Checked { pieces, len, is_list, extent, overlap: OnceLock::new() })))
    }

    pub(crate) fn pieces(&self) -> &Pieces {
        &self.0.pieces
    }

    pub(crate) fn extent(&self) -> Range<usize> {
        self.0.extent.clone()
    }

    pub(crate) fn is_list(&self) -> bool {
        self.0.is_list
    }

    pub(crate) fn is_same(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }

    /// The part of `buffer` that its extent covers.
    pub(crate) fn extent_in(&self, buffer: Span) -> Result<Span> {
        let Range { start, end } = self.extent();
        buffer.get(start, end - start).ok_or_else(|| {
            let (has, cause) = (buffer.len, self.last_block().map(|it| format!(" for block {it}")).unwrap_or_default());
            let text = format_args!("the layout needs a buffer of {end} bytes{cause}, and this one has {has}");
            Error::new(ErrorKind::InvalidArgument, text)
        })
    }

    /// The highest index, if it has blocks.
    pub(crate) fn last_block(&self) -> Option<u32> {
        if let Pieces::Blocks { indices, .. } = self.pieces() { indices.iter().copied().max() } else { None }
    }

    /// Why it cannot be received into.
    fn overlap(&self) -> &Option<String> {
        self.0.overlap.get_or_init(|| overlap::find(self))
    }

    /// Checks that it names no byte twice. It is for the Python package too.
    #[doc(hidden)]
    pub fn check_for_receive(&self) -> Result<()> {
        let Some(problem) = self.overlap() else { return Ok(()) };
        let what = if self.is_list() { "list" } else { "layout" };
        Err(Error::new(ErrorKind::InvalidArgument, format_args!("cannot receive into this {what}: {problem}")))
    }
}

impl fmt::Debug for Layout {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Checked { pieces, len, extent, .. } = &*self.0;
        f.debug_struct("Layout").field("len", len).field("pieces", &pieces.count()).field("extent", extent).finish()
    }
}

fn check_count(count: usize) -> Result<()> {
    if count <= Layout::MAX_PIECES {
        return Ok(());
    }
    let text = format!("a layout may have at most {} blocks or ranges; use several messages", Layout::MAX_PIECES);
    Err(Error::new(ErrorKind::Limit, text))
}

fn invalid(problem: fmt::Arguments<'_>) -> Error {
    Error::new(ErrorKind::InvalidArgument, format_args!("cannot make the layout: {problem}"))
}

fn overflow() -> Error {
    invalid(format_args!("its offsets or its length overflow the address space"))
}
