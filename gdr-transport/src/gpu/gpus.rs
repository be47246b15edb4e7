//! The GPUs that a context has used.

use std::ops::{Index, IndexMut};

use smart_default::SmartDefault;

use super::Device;
use super::guard::Guards;
use crate::cuda::{DevicePointer, Gpu, RawStream, SynchronousAllocations, have_synchronous_calls_finished};
use crate::error::{Error, ErrorKind, Result};
use crate::log;
use crate::protocol::GpuId;

/// The most GPUs that one context can use, counting a GPU again after each reset.
pub(crate) const MAX_GPUS: usize = 1024;

#[derive(SmartDefault)]
pub(crate) struct Gpus<A> {
    devices: Vec<Device<A>>,
    /// The buffer id of the device memory that was located last, and its GPU.
    last_allocation: Option<(u64, GpuId)>,
    synchronous: SynchronousAllocations,
    pub guards: Guards,
}

impl<A> Gpus<A> {
    #[inline]
    pub fn ids(&self) -> std::ops::Range<GpuId> {
        0..self.devices.len() as GpuId
    }

    pub fn iter(&self) -> impl Iterator<Item = &Device<A>> {
        self.devices.iter()
    }

    /// Our number for a GPU, which is set up now if this is its first use.
    pub fn open(&mut self, ordinal: usize, context: Option<usize>) -> Result<GpuId> {
        if let Some(known) = self.devices.iter().rposition(|device| device.gpu.serves(ordinal, context)) {
            return Ok(known as GpuId);
        }
        if self.devices.len() == MAX_GPUS {
            let text = format!("a context can use at most {MAX_GPUS} CUDA contexts");
            return Err(Error::new(ErrorKind::Limit, text));
        }
        let unusable = |error| Error::new(ErrorKind::Cuda, format_args!("cannot use GPU {ordinal}: {error}"));
        let gpu = Gpu::open(ordinal, context).map_err(unusable)?;
        let mps = gpu.mps;
        log::debug!(ordinal, mps, "first use of a GPU");
        self.devices.push(Device::new(gpu)?);
        Ok((self.devices.len() - 1) as GpuId)
    }

    /// The GPU of a device buffer, whose own stream is `stream`.
    #[inline]
    pub fn of(&mut self, pointer: &DevicePointer, stream: Option<RawStream>) -> Result<GpuId> {
        // An allocation that belongs to a CUDA context goes with it, so meeting its id again proves that context alive.
        if let Some((_, gpu)) = self.last_allocation.filter(|(id, _)| *id == pointer.buffer_id) {
            return Ok(gpu);
        }
        let gpu = self.open(pointer.ordinal, pointer.context.or(stream.and_then(|stream| stream.context)))?;
        self.last_allocation = pointer.context.map(|_| (pointer.buffer_id, gpu));
        Ok(gpu)
    }

    /// Whether a buffer at `address` that comes with no stream is sure to have nothing to wait for. It has a `buffer_id`
    /// if it is from `cudaMalloc`.
    #[inline]
    pub fn is_synchronized(&mut self, gpu: GpuId, buffer_id: Option<u64>, address: usize) -> bool {
        let gpu = &self.devices[usize::from(gpu)].gpu;
        match buffer_id {
            Some(buffer_id) => self.synchronous.have_calls_finished(gpu, buffer_id, address),
            None => have_synchronous_calls_finished(gpu),
        }
    }

    /// For a thread that has just found no message. It calls the driver only for posted receives that are not bounced.
    #[inline]
    pub fn keep_kernels_waiting(&mut self) {
        self.devices.iter_mut().for_each(Device::keep_kernel_waiting);
    }

    /// The GPU that we took up last, else one that the application has a context on. No context is created.
    pub fn in_use(&mut self) -> Option<GpuId> {
        if self.guards.is_guarded() {
            return None;
        }
        let known = self.devices.iter().rposition(|device| device.gpu.is_alive()).map(|gpu| gpu as GpuId);
        known.or_else(|| self.open(Gpu::ordinal_in_use()?, None).ok())
    }
}

impl<A> Index<GpuId> for Gpus<A> {
    type Output = Device<A>;

    fn index(&self, gpu: GpuId) -> &Device<A> {
        &self.devices[usize::from(gpu)]
    }
}

impl<A> IndexMut<GpuId> for Gpus<A> {
    fn index_mut(&mut self, gpu: GpuId) -> &mut Device<A> {
        &mut self.devices[usize::from(gpu)]
    }
}
