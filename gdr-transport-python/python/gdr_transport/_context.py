"""Contexts, and the ways in which peers come to them."""

from __future__ import annotations

import contextlib
import weakref
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, Self

from . import _native, _process
from ._asyncio import outcome
from ._endpoint import Endpoint, Source
from ._errors import make
from ._region import Region

if TYPE_CHECKING:
    from collections.abc import Iterator


class Context:
    """A process's connections, whose messages meet its receives here.

    It closes in the background once nothing refers to it, and at the latest when the interpreter exits.
    """

    def __init__(self, **settings: object) -> None:
        """Make a context, without starting CUDA.

        The keywords override the `GDRT_*` variables: `Context(paths="staged,host", eager_limit="16 KiB")`.
        """
        _process.prepare()
        self._native = _native.Context([(_variable(name), _text(value)) for name, value in settings.items()])

    def listen(self, host_port: str) -> Listener:
        """Listen at "host:port". Port 0 picks a free one, and the host 0.0.0.0 means every interface."""
        return Listener(self._native.listen(host_port), self)

    def address(self) -> bytes:
        """Return an address to hand to peers by any means, and accept them in the background from now on.

        It holds a secret that lets its bearer connect, so do not log it.
        """
        return self._native.address()

    def connect(self, target: str | bytes) -> Endpoint:
        """Connect to a listener at "host:port", or to the context whose `address` this is.

        It keeps trying for `GDRT_CONNECT_TIMEOUT`. Two contexts that connect by address share one connection.
        """
        return Endpoint(self._connect(target).wait(), self)

    async def connect_async(self, target: str | bytes) -> Endpoint:
        """Do what `connect` does. A cancel ends the attempt."""
        return Endpoint(await outcome(self._connect(target)), self)

    def _connect(self, target: str | bytes) -> _native.Operation[_native.Party]:
        if isinstance(target, str):
            return self._native.connect(target)
        if isinstance(target, bytes):
            return self._native.connect_to(target)
        raise TypeError(f'connect takes "host:port" or the bytes of an address, not {type(target).__name__}')

    def endpoint(self, peer: _native.PeerId) -> Endpoint:
        """Return the endpoint for the peer that a transfer, an envelope or an event names."""
        return Endpoint(self._native.endpoint(peer), self)

    def any_source(self, *, ignore_losses: bool = False) -> Source:
        """Return a source whose receives and probes take messages from any peer.

        They fail with `PeerLostError` when any peer dies, unless `ignore_losses` is set, as for a service.
        """
        return Source(self._native.any_source(ignore_losses), self)

    def peer_events(self) -> PeerEvents:
        """Return a queue of the peers that connect, close or are lost. It begins with those that are connected."""
        return PeerEvents(self._native.peer_events())

    def expose(self, array: Any, *, writable: bool = False, stream: Any = None) -> Region:
        """Let the peers that have the region's key get from a contiguous array, and if it is `writable`, put into it.

        It waits for the work that is on the current stream, or on `stream`. Gets and puts do not wait for later work.
        """
        return Region(array, *self._native.expose(array, writable, stream))

    def counters(self) -> dict[str, int]:
        """Return what this context has done so far, under names such as "sent.cuda-ipc.bytes" and "fallbacks"."""
        return self._native.counters()

    def settings(self) -> dict[str, str]:
        """Return the value in force of every setting, by the name of its variable."""
        return self._native.settings()

    def close(self) -> None:
        """Stop accepting, and close every endpoint as `Endpoint.close` does."""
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

    def __reduce__(self) -> str:
        raise TypeError("a Context cannot go to another process; make one there, and pass it this one's address()")


def _variable(keyword: str) -> str:
    return "GDRT_" + keyword.upper().removeprefix("GDRT_")


def _text(value: object) -> str:
    if isinstance(value, bool):
        return "on" if value else "off"
    if isinstance(value, list | tuple | set):
        # The last comma keeps an empty list from reading as "not set".
        return ",".join(map(str, value)) + ","
    return "" if value is None else str(value)


class Listener:
    """A port at which a context accepts peers that prove its secret. `Context.listen` makes one."""

    def __init__(self, native: _native.Listener, context: Context) -> None:
        self._native: _native.Listener | None = native
        self._context = context
        self._accepting: weakref.WeakSet[_native.Operation[_native.Party]] = weakref.WeakSet()
        self.address = native.address()
        """The "host:port" that it listens at."""

    def accept(self, timeout: float | None = None) -> Endpoint:
        """Wait for the next peer. Its connection closes with the last reference to the endpoint."""
        accepting = self._accept()
        if not accepting.finishes_within(timeout):
            raise make("timeout", f"no peer connected to {self.address} in time")
        return Endpoint(accepting.wait(), self._context)

    async def accept_async(self) -> Endpoint:
        """Do what `accept` does. A cancel loses no peer."""
        return Endpoint(await outcome(self._accept()), self._context)

    def _accept(self) -> _native.Operation[_native.Party]:
        if self._native is None:
            raise make("closed", f"the listener at {self.address} has been closed")
        accepting = self._native.accept()
        self._accepting.add(accepting)
        return accepting

    def close(self) -> None:
        """Stop listening, and close the peers that were never accepted. Waiting calls get `ClosedError`."""
        self._native = None
        for accepting in list(self._accepting):
            accepting.end()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<Listener at {self.address}>"


class PeerEvent(NamedTuple):
    """What has happened to a peer."""

    kind: Literal["connected", "closed", "lost"]
    peer: _native.PeerId
    cause: str | None
    """Why it was lost."""


class PeerEvents:
    """The peers of a context as they come and go, for one thread or task at a time."""

    def __init__(self, native: _native.PeerEvents) -> None:
        self._native = native
        self._is_awaited = False

    def wait(self, timeout: float | None = None) -> PeerEvent:
        """Wait for the next event. After the last one of a closed context, it raises `ClosedError`."""
        with self._next() as event:
            if not event.finishes_within(timeout):
                raise make("timeout", "no peer came or went in time")
            return PeerEvent(*event.wait())

    async def wait_async(self) -> PeerEvent:
        """Do what `wait` does. A cancel loses no event."""
        with self._next() as event:
            return PeerEvent(*await outcome(event))

    @contextlib.contextmanager
    def _next(self) -> Iterator[_native.Operation[_native.Event]]:
        if self._is_awaited:
            raise RuntimeError("another call is waiting for these events; give each its own peer_events()")
        self._is_awaited = True
        try:
            yield self._native.next()
        finally:
            self._is_awaited = False
