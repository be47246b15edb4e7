//! A range of addresses.

mod uncached;

use std::{ptr, slice};

/// A range of host or device addresses. It owns nothing and promises nothing.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Span {
    pub(crate) address: usize,
    pub(crate) len: usize,
}

impl Span {
    pub(crate) fn of(bytes: &[u8]) -> Self {
        Self { address: bytes.as_ptr().expose_provenance(), len: bytes.len() }
    }

    pub(crate) fn end(self) -> usize {
        self.address + self.len
    }

    #[inline]
    pub(crate) fn get(self, offset: usize, len: usize) -> Option<Self> {
        (offset.checked_add(len)? <= self.len).then(|| Self { address: self.address + offset, len })
    }

    /// # Panics
    /// If the part is not within the span.
    #[track_caller]
    #[inline]
    pub(crate) fn part(self, offset: usize, len: usize) -> Self {
        self.get(offset, len).expect("a part lies within its span")
    }

    pub(crate) fn overlaps(self, other: Self) -> bool {
        self.address < other.end() && other.address < self.end()
    }

    pub(crate) fn contains(self, other: Self) -> bool {
        self.address <= other.address && other.end() <= self.end()
    }

    /// The addresses in both; empty if there are none.
    pub(crate) fn intersection(self, other: Self) -> Self {
        let address = self.address.max(other.address);
        Self { address, len: self.end().min(other.end()).saturating_sub(address) }
    }

    /// The shortest span that contains both.
    pub(crate) fn hull(self, other: Self) -> Self {
        let address = self.address.min(other.address);
        Self { address, len: self.end().max(other.end()) - address }
    }

    /// The whole pages that it touches.
    pub(crate) fn widened_to(self, page: usize) -> Self {
        let address = self.address - self.address % page;
        Self { address, len: self.end().next_multiple_of(page) - address }
    }

    pub(crate) fn as_ptr<T>(self) -> *mut T {
        ptr::with_exposed_provenance_mut(self.address)
    }

    /// # Safety
    /// The span must be readable host memory that stays mapped and unchanged during `'a`.
    pub(crate) unsafe fn bytes<'a>(self) -> &'a [u8] {
        // SAFETY: passed on to the caller; an empty span may have any address.
        if self.len == 0 { &[] } else { unsafe { slice::from_raw_parts(self.as_ptr(), self.len) } }
    }

    /// # Safety
    /// Both must be host memory, `self` writable and `source` readable.
    #[inline]
    pub(crate) unsafe fn copy_from(self, source: Self) {
        assert_eq!(self.len, source.len);
        // SAFETY: passed on to the caller. They may overlap when a process sends to itself with raw buffers.
        unsafe { ptr::copy(source.as_ptr::<u8>(), self.as_ptr(), self.len) }
    }
}
