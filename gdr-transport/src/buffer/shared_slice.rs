//! Owned ranges of a cudarc slice.

use std::fmt;
use std::mem::{self, MaybeUninit};
use std::ops::{Bound, RangeBounds};
use std::sync::Arc;

use cudarc::driver::{CudaSlice, CudaView, CudaViewMut, DevicePtr};
use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::cudarc::{buffer_ref, failed, keep_current_context, queue_outside_capture};
use super::sealed::{Ownership, Source, Target};
use crate::cuda::{RawStream, Tracking};
use crate::error::{Error, ErrorKind, Result};
use crate::memory::BufferRef;

/// A cudarc slice, or a range of one, that shares the ownership of its memory with the other ranges.
///
/// So requests and channels can own a grid's edges while kernels work on the whole of it. The memory is freed with the
/// last range, and no view can free or replace it.
///
/// ```no_run
/// # fn run(peer: &gdr_transport::Endpoint, stream: &std::sync::Arc<cudarc::driver::CudaStream>)
/// # -> gdr_transport::Result<()> {
/// let mut grid = gdr_transport::SharedSlice::new(peer.context().alloc_zeros::<f32>(stream, 66 * 64)?);
/// let halo = peer.tag(1).recv_owned(grid.slice(..64)?);
/// let edge = peer.tag(1).send_owned(grid.slice(64..128)?);
/// // Launch a kernel on `&mut grid.view_mut()` that leaves the halo alone, and only reads the edge.
/// halo.wait().0.and(edge.wait().0)?;
/// # Ok(())
/// # }
/// ```
///
/// # Order
///
/// A range is ordered as its whole slice is. A transfer starts after the work that is queued on any part of the slice,
/// unless the range is [`unordered`](Self::unordered). Where cudarc tracks events, the steps of channels and enqueued calls
/// on all ranges, and cudarc's calls on all views, run in the order in which they were queued. So queue sends before
/// receives, even on different streams. The steps of a range that is put in an `Arc` are not tracked.
///
/// Ranges may overlap, and later work does not wait for an ordinary request. So wait for a request before anything else
/// writes its elements, or reads those of a receive. Otherwise they hold a mix of old and new bytes. That is a wrong result
/// but no undefined behaviour: only types that are valid for any bytes can be received, and no Rust reference points into
/// device memory.
pub struct SharedSlice<T: 'static> {
    /// It borrows from `owner`. The wrapper keeps its references from counting as live while the last owner is dropped.
    view: MaybeUninit<CudaViewMut<'static, T>>,
    /// The view's address. cudarc tells it only together with calls to the driver.
    address: u64,
    is_ordered: bool,
    owner: Arc<CudaSlice<T>>,
}

impl<T> SharedSlice<T> {
    /// The whole of `slice`, which may come from [`Context::alloc_zeros`](crate::Context::alloc_zeros) or from cudarc.
    pub fn new(slice: CudaSlice<T>) -> Self {
        let _restore = keep_current_context(slice.stream());
        let address = slice.device_ptr(slice.stream()).0;
        let mut owner = Arc::new(slice);
        // SAFETY: `owner` is the view's slice, and goes into the same value.
        let view = unsafe { detach(Arc::get_mut(&mut owner).expect("just made").as_view_mut()) };
        Self { view, address, is_ordered: true, owner }
    }

    /// A range of this one, counted in elements. It makes no CUDA call, and fails if `bounds` do not lie within this range.
    pub fn slice(&self, bounds: impl RangeBounds<usize>) -> Result<Self> {
        let len = self.len();
        // Wider than `usize`, so that an inclusive bound cannot overflow.
        let start = match bounds.start_bound() {
            Bound::Included(&start) => start as u128,
            Bound::Excluded(&before) => before as u128 + 1,
            Bound::Unbounded => 0,
        };
        let end = match bounds.end_bound() {
            Bound::Included(&last) => last as u128 + 1,
            Bound::Excluded(&end) => end as u128,
            Bound::Unbounded => len as u128,
        };
        if start > end || end > len as u128 {
            let text = format_args!("the range {start}..{end} does not lie within a slice of {len} elements");
            return Err(Error::new(ErrorKind::InvalidArgument, text));
        }
        let (start, end) = (start as usize, end as usize);
        const { assert!(!mem::needs_drop::<CudaViewMut<'_, T>>()) };
        // SAFETY: a view is an address and shared references, so it can be copied. The result has the same owner.
        let view = unsafe { detach(self.view.assume_init_read().slice_mut(start..end)) };
        let address = self.address + (start * size_of::<T>()) as u64;
        Ok(Self { view, address, is_ordered: self.is_ordered, owner: Arc::clone(&self.owner) })
    }

    /// Waits for the slice's stream once, and has this range's ordinary transfers no longer wait for it. Ranges that are
    /// made from the result are unordered too.
    ///
    /// A halo can then arrive while a kernel that was launched earlier is still running. As for a [`Buffer`](crate::Buffer),
    /// name a stream with [`Options::stream`](crate::Options::stream) where one has to be waited for. It fails while the
    /// slice's stream is being captured.
    pub fn unordered(mut self) -> Result<Self> {
        let stream = self.owner.stream();
        let _outside_capture = queue_outside_capture(stream, "wait for a slice")?;
        // Until the stream has reached the allocation, a pool's memory may still be in use as another slice.
        stream.synchronize().map_err(failed("wait for the slice's stream"))?;
        self.is_ordered = false;
        Ok(self)
    }

    /// How many elements it has.
    pub fn len(&self) -> usize {
        self.whole_view().len()
    }

    /// Whether it has no elements.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// Its elements, for kernels and cudarc's calls that read them.
    pub fn view(&self) -> CudaView<'_, T> {
        self.whole_view().as_view()
    }

    /// Its elements, for kernels and cudarc's calls that write them.
    pub fn view_mut(&mut self) -> CudaViewMut<'_, T> {
        // SAFETY: it is always initialised, and the result borrows `self`.
        unsafe { self.view.assume_init_mut() }.slice_mut(..)
    }

    fn whole_view(&self) -> &CudaViewMut<'_, T> {
        // SAFETY: it is always initialised, and the result borrows `self`.
        unsafe { self.view.assume_init_ref() }
    }

    /// The buffer, if it has none of cudarc's events to wait for. Going through cudarc would cost driver calls.
    fn untracked(&self) -> Option<BufferRef<'static>> {
        let stream = self.owner.stream();
        let buffer = buffer_ref(self.address, self.len() * size_of::<T>(), stream);
        if !self.is_ordered {
            return Some(buffer.without_streams());
        }
        (!stream.context().is_managing_stream_synchronization()).then_some(buffer)
    }
}

/// Frees a view from the borrow that it was made with.
///
/// # Safety
/// Its slice must stay in place, and not be borrowed mutably, for as long as the result is used.
unsafe fn detach<T>(view: CudaViewMut<'_, T>) -> MaybeUninit<CudaViewMut<'static, T>> {
    // SAFETY: only the lifetime changes, by the caller's promise.
    MaybeUninit::new(unsafe { mem::transmute::<CudaViewMut<'_, T>, CudaViewMut<'static, T>>(view) })
}

impl<T> Ownership for SharedSlice<T> {
    const CAN_BE_KEPT: bool = true;
    const MAY_SHARE_BYTES: bool = true;

    fn freeing_streams(&self) -> Vec<RawStream> {
        self.owner.freeing_streams()
    }
}

impl<T: IntoBytes + Immutable> Source for SharedSlice<T> {
    fn describe<R>(&self, with: impl FnOnce(BufferRef) -> R) -> R {
        match self.untracked() {
            Some(buffer) => with(buffer),
            None => self.view().describe(with),
        }
    }

    fn tracking(&mut self) -> Option<Tracking> {
        Source::tracking(&mut self.view_mut())
    }
}

impl<T: FromBytes + IntoBytes> Target for SharedSlice<T> {
    fn describe_mut<R>(&mut self, with: impl FnOnce(BufferRef) -> R) -> R {
        match self.untracked() {
            Some(buffer) => with(buffer),
            None => self.view_mut().describe_mut(with),
        }
    }

    fn tracking(&mut self) -> Option<Tracking> {
        Target::tracking(&mut self.view_mut())
    }
}

impl<T> fmt::Debug for SharedSlice<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let address = format_args!("{:#x}", self.address);
        f.debug_struct("SharedSlice").field("address", &address).field("len", &self.len()).finish_non_exhaustive()
    }
}
