//! Layouts, which pick the bytes of a buffer that make up a message.

use std::ffi::c_void;
use std::mem::MaybeUninit;
use std::ptr;

use gdr_transport::Layout;

use crate::arguments::{buffer, const_array, output, required};
use crate::boundary::{Result, call, call_or};
use crate::status::gdrt_status;

/// Which bytes of a buffer make up a message, and in what order. Name it in `gdrt_options`.
///
/// A send with any layout matches a receive with any other, or with none. A layout belongs to no context, and
/// any number of calls may use it at once.
pub struct gdrt_layout(pub(crate) Layout);

/// Bytes of a buffer. Its size is fixed.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct gdrt_range {
    /// Where they begin.
    pub offset: usize,
    /// How many they are.
    pub len: usize,
}

/// One of several separate buffers. Its size is fixed.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct gdrt_buffer {
    /// A host or device pointer.
    pub buf: *mut c_void,
    /// Its length in bytes.
    pub len: usize,
}

fn create(out: Option<&mut MaybeUninit<*mut gdrt_layout>>, make: impl FnOnce() -> Result<Layout>) -> gdrt_status {
    call(|| {
        let out = output(out, "out", ptr::null_mut())?;
        *out = Box::into_raw(Box::new(gdrt_layout(make()?)));
        Ok(())
    })
}

/// Makes the layout of a box within a row-major array whose elements have `element` bytes: `size` elements from `start`
/// on, in each of the `dimensions` of `shape`.
///
/// It may have eight dimensions, not counting those of size 1 and those that continue the next without a gap.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn gdrt_layout_subarray(
    element: usize,
    dimensions: usize,
    shape: *const usize,
    start: *const usize,
    size: *const usize,
    out: Option<&mut MaybeUninit<*mut gdrt_layout>>,
) -> gdrt_status {
    // SAFETY: the C contract.
    let list = |first, name| unsafe { const_array(first, dimensions, name) };
    create(out, || Ok(Layout::subarray_of(element, list(shape, "shape")?, list(start, "start")?, list(size, "size")?)?))
}

/// Makes the layout of elements of `element` bytes at regular distances: the one at `[i, j, ...]` is element
/// `start + i * strides[0] + j * strides[1] + ...` of the buffer, and the last index runs fastest.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn gdrt_layout_strided(
    element: usize,
    start: usize,
    dimensions: usize,
    size: *const usize,
    strides: *const usize,
    out: Option<&mut MaybeUninit<*mut gdrt_layout>>,
) -> gdrt_status {
    // SAFETY: the C contract.
    let list = |first, name| unsafe { const_array(first, dimensions, name) };
    create(out, || Ok(Layout::strided_of(element, start, list(size, "size")?, list(strides, "strides")?)?))
}

/// Makes the layout of `count` blocks of `len` bytes, in the order of `indices`. Block `i` begins at byte `i * len`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn gdrt_layout_blocks(
    len: usize,
    indices: *const i64,
    count: usize,
    out: Option<&mut MaybeUninit<*mut gdrt_layout>>,
) -> gdrt_status {
    // SAFETY: the C contract.
    create(out, || Ok(Layout::blocks(len, unsafe { const_array(indices, count, "indices") }?)?))
}

/// Makes the layout of `count` ranges of bytes, in the order given.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn gdrt_layout_ranges(
    ranges: *const gdrt_range,
    count: usize,
    out: Option<&mut MaybeUninit<*mut gdrt_layout>>,
) -> gdrt_status {
    create(out, || {
        // SAFETY: the C contract.
        let ranges = unsafe { const_array(ranges, count, "ranges") }?;
        Ok(Layout::ranges(ranges.iter().map(|it| it.offset..it.offset.saturating_add(it.len)))?)
    })
}

/// Makes the layout of `count` separate buffers, one after another. A call that is given it takes NULL and 0 for its own
/// buffer. They must all be in host memory, or all on one GPU.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn gdrt_layout_buffers(
    buffers: *const gdrt_buffer,
    count: usize,
    out: Option<&mut MaybeUninit<*mut gdrt_layout>>,
) -> gdrt_status {
    // SAFETY: the C contract.
    create(out, || unsafe {
        let buffers = const_array(buffers, count, "buffers")?;
        buffers.iter().try_for_each(|it| buffer(it.buf, it.len).map(drop))?;
        let addresses = buffers.iter().map(|it| (it.buf.expose_provenance(), it.len));
        Ok(Layout::of_addresses(addresses.map(|(address, len)| address..address.saturating_add(len)))?)
    })
}

/// How many bytes the layout picks, or 0 for NULL.
#[unsafe(no_mangle)]
pub extern "C" fn gdrt_layout_len(layout: Option<&gdrt_layout>) -> usize {
    call_or(0, || Ok(required(layout, "layout")?.0.len()))
}

/// Frees a layout. Requests, claimed messages and channels that were given it go on. NULL is ignored.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn gdrt_layout_destroy(layout: *mut gdrt_layout) {
    if !layout.is_null() {
        // SAFETY: the C contract; `create` made the box.
        drop(unsafe { Box::from_raw(layout) });
    }
}
