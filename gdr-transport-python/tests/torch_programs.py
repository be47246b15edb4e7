"""What the ranks of test_torch_distributed.py run. None of it imports gdr_transport."""

import contextlib
import importlib
import itertools
import multiprocessing
import os
import signal
import threading
import time
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from kit import PATIENCE, interrupted
from torch import nn
from torch.distributed import ReduceOp

LIMIT = timedelta(seconds=PATIENCE / 2)
# About 0.05 s of a GPU's clock.
CYCLES = 100_000_000
# Of elements: one that travels with the agreement of the ranks, and one that does not.
COUNTS = (3, 40_000)


def launch(path, size, device, *names):
    """Fork the ranks, so that PyTorch is imported once. They meet by a FileStore, and run each named function."""
    if device == "cpu":
        # These may start CUDA, which a fork must not follow.
        for name in ("torch._dynamo", "torch.distributed.fsdp", "torch.distributed.pipelining"):
            importlib.import_module(name)

    def main(rank):
        torch.set_num_threads(1)
        bound = {"device_id": torch.device("cuda", 0)} if device == "cuda" else {}
        dist.init_process_group("gdrt", f"file://{path}", LIMIT, size, rank, **bound)
        for name in names:
            globals()[name](rank, size, device)
        dist.destroy_process_group()

    run_forked(main, size)


def run_forked(main, size):
    ranks = [multiprocessing.get_context("fork").Process(target=main, args=[rank]) for rank in range(size)]
    for rank in ranks:
        rank.start()
    for rank in ranks:
        rank.join()
    print([rank.exitcode for rank in ranks])


def same(got, expected):
    torch.testing.assert_close(got, expected, rtol=0, atol=0, check_device=False)


def lists_and_tensors(rank, size, device):
    for count, is_strided, is_async in itertools.product(COUNTS, (False, True), (False, True)):
        each_collective(rank, torch.arange(size * size * count).view(size, size, count), device, is_strided, is_async)


def each_collective(rank, inputs, device, is_strided, is_async):
    size, last = len(inputs), len(inputs) - 1

    def placed(values):
        return torch.stack([values] * 2, -1).to(device)[..., 0] if is_strided else values.to(device, copy=True)

    def blank(values):
        return placed(torch.full_like(values, -1))

    def run(call, out, *arguments, **keywords):
        work = call(out, *arguments, **keywords, async_op=is_async)
        assert not is_async or (work.wait() and work.is_completed() and work.is_success())
        return out

    ours, rows = placed(inputs[rank]), [placed(it) for it in inputs[rank]]
    same(run(dist.all_reduce, placed(inputs[rank])), inputs.sum(0))
    same(run(dist.reduce, placed(inputs[rank]), last), inputs.sum(0) if rank == last else inputs[rank])
    same(run(dist.broadcast, placed(inputs[rank]), last), inputs[last])
    same(run(dist.all_gather, [blank(it) for it in inputs], ours), list(inputs))
    same(run(dist.all_gather_into_tensor, blank(inputs), ours), inputs)
    same(run(dist.reduce_scatter, blank(inputs[0, 0]), rows), inputs.sum(0)[rank])
    same(run(dist.reduce_scatter_tensor, blank(inputs[0, 0]), ours, ReduceOp.MIN), inputs[0, rank])
    same(run(dist.all_to_all_single, blank(inputs[0]), ours), inputs[:, rank])
    same(run(dist.all_to_all, [blank(it) for it in inputs[0]], rows), list(inputs[:, rank]))
    same(run(dist.scatter, blank(inputs[0, 0]), rows if rank == last else None, last), inputs[last, rank])
    gathered = [blank(it) for it in inputs] if rank == last else None
    run(dist.gather, ours, gathered, last)
    same(gathered, list(inputs) if rank == last else None)
    whole = blank(inputs)
    whole[rank] = ours
    same(run(dist.all_gather_into_tensor, whole, whole[rank]), inputs)

    # Rank r has, or is sent, r elements or rows.
    ragged = [inputs[it, :it] for it in range(size)]
    same(run(dist.all_gather, [blank(it) for it in ragged], placed(ragged[rank])), ragged)
    same(run(dist.reduce_scatter, blank(ragged[rank]), [placed(it) for it in ragged]), size * ragged[rank])
    expected = torch.cat([ragged[rank] + it for it in range(size)])
    splits = [rank] * size, list(range(size))
    same(run(dist.all_to_all_single, blank(expected), placed(torch.cat(ragged) + rank), *splits), expected)
    same(ours, inputs[rank])
    run(dist.barrier, None)


def ops_and_dtypes(rank, size, device):
    inputs = torch.tensor([[1, 2, 0, 1], [3, 2, 0, 0], [2, 1, 0, 1], [2, 3, 0, 2]])[:size]
    plain = {ReduceOp.SUM: torch.sum, ReduceOp.PRODUCT: torch.prod, ReduceOp.MIN: torch.amin, ReduceOp.MAX: torch.amax}
    floats = [torch.float16, torch.bfloat16, torch.float32, torch.float64]
    cases = [(op, it, plain[op](inputs, 0)) for op in plain for it in [*floats, torch.bool, torch.int8, torch.int32]]
    cases += [(ReduceOp.AVG, it, inputs.sum(0) / size) for it in [*floats, torch.complex64]]
    cases += [(dist._make_nccl_premul_sum(0.25), torch.float32, inputs.sum(0) / 4)]
    for (op, dtype, expected), repeats in itertools.product(cases, COUNTS):
        ours = inputs[rank].repeat(repeats).to(device, dtype)
        dist.all_reduce(ours, op)
        same(ours, expected.repeat(repeats).to(dtype))
    for ours in (torch.tensor(1.0, device=device), torch.ones(0, device=device), torch.ones(2, 3, device=device).t()):
        dist.all_reduce(ours.requires_grad_())
        same(ours.detach(), torch.full_like(ours, size))
    with torch.inference_mode():
        parts = [torch.zeros(2, 2, device=device).t() for _ in range(size)]
        dist.all_gather(parts, torch.ones(2, 2, device=device), async_op=True).get_future().wait()
    assert all(part.all() for part in parts)


def objects_and_groups(rank, size, device):
    everyone, box = [None] * size, [{"from": rank}]
    dist.all_gather_object(everyone, "x" * rank)
    dist.broadcast_object_list(box, 1)
    assert (everyone, box) == (["x" * it for it in range(size)], [{"from": 1}])
    dist.gather_object(rank, everyone if rank == 0 else None)
    dist.scatter_object_list(box, everyone)
    assert box == [rank]

    halves = [dist.new_group(list(range(parity, size, 2)), group_desc="half") for parity in (0, 1)]
    half, ours = halves[rank % 2], torch.tensor([rank], device=device)
    assert (half.rank(), half.size(), half.name(), half.group_desc) == (rank // 2, size // 2, "gdrt", "half")
    half.allreduce(ours, ReduceOp.SUM).wait()
    assert ours.item() == sum(range(rank % 2, size, 2))
    dist.destroy_process_group(half)
    with pytest.raises(RuntimeError, match="destroyed"):
        half.barrier()


def functional(rank, size, device):
    from torch.distributed import _functional_collectives as collectives
    from torch.distributed.tensor import Shard, distribute_tensor, init_device_mesh

    inputs, group = torch.arange(size * size * 1.0, device=device).view(size, size), dist.group.WORLD
    same(collectives.all_reduce(inputs[rank], "avg", group) + 0, inputs.mean(0))
    same(collectives.all_gather_tensor(inputs[rank], 0, group) + 0, inputs.flatten())
    same(collectives.reduce_scatter_tensor(inputs[rank], "sum", 0, group) + 0, inputs.sum(0)[rank : rank + 1])
    same(collectives.all_to_all_single(inputs[rank], None, None, group) + 0, inputs[:, rank])
    same(collectives.broadcast(inputs[rank], 1, group) + 0, inputs[1])
    same([it + 0 for it in collectives.all_reduce_coalesced(list(inputs), "sum", group)], list(size * inputs))
    unwaited = collectives.all_reduce(inputs[rank], "sum", group)
    dist.all_reduce(unwaited)
    same(unwaited + 0, size * inputs.sum(0))
    with dist._coalescing_manager():
        for row in (rows := inputs.clone()):
            dist.all_reduce(row)
    same(rows, size * inputs)
    mesh = init_device_mesh(device, (2, size // 2))
    sharded = distribute_tensor(inputs, mesh, [Shard(0), Shard(1)])
    same((sharded @ sharded).full_tensor(), inputs @ inputs)


def futures(rank, size, device):
    # Rank 1 joins the collectives only once rank 0 has gone on from its calls.
    first, second, signal_ = (torch.ones(COUNTS[1], device=device) for _ in range(3))
    if rank == 1:
        dist.recv(signal_, 0)
    work = dist.all_reduce(first, async_op=True)

    def reduce_again(future):
        # DDP's PowerSGD hook waits for a collective in a callback.
        return dist.all_reduce(future.value()[0].add_(1), async_op=True).get_future().wait()[0]

    if rank == 1:
        work.wait()
    chained = work.get_future().then(reduce_again)
    later, result = dist.all_reduce(second, async_op=True), second.detach()
    second.data = torch.zeros(1, device=device)
    if rank == 0:
        with pytest.raises(RuntimeError, match="goes on"):
            work.wait(timedelta(milliseconds=10))
        assert (work.is_completed(), chained.done()) == (False, False)
        dist.send(signal_, 1)
    dist.barrier()
    assert later.is_completed()
    assert (chained.wait() == (size + 1) * size).all()
    assert (result == size).all()


def reused_options(rank, size, device):
    options, signal_ = dist.AllreduceOptions(), torch.ones(1)
    tensors = [torch.ones(3, device=device) for _ in range(2)]
    # The other ranks hold up the first collective, so that the second is still queued when its options change.
    if rank > 0:
        dist.recv(signal_, 0)
    works = [dist.group.WORLD.allreduce([it], options) for it in tensors]
    options.reduceOp = ReduceOp.MAX
    for peer in range(1, size if rank == 0 else 0):
        dist.send(signal_, peer)
    for work in works:
        work.wait()
    assert all((it == size).all() for it in tensors)


def point_to_point(rank, size, device):
    after, before = (rank + 1) % size, (rank - 1) % size
    for count, order in itertools.product(COUNTS, itertools.permutations(range(3))):
        ours, grid = torch.arange(count, device=device) + rank, torch.zeros(count, 2, dtype=int, device=device)
        batch = [
            [dist.P2POp(dist.irecv, grid[:, 0], before, tag=1)],
            [dist.P2POp(dist.irecv, grid[:, 1], after, tag=-2)],
            [dist.P2POp(dist.isend, ours, before, tag=-2), dist.P2POp(dist.isend, 2 * ours, after, tag=1)],
        ]
        for work in dist.batch_isend_irecv([it for place in order for it in batch[place]]):
            work.wait()
        same(grid, torch.stack([2 * (ours - rank + before), ours - rank + after], 1))

    other, ours = dist.new_group(), torch.tensor([rank], device=device)
    if rank > 0:
        dist.send(-ours, 0, group=other, tag=5)
        dist.send(ours, 0, tag=5)
    else:
        assert {(dist.recv(ours, tag=5), ours.item()) for _ in range(1, size)} == {(it, it) for it in range(1, size)}
        assert [dist.irecv(ours, it, other, 5).get_future().wait()[0].item() for it in range(1, size)] == [
            -it for it in range(1, size)
        ]

    # A receive goes on although its handle is dropped.
    dropped = torch.zeros(COUNTS[1], device=device)
    dist.irecv(dropped, before)
    dist.barrier()
    dist.send(torch.ones_like(dropped), after)
    deadline = time.monotonic() + PATIENCE / 4
    while not dropped.all():
        assert time.monotonic() < deadline


def streams(rank, size, device):
    """Operations follow the current stream, and frees and first launches go on while they wait for a peer."""
    if device != "cuda":
        return
    stream = torch.cuda.Stream()
    for count, is_async in itertools.product((4, 1 << 20, 12 << 20), (False, True)):
        ours, before = torch.zeros(count, device=device), torch.zeros(count, device=device)
        # The first round loads kernels and maps memory, which wait for the GPU and so could hide a race.
        for value, cycles in ((1, 1), (2, CYCLES)):
            torch.cuda.synchronize()
            with torch.cuda.stream(stream):
                torch.cuda._sleep(cycles if rank == 0 else 1)
                work = dist.all_reduce(ours.fill_(value), async_op=is_async)
            if is_async:
                before = (
                    work.get_future().then(lambda it: (torch.cuda._sleep(CYCLES // 10), it.value()[0] + 0)[1]).wait()
                )
            assert ((before if is_async else ours) == value * size).all()

    ours, theirs = torch.ones(1 << 20, device=device), torch.zeros(1 << 20, device=device)
    if rank == 0:
        waiting = [dist.all_reduce(ours, async_op=True), dist.irecv(theirs, 1)]
        torch.empty(1 << 28, device=device)
        torch.cuda.empty_cache()
        torch.ones(3, device=device).cumprod(0).atan().sort()
        torch.cuda.synchronize()
        dist.send(theirs.new_ones(1 << 20), 1)
        for work in waiting:
            work.wait()
    else:
        if rank == 1:
            dist.recv(theirs, 0)
            dist.send(theirs, 0)
        dist.all_reduce(ours)
    assert (ours == size).all()
    assert rank > 1 or theirs.all()

    assert dist.group.WORLD.world.counters()["received.cuda-ipc.bytes"] > 0


def capture(rank, size, device):
    ours = torch.ones(4, device=device)
    calls = [
        lambda: dist.all_reduce(ours, async_op=True),
        lambda: dist.all_reduce(ours),
        lambda: dist.isend(ours, 1 - rank),
        lambda: dist.irecv(ours, 1 - rank),
    ]
    for call in calls:
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.stream(torch.cuda.Stream()):
            graph.capture_begin()
            ours.add_(1)
            with pytest.raises(NotImplementedError, match="CUDA graph"):
                call()
            with contextlib.suppress(RuntimeError):
                graph.capture_end()
    ours = torch.ones(4)
    dist.all_reduce(ours)
    assert (ours == size).all()


def mistakes(rank, size, device):
    def ones(count=4, **keywords):
        return torch.ones(count, device=device, **keywords)

    def wrong(is_async):
        yield "20 bytes", lambda: dist.all_reduce(ones(5), async_op=is_async)
        yield "i32", lambda: dist.all_reduce(ones(dtype=torch.int32), async_op=is_async)
        yield "max", lambda: dist.all_reduce(ones(), ReduceOp.MAX, async_op=is_async)
        yield "broadcast", lambda: dist.broadcast(ones(), 0, async_op=is_async)
        yield "no ReduceOp.BXOR", lambda: dist.all_reduce(ones(), ReduceOp.BXOR, async_op=is_async)
        yield "a sparse tensor", lambda: dist.all_reduce(ones().to_sparse(), async_op=is_async)
        yield "one tensor", lambda: dist.group.WORLD.allreduce([ones(), ones()])
        yield "16 to 64 bits", lambda: dist.all_reduce(ones().to(torch.float8_e5m2), async_op=is_async)
        yield "has 1 tensors", lambda: dist.all_gather([ones()], ones(), async_op=is_async)
        yield "do not split", lambda: dist.all_to_all_single(ones(5), ones(5), async_op=is_async)

    for text, mistake in (*wrong(is_async=False), *wrong(is_async=True)):
        ours = ones()
        with pytest.raises((RuntimeError, ValueError), match=text if rank == 1 else "rank 1"):
            (mistake() if rank == 1 else dist.all_reduce(ours, async_op=True).get_future()).wait()
        dist.all_reduce(ours)
        assert (ours == size).all()
    with pytest.raises(dist.DistBackendError, match="root of reduce"):
        dist.reduce(ones(), rank)
    with pytest.raises(dist.DistBackendError, match="number of coalesced tensors"):
        dist.group.WORLD.allreduce_coalesced([ones() for _ in range(1 + (rank == 1))]).wait()
    parts = [ones(1 + (it == rank)) for it in range(size)]
    with pytest.raises(dist.DistBackendError, match="lengths of the parts"):
        dist.reduce_scatter(ones(2), parts)
    for count, text in ((3, "12 bytes for a tensor of 16"), (5, "20")):
        if rank == 0:
            dist.send(ones(count), 1)
        elif rank == 1:
            with pytest.raises(dist.DistBackendError, match=text):
                dist.recv(ones(), 0)


def time_outs(rank, _size, device):
    ours = torch.ones(COUNTS[1], device=device)
    calls = [
        lambda group: dist.all_reduce(ours, group=group),
        lambda group: dist.all_reduce(ours, group=group, async_op=True).get_future().wait(),
        dist.barrier,
        lambda group: dist.recv(ours, group=group),
        lambda group: dist.send(ours, 1, group),
    ]
    for call in calls:
        group = dist.new_group()
        group.set_timeout(timedelta(milliseconds=50))
        if rank == 0:
            with pytest.raises(RuntimeError, match="time-out"):
                call(group)
        dist.barrier()
        dist.destroy_process_group(group)

    def behind_another(group):
        dist.all_reduce(ours.clone(), group=group, async_op=True)
        # The group's thread takes the first meanwhile.
        time.sleep(0.02)
        calls[0](group)

    for call in calls[0], lambda group: dist.all_reduce(ours, group=group, async_op=True).wait(), behind_another:
        group = dist.new_group()
        if rank == 0:
            with interrupted(0.3 if call is behind_another else 0.05):
                call(group)
            # Ctrl-C in the wait for an asynchronous collective may leave it running.
            if call not in (calls[0], behind_another):
                group.abort()
        else:
            dist.recv(ours, 0)
            with pytest.raises(dist.DistBackendError, match="rank 0 has aborted"):
                call(group)
        if rank == 0:
            dist.send(ours, 1)
    if rank == 0:
        with pytest.raises(dist.DistStoreError, match=r"ranks \[1\] have not joined"):
            dist.new_group(timeout=timedelta(milliseconds=50))
    dist.barrier()


def death(rank, size, device):
    model, other = nn.parallel.DistributedDataParallel(nn.Linear(4, 4).to(device)), dist.new_group()
    loss, ours = model(torch.ones(4, device=device)).sum(), torch.ones(COUNTS[1], device=device)
    receive = dist.irecv(ours.clone(), size - 1) if rank < size - 1 else None
    dist.all_reduce(ours, group=other)
    dist.barrier()
    if rank == size - 1:
        threading.Timer(0.2, os.kill, [os.getpid(), signal.SIGKILL]).start()
        time.sleep(PATIENCE)
    for call in (loss.backward, lambda: dist.all_reduce(ours, group=other), receive.wait):
        with pytest.raises(RuntimeError, match=f"rank {size - 1} has (died|failed)"):
            call()


def make_model(device):
    torch.manual_seed(0)
    layers = [nn.Sequential(nn.Linear(160, 160), nn.Tanh()) for _ in range(4)]
    return nn.Sequential(*layers).to(device), torch.randn(16, 160).to(device), torch.randn(16, 160).to(device) / 2


def train(model, step):
    """Return the loss of each of five steps."""
    optimizer, losses = torch.optim.SGD(model.parameters(), lr=4.0, momentum=0.5), []
    for _ in range(5):
        optimizer.zero_grad()
        losses.append(step())
        optimizer.step()
    return torch.stack(losses)


def train_on(model, inputs, targets):
    def step():
        loss = nn.functional.mse_loss(model(inputs), targets)
        loss.backward()
        return loss.detach()

    return train(model, step)


def check_losses(losses, device):
    expected = train_on(*make_model(device))
    assert expected[-1] < 0.9 * expected[0]
    torch.testing.assert_close(losses, expected, rtol=1e-5, atol=0)


def check_data_parallel(rank, size, device, wrap):
    model, inputs, targets = make_model(device)
    losses = train_on(wrap(model), inputs.chunk(size)[rank], targets.chunk(size)[rank])
    dist.all_reduce(losses, ReduceOp.AVG)
    check_losses(losses, device)


def ddp(rank, size, device):
    from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook

    def wrap(model, hook=None, **options):
        # DDP starts every rank from the weights of rank 0.
        model[0][0].bias.data += rank
        model = nn.parallel.DistributedDataParallel(model, bucket_cap_mb=0.1, **options)
        if hook:
            model.register_comm_hook(None, hook)
        return model

    with torch.cuda.stream(torch.cuda.Stream()) if device == "cuda" else contextlib.nullcontext():
        check_data_parallel(rank, size, device, wrap)
        check_data_parallel(rank, size, device, lambda it: wrap(it, allreduce_hook, find_unused_parameters=True))


def fsdp2(rank, size, device):
    from torch.distributed.fsdp import fully_shard
    from torch.distributed.tensor import init_device_mesh

    def wrap(model, mesh):
        for module in (*model, model):
            fully_shard(module, mesh=mesh)
        return model

    for shape, names in (((size,), None), ((size // 2, 2), ("replicate", "shard"))):
        mesh = init_device_mesh(device, shape, mesh_dim_names=names)
        check_data_parallel(rank, size, device, lambda model, mesh=mesh: wrap(model, mesh))


def pipeline(rank, size, device):
    from torch.distributed.pipelining import PipelineStage, Schedule1F1B, ScheduleGPipe

    for kind in (Schedule1F1B, ScheduleGPipe):
        model, inputs, targets = make_model(device)
        part = model[4 // size * rank : 4 // size * (rank + 1)]
        schedule = kind(PipelineStage(part, rank, size, torch.device(device)), 4, nn.functional.mse_loss)

        def step(schedule=schedule, inputs=inputs, targets=targets):
            losses = []
            schedule.step(*[inputs] * (rank == 0), target=targets if rank == size - 1 else None, losses=losses)
            return torch.stack(losses or [targets.new_zeros(())]).mean().detach()

        losses = train(part, step)
        dist.broadcast(losses, size - 1)
        check_losses(losses, device)


def exit_from_multiprocessing(path):
    """Leave a collective queued in a child, whose exit does not begin with atexit."""

    def main(rank):
        dist.init_process_group("gdrt", f"file://{path}", LIMIT, 2, rank)
        first, second = (torch.full((COUNTS[1],), rank + 1) for _ in range(2))
        time.sleep(0.5 * rank)
        for ours in (first, second):
            dist.broadcast(ours, 0, async_op=rank == 0)
        assert (second == 1).all()

    run_forked(main, 2)


def restart_and_exit(path, rank, device):
    """Use one store for two groups in turn, and exit with a collective queued and no destroy_process_group."""
    store = dist.FileStore(path)
    for _ in range(2):
        with contextlib.suppress(AssertionError, ValueError):
            dist.destroy_process_group()
        time.sleep(0.1 * rank)
        dist.init_process_group("gdrt", store=store, rank=rank, world_size=2, timeout=LIMIT)
    ours = torch.full((COUNTS[1],), rank + 1, device=device)
    if rank == 0:
        dist.broadcast(ours, 0, async_op=True)
    else:
        time.sleep(0.5)
        dist.broadcast(ours, 0)
        print(ours.unique().item())
