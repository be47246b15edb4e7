//! From a Python object to memory that the library can use. Each protocol fills in an [`Array`], and nothing else
//! looks at shapes or strides.

mod blocks;
mod buffer;
mod dlpack;
mod interface;
mod list;
mod operand;
mod stream;
mod torch;

use std::ops::Range;
use std::{fmt, ptr};

pub use blocks::Blocks;
use gdr_transport::{Layout, RawBuffer, Stream};
pub use operand::Operand;
use pyo3::exceptions::PyTypeError;
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::{PyList, PyTuple};
use smallvec::SmallVec;
pub use stream::{NamedStream, named_stream};
use torch::Torch;

use crate::error::{OrRaise, invalid};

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
    Object {
        _object: Py<PyAny>,
    },
    Tensor {
        _tensor: dlpack::ManagedTensor,
    },
    /// A PyTorch tensor, which keeps its memory only for [`Lifetime::Call`].
    Borrowed(Py<PyAny>),
    List(Vec<Hold>),
}

impl Hold {
    /// Makes it last for [`Lifetime::Longer`], since the transfer may outlive its call.
    pub fn prolong(&mut self, py: Python<'_>) {
        match self {
            Self::Borrowed(tensor) => {
                if let Ok(detached) = torch::detached(tensor.bind(py)) {
                    *self = detached.into();
                }
            }
            Self::List(members) => members.iter_mut().for_each(|member| member.prolong(py)),
            _ => {}
        }
    }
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
    Current(NamedStream),
    /// The default stream, which the framework has had wait for the array, or which is the best guess.
    Default,
}

impl Order {
    /// A stream that the caller has named takes the place of the framework's.
    fn or_named(self, stream: Option<NamedStream>) -> Self {
        stream.map_or(self, Self::Current)
    }

    /// 0 and 1 are both the default stream.
    fn handle(self) -> Option<usize> {
        match self {
            Self::Host => None,
            Self::Current(NamedStream(handle @ 2..)) => Some(handle),
            _ => Some(0),
        }
    }

    fn stream(self) -> Option<Stream<'static>> {
        self.handle().map(stream::from_handle)
    }
}

/// What is known of an array's dtype.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Element {
    /// Numbers are in this machine's byte order.
    Signed,
    Unsigned,
    Float,
    Bfloat,
    Bool,
    Complex,
    Other,
}

#[derive(Clone, Copy)]
struct Dimension {
    len: usize,
    /// In bytes.
    stride: isize,
}

/// The addresses from an array's lowest byte to its highest, and what picks its elements there unless they are all.
type Place = (Range<usize>, Option<Layout>);

type Dimensions = SmallVec<[Dimension; 6]>;

/// An array as its owner describes it.
pub struct Array {
    /// Of the element whose indices are all zero.
    address: usize,
    item_size: usize,
    element: Element,
    dimensions: Dimensions,
    /// The bytes that a [`Blocks`] picks of it.
    blocks: Option<Layout>,
    is_writable: bool,
    order: Order,
    hold: Hold,
}

/// An array as the library takes it. It is valid while the array's [`Hold`] lives.
pub struct Bytes {
    pub buffer: RawBuffer,
    pub layout: Option<Layout>,
    pub stream: Option<Stream<'static>>,
    /// That of the first element, unless there is none. It tells which receives repeat one another.
    pub address: Option<usize>,
}

impl Bytes {
    /// The message that an array, or a list of arrays, stands for.
    #[inline]
    pub fn of(
        object: &Bound<'_, PyAny>,
        (access, lifetime): (Access, Lifetime),
        stream: Option<&Bound<'_, PyAny>>,
    ) -> PyResult<(Self, Hold)> {
        let (py, stream) = (object.py(), stream.map(named_stream).transpose()?);
        if let Ok(list) = object.cast::<PyList>() {
            return list::open(py, list.iter(), (access, lifetime), stream);
        }
        if let Ok(tuple) = object.cast::<PyTuple>() {
            return list::open(py, tuple.iter(), (access, lifetime), stream);
        }
        Array::of(object, lifetime, stream)?.into_bytes(py, access, stream)
    }
}

impl Array {
    /// Asks the protocols in order of cost, and of how much they tell about streams.
    ///
    /// `stream` is the one that the transfer will come after, if the caller has named one.
    pub fn of(object: &Bound<'_, PyAny>, lifetime: Lifetime, stream: Option<NamedStream>) -> PyResult<Self> {
        let py = object.py();
        if let Some(torch) = Torch::of(object)? {
            return torch.describe(object, lifetime, stream);
        }
        if let Ok(blocks) = object.cast::<Blocks>() {
            return blocks.get().describe(py, lifetime, stream);
        }
        let refusal = match buffer::describe(object)? {
            Ok(array) => return Ok(array),
            Err(refusal) => refusal,
        };
        if let Some(api) = dlpack::exchange_api(&object.get_type())? {
            // SAFETY: it is the type's own.
            return unsafe { dlpack::by_exchange_api(api, object) };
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

    pub fn current_stream(&self) -> Option<Stream<'static>> {
        if let Order::Current(stream) = self.order { Some(stream.get()) } else { None }
    }

    /// Checks that the array allows `access`. A `stream` takes the place of the framework's current one.
    #[inline]
    pub fn into_bytes(self, py: Python<'_>, access: Access, stream: Option<NamedStream>) -> PyResult<(Bytes, Hold)> {
        let place = self.place(py, access)?;
        let (address, (addresses, layout)) = (self.first_address(&place), place);
        // SAFETY: the hold keeps the bytes allocated, and outlives each request. A Python program that touches an array
        // during its transfer races as it would with any other thread.
        let buffer = unsafe { RawBuffer::new(ptr::with_exposed_provenance(addresses.start), addresses.len()) };
        Ok((Bytes { buffer, layout, stream: self.order.or_named(stream).stream(), address }, self.hold))
    }

    #[inline]
    fn place(&self, py: Python<'_>, access: Access) -> PyResult<Place> {
        let too_long = || invalid(py, "the array is longer than the address space");
        let len = self.len().ok_or_else(too_long)?;
        if access == Access::Write && !self.is_writable {
            return Err(invalid(py, "cannot write into a read-only array; pass a writable one, or use recv_array"));
        }
        if len > 0 && self.address == 0 {
            return Err(invalid(py, "the array has no memory of its own; pass the one that holds its elements"));
        }
        let (addresses, layout) = if len == 0 || self.is_contiguous() {
            (self.address..self.address.checked_add(len).ok_or_else(too_long)?, self.blocks.clone())
        } else {
            let addresses = self.extent().ok_or_else(too_long)?;
            let dimensions: SmallVec<[_; 6]> = self.dimensions.iter().map(|it| (it.len, it.stride)).collect();
            let layout = Layout::of_array(self.item_size, self.address - addresses.start, &dimensions).or_raise(py)?;
            (addresses, Some(layout))
        };
        if let Some(layout) = layout.as_ref().filter(|_| access == Access::Write) {
            layout.check_for_receive().map_err(|cause| cannot_receive(py, self, &cause))?;
        }
        Ok((addresses, layout))
    }

    fn first_address(&self, (addresses, layout): &Place) -> Option<usize> {
        let offset = layout.as_ref().map_or((!addresses.is_empty()).then_some(0), Layout::first_offset);
        offset.map(|offset| addresses.start.wrapping_add(offset))
    }

    fn extent(&self) -> Option<Range<usize>> {
        let widen = |Range { start, end }: Range<usize>, dimension: &Dimension| {
            let reach = dimension.stride.unsigned_abs().checked_mul(dimension.len - 1)?;
            Some(if dimension.stride < 0 { start.checked_sub(reach)?..end } else { start..end.checked_add(reach)? })
        };
        self.dimensions.iter().try_fold(self.address..self.address.checked_add(self.item_size)?, widen)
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
}

impl fmt::Display for Array {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (shape, strides): (Vec<_>, Vec<_>) = self.dimensions.iter().map(|it| (it.len, it.stride)).unzip();
        let part = if self.blocks.is_some() { "a choice of blocks of " } else { "" };
        write!(f, "{part}an array of shape {shape:?} with strides of {strides:?} bytes")
    }
}

#[cold]
fn cannot_receive(py: Python<'_>, what: impl fmt::Display, cause: &gdr_transport::Error) -> PyErr {
    invalid(py, format_args!("the elements of a receive must not share memory, and it was given {what}: {cause}"))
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
        return PyTypeError::new_err("expected an array, not a list or tuple");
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
