//! Device memory that we allocate, and host memory that we pin.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, OnceLock};

use super::backlog::{Backlog, Free, Kind, PendingFree};
use super::deferral::{free_backlog, free_or_defer, spawn_free_or_defer, with_backlog};
use super::driver::*;
use super::{Gpu, free_dropped_slices};
use crate::error::{Error, Result};
use crate::os::{Mapping, Ranges, Span};

/// Tells whether every other user of a block is done with it. It must not block.
type IsUnused = Box<dyn Fn() -> bool + Send + Sync>;

#[derive(derive_more::Debug)]
#[debug("DeviceMemory({span:?})")]
pub(crate) struct DeviceMemory {
    span: Span,
    gpu: Arc<Gpu>,
    is_unused: OnceLock<IsUnused>,
}

/// Device memory that has been dropped.
struct DeviceBlock {
    span: Span,
    gpu: Arc<Gpu>,
    is_unused: Option<IsUnused>,
}

impl DeviceMemory {
    pub fn new(gpu: &Arc<Gpu>, len: usize) -> CudaResult<Self> {
        let (len, _current) = (Self::rounded(len), gpu.enter()?);
        let address = output(|address| cuMemAlloc_v2(address, len))?;
        Ok(Self { span: Span { address, len }, gpu: Arc::clone(gpu), is_unused: OnceLock::new() })
    }

    /// As [`new`](Self::new), but it first frees what has been deferred, or if a step keeps it from that, takes a spare
    /// block. No lock may be held.
    pub fn new_or_spare(gpu: &Arc<Gpu>, len: usize) -> CudaResult<Self> {
        let len = Self::rounded(len);
        free_dropped_slices();
        free_backlog();
        match Self::spare(gpu, len).or_else(|len| Self::new(gpu, len)) {
            Err(error) if error.is_out_of_memory() && with_backlog(Backlog::note_failure) => {
                free_backlog();
                Self::spare(gpu, len).or_else(|_| Self::new(gpu, len))
            }
            other => other,
        }
    }

    /// A spare block, or else the length to allocate. A free waits for the program's kernels and a reuse cannot, so
    /// blocks are reused only while they cannot be freed.
    fn spare(gpu: &Arc<Gpu>, len: usize) -> Result<Self, usize> {
        let is_usable = |block: &DeviceBlock| {
            block.gpu.context_id() == gpu.context_id() && block.is_unused.as_ref().is_some_and(|is_unused| is_unused())
        };
        let block = with_backlog(|it| if it.is_stalled() { it.take_spare(len, is_usable) } else { Err(len) })?;
        Ok(Self { span: block.span, gpu: block.gpu, is_unused: OnceLock::new() })
    }

    /// Rounds up to 2 MiB. The driver packs smaller allocations together, and sharing one would expose its neighbours.
    fn rounded(len: usize) -> usize {
        len.max(1).checked_next_multiple_of(2 << 20).unwrap_or(len)
    }

    /// Lets another GPU of this process reach it, and all other `cudaMalloc` memory of its context. Without that the
    /// driver stages a copy between the two through the host.
    pub fn enable_peer_access(&self, from: &Gpu) -> CudaResult<()> {
        const ALREADY_ENABLED: i32 = 704;
        let _current = from.enter()?;
        // SAFETY: the driver validates the handle.
        match unsafe { cuCtxEnablePeerAccess(self.gpu.context, 0) } {
            Err(CudaError::Call(_, ALREADY_ENABLED)) => Ok(()),
            outcome => outcome,
        }
    }

    pub fn span(&self) -> Span {
        self.span
    }

    /// Gives up the memory, and returns its address for the new owner to free.
    #[cfg(feature = "cudarc-0-19")]
    pub fn leak(mut self) -> usize {
        std::mem::take(&mut self.span).address
    }

    /// Lets it serve as a spare block once it has been dropped and `is_unused` holds.
    pub fn allow_reuse(&self, is_unused: impl Fn() -> bool + Send + Sync + 'static) {
        _ = self.is_unused.set(Box::new(is_unused));
    }

    /// Drops it with no CUDA call. While frees are put off, it is in the backlog when this returns.
    pub fn drop_without_waiting(mut self) {
        spawn_free_or_defer(self.take_block());
    }

    /// Leaves this value empty.
    fn take_block(&mut self) -> PendingFree {
        let (span, is_unused) = (std::mem::take(&mut self.span), self.is_unused.take());
        let kind = if is_unused.is_some() { Kind::SpareDevice } else { Kind::Other };
        PendingFree { len: span.len, kind, item: Box::new(DeviceBlock { span, gpu: Arc::clone(&self.gpu), is_unused }) }
    }
}

impl Drop for DeviceMemory {
    fn drop(&mut self) {
        // Only memory that has been given up is empty.
        if self.span.len > 0 {
            free_or_defer(self.take_block());
        }
    }
}

impl Free for DeviceBlock {
    fn free(self: Box<Self>) {
        // SAFETY: we own it, and the call waits for work that uses it.
        self.gpu.clean_up(|| unsafe { cuMemFree_v2(self.span.address) });
    }
}

/// A part of a mapping that is pinned when a GPU first needs it.
#[derive(Debug)]
pub(crate) struct Pinnable {
    span: Span,
    pinned_by: Option<Arc<Gpu>>,
    mapping: Arc<Mapping>,
    is_reusable: AtomicBool,
}

/// Pinned memory that has been dropped.
struct PinnedBlock {
    span: Span,
    gpu: Arc<Gpu>,
    mapping: Arc<Mapping>,
    is_reusable: bool,
}

impl Pinnable {
    pub fn new(mapping: Arc<Mapping>, offset: usize, len: usize) -> Self {
        Self { span: mapping.span().part(offset, len), pinned_by: None, mapping, is_reusable: AtomicBool::new(false) }
    }

    /// At least `len` bytes of private memory with any contents: a spare block that is still pinned, or else new pages.
    pub fn new_or_spare(gpu: &Gpu, len: usize) -> Result<Self> {
        let is_usable = |block: &PinnedBlock| {
            block.is_reusable && block.gpu.context_id() == gpu.context_id() && Arc::strong_count(&block.mapping) == 1
        };
        match with_backlog(|backlog| backlog.take_spare(len.next_multiple_of(Ranges::GRANULE), is_usable)) {
            Ok(block) => {
                let mut spare = Self::new(block.mapping, 0, block.span.len);
                spare.pinned_by = Some(block.gpu);
                Ok(spare)
            }
            Err(len) => {
                let failed = Error::system(format!("allocate {len} bytes of host memory to pin"));
                Ok(Self::new(Arc::new(Mapping::private(len).map_err(failed)?), 0, len))
            }
        }
    }

    pub fn span(&self) -> Span {
        self.span
    }

    pub fn mapping(&self) -> &Arc<Mapping> {
        &self.mapping
    }

    /// Lets memory from [`new_or_spare`](Self::new_or_spare) serve as a spare block, once this and all other owners of
    /// its mapping have been dropped. No kernel may touch it from now on. Its drop then makes no CUDA call.
    pub fn allow_reuse(&self) {
        self.is_reusable.store(true, Relaxed);
    }

    pub fn populate(&self) {
        self.mapping.populate(self.span.address - self.mapping.span().address, self.span.len);
    }

    /// Pins it for every context, unless it already is.
    pub fn pin(&mut self, gpu: &Arc<Gpu>) -> CudaResult<()> {
        const PORTABLE_AND_MAPPED: u32 = 1 | 2;
        // A registration ends with the context that made it.
        if self.pinned_by.as_ref().is_some_and(|pinner| Arc::ptr_eq(pinner, gpu) || pinner.is_alive()) {
            return Ok(());
        }
        // One call faults the pages in several times faster than the driver does one by one.
        self.populate();
        let _current = gpu.enter()?;
        // SAFETY: the pages stay mapped until after `drop` has unregistered them.
        unsafe { cuMemHostRegister_v2(self.span.address, self.span.len, PORTABLE_AND_MAPPED) }?;
        self.pinned_by = Some(Arc::clone(gpu));
        Ok(())
    }

    /// Pins it, and returns the address by which `gpu`'s kernels reach it.
    pub fn map(&mut self, gpu: &Arc<Gpu>) -> CudaResult<usize> {
        self.pin(gpu)?;
        gpu.device_address(self.span.address)
    }
}

impl Drop for Pinnable {
    fn drop(&mut self) {
        let Some(gpu) = self.pinned_by.take() else { return };
        let (mapping, is_reusable) = (Arc::clone(&self.mapping), self.is_reusable.load(Relaxed));
        let item = Box::new(PinnedBlock { span: self.span, gpu, mapping, is_reusable });
        let kind = if is_reusable { Kind::SparePinned } else { Kind::Other };
        let pending = PendingFree { len: self.span.len, kind, item };
        if is_reusable { spawn_free_or_defer(pending) } else { free_or_defer(pending) }
    }
}

impl Free for PinnedBlock {
    fn free(self: Box<Self>) {
        // SAFETY: undoes our own registration, before the pages can go.
        if !self.gpu.clean_up(|| unsafe { cuMemHostUnregister(self.span.address) }) {
            // The driver would take whatever is mapped here next for the old pages.
            std::mem::forget(self.mapping);
        }
    }
}
