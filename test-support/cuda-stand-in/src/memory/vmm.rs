//! Virtual memory management: physical chunks, address reservations, and the mappings between them.

use std::collections::{HashMap, HashSet};
use std::os::fd::{BorrowedFd, IntoRawFd};
use std::sync::Arc;

use parking_lot::Mutex;

use super::backing::Backing;
use super::{Access, Kind, Memory, Region};
use crate::abi::{AccessDescription, AllocationProperties, Handle, In, Location, Out};
use crate::config::{CONFIG, Gpu};
use crate::driver::{self, fresh_id};
use crate::error::{Error, Result, ensure};

pub const GRANULARITY: usize = 2 << 20;

const ALLOCATION_PINNED: u32 = 1;
const LOCATION_DEVICE: u32 = 1;
const POSIX_FILE_DESCRIPTOR: u32 = 1;
const MAY_READ: u32 = 1;
const MAY_WRITE: u32 = 2;

pub(super) struct Physical {
    handle: Handle,
    pub backing: Backing,
    pub handle_types: u32,
    pub rdma_capable: bool,
    pub imported: bool,
}

/// A handle that the application has yet to release.
pub(super) struct Held {
    physical: Arc<Physical>,
    retains: usize,
}

/// One mapping of a physical allocation.
pub struct Chunk {
    pub(super) physical: Arc<Physical>,
    grants: Mutex<HashMap<Gpu, u32>>,
}

impl Chunk {
    /// Whether a copy queued on `gpu` can reach the chunk, itself or by way of the GPU that holds it.
    pub(super) fn allows(&self, gpu: Gpu, access: Access) -> bool {
        let needed = if access == Access::Write { MAY_WRITE } else { MAY_READ };
        let grants = self.grants.lock();
        [gpu, self.physical.backing.gpu].iter().any(|gpu| grants.get(gpu).is_some_and(|flags| flags & needed != 0))
    }
}

impl Region {
    fn chunk(&self) -> Option<&Chunk> {
        match &self.kind {
            Kind::Vmm(chunk) => Some(chunk),
            _ => None,
        }
    }
}

impl Memory {
    pub fn vmm_imports(&self) -> usize {
        let held = self.physical.values().map(|held| &held.physical);
        let mapped = self.regions().filter_map(|region| Some(&region.chunk()?.physical));
        let imported = held.chain(mapped).filter(|physical| physical.imported);
        imported.map(|physical| physical.handle).collect::<HashSet<_>>().len()
    }

    fn hold(&mut self, physical: Arc<Physical>) -> Handle {
        let handle = physical.handle;
        self.physical.entry(handle).or_insert(Held { physical, retains: 0 }).retains += 1;
        handle
    }

    fn held(&mut self, handle: Handle) -> Result<&mut Held> {
        self.physical.get_mut(&handle).ok_or(Error::INVALID_VALUE)
    }

    /// The whole chunks that make up a range, which may have no hole.
    fn chunks(&self, start: u64, len: usize) -> Result<Vec<Arc<Region>>> {
        let (mut chunks, mut covered) = (Vec::new(), 0);
        while covered < len {
            let region = self.starting_at(start + covered as u64, |kind| matches!(kind, Kind::Vmm(_)))?;
            covered += region.len;
            chunks.push(region);
        }
        ensure(len > 0 && covered == len, Error::INVALID_VALUE).map(|()| chunks)
    }
}

fn gpu_at(location: &Location) -> Result<Gpu> {
    ensure(location.kind == LOCATION_DEVICE, Error::INVALID_VALUE)?;
    CONFIG.gpu(location.ordinal)
}

fn gpu_for(properties: &AllocationProperties) -> Result<Gpu> {
    ensure(properties.kind == ALLOCATION_PINNED, Error::INVALID_VALUE)?;
    ensure(properties.handle_types <= POSIX_FILE_DESCRIPTOR, Error::NOT_SUPPORTED)?;
    gpu_at(&properties.location)
}

fn is_whole(len: usize) -> bool {
    len > 0 && len.is_multiple_of(GRANULARITY)
}

pub fn granularity(out: Out<usize>, properties: In<AllocationProperties>, _option: u32) -> Result {
    drop(driver::lock()?);
    gpu_for(properties.get()?)?;
    out.set(GRANULARITY)
}

pub fn create(out: Out<Handle>, len: usize, properties: In<AllocationProperties>, flags: u64) -> Result {
    let memory = &mut driver::lock()?.memory;
    let properties = properties.get()?;
    ensure(is_whole(len) && flags == 0, Error::INVALID_VALUE)?;
    let backing = Backing::new(gpu_for(properties)?, 0, len)?;
    let (handle_types, rdma_capable) = (properties.handle_types, properties.rdma_capable != 0);
    let physical = Physical { handle: fresh_id(), backing, handle_types, rdma_capable, imported: false };
    out.set(memory.hold(Arc::new(physical)))
}

pub fn retain(out: Out<Handle>, address: u64) -> Result {
    let memory = &mut driver::lock()?.memory;
    let chunk = memory.find(address).and_then(|region| region.chunk()).ok_or(Error::INVALID_VALUE)?;
    out.set(memory.hold(Arc::clone(&chunk.physical)))
}

pub fn release(handle: Handle) -> Result {
    let memory = &mut driver::lock()?.memory;
    let held = memory.held(handle)?;
    held.retains -= 1;
    if held.retains == 0 {
        memory.physical.remove(&handle);
    }
    Ok(())
}

pub fn export(out: Out<i32>, handle: Handle, handle_type: u32, flags: u64) -> Result {
    let memory = &mut driver::lock()?.memory;
    let physical = &memory.held(handle)?.physical;
    let exportable = physical.handle_types == POSIX_FILE_DESCRIPTOR && !physical.imported;
    ensure(exportable && handle_type == POSIX_FILE_DESCRIPTOR && flags == 0, Error::INVALID_VALUE)?;
    out.set(physical.backing.file.try_clone()?.into_raw_fd())
}

pub fn import(out: Out<Handle>, descriptor: usize, handle_type: u32) -> Result {
    let memory = &mut driver::lock()?.memory;
    ensure(handle_type == POSIX_FILE_DESCRIPTOR, Error::NOT_SUPPORTED)?;
    let descriptor = i32::try_from(descriptor).map_err(|_| Error::INVALID_VALUE)?;
    // SAFETY: the descriptor is not negative, and the caller keeps it open for the call.
    let file = unsafe { BorrowedFd::borrow_raw(descriptor) }.try_clone_to_owned()?;
    let backing = Backing::import(file.into())?;
    CONFIG.check_importable(backing.gpu)?;
    out.set(memory.hold(Arc::new(Physical {
        handle: fresh_id(),
        backing,
        handle_types: handle_type,
        rdma_capable: false,
        imported: true,
    })))
}

pub fn reserve(out: Out<u64>, len: usize, alignment: usize, _hint: u64, flags: u64) -> Result {
    let memory = &mut driver::lock()?.memory;
    ensure(is_whole(len) && (alignment == 0 || alignment.is_power_of_two()) && flags == 0, Error::INVALID_VALUE)?;
    let start = memory.addresses.take(len, alignment.max(GRANULARITY))?;
    memory.reservations.insert(start, len);
    out.set(start)
}

pub fn unreserve(start: u64, len: usize) -> Result {
    let memory = &mut driver::lock()?.memory;
    let is_empty = memory.overlapping(start, len).is_none();
    ensure(is_empty && memory.reservations.get(&start) == Some(&len), Error::INVALID_VALUE)?;
    memory.reservations.remove(&start);
    memory.addresses.give_back(start);
    Ok(())
}

pub fn map(start: u64, len: usize, offset: usize, handle: Handle, flags: u64) -> Result {
    let memory = &mut driver::lock()?.memory;
    let physical = Arc::clone(&memory.held(handle)?.physical);
    ensure(offset == 0 && len == physical.backing.len(), Error::NOT_SUPPORTED)?;
    let (reserved_start, reserved_len) = memory.reservation(start).ok_or(Error::INVALID_VALUE)?;
    let fits = (start - reserved_start) as usize + len <= reserved_len && memory.overlapping(start, len).is_none();
    ensure(fits && start.is_multiple_of(GRANULARITY as u64) && flags == 0, Error::INVALID_VALUE)?;
    memory.insert(start, len, Kind::Vmm(Chunk { physical, grants: Mutex::default() }), None);
    Ok(())
}

/// Does not wait for queued work.
pub fn unmap(start: u64, len: usize) -> Result {
    let memory = &mut driver::lock()?.memory;
    memory.chunks(start, len)?.iter().for_each(|region| memory.remove(region));
    Ok(())
}

pub fn set_access(start: u64, len: usize, grants: In<AccessDescription>, count: usize) -> Result {
    let regions = driver::lock()?.memory.chunks(start, len)?;
    for grant in grants.slice(count)? {
        let gpu = gpu_at(&grant.location)?;
        for chunk in regions.iter().filter_map(|region| region.chunk()) {
            CONFIG.check_reachable(gpu, chunk.physical.backing.gpu)?;
            chunk.grants.lock().insert(gpu, grant.flags);
        }
    }
    Ok(())
}

/// Memory that is not virtual has no flags.
pub fn get_access(out: Out<u64>, location: In<Location>, address: u64) -> Result {
    let (driver, gpu) = (driver::lock()?, gpu_at(location.get()?)?);
    let chunk = driver.memory.find(address).ok_or(Error::INVALID_VALUE)?.chunk();
    out.set(chunk.and_then(|chunk| chunk.grants.lock().get(&gpu).copied()).unwrap_or(0).into())
}
