"""An array's framework, dtype and shape in the 64 bits of a message's word.

With no header to send first, an array is one message, so it matches, times out and is cancelled as any other.

The message's length gives the number of elements. The shape is then one of the ways to deal that number's prime factors
out to the dimensions, and the word has the index of that way. The lengths of an empty array are packed side by side.
"""

import functools
import math
import sys
from collections.abc import Iterator
from typing import Any, NamedTuple

from ._errors import invalid

# New entries go at the end of these two, since their position is their number in the word.
FRAMEWORKS = ("other", "numpy", "torch", "cupy", "jax")
ITEM_SIZES = {
    "bool": 1,
    **{f"{kind}{8 * size}": size for kind in ("int", "uint") for size in (1, 2, 4, 8)},
    "bfloat16": 2,
    **{f"float{8 * size}": size for size in (2, 4, 8)},
    **{f"complex{8 * size}": size for size in (4, 8, 16)},
    **{f"float8_{name}": 1 for name in ("e4m3fn", "e4m3fnuz", "e5m2", "e5m2fnuz", "e8m0fnu")},
}
_DTYPES = tuple(ITEM_SIZES)

# The word's fields, from its lowest bits up: a mark, framework, on a GPU, dtype, dimensions, shape.
_WIDTHS = (4, 3, 1, 5, 4, 47)
_MARK = 0b1011
_MAX_DIMENSIONS = (1 << _WIDTHS[4]) - 1
_SHAPE_BITS = _WIDTHS[5]
# An empty array's length follows a count of its bits, which is this wide.
_LENGTH_BITS = 5
# A bound on the time that a peer can make the factorisation take.
_MAX_ELEMENTS = 1 << 40

_DLPACK_GPUS = (2, 13)


class Description(NamedTuple):
    """What `recv_array` needs to know of an array."""

    framework: str
    is_on_gpu: bool
    dtype: str
    shape: tuple[int, ...]

    def encode(self) -> int:
        """Return the word."""
        index = _index_of(self.shape) if len(self.shape) <= _MAX_DIMENSIONS else None
        if index is None or index >> _SHAPE_BITS:
            raise invalid(f"send_array cannot describe the shape {self.shape}; reshape it to fewer dimensions")
        framework, dtype = FRAMEWORKS.index(self.framework), _DTYPES.index(self.dtype)
        fields = (_MARK, framework, self.is_on_gpu, dtype, len(self.shape), index)
        word = 0
        for field, width in zip(reversed(fields), reversed(_WIDTHS), strict=True):
            word = word << width | field
        return word


def of(array: Any) -> Description:
    """Describe an array that is to be sent."""
    if not hasattr(array, "dtype") or not hasattr(array, "shape"):
        raise TypeError(f"send_array takes an array with a shape and a dtype, not {type(array).__name__}")
    if isinstance(array, getattr(sys.modules.get("numpy.ma"), "MaskedArray", ())):
        raise invalid("send_array cannot carry an array's mask; send its data and its mask apart")
    dtype = str(array.dtype).removeprefix("torch.")
    if dtype not in ITEM_SIZES:
        raise invalid(f"send_array cannot describe the dtype {dtype}; use send, or one of {', '.join(_DTYPES)}")
    framework = framework_of(array)
    return Description(framework, _is_on_gpu(array, framework), dtype, tuple(map(int, array.shape)))


def framework_of(array: object) -> str:
    """Return the entry of FRAMEWORKS that the array's class, or a base of it, comes from."""
    packages = (kind.__module__.partition(".")[0].replace("jaxlib", "jax") for kind in type(array).__mro__)
    return next((package for package in packages if package in FRAMEWORKS), "other")


def _is_on_gpu(array: Any, framework: str) -> bool:
    if framework == "torch":
        return bool(array.is_cuda)
    if hasattr(array, "__dlpack_device__"):
        return array.__dlpack_device__()[0] in _DLPACK_GPUS
    return hasattr(array, "__cuda_array_interface__")


def decode(word: int, nbytes: int) -> Description | None:
    """Return what a peer's word describes, or None unless that is an array of exactly `nbytes`."""
    fields = []
    for width in _WIDTHS:
        word, field = divmod(word, 1 << width)
        fields.append(field)
    mark, framework, is_on_gpu, dtype, dimensions, index = fields
    if mark != _MARK or framework >= len(FRAMEWORKS) or dtype >= len(_DTYPES):
        return None
    count, rest = divmod(nbytes, ITEM_SIZES[_DTYPES[dtype]])
    if rest or count > _MAX_ELEMENTS:
        return None
    shape = _shape_at(index, count, dimensions) if count else _empty_shape_at(index, dimensions)
    if math.prod(shape) != count or _index_of(shape) != index:
        return None
    return Description(FRAMEWORKS[framework], bool(is_on_gpu), _DTYPES[dtype], shape)


@functools.lru_cache(maxsize=1024)
def _index_of(shape: tuple[int, ...]) -> int | None:
    count, index = math.prod(shape), 0
    if count > _MAX_ELEMENTS or (count == 0 and max(shape).bit_length() >> _LENGTH_BITS):
        return None
    if count == 0:
        for length in reversed(shape):
            index = (index << length.bit_length() | length) << _LENGTH_BITS | length.bit_length()
        return index
    for prime, exponent in reversed(list(_factors(count) if len(shape) > 1 else ())):
        # The prime's copies stand in a row, with a bar after each dimension's share. The bars' places are numbered in
        # the combinatorial number system.
        index *= math.comb(exponent + len(shape) - 1, exponent)
        place = -1
        for bar, length in enumerate(shape[:-1], start=1):
            place += 1 + _multiplicity(prime, length)
            index += math.comb(place, bar)
    return index


@functools.lru_cache(maxsize=1024)
def _shape_at(index: int, count: int, dimensions: int) -> tuple[int, ...]:
    if dimensions <= 1:
        return (count,) * dimensions
    shape = [1] * dimensions
    for prime, exponent in _factors(count):
        index, way = divmod(index, math.comb(exponent + dimensions - 1, exponent))
        end = exponent + dimensions - 1
        for bar in range(dimensions - 1, 0, -1):
            place = next(place for place in reversed(range(end)) if math.comb(place, bar) <= way)
            way -= math.comb(place, bar)
            shape[bar] *= prime ** (end - place - 1)
            end = place
        shape[0] *= prime**end
    return tuple(shape)


def _empty_shape_at(index: int, dimensions: int) -> tuple[int, ...]:
    shape = []
    for _ in range(dimensions):
        index, bits = divmod(index, 1 << _LENGTH_BITS)
        index, length = divmod(index, 1 << bits)
        shape.append(length)
    return tuple(shape)


def _factors(number: int) -> Iterator[tuple[int, int]]:
    """Yield each prime factor with its exponent."""
    prime = 2
    while prime * prime <= number:
        if number % prime == 0:
            exponent = _multiplicity(prime, number)
            number //= prime**exponent
            yield prime, exponent
        prime += 1 if prime == 2 else 2  # noqa: PLR2004
    if number > 1:
        yield number, 1


def _multiplicity(prime: int, number: int) -> int:
    exponent = 0
    while number % prime == 0:
        number, exponent = number // prime, exponent + 1
    return exponent
