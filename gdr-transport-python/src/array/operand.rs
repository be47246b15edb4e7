//! An array as a collective takes it: contiguous, and with the type of its elements.

use gdr_transport::{DataType, Op, RawBuffer, Stream};
use pyo3::prelude::*;

use super::{Access, Array, Element, Hold, Lifetime, NamedStream, stream};
use crate::error::invalid;

pub struct Operand {
    pub buffer: RawBuffer,
    pub elements: Elements,
    /// The handle of the stream that it has to come after.
    stream: Option<usize>,
    _hold: Hold,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Elements {
    kind: Element,
    pub size: usize,
}

impl Operand {
    /// `None` if the array is not contiguous.
    pub fn of(object: &Bound<'_, PyAny>, access: Access, stream: Option<NamedStream>) -> PyResult<Option<Self>> {
        let array = Array::of(object, Lifetime::Call, stream)?;
        if array.blocks.is_some() {
            return Err(invalid(object.py(), "a collective takes a whole array, and not Blocks"));
        }
        let (elements, handle) =
            (Elements { kind: array.element, size: array.item_size }, array.order.or_named(stream).handle());
        let (bytes, _hold) = array.into_bytes(object.py(), access, stream)?;
        Ok(bytes.layout.is_none().then_some(Self { buffer: bytes.buffer, elements, stream: handle, _hold }))
    }

    /// The one stream that a collective between the two comes after.
    pub fn stream_with(&self, py: Python<'_>, other: &Self) -> PyResult<Option<Stream<'static>>> {
        if self.stream.zip(other.stream).is_some_and(|(ours, theirs)| ours != theirs) {
            return Err(invalid(py, "the two arrays have different current streams; name one with stream="));
        }
        Ok(self.stream.or(other.stream).map(stream::from_handle))
    }
}

impl Elements {
    /// The type that they are made of: a complex number is two floats, and what is no number is bytes.
    pub fn data_type(self) -> DataType {
        self.number().unwrap_or(DataType::U8)
    }

    /// The operation on their [`data_type`](Self::data_type) that has the effect of `op`.
    pub fn reduction(self, op: Op) -> Result<Op, &'static str> {
        match (self.kind, op) {
            (Element::Bool, Op::Sum | Op::Max) => Ok(Op::Max),
            (Element::Bool, Op::Product | Op::Min) => Ok(Op::Min),
            (Element::Bool, _) => Err("booleans have no average; convert them to floats"),
            (Element::Complex, Op::Product | Op::Min | Op::Max) => Err("complex numbers have only a sum and an average"),
            _ => self.number().map(|_| op).ok_or(
                "only booleans, integers, complex numbers and floats of 16 to 64 bits can be reduced, in this machine's byte order",
            ),
        }
    }

    fn number(self) -> Option<DataType> {
        Some(match (self.kind, self.size) {
            (Element::Signed, 1) => DataType::I8,
            (Element::Signed, 2) => DataType::I16,
            (Element::Signed, 4) => DataType::I32,
            (Element::Signed, 8) => DataType::I64,
            (Element::Unsigned, 1) => DataType::U8,
            (Element::Unsigned, 2) => DataType::U16,
            (Element::Unsigned, 4) => DataType::U32,
            (Element::Unsigned, 8) => DataType::U64,
            (Element::Bfloat, 2) => DataType::Bf16,
            (Element::Float, 2) | (Element::Complex, 4) => DataType::F16,
            (Element::Float, 4) | (Element::Complex, 8) => DataType::F32,
            (Element::Float, 8) | (Element::Complex, 16) => DataType::F64,
            _ => return None,
        })
    }
}
