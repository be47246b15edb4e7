//! Memory that the library allocates, so that it can always be shared with a peer.

use std::ffi::c_void;
use std::mem::ManuallyDrop;
use std::sync::Arc;
use std::{ptr, slice};

use super::sealed::{Ownership, Source, Target};
use crate::cuda::{drop_in_background, free_after_drop};
use crate::engine::{Allocation, Engine};
use crate::error::Result;
use crate::memory::BufferRef;

/// Where memory is.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Memory {
    /// In the host's memory.
    Host,
    /// On the GPU with this CUDA ordinal.
    Device(usize),
}

impl Memory {
    pub(crate) fn ordinal(self) -> Option<usize> {
        match self {
            Self::Host => None,
            Self::Device(ordinal) => Some(ordinal),
        }
    }
}

/// Bytes from [`Context::alloc`](crate::Context::alloc). Host memory starts as zeros; device memory's contents are unspecified.
/// With cudarc, `Context::alloc_zeros` gives a typed slice instead.
///
/// Dropping it has the peers unmap it, and frees it once they have. The drop waits for neither a peer nor a stream,
/// except that while a graph with a channel exists it may wait for running kernels, as `cudaFree` does.
///
/// Drop a device buffer only once your kernels are done with it, since its memory may go to the next allocation.
#[derive(derive_more::Debug)]
#[debug("Buffer {{ memory: {memory:?}, len: {len} }}")]
pub struct Buffer {
    allocation: ManuallyDrop<Allocation>,
    memory: Memory,
    len: usize,
    /// Not the context, which may itself own the buffer after a request has been dropped.
    engine: Option<Arc<Engine>>,
}

impl Buffer {
    pub(crate) fn new(engine: Arc<Engine>, memory: Memory, len: usize) -> Result<Self> {
        let allocation = ManuallyDrop::new(engine.alloc(memory.ordinal(), len)?);
        Ok(Self { allocation, memory, len, engine: Some(engine) })
    }

    /// Its length in bytes.
    pub fn len(&self) -> usize {
        self.len
    }

    /// Whether it has no bytes.
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// Where it is.
    pub fn memory(&self) -> Memory {
        self.memory
    }

    /// Its address, for kernels, copies and a [`RawBuffer`](crate::RawBuffer) over a part of it.
    pub fn as_ptr(&self) -> *mut c_void {
        ptr::with_exposed_provenance_mut(self.allocation.address())
    }

    /// Its bytes, if it is in host memory.
    pub fn as_slice(&self) -> Option<&[u8]> {
        // SAFETY: the mapping is initialised and lives as long as `self`; peers write it only during a receive.
        (self.memory == Memory::Host).then(|| unsafe { slice::from_raw_parts(self.as_ptr().cast(), self.len) })
    }

    /// Its bytes, if it is in host memory.
    pub fn as_mut_slice(&mut self) -> Option<&mut [u8]> {
        // SAFETY: as above, and `&mut self` rules out a transfer.
        (self.memory == Memory::Host).then(|| unsafe { slice::from_raw_parts_mut(self.as_ptr().cast(), self.len) })
    }
}

impl Ownership for Buffer {
    const CAN_BE_KEPT: bool = true;
}

impl Source for Buffer {
    fn describe<R>(&self, with: impl FnOnce(BufferRef) -> R) -> R {
        let describe = if self.memory == Memory::Host { BufferRef::host } else { BufferRef::unknown };
        with(describe(self.allocation.address(), self.len))
    }
}

impl Target for Buffer {
    fn describe_mut<R>(&mut self, with: impl FnOnce(BufferRef) -> R) -> R {
        self.describe(with)
    }
}

impl Drop for Buffer {
    fn drop(&mut self) {
        let engine = self.engine.take().expect("dropped once");
        // SAFETY: the field is not used again.
        engine.free(unsafe { ManuallyDrop::take(&mut self.allocation) });
        if self.memory != Memory::Host && engine.check_process().is_ok() {
            free_after_drop();
        }
        // An engine's own frees wait for streams too.
        if let Some(engine) = Arc::into_inner(engine) {
            drop_in_background(engine);
        }
    }
}
