//! Allocating, registering and freeing.

use std::sync::Arc;

use super::backing::{Backing, Mapping, is_mapped};
use super::vmm::GRANULARITY;
use super::{Kind, ledger};
use crate::abi::{Handle, Out};
use crate::config::CONFIG;
use crate::driver::{self, Driver};
use crate::error::{Error, Result, ensure};

/// Small allocations lie side by side, so that an overrun lands in a neighbour.
pub(super) fn alignment(len: usize) -> usize {
    if len <= GRANULARITY / 2 { 512 } else { GRANULARITY }
}

fn on_device(driver: &mut Driver, len: usize, kind: fn(Backing) -> Kind) -> Result<u64> {
    let context = driver.current()?;
    ensure(len > 0, Error::INVALID_VALUE)?;
    let addresses = &mut driver.memory.addresses;
    let start = addresses.take(len, alignment(len))?;
    let lead = start as usize % rustix::param::page_size();
    let backing = Backing::new(context.gpu, lead, len).inspect_err(|_| addresses.give_back(start))?;
    driver.memory.insert(start, len, kind(backing), Some(context));
    Ok(start)
}

fn on_host(len: usize, kind: fn(Mapping) -> Kind) -> Result<u64> {
    let mut driver = driver::lock_outside_capture()?;
    let context = driver.current()?;
    ensure(len > 0, Error::INVALID_VALUE)?;
    let mapping = Mapping::anonymous(len)?;
    let start = mapping.start;
    driver.memory.insert(start, len, kind(mapping), Some(context));
    Ok(start)
}

fn remove(address: u64, wanted: impl Fn(&Kind) -> bool, otherwise: Error) -> Result {
    let mut driver = driver::lock_to_free()?;
    let region = driver.memory.starting_at(address, wanted).map_err(|_| otherwise)?;
    driver.memory.remove(&region);
    Ok(())
}

pub fn info(free: Out<usize>, total: Out<usize>) -> Result {
    let gpu = driver::lock()?.current()?.gpu;
    free.set_if_wanted(ledger::free(gpu));
    total.set_if_wanted(CONFIG.memory);
    Ok(())
}

pub fn device(out: Out<u64>, len: usize) -> Result {
    out.set(on_device(&mut *driver::lock_outside_capture()?, len, Kind::Device)?)
}

pub fn managed(out: Out<u64>, len: usize, _flags: u32) -> Result {
    out.set(on_host(len, Kind::Managed)?)
}

pub fn free(address: u64) -> Result {
    if address == 0 {
        return driver::lock()?.current().map(drop);
    }
    remove(address, |kind| matches!(kind, Kind::Device(_) | Kind::Pool(_) | Kind::Managed(_)), Error::INVALID_VALUE)
}

pub fn pooled(out: Out<u64>, len: usize, stream: Handle) -> Result {
    let mut driver = driver::lock()?;
    driver.live_stream(stream)?;
    out.set(if len == 0 { 0 } else { on_device(&mut driver, len, Kind::Pool)? })
}

/// The bytes last until the stream gets here. A pool's address is free at once. `cuMemAlloc` memory stays allocated, with
/// its buffer id, until the stream or the context is next synchronised.
pub fn free_async(address: u64, stream: Handle) -> Result {
    let mut driver = driver::lock()?;
    let key = driver.own_stream(stream)?;
    if let Ok(region) = driver.memory.starting_at(address, |kind| matches!(kind, Kind::Device(_))) {
        ensure(driver.streams[&key].capture.is_none(), Error::INVALID_VALUE)?;
        let freed = Arc::clone(&region);
        let free = driver.enqueue(stream, None, move || freed.revoke())?;
        _ = region.async_free.set((driver.streams[&key].id, free));
        return Ok(());
    }
    driver.live_stream(stream)?;
    if address == 0 {
        return Ok(());
    }
    let region = driver.memory.starting_at(address, |kind| matches!(kind, Kind::Pool(_)))?;
    driver.memory.unlist(&region);
    driver.enqueue(stream, None, move || region.revoke()).map(drop)
}

pub fn pinned(out: Out<u64>, len: usize) -> Result {
    out.set(on_host(len, Kind::Pinned)?)
}

pub fn pinned_with_flags(out: Out<u64>, len: usize, _flags: u32) -> Result {
    pinned(out, len)
}

pub fn free_pinned(address: u64) -> Result {
    remove(address, |kind| matches!(kind, Kind::Pinned(_)), Error::INVALID_VALUE)
}

pub fn register(address: u64, len: usize, _flags: u32) -> Result {
    let mut driver = driver::lock_outside_capture()?;
    let context = driver.current()?;
    let memory = &mut driver.memory;
    let on_device = memory.addresses.contains(address) || memory.import_addresses.contains(address);
    ensure(len > 0 && !on_device && is_mapped(address, len), Error::INVALID_VALUE)?;
    ensure(memory.overlapping(address, len).is_none(), Error::HOST_MEMORY_ALREADY_REGISTERED)?;
    memory.insert(address, len, Kind::Registered, Some(context));
    Ok(())
}

pub fn unregister(address: u64) -> Result {
    remove(address, |kind| matches!(kind, Kind::Registered), Error::HOST_MEMORY_NOT_REGISTERED)
}
