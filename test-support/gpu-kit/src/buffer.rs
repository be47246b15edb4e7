//! Reading, writing and checking memory of any kind.

use std::ops::{Bound, Range, RangeBounds};
use std::{fmt, ptr};

use cudarc::driver::{DriverError, result};

use crate::allocation::Allocation;
use crate::{Gpu, Kind, Stream, pattern};

/// How much is filled or compared at a time.
const PIECE: usize = 4 << 20;

/// Memory of one [`Kind`]. Dropping it waits for its GPU and then frees it.
///
/// Accesses wait for all the work queued in the buffer's context first, except those named `_now`. All of them have
/// finished when they return. A range outside the buffer panics.
#[derive(Debug)]
pub struct Buffer {
    allocation: Allocation,
    len: usize,
}

/// The first wrong byte that a check found.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Mismatch {
    /// From the start of the buffer.
    pub offset: usize,
    /// What should be there.
    pub expected: u8,
    /// What is there.
    pub found: u8,
}

impl fmt::Display for Mismatch {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "byte {} is {:#04x}, not {:#04x}", self.offset, self.found, self.expected)
    }
}

impl std::error::Error for Mismatch {}

impl Buffer {
    /// Allocates ordinary host memory, without loading the driver.
    pub fn pageable(len: usize) -> Self {
        Self { allocation: Allocation::pageable(len), len }
    }

    pub(crate) fn new(gpu: &Gpu, kind: Kind, len: usize) -> Result<Self, DriverError> {
        Ok(Self { allocation: Allocation::new(gpu, kind, len)?, len })
    }

    /// Where the memory came from.
    pub fn kind(&self) -> Kind {
        self.allocation.kind
    }

    /// The first byte, as a `CUdeviceptr`.
    pub fn address(&self) -> u64 {
        self.allocation.address
    }

    /// The first byte. The CPU may follow it only to host or managed memory.
    pub fn ptr(&self) -> *mut u8 {
        self.address() as *mut u8
    }

    /// The length asked for.
    pub fn len(&self) -> usize {
        self.len
    }

    /// Whether the length asked for was zero.
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// The distance between the seams of a VMM buffer.
    pub fn chunk_len(&self) -> Option<usize> {
        self.allocation.vmm.as_ref().map(|vmm| vmm.chunk_len)
    }

    /// Puts new physical memory, of unspecified contents, under chunk `index` of a VMM buffer.
    pub fn replace_chunk(&self, index: usize) {
        let (Some(gpu), Some(vmm)) = (&self.allocation.gpu, &self.allocation.vmm) else {
            panic!("{} memory has no chunks", self.kind());
        };
        gpu.synchronize();
        gpu.with_current(|| vmm.replace(index)).expect("replace a VMM chunk");
    }

    /// Stores `bytes` at `offset`.
    pub fn write(&self, offset: usize, bytes: &[u8]) {
        self.wait_for_gpu();
        self.write_now(offset, bytes);
    }

    /// Stores `bytes` at `offset` through a fresh non-blocking stream, overtaking whatever is still queued.
    pub fn write_now(&self, offset: usize, bytes: &[u8]) {
        self.checked(offset..offset + bytes.len());
        Copier::new(self).write(offset, bytes);
    }

    /// The bytes of `range`.
    pub fn read(&self, range: impl RangeBounds<usize>) -> Vec<u8> {
        self.wait_for_gpu();
        self.read_now(range)
    }

    /// The bytes of `range`, read through a fresh non-blocking stream, overtaking whatever is still queued.
    pub fn read_now(&self, range: impl RangeBounds<usize>) -> Vec<u8> {
        let range = self.checked(range);
        let mut bytes = vec![0; range.len()];
        Copier::new(self).read(range.start, &mut bytes);
        bytes
    }

    /// Stores the [`pattern`] of `seed`. It starts where `range` does, so it verifies wherever it is copied to.
    pub fn fill(&self, seed: u64, range: impl RangeBounds<usize>) {
        self.fill_from(seed, 0, range);
    }

    /// Stores the [`pattern`] of `seed` less its first `skipped` bytes.
    pub fn fill_from(&self, seed: u64, skipped: usize, range: impl RangeBounds<usize>) {
        self.generate(self.checked(range), |offset, piece| pattern::fill(seed, skipped + offset, piece));
    }

    /// Sets every byte of `range`.
    pub fn fill_byte(&self, byte: u8, range: impl RangeBounds<usize>) {
        self.generate(self.checked(range), |_, piece| piece.fill(byte));
    }

    /// Checks that `range` holds the [`pattern`] of `seed` from its start.
    pub fn verify(&self, seed: u64, range: impl RangeBounds<usize>) -> Result<(), Mismatch> {
        self.verify_from(seed, 0, range)
    }

    /// Checks that `range` holds the [`pattern`] of `seed` less its first `skipped` bytes.
    pub fn verify_from(&self, seed: u64, skipped: usize, range: impl RangeBounds<usize>) -> Result<(), Mismatch> {
        self.compare(self.checked(range), |offset, piece| pattern::fill(seed, skipped + offset, piece))
    }

    /// Checks that every byte of `range` is `byte`.
    pub fn verify_byte(&self, byte: u8, range: impl RangeBounds<usize>) -> Result<(), Mismatch> {
        self.compare(self.checked(range), |_, piece| piece.fill(byte))
    }

    fn generate(&self, range: Range<usize>, contents: impl Fn(usize, &mut [u8])) {
        self.wait_for_gpu();
        let copier = Copier::new(self);
        let mut piece = vec![0; range.len().min(PIECE)];
        for start in range.clone().step_by(PIECE) {
            piece.truncate(range.end - start);
            contents(start - range.start, &mut piece);
            copier.write(start, &piece);
        }
    }

    fn compare(&self, range: Range<usize>, contents: impl Fn(usize, &mut [u8])) -> Result<(), Mismatch> {
        self.wait_for_gpu();
        let copier = Copier::new(self);
        let mut expected = vec![0; range.len().min(PIECE)];
        let mut found = expected.clone();
        for start in range.clone().step_by(PIECE) {
            expected.truncate(range.end - start);
            found.truncate(range.end - start);
            contents(start - range.start, &mut expected);
            copier.read(start, &mut found);
            if expected != found {
                let index = expected.iter().zip(&found).take_while(|(a, b)| a == b).count();
                return Err(Mismatch { offset: start + index, expected: expected[index], found: found[index] });
            }
        }
        Ok(())
    }

    fn wait_for_gpu(&self) {
        if let Some(gpu) = &self.allocation.gpu {
            gpu.synchronize();
        }
    }

    pub(crate) fn checked(&self, range: impl RangeBounds<usize>) -> Range<usize> {
        let start = match range.start_bound() {
            Bound::Included(&start) => start,
            Bound::Excluded(&start) => start + 1,
            Bound::Unbounded => 0,
        };
        let end = match range.end_bound() {
            Bound::Included(&end) => end + 1,
            Bound::Excluded(&end) => end,
            Bound::Unbounded => self.len,
        };
        assert!(start <= end && end <= self.len, "{start}..{end} is outside a buffer of {} bytes", self.len);
        start..end
    }
}

/// Moves bytes of ranges that were already checked. It uses the driver's one-direction calls, so a fault that a test
/// sets on `cuMemcpyAsync` is left for the library under test.
struct Copier<'a> {
    buffer: &'a Buffer,
    /// `None` for host memory, which the CPU copies.
    via: Option<(&'a Gpu, Stream)>,
}

impl<'a> Copier<'a> {
    fn new(buffer: &'a Buffer) -> Self {
        let gpu = buffer.allocation.gpu.as_ref().filter(|_| !buffer.kind().is_host());
        Self { buffer, via: gpu.map(|gpu| (gpu, gpu.stream())) }
    }

    fn write(&self, offset: usize, bytes: &[u8]) {
        let address = self.buffer.address() + offset as u64;
        let Some((gpu, stream)) = &self.via else {
            // SAFETY: the range is host memory inside the buffer.
            return unsafe { ptr::copy(bytes.as_ptr(), address as *mut u8, bytes.len()) };
        };
        // SAFETY: the range is inside the buffer, and `bytes` outlives the wait below.
        gpu.with_current(|| unsafe { result::memcpy_htod_async(address, bytes, stream.raw()) }).expect("copy in");
        stream.synchronize();
    }

    fn read(&self, offset: usize, bytes: &mut [u8]) {
        let address = self.buffer.address() + offset as u64;
        let Some((gpu, stream)) = &self.via else {
            // SAFETY: the range is host memory inside the buffer.
            return unsafe { ptr::copy(address as *const u8, bytes.as_mut_ptr(), bytes.len()) };
        };
        // SAFETY: the range is inside the buffer, and `bytes` outlives the wait below.
        gpu.with_current(|| unsafe { result::memcpy_dtoh_async(bytes, address, stream.raw()) }).expect("copy out");
        stream.synchronize();
    }
}
