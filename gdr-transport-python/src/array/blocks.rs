//! Blocks of an array that an index array picks.

use std::{ptr, slice};

use gdr_transport::Layout;
use pyo3::exceptions::PyTypeError;
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::{PyList, PyTuple};

use super::{Array, Element, Lifetime, NamedStream, Order};
use crate::error::{OrRaise, invalid};

/// The blocks of a contiguous array that `indices` picks, in that order. It serves wherever an array does.
///
/// Block `i` is the `block` bytes from `i * block` on. By default that is `array[i]`, so the whole stands for
/// `array[indices]` without the copy. The indices are read once, from a sequence or an array of integers.
#[pyclass(frozen, module = "gdr_transport")]
pub struct Blocks {
    /// The array that the blocks lie in.
    #[pyo3(get)]
    array: Py<PyAny>,
    pub layout: Layout,
}

#[pymethods]
impl Blocks {
    #[new]
    #[pyo3(signature = (array, indices, *, block=None))]
    fn new(array: Bound<'_, PyAny>, indices: &Bound<'_, PyAny>, block: Option<isize>) -> PyResult<Self> {
        let block = match block {
            Some(block) => block,
            None => {
                let Array { item_size, dimensions, .. } = Array::of(&array, Lifetime::Call, None)?;
                dimensions.iter().skip(1).fold(item_size as isize, |len, it| len.saturating_mul(it.len as isize))
            }
        };
        Ok(Self { layout: layout_of_blocks(block, indices)?, array: array.unbind() })
    }

    /// The length in bytes of the blocks together.
    #[getter]
    fn nbytes(&self) -> usize {
        self.layout.len()
    }
}

impl Blocks {
    pub(super) fn describe(&self, py: Python<'_>, lifetime: Lifetime, stream: Option<NamedStream>) -> PyResult<Array> {
        let array = Array::of(self.array.bind(py), lifetime, stream)?;
        if array.blocks.is_some() || !(array.is_contiguous() || array.len() == Some(0)) {
            return Err(invalid(py, format_args!("blocks are picked of a contiguous array, and this is {array}")));
        }
        Ok(Array { blocks: Some(self.layout.clone()), ..array })
    }
}

fn layout_of_blocks(block: isize, indices: &Bound<'_, PyAny>) -> PyResult<Layout> {
    let py = indices.py();
    let block = usize::try_from(block).ok().filter(|block| *block > 0);
    let block = block.ok_or_else(|| invalid(py, "block must be a number of bytes from 1 up"))?;
    let is_plain = indices.is_instance_of::<PyList>() || indices.is_instance_of::<PyTuple>();
    let Some(array) = (!is_plain).then(|| Array::of(indices, Lifetime::Call, None).ok()).flatten() else {
        return Layout::blocks(block, &integers(indices)?).or_raise(py);
    };
    if array.blocks.is_some() {
        return Err(PyTypeError::new_err("the indices must be integers, and not Blocks"));
    }
    if array.dimensions.len() != 1 {
        return Err(invalid(py, format_args!("the indices must have one dimension, and are {array}")));
    }
    let count = array.dimensions[0].len;
    let is_readable = matches!(array.order, Order::Host) && count > 0 && array.address != 0 && array.is_contiguous();
    macro_rules! read_as {
        ($integer:ty) => {
            // SAFETY: the array is held, and is that many aligned integers in host memory.
            Layout::blocks(block, unsafe {
                slice::from_raw_parts(ptr::with_exposed_provenance::<$integer>(array.address), count)
            })
        };
    }
    let layout = match (array.element, array.item_size) {
        _ if !is_readable || !array.address.is_multiple_of(array.item_size) => None,
        (Element::Signed, 4) => Some(read_as!(i32)),
        (Element::Signed, 8) => Some(read_as!(i64)),
        (Element::Unsigned, 4) => Some(read_as!(u32)),
        (Element::Unsigned, 8) => Some(read_as!(u64)),
        _ => None,
    };
    match (layout, indices.getattr_opt(intern!(py, "tolist"))?) {
        (Some(layout), _) => layout,
        (None, Some(to_list)) => Layout::blocks(block, &integers(&to_list.call0()?)?),
        (None, None) => Layout::blocks(block, &integers(indices)?),
    }
    .or_raise(py)
}

/// A mask of truth values would otherwise pass for the indices 0 and 1.
fn integers(indices: &Bound<'_, PyAny>) -> PyResult<Vec<i64>> {
    let integer = |index: PyResult<Bound<'_, PyAny>>| {
        let index = index?;
        let value = index.extract().ok().filter(|_| !index.is_instance_of::<pyo3::types::PyBool>());
        value.ok_or_else(|| PyTypeError::new_err(format!("the indices must be integers, and one is {index:?}")))
    };
    indices.try_iter()?.map(integer).collect()
}
