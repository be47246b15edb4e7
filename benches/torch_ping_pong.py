"""Measures the one-way latency of blocking sends and receives of PyTorch tensors, to set beside `gdrt bench`.

Run it with `gdrt run -n 2 python torch_ping_pong.py`. Both ranks use GPU 0, or host memory if there is none.
"""

import argparse
import statistics
import sys
import time

import torch

import gdr_transport as gdrt

WARM_UP_ROUNDS = 50
# Rounds take turns among this many pairs of tensors, each with its own bytes, and all are checked after each pass.
SLOTS = 8


def measure(world: gdrt.World, nbytes: int, seconds: float, device: str) -> tuple[list[float], gdrt.Transfer]:
    """Return half of each round trip's time, and the last receive's report. Rank 1 sends back what it gets."""
    peer = world.endpoint(1 - world.rank)
    outgoing = [torch.empty(nbytes, dtype=torch.uint8, device=device) for _ in range(SLOTS)]
    incoming = [torch.empty_like(tensor) for tensor in outgoing]
    samples: list[float] = []
    goes_on = bytearray([True])
    deadline = time.perf_counter() + seconds
    while goes_on[0]:
        for tensor in outgoing:
            tensor.random_()
        if device == "cuda":
            torch.cuda.synchronize()
        peer.sendrecv(b"", bytearray())
        # Rounds straight after the checks' kernels are slower, so each pass has many.
        for source, target in list(zip(outgoing, incoming, strict=True)) * 8:
            start = time.perf_counter()
            if world.rank == 0:
                peer.send(source)
                report = peer.recv(target)
            else:
                report = peer.recv(target)
                peer.send(target)
            samples.append((time.perf_counter() - start) / 2)
        if world.rank == 0:
            if not all(map(torch.equal, outgoing, incoming)):
                sys.exit(f"wrong bytes came back in a message of {nbytes}")
            goes_on[0] = time.perf_counter() < deadline or len(samples) <= 2 * WARM_UP_ROUNDS
            peer.send(goes_on)
        else:
            peer.recv(goes_on)
    return samples[WARM_UP_ROUNDS:], report


def main() -> None:
    """Print a row for each size."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sizes", type=int, nargs="+", default=[8, 4096, 1 << 18, 1 << 22], help="in bytes")
    parser.add_argument("--seconds", type=float, default=0.5, help="for each size")
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda" if torch.cuda.is_available() else "cpu")
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    world = gdrt.World.join()
    if world.size != 2:  # noqa: PLR2004
        parser.error("it takes two ranks: gdrt run -n 2 python torch_ping_pong.py")
    if world.rank == 0:
        print(f"{'median us':>10} {'p90 us':>10} {'rounds':>8}  message")
    for nbytes in arguments.sizes:
        samples, report = measure(world, nbytes, arguments.seconds, arguments.device)
        if world.rank == 0:
            median, p90 = statistics.median(samples), statistics.quantiles(samples, n=10)[-1]
            print(f"{median * 1e6:10.2f} {p90 * 1e6:10.2f} {len(samples):8}  {report}")
    world.barrier()


if __name__ == "__main__":
    main()
