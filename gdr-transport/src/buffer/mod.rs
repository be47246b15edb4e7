//! What can be sent from and received into.

mod allocated;
#[cfg(feature = "cudarc-0-19")]
mod cudarc;
mod host;
mod list;
mod raw;
#[cfg(feature = "cudarc-0-19")]
mod shareable;
#[cfg(feature = "cudarc-0-19")]
mod shared_slice;
mod stable_box;

use std::sync::Arc;

pub use allocated::{Buffer, Memory};
pub use list::BufferList;
pub use raw::{RawBuffer, Stream};
#[cfg(feature = "cudarc-0-19")]
pub(crate) use shareable::alloc_zeros;
#[cfg(feature = "cudarc-0-19")]
pub use shared_slice::SharedSlice;
pub(crate) use stable_box::StableBox;

use crate::cuda::{RawStream, Tracking};
use crate::gpu::scratch::Scratch;
use crate::memory::BufferRef;

/// Memory that can be sent: a number, slices, arrays and `Vec`s of plain data, `str`, `Bytes`, cudarc's slices and views,
/// `SharedSlice`, [`Buffer`], [`RawBuffer`], and a `Box`, `Arc` or [`BufferList`] of any of them.
///
/// Plain data has no padding and is valid for any bytes, as numbers are. For a struct of your own, derive `FromBytes`,
/// `IntoBytes` and `Immutable` from zerocopy 0.8. This trait is sealed.
pub trait SendBuffer: sealed::Source {}

/// Memory that can be received into: what can be sent, if it is also mutable. Its present length is the capacity; a
/// `Vec` does not grow. This trait is sealed.
pub trait RecvBuffer: sealed::Target {}

impl<B: sealed::Source + ?Sized> SendBuffer for B {}
impl<B: sealed::Target + ?Sized> RecvBuffer for B {}

pub(crate) mod sealed {
    use super::BufferRef;
    use crate::cuda::{RawStream, Tracking};

    /// What a buffer owns, whichever way its bytes go.
    pub trait Ownership {
        /// Whether the value keeps its bytes alive, and any thread may drop it. The library can then keep it after its
        /// request has been dropped.
        #[doc(hidden)]
        const CAN_BE_KEPT: bool = false;
        /// Whether another buffer may have the same bytes, although both can be kept.
        const MAY_SHARE_BYTES: bool = false;

        /// The streams on which cudarc would free memory, if the value were dropped. It makes no CUDA call.
        #[doc(hidden)]
        fn freeing_streams(&self) -> Vec<RawStream> {
            Vec::new()
        }
    }

    pub trait Source: Ownership {
        /// A callback, because cudarc hands out an address only together with a guard.
        #[doc(hidden)]
        fn describe<R>(&self, with: impl FnOnce(BufferRef) -> R) -> R;

        /// The events of a cudarc buffer that is not shared. They live as long as the buffer.
        #[doc(hidden)]
        fn tracking(&mut self) -> Option<Tracking> {
            None
        }
    }

    pub trait Target: Ownership {
        #[doc(hidden)]
        fn describe_mut<R>(&mut self, with: impl FnOnce(BufferRef) -> R) -> R;

        /// As [`Source::tracking`].
        #[doc(hidden)]
        fn tracking(&mut self) -> Option<Tracking> {
            None
        }
    }
}

impl BufferRef<'_> {
    pub(crate) fn after(mut self, stream: Option<Stream<'_>>) -> Self {
        self.streams[1] = stream.map(|stream| stream.raw);
        self
    }
}

impl<B: sealed::Ownership + ?Sized> sealed::Ownership for Box<B> {
    const CAN_BE_KEPT: bool = B::CAN_BE_KEPT;
    const MAY_SHARE_BYTES: bool = B::MAY_SHARE_BYTES;

    fn freeing_streams(&self) -> Vec<RawStream> {
        B::freeing_streams(self)
    }
}

impl<B: sealed::Source + ?Sized> sealed::Source for Box<B> {
    fn describe<R>(&self, with: impl FnOnce(BufferRef) -> R) -> R {
        B::describe(self, with)
    }

    fn tracking(&mut self) -> Option<Tracking> {
        B::tracking(self)
    }
}

impl<B: sealed::Target + ?Sized> sealed::Target for Box<B> {
    fn describe_mut<R>(&mut self, with: impl FnOnce(BufferRef) -> R) -> R {
        B::describe_mut(self, with)
    }

    fn tracking(&mut self) -> Option<Tracking> {
        B::tracking(self)
    }
}

impl<B: sealed::Ownership + ?Sized> sealed::Ownership for Arc<B> {
    const CAN_BE_KEPT: bool = B::CAN_BE_KEPT;
    const MAY_SHARE_BYTES: bool = B::MAY_SHARE_BYTES;

    fn freeing_streams(&self) -> Vec<RawStream> {
        B::freeing_streams(self)
    }
}

impl<B: sealed::Source + ?Sized> sealed::Source for Arc<B> {
    fn describe<R>(&self, with: impl FnOnce(BufferRef) -> R) -> R {
        B::describe(self, with)
    }
}

impl<B: sealed::Ownership + ?Sized> sealed::Ownership for &B {
    const CAN_BE_KEPT: bool = B::CAN_BE_KEPT;
    const MAY_SHARE_BYTES: bool = B::MAY_SHARE_BYTES;
}

impl<B: sealed::Source + ?Sized> sealed::Source for &B {
    fn describe<R>(&self, with: impl FnOnce(BufferRef) -> R) -> R {
        B::describe(self, with)
    }
}

impl<B: sealed::Ownership + ?Sized> sealed::Ownership for &mut B {
    const CAN_BE_KEPT: bool = B::CAN_BE_KEPT;
    const MAY_SHARE_BYTES: bool = B::MAY_SHARE_BYTES;
}

impl<B: sealed::Target + ?Sized> sealed::Target for &mut B {
    fn describe_mut<R>(&mut self, with: impl FnOnce(BufferRef) -> R) -> R {
        B::describe_mut(self, with)
    }

    fn tracking(&mut self) -> Option<Tracking> {
        B::tracking(self)
    }
}

impl sealed::Ownership for Scratch {}

impl sealed::Source for Scratch {
    fn describe<R>(&self, with: impl FnOnce(BufferRef) -> R) -> R {
        with(BufferRef::unknown(self.span().address, self.span().len))
    }
}
