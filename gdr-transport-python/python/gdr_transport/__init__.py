"""CUDA-aware point-to-point messaging for PyTorch, CuPy, JAX and NumPy.

    import gdr_transport as gdrt

    world = gdrt.World.join()               # under gdrt run, torchrun, mpirun or srun
    peer = world.endpoint(1 - world.rank)
    got = peer.sendrecv(ours, theirs)       # arrays in host or GPU memory
    print(got.nbytes, got.path, got.reason)

Without a launcher, make a `Context`, and `listen` or `connect`.
"""

from ._channel import Channel
from ._context import Context, Listener, PeerEvent, PeerEvents
from ._endpoint import Endpoint, Message, Source
from ._errors import (
    CancelledError,
    ClosedError,
    Error,
    InvalidArgumentError,
    PeerLostError,
    TimeoutError,  # noqa: A004
    TruncatedError,
)
from ._native import Blocks, Envelope, Explanation, PeerId, Request, Transfer, __version__
from ._region import Region, Remote
from ._world import World

__all__ = [
    "Blocks",
    "CancelledError",
    "Channel",
    "ClosedError",
    "Context",
    "Endpoint",
    "Envelope",
    "Error",
    "Explanation",
    "InvalidArgumentError",
    "Listener",
    "Message",
    "PeerEvent",
    "PeerEvents",
    "PeerId",
    "PeerLostError",
    "Region",
    "Remote",
    "Request",
    "Source",
    "TimeoutError",
    "Transfer",
    "TruncatedError",
    "World",
    "__version__",
]
