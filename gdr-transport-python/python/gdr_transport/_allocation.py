"""New arrays for `recv_array`, in each framework."""

import contextlib
import importlib
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

from ._description import Description, decode, framework_of
from ._errors import Error, make
from ._native import Envelope


class Allocation(NamedTuple):
    """A new array that is yet to be filled."""

    memory: Any
    """What to receive into."""
    finish: Callable[[], Any]
    """Gives the array afterwards."""


class Allocator:
    """Allocates as the arguments of one `recv_array` say."""

    def __init__(self, like: Any, max_nbytes: int) -> None:
        if like is not None and framework_of(like) not in _ALLOCATE:
            raise TypeError(f"like must be an array of NumPy, PyTorch, CuPy or JAX, not {type(like).__name__}")
        self._like = like
        self._max_nbytes = max_nbytes

    def allocate(self, envelope: Envelope) -> Allocation:
        """Allocate for a message, trusting nothing that its sender says."""
        if envelope.nbytes > self._max_nbytes:
            raise _refusal(envelope, "limit", f"is longer than max_nbytes, {self._max_nbytes}; raise that")
        description = decode(envelope.word, envelope.nbytes)
        if description is None:
            raise _refusal(envelope, "invalid-argument", "does not come from send_array; use recv")
        framework = description.framework if self._like is None else framework_of(self._like)
        if framework == "other" and not description.is_on_gpu:
            framework = "numpy"
        # A peer does not get to start a framework, which may take most of a GPU.
        if framework != "numpy" and (framework not in _ALLOCATE or framework not in sys.modules):
            problem = f"is an array of a framework that is not in use here ({framework}); import that or pass like="
            raise _refusal(envelope, "invalid-argument", problem)
        try:
            return _ALLOCATE[framework](importlib.import_module(framework), description, self._like)
        except _NoSuchDtypeError as error:
            problem = f"has the dtype {description.dtype}, which {framework} lacks here; {error}"
            raise _refusal(envelope, "invalid-argument", problem) from None


class _NoSuchDtypeError(Exception):
    """Its text is the remedy."""


def _refusal(envelope: Envelope, kind: str, problem: str) -> Error:
    message = f"the message of {envelope.nbytes} bytes with tag {envelope.tag} from {envelope.peer}"
    return make(kind, f"{message} {problem}, or claim and discard it", envelope.peer, envelope)


def _numpy_dtype(name: str) -> Any:
    numpy = importlib.import_module("numpy")
    # NumPy knows bfloat16 and the 8-bit floats by name once ml_dtypes has been imported.
    with contextlib.suppress(ImportError):
        if not hasattr(numpy, name):
            importlib.import_module("ml_dtypes")
    try:
        return numpy.dtype(name)
    except TypeError:
        raise _NoSuchDtypeError("install ml_dtypes or pass another like=") from None


def _in_numpy(numpy: Any, description: Description, _like: Any) -> Allocation:
    array = numpy.empty(description.shape, _numpy_dtype(description.dtype))
    return Allocation(array, lambda: array)


def _in_torch(torch: Any, description: Description, like: Any) -> Allocation:
    if not hasattr(torch, description.dtype):
        raise _NoSuchDtypeError("upgrade it or pass another like=")
    default_device = "cuda" if description.is_on_gpu and torch.cuda.is_available() else "cpu"
    device = default_device if like is None else like.device
    tensor = torch.empty(description.shape, dtype=getattr(torch, description.dtype), device=device)
    return Allocation(tensor, lambda: tensor)


def _in_cupy(cupy: Any, description: Description, like: Any) -> Allocation:
    with cupy.cuda.Device(None if like is None else like.device.id):
        array = cupy.empty(description.shape, _numpy_dtype(description.dtype))
    return Allocation(array, lambda: array)


def _in_jax(jax: Any, description: Description, like: Any) -> Allocation:
    dtype = _numpy_dtype(description.dtype)
    if jax.dtypes.canonicalize_dtype(dtype) != dtype:
        raise _NoSuchDtypeError("set jax_enable_x64 or pass another like=")
    device = None if like is None else min(like.devices(), key=lambda device: device.id)
    # The result of a computation shares its memory with no other array, so it can be filled before anybody sees it.
    # A scalar would be a constant and not such a result.
    array = jax.numpy.zeros(description.shape or (1,), dtype, device=device).block_until_ready()
    return Allocation(_Writable(array), lambda: array if description.shape else array.reshape(()))


class _Writable:
    """The bytes of a new JAX array, which JAX itself offers only for reading."""

    def __init__(self, array: Any) -> None:
        self._array = array
        is_on_cpu = next(iter(array.devices())).platform == "cpu"
        address = array.unsafe_buffer_pointer() if array.size else 0
        interface = {"version": 3, "typestr": "|u1", "shape": (array.nbytes,), "data": (address, False)}
        setattr(self, "__array_interface__" if is_on_cpu else "__cuda_array_interface__", interface)


_ALLOCATE = {"numpy": _in_numpy, "torch": _in_torch, "cupy": _in_cupy, "jax": _in_jax}
