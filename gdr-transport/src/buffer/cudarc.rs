//! cudarc's slices, views and streams.

use std::sync::Arc;

use cudarc::driver::{CudaSlice, CudaStream, CudaView, CudaViewMut, DevicePtr, DevicePtrMut, DeviceSlice};
use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::Stream;
use super::sealed::{Source, Target};
use crate::cuda::RawStream;
use crate::engine::Described;

fn raw(stream: &CudaStream) -> RawStream {
    RawStream { stream: stream.cu_stream() as usize, context: Some(stream.context().cu_ctx() as usize) }
}

fn described(address: u64, len: usize, stream: &CudaStream) -> Described {
    Described { streams: [Some(raw(stream)), None], ..Described::unknown(address as usize, len) }
}

// Asking for the address on the buffer's own stream makes that stream wait for the buffer's users on other streams,
// so that one event on it covers them all. cudarc makes its context current to do so, and does not change it back.
macro_rules! sources {
    ($($buffer:ty),*) => {$(
        impl<T: IntoBytes + Immutable> Source for $buffer {
            fn describe<R>(&self, with: impl FnOnce(Described) -> R) -> R {
                let stream = DeviceSlice::stream(self);
                let _restore = keep_current_context(stream);
                let (address, _in_use) = self.device_ptr(stream);
                with(described(address, DeviceSlice::num_bytes(self), stream))
            }
        }
    )*};
}

macro_rules! targets {
    ($($buffer:ty),*) => {$(
        impl<T: FromBytes + IntoBytes> Target for $buffer {
            fn describe_mut<R>(&mut self, with: impl FnOnce(Described) -> R) -> R {
                let (stream, len) = (Arc::clone(DeviceSlice::stream(self)), DeviceSlice::num_bytes(self));
                let _restore = keep_current_context(&stream);
                let (address, _in_use) = self.device_ptr_mut(&stream);
                with(described(address, len, &stream))
            }
        }
    )*};
}

sources!(CudaSlice<T>, CudaView<'_, T>, CudaViewMut<'_, T>);
targets!(CudaSlice<T>, CudaViewMut<'_, T>);

fn keep_current_context(stream: &CudaStream) -> Option<crate::cuda::Current> {
    crate::cuda::Current::enter(stream.context().cu_ctx() as usize).ok()
}

impl<'a> From<&'a CudaStream> for Stream<'a> {
    fn from(stream: &'a CudaStream) -> Self {
        Self::new(raw(stream))
    }
}

impl<'a> From<&'a Arc<CudaStream>> for Stream<'a> {
    fn from(stream: &'a Arc<CudaStream>) -> Self {
        Self::new(raw(stream))
    }
}
