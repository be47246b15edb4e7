//! Device memory that is held in place for a NIC or for GDRCopy.

use std::collections::HashSet;
use std::fs::File;
use std::os::fd::{BorrowedFd, IntoRawFd};
use std::os::unix::fs::FileExt;
use std::sync::Arc;

use rustix::fs::{MemfdFlags, memfd_create};
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes};

use super::backing::Mapping;
use super::{Kind, Memory, Region};
use crate::abi::{Handle, Out};
use crate::config::CONFIG;
use crate::driver::{self, INSTANCE, fresh_id};
use crate::error::{Error, Result, ensure};

const GPU_PAGE: u64 = 64 << 10;

pub struct Pin {
    /// Those that were there when it was made, whatever is at their addresses now.
    regions: Vec<Arc<Region>>,
    /// The GPU pages that it takes of BAR1.
    pages: (u64, u64),
    /// One view of all the regions, if they are several chunks of a VMM range.
    joined: Option<Mapping>,
}

/// The contents of the file that plays a dma-buf.
#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct DmaBuf {
    instance: u64,
    start: u64,
    len: u64,
    /// Memory with a higher buffer id came after the export.
    id: u64,
}

impl Region {
    pub(super) fn can_be_pinned(&self) -> bool {
        CONFIG.gpu_direct
            && match &self.kind {
                Kind::Vmm(chunk) => chunk.physical.rdma_capable,
                kind => matches!(kind, Kind::Device(_)),
            }
    }
}

impl Memory {
    pub fn pin_count(&self) -> usize {
        self.pins.len()
    }

    /// The regions in a range that can be pinned. Small allocations share pages, so there may be gaps between them,
    /// but no page may be without one.
    fn pinnable(&self, start: u64, len: usize, page: u64) -> Result<Vec<Arc<Region>>> {
        let end = start.checked_add(len as u64).filter(|_| len > 0).ok_or(Error::INVALID_VALUE)?;
        let within =
            self.regions.range(..end).rev().map(|(_, region)| region).take_while(|region| region.end() > start);
        let mut regions: Vec<_> = within.filter(|region| region.can_be_pinned()).cloned().collect();
        regions.reverse();
        let mut covered = start;
        for region in &regions {
            ensure(region.start / page <= covered / page, Error::INVALID_VALUE)?;
            covered = region.end().next_multiple_of(page);
        }
        ensure(covered >= end, Error::INVALID_VALUE).map(|()| regions)
    }

    fn pin(&mut self, regions: Vec<Arc<Region>>, start: u64, len: usize) -> Result<Handle> {
        let chunks: Vec<_> =
            regions.iter().filter(|it| matches!(it.kind, Kind::Vmm(_))).flat_map(|it| it.backing()).collect();
        let joined = (chunks.len() > 1).then(|| Mapping::joining(&chunks)).transpose()?;
        let pin = Pin { regions, pages: (start / GPU_PAGE, (start + len as u64).div_ceil(GPU_PAGE)), joined };

        let distinct: HashSet<_> =
            self.pins.values().chain([&pin]).map(|it| (it.regions[0].buffer_id, it.pages)).collect();
        let pages: u64 = distinct.iter().map(|(_, (first, end))| end - first).sum();
        ensure(pages * GPU_PAGE <= CONFIG.bar1 as u64, Error::OUT_OF_MEMORY)?;
        let handle = fresh_id();
        self.pins.insert(handle, pin);
        Ok(handle)
    }
}

/// `NOT_FOUND` means that the address is the host's, and `OUT_OF_MEMORY` that BAR1 is full.
pub fn by_address(out: Out<Handle>, address: u64, len: usize) -> Result {
    let memory = &mut driver::lock().map_err(|_| Error::NOT_FOUND)?.memory;
    let is_managed = memory.find(address).is_some_and(|region| matches!(region.kind, Kind::Managed(_)));
    let on_device = memory.addresses.contains(address) || memory.import_addresses.contains(address);
    ensure(is_managed || on_device, Error::NOT_FOUND)?;
    let regions = memory.pinnable(address, len, GPU_PAGE)?;
    out.set(memory.pin(regions, address, len)?)
}

/// `address` receives the device address of the byte at `offset`.
pub fn by_dma_buf(out: Out<Handle>, address: Out<u64>, descriptor: i32, offset: u64, len: usize) -> Result {
    ensure(descriptor >= 0, Error::INVALID_HANDLE)?;
    // SAFETY: the descriptor is not negative, and the caller keeps it open for the call.
    let file = unsafe { BorrowedFd::borrow_raw(descriptor) }.try_clone_to_owned().map_err(|_| Error::INVALID_HANDLE)?;
    let mut dma_buf = DmaBuf::new_zeroed();
    File::from(file).read_exact_at(dma_buf.as_mut_bytes(), 0)?;
    let fits = offset.checked_add(len as u64).is_some_and(|end| end <= dma_buf.len);
    ensure(dma_buf.instance == *INSTANCE && fits, Error::INVALID_VALUE)?;

    let (memory, start) = (&mut driver::lock()?.memory, dma_buf.start + offset);
    let regions = memory.pinnable(start, len, GPU_PAGE)?;
    ensure(regions.iter().all(|region| region.buffer_id < dma_buf.id), Error::INVALID_VALUE)?;
    address.set(start)?;
    out.set(memory.pin(regions, start, len)?)
}

/// Where the CPU reaches pinned bytes, which must be of one allocation or one VMM range.
pub fn reach(out: Out<u64>, pin: Handle, address: u64, len: usize) -> Result {
    let driver = driver::lock()?;
    let Pin { regions, joined, .. } = driver.memory.pins.get(&pin).ok_or(Error::INVALID_HANDLE)?;
    let single = regions.iter().flat_map(|region| Some((region.start, region.end(), region.backing()?.start())));
    let whole = joined.iter().map(|view| (regions[0].start, regions[regions.len() - 1].end(), view.start));
    let mut views = single.chain(whole).filter(|&(start, end, _)| start <= address && address + len as u64 <= end);
    let (start, _, view) = views.next().ok_or(Error::INVALID_VALUE)?;
    out.set(view + (address - start))
}

pub fn unpin(pin: Handle) -> Result {
    driver::lock()?.memory.pins.remove(&pin).map(drop).ok_or(Error::INVALID_HANDLE)
}

pub fn export_dma_buf(out: Out<i32>, address: u64, len: usize, kind: u32, flags: u64) -> Result {
    const DMA_BUF: u32 = 1;
    let (driver, page) = (driver::lock()?, rustix::param::page_size());
    driver.current()?;
    ensure(CONFIG.dma_buf, Error::NOT_SUPPORTED)?;
    let is_aligned = address.is_multiple_of(page as u64) && len.is_multiple_of(page);
    ensure(kind == DMA_BUF && flags <= 1 && is_aligned, Error::INVALID_VALUE)?;
    driver.memory.pinnable(address, len, page as u64)?;
    let file = File::from(memfd_create("cuda-stand-in-dma-buf", MemfdFlags::CLOEXEC)?);
    file.write_all_at(DmaBuf { instance: *INSTANCE, start: address, len: len as u64, id: fresh_id() }.as_bytes(), 0)?;
    out.set(file.into_raw_fd())
}

pub fn flush(target: u32, scope: u32) -> Result {
    driver::lock()?.current()?;
    ensure(target == 0 && [100, 200].contains(&scope), Error::INVALID_VALUE)
}
