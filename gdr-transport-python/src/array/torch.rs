//! PyTorch's tensors, which have states that DLPack does not describe.

use pyo3::intern;
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3::types::{PyDict, PyType};

use super::{Array, Lifetime, NamedStream, dlpack};
use crate::error::invalid;

/// It never imports PyTorch: a program that has a tensor has done so.
pub fn is_tensor(object: &Bound<'_, PyAny>) -> PyResult<bool> {
    static MODULES: PyOnceLock<Py<PyDict>> = PyOnceLock::new();
    static TENSOR: PyOnceLock<Py<PyType>> = PyOnceLock::new();
    let py = object.py();
    if TENSOR.get(py).is_none()
        && let Some(torch) = MODULES.import(py, "sys", "modules")?.get_item(intern!(py, "torch"))?
        && let Some(Ok(tensor)) = torch.getattr_opt(intern!(py, "Tensor"))?.map(Bound::cast_into::<PyType>)
    {
        _ = TENSOR.set(py, tensor.unbind());
    }
    TENSOR.get(py).map_or(Ok(false), |tensor| object.get_type().is_subclass(tensor.bind(py)))
}

pub fn describe(tensor: &Bound<'_, PyAny>, lifetime: Lifetime, stream: Option<NamedStream>) -> PyResult<Array> {
    let py = tensor.py();
    for (flag, remedy) in [(intern!(py, "is_conj"), "resolve_conj"), (intern!(py, "is_neg"), "resolve_neg")] {
        if tensor.call_method0(flag)?.is_truthy()? {
            let text = format_args!("the tensor is a lazy view whose memory holds other values; pass its .{remedy}()");
            return Err(invalid(py, text));
        }
    }
    // An export refers to the tensor and not to its storage, which `tensor.data = other` would free. A detached tensor
    // has a reference of its own, and `__dlpack__` takes it even if the original requires gradients.
    let detach = || tensor.call_method0(intern!(py, "detach"));
    let array = match lifetime {
        Lifetime::Call => dlpack::by_exchange_api(tensor)?,
        Lifetime::Longer => dlpack::by_exchange_api(&detach()?)?,
    };
    array.map_or_else(|| dlpack::by_capsule(&detach()?, stream), Ok)
}
