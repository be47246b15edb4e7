//! An address range backed by several physical chunks. Every function needs the GPU's context to be current.

use cudarc::driver::{DriverError, sys};

use crate::output;

#[derive(Debug)]
pub(crate) struct VmmRange {
    pub(crate) address: u64,
    pub(crate) chunk_len: usize,
    chunks: usize,
    device: sys::CUdevice,
    exportable: bool,
}

impl VmmRange {
    pub(crate) fn new(device: sys::CUdevice, len: usize, chunks: usize, exportable: bool) -> Result<Self, DriverError> {
        assert!(chunks > 0, "a VMM range needs at least one chunk");
        let properties = properties(device, exportable);
        let minimum = sys::CUmemAllocationGranularity_flags::CU_MEM_ALLOC_GRANULARITY_MINIMUM;
        // SAFETY: the call fills in the granularity.
        let granularity = unsafe { output(|out| sys::cuMemGetAllocationGranularity(out, &properties, minimum)) }?;
        let chunk_len = len.div_ceil(chunks).next_multiple_of(granularity);
        // SAFETY: the call fills in the address.
        let address = unsafe { output(|out| sys::cuMemAddressReserve(out, chunk_len * chunks, 0, 0, 0)) }?;
        let range = Self { address, chunk_len, chunks, device, exportable };
        (0..chunks).try_for_each(|index| range.map(index))?;
        Ok(range)
    }

    pub(crate) fn replace(&self, index: usize) -> Result<(), DriverError> {
        assert!(index < self.chunks, "chunk {index} of {}", self.chunks);
        self.unmap(index)?;
        self.map(index)
    }

    fn chunk_address(&self, index: usize) -> u64 {
        self.address + (index * self.chunk_len) as u64
    }

    fn map(&self, index: usize) -> Result<(), DriverError> {
        let properties = properties(self.device, self.exportable);
        let access = sys::CUmemAccessDesc {
            location: properties.location,
            flags: sys::CUmemAccess_flags::CU_MEM_ACCESS_FLAGS_PROT_READWRITE,
        };
        // SAFETY: the chunk lies in our reservation, and its mapping keeps the memory alive after the release.
        unsafe {
            let handle = output(|out| sys::cuMemCreate(out, self.chunk_len, &properties, 0))?;
            let mapped = sys::cuMemMap(self.chunk_address(index), self.chunk_len, 0, handle, 0).result();
            sys::cuMemRelease(handle).result().and(mapped)?;
            sys::cuMemSetAccess(self.chunk_address(index), self.chunk_len, &access, 1).result()
        }
    }

    fn unmap(&self, index: usize) -> Result<(), DriverError> {
        // SAFETY: the chunk lies in our reservation.
        unsafe { sys::cuMemUnmap(self.chunk_address(index), self.chunk_len) }.result()
    }
}

impl Drop for VmmRange {
    fn drop(&mut self) {
        for index in 0..self.chunks {
            let _ = self.unmap(index);
        }
        // SAFETY: the reservation is ours and is not used again.
        let _ = unsafe { sys::cuMemAddressFree(self.address, self.chunk_len * self.chunks) };
    }
}

fn properties(device: sys::CUdevice, exportable: bool) -> sys::CUmemAllocationProp {
    // SAFETY: zero is valid for every field, and is how C code starts this struct.
    let mut properties: sys::CUmemAllocationProp = unsafe { std::mem::zeroed() };
    properties.type_ = sys::CUmemAllocationType::CU_MEM_ALLOCATION_TYPE_PINNED;
    properties.location.type_ = sys::CUmemLocationType::CU_MEM_LOCATION_TYPE_DEVICE;
    properties.location.id = device;
    if exportable {
        properties.requestedHandleTypes = sys::CUmemAllocationHandleType::CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR;
        let supported = sys::CUdevice_attribute::CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_WITH_CUDA_VMM_SUPPORTED;
        // SAFETY: the call fills in the value.
        let supported = unsafe { output(|out| sys::cuDeviceGetAttribute(out, supported, device)) };
        properties.allocFlags.gpuDirectRDMACapable = (supported == Ok(1)).into();
    }
    properties
}
