//! A block of memory from any of the allocators.

use std::ptr;

use anyhow::Result;
use gdr_transport::{Buffer, Context, Memory, RawBuffer};
use memmap2::MmapMut;

use super::plan::{Allocator, DeviceAllocator, HostAllocator};
use super::side::Side;
use crate::gpu::{Allocation, Gpu, Kind};

#[derive(Debug)]
pub enum Storage {
    /// Passed to the library as slices, as a Rust program would.
    Host(HostBlock),
    /// Passed as pointers, so that the library asks the driver what they are.
    Cuda(CudaBlock),
}

impl Storage {
    pub fn new(context: &Context, side: &Side, len: usize) -> Result<Self> {
        let cuda = |address, owner| Self::Cuda(CudaBlock { address, len, _owner: owner, gpu: side.gpu().clone() });
        let from_driver = |kind| Allocation::new(side.gpu(), kind, len).map(|it| cuda(it.address(), Box::new(it)));
        Ok(match side.summary.allocator {
            Allocator::Host(HostAllocator::Pageable) => Self::host(HostBlock::Pageable(MmapMut::map_anon(len)?)),
            Allocator::Host(HostAllocator::Library) => {
                Self::host(HostBlock::Library(context.alloc(Memory::Host, len)?))
            }
            Allocator::Host(HostAllocator::Pinned) => from_driver(Kind::Pinned)?,
            Allocator::Device(DeviceAllocator::CuMemAlloc) => from_driver(Kind::Plain)?,
            Allocator::Device(DeviceAllocator::Pool) => from_driver(Kind::Pool)?,
            Allocator::Device(DeviceAllocator::Vmm) => from_driver(Kind::Vmm)?,
            Allocator::Device(DeviceAllocator::Managed) => from_driver(Kind::Managed)?,
            Allocator::Device(DeviceAllocator::Library) => {
                let buffer = context.alloc(side.memory(), len)?;
                cuda(buffer.as_ptr().expose_provenance() as u64, Box::new(buffer))
            }
        })
    }

    fn host(mut block: HostBlock) -> Self {
        // Touches every page, so that the first message does not pay for the faults.
        block.bytes_mut().fill(0);
        Self::Host(block)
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

    /// Has the peers unmap the block, which must come before it is freed.
    pub fn release(&self, context: &Context) -> Result<()> {
        // SAFETY: `self` is borrowed throughout.
        Ok(context.release(&unsafe { self.part(0, self.len) })?)
    }

    fn address_of(&self, offset: usize, len: usize) -> u64 {
        assert!(offset <= self.len && len <= self.len - offset, "the range is outside the block");
        self.address + offset as u64
    }
}
