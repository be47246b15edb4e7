"""PyTorch's collectives in terms of a world's. Each runs on the current stream, and blocks.

A check or a copy that comes before a world's call is guarded by `_refusing`, so that its failure reaches every rank.
"""

from __future__ import annotations

import array
import math
from typing import TYPE_CHECKING

import torch
from torch.distributed import DistBackendError, ReduceOp

if TYPE_CHECKING:
    from collections.abc import Callable

    from torch import Tensor

    from gdr_transport import World
    from gdr_transport._collectives import Op

_SUM = ReduceOp.SUM
_OTHER_OPS: dict[object, Op] = {
    ReduceOp.PRODUCT: "product",
    ReduceOp.MIN: "min",
    ReduceOp.MAX: "max",
    ReduceOp.AVG: "average",
}


def plain(tensor: Tensor) -> Tensor:
    """Return the tensor itself, or the one that the result of a functional collective stands for."""
    return tensor if type(tensor) is torch.Tensor or not hasattr(tensor, "trigger_wait") else tensor.trigger_wait()


def coalesced(collective: Callable[..., None]) -> Callable[..., None]:
    """Return a collective on a list that first checks its length, since a spare item would meet a peer's next call."""

    def checked(world: World, timeout: float, items: list[object], *others: object) -> None:
        _agree(world, timeout, "the number of coalesced tensors", [len(items)])
        collective(world, timeout, items, *others)

    return checked


def all_reduce(world: World, timeout: float, tensors: list[Tensor], op: ReduceOp) -> None:
    for tensor in map(plain, tensors):
        source, name = _reduction(world, timeout, tensor, op)
        world.all_reduce(source, name, out=tensor, timeout=timeout)


def all_reduce_one(world: World, timeout: float, tensors: list[Tensor], op: ReduceOp) -> None:
    # Other backends would reduce across the list too.
    if len(tensors) != 1:
        with world._refusing(timeout):
            only(tensors)
    all_reduce(world, timeout, tensors, op)


def reduce(world: World, timeout: float, tensors: list[Tensor], op: ReduceOp, root: int) -> None:
    with world._refusing(timeout):
        _check_root(world, root)
        tensor = only(tensors)
        out = tensor if world.rank == root else tensor.new_empty(tensor.shape)
    source, name = _reduction(world, timeout, tensor, op)
    _agree(world, timeout, "the root of reduce", [root])
    world.all_reduce(source, name, out=out, timeout=timeout)


def reduce_scatter_tensors(
    world: World, timeout: float, outs: list[Tensor], inputs: list[Tensor], op: ReduceOp
) -> None:
    for out, tensor in _pairs(world, timeout, outs, inputs):
        source, name = _reduction(world, timeout, plain(tensor), op)
        world.reduce_scatter(source, plain(out), name, timeout=timeout)


def reduce_scatter(world: World, timeout: float, outs: list[Tensor], inputs: list[list[Tensor]], op: ReduceOp) -> None:
    with world._refusing(timeout):
        out, parts = only(outs), _one_for_each(world, only(inputs))
        whole, counts = _joined(parts, out), _counts(parts)
        _check_own_part(counts[world.rank], out)
    if len(set(counts)) == 1:
        reduce_scatter_tensors(world, timeout, [out], [whole], op)
    else:
        _agree(world, timeout, "the lengths of the parts of reduce_scatter", counts)
        all_reduce(world, timeout, [whole], op)
        _spread(whole.split(counts)[world.rank], [out])


def broadcast(world: World, timeout: float, tensors: list[Tensor], root: int) -> None:
    with world._refusing(timeout):
        tensor = only(tensors)
    world.broadcast(tensor, root, timeout=timeout)


def all_gather_tensors(world: World, timeout: float, outs: list[Tensor], inputs: list[Tensor]) -> None:
    for out, tensor in _pairs(world, timeout, outs, inputs):
        world.all_gather(plain(tensor), plain(out), timeout=timeout)


def all_gather(world: World, timeout: float, outs: list[list[Tensor]], inputs: list[Tensor]) -> None:
    for parts, tensor in _pairs(world, timeout, outs, [plain(it) for it in inputs]):
        with world._refusing(timeout):
            counts = _counts(_one_for_each(world, parts))
            _check_own_part(counts[world.rank], tensor)
            whole = _room_for(parts, tensor)
            copies = None if len(set(counts)) == 1 else _joined([tensor] * world.size, tensor)
        if copies is None:
            world.all_gather(tensor, whole, timeout=timeout)
        else:
            world.all_to_all(copies, whole, sent=[tensor.numel()] * world.size, received=counts, timeout=timeout)
        _spread(whole, parts)


def gather(world: World, timeout: float, outs: list[list[Tensor]], inputs: list[Tensor], root: int) -> None:
    with world._refusing(timeout):
        _check_root(world, root)
        tensor = only(inputs)
        parts = _one_for_each(world, only(outs)) if world.rank == root else []
        whole = _room_for(parts, tensor)
    sent, received = _only_at(world, root, tensor), _counts(parts) or [0] * world.size
    world.all_to_all(tensor, whole, sent=sent, received=received, timeout=timeout)
    _spread(whole, parts)


def scatter(world: World, timeout: float, outs: list[Tensor], inputs: list[list[Tensor]], root: int) -> None:
    with world._refusing(timeout):
        _check_root(world, root)
        out = only(outs)
        parts = _one_for_each(world, only(inputs)) if world.rank == root else []
        whole = _joined(parts, out)
    sent, received = _counts(parts) or [0] * world.size, _only_at(world, root, out)
    world.all_to_all(whole, out, sent=sent, received=received, timeout=timeout)


def all_to_all(world: World, timeout: float, outs: list[Tensor], inputs: list[Tensor]) -> None:
    with world._refusing(timeout):
        like = _one_for_each(world, outs)[0]
        source, whole = _joined(_one_for_each(world, inputs), like), _room_for(outs, like)
    world.all_to_all(source, whole, sent=_counts(inputs), received=_counts(outs), timeout=timeout)
    _spread(whole, outs)


def all_to_all_single(world: World, timeout: float, out: Tensor, tensor: Tensor, rows: list[list[int]]) -> None:
    """`rows` has the split sizes of the output and of the input.

    It is an uneven exchange even without them, since only some of the ranks may have given theirs.
    """
    with world._refusing(timeout):
        received, sent = (_counts_of_rows(world, *it) for it in zip((out, tensor), rows, strict=True))
    world.all_to_all(plain(tensor), plain(out), sent=sent, received=received, timeout=timeout)


def barrier(world: World, timeout: float, device: torch.device | None) -> None:
    if device is not None:
        torch.cuda.current_stream(device).synchronize()
    world.barrier(timeout=timeout)


def _agree(world: World, timeout: float, what: str, numbers: list[int]) -> None:
    """Fail on every rank unless all have these numbers. It is for arguments that the world's own call is not told."""
    ours = array.array("q", numbers)
    table = world.all_gather(ours, ours * world.size, timeout=timeout).tolist()
    rows = [table[at : at + len(ours)] for at in range(0, len(table), len(ours))]
    for rank, row in enumerate(rows):
        if row != rows[0]:
            raise DistBackendError(f"gdrt: the ranks disagree on {what}: rank 0 has {rows[0]}, and rank {rank} {row}")


def _reduction(world: World, timeout: float, tensor: Tensor, op: ReduceOp) -> tuple[Tensor, Op]:
    """Return what to reduce, and how."""
    # The comparison takes a sixth of the time of a look-up.
    name: Op | None = "sum" if op == _SUM else _OTHER_OPS.get(op.op)
    if name and not tensor.is_sparse:
        return tensor, name
    with world._refusing(timeout):
        if tensor.is_sparse:
            raise NotImplementedError("gdrt cannot reduce a sparse tensor; use to_dense(), or a group of Gloo's")
        if op.op != ReduceOp.PREMUL_SUM:
            raise NotImplementedError(f"gdrt has no ReduceOp.{op.op.name}; use all_gather, or a group of Gloo's")
        _, factor = op.__getstate__()
        return tensor.detach() * factor, "sum"


def _pairs(world: World, timeout: float, outs: list[Tensor], inputs: list[Tensor]) -> list[tuple[Tensor, Tensor]]:
    if len(outs) != len(inputs):
        with world._refusing(timeout):
            raise ValueError(f"gdrt: there are {len(outs)} outputs for {len(inputs)} inputs")
    return list(zip(outs, inputs, strict=True))


def only(items: list[Tensor]) -> Tensor:
    if len(items) != 1:
        raise NotImplementedError(f"gdrt takes one tensor for each rank, and not {len(items)}")
    return plain(items[0])


def _one_for_each(world: World, parts: list[Tensor]) -> list[Tensor]:
    if len(parts) != world.size:
        raise ValueError(f"gdrt: the list has {len(parts)} tensors, but the group has {world.size} ranks")
    return parts


def _check_root(world: World, root: int) -> None:
    if not 0 <= root < world.size:
        raise ValueError(f"gdrt: there is no rank {root} in a group of {world.size}")


def _check_own_part(count: int, tensor: Tensor) -> None:
    if count != tensor.numel():
        raise ValueError(f"gdrt: this rank's tensor has {tensor.numel()} elements, but its place in the list {count}")


def _check_dtypes(parts: list[Tensor], like: Tensor) -> None:
    if others := {part.dtype for part in parts} - {like.dtype}:
        raise ValueError(f"gdrt: the tensors have both {like.dtype} and {others.pop()}")


def _counts(parts: list[Tensor]) -> list[int]:
    return [part.numel() for part in parts]


def _only_at(world: World, root: int, tensor: Tensor) -> list[int]:
    return [tensor.numel() if rank == root else 0 for rank in range(world.size)]


def _counts_of_rows(world: World, tensor: Tensor, rows: list[int]) -> list[int]:
    length = tensor.shape[0] if tensor.dim() else 1
    if not rows and length % world.size == 0:
        rows = [length // world.size] * world.size
    if sum(rows) != length:
        raise ValueError(f"gdrt: {length} rows do not split into {rows or f'{world.size} equal parts'}")
    return [count * math.prod(tensor.shape[1:]) for count in rows]


def _joined(parts: list[Tensor], like: Tensor) -> Tensor:
    _check_dtypes(parts, like)
    return torch.cat([plain(part).detach().reshape(-1) for part in parts]) if parts else plain(like).new_empty(0)


def _room_for(parts: list[Tensor], like: Tensor) -> Tensor:
    _check_dtypes(parts, like)
    return plain(like).new_empty(sum(_counts(parts)))


def _spread(whole: Tensor, parts: list[Tensor]) -> None:
    if parts:
        for part, values in zip(parts, whole.split(_counts(parts)), strict=True):
            # Autograd knows nothing of a collective.
            plain(part).data.copy_(values.view(part.shape))
