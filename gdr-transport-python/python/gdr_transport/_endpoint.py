"""Sending, receiving and probing."""

from __future__ import annotations

import time
from typing import TYPE_CHECKING, Any, Self

from . import _description
from ._allocation import Allocator
from ._asyncio import outcome
from ._channel import Channel
from ._region import Remote

if TYPE_CHECKING:
    from . import _native
    from ._allocation import Allocation
    from ._context import Context
    from ._native import Envelope, Explanation, PeerId, Request, Transfer

_DEFAULT_MAX_NBYTES = 4 << 30


class Source:
    """Where messages come from: one peer, or with `Context.any_source`, any.

    A call takes the earliest message whose tag equals `tag` in the bits of `mask`, which are all by default. It raises
    `TimeoutError` if none has matched within `timeout` seconds.
    """

    __slots__ = ("__weakref__", "_native", "context")

    def __init__(self, native: _native.Party, context: Context) -> None:
        self._native = native
        self.context = context
        """The context that it belongs to."""

    def recv(
        self, array: Any, tag: int = 0, *, mask: int | None = None, timeout: float | None = None, stream: Any = None
    ) -> Transfer:
        """Receive a message's bytes into `array`, after the work that is on the current stream, or on `stream`.

        The array may have any strides, or be `Blocks` or a list of arrays. The message fills its elements in row-major
        order, and may be shorter. On return, the CPU and every stream see it.
        """
        return self._native.recv(array, tag, mask, timeout, stream)

    def irecv(
        self, array: Any, tag: int = 0, *, mask: int | None = None, timeout: float | None = None, stream: Any = None
    ) -> Request:
        """Start a `recv`. Keep the request, and leave the array alone until that has finished."""
        return self._native.irecv(array, tag, mask, timeout, stream)

    def recv_array(
        self,
        tag: int = 0,
        *,
        mask: int | None = None,
        timeout: float | None = None,
        like: Any = None,
        max_nbytes: int = _DEFAULT_MAX_NBYTES,
    ) -> Any:
        """Receive what `send_array` has sent into a new array of its shape and dtype, and return that.

        The array is of the sender's framework, and on this process's current GPU if the sender's was on one. With
        `like`, it has the framework and device of that array. A message of more than `max_nbytes`, or one that cannot
        be allocated for, raises an error and stays waiting.
        """
        allocator, deadline = Allocator(like, max_nbytes), _Deadline(timeout)
        while True:
            if found := self._allocate_and_claim(self.probe(tag, mask=mask, timeout=deadline.left()), allocator):
                message, allocation = found
                message.recv(allocation.memory)
                return allocation.finish()

    async def recv_array_async(
        self,
        tag: int = 0,
        *,
        mask: int | None = None,
        timeout: float | None = None,
        like: Any = None,
        max_nbytes: int = _DEFAULT_MAX_NBYTES,
    ) -> Any:
        """Do what `recv_array` does. A cancel loses no message."""
        allocator, deadline = Allocator(like, max_nbytes), _Deadline(timeout)
        while True:
            envelope = await self.probe_async(tag, mask=mask, timeout=deadline.left())
            if found := self._allocate_and_claim(envelope, allocator):
                message, allocation = found
                await message.irecv(allocation.memory)
                return allocation.finish()

    def _allocate_and_claim(self, envelope: Envelope, allocator: Allocator) -> tuple[Message, Allocation] | None:
        """Return None if another thread has been quicker. A failure to allocate comes first, so loses no message."""
        allocation = allocator.allocate(envelope)
        claimed = self._native.claim_if_next(envelope)
        if claimed is None:
            return None
        message = Message(claimed)
        if message.envelope != envelope:
            allocation = allocator.allocate(message.envelope)
        return message, allocation

    def probe(self, tag: int = 0, *, mask: int | None = None, timeout: float | None = None) -> Envelope:
        """Wait until a matching message has arrived, and describe it. It stays for a receive."""
        return self._native.probe(tag, mask, timeout)

    async def probe_async(self, tag: int = 0, *, mask: int | None = None, timeout: float | None = None) -> Envelope:
        """Do what `probe` does."""
        return await outcome(self._native.probe_async(tag, mask, timeout))

    def try_probe(self, tag: int = 0, *, mask: int | None = None) -> Envelope | None:
        """Do what `probe` does, but return None rather than wait."""
        return self._native.try_probe(tag, mask)

    def claim(self, tag: int = 0, *, mask: int | None = None, timeout: float | None = None) -> Message:
        """Wait for a matching message and take it, so that no other thread can, to receive it later."""
        deadline = _Deadline(timeout)
        while True:
            # In two steps, so that a Ctrl-C during the wait is raised before anything has been taken.
            self.probe(tag, mask=mask, timeout=deadline.left())
            if message := self.try_claim(tag, mask=mask):
                return message

    async def claim_async(self, tag: int = 0, *, mask: int | None = None, timeout: float | None = None) -> Message:
        """Do what `claim` does. A cancel has taken nothing."""
        return Message(await outcome(self._native.claim_async(tag, mask, timeout)))

    def try_claim(self, tag: int = 0, *, mask: int | None = None) -> Message | None:
        """Do what `claim` does, but return None rather than wait."""
        message = self._native.try_claim(tag, mask)
        return message and Message(message)


class _Deadline:
    def __init__(self, timeout: float | None) -> None:
        self._timeout = timeout
        self._start = time.monotonic()

    def left(self) -> float | None:
        # A negative time-out is passed on, to be refused.
        if self._timeout is None or not self._timeout > 0:
            return self._timeout
        return max(0.0, self._timeout - (time.monotonic() - self._start))


class Endpoint(Source):
    """One peer of a context. `World.endpoint`, `Context.connect` and `Listener.accept` give one."""

    __slots__ = ()

    @property
    def id(self) -> PeerId:
        """The name by which transfers, events and errors refer to this peer."""
        return self._native.id()

    @property
    def link(self) -> str:
        """The link to this peer: "shm", "tcp" or "rdma"."""
        return self._native.link()

    def send(
        self,
        array: Any,
        tag: int = 0,
        *,
        word: int = 0,
        timeout: float | None = None,
        synchronous: bool = False,
        stream: Any = None,
    ) -> Transfer:
        """Send the bytes of `array`, after the work that is on the current stream, or on `stream`.

        The array may have any strides, or be `Blocks` or a list of arrays. Its elements go in row-major order.

        On return the array may be reused. A long or `synchronous` send waits for its receive, for at most `timeout`
        seconds, so two peers that both send first use `sendrecv` or `isend`. `word` is 64 bits that travel with it.
        """
        return self._native.send(array, tag, word, timeout, synchronous, stream)

    def isend(
        self,
        array: Any,
        tag: int = 0,
        *,
        word: int = 0,
        timeout: float | None = None,
        synchronous: bool = False,
        stream: Any = None,
    ) -> Request:
        """Start a `send`. Do not change the array until the request has finished."""
        return self._native.isend(array, tag, word, timeout, synchronous, stream)

    def sendrecv(
        self, outgoing: Any, incoming: Any, tag: int = 0, *, timeout: float | None = None, stream: Any = None
    ) -> Transfer:
        """Send and receive at once, so that two peers can both call it, and return the receive's report.

        The two may be the same array, at the cost of a copy.
        """
        return self._native.sendrecv(outgoing, incoming, tag, timeout, stream)

    def send_array(self, array: Any, tag: int = 0, *, timeout: float | None = None, stream: Any = None) -> Transfer:
        """Do what `send` does, with the array's shape and dtype in the message's word, for `recv_array`."""
        return self.send(array, tag, word=_description.of(array).encode(), timeout=timeout, stream=stream)

    def isend_array(self, array: Any, tag: int = 0, *, timeout: float | None = None, stream: Any = None) -> Request:
        """Start a `send_array`."""
        return self.isend(array, tag, word=_description.of(array).encode(), timeout=timeout, stream=stream)

    def send_channel(self, array: Any, tag: int = 0, *, timeout: float | None = None) -> Channel:
        """Begin to open a channel that sends a GPU array at each step. It matches the peer's `recv_channel`."""
        return Channel(self._native.open_channel(array, tag, timeout, sends=True), array)

    def recv_channel(self, array: Any, tag: int = 0, *, timeout: float | None = None) -> Channel:
        """Begin to open a channel that fills a GPU array at each step. The sender's must be as long."""
        return Channel(self._native.open_channel(array, tag, timeout, sends=False), array)

    def attach(self, key: bytes | bytearray | memoryview) -> Remote:
        """Return this peer's region that has `key`. It asks the peer nothing, so a stale key shows at its first use."""
        return Remote(self._native.attach(memoryview(key).tobytes()))

    def explain(self, array: Any) -> Explanation:
        """Tell which path `array` would take to one of the same kind at the peer, and why not the others."""
        return self._native.explain(array)

    def warm_up(self, device: int) -> None:
        """Pay now what the first message between this peer and the GPU with that ordinal would pay."""
        self._native.warm_up(device).wait()

    async def warm_up_async(self, device: int) -> None:
        """Do what `warm_up` does. After a cancel the work goes on."""
        await outcome(self._native.warm_up(device))

    def close(self) -> None:
        """Close the connection, and wait until what was sent has reached the peer's host.

        Unfinished sends get 5 s, or `GDRT_CLOSE_TIMEOUT`, to find their receives. It fails if any is given up.
        """
        self._native.close().wait()

    async def close_async(self) -> None:
        """Do what `close` does. After a cancel the close goes on."""
        await outcome(self._native.close())

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close_async()

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Endpoint) and self.id == other.id

    def __hash__(self) -> int:
        return hash(self.id)

    def __repr__(self) -> str:
        return f"<Endpoint: {self.id}, over {self.link}>"

    def __reduce__(self) -> str:
        raise TypeError("an Endpoint cannot go to another process; make a Context there, and connect")


class Message:
    """A message that `claim` has taken out of matching. It is discarded if it is dropped."""

    def __init__(self, native: _native.Message) -> None:
        self._native = native
        self.envelope = native.envelope()
        """Its sender, tag, word and length."""

    def recv(self, array: Any, *, stream: Any = None) -> Transfer:
        """Receive it, as `Source.recv` would."""
        return self._native.recv(array, stream)

    def irecv(self, array: Any, *, stream: Any = None) -> Request:
        """Start to receive it, as `Source.irecv` would."""
        return self._native.irecv(array, stream)

    def discard(self) -> None:
        """Give it up without receiving it."""
        self._native.discard()
