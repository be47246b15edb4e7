//! DLPack 1: its C exchange API, which tells the current stream, and the capsules of `__dlpack__`.

use std::ffi::{c_int, c_void};
use std::mem::MaybeUninit;
use std::ptr::{self, NonNull};
use std::slice;

use pyo3::exceptions::PyTypeError;
use pyo3::prelude::*;
use pyo3::types::{PyCapsule, PyDict, PyType};
use pyo3::{ffi, intern};
use smallvec::SmallVec;

use super::{Array, Element, Hold, NamedStream, Order, dimensions};
use crate::error::invalid;

const MAJOR_VERSION: u32 = 1;
const LEGACY_DEFAULT_STREAM: usize = 1;

const CPU: i32 = 1;
const CUDA: i32 = 2;
const CUDA_HOST: i32 = 3;
const CUDA_MANAGED: i32 = 13;

const READ_ONLY: u64 = 1;
const IS_COPIED: u64 = 2;

/// `DLTensor`, with which a `DLManagedTensor` begins.
#[repr(C)]
struct Tensor {
    data: *mut c_void,
    device_type: i32,
    device_id: i32,
    ndim: i32,
    type_code: u8,
    bits: u8,
    lanes: u16,
    shape: *const usize,
    /// In elements.
    strides: *const isize,
    byte_offset: usize,
}

/// `DLManagedTensorVersioned`. Every major version has the fields up to `deleter`.
#[repr(C)]
struct Versioned {
    version: [u32; 2],
    manager: *mut c_void,
    deleter: Option<unsafe extern "C" fn(*mut Versioned)>,
    flags: u64,
    tensor: Tensor,
}

/// `DLPackExchangeAPI`. Every major version has the fields up to `previous`.
#[repr(C)]
pub struct ExchangeApi {
    version: [u32; 2],
    previous: *const ExchangeApi,
    allocate: *const c_void,
    export: unsafe extern "C" fn(*mut ffi::PyObject, *mut *mut Versioned) -> c_int,
    import: *const c_void,
    borrow: Option<unsafe extern "C" fn(*mut ffi::PyObject, *mut Tensor) -> c_int>,
    current_stream: unsafe extern "C" fn(i32, i32, *mut *mut c_void) -> c_int,
}

// SAFETY: a producer's table never changes.
unsafe impl Sync for ExchangeApi {}

/// An export that is ours to delete.
pub struct ManagedTensor(NonNull<Versioned>);

// SAFETY: DLPack lets any thread call the deleter, and nothing else is done through the pointer.
unsafe impl Send for ManagedTensor {}
// SAFETY: it has no methods.
unsafe impl Sync for ManagedTensor {}

impl Drop for ManagedTensor {
    fn drop(&mut self) {
        // SAFETY: the export is alive until this call.
        unsafe { (*self.0.as_ptr()).deleter.inspect(|delete| delete(self.0.as_ptr())) };
    }
}

/// `None` if the type has no exchange API of this version.
pub fn exchange_api(kind: &Bound<'_, PyType>) -> PyResult<Option<&'static ExchangeApi>> {
    let capsule = kind.getattr_opt(intern!(kind.py(), "__dlpack_c_exchange_api__"))?;
    let Some(Ok(capsule)) = capsule.map(Bound::cast_into::<PyCapsule>) else { return Ok(None) };
    let api = capsule.pointer_checked(Some(c"dlpack_exchange_api"))?.cast::<ExchangeApi>();
    // SAFETY: a capsule of this name points to a table that lives as long as the process.
    Ok(unsafe { table_of_our_version(api.as_ptr()) })
}

/// # Safety
/// `api` must be that of the object's type, or of a base of it.
pub unsafe fn by_exchange_api(api: &ExchangeApi, object: &Bound<'_, PyAny>) -> PyResult<Array> {
    let py = object.py();
    let mut export = ptr::null_mut();
    // SAFETY: passed on to the caller, and the GIL is held.
    let status = unsafe { (api.export)(object.as_ptr(), &raw mut export) };
    let export = NonNull::new(export).filter(|_| status == 0).ok_or_else(|| export_failed(py))?;
    let hold = Hold::Tensor { _tensor: ManagedTensor(export) };
    // SAFETY: the hold keeps the export alive.
    let (tensor, flags) = unsafe { open(py, export) }?;
    // SAFETY: as above.
    on_current_stream(py, api, tensor, unsafe { describe(py, tensor, flags, hold) }?)
}

/// As [`by_exchange_api`], with no allocation where the producer can lend its description.
///
/// # Safety
/// The same. The object must be writable, and `hold` keep its memory alive.
#[inline]
pub unsafe fn by_borrowing(api: &ExchangeApi, object: &Bound<'_, PyAny>, hold: Hold) -> PyResult<Array> {
    let (py, mut tensor) = (object.py(), MaybeUninit::uninit());
    // SAFETY: passed on to the caller. On success the call fills the tensor, which is valid until Python code runs.
    unsafe {
        let Some(borrow) = api.borrow else { return by_exchange_api(api, object) };
        if borrow(object.as_ptr(), tensor.as_mut_ptr()) != 0 {
            return Err(export_failed(py));
        }
        let tensor = tensor.assume_init_ref();
        on_current_stream(py, api, tensor, describe(py, tensor, 0, hold)?)
    }
}

#[inline(always)]
fn on_current_stream(py: Python<'_>, api: &ExchangeApi, tensor: &Tensor, mut array: Array) -> PyResult<Array> {
    if matches!(array.order, Order::Default) {
        let mut handle = ptr::null_mut();
        // SAFETY: the GIL is held.
        if unsafe { (api.current_stream)(tensor.device_type, tensor.device_id, &raw mut handle) } != 0 {
            return Err(PyErr::fetch(py));
        }
        array.order = Order::Current(NamedStream(handle.expose_provenance()));
    }
    Ok(array)
}

/// The producer has `stream`, or else the default stream, wait for the array. The capsule is left unconsumed, so that it
/// stays the owner.
pub fn by_capsule(object: &Bound<'_, PyAny>, stream: Option<NamedStream>) -> PyResult<Array> {
    let py = object.py();
    let (device_type, _): (i32, i32) = object.call_method0(intern!(py, "__dlpack_device__"))?.extract()?;
    let (arguments, version) = (PyDict::new(py), intern!(py, "max_version"));
    if matches!(order(py, device_type)?, Order::Default) {
        // DLPack forbids the handle 0.
        let handle = stream.map(|it| it.0).filter(|handle| *handle != 0);
        arguments.set_item(intern!(py, "stream"), handle.unwrap_or(LEGACY_DEFAULT_STREAM))?;
    }
    arguments.set_item(version, (MAJOR_VERSION, 0))?;
    let export = || object.call_method(intern!(py, "__dlpack__"), (), Some(&arguments));
    let capsule = match export() {
        // A producer from before DLPack 1 does not know the argument.
        Err(error) if error.is_instance_of::<PyTypeError>(py) => arguments.del_item(version).and_then(|()| export()),
        capsule => capsule,
    };
    let capsule = capsule?.cast_into::<PyCapsule>()?;
    // SAFETY: a capsule's name tells what it points to, which lives as long as the capsule.
    unsafe {
        let (tensor, flags) = if capsule.is_valid_checked(Some(c"dltensor")) {
            (capsule.pointer_checked(Some(c"dltensor"))?.cast::<Tensor>().as_ref(), 0)
        } else {
            open(py, capsule.pointer_checked(Some(c"dltensor_versioned"))?.cast())?
        };
        describe(py, tensor, flags, capsule.into_any().into())
    }
}

/// # Safety
/// `table` must be null, or begin a chain of tables that are never freed.
unsafe fn table_of_our_version(mut table: *const ExchangeApi) -> Option<&'static ExchangeApi> {
    // SAFETY: passed on to the caller. Only the common fields are read until the version is known.
    unsafe {
        while !table.is_null() && (*table).version[0] != MAJOR_VERSION {
            table = (*table).previous;
        }
        table.as_ref()
    }
}

/// # Safety
/// `export` must be alive for `'a`.
unsafe fn open<'a>(py: Python<'_>, export: NonNull<Versioned>) -> PyResult<(&'a Tensor, u64)> {
    // SAFETY: passed on to the caller. Only the common fields are read until the version is known.
    unsafe {
        match (*export.as_ptr()).version {
            [MAJOR_VERSION, _] => Ok((&export.as_ref().tensor, export.as_ref().flags)),
            [major, _] => Err(invalid(py, format_args!("the array speaks DLPack {major}, and not {MAJOR_VERSION}"))),
        }
    }
}

/// # Safety
/// `tensor` must be a producer's, which `hold` keeps alive.
#[inline(always)]
unsafe fn describe(py: Python<'_>, tensor: &Tensor, flags: u64, hold: Hold) -> PyResult<Array> {
    let bits = usize::from(tensor.bits) * usize::from(tensor.lanes);
    if !bits.is_multiple_of(8) {
        return Err(invalid(py, format_args!("the array's elements have {bits} bits; view it as bytes")));
    }
    let (item_size, count) = (bits / 8, usize::try_from(tensor.ndim).unwrap_or(0));
    // SAFETY: both lists have an entry for each dimension, unless there are none or the strides are left out.
    let (shape, strides) = unsafe {
        let shape = if count == 0 { &[] } else { slice::from_raw_parts(tensor.shape, count) };
        (shape, (count > 0 && !tensor.strides.is_null()).then(|| slice::from_raw_parts(tensor.strides, count)))
    };
    let in_bytes = |stride: &isize| stride.saturating_mul(item_size as isize);
    let strides = strides.map(|strides| strides.iter().map(in_bytes).collect::<SmallVec<[_; 6]>>());
    Ok(Array {
        address: tensor.data.expose_provenance().wrapping_add(tensor.byte_offset),
        item_size,
        element: match (tensor.type_code, tensor.lanes) {
            (0, 1) => Element::Signed,
            (1, 1) => Element::Unsigned,
            (2, 1) => Element::Float,
            (4, 1) => Element::Bfloat,
            (5, _) => Element::Complex,
            (6, 1) => Element::Bool,
            _ => Element::Other,
        },
        blocks: None,
        dimensions: dimensions(shape, strides.as_deref(), item_size),
        is_writable: flags & (READ_ONLY | IS_COPIED) == 0,
        order: order(py, tensor.device_type)?,
        hold,
    })
}

fn order(py: Python<'_>, device_type: i32) -> PyResult<Order> {
    match device_type {
        CPU | CUDA_HOST => Ok(Order::Host),
        CUDA | CUDA_MANAGED => Ok(Order::Default),
        _ => Err(invalid(py, format_args!("the array is on DLPack device type {device_type}, not the CPU or CUDA"))),
    }
}

/// PyTorch puts a C++ backtrace after the first line.
#[cold]
fn export_failed(py: Python<'_>) -> PyErr {
    let text = PyErr::fetch(py).value(py).to_string();
    let cause = text.lines().next().unwrap_or_default();
    invalid(py, format_args!("the array is not plain memory on the CPU or a GPU: {cause}"))
}
