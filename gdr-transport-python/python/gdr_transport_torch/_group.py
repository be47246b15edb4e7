"""The process group: PyTorch's methods, by the names and with the arguments that its Python and C++ callers use."""

from __future__ import annotations

import logging
import os
from typing import TYPE_CHECKING, Any, NoReturn

import torch
import torch.distributed as dist
from torch._C import _distributed_c10d as c10d

import gdr_transport as gdrt
from gdr_transport._process import before_exit

from . import _collectives as collectives
from ._collectives import coalesced
from ._joining import join
from ._queue import Queue, translated
from ._work import Finished, Queued, Receive, Transfer, seconds

if TYPE_CHECKING:
    from collections.abc import Callable
    from datetime import timedelta

    from torch import Tensor

# How long an exit waits for collectives that nobody has waited for. It is what unfinished sends get.
_EXIT_PATIENCE = 5.0
_TAG_BITS = (1 << 64) - 1
# What a collective gives that was not asynchronous. NCCL gives no handle then, so nobody asks it for tensors.
_FINISHED = Finished([])
_open: set[Group] = set()


class Group(dist.ProcessGroup):
    """A process group whose ranks are those of a `gdr_transport.World`."""

    supports_splitting = supports_coalescing = supports_shrinking = supports_time_estimate = False
    _device_types = (torch.device("cpu"), torch.device("cuda"))

    def __init__(self, store: dist.Store, rank: int, size: int, timeout: timedelta) -> None:
        super().__init__(rank, size)
        self._store, self._name, self._description = store, "", ""
        self.set_timeout(timeout)
        try:
            self.world = join(store, rank, size, self._timeout)
            """Its `counters()`, and those of its `context`, tell which paths the collectives and the sends took."""
        except gdrt.Error as error:
            raise translated(error) from error
        self._queue = Queue(self.world)
        self._unattended: list[gdrt.Request] = []
        _open.add(self)

    def allreduce(self, tensors: list[Tensor] | Tensor, opts: Any = None) -> Finished:
        if type(opts) is not c10d.AllreduceOptions:
            opts = _options(c10d.AllreduceOptions, "reduceOp", opts)
        tensors = tensors if isinstance(tensors, list) else [tensors]
        return self._start(collectives.all_reduce_one, opts, tensors, tensors, opts.reduceOp)

    def allreduce_coalesced(self, tensors: list[Tensor], opts: Any = None) -> Finished:
        return self._start(coalesced(collectives.all_reduce), opts, tensors, tensors, _op(opts))

    def reduce(self, tensors: list[Tensor], opts: Any) -> Finished:
        return self._start(collectives.reduce, opts, tensors, tensors, opts.reduceOp, opts.rootRank)

    def broadcast(self, tensors: list[Tensor] | Tensor, opts: Any = None) -> Finished:
        opts = _options(c10d.BroadcastOptions, "rootRank", opts)
        tensors = tensors if isinstance(tensors, list) else [tensors]
        return self._start(collectives.broadcast, opts, tensors, tensors, opts.rootRank)

    def allgather(self, outs: list[Any], inputs: list[Tensor] | Tensor, opts: Any = None) -> Finished:
        outs, inputs = (outs, inputs) if isinstance(inputs, list) else ([outs], [inputs])
        return self._start(collectives.all_gather, opts, _flat(outs), outs, inputs)

    def allgather_coalesced(self, outs: list[list[Tensor]], inputs: list[Tensor], opts: Any = None) -> Finished:
        by_input = [list(parts) for parts in zip(*outs, strict=True)]
        return self._start(coalesced(collectives.all_gather), opts, _flat(outs), by_input, inputs)

    def _allgather_base(self, out: Tensor, tensor: Tensor, opts: Any = None) -> Finished:
        return self._start(collectives.all_gather_tensors, opts, [out], [out], [tensor])

    def allgather_into_tensor_coalesced(self, outs: list[Tensor], inputs: list[Tensor], opts: Any = None) -> Finished:
        return self._start(coalesced(collectives.all_gather_tensors), opts, outs, outs, inputs)

    def reduce_scatter(self, outs: list[Tensor], inputs: list[list[Tensor]], opts: Any = None) -> Finished:
        return self._start(collectives.reduce_scatter, opts, outs, outs, inputs, _op(opts))

    def _reduce_scatter_base(self, out: Tensor, tensor: Tensor, opts: Any = None) -> Finished:
        return self._start(collectives.reduce_scatter_tensors, opts, [out], [out], [tensor], _op(opts))

    def reduce_scatter_tensor_coalesced(self, outs: list[Tensor], inputs: list[Tensor], opts: Any = None) -> Finished:
        return self._start(coalesced(collectives.reduce_scatter_tensors), opts, outs, outs, inputs, _op(opts))

    def gather(self, outs: list[list[Tensor]], inputs: list[Tensor], opts: Any) -> Finished:
        return self._start(collectives.gather, opts, _flat(outs), outs, inputs, opts.rootRank)

    def scatter(self, outs: list[Tensor], inputs: list[list[Tensor]], opts: Any) -> Finished:
        return self._start(collectives.scatter, opts, outs, outs, inputs, opts.rootRank)

    def alltoall(self, outs: list[Tensor], inputs: list[Tensor], opts: Any = None) -> Finished:
        return self._start(collectives.all_to_all, opts, outs, outs, inputs)

    def alltoall_base(
        self, out: Tensor, tensor: Tensor, out_rows: list[int], input_rows: list[int], opts: Any = None
    ) -> Finished:
        return self._start(collectives.all_to_all_single, opts, [out], out, tensor, [list(out_rows), list(input_rows)])

    def barrier(self, opts: Any = None) -> Finished:
        """As NCCL's does, it waits for the work on the current stream too."""
        device = torch.cuda.current_device() if torch.cuda.is_initialized() else None
        is_in_use = device is not None and torch._C._cuda_hasPrimaryContext(device)
        return self._start(collectives.barrier, opts, [], torch.device("cuda", device) if is_in_use else None)

    def _start(self, collective: Callable[..., None], opts: Any, results: list[Tensor], *arguments: Any) -> Finished:
        timeout = (opts is not None and seconds(opts.timeout)) or self._timeout
        if opts is None or opts.asyncOp:
            return Queued(list(results), self._queue, self._queue.submit(collective, (timeout, *arguments)))
        self._queue.run(collective, (timeout, *arguments))
        return _FINISHED

    def send(self, tensors: list[Tensor], peer: int, tag: int) -> Transfer:
        try:
            request = self.world.endpoint(peer).isend(collectives.only(tensors), tag & _TAG_BITS)
        except gdrt.Error as error:
            raise translated(error) from error
        return Transfer(tensors, request, peer, self._timeout)

    def recv(self, tensors: list[Tensor], peer: int | None, tag: int) -> Receive:
        if self._unattended:
            self._forget_finished()
        try:
            source = self.world.context.any_source() if peer is None else self.world.endpoint(peer)
            request = source.irecv(collectives.only(tensors), tag & _TAG_BITS)
        except gdrt.Error as error:
            raise translated(error) from error
        work = Receive(tensors, request, peer, self._timeout)
        work.world, work.unattended = self.world, self._unattended
        return work

    def recv_anysource(self, tensors: list[Tensor], tag: int) -> Receive:
        return self.recv(tensors, None, tag)

    def _forget_finished(self) -> None:
        # A garbage collection may add to the list meanwhile.
        for request in [it for it in self._unattended if it.done()]:
            if request in self._unattended:
                self._unattended.remove(request)

    def shutdown(self) -> None:
        """Finish the queued collectives, deliver what was sent, and leave the group."""
        self._queue.stop(None)
        self._close()

    def abort(self) -> None:
        self.world.abort()
        self.shutdown()

    def _close(self) -> None:
        _open.discard(self)
        try:
            self.world.context.close()
        except gdrt.Error as error:
            # Programs destroy their groups in `finally`, where this would hide the first error.
            logging.getLogger("gdr_transport").error("%s", error)  # noqa: TRY400
        self._unattended.clear()

    def set_timeout(self, timeout: timedelta) -> None:
        self._timeout = seconds(timeout) or float("inf")

    def get_group_store(self) -> dist.Store:
        return self._store

    def _get_backend(self, _device: torch.device) -> Group:
        return self

    def supports_tensor_alloc(self, _device: torch.device) -> bool:
        return False

    def _start_coalescing(self, _device: torch.device) -> NoReturn:
        # PyTorch has marked the group by now, and would go on collecting its calls in place of making them.
        dist.distributed_c10d._world.pg_coalesce_state.pop(self, None)
        raise NotImplementedError("gdrt coalesces only collectives of one kind; give _coalescing_manager no device")

    def split_group(self, *_arguments: Any, **_keywords: Any) -> NoReturn:
        raise NotImplementedError("gdrt has no split_group; use new_group")

    # The base class keeps these in the backends that are registered with it, and this one has none.

    def getBackendName(self) -> str:  # noqa: N802
        return "gdrt"

    def _get_backend_name(self) -> str:
        return "gdrt"

    def getGroupName(self) -> str:  # noqa: N802
        return self._name

    def setGroupName(self, name: str) -> None:  # noqa: N802
        self._name = name

    def getGroupDesc(self) -> str:  # noqa: N802
        return self._description

    def setGroupDesc(self, description: str) -> None:  # noqa: N802
        self._description = description


def _options(kind: type, name: str, value: Any) -> Any:
    """Return options, for a caller that has given none, or only their main field."""
    if isinstance(value, kind):
        return value
    options = kind()
    if value is not None:
        setattr(options, name, value)
    return options


def _op(opts: Any) -> dist.ReduceOp:
    return dist.ReduceOp(dist.ReduceOp.SUM) if opts is None else opts.reduceOp


def _flat(lists: list[list[Tensor]]) -> list[Tensor]:
    return [tensor for tensors in lists for tensor in tensors]


def _stop_threads() -> None:
    for group in [it for it in list(_open) if not it._queue.stop(_EXIT_PATIENCE)]:
        logging.getLogger("gdr_transport").error("the exit aborts the unfinished collectives of group %s", group._name)
        group.world.abort()
        group._queue.stop(_EXIT_PATIENCE)


before_exit.append(_stop_threads)
os.register_at_fork(after_in_child=_open.clear)
