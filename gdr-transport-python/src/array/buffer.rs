//! The buffer protocol: NumPy, `bytes`, `bytearray`, `memoryview`, `mmap` and others in host memory.

use std::ffi::CStr;
use std::mem::MaybeUninit;
use std::slice;

use pyo3::ffi;
use pyo3::prelude::*;
use pyo3::types::PyMemoryView;

use super::{Array, Element, Order, dimensions, holds_objects};
use crate::error::invalid;

/// The inner error is the object's refusal, if it has the protocol at all. Another protocol may still serve.
pub fn describe(object: &Bound<'_, PyAny>) -> PyResult<Result<Array, Option<PyErr>>> {
    // SAFETY: the object is alive, and the GIL is held.
    if unsafe { ffi::PyObject_CheckBuffer(object.as_ptr()) } == 0 {
        return Ok(Err(None));
    }
    // A memoryview keeps the export, so a `bytearray` cannot be resized nor an `mmap` closed. It also supplies the
    // shape and strides that some exporters leave out.
    let view = match PyMemoryView::from(object) {
        Ok(view) => view.into_any(),
        Err(refusal) => return Ok(Err(Some(refusal))),
    };
    let mut raw = MaybeUninit::uninit();
    // SAFETY: on success the call fills `raw`, whose pointers lead into the memoryview and so outlive the release.
    let (raw, format) = unsafe {
        if ffi::PyObject_GetBuffer(view.as_ptr(), raw.as_mut_ptr(), ffi::PyBUF_FULL_RO) != 0 {
            return Err(PyErr::fetch(object.py()));
        }
        ffi::PyBuffer_Release(raw.as_mut_ptr());
        let raw = raw.assume_init();
        let format = CStr::from_ptr(raw.format).to_bytes();
        (raw, format)
    };
    // The names of a structure's fields stand between colons.
    if format.split(|byte| *byte == b':').step_by(2).any(|codes| codes.contains(&b'O')) {
        return Err(holds_objects());
    }
    if !raw.suboffsets.is_null() {
        return Err(invalid(object.py(), "the array's rows are reached through pointers; pass a contiguous copy"));
    }
    let (shape, strides) = match raw.ndim as usize {
        0 => (&[][..], &[][..]),
        // SAFETY: a memoryview has a length, which is not negative, and a stride for each dimension.
        count => unsafe { (slice::from_raw_parts(raw.shape.cast(), count), slice::from_raw_parts(raw.strides, count)) },
    };
    Ok(Ok(Array {
        address: raw.buf.expose_provenance(),
        item_size: raw.itemsize as usize,
        element: match format.strip_prefix(b"<").or(format.strip_prefix(b"=")).unwrap_or(format) {
            b"b" | b"h" | b"i" | b"l" | b"q" | b"n" => Element::Signed,
            b"B" | b"H" | b"I" | b"L" | b"Q" | b"N" => Element::Unsigned,
            b"e" | b"f" | b"d" => Element::Float,
            b"Zf" | b"Zd" | b"F" | b"D" => Element::Complex,
            b"?" => Element::Bool,
            _ => Element::Other,
        },
        blocks: None,
        dimensions: dimensions(shape, Some(strides), raw.itemsize as usize),
        is_writable: raw.readonly == 0,
        order: Order::Host,
        hold: view.into(),
    }))
}
