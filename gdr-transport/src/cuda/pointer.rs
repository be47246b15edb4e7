//! What the driver knows about an address.

use std::ffi::{c_int, c_uint, c_void};

use super::Gpu;
use super::driver::*;
use crate::os::Span;

pub(super) const MEMORY_TYPE_HOST: c_uint = 1;
pub(super) const MEMORY_TYPE_DEVICE: c_uint = 2;
pub(super) const HANDLE_TYPE_DESCRIPTOR: c_uint = 1;

/// How device memory can be shared with another process.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Sharing {
    Legacy,
    Descriptor,
}

/// An address in device or managed memory.
#[derive(Debug, Clone, Copy)]
pub(crate) struct DevicePointer {
    pub ordinal: usize,
    /// Pool and virtual memory belong to no context.
    pub context: Option<usize>,
    /// Never reused within a process, unlike the address.
    pub buffer_id: u64,
    /// The allocation; for virtual memory, the whole reservation.
    pub range: Span,
    pub sharing: Option<Sharing>,
    /// Whether all of `range` is sure to be mapped, in the GPU's own memory: it is neither virtual nor managed.
    pub is_fully_mapped: bool,
}

/// One allocation, or one chunk of virtual memory: the unit that can be shared.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Block {
    pub buffer_id: u64,
    pub span: Span,
    pub sharing: Sharing,
}

impl DevicePointer {
    /// `None` for host memory, pinned or not. An answer holds only until the application can have freed the memory.
    #[inline(always)]
    pub fn query(address: usize) -> CudaResult<Option<Self>> {
        const NAMES: [c_uint; 10] = [1, 2, 7, 8, 9, 10, 11, 12, 14, 17];
        const NOT_INITIALIZED: i32 = 3;
        const STUB_LIBRARY: i32 = 34;
        const NO_DEVICE: i32 = 100;
        // Some are narrower than 64 bits, which on a little-endian machine leaves the upper half zero.
        let mut values = [0usize; NAMES.len()];
        let places = values.each_mut().map(|value| std::ptr::from_mut(value).cast::<c_void>());
        // SAFETY: each place is as large as its attribute.
        match unsafe { cuPointerGetAttributes(NAMES.len() as c_uint, NAMES.as_ptr(), places.as_ptr(), address) } {
            // A process that has not started the driver has no device memory.
            Err(CudaError::NoDriver(_) | CudaError::Call(_, NOT_INITIALIZED | STUB_LIBRARY | NO_DEVICE)) => {
                return Ok(None);
            }
            other => other?,
        }
        let [context, memory_type, buffer_id, managed, ordinal, legacy, start, len, handle_types, pool] = values;
        // Read no wider than they were written, which would stall.
        let [memory_type, managed, ordinal, legacy] = [memory_type, managed, ordinal, legacy].map(|it| it as u32);
        if memory_type == 0 && len != 0 {
            return Err(CudaError::Unmapped);
        }
        let has_descriptor = pool == 0 && handle_types & HANDLE_TYPE_DESCRIPTOR as usize != 0;
        let sharing = (legacy != 0).then_some(Sharing::Legacy).or(has_descriptor.then_some(Sharing::Descriptor));
        Ok((memory_type == MEMORY_TYPE_DEVICE || managed != 0).then_some(Self {
            ordinal: ordinal as usize,
            context: (context != 0).then_some(context),
            buffer_id: buffer_id as u64,
            range: Span { address: start, len },
            is_fully_mapped: managed == 0 && (context != 0 || pool != 0),
            sharing: sharing.filter(|_| managed == 0),
        }))
    }
}

impl Gpu {
    /// Virtual memory may have holes. A copy engine refuses one, but a kernel would end the whole context.
    pub fn check_mapped(&self, span: Span) -> CudaResult<()> {
        self.check_chunks(span, |_| true).map(drop)
    }

    /// Whether `span` is virtual memory, all of which this GPU's kernels may read and write.
    pub fn has_access_to(&self, span: Span) -> bool {
        self.accessible_chunks(span).is_some()
    }

    /// Where the last chunk of `span` ends, if this GPU [has access](Self::has_access_to) to all.
    pub(super) fn accessible_chunks(&self, span: Span) -> Option<usize> {
        const LOCATION_DEVICE: c_int = 1;
        const READ_WRITE: u64 = 3;
        let location = [LOCATION_DEVICE, self.ordinal as c_int];
        let flags = |address| output(|flags| cuMemGetAccess(flags, &location, address));
        self.check_chunks(span, |address| flags(address) == Ok(READ_WRITE)).ok()
    }

    /// Checks that there is memory behind all of `span`, and that `is_usable` holds for an address in each chunk.
    /// Returns where the last ends.
    fn check_chunks(&self, span: Span, is_usable: impl Fn(usize) -> bool) -> CudaResult<usize> {
        let _current = self.enter()?;
        let mut address = span.address;
        while address < span.end() {
            let mut chunk = Span::default();
            let found = cuMemGetAddressRange_v2(&mut chunk.address, &mut chunk.len, address);
            if found.is_err() || chunk.end() <= address || !is_usable(address) {
                return Err(CudaError::Unmapped);
            }
            address = chunk.end();
        }
        Ok(address)
    }
}

impl Block {
    /// The block at `address`, if it can be shared.
    pub fn at(gpu: &Gpu, address: usize) -> CudaResult<Option<Self>> {
        let Some(DevicePointer { buffer_id, range, sharing: Some(sharing), .. }) = DevicePointer::query(address)?
        else {
            return Ok(None);
        };
        let mut span = range;
        if sharing == Sharing::Descriptor {
            let _current = gpu.enter()?;
            cuMemGetAddressRange_v2(&mut span.address, &mut span.len, address)?;
        }
        Ok(Some(Self { buffer_id, span, sharing }))
    }

    /// Whether it is still allocated, rather than freed or replaced by another at the same address.
    pub fn exists(buffer_id: u64, address: usize) -> bool {
        matches!(DevicePointer::query(address), Ok(Some(pointer)) if pointer.buffer_id == buffer_id)
    }
}
