//! The owner's half: which of our allocations one peer has mapped.

use std::hash::{Hash, Hasher};
use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;

use rustc_hash::FxHashMap;
use smallvec::SmallVec;

use crate::cuda::{Block, Gpu, Sharing, export_descriptor, export_legacy};
use crate::link::{Payload, Transport};
use crate::mapping::host::HostBlock;
use crate::os::Span;
use crate::protocol::{ExportId, Frame, GpuId, HandleKind, MAX_WINDOWS, Window};
use crate::route::{FallbackCause, Reason};

/// An allocation that a peer can map.
pub(crate) enum Shareable {
    Device(Block, Arc<Gpu>),
    Host(HostBlock),
}

impl Shareable {
    /// The allocations that `span` of device memory lies in. Virtual memory may have many.
    pub fn on_device(gpu: &Arc<Gpu>, span: Span) -> Result<SmallVec<[Self; 1]>, FallbackCause> {
        let (mut blocks, mut address) = (SmallVec::new(), span.address);
        while address < span.end() {
            if blocks.len() == MAX_WINDOWS {
                return Err(FallbackCause::of(Reason::TooManyChunks)(""));
            }
            let block = Block::at(gpu, address).map_err(FallbackCause::of(Reason::ExportFailed))?;
            let block = block
                .filter(|it| it.span.end() > address)
                .ok_or_else(|| FallbackCause::of(Reason::NotExportable)(""))?;
            address = block.span.end();
            blocks.push(Self::Device(block, Arc::clone(gpu)));
        }
        Ok(blocks)
    }

    pub fn span(&self) -> Span {
        match self {
            Self::Device(block, _) => block.span,
            Self::Host(block) => block.span,
        }
    }

    fn key(&self, their_gpu: Option<GpuId>) -> Key {
        match self {
            Self::Device(block, _) => Key { block: block.buffer_id, on_device: true, their_gpu },
            Self::Host(block) => Key { block: block.id, on_device: false, their_gpu: None },
        }
    }
}

/// Never the address, which comes back after a free.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
struct Key {
    block: u64,
    on_device: bool,
    their_gpu: Option<GpuId>,
}

/// Keys hardly ever differ in anything else.
impl Hash for Key {
    fn hash<H: Hasher>(&self, hasher: &mut H) {
        self.block.hash(hasher);
    }
}

#[derive(Debug)]
struct Entry {
    export: ExportId,
    span: Span,
    users: u32,
    last_used: u64,
}

impl Entry {
    /// Counts one more user, of the part of `span` that lies in this export.
    fn expose(&mut self, key: Key, span: Span, now: u64) -> (Window, ExportRef) {
        self.users += 1;
        self.last_used = now;
        let part = span.intersection(self.span);
        (Window::new(self.export, part.address - self.span.address, part.len), ExportRef { key, export: self.export })
    }
}

/// Keeps an export from being evicted until it is given back.
#[derive(Debug)]
pub(crate) struct ExportRef {
    key: Key,
    pub export: ExportId,
}

#[derive(Debug)]
pub(crate) struct Exports {
    entries: FxHashMap<Key, Entry>,
    capacity: usize,
    /// Serves as both the source of ids and the clock of use.
    counter: u64,
}

impl Exports {
    pub fn new(capacity: usize) -> Self {
        Self { entries: FxHashMap::default(), capacity, counter: Window::SAME_PROCESS }
    }

    pub fn is_empty(&self) -> bool {
        self.entries.is_empty()
    }

    pub fn has(&self, block: &Shareable, their_gpu: Option<GpuId>) -> bool {
        self.entries.contains_key(&block.key(their_gpu))
    }

    /// Exposes the part of `span` that lies in `block`, which is exported first if the peer does not have it.
    pub fn export_range(
        &mut self,
        transport: &mut dyn Transport,
        block: &Shareable,
        their_gpu: Option<GpuId>,
        span: Span,
    ) -> Result<(Window, ExportRef), FallbackCause> {
        self.counter += 1;
        let key = block.key(their_gpu);
        if !self.entries.contains_key(&key) {
            export(transport, self.counter, block, key.their_gpu).map_err(FallbackCause::of(Reason::ExportFailed))?;
        }
        let fresh = Entry { export: self.counter, span: block.span(), users: 0, last_used: 0 };
        Ok(self.entries.entry(key).or_insert(fresh).expose(key, span, self.counter))
    }

    /// As [`export_range`](Self::export_range), if the peer already has all of `span` in the block with this id.
    pub fn export_again(&mut self, block: u64, their_gpu: Option<GpuId>, span: Span) -> Option<(Window, ExportRef)> {
        let key = Key { block, on_device: their_gpu.is_some(), their_gpu };
        let entry = self.entries.get_mut(&key).filter(|entry| entry.span.contains(span))?;
        self.counter += 1;
        Some(entry.expose(key, span, self.counter))
    }

    /// Shares host memory that the peer will take over, so that nothing is kept or revoked here.
    pub fn give_away(
        &mut self,
        transport: &mut dyn Transport,
        memory: BorrowedFd<'_>,
        len: usize,
    ) -> io::Result<ExportId> {
        self.counter += 1;
        transport.local().ok_or(io::ErrorKind::Unsupported)?.send_descriptor(memory)?;
        let frame = Frame::Export { export: self.counter, kind: HandleKind::HostDescriptor, len, gpu: None };
        transport.send(&frame, Payload::Inline(&[]));
        Ok(self.counter)
    }

    /// True if that evicted something.
    pub fn give_back(&mut self, transport: &mut dyn Transport, export_ref: ExportRef) -> bool {
        if let Some(entry) = self.entries.get_mut(&export_ref.key).filter(|entry| entry.export == export_ref.export) {
            entry.users -= 1;
        }
        if self.entries.len() <= self.capacity {
            return false;
        }
        let idle = self.entries.values().filter(|entry| entry.users == 0);
        let oldest = idle.min_by_key(|entry| entry.last_used).map(|entry| entry.export);
        self.revoke(transport, |_, entry| Some(entry.export) == oldest)
    }

    /// Has the peer unmap device memory that the application has freed, which only then returns to the GPU. True if
    /// any device memory is still shared.
    pub fn revoke_freed(&mut self, transport: &mut dyn Transport) -> bool {
        self.revoke(transport, |key, entry| key.on_device && !Block::exists(key.block, entry.span.address));
        self.entries.keys().any(|key| key.on_device)
    }

    pub fn is_in_use(&self, span: Span) -> bool {
        self.entries.values().any(|entry| entry.users > 0 && entry.span.overlaps(span))
    }

    /// True if the peer had any of it.
    pub fn revoke_overlapping(&mut self, transport: &mut dyn Transport, span: Span) -> bool {
        self.revoke(transport, |_, entry| entry.span.overlaps(span))
    }

    /// For an export that the peer could not map, so that the next message tries afresh.
    pub fn forget(&mut self, export: ExportId) {
        self.entries.retain(|_, entry| entry.export != export);
    }

    fn revoke(&mut self, transport: &mut dyn Transport, chosen: impl Fn(&Key, &Entry) -> bool) -> bool {
        let before = self.entries.len();
        for (_, Entry { export, .. }) in self.entries.extract_if(|key, entry| chosen(key, entry)) {
            transport.send(&Frame::Revoke { export }, Payload::Inline(&[]));
        }
        self.entries.len() < before
    }
}

fn export(
    transport: &mut dyn Transport,
    export: ExportId,
    block: &Shareable,
    gpu: Option<GpuId>,
) -> Result<(), Box<dyn std::error::Error>> {
    let local = transport.local().ok_or("the peer is on another host")?;
    let (kind, handle) = match block {
        Shareable::Device(Block { span, sharing: Sharing::Legacy, .. }, owner) => {
            (HandleKind::CudaLegacy, Some(export_legacy(owner, span.address)?))
        }
        Shareable::Device(Block { span, sharing: Sharing::Descriptor, .. }, owner) => {
            local.send_descriptor(export_descriptor(owner, span.address)?.as_fd())?;
            (HandleKind::CudaDescriptor, None)
        }
        Shareable::Host(block) => {
            local.send_descriptor(block.descriptor.as_fd())?;
            (HandleKind::HostDescriptor, None)
        }
    };
    let payload = handle.as_ref().map_or(&[][..], |handle| handle);
    transport.send(&Frame::Export { export, kind, len: block.span().len, gpu }, Payload::Inline(payload));
    Ok(())
}
