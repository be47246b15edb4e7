//! Device memory that we allocate, and host memory that we pin.

use std::sync::Arc;

use super::Gpu;
use super::deferral::when_no_stream_waits;
use super::driver::*;
use crate::os::{Mapping, Span};

#[derive(Debug)]
pub(crate) struct DeviceMemory {
    span: Span,
    gpu: Arc<Gpu>,
}

impl DeviceMemory {
    pub fn new(gpu: &Arc<Gpu>, len: usize) -> CudaResult<Self> {
        // The driver packs smaller allocations together, and sharing one would expose its neighbours.
        let len = len.max(1).checked_next_multiple_of(2 << 20).unwrap_or(len);
        let _current = gpu.enter()?;
        // SAFETY: freed on drop.
        let address = output(|address| unsafe { cuMemAlloc_v2(address, len) })?;
        Ok(Self { span: Span { address, len }, gpu: Arc::clone(gpu) })
    }

    pub fn span(&self) -> Span {
        self.span
    }
}

impl Drop for DeviceMemory {
    fn drop(&mut self) {
        let address = self.span.address;
        // SAFETY: we own it, and the call waits for work that uses it.
        self.gpu.clean_up_in_peace(move || unsafe { cuMemFree_v2(address) });
    }
}

/// A part of a mapping that is pinned when a GPU first needs it.
#[derive(Debug)]
pub(crate) struct Pinnable {
    span: Span,
    pinned_by: Option<Arc<Gpu>>,
    mapping: Arc<Mapping>,
}

impl Pinnable {
    pub fn new(mapping: Arc<Mapping>, offset: usize, len: usize) -> Self {
        Self { span: mapping.span().part(offset, len), pinned_by: None, mapping }
    }

    pub fn span(&self) -> Span {
        self.span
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
        let _current = gpu.enter()?;
        // SAFETY: a plain query.
        output(|address| unsafe { cuMemHostGetDevicePointer_v2(address, self.span.address, 0) })
    }
}

impl Drop for Pinnable {
    fn drop(&mut self) {
        let Some(gpu) = self.pinned_by.take() else { return };
        let (address, mapping) = (self.span.address, Arc::clone(&self.mapping));
        when_no_stream_waits(move || {
            // SAFETY: undoes our own registration, before the pages can go.
            if !gpu.clean_up(|| unsafe { cuMemHostUnregister(address) }) {
                // The driver would take whatever is mapped here next for the old pages.
                std::mem::forget(mapping);
            }
        });
    }
}
