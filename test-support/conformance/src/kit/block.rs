//! Memory of every kind, behind one interface.

use std::ops::Range;

use cudarc::driver::result;
use gdr_transport::{Context, Memory, RawBuffer};
use gpu_kit::{Gpu, Kind, pattern};
use serde::{Deserialize, Serialize};

use super::MIB;
use crate::harness::Rank;

/// What a receive buffer holds wherever no message should land.
pub const UNTOUCHED: u8 = 0xA5;

const PIECE: usize = 4 * MIB;

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum Mem {
    Pageable,
    Pinned,
    LibraryHost,
    /// `cuMemAlloc`.
    Device,
    Pool,
    /// Three chunks with the file descriptor handle type.
    Vmm,
    /// Three chunks with no handle type, and not marked for GPUDirect RDMA.
    PrivateVmm,
    Managed,
    LibraryDevice,
}

impl Mem {
    pub const ALL: &[Self] = &[
        Self::Pageable,
        Self::Pinned,
        Self::LibraryHost,
        Self::Device,
        Self::Pool,
        Self::Vmm,
        Self::PrivateVmm,
        Self::Managed,
        Self::LibraryDevice,
    ];

    pub fn is_host(self) -> bool {
        matches!(self, Self::Pageable | Self::Pinned | Self::LibraryHost)
    }

    /// Whether its pages on a GPU can be held in place for a network card or for GDRCopy.
    pub fn is_pinnable(self) -> bool {
        matches!(self, Self::Device | Self::Vmm | Self::LibraryDevice)
    }

    /// Whether another process can map it.
    pub fn is_exportable(self) -> bool {
        matches!(self, Self::LibraryHost | Self::Device | Self::Vmm | Self::LibraryDevice)
    }
}

/// One allocation. Filling and checking wait for the GPU's queued work first.
pub struct Block {
    pub mem: Mem,
    storage: Storage,
}

enum Storage {
    Application(gpu_kit::Buffer),
    /// With its GPU, if it is on one.
    Library(gdr_transport::Buffer, Option<Gpu>),
}

impl Block {
    /// On GPU 0, which is opened only if the kind needs it.
    pub fn new(rank: &Rank, context: &Context, mem: Mem, len: usize) -> Self {
        let needs_gpu = !matches!(mem, Mem::Pageable | Mem::LibraryHost);
        Self::anywhere(needs_gpu.then(|| rank.gpu()), context, mem, len)
    }

    /// On `gpu` if the kind needs one.
    pub fn anywhere(gpu: Option<&Gpu>, context: &Context, mem: Mem, len: usize) -> Self {
        let storage = match mem {
            Mem::Pageable => Storage::Application(gpu_kit::Buffer::pageable(len)),
            Mem::LibraryHost => Storage::Library(context.alloc(Memory::Host, len).unwrap(), None),
            _ => return Self::on(gpu.expect("a GPU"), context, mem, len),
        };
        Self { mem, storage }
    }

    /// Of a kind that needs a GPU.
    pub fn on(gpu: &Gpu, context: &Context, mem: Mem, len: usize) -> Self {
        let kind = match mem {
            Mem::Pinned => Kind::Pinned,
            Mem::Device => Kind::Device,
            Mem::Pool => Kind::Pool,
            Mem::Vmm | Mem::PrivateVmm => Kind::Vmm { chunks: 3, exportable: mem == Mem::Vmm },
            Mem::Managed => Kind::Managed,
            Mem::LibraryDevice => {
                let buffer = context.alloc(Memory::Device(gpu.ordinal()), len).unwrap();
                return Self { mem, storage: Storage::Library(buffer, Some(gpu.clone())) };
            }
            Mem::Pageable | Mem::LibraryHost => panic!("{mem:?} memory belongs to no GPU"),
        };
        Self { mem, storage: Storage::Application(gpu.alloc(kind, len).unwrap()) }
    }

    pub fn len(&self) -> usize {
        match &self.storage {
            Storage::Application(buffer) => buffer.len(),
            Storage::Library(buffer, _) => buffer.len(),
        }
    }

    pub fn address(&self) -> u64 {
        match &self.storage {
            Storage::Application(buffer) => buffer.address(),
            Storage::Library(buffer, _) => buffer.as_ptr() as u64,
        }
    }

    /// For kernels and other things that only the application's own memory has.
    pub fn buffer(&self) -> &gpu_kit::Buffer {
        match &self.storage {
            Storage::Application(buffer) => buffer,
            Storage::Library(..) => panic!("{:?} memory is the library's", self.mem),
        }
    }

    /// The block must outlive every transfer that is given the result.
    pub fn part(&self, range: Range<usize>) -> RawBuffer {
        assert!(range.start <= range.end && range.end <= self.len(), "{range:?} is outside {} bytes", self.len());
        // SAFETY: the range is inside the block, and scenarios leave it alone until its transfers have ended.
        unsafe { RawBuffer::new((self.address() + range.start as u64) as *const _, range.len()) }
    }

    pub fn whole(&self) -> RawBuffer {
        self.part(0..self.len())
    }

    /// Stores the pattern of `seed`, which starts where `range` does.
    pub fn fill(&self, seed: u64, range: Range<usize>) {
        self.fill_from(seed, 0, range);
    }

    /// Stores the pattern of `seed`, less its first `skipped` bytes.
    pub fn fill_from(&self, seed: u64, skipped: usize, range: Range<usize>) {
        match &self.storage {
            Storage::Application(buffer) => buffer.fill_from(seed, skipped, range),
            Storage::Library(..) => self.write_library(range, |at, piece| pattern::fill(seed, skipped + at, piece)),
        }
    }

    /// Sets `range` to [`UNTOUCHED`].
    pub fn clear(&self, range: Range<usize>) {
        match &self.storage {
            Storage::Application(buffer) => buffer.fill_byte(UNTOUCHED, range),
            Storage::Library(..) => self.write_library(range, |_, piece| piece.fill(UNTOUCHED)),
        }
    }

    /// Sets `range` to `byte`. In the application's memory it overtakes whatever is still queued.
    pub fn overwrite_now(&self, byte: u8, range: Range<usize>) {
        match &self.storage {
            Storage::Application(buffer) => buffer.write_now(range.start, &vec![byte; range.len()]),
            Storage::Library(..) => self.write_library(range, |_, piece| piece.fill(byte)),
        }
    }

    pub fn write(&self, bytes: &[u8]) {
        match &self.storage {
            Storage::Application(buffer) => buffer.write(0, bytes),
            Storage::Library(..) => self.copy(self.address(), bytes[..self.len()].as_ptr() as u64, self.len()),
        }
    }

    pub fn read(&self) -> Vec<u8> {
        let Storage::Application(buffer) = &self.storage else {
            let mut bytes = vec![0; self.len()];
            self.copy(bytes.as_mut_ptr() as u64, self.address(), bytes.len());
            return bytes;
        };
        buffer.read(..)
    }

    #[track_caller]
    pub fn check(&self, seed: u64, range: Range<usize>) {
        self.check_from(seed, 0, range);
    }

    /// Checks for the pattern of `seed`, less its first `skipped` bytes.
    #[track_caller]
    pub fn check_from(&self, seed: u64, skipped: usize, range: Range<usize>) {
        match &self.storage {
            Storage::Application(buffer) => buffer.verify_from(seed, skipped, range).expect("wrong data"),
            Storage::Library(..) => self.check_library(range, |at, piece| pattern::fill(seed, skipped + at, piece)),
        }
    }

    #[track_caller]
    pub fn check_untouched(&self, range: Range<usize>) {
        match &self.storage {
            Storage::Application(buffer) => buffer.verify_byte(UNTOUCHED, range).expect("a stray write"),
            Storage::Library(..) => self.check_library(range, |_, piece| piece.fill(UNTOUCHED)),
        }
    }

    fn write_library(&self, range: Range<usize>, contents: impl Fn(usize, &mut [u8])) {
        for (start, mut piece) in self.pieces(range.clone()) {
            contents(start - range.start, &mut piece);
            self.copy(self.address() + start as u64, piece.as_ptr() as u64, piece.len());
        }
    }

    #[track_caller]
    fn check_library(&self, range: Range<usize>, contents: impl Fn(usize, &mut [u8])) {
        for (start, mut expected) in self.pieces(range.clone()) {
            let mut found = expected.clone();
            contents(start - range.start, &mut expected);
            self.copy(found.as_mut_ptr() as u64, self.address() + start as u64, found.len());
            let first_wrong = || start + expected.iter().zip(&found).take_while(|(a, b)| a == b).count();
            assert!(expected == found, "byte {} is wrong", first_wrong());
        }
    }

    fn pieces(&self, range: Range<usize>) -> impl Iterator<Item = (usize, Vec<u8>)> {
        assert!(range.end <= self.len(), "{range:?} is outside {} bytes", self.len());
        range.clone().step_by(PIECE).map(move |start| (start, vec![0; PIECE.min(range.end - start)]))
    }

    fn copy(&self, target: u64, source: u64, len: usize) {
        // SAFETY: one range is inside the block, and the other is a piece that lives until the copy has finished.
        unsafe {
            let Storage::Library(_, Some(gpu)) = &self.storage else {
                return std::ptr::copy_nonoverlapping(source as *const u8, target as *mut u8, len);
            };
            gpu.with_current(|| gpu_kit::sys::cuMemcpy(target, source, len).result().and(result::ctx::synchronize()))
                .unwrap();
        }
    }
}
