//! Checks of pointers, strings and buffers that come from C.

use std::ffi::{CStr, c_char, c_void};
use std::mem::MaybeUninit;
use std::ptr::NonNull;
use std::time::Duration;

use gdr_transport::RawBuffer;

use crate::boundary::{Failure, Result};
use crate::options::GDRT_FOREVER;

pub(crate) fn required<T>(argument: Option<T>, name: &str) -> Result<T> {
    argument.ok_or_else(|| Failure::invalid(format_args!("the argument \"{name}\" is NULL")))
}

/// Sets a result to `initial` at once, so that it is defined however the call ends.
pub(crate) fn output<'a, T>(out: Option<&'a mut MaybeUninit<T>>, name: &str, initial: T) -> Result<&'a mut T> {
    Ok(required(out, name)?.write(initial))
}

/// # Safety
/// `text` is NULL, or a C string that outlives `'a`.
pub(crate) unsafe fn text<'a>(text: *const c_char, name: &str) -> Result<&'a str> {
    // SAFETY: passed on to the caller.
    let text = required((!text.is_null()).then(|| unsafe { CStr::from_ptr(text) }), name)?;
    text.to_str().map_err(|_| Failure::invalid(format_args!("the argument \"{name}\" is not UTF-8")))
}

/// # Safety
/// `first` is NULL, or points to `count` values that nothing else uses during `'a`.
pub(crate) unsafe fn array<'a, T>(first: *mut T, count: usize, name: &str) -> Result<&'a mut [T]> {
    // SAFETY: passed on to the caller.
    Ok(unsafe { elements(first, count, name)?.as_mut() })
}

/// # Safety
/// `first` is NULL, or points to `count` values that nothing changes during `'a`.
pub(crate) unsafe fn const_array<'a, T>(first: *const T, count: usize, name: &str) -> Result<&'a [T]> {
    // SAFETY: passed on to the caller.
    Ok(unsafe { elements(first.cast_mut(), count, name)?.as_ref() })
}

fn elements<T>(first: *mut T, count: usize, name: &str) -> Result<NonNull<[T]>> {
    if count > isize::MAX as usize / size_of::<T>() {
        return Err(Failure::invalid(format_args!("\"{name}\" cannot have {count} elements; is the count negative?")));
    }
    let first = if count == 0 { NonNull::dangling() } else { required(NonNull::new(first), name)? };
    Ok(NonNull::slice_from_raw_parts(first, count))
}

/// # Safety
/// As for [`RawBuffer::new`].
pub(crate) unsafe fn buffer(pointer: *const c_void, len: usize) -> Result<RawBuffer> {
    if pointer.is_null() && len > 0 {
        return Err(Failure::invalid(format_args!("the buffer is NULL, but its length is {len}")));
    }
    // SAFETY: passed on to the caller.
    Ok(unsafe { RawBuffer::new(pointer, len) })
}

pub(crate) fn timeout(nanoseconds: u64) -> Option<Duration> {
    (nanoseconds != GDRT_FOREVER).then(|| Duration::from_nanos(nanoseconds))
}
