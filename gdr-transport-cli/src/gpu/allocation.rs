//! Memory from each of the driver's allocators.

use anyhow::{Result, ensure};
use cudarc::driver::{DriverError, result, sys};

use super::{Gpu, output};

/// Which driver call makes the memory.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Kind {
    Plain,
    Pool,
    Vmm,
    Managed,
    Pinned,
}

/// Owned memory with unspecified contents.
#[derive(Debug)]
pub struct Allocation {
    gpu: Gpu,
    kind: Kind,
    address: u64,
    len: usize,
}

impl Allocation {
    pub fn new(gpu: &Gpu, kind: Kind, mut len: usize) -> Result<Self> {
        ensure!(kind != Kind::Pool || gpu.context().has_async_alloc(), "this GPU or driver has no memory pools");
        gpu.context().bind_to_thread()?;
        // SAFETY: the context is current, the stream is alive, and nothing is assumed about the new bytes.
        let address = unsafe {
            match kind {
                Kind::Plain => result::malloc_sync(len)?,
                Kind::Pool => result::malloc_async(gpu.stream.cu_stream(), len)?,
                Kind::Vmm => map_one_chunk(gpu, &mut len)?,
                Kind::Managed => result::malloc_managed(len, sys::CUmemAttach_flags::CU_MEM_ATTACH_GLOBAL)?,
                Kind::Pinned => result::malloc_host(len, 0)?.expose_provenance() as u64,
            }
        };
        let allocation = Self { gpu: gpu.clone(), kind, address, len };
        // Pool memory may be used on other streams only once its own has caught up.
        gpu.stream.synchronize()?;
        Ok(allocation)
    }

    pub fn address(&self) -> u64 {
        self.address
    }

    pub fn gpu(&self) -> &Gpu {
        &self.gpu
    }
}

impl Drop for Allocation {
    fn drop(&mut self) {
        let Self { ref gpu, kind, address, len } = *self;
        // SAFETY: the memory is ours, came from the matching call, and is not used again.
        let freed = gpu.context().bind_to_thread().and_then(|()| unsafe {
            match kind {
                Kind::Plain | Kind::Managed => result::free_sync(address),
                Kind::Pool => result::free_async(address, gpu.stream.cu_stream()).and(gpu.stream.synchronize()),
                Kind::Vmm => sys::cuMemUnmap(address, len).result().and(sys::cuMemAddressFree(address, len).result()),
                Kind::Pinned => result::free_host(std::ptr::with_exposed_provenance_mut(address as usize)),
            }
        });
        if let Err(error) = freed {
            tracing::warn!(%error, ?kind, "cannot free memory");
        }
    }
}

/// Maps exportable memory at a new address, rounding `len` up to the granularity.
fn map_one_chunk(gpu: &Gpu, len: &mut usize) -> Result<u64, DriverError> {
    // SAFETY: zero is valid for every field, and is how C code starts this struct.
    let mut properties: sys::CUmemAllocationProp = unsafe { std::mem::zeroed() };
    properties.type_ = sys::CUmemAllocationType::CU_MEM_ALLOCATION_TYPE_PINNED;
    properties.requestedHandleTypes = sys::CUmemAllocationHandleType::CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR;
    let location = [sys::CUmemLocationType::CU_MEM_LOCATION_TYPE_DEVICE as i32, gpu.context().cu_device()];
    // SAFETY: it is a type and an ordinal in every release, though the newest put the ordinal in a union.
    properties.location = unsafe { std::mem::transmute::<[i32; 2], sys::CUmemLocation>(location) };
    let rdma = sys::CUdevice_attribute::CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_WITH_CUDA_VMM_SUPPORTED;
    // Without it no network card may register the memory.
    properties.allocFlags.gpuDirectRDMACapable = (gpu.context().attribute(rdma) == Ok(1)).into();
    let flags = sys::CUmemAccess_flags::CU_MEM_ACCESS_FLAGS_PROT_READWRITE;
    let access = sys::CUmemAccessDesc { location: properties.location, flags };
    let minimum = sys::CUmemAllocationGranularity_flags::CU_MEM_ALLOC_GRANULARITY_MINIMUM;

    // SAFETY: each call fills in its output, and the mapping keeps the memory alive after its handle is released.
    unsafe {
        *len = len.next_multiple_of(output(|out| sys::cuMemGetAllocationGranularity(out, &properties, minimum))?);
        let address = output(|out| sys::cuMemAddressReserve(out, *len, 0, 0, 0))?;
        let mapped = output(|out| sys::cuMemCreate(out, *len, &properties, 0)).and_then(|chunk| {
            sys::cuMemMap(address, *len, 0, chunk, 0).result().and(sys::cuMemRelease(chunk).result())?;
            sys::cuMemSetAccess(address, *len, &access, 1).result()
        });
        mapped.map(|()| address).inspect_err(|_| {
            sys::cuMemUnmap(address, *len);
            sys::cuMemAddressFree(address, *len);
        })
    }
}
