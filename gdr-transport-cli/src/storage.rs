//! A block of memory from any of the allocators.

use std::ptr;

use anyhow::{Context as _, Result};
use gdr_transport::{Buffer, Context, Memory, RawBuffer};
use memmap2::MmapMut;

use crate::gpu::{Allocation, Gpu, Kind};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Origin {
    Pageable,
    Library(Memory),
    Driver(Kind),
}

#[derive(Debug)]
pub enum Storage {
    /// Passed to the library as slices, as a Rust program would.
    Host(HostBlock),
    /// Passed as pointers, so that the library asks the driver what they are.
    Cuda(CudaBlock),
}

impl Storage {
    pub fn new(context: &Context, gpu: Option<&Gpu>, origin: Origin, len: usize) -> Result<Self> {
        let gpu = || gpu.context("there is no GPU");
        let cuda = |address, owner| Ok(Self::Cuda(CudaBlock { address, len, _owner: owner, gpu: gpu()?.clone() }));
        match origin {
            Origin::Pageable => Ok(Self::host(HostBlock::Pageable(MmapMut::map_anon(len)?))),
            Origin::Library(Memory::Host) => Ok(Self::host(HostBlock::Library(context.alloc(Memory::Host, len)?))),
            Origin::Library(device) => {
                let buffer = context.alloc(device, len)?;
                cuda(buffer.as_ptr().expose_provenance() as u64, Box::new(buffer))
            }
            Origin::Driver(kind) => Allocation::new(gpu()?, kind, len).and_then(|it| cuda(it.address(), Box::new(it))),
        }
    }

    fn host(mut block: HostBlock) -> Self {
        // Touches every page, so that the first message does not pay for the faults.
        block.bytes_mut().fill(0);
        Self::Host(block)
    }

    /// Runs `body` on the first `len` bytes.
    pub fn lend<T>(&mut self, len: usize, body: impl FnOnce(&mut RawBuffer) -> T) -> T {
        // SAFETY: the bytes are allocated, and borrowed exclusively until `body` returns.
        body(&mut unsafe {
            match self {
                Self::Host(block) => RawBuffer::new(block.bytes_mut()[..len].as_mut_ptr().cast(), len),
                Self::Cuda(block) => block.part(0, len),
            }
        })
    }

    /// Frees it, once the peers have unmapped it.
    pub fn free(self, context: &Context) -> Result<()> {
        match &self {
            Self::Host(_) => Ok(()),
            // SAFETY: the block is ours until the call has returned.
            Self::Cuda(block) => Ok(context.release(&unsafe { block.part(0, block.len) })?),
        }
    }

    pub fn write(&mut self, offset: usize, bytes: &[u8]) -> Result<()> {
        match self {
            Self::Host(block) => block.bytes_mut()[offset..][..bytes.len()].copy_from_slice(bytes),
            Self::Cuda(block) => {
                let (target, source) = (block.address_of(offset, bytes.len()), bytes.as_ptr().expose_provenance());
                // SAFETY: both ranges are allocated and borrowed, the target exclusively.
                unsafe { block.gpu.copy(target, source as u64, bytes.len()) }?;
            }
        }
        Ok(())
    }

    pub fn read(&self, offset: usize, bytes: &mut [u8]) -> Result<()> {
        match self {
            Self::Host(block) => bytes.copy_from_slice(&block.bytes()[offset..][..bytes.len()]),
            Self::Cuda(block) => {
                let (target, source) = (bytes.as_mut_ptr().expose_provenance(), block.address_of(offset, bytes.len()));
                // SAFETY: as in `write`.
                unsafe { block.gpu.copy(target as u64, source, bytes.len()) }?;
            }
        }
        Ok(())
    }
}

#[derive(Debug)]
pub enum HostBlock {
    Pageable(MmapMut),
    Library(Buffer),
}

impl HostBlock {
    pub fn bytes(&self) -> &[u8] {
        match self {
            Self::Pageable(mapping) => mapping,
            Self::Library(buffer) => buffer.as_slice().expect("allocated in host memory"),
        }
    }

    pub fn bytes_mut(&mut self) -> &mut [u8] {
        match self {
            Self::Pageable(mapping) => mapping,
            Self::Library(buffer) => buffer.as_mut_slice().expect("allocated in host memory"),
        }
    }
}

#[derive(Debug)]
pub struct CudaBlock {
    address: u64,
    len: usize,
    _owner: Box<dyn std::fmt::Debug>,
    gpu: Gpu,
}

impl CudaBlock {
    /// # Safety
    /// The block must stay borrowed while the result is in use, and exclusively if that is for a receive.
    pub unsafe fn part(&self, offset: usize, len: usize) -> RawBuffer {
        // SAFETY: the range is inside the block; the rest is the caller's promise.
        unsafe { RawBuffer::new(ptr::with_exposed_provenance(self.address_of(offset, len) as usize), len) }
    }

    /// Copies all of `source` here with one call. Both must be in device memory.
    pub fn copy_from(&mut self, source: &Self) -> Result<()> {
        // SAFETY: both ranges are allocated and borrowed, the target exclusively.
        unsafe { self.gpu.copy_on_device(self.address_of(0, source.len), source.address, source.len) }
    }

    pub fn address_of(&self, offset: usize, len: usize) -> u64 {
        assert!(offset <= self.len && len <= self.len - offset, "the range is outside the block");
        self.address + offset as u64
    }
}
