"""The exceptions."""

import builtins
from typing import Any

from ._native import Envelope, PeerId


class Error(Exception):
    """The base of this package's exceptions. Its text names the cause and, where there is one, the remedy."""

    __module__ = "gdr_transport"

    kind: str = "other"
    """What went wrong, for code to act on, such as "no-path", "limit", "cuda" or "authentication"."""
    peer: PeerId | None = None
    """The peer that it is about: which one died, for a receive from any source."""
    envelope: Envelope | None = None
    """The message that did not fit, with its whole length."""
    reason: str | None = None
    """For the kind "no-path", the name of the reason why the last candidate was ruled out."""

    def __reduce__(self) -> tuple[Any, ...]:
        """Leave out the peer and the envelope, which mean nothing in the process that a worker's error goes to."""
        return type(self), self.args, {key: it for key, it in vars(self).items() if key not in {"peer", "envelope"}}


class InvalidArgumentError(Error, ValueError):
    """An array, a setting or another argument cannot be used."""

    __module__ = "gdr_transport"


class TimeoutError(Error, builtins.TimeoutError):  # noqa: A001
    """The time-out passed. A send or receive that ends so has delivered or consumed no message."""

    __module__ = "gdr_transport"


class CancelledError(Error):
    """The request was cancelled before it matched."""

    __module__ = "gdr_transport"


class TruncatedError(Error, ValueError):
    """The message was longer than the array, which holds its first bytes."""

    __module__ = "gdr_transport"


class ClosedError(Error, ConnectionError):
    """Either side closed the endpoint or its context."""

    __module__ = "gdr_transport"


class PeerLostError(Error, ConnectionError):
    """The peer died, or can no longer be reached."""

    __module__ = "gdr_transport"


_CLASSES: dict[str, type[Error]] = {
    "invalid-argument": InvalidArgumentError,
    "config": InvalidArgumentError,
    "timeout": TimeoutError,
    "cancelled": CancelledError,
    "truncated": TruncatedError,
    "closed": ClosedError,
    "peer-lost": PeerLostError,
}


def make(
    kind: str, text: str, peer: PeerId | None = None, envelope: Envelope | None = None, reason: str | None = None
) -> Error:
    """Return the exception for an error of `kind`. The extension module calls it too."""
    error = _CLASSES.get(kind, Error)(text)
    error.kind, error.peer, error.envelope, error.reason = kind, peer, envelope, reason
    return error


def invalid(text: str) -> Error:
    """Return the exception for a bad argument."""
    return make("invalid-argument", text)
