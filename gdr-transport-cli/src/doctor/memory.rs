//! A block of each kind of memory.

use std::ptr;

use anyhow::{Context as _, Result};
use gdr_transport::{Buffer, Context, Memory, RawBuffer};
use memmap2::MmapMut;

use crate::gpu::{Allocation, Gpu, Kind};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Allocator {
    Pageable,
    LibraryHost,
    Cuda(Kind),
}

impl Allocator {
    /// New ones go at the end, since a doctor names one to another by its position.
    pub const ALL: [Self; 7] = [
        Self::Pageable,
        Self::LibraryHost,
        Self::Cuda(Kind::Pinned),
        Self::Cuda(Kind::Plain),
        Self::Cuda(Kind::Pool),
        Self::Cuda(Kind::Vmm),
        Self::Cuda(Kind::Managed),
    ];

    pub fn name(self) -> &'static str {
        match self {
            Self::Pageable => "pageable",
            Self::LibraryHost => "library-host",
            Self::Cuda(Kind::Pinned) => "pinned",
            Self::Cuda(Kind::Plain) => "cuMemAlloc",
            Self::Cuda(Kind::Pool) => "pool",
            Self::Cuda(Kind::Vmm) => "vmm",
            Self::Cuda(Kind::Managed) => "managed",
        }
    }

    pub fn needs_gpu(self) -> bool {
        matches!(self, Self::Cuda(_))
    }

    pub fn is_on_device(self) -> bool {
        matches!(self, Self::Cuda(kind) if kind != Kind::Pinned)
    }
}

pub struct Block {
    owner: Owner,
    len: usize,
    context: Context,
}

enum Owner {
    Pageable(MmapMut),
    Library(Buffer),
    Cuda(Allocation),
}

impl Block {
    pub fn new(context: &Context, gpu: Option<&Gpu>, allocator: Allocator, len: usize) -> Result<Self> {
        let owner = match allocator {
            Allocator::Pageable => Owner::Pageable(MmapMut::map_anon(len)?),
            Allocator::LibraryHost => Owner::Library(context.alloc(Memory::Host, len)?),
            Allocator::Cuda(kind) => Owner::Cuda(Allocation::new(gpu.context("there is no GPU")?, kind, len)?),
        };
        Ok(Self { owner, len, context: context.clone() })
    }

    /// Runs `body` on the first `len` bytes.
    pub fn lend<T>(&mut self, len: usize, body: impl FnOnce(&mut RawBuffer) -> T) -> T {
        // SAFETY: the bytes are allocated, and borrowed exclusively until `body` returns.
        body(&mut unsafe { RawBuffer::new(self.start(len).cast(), len) })
    }

    pub fn write(&mut self, bytes: &[u8]) -> Result<()> {
        let start = self.start(bytes.len());
        // SAFETY: both ranges are allocated and borrowed, the target exclusively.
        unsafe { self.copy(start, bytes.as_ptr(), bytes.len()) }
    }

    pub fn read(&mut self, len: usize) -> Result<Vec<u8>> {
        let (start, mut bytes) = (self.start(len), vec![0; len]);
        // SAFETY: as in `write`.
        unsafe { self.copy(bytes.as_mut_ptr(), start, len) }.map(|()| bytes)
    }

    unsafe fn copy(&self, target: *mut u8, source: *const u8, len: usize) -> Result<()> {
        let address = |pointer: *const u8| pointer.expose_provenance() as u64;
        // SAFETY: the caller's promise; only CUDA's memory may be out of the CPU's reach.
        unsafe {
            match &self.owner {
                Owner::Cuda(allocation) => allocation.gpu().copy(address(target), address(source), len)?,
                Owner::Pageable(_) | Owner::Library(_) => target.copy_from(source, len),
            }
        }
        Ok(())
    }

    fn start(&mut self, len: usize) -> *mut u8 {
        assert!(len <= self.len, "the range is outside the block");
        match &mut self.owner {
            Owner::Pageable(mapping) => mapping.as_mut_ptr(),
            Owner::Library(buffer) => buffer.as_ptr().cast(),
            Owner::Cuda(allocation) => ptr::with_exposed_provenance_mut(allocation.address() as usize),
        }
    }
}

impl Drop for Block {
    fn drop(&mut self) {
        let context = self.context.clone();
        if let Err(error) = self.lend(self.len, |whole| context.release(whole)) {
            tracing::debug!(%error, "cannot release a block");
        }
    }
}
