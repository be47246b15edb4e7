//! Ranges that were checked when work was queued, and are checked again when it runs.

use std::ptr;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, AtomicU64, Ordering};

use super::backing::{Backing, is_mapped};
use super::{Kind, Region};
use crate::config::Gpu;
use crate::driver::Driver;
use crate::error::{Error, Result, ensure, fatal};

/// In allocations of this size a copy leaves untouched pages so, since the kernel takes seconds to supply a gigabyte.
const SPARSE_FROM: usize = 256 << 20;
static ZEROS: [u8; 64 << 10] = [0; _];

#[derive(Clone, Copy, PartialEq)]
pub enum Access {
    Read,
    Write,
}

/// Consecutive bytes as the application sees them; in several pieces where they cross VMM chunks.
pub struct Span(Vec<Piece>);

struct Piece {
    /// Where the CPU reaches the bytes.
    start: u64,
    len: usize,
    owner: Owner,
}

enum Owner {
    Application,
    Region(Arc<Region>),
    Snapshot(#[expect(dead_code, reason = "held to be freed")] Vec<u8>),
}

impl Driver {
    /// Checks that the current context's GPU may touch a range in this way.
    pub fn span(&self, start: u64, len: usize, access: Access) -> Result<Span> {
        let (gpu, memory) = (self.current()?.gpu, &self.memory);
        let end = start.checked_add(len as u64).ok_or(Error::INVALID_VALUE)?;
        let on_device = memory.addresses.contains(start) || memory.import_addresses.contains(start);
        if len > 0 && !on_device && memory.find(start).is_none() {
            ensure(is_mapped(start, len), Error::INVALID_VALUE)?;
            return Ok(Span(vec![Piece { start, len, owner: Owner::Application }]));
        }

        let mut pieces = Vec::new();
        let mut next = start;
        while next < end {
            let region = memory.find(next).ok_or(Error::INVALID_VALUE)?;
            let allowed = match &region.kind {
                Kind::Vmm(chunk) => chunk.allows(gpu, access) && memory.reservation(next) == memory.reservation(start),
                _ => next == start && end <= region.end(),
            };
            ensure(allowed, Error::INVALID_VALUE)?;
            let base = region.backing().map_or(region.start, Backing::start);
            let len = (end.min(region.end()) - next) as usize;
            pieces.push(Piece { start: base + (next - region.start), len, owner: Owner::Region(Arc::clone(region)) });
            next += len as u64;
        }
        Ok(Span(pieces))
    }
}

impl Piece {
    /// The bytes, unless the application has taken them away since the work was queued.
    fn bytes(&self) -> *mut u8 {
        let applications = match &self.owner {
            Owner::Region(region) if region.revoked.load(Ordering::Relaxed) => {
                fatal(format_args!("queued work uses memory at {:#x} that was freed or unmapped", region.start))
            }
            Owner::Region(region) => matches!(region.kind, Kind::Registered),
            Owner::Application => true,
            Owner::Snapshot(_) => false,
        };
        if applications && !is_mapped(self.start, self.len) {
            fatal(format_args!("queued work uses host memory at {:#x} that was unmapped", self.start));
        }
        self.start as *mut u8
    }

    fn sparse_backing(&self) -> Option<&Backing> {
        let Owner::Region(region) = &self.owner else { return None };
        region.backing().filter(|backing| backing.len() >= SPARSE_FROM)
    }
}

impl Span {
    /// The first region; `None` for pageable memory.
    pub fn region(&self) -> Option<&Region> {
        match &self.0.first()?.owner {
            Owner::Region(region) => Some(region),
            Owner::Application | Owner::Snapshot(_) => None,
        }
    }

    /// The GPU that holds the bytes; `None` for host and managed memory.
    pub fn gpu(&self) -> Option<Gpu> {
        Some(self.region()?.backing()?.gpu)
    }

    /// A private copy of the first `len` bytes as they are now.
    pub fn snapshot(&self, len: usize) -> Self {
        let mut bytes = vec![0; len];
        let copy = Self(vec![Piece { start: bytes.as_mut_ptr() as u64, len, owner: Owner::Snapshot(bytes) }]);
        copy.copy_from(0, self, 0, len);
        copy
    }

    pub fn copy_from(&self, offset: usize, source: &Self, source_offset: usize, len: usize) {
        let mut done = 0;
        while done < len {
            let (to, room, sparse_target) = self.at(offset + done);
            let (from, available, sparse_source) = source.at(source_offset + done);
            let mut step = (len - done).min(room).min(available);
            let mut is_untouched = |sparse: Option<&Backing>, at| {
                let stretch = sparse.map(|backing| backing.stretch_from(at as u64));
                stretch.inspect(|(_, len)| step = step.min(*len).min(ZEROS.len())).is_some_and(|(is_so, _)| is_so)
            };
            let from = if is_untouched(sparse_source, from) { ZEROS.as_ptr() } else { from };
            let holds_zeros = is_untouched(sparse_target, to);
            // SAFETY: both pieces are mapped and at least `step` bytes long from there, as is `ZEROS` where it is read.
            unsafe {
                if !holds_zeros || libc::memcmp(from.cast(), ZEROS.as_ptr().cast(), step) != 0 {
                    ptr::copy(from, to, step);
                }
            }
            done += step;
        }
    }

    pub fn read(&self, len: usize) -> Vec<u8> {
        self.read_at(0, len)
    }

    pub fn read_at(&self, offset: usize, len: usize) -> Vec<u8> {
        let mut bytes = vec![0; len];
        Self::host(bytes.as_mut_ptr(), len).copy_from(0, self, offset, len);
        bytes
    }

    pub fn write(&self, offset: usize, bytes: &[u8]) {
        self.copy_from(offset, &Self::host(bytes.as_ptr(), bytes.len()), 0, bytes.len());
    }

    fn host(start: *const u8, len: usize) -> Self {
        Self(vec![Piece { start: start as u64, len, owner: Owner::Application }])
    }

    pub fn fill(&self, byte: u8) {
        for piece in &self.0 {
            // SAFETY: the piece is mapped.
            unsafe { piece.bytes().write_bytes(byte, piece.len) };
        }
    }

    pub fn word32(&self) -> &AtomicU32 {
        // SAFETY: the word is mapped and aligned, and is shared only as an atomic.
        unsafe { AtomicU32::from_ptr(self.first_word()) }
    }

    pub fn word64(&self) -> &AtomicU64 {
        // SAFETY: the word is mapped and aligned, and is shared only as an atomic.
        unsafe { AtomicU64::from_ptr(self.first_word()) }
    }

    fn first_word<T>(&self) -> *mut T {
        let (start, len, _) = self.at(0);
        assert!(len >= size_of::<T>() && start.cast::<T>().is_aligned());
        start.cast()
    }

    /// The byte at `offset`, how many lie together from there, and their backing if it is sparse.
    fn at(&self, mut offset: usize) -> (*mut u8, usize, Option<&Backing>) {
        for piece in &self.0 {
            if offset < piece.len {
                return (piece.bytes().wrapping_add(offset), piece.len - offset, piece.sparse_backing());
            }
            offset -= piece.len;
        }
        fatal("an access runs past its checked range")
    }
}
