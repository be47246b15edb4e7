//! A list or tuple of arrays as one message.

use std::ptr;

use gdr_transport::{Layout, RawBuffer};
use pyo3::prelude::*;

use super::{Access, Array, Bytes, Hold, Lifetime, NamedStream, Order, cannot_receive};
use crate::error::{OrRaise, invalid};

pub fn open<'py>(
    py: Python<'py>,
    members: impl ExactSizeIterator<Item = Bound<'py, PyAny>>,
    (access, lifetime): (Access, Lifetime),
    stream: Option<NamedStream>,
) -> PyResult<(Bytes, Hold)> {
    let (mut buffers, mut holds) = (Vec::with_capacity(members.len()), Vec::with_capacity(members.len()));
    let (mut order, mut address) = (Order::Host, None);
    for (index, member) in members.enumerate() {
        let described = Array::of(&member, lifetime, stream).and_then(|array| Ok((array.place(py, access)?, array)));
        let (place, array) =
            described.inspect_err(|error| _ = error.add_note(py, format!("It is item {index} of the list.")))?;
        if let Some(first) = array.first_address(&place) {
            let of_member = array.order.or_named(stream);
            if order.handle().zip(of_member.handle()).is_some_and(|(a, b)| a != b) {
                let text = format_args!(
                    "item {index} of the list has another current stream than those before it; pass stream="
                );
                return Err(invalid(py, text));
            }
            (order, address) = (of_member, address.or(Some(first)));
            buffers.push(place);
        }
        holds.push(array.hold);
    }
    // SAFETY: the holds keep the members allocated, as in `Array::into_bytes`. The layout takes the buffer's place.
    let (layout, buffer) = unsafe { (Layout::of_members(&buffers).or_raise(py)?, RawBuffer::new(ptr::null(), 0)) };
    if access == Access::Write {
        layout.check_for_receive().map_err(|cause| cannot_receive(py, "a list", &cause))?;
    }
    Ok((Bytes { buffer, layout: Some(layout), stream: order.stream(), address }, Hold::List(holds)))
}
