//! A position in the bytes that a transfer moves.

use crate::os::Span;

/// For a buffer with a layout, its spans have positions in the message in place of addresses.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Cursor {
    span: Span,
    moved: usize,
}

impl Cursor {
    /// A cursor at the start of the first `len` bytes of `buffer`.
    #[inline]
    pub fn new(buffer: Span, len: usize) -> Self {
        Self { span: buffer.part(0, len), moved: 0 }
    }

    /// All of the bytes, for a path that hands the buffer on in one piece.
    pub fn span(&self) -> Span {
        self.span
    }

    pub fn len(&self) -> usize {
        self.span.len
    }

    /// How many bytes have been copied, or put on a stream or a link.
    pub fn moved(&self) -> usize {
        self.moved
    }

    pub fn left(&self) -> usize {
        self.span.len - self.moved
    }

    pub fn is_done(&self) -> bool {
        self.left() == 0
    }

    /// The next bytes, at most `limit` of them.
    #[inline]
    pub fn peek(&self, limit: usize) -> Span {
        self.span.part(self.moved, limit.min(self.left()))
    }

    /// Moves past the next bytes, at most `limit` of them, and returns them.
    #[inline]
    pub fn take(&mut self, limit: usize) -> Span {
        let next = self.peek(limit);
        self.moved += next.len;
        next
    }

    /// Leaves out the bytes past `len`, which have not moved.
    pub fn truncate(&mut self, len: usize) {
        self.span.len = self.span.len.min(len);
    }

    /// Goes back to an earlier position.
    pub fn rewind(&mut self, to: usize) {
        self.moved = self.moved.min(to);
    }
}
