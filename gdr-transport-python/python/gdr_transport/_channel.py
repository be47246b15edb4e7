"""Messages that are matched once, and then run in stream order."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, Self

from . import _native

if TYPE_CHECKING:
    from collections.abc import Iterable


class Channel:
    """One end of a persistent channel, from `Endpoint.send_channel` or `Endpoint.recv_channel`.

    Each step moves the whole array, on a CUDA stream or in a graph. A channel holds one message, so a send step waits
    only until the one before has been taken.
    """

    def __init__(self, native: _native.Channel, array: Any) -> None:
        self._native = native
        self._report: _native.Transfer | None = None
        self.array = array
        """The array that each step sends or fills."""

    def matched(self) -> _native.Transfer:
        """Wait until the peer has opened the other end, and tell which way the steps go."""
        self._report = self._native.matched()
        return self._report

    def start(self, *, stream: Any = None) -> None:
        """Put one step on the current stream, or on `stream`, and return. The first call waits as `matched` does."""
        Channel.start_all([self], stream=stream)

    @staticmethod
    def start_all(channels: Iterable[Channel], *, stream: Any = None) -> None:
        """Put a step of each on the stream, sends first. Up to eight share a launch."""
        channels = list(channels)
        for channel in channels:
            # The library would wait for the match too, but deaf to Ctrl-C.
            if channel._report is None:
                channel.matched()
        if channels:
            array = channels[0].array
            member = array[0] if isinstance(array, list | tuple) and array else array
            _native.start_channels([channel._native for channel in channels], member, stream)

    def check(self) -> int:
        """Return how many steps have moved their message, or raise the error that has let the stream go on without.

        Call it after waiting for the stream, and before trusting its results.
        """
        return self._native.check()

    def close(self) -> None:
        """Close it in the background, once its queued steps have run and the graphs that use it are gone."""
        self._native.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
