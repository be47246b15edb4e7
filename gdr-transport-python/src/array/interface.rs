//! `__cuda_array_interface__`, as CuPy and Numba have it, and NumPy's `__array_interface__`, on which it is modelled.
//! NumPy offers dates and types such as bfloat16 only by the latter.

use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyTuple};

use super::{Array, Element, NamedStream, Order, dimensions, holds_objects};
use crate::error::invalid;

pub fn describe(object: &Bound<'_, PyAny>) -> PyResult<Option<Array>> {
    let py = object.py();
    let (fields, is_on_device) = match object.getattr_opt(intern!(py, "__cuda_array_interface__"))? {
        Some(fields) => (fields, true),
        None => match object.getattr_opt(intern!(py, "__array_interface__"))? {
            Some(fields) => (fields, false),
            None => return Ok(None),
        },
    };
    let fields = fields.cast_into::<PyDict>()?;
    let optional = |name| PyResult::Ok(fields.get_item(name)?.filter(|value| !value.is_none()));
    let malformed = |problem: &str| invalid(py, format_args!("the array's interface {problem}"));
    let required = |name| optional(name)?.ok_or_else(|| malformed(&format!("has no {name}")));

    // NumPy's interface may give a buffer in place of an address.
    let Some(data) = optional(intern!(py, "data"))?.filter(|data| data.is_instance_of::<PyTuple>()) else {
        return if is_on_device { Err(malformed("has no address")) } else { Ok(None) };
    };
    if optional(intern!(py, "mask"))?.is_some() {
        return Err(malformed("has a mask, which a message cannot carry; send the data and the mask apart"));
    }
    let type_name: String = required(intern!(py, "typestr"))?.extract()?;
    let item_size = item_size(&type_name, optional(intern!(py, "descr"))?)?;
    let shape: Vec<usize> = required(intern!(py, "shape"))?.extract()?;
    let strides: Option<Vec<isize>> = optional(intern!(py, "strides"))?.map(|it| it.extract()).transpose()?;
    if strides.as_ref().is_some_and(|strides| strides.len() != shape.len()) {
        return Err(malformed("has strides that do not fit its shape"));
    }
    let order = match optional(intern!(py, "stream"))? {
        _ if !is_on_device => Order::Host,
        Some(handle) => Order::Current(NamedStream(handle.extract()?)),
        None => Order::Default,
    };
    Ok(Some(Array {
        address: data.get_item(0)?.extract()?,
        item_size,
        element: match type_name.as_bytes() {
            [b'<' | b'|' | b'=', b'i', ..] => Element::Signed,
            [b'<' | b'|' | b'=', b'u', ..] => Element::Unsigned,
            [b'<' | b'=', b'f', ..] => Element::Float,
            [b'<' | b'=', b'c', ..] => Element::Complex,
            [_, b'b', ..] => Element::Bool,
            _ => Element::Other,
        },
        blocks: None,
        dimensions: dimensions(&shape, strides.as_deref(), item_size),
        is_writable: !data.get_item(1)?.is_truthy()?,
        order,
        // The memory may belong to something that only the fields refer to.
        hold: PyTuple::new(py, [object, fields.as_any()])?.into_any().into(),
    }))
}

/// The size of an element of a type such as `<f4` or `<M8[ns]`. `fields` describes a structure.
fn item_size(name: &str, fields: Option<Bound<'_, PyAny>>) -> PyResult<usize> {
    let count = name.get(2..).and_then(|rest| rest.split('[').next()?.parse::<u32>().ok());
    match (name.as_bytes().get(1), count, fields) {
        (Some(b'V'), _, Some(fields)) if fields.repr()?.to_cow()?.contains("'|O") => Err(holds_objects()),
        (Some(b'U'), Some(count), _) => Ok(4 * count as usize),
        (Some(kind), Some(count), _) if b"biufcmMSVW".contains(kind) => Ok(count as usize),
        _ => Err(holds_objects()),
    }
}
