"""Times all-reduces, a DDP step and ping-pongs by each backend of torch.distributed, with the data checked.

    torchrun --nproc-per-node 2 torch_backends.py gdrt nccl

It prints medians in microseconds, and each backend's time as a multiple of the first one's. The backends take turns.
"""

import os
import statistics
import sys
import time
from collections.abc import Callable
from functools import partial

import torch
import torch.distributed as dist

TURNS, WARM_UPS, ROUNDS, TRIPS = 3, 3, 10, 20

Case = tuple[Callable[[], None], Callable[[], bool]]
"""One step, and the check that follows the last."""


def all_reduce(nbytes: int, group: dist.ProcessGroup) -> Case:
    """Sum a tensor, which doubles it."""
    tensor = torch.ones(nbytes // 4, device="cuda")
    return lambda: dist.all_reduce(tensor, group=group), lambda: bool((tensor == 2 ** (WARM_UPS + ROUNDS)).all())


def ddp_step(group: dist.ProcessGroup) -> Case:
    """Run a forward and a backward pass with 134 MB of gradients."""
    layers = torch.nn.Sequential(*(torch.nn.Linear(2048, 2048, device="cuda") for _ in range(8)))
    model = torch.nn.parallel.DistributedDataParallel(layers, process_group=group)
    batch = torch.full((64, 2048), float(dist.get_rank()), device="cuda")

    def have_ranks_equal_gradients() -> bool:
        theirs = layers[0].weight.grad.clone()
        dist.broadcast(theirs, 1)
        return bool(theirs.any() and theirs.equal(layers[0].weight.grad))

    return lambda: model(batch).sum().backward(), have_ranks_equal_gradients


def ping_pong(nbytes: int, group: dist.ProcessGroup) -> Case:
    """Pass rank 0's tensor there and back."""
    rank = dist.get_rank()
    tensor = torch.full((nbytes // 4,), 7.0 - rank, device="cuda")

    def step() -> None:
        for call in [dist.recv, dist.send] * TRIPS if rank else [dist.send, dist.recv] * TRIPS:
            call(tensor, 1 - rank, group)

    return step, lambda: tensor.unique().tolist() == [7.0]


def measure(case: Case) -> list[float]:
    """Return the seconds that each step took, up to the end of its kernels."""
    (step, is_right), ends = case, []
    for _ in range(WARM_UPS + ROUNDS):
        step()
        torch.cuda.synchronize()
        ends.append(time.perf_counter())
    if not is_right():
        sys.exit("the data is wrong")
    return [ends[it] - ends[it - 1] for it in range(WARM_UPS, len(ends))]


def main() -> None:
    """Print a line for each case."""
    torch.cuda.set_device(int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())
    dist.init_process_group("gdrt")
    groups = {name: dist.new_group(backend=name) for name in sys.argv[1:] or ["gdrt"]}
    cases = [(f"all-reduce of {it} B", partial(all_reduce, it), 1) for it in (8, 1 << 20, 32 << 20)]
    cases += [("DDP step", partial(ddp_step), 1)]
    cases += [(f"one way of {it} B", partial(ping_pong, it), 2 * TRIPS) for it in (8, 1 << 20)]
    for title, make_case, divisor in cases:
        times: dict[str, list[float]] = {name: [] for name in groups}
        for name in list(groups) * TURNS:
            times[name] += measure(make_case(groups[name]))
        medians = {name: statistics.median(it) * 1e6 / divisor for name, it in times.items()}
        first = next(iter(medians.values()))
        if dist.get_rank() == 0:
            print(f"{title:26}", *(f"{name} {it:8.1f} ({it / first:.2f})" for name, it in medians.items()))
    dist.destroy_process_group()


main()
