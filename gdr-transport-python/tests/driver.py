"""A small CUDA framework on the driver, real or stand-in, whose arrays each offer one protocol."""

import contextlib
import ctypes
import functools
from ctypes import POINTER, byref, c_char_p, c_int, c_int32, c_int64, c_uint8, c_uint16, c_uint32, c_uint64, c_void_p

import kit

LEGACY_STREAM = 1
# A capsule does not copy its name.
VERSIONED_NAME, EXCHANGE_NAME = b"dltensor_versioned", b"dlpack_exchange_api"


@functools.cache
def library():
    return ctypes.CDLL("libcuda.so.1")


def status(name, *arguments):
    return getattr(library(), name)(*(c_uint64(it) if isinstance(it, int) else it for it in arguments))


def call(name, *arguments):
    assert (code := status(name, *arguments)) == 0, f"{name} gave {code}"


def output(name, *arguments):
    value = c_uint64()
    call(name, byref(value), *arguments)
    return value.value


def why_no_gpu():
    try:
        return "there is no GPU" if status("cuInit", 0) else None
    except OSError:
        return "there is no CUDA driver"


@functools.cache
def start():
    call("cuInit", 0)
    call("cuCtxSetCurrent", output("cuDevicePrimaryCtxRetain", 0))
    module = output("cuModuleLoadData", (kit.FOLDER / "kernels.ptx").read_bytes())
    return {name: output("cuModuleGetFunction", module, name.encode()) for name in ("delayed_fill", "delayed_copy")}


class Stream:
    """A stream that does not synchronise with the default one. `with` makes it the current stream."""

    current = LEGACY_STREAM

    def __init__(self):
        start()
        self.handle = output("cuStreamCreate", 1)

    def __cuda_stream__(self):
        return 0, self.handle

    def __enter__(self):
        Stream.current = self.handle
        return self

    def __exit__(self, *_):
        Stream.current = LEGACY_STREAM

    def synchronize(self):
        call("cuStreamSynchronize", self.handle)

    @contextlib.contextmanager
    def capture(self):
        """Give a list, to which a function that replays the block's work is added."""
        replay, graph = [], c_uint64()
        call("cuStreamBeginCapture_v2", self.handle, 2)
        yield replay
        call("cuStreamEndCapture", self.handle, byref(graph))
        instance = output("cuGraphInstantiateWithFlags", graph, 0)
        call("cuGraphDestroy", graph)
        replay.append(lambda: call("cuGraphLaunch", instance, self.handle))
        replay.append(lambda: call("cuGraphExecDestroy", instance))


class Memory:
    """Zeroed bytes on the GPU, which are never freed."""

    def __init__(self, nbytes=kit.LONG):
        start()
        self.nbytes, self.address = nbytes, output("cuMemAlloc_v2", nbytes)
        self.fill(0)
        call("cuStreamSynchronize", Stream.current)

    def _launch(self, kernel, after, operand):
        words = [c_uint64(it) for it in (int(after * 1e9), self.address, self.nbytes, operand)]
        parameters = (c_void_p * 4)(*map(ctypes.addressof, words))
        call("cuLaunchKernel", start()[kernel], 32, 1, 1, 256, 1, 1, 0, Stream.current, parameters, None)

    def fill(self, byte, after=0.0):
        self._launch("delayed_fill", after, byte)

    def copy_from(self, source, after=0.0):
        self._launch("delayed_copy", after, source.address)

    def values(self):
        """Return the set of its bytes, without waiting for any stream but the default one."""
        host = ctypes.create_string_buffer(self.nbytes)
        call("cuMemcpyDtoH_v2", host, self.address, self.nbytes)
        return set(host.raw)


class InterfaceArray(Memory):
    """As CuPy's."""

    @property
    def __cuda_array_interface__(self):
        data = (self.address, False)
        return {"version": 3, "typestr": "<u2", "shape": (self.nbytes // 2,), "data": data, "stream": Stream.current}


class Tensor(ctypes.Structure):
    _fields_ = (
        ("data", c_void_p),
        ("device", c_int32 * 2),
        ("ndim", c_int32),
        ("code_and_bits", c_uint8 * 2),
        ("lanes", c_uint16),
        ("shape", POINTER(c_int64)),
        ("strides", POINTER(c_int64)),
        ("byte_offset", c_uint64),
    )


Deleter = ctypes.CFUNCTYPE(None, c_void_p)


class Versioned(ctypes.Structure):
    _fields_ = (
        ("version", c_uint32 * 2),
        ("manager", c_void_p),
        ("deleter", Deleter),
        ("flags", c_uint64),
        ("tensor", Tensor),
    )


new_capsule = ctypes.PYFUNCTYPE(ctypes.py_object, c_void_p, c_char_p, c_void_p)(("PyCapsule_New", ctypes.pythonapi))
# The exchange API's exports that have not been deleted, by address.
exports = {}
delete_export = Deleter(lambda address: exports.pop(address))  # noqa: PLW0108


def export(memory):
    offset = 64
    tensor = Tensor(memory.address - offset, (2, 0), 2, (1, 16), 1, (c_int64 * 2)(memory.nbytes // 4, 2), None, offset)
    return Versioned((1, 3), None, delete_export, 0, tensor)


class CapsuleArray(Memory):
    """As JAX's: it has the consumer's stream wait for the current one."""

    def __dlpack_device__(self):
        return 2, 0

    def __dlpack__(self, *, stream, max_version):
        assert max_version[0] == 1
        event = output("cuEventCreate", 2)
        call("cuEventRecord", event, Stream.current)
        call("cuStreamWaitEvent", stream, event, 0)
        self.export = export(self)
        return new_capsule(ctypes.addressof(self.export), VERSIONED_NAME, None)


Export = ctypes.PYFUNCTYPE(c_int, ctypes.py_object, POINTER(c_void_p))
CurrentStream = ctypes.PYFUNCTYPE(c_int, c_int32, c_int32, POINTER(c_void_p))


class ExchangeApi(ctypes.Structure):
    _fields_ = (
        ("version", c_uint32 * 2),
        ("previous", c_void_p),
        ("allocate", c_void_p),
        ("export", Export),
        ("import_and_borrow", c_void_p * 2),
        ("current_stream", CurrentStream),
    )


@Export
def export_without_waiting(memory, out):
    managed = export(memory)
    out[0] = ctypes.addressof(managed)
    exports[out[0]] = managed, memory
    return 0


@CurrentStream
def current_stream(_device_type, _device_id, out):
    out[0] = Stream.current
    return 0


exchange_api = ExchangeApi((1, 3), None, None, export_without_waiting, (None, None), current_stream)


class ExchangeArray(Memory):
    """As PyTorch's."""

    __dlpack_c_exchange_api__ = new_capsule(ctypes.addressof(exchange_api), EXCHANGE_NAME, None)
