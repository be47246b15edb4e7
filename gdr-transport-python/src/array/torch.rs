//! PyTorch's tensors, which have states that DLPack does not describe.

use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3::types::{PyDict, PyType};
use pyo3::{ffi, intern};

use super::dlpack::{self, ExchangeApi};
use super::{Array, Element, Hold, Lifetime, NamedStream};
use crate::error::invalid;

pub struct Torch {
    tensor: Py<PyType>,
    api: Option<&'static ExchangeApi>,
}

impl Torch {
    /// `None` unless the object is a tensor. It never imports PyTorch: a program that has a tensor has done so.
    #[inline]
    pub fn of(object: &Bound<'_, PyAny>) -> PyResult<Option<&'static Self>> {
        static MODULES: PyOnceLock<Py<PyDict>> = PyOnceLock::new();
        static TORCH: PyOnceLock<Torch> = PyOnceLock::new();
        let py = object.py();
        if TORCH.get(py).is_none()
            && let Some(torch) = MODULES.import(py, "sys", "modules")?.get_item(intern!(py, "torch"))?
            && let Some(Ok(tensor)) = torch.getattr_opt(intern!(py, "Tensor"))?.map(Bound::cast_into::<PyType>)
        {
            _ = TORCH.set(py, Self { api: dlpack::exchange_api(&tensor)?, tensor: tensor.unbind() });
        }
        // `issubclass` would first look for a `__subclasscheck__` of the metaclass.
        // SAFETY: both are alive, and the GIL is held.
        let is_tensor =
            |it: &&Self| unsafe { ffi::PyObject_TypeCheck(object.as_ptr(), it.tensor.as_ptr().cast()) } != 0;
        Ok(TORCH.get(py).filter(is_tensor))
    }

    #[inline]
    pub fn describe(
        &self,
        tensor: &Bound<'_, PyAny>,
        lifetime: Lifetime,
        stream: Option<NamedStream>,
    ) -> PyResult<Array> {
        let py = tensor.py();
        let refuse_if = |flag, remedy| {
            let text = format_args!("the tensor is a lazy view whose memory holds other values; pass its .{remedy}()");
            if tensor.call_method0(flag)?.is_truthy()? { Err(invalid(py, text)) } else { Ok(()) }
        };
        refuse_if(intern!(py, "is_neg"), "resolve_neg")?;
        let array = match (self.api, lifetime) {
            // SAFETY: it is a tensor.
            (Some(api), Lifetime::Call) => unsafe {
                dlpack::by_borrowing(api, tensor, Hold::Borrowed(tensor.clone().unbind()))
            },
            (Some(api), Lifetime::Longer) => {
                let tensor = detached(tensor)?;
                // SAFETY: so is this.
                unsafe { dlpack::by_borrowing(api, &tensor, tensor.clone().into()) }
            }
            (None, _) => dlpack::by_capsule(&detached(tensor)?, stream),
        };
        if array.as_ref().ok().is_none_or(|array| array.element == Element::Complex) {
            refuse_if(intern!(py, "is_conj"), "resolve_conj")?;
        }
        array
    }
}

/// Holding a tensor does not hold its storage, which `tensor.data = other` would free. A detached tensor has a reference
/// of its own, and `__dlpack__` takes it even if the original requires gradients.
pub fn detached<'py>(tensor: &Bound<'py, PyAny>) -> PyResult<Bound<'py, PyAny>> {
    tensor.call_method0(intern!(tensor.py(), "detach"))
}
