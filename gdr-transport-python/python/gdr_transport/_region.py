"""Memory that peers get from and put into, with no call of its owner's."""

from __future__ import annotations

import contextlib
from typing import TYPE_CHECKING, Any, Self

from ._asyncio import finished
from ._errors import CancelledError, ClosedError, invalid
from ._native import Blocks

if TYPE_CHECKING:
    from . import _native
    from ._native import Request, Transfer


class Region:
    """An array that any peer with the key can get from, or put into too. `Context.expose` makes one.

    It keeps its array alive, and closes in the background once nothing refers to it.
    """

    def __init__(self, array: Any, key: bytes, nbytes: int, request: Request) -> None:
        self._request = request
        self.array = array
        """The array, which its owner goes on using."""
        self.key = key
        """What a peer passes to `Endpoint.attach`. It lets any connected peer use the region, so do not log it."""
        self.nbytes = nbytes
        """Its length in bytes."""

    def close(self) -> None:
        """Refuse new gets and puts, and wait for those that have begun. Afterwards no peer touches the array."""
        self._request.cancel()
        with contextlib.suppress(CancelledError, ClosedError):
            self._request.wait()

    async def close_async(self) -> None:
        """Do what `close` does. After a cancel the close goes on."""
        self._request.cancel()
        await finished(self._request)
        self.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close_async()

    def __repr__(self) -> str:
        return f"<Region of {self.nbytes} bytes>"

    def __reduce__(self) -> str:
        raise TypeError("a Region cannot go to another process; pass its key")


class Remote:
    """A peer's region, from `Endpoint.attach`.

    A get or a put moves all of `array`, which is anything that a message can be, to or from the region's bytes from
    `offset` on. `local` picks blocks of the array by their indices, and `remote` blocks of the region. A block is
    `block` bytes. With `local` alone, that is by default as many as `array[0]` has.

    With `notify`, the owner receives an empty message with that tag and `word`, once the bytes have been read or are in
    place. `timeout` limits the wait until the owner begins to serve it. The array is used after the work that is on the
    current stream, or on `stream`. Nothing waits for the owner's kernels.
    """

    def __init__(self, native: _native.Remote) -> None:
        self._native = native
        self.nbytes = native.nbytes()
        """The region's length in bytes."""

    def get(
        self,
        array: Any,
        *,
        offset: int = 0,
        block: int | None = None,
        local: Any = None,
        remote: Any = None,
        notify: int | None = None,
        word: int = 0,
        timeout: float | None = None,
        stream: Any = None,
    ) -> Transfer:
        """Read the region into `array`. On return, the CPU and every stream see the bytes."""
        ours, theirs = _sides(array, block, local, remote)
        return self._native.run(ours, (offset, theirs, notify, word, timeout, stream), is_put=False)

    def iget(
        self,
        array: Any,
        *,
        offset: int = 0,
        block: int | None = None,
        local: Any = None,
        remote: Any = None,
        notify: int | None = None,
        word: int = 0,
        timeout: float | None = None,
        stream: Any = None,
    ) -> Request:
        """Start a `get`. Leave the array alone until the request has finished."""
        ours, theirs = _sides(array, block, local, remote)
        return self._native.start(ours, (offset, theirs, notify, word, timeout, stream), is_put=False)

    def put(
        self,
        array: Any,
        *,
        offset: int = 0,
        block: int | None = None,
        local: Any = None,
        remote: Any = None,
        notify: int | None = None,
        word: int = 0,
        timeout: float | None = None,
        stream: Any = None,
    ) -> Transfer:
        """Write `array` into the region. On return the bytes are in place, for the owner and for later gets."""
        ours, theirs = _sides(array, block, local, remote)
        return self._native.run(ours, (offset, theirs, notify, word, timeout, stream), is_put=True)

    def iput(
        self,
        array: Any,
        *,
        offset: int = 0,
        block: int | None = None,
        local: Any = None,
        remote: Any = None,
        notify: int | None = None,
        word: int = 0,
        timeout: float | None = None,
        stream: Any = None,
    ) -> Request:
        """Start a `put`. Do not change the array until the request has finished."""
        ours, theirs = _sides(array, block, local, remote)
        return self._native.start(ours, (offset, theirs, notify, word, timeout, stream), is_put=True)

    def __repr__(self) -> str:
        return f"<Remote region of {self.nbytes} bytes>"


def _sides(array: Any, block: int | None, local: Any, remote: Any) -> tuple[Any, Blocks | None]:
    """Return what to move here, and the blocks of the region."""
    if block is not None and local is None and remote is None:
        raise invalid("block is the length of what local= or remote= picks; pass one of those, or leave it out")
    if block is None and remote is not None:
        raise invalid("remote= needs block=, the length of a block in bytes, since a region has no shape or dtype")
    ours = array if local is None else Blocks(array, local, block=block)
    return ours, None if remote is None else Blocks(array, remote, block=block)
