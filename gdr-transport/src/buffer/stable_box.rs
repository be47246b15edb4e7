//! A place on the heap for a request's buffer, which in steady traffic costs no allocation.

use std::cell::RefCell;
use std::mem::MaybeUninit;
use std::ptr::NonNull;

use super::sealed::Ownership;
use crate::cuda::drop_slice_later;

/// Holds any handle to memory, and a short array.
type Cell = MaybeUninit<[u128; 8]>;

/// The most that a thread keeps.
const MAX_SPARE_CELLS: usize = 1024;

thread_local! {
    #[expect(clippy::vec_box, reason = "the boxes are what is kept")]
    static SPARE_CELLS: RefCell<Vec<Box<Cell>>> = const { RefCell::new(Vec::new()) };
}

/// A value that stays where it is until it is taken, and leaks if it is not. A `Box` would assert unique access.
pub(crate) struct StableBox<T>(NonNull<T>);

impl<T> StableBox<T> {
    const FITS_CELL: bool = size_of::<T>() <= size_of::<Cell>() && align_of::<T>() <= align_of::<Cell>();

    pub fn new(value: T) -> Self {
        if !Self::FITS_CELL {
            return Self(Box::leak(Box::new(value)).into());
        }
        let spare = SPARE_CELLS.try_with(|cells| cells.borrow_mut().pop()).ok().flatten();
        let place = NonNull::from(Box::leak(spare.unwrap_or_else(Box::new_uninit))).cast();
        // SAFETY: the cell is ours, and the value fits it.
        unsafe { place.write(value) };
        Self(place)
    }

    pub fn pointer(&self) -> NonNull<T> {
        self.0
    }

    /// Passes the value on where it lies, to be dropped with the box. Any thread may drop the box: a cudarc slice is
    /// then freed in a later call of the program's.
    ///
    /// # Safety
    /// In place of [`take`](Self::take). Any thread must be able to drop the value, and nothing may use the pointer
    /// once the box is dropped.
    pub unsafe fn keep(&mut self) -> Box<dyn Send>
    where
        T: Ownership + 'static,
    {
        Box::new(Kept(Self(self.0)))
    }

    /// # Safety
    /// At most once, and nothing may use the pointer any more.
    pub unsafe fn take(&mut self) -> T {
        if !Self::FITS_CELL {
            // SAFETY: `new` leaked this box.
            return *unsafe { Box::from_raw(self.0.as_ptr()) };
        }
        // SAFETY: `new` leaked this cell, with the value in it.
        let (value, cell) = unsafe { (self.0.read(), Box::from_raw(self.0.cast().as_ptr())) };
        _ = SPARE_CELLS.try_with(|cells| {
            let mut cells = cells.borrow_mut();
            if cells.len() < MAX_SPARE_CELLS {
                cells.push(cell);
            }
        });
        value
    }
}

/// An anchored buffer that another thread will drop.
struct Kept<T: Ownership + 'static>(StableBox<T>);

// SAFETY: by the promise made to `keep`. Nothing but the drop reaches the value.
unsafe impl<T: Ownership> Send for Kept<T> {}

impl<T: Ownership> Drop for Kept<T> {
    fn drop(&mut self) {
        // SAFETY: by the promise made to `keep`.
        let buffer = Sendable(unsafe { self.0.take() });
        let streams = buffer.0.freeing_streams();
        if !streams.is_empty() {
            drop_slice_later(Box::new(buffer), streams);
        }
    }
}

/// A kept buffer that has left its place.
struct Sendable<T>(T);

// SAFETY: as for `Kept`.
unsafe impl<T> Send for Sendable<T> {}
