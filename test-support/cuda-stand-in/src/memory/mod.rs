//! Every range of addresses that the driver knows.

pub mod allocate;
mod arena;
mod backing;
pub mod ipc;
mod ledger;
pub mod pin;
pub mod pointer;
mod span;
pub mod vmm;

use std::collections::{BTreeMap, HashMap};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock};

use self::arena::Arena;
use self::backing::{Backing, Mapping};
pub use self::span::{Access, Span};
use crate::abi::Handle;
use crate::context::Context;
use crate::driver::fresh_id;
use crate::error::{Error, Result};
use crate::queue::Marker;

#[derive(Default)]
pub struct Memory {
    regions: BTreeMap<u64, Arc<Region>>,
    addresses: Arena,
    /// Apart from the others, so that an import never takes the address that a test expects to recur.
    import_addresses: Arena,
    /// The length of each VMM reservation, by its address.
    reservations: BTreeMap<u64, usize>,
    physical: HashMap<Handle, vmm::Held>,
    pins: HashMap<Handle, pin::Pin>,
}

/// One allocation, registration, IPC mapping or VMM chunk.
pub struct Region {
    pub start: u64,
    pub len: usize,
    pub kind: Kind,
    pub sync_memops: AtomicBool,
    buffer_id: u64,
    /// The context that was current when it was made.
    context: Option<Context>,
    /// Set once the memory is gone, for work that still holds the region to find.
    revoked: AtomicBool,
    /// The id of the stream on which `cuMemAlloc` memory has been freed, and the point of that free.
    async_free: OnceLock<(u64, Marker)>,
}

pub enum Kind {
    Device(Backing),
    Pool(Backing),
    Ipc(ipc::Import),
    Vmm(vmm::Chunk),
    Managed(#[expect(dead_code, reason = "held to be unmapped")] Mapping),
    Pinned(#[expect(dead_code, reason = "held to be unmapped")] Mapping),
    Registered,
}

impl Region {
    pub fn is_imported(&self) -> bool {
        match &self.kind {
            Kind::Vmm(chunk) => chunk.physical.imported,
            kind => matches!(kind, Kind::Ipc(_)),
        }
    }

    fn end(&self) -> u64 {
        self.start + self.len as u64
    }

    /// `None` where the CPU can use the region's own addresses.
    fn backing(&self) -> Option<&Backing> {
        match &self.kind {
            Kind::Device(backing) | Kind::Pool(backing) => Some(backing),
            Kind::Ipc(import) => Some(&import.backing),
            Kind::Vmm(chunk) => Some(&chunk.physical.backing),
            Kind::Managed(_) | Kind::Pinned(_) | Kind::Registered => None,
        }
    }

    /// The context that takes the region with it when it is destroyed.
    pub fn owner(&self) -> Option<Handle> {
        self.context.filter(|_| !matches!(self.kind, Kind::Pool(_))).map(|context| context.handle)
    }

    fn revoke(&self) {
        self.revoked.store(true, Ordering::Relaxed);
    }
}

impl Memory {
    pub fn regions(&self) -> impl Iterator<Item = &Arc<Region>> {
        self.regions.values()
    }

    pub fn remove_context(&mut self, context: Handle) {
        let owned: Vec<_> = self.regions().filter(|region| region.owner() == Some(context)).cloned().collect();
        owned.iter().for_each(|region| self.remove(region));
    }

    /// Gives back the `cuMemAlloc` memory whose free has run, on the stream with this id or on any of `context`.
    pub fn finish_async_frees(&mut self, context: Handle, stream: Option<u64>) {
        let has_run = |(id, free): &(u64, Marker)| stream.is_none_or(|stream| stream == *id) && free.is_reached();
        let is_due =
            |region: &&Arc<Region>| region.owner() == Some(context) && region.async_free.get().is_some_and(has_run);
        let due: Vec<_> = self.regions().filter(is_due).cloned().collect();
        due.iter().for_each(|region| self.remove(region));
    }

    fn find(&self, address: u64) -> Option<&Arc<Region>> {
        self.overlapping(address, 1)
    }

    fn overlapping(&self, start: u64, len: usize) -> Option<&Arc<Region>> {
        let (_, last) = self.regions.range(..start.saturating_add(len as u64)).next_back()?;
        (last.end() > start).then_some(last)
    }

    /// The region that begins exactly at `start`, if it is of the kind wanted and has not been freed.
    fn starting_at(&self, start: u64, wanted: impl Fn(&Kind) -> bool) -> Result<Arc<Region>> {
        self.regions
            .get(&start)
            .filter(|it| wanted(&it.kind) && it.async_free.get().is_none())
            .cloned()
            .ok_or(Error::INVALID_VALUE)
    }

    fn reservation(&self, address: u64) -> Option<(u64, usize)> {
        let (&start, &len) = self.reservations.range(..=address).next_back()?;
        (address - start < len as u64).then_some((start, len))
    }

    fn insert(&mut self, start: u64, len: usize, kind: Kind, context: Option<Context>) {
        let (sync_memops, revoked, async_free) = Default::default();
        let region = Region { start, len, kind, sync_memops, buffer_id: fresh_id(), context, revoked, async_free };
        self.regions.insert(start, Arc::new(region));
    }

    /// Frees a region's addresses. Work already queued can still use its bytes.
    fn unlist(&mut self, region: &Region) {
        self.regions.remove(&region.start);
        match region.kind {
            Kind::Device(_) | Kind::Pool(_) => self.addresses.give_back(region.start),
            Kind::Ipc(_) => self.import_addresses.give_back(region.start),
            Kind::Vmm(_) | Kind::Managed(_) | Kind::Pinned(_) | Kind::Registered => {}
        }
    }

    fn remove(&mut self, region: &Region) {
        self.unlist(region);
        region.revoke();
    }
}
