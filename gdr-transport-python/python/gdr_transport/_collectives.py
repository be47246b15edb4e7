"""The collectives of a `World`."""

from __future__ import annotations

import contextlib
from typing import TYPE_CHECKING, Any, Literal, TypeAlias, TypeVar

from . import _native
from ._errors import invalid

if TYPE_CHECKING:
    from collections.abc import Iterator, Sequence

Op: TypeAlias = Literal["sum", "product", "min", "max", "average"]
_Array = TypeVar("_Array")


class Collectives:
    """The calls that every rank of a world makes together, in the same order.

    Each comes after the work that is on the current stream, or on `stream`, and blocks until its output is written.
    If the ranks disagree, or one's arguments cannot be used, all get `InvalidArgumentError` and may go on. A `timeout`,
    Ctrl-C or a rank's death ends the call on every rank, and the world's later collectives fail.
    """

    _native: _native.World

    def all_reduce(
        self, array: Any, op: Op = "sum", *, out: Any = None, timeout: float | None = None, stream: Any = None
    ) -> Any:
        """Reduce each element over all ranks, in place or into `out`, and return the array that has the result.

        Every rank gets the same bits, and so does every run.
        """
        return self._run("all_reduce", op, array, array if out is None else out, timeout, stream)

    def reduce_scatter(
        self, array: Any, out: _Array, op: Op = "sum", *, timeout: float | None = None, stream: Any = None
    ) -> _Array:
        """Reduce `array`, which has an equal part for each rank, and return `out` with this rank's part."""
        return self._run("reduce_scatter", op, array, out, timeout, stream)

    def broadcast(self, array: _Array, root: int = 0, *, timeout: float | None = None, stream: Any = None) -> _Array:
        """Copy the `array` of rank `root` to that of every other, and return it."""
        return self._run("broadcast", root, array, array, timeout, stream)

    def all_gather(self, array: Any, out: _Array, *, timeout: float | None = None, stream: Any = None) -> _Array:
        """Fill `out` with every rank's `array`, in order of rank, and return it."""
        return self._run("all_gather", None, array, out, timeout, stream)

    def all_to_all(
        self,
        array: Any,
        out: Any = None,
        *,
        sent: Sequence[int] | None = None,
        received: Sequence[int] | None = None,
        timeout: float | None = None,
        stream: Any = None,
    ) -> Any:
        """Send each rank its part of `array`, and return `out`, or else `array`, with the parts from them.

        The parts are equal, unless `sent` and `received` give each rank's count of elements.
        """
        counts = None if sent is None and received is None else (sent, received)
        return self._run("all_to_all", counts, array, array if out is None else out, timeout, stream)

    def abort(self) -> None:
        """End the collective that any thread is in, and fail all later ones, on every rank. Endpoints go on working."""
        _native.abort(self._native)

    def counters(self) -> dict[str, int]:
        """Return what the collectives have sent, as `Context.counters` does, which leaves them out."""
        return _native.collective_counters(self._native)

    def _run(self, name: str, argument: object, array: Any, out: _Array, timeout: float | None, stream: Any) -> _Array:  # noqa: PLR0917
        if not _native.collective(self._native, name, argument, array, out, timeout, stream):
            with self._refusing(timeout):
                if stream is not None:
                    raise invalid("a strided array is copied on the current stream, so leave out stream=")
                source = _packed(array)
                target = source if out is array else _packed(out)
            _native.collective(self._native, name, argument, source, target, timeout, None)
            if target is not out and not (name == "broadcast" and argument == self._native.describe()[0]):
                _unpack(target, out)
        return out

    @contextlib.contextmanager
    def _refusing(self, timeout: float | None) -> Iterator[None]:
        """Guard the preparation of a collective, so that if it fails here, the other ranks do not wait in vain."""
        try:
            yield
        except Exception:
            _native.refuse(self._native, timeout)
            raise


def _packed(array: Any) -> Any:
    if hasattr(array, "is_contiguous"):
        return array if array.is_contiguous() else array.detach().contiguous()
    if hasattr(array, "flags"):
        return array if array.flags.c_contiguous else array.copy(order="C")
    if getattr(array, "c_contiguous", isinstance(array, bytes | bytearray)):
        return array
    raise invalid(f"a collective with a strided array takes PyTorch's, CuPy's or NumPy's, not {type(array).__name__}")


def _unpack(packed: Any, array: Any) -> None:
    # Autograd knows nothing of a collective, so a tensor is written through its `data`.
    (array.data if hasattr(array, "is_contiguous") else array)[...] = packed
