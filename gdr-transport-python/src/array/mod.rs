//! From a Python object to memory that the library can use. Each protocol fills in an [`Array`], and nothing else
//! looks at shapes or strides.

mod buffer;
mod dlpack;
mod interface;
mod stream;
mod torch;

use std::ptr;

use gdr_transport::{RawBuffer, Stream};
use pyo3::exceptions::PyTypeError;
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::{PyList, PyTuple};
use smallvec::SmallVec;
pub use stream::{NamedStream, named_stream};

use crate::error::invalid;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Access {
    Read,
    Write,
}

/// For how long the memory is needed.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Lifetime {
    /// While the calling thread waits.
    Call,
    /// While the program goes on, and may give the object other memory.
    Longer,
}

/// Keeps an array's memory allocated and in place. It must be dropped with the GIL held.
pub enum Hold {
    Object { _object: Py<PyAny> },
    Tensor { _tensor: dlpack::ManagedTensor },
}

impl From<Bound<'_, PyAny>> for Hold {
    fn from(object: Bound<'_, PyAny>) -> Self {
        Self::Object { _object: object.unbind() }
    }
}

/// What a transfer has to come after.
#[derive(Clone, Copy)]
enum Order {
    /// Nothing: it is host memory.
    Host,
    /// The framework's current stream.
    Current(Stream<'static>),
    /// The default stream, which the framework has had wait for the array, or which is the best guess.
    Default,
}

#[derive(Clone, Copy)]
struct Dimension {
    len: usize,
    /// In bytes.
    stride: isize,
}

type Dimensions = SmallVec<[Dimension; 6]>;

/// An array as its owner describes it.
pub struct Array {
    /// Of the element whose indices are all zero.
    address: usize,
    item_size: usize,
    dimensions: Dimensions,
    is_writable: bool,
    order: Order,
    hold: Hold,
}

/// An array as the library takes it. It is valid while the array's [`Hold`] lives.
#[derive(Clone, Copy)]
pub struct Bytes {
    pub buffer: RawBuffer,
    pub stream: Option<Stream<'static>>,
}

impl Array {
    /// Asks the protocols in order of cost, and of how much they tell about streams.
    ///
    /// `stream` is the one that the transfer will come after, if the caller has named one.
    pub fn of(object: &Bound<'_, PyAny>, lifetime: Lifetime, stream: Option<NamedStream>) -> PyResult<Self> {
        let py = object.py();
        if torch::is_tensor(object)? {
            return torch::describe(object, lifetime, stream);
        }
        let refusal = match buffer::describe(object)? {
            Ok(array) => return Ok(array),
            Err(refusal) => refusal,
        };
        if let Some(array) = dlpack::by_exchange_api(object)? {
            return Ok(array);
        }
        let has_dlpack = object.hasattr(intern!(py, "__dlpack__"))?;
        // JAX's arrays are immutable, which their DLPack capsules do not say. Only DLPack keeps them from being donated.
        if has_dlpack && object.get_type().module()?.to_cow()?.starts_with("jax") {
            return Ok(Self { is_writable: false, ..dlpack::by_capsule(object, stream)? });
        }
        match interface::describe(object)? {
            Some(array) if !has_dlpack || !matches!(array.order, Order::Default) => Ok(array),
            _ if has_dlpack => dlpack::by_capsule(object, stream),
            _ => Err(refusal.unwrap_or_else(|| not_an_array(object))),
        }
    }

    /// `None` if it is empty.
    pub fn address(&self) -> Option<usize> {
        (self.len() != Some(0)).then_some(self.address)
    }

    pub fn current_stream(&self) -> Option<Stream<'static>> {
        if let Order::Current(stream) = self.order { Some(stream) } else { None }
    }

    /// Checks that the array allows `access`. A `stream` takes the place of the framework's current one.
    pub fn into_bytes(self, py: Python<'_>, access: Access, stream: Option<NamedStream>) -> PyResult<(Bytes, Hold)> {
        let len = self.len().ok_or_else(|| invalid(py, "the array is longer than the address space"))?;
        if access == Access::Write && !self.is_writable {
            return Err(invalid(py, "cannot receive into a read-only array; pass a writable one, or use recv_array"));
        }
        if len > 0 && !self.is_contiguous() {
            return Err(self.refuse_strides(py, access, len));
        }
        if len > 0 && self.address == 0 {
            return Err(invalid(py, "the array has no memory of its own; pass the one that holds its elements"));
        }
        let stream = match (stream, self.order) {
            (Some(stream), _) => Some(stream.get()),
            (None, Order::Host) => None,
            (None, Order::Current(stream)) => Some(stream),
            (None, Order::Default) => Some(stream::from_handle(0)),
        };
        // SAFETY: the hold keeps the bytes allocated, and outlives each request. A Python program that touches an array
        // during its transfer races as it would with any other thread.
        let buffer = unsafe { RawBuffer::new(ptr::with_exposed_provenance(self.address), len) };
        Ok((Bytes { buffer, stream }, self.hold))
    }

    fn len(&self) -> Option<usize> {
        self.dimensions.iter().try_fold(self.item_size, |len, dimension| len.checked_mul(dimension.len))
    }

    /// Whether the elements follow one another in row-major order.
    fn is_contiguous(&self) -> bool {
        let mut expected = self.item_size;
        self.dimensions.iter().rev().filter(|it| it.len > 1).all(|dimension| {
            let is_packed = usize::try_from(dimension.stride) == Ok(expected);
            expected *= dimension.len;
            is_packed
        })
    }

    #[cold]
    fn refuse_strides(&self, py: Python<'_>, access: Access, len: usize) -> PyErr {
        let (shape, strides): (Vec<_>, Vec<_>) = self.dimensions.iter().map(|it| (it.len, it.stride)).unzip();
        let reach = |it: &Dimension| it.stride.unsigned_abs().saturating_mul(it.len - 1);
        let extent = self.dimensions.iter().map(reach).fold(self.item_size, usize::saturating_add);
        let overlaps = extent < len || self.dimensions.iter().any(|it| it.len > 1 && it.stride == 0);
        let problem = match access {
            Access::Write if overlaps => "has elements that share memory, so it cannot be received into",
            Access::Write => "is not contiguous; receive into a contiguous one, and copy from that",
            Access::Read => "is not contiguous; send its .contiguous() or ascontiguousarray()",
        };
        invalid(py, format_args!("the array of shape {shape:?} with strides of {strides:?} bytes {problem}"))
    }
}

/// Pairs a shape with its strides in bytes. With none, the array is row-major.
fn dimensions(shape: &[usize], strides: Option<&[isize]>, item_size: usize) -> Dimensions {
    let mut dimensions: Dimensions = shape.iter().map(|&len| Dimension { len, stride: 0 }).collect();
    let mut packed = item_size as isize;
    for (index, dimension) in dimensions.iter_mut().enumerate().rev() {
        dimension.stride = strides.map_or(packed, |strides| strides[index]);
        packed = packed.saturating_mul(dimension.len as isize);
    }
    dimensions
}

#[cold]
fn not_an_array(object: &Bound<'_, PyAny>) -> PyErr {
    if object.is_instance_of::<PyList>() || object.is_instance_of::<PyTuple>() {
        return PyTypeError::new_err("a message is one array, not a list or tuple; send each, or join them into one");
    }
    let name = object.get_type().name().map_or_else(|_| "this".into(), |name| name.to_string());
    PyTypeError::new_err(format!(
        "expected an array, not {name}: it offers none of DLPack, __cuda_array_interface__ and the buffer protocol"
    ))
}

#[cold]
fn holds_objects() -> PyErr {
    PyTypeError::new_err("the array's elements are references to objects, which mean nothing in another process")
}
