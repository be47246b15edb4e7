"""Measures scattered pages and lists of PyTorch tensors, each beside a plain copy of as many bytes.

Run it with `gdrt run -n 2 python torch_layouts.py`. Both ranks use GPU 0, or host memory if there is none. Rank 1 times
each round, from its word to rank 0 until its own call returns, and checks the data after the first round and the last.
"""

import argparse
import random
import statistics
import sys
import time
from collections.abc import Callable

import torch

import gdr_transport as gdrt

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
WARM_UP_ROUNDS = 3
GO = 1


def synchronize() -> None:
    """Wait for the GPU, if there is one."""
    if DEVICE == "cuda":
        torch.cuda.synchronize()


def time_copy(nbytes: int, rounds: int) -> float:
    """Return the median time of a plain copy, with its launch and the wait for it."""
    source, target = (torch.ones(nbytes, dtype=torch.uint8, device=DEVICE) for _ in range(2))
    samples = []
    for _ in range(rounds):
        synchronize()
        start = time.perf_counter()
        target.copy_(source)
        synchronize()
        samples.append(time.perf_counter() - start)
    return statistics.median(samples)


def measure(
    world: gdrt.World, name: str, rounds: int, move: Callable[[int], gdrt.Transfer], check: Callable[[int], bool]
) -> None:
    """Print a row for `move`, which does this rank's part of a round. `check` compares what came, and clears it."""
    peer, samples, word = world.endpoint(1 - world.rank), [], bytearray()
    for number in range(rounds):
        synchronize()
        peer.sendrecv(b"", word, GO)
        start = time.perf_counter()
        if world.rank == 0:
            peer.recv(word, GO)
        else:
            peer.send(b"", GO)
        report = move(number)
        samples.append(time.perf_counter() - start)
        if world.rank == 1 and number in {0, rounds - 2, rounds - 1} and not check(number):
            sys.exit(f"wrong bytes came in {name}")
    if world.rank == 1:
        median, copy = statistics.median(samples[WARM_UP_ROUNDS:]), time_copy(report.nbytes, rounds)
        print(f"{name:34} {median * 1e6:10.1f} {copy * 1e6:10.1f} {copy / median:8.2f}  {report}", flush=True)
    world.barrier()


def measure_pages(world: gdrt.World, count: int, block: int, rounds: int) -> None:
    """Move pages between two caches of twice as many, with new indices in each round. No two pages are neighbours."""
    peer, generator = world.endpoint(1 - world.rank), torch.Generator().manual_seed(1)
    numbers = torch.arange(2 * count * block // 4, dtype=torch.int32, device=DEVICE).view(2 * count, -1)
    cache = numbers if world.rank == 0 else torch.full_like(numbers, -1)
    indices = [[2 * torch.randperm(count, generator=generator) for _ in range(2)] for _ in range(rounds)]

    def check(number: int) -> bool:
        theirs, ours = indices[number]
        is_right = torch.equal(cache[ours], numbers[theirs]) and bool((cache[1::2] == -1).all())
        cache.fill_(-1)
        return is_right

    def as_message(number: int) -> gdrt.Transfer:
        pages = gdrt.Blocks(cache, indices[number][world.rank])
        return peer.recv(pages) if world.rank else peer.send(pages)

    measure(world, f"{count} pages of {block} B, message", rounds, as_message, check)
    with world.context.expose(cache) as region:
        key = bytearray(region.key)
        peer.sendrecv(region.key, key)
        remote = peer.attach(key)

        def as_get(number: int) -> gdrt.Transfer:
            theirs, ours = indices[number]
            if world.rank == 0:
                return peer.recv(key)
            return remote.get(cache, block=block, local=ours, remote=theirs, notify=0)

        measure(world, f"{count} pages of {block} B, get", rounds, as_get, check)


def measure_list(world: gdrt.World, count: int, nbytes: int, multiple: int, rounds: int) -> None:
    """Move tensors whose sizes span four orders of magnitude, as a model's do."""
    peer, generator = world.endpoint(1 - world.rank), random.Random(1)  # noqa: S311
    shares = [10 ** generator.uniform(0, 4) for _ in range(count)]
    lengths = [multiple * max(1, round(nbytes / 4 / multiple * share / sum(shares))) for share in shares]

    def contents(index: int) -> torch.Tensor:
        return torch.arange(lengths[index], dtype=torch.int32, device=DEVICE).mul_(count).add_(index)

    tensors = [contents(index).mul_(1 - world.rank) for index in range(count)]

    def check(_: int) -> bool:
        is_right = all(torch.equal(tensor, contents(index)) for index, tensor in enumerate(tensors))
        for tensor in tensors:
            tensor.zero_()
        return is_right

    move = peer.recv if world.rank else peer.send
    measure(world, f"{count} tensors, multiples of {multiple}", rounds, lambda _: move(tensors), check)


def main() -> None:
    """Print a row for each case."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--pages", type=int, default=4096, help="0 leaves them out")
    parser.add_argument("--blocks", type=int, nargs="+", default=[4096, 32768], help="a page's length in bytes")
    parser.add_argument("--tensors", type=int, default=300, help="0 leaves them out")
    parser.add_argument("--mebibytes", type=int, default=2048, help="of all tensors together")
    parser.add_argument("--multiples", type=int, nargs="+", default=[64, 1], help="of a tensor's 32-bit elements")
    parser.add_argument("--rounds", type=int, default=50)
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    world = gdrt.World.join()
    if world.size != 2 or arguments.rounds <= WARM_UP_ROUNDS:  # noqa: PLR2004
        parser.error(f"it takes two ranks and more than {WARM_UP_ROUNDS} rounds")
    if world.rank == 1:
        print(f"{'':34} {'median us':>10} {'copy us':>10} {'of copy':>8}  message")
    for block in arguments.blocks if arguments.pages else ():
        measure_pages(world, arguments.pages, block, arguments.rounds)
    for multiple in arguments.multiples if arguments.tensors else ():
        measure_list(world, arguments.tensors, arguments.mebibytes << 20, multiple, arguments.rounds)


if __name__ == "__main__":
    main()
