//! cudarc's slices, views and streams.

use std::sync::Arc;

use cudarc::driver::{
    CudaSlice, CudaStream, CudaView, CudaViewMut, DevicePtr, DevicePtrMut, DeviceSlice, DriverError, SyncOnDrop,
};
use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::Stream;
use super::sealed::{Ownership, Source, Target};
use crate::channel::Channel;
use crate::cuda::{Current, Gpu, Queue, RawStream, Tracking};
use crate::error::{Error, ErrorKind, Result};
use crate::memory::BufferRef;

fn raw(stream: &CudaStream) -> RawStream {
    RawStream { stream: stream.cu_stream() as usize, context: Some(stream.context().cu_ctx() as usize) }
}

pub(super) fn buffer_ref(address: u64, len: usize, stream: &CudaStream) -> BufferRef<'static> {
    BufferRef { streams: [Some(raw(stream)), None], ..BufferRef::unknown(address as usize, len) }
}

impl<T> Ownership for CudaSlice<T> {
    const CAN_BE_KEPT: bool = true;

    fn freeing_streams(&self) -> Vec<RawStream> {
        vec![raw(self.stream())]
    }
}

impl<T> Ownership for CudaView<'_, T> {
    const CAN_BE_KEPT: bool = true;
}

impl<T> Ownership for CudaViewMut<'_, T> {
    const CAN_BE_KEPT: bool = true;
}

// Asking for the address on the buffer's own stream makes that stream wait for the buffer's users on other streams,
// so that one event on it covers them all. cudarc makes its context current to do so, and does not change it back.
macro_rules! sources {
    ($($buffer:ty => $tracking:expr),*) => {$(
        impl<T: IntoBytes + Immutable> Source for $buffer {
            fn describe<R>(&self, with: impl FnOnce(BufferRef) -> R) -> R {
                let stream = DeviceSlice::stream(self);
                let _restore = keep_current_context(stream);
                let (address, _in_use) = self.device_ptr(stream);
                with(buffer_ref(address, DeviceSlice::num_bytes(self), stream))
            }

            fn tracking(&mut self) -> Option<Tracking> {
                $tracking(self)
            }
        }
    )*};
}

macro_rules! targets {
    ($($buffer:ty),*) => {$(
        impl<T: FromBytes + IntoBytes> Target for $buffer {
            fn describe_mut<R>(&mut self, with: impl FnOnce(BufferRef) -> R) -> R {
                let (stream, len) = (Arc::clone(DeviceSlice::stream(self)), DeviceSlice::num_bytes(self));
                let _restore = keep_current_context(&stream);
                let (address, _in_use) = self.device_ptr_mut(&stream);
                with(buffer_ref(address, len, &stream))
            }

            fn tracking(&mut self) -> Option<Tracking> {
                tracking(self)
            }
        }
    )*};
}

// No safe call can write a shared view while a step has it, so its steps need no order.
sources!(CudaSlice<T> => tracking, CudaView<'_, T> => |_| None, CudaViewMut<'_, T> => tracking);
targets!(CudaSlice<T>, CudaViewMut<'_, T>);

/// A buffer's guards name its events. Taking them once lets each step use them with no `&mut`, and on a raw stream.
fn tracking<T>(buffer: &mut (impl DevicePtr<T> + DevicePtrMut<T>)) -> Option<Tracking> {
    fn event(mut guard: SyncOnDrop<'_>) -> Option<usize> {
        let SyncOnDrop::Record(target) = &mut guard else { return None };
        target.take().map(|(event, _)| event.cu_event() as usize)
    }
    let stream = Arc::clone(buffer.stream());
    let _restore = keep_current_context(&stream);
    let read = event(buffer.device_ptr(&stream).1)?;
    let write = event(buffer.device_ptr_mut(&stream).1)?;
    let context = Arc::clone(stream.context());
    // SAFETY: the events are the buffer's, and whoever has the result keeps the buffer.
    Some(unsafe { Tracking::new(read, write, move || context.is_managing_stream_synchronization()) })
}

impl<T> Channel<CudaSlice<T>> {
    /// The buffer, for cudarc's calls that write it, such as `memcpy_htod`. cudarc orders them against the steps.
    ///
    /// It is a view, so that the memory which the steps use cannot be replaced or freed.
    pub fn buffer_mut(&mut self) -> CudaViewMut<'_, T> {
        // SAFETY: the slice stays as it is.
        unsafe { self.owner_mut() }.as_view_mut()
    }
}

pub(super) fn keep_current_context(stream: &CudaStream) -> Option<Current> {
    Current::enter(stream.context().cu_ctx() as usize).ok()
}

/// The stream's GPU and a queue on it, or an error if a wait for the stream would spoil a capture.
pub(super) fn queue_outside_capture(stream: &CudaStream, action: &str) -> Result<(Arc<Gpu>, Queue)> {
    let gpu = Gpu::open(stream.context().ordinal(), raw(stream).context)?;
    let queue = Queue::on(&gpu, raw(stream))?.expect("the GPU was opened in the stream's context");
    if queue.is_held_by_capture()? {
        let text = format_args!("cannot {action} on a stream that is being captured; do it before the capture begins");
        return Err(Error::new(ErrorKind::InvalidArgument, text));
    }
    Ok((gpu, queue))
}

pub(super) fn failed(action: &str) -> impl FnOnce(DriverError) -> Error {
    move |DriverError(code)| Error::new(ErrorKind::Cuda, format_args!("cannot {action}: cudarc reports {code:?}"))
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
