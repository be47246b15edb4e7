"""The ranks of a job."""

from __future__ import annotations

from typing import TYPE_CHECKING

from . import _native
from ._asyncio import outcome
from ._collectives import Collectives
from ._context import Context
from ._endpoint import Endpoint
from ._errors import invalid

if TYPE_CHECKING:
    from collections.abc import Callable, Sequence


class World(Collectives):
    """The ranks of a job, numbered from 0, with an endpoint for each and collectives. `World.join` makes one."""

    def __init__(self, native: _native.World, context: Context) -> None:
        self._native = native
        self._endpoints: dict[int, Endpoint] = {}
        rank, size, local_rank, launcher = native.describe()
        self.context = context
        """The context that the endpoints belong to."""
        self.rank = rank
        """This process's number."""
        self.size = size
        """How many ranks there are."""
        self.local_rank = local_rank
        """How many lower ranks are on this host. Use it to choose a GPU."""
        self.launcher = launcher
        """How the ranks found each other: "root", "torchrun", "pmix", "pmi-1", "callback" or "none"."""

    @classmethod
    def join(cls, context: Context | None = None) -> World:
        """Join the job that gdrt run, torchrun, mpirun or srun has started. It returns once every rank has called it.

        With no launcher the process is rank 0 of 1. After Ctrl-C, the next call goes on with the same join.
        """
        if context is None and (interrupted := _native.World.interrupted()):
            context = Context.__new__(Context)
            context._native = interrupted
        context = context or Context()
        return cls(_native.World.join(context._native), context)

    @classmethod
    def with_all_gather(
        cls, rank: int, size: int, all_gather: Callable[[bytes], Sequence[bytes]], context: Context | None = None
    ) -> World:
        """Join a job through a collective of your own, such as mpi4py's `comm.allgather`.

        `all_gather` is called once with this rank's bytes, which hold a secret, and returns every rank's in order.
        """
        context = context or Context()
        return cls(_native.World.with_all_gather(context._native, rank, size, all_gather), context)

    def endpoint(self, rank: int) -> Endpoint:
        """Return the endpoint for `rank`, which may be this one. The first call connects; the other need not call."""
        return self._endpoints.get(rank) or self._keep(rank, self._connect(rank).wait())

    async def endpoint_async(self, rank: int) -> Endpoint:
        """Do what `endpoint` does. A connection that is made despite a cancel stays for the next call."""
        return self._endpoints.get(rank) or self._keep(rank, await outcome(self._connect(rank)))

    def _connect(self, rank: int) -> _native.Operation[_native.Party]:
        if not 0 <= rank < self.size:
            raise invalid(f"there is no rank {rank} in a job of {self.size}")
        return self._native.endpoint(rank)

    def _keep(self, rank: int, party: _native.Party) -> Endpoint:
        return self._endpoints.setdefault(rank, Endpoint(party, self.context))

    def rank_of(self, peer: _native.PeerId) -> int | None:
        """Return the rank of the peer that a transfer, an envelope or an error names, if it is of this world."""
        return self._native.rank_of(peer)

    def split(self, color: int, key: int = 0, *, timeout: float | None = None) -> World:
        """Return a world of the ranks that give the same `color`, numbered in order of `key`. Every rank calls it."""
        return World(_native.split(self._native, color, key, timeout), self.context)

    def barrier(self, *, timeout: float | None = None) -> None:
        """Wait until every rank has called it. It fails if one has left or died, and does not wait for transfers.

        After Ctrl-C, the next call goes on with the same barrier. With a `timeout` it ends as other collectives do.
        """
        if timeout is None:
            self._native.barrier().wait()
        else:
            _native.barrier(self._native, timeout)

    async def barrier_async(self) -> None:
        """Do what `barrier` does. After a cancel, the next call goes on with the same barrier."""
        await outcome(self._native.barrier())

    def __repr__(self) -> str:
        return f"<World: rank {self.rank} of {self.size}, by {self.launcher}>"
