//! Structs that begin with their size, so that programs and libraries of different ages understand each other.

use std::marker::PhantomData;
use std::mem::MaybeUninit;
use std::{ptr, slice};

use crate::boundary::{Failure, Result};
use crate::status::GDRT_ERROR_UNSUPPORTED;

/// No version of any struct will be longer, so a larger size is an uninitialised one.
const MAX_SIZE: usize = 4096;

/// # Safety
/// The type is `repr(C)`, begins with a `usize`, has no padding, and is valid for any bytes.
pub(crate) unsafe trait Growable: Copy {
    const NAME: &str;
    /// Its size when it was first released. This stays when fields are added.
    const FIRST_SIZE: usize;

    fn zeroed() -> Self {
        // SAFETY: valid for any bytes.
        unsafe { MaybeUninit::zeroed().assume_init() }
    }
}

/// The caller's struct, with zeros for the fields that it is too old to have. NULL reads as all zeros.
///
/// # Safety
/// `from` is NULL, or readable for as many bytes as it says.
#[inline]
pub(crate) unsafe fn read<T: Growable>(from: *const T) -> Result<T> {
    let mut value = T::zeroed();
    if !from.is_null() {
        // SAFETY: the length is within both structs.
        unsafe { from.cast::<u8>().copy_to((&raw mut value).cast(), checked_size(from)?.min(size_of::<T>())) };
    }
    Ok(value)
}

/// # Safety
/// `pointer` is readable for as many bytes as it says.
unsafe fn checked_size<T: Growable>(pointer: *const T) -> Result<usize> {
    // SAFETY: the size comes first.
    let size = unsafe { pointer.cast::<usize>().read_unaligned() };
    let (name, first, known) = (T::NAME, T::FIRST_SIZE, size_of::<T>());
    if !(first..=MAX_SIZE).contains(&size) {
        return Err(Failure::invalid(format_args!(
            "{name}.size is {size}, not from {first} to {MAX_SIZE}; initialise the struct with GDRT_INIT({name})"
        )));
    }
    // SAFETY: within the size that the caller gave.
    let unknown = || unsafe { slice::from_raw_parts(pointer.add(1).cast::<u8>(), size - known) };
    if size > known && unknown().iter().any(|byte| *byte != 0) {
        let version = env!("CARGO_PKG_VERSION");
        let text = format_args!(
            "{name} has {size} bytes and uses some past the {known} that gdr-transport {version} knows; \
             leave the newer fields zero, or install a newer library"
        );
        return Err(Failure::new(GDRT_ERROR_UNSUPPORTED, text));
    }
    Ok(size)
}

/// The caller's struct or array of structs, checked before the call has any effect.
pub(crate) struct Output<'a, T> {
    first: *mut u8,
    size: usize,
    count: usize,
    untouched: bool,
    _borrowed: PhantomData<&'a mut T>,
}

impl<T: Growable> Output<'_, T> {
    /// # Safety
    /// `to` is NULL, or writable for as many bytes as it says while this value lives.
    #[inline]
    pub unsafe fn new(to: *mut T) -> Result<Self> {
        // SAFETY: passed on to the caller.
        unsafe { Self::array(to, 1) }
    }

    /// The first element's size stands for all.
    ///
    /// # Safety
    /// As for [`new`](Self::new), for each of `count` elements.
    #[inline]
    pub unsafe fn array(first: *mut T, count: usize) -> Result<Self> {
        let count = if first.is_null() { 0 } else { count };
        // SAFETY: passed on to the caller.
        let size = if count == 0 { 0 } else { unsafe { checked_size(first) }? };
        Ok(Self { first: first.cast(), size, count, untouched: true, _borrowed: PhantomData })
    }

    pub fn is_untouched(&self) -> bool {
        self.untouched
    }

    /// Does nothing if the caller passed NULL.
    #[inline]
    pub fn write(&mut self, index: usize, value: impl FnOnce() -> T) {
        self.untouched = false;
        if index < self.count {
            let (value, shared) = (value(), self.size.min(size_of::<T>()));
            // SAFETY: all three writes are within element `index`.
            unsafe {
                let element = self.first.add(index * self.size);
                element.copy_from(ptr::from_ref(&value).cast(), shared);
                element.add(shared).write_bytes(0, self.size - shared);
                element.cast::<usize>().write_unaligned(self.size);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A struct as a later library would have it, with one field added.
    #[derive(Clone, Copy)]
    #[repr(C)]
    struct Grown([usize; 3]);

    // SAFETY: plain words.
    unsafe impl Growable for Grown {
        const NAME: &str = "grown";
        const FIRST_SIZE: usize = 16;
    }

    #[test]
    fn an_older_callers_missing_fields_read_as_zero() {
        let older = [16usize, 5, 99];
        // SAFETY: it has the 16 bytes that it says.
        assert_eq!(unsafe { read::<Grown>(older.as_ptr().cast()) }.unwrap().0, [16, 5, 0]);
    }

    #[test]
    fn an_older_callers_array_keeps_its_stride_and_its_end() {
        let mut older = [16usize, 0, 0, 0, 99];
        // SAFETY: it has two elements of 16 bytes.
        let mut output = unsafe { Output::<Grown>::array(older.as_mut_ptr().cast(), 2) }.unwrap();
        (0..3).for_each(|index| output.write(index, || Grown([0, index + 1, 7])));
        assert_eq!(older, [16, 1, 16, 2, 99]);
    }
}
