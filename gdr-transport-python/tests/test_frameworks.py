"""PyTorch, CuPy and JAX, each between two processes. TEST_REQUIRE may list torch, cupy, jax and gpu."""

import importlib.util
import sys

import driver
import numpy as np
import pytest
from kit import FOLDER, GDRT, require, run, run_ranks

import gdr_transport as gdrt

# Of 4 bytes: an eager message, a long one, and one that spans several of PyTorch's expandable segments.
COUNTS = (4, 1 << 18, 12 << 20)
# About 0.1 s of a GPU's clock.
CYCLES = 200_000_000


def need(framework, device):
    require(framework, None if importlib.util.find_spec(framework) else f"{framework} is not installed")
    if device == "cuda":
        require("gpu", driver.why_no_gpu())
        require("real-gpu", "it needs a real GPU" if hasattr(driver.library(), "standInCalls") else None)


def join():
    world = gdrt.World.join()
    return world.rank, world.endpoint(1 - world.rank)


def torch_follows_a_side_stream(rank, peer):
    import torch

    stream = torch.cuda.Stream()
    for count in COUNTS:
        tensor, earlier = torch.zeros(count, device="cuda"), torch.zeros(count, device="cuda")
        # The first round also loads kernels and maps memory, which wait for the GPU and so could hide a race.
        for value, slow_rank in ((1, None), (2, 0), (3, 1)):
            torch.cuda.synchronize()
            peer.sendrecv(b"", bytearray(), 9)
            with torch.cuda.stream(stream):
                torch.cuda._sleep(CYCLES if rank == slow_rank else 1)
                if rank == 0:
                    got = peer.send(tensor.fill_(value))
                else:
                    earlier.copy_(tensor)
                    got = peer.recv(tensor)
                    assert (tensor == value).all(), "the send did not wait for its stream"
                    assert (earlier == value - 1).all(), "the receive did not wait for its stream"
        if rank == 1:
            print(got)


def torch_ranks(device):
    import torch

    rank, peer = join()
    if device == "cuda":
        torch_follows_a_side_stream(rank, peer)

    for dtype in (torch.bool, torch.bfloat16, torch.float8_e4m3fn, torch.int64, torch.complex64):
        for shape in ((), (0, 3), (2, 3, 5)):
            tensor = (torch.arange(np.prod(shape), device=device) + 1).reshape(shape).to(dtype)
            peer.send_array(tensor)
            got = peer.recv_array()
            assert (got.dtype, got.shape, got.device) == (dtype, shape, tensor.device)
            assert got.tolist() == tensor.tolist()
    peer.send_array(np.arange(3))
    assert peer.recv_array(like=tensor).device == tensor.device

    ours = torch.nn.Parameter(torch.full((600, 600), float(rank), device=device))
    theirs = torch.nn.Parameter(torch.full((600, 600), -1.0, device=device))
    peer.sendrecv((ours * 2)[100:], theirs[:500])
    assert (theirs[:500] == 2 - 2 * rank).all()
    assert (theirs[500:] == -1).all()

    # The storage that is being sent loses its tensor, and its memory would go to the next one.
    sending = peer.isend(ours)
    ours.data = torch.empty(0, device=device)
    others = [torch.full((600, 600), 9.0, device=device) for _ in range(4)]
    peer.sendrecv(b"", bytearray(), 9)
    peer.recv(theirs)
    sending.wait()
    assert (theirs == 1 - rank).all()

    grid = torch.arange(24 * 35, device=device).reshape(2, 3, 4, 5, 7)
    views = [grid.permute(4, 2, 0, 3, 1), grid[:, :, 1], grid[0, 0, 0, 0].expand(3, -1), grid]
    copies = [torch.zeros_like(view) for view in views]
    peer.sendrecv(views, copies)
    assert all(map(torch.equal, views, copies))
    for indices in (torch.tensor([3, 0]), torch.tensor([1, 2], device=device)):
        peer.sendrecv(gdrt.Blocks(grid[1, 2], indices), copies[1][1, 1:])
        assert torch.equal(copies[1][1, 1:], grid[1, 2][indices])

    complex_one = torch.ones(1, dtype=torch.complex64, device=device)
    for tensor, text in (
        (others[0][0].expand(2, -1), "share memory"),
        (complex_one.conj(), "resolve_conj"),
        (complex_one.conj().imag, "resolve_neg"),
        (others[0].to_sparse(), "not plain memory"),
        (torch.empty(3, device="meta"), "not plain memory"),
    ):
        with pytest.raises(ValueError, match=text):
            peer.irecv(tensor)


@pytest.mark.parametrize(
    ("device", "allocator"),
    [("cpu", ""), ("cuda", ""), ("cuda", "expandable_segments:True"), ("cuda", "backend:cudaMallocAsync")],
)
def test_torch(device, allocator):
    need("torch", device)
    print(run_ranks(torch_ranks, device, PYTORCH_CUDA_ALLOC_CONF=allocator))


@pytest.mark.parametrize(
    ("name", "line"), [("weights", "version 2: 8396800 bytes"), ("kv_cache", "request 4: 26 pages")]
)
def test_an_example(name, line):
    need("torch", "cpu")
    on_cpu = driver.why_no_gpu() or hasattr(driver.library(), "standInCalls")
    hidden = {"CUDA_VISIBLE_DEVICES": ""} if on_cpu else {}
    output, _ = run([*GDRT, "run", "-n", "2", sys.executable, FOLDER / f"{name}.py"], **hidden)
    assert line in output
    assert ("by host" in output) == bool(on_cpu)


def cupy_ranks():
    import cupy

    rank, peer = join()
    source = 'extern "C" __global__ void spin(long long n) { for (long long t = clock64(); clock64() - t < n;); }'
    spin, stream = cupy.RawKernel(source, "spin"), cupy.cuda.Stream(non_blocking=True)
    for count in COUNTS[:2]:
        array, earlier = cupy.zeros(count, "f4"), cupy.zeros(count, "f4")
        for value, slow_rank in ((1, None), (2, 0), (3, 1)):
            cupy.cuda.Device().synchronize()
            peer.sendrecv(b"", bytearray(), 9)
            with stream:
                spin((1,), (1,), (np.int64(CYCLES if rank == slow_rank else 1),))
                if rank == 0:
                    array.fill(value)
                    peer.send(array)
                else:
                    earlier[...] = array
                    peer.recv(array)
                    assert (array.get() == value).all(), "the send did not wait for its stream"
                    assert (earlier.get() == value - 1).all(), "the receive did not wait for its stream"

    grid = cupy.asarray(np.arange(24).reshape(4, 6))
    peer.send_array(grid[1:], stream=cupy.cuda.get_current_stream())
    got = peer.recv_array()
    assert isinstance(got, cupy.ndarray)
    np.testing.assert_array_equal(got.get(), grid.get()[1:], strict=True)
    flipped = cupy.zeros_like(grid)
    peer.sendrecv(grid[::-1, ::2], flipped[:, ::-2])
    np.testing.assert_array_equal(flipped.get()[:, ::-2], grid.get()[::-1, ::2])


def test_cupy():
    need("cupy", "cuda")
    run_ranks(cupy_ranks)


def jax_ranks(device):
    import jax
    import jax.numpy as jnp

    rank, peer = join()
    assert jax.default_backend() == {"cpu": "cpu", "cuda": "gpu"}[device]
    # A product with the identity changes nothing, and takes a while. JAX returns before it has been computed.
    size = 256 if device == "cpu" else 4096
    slowly = jax.jit(lambda x, eye: jax.lax.fori_loop(0, 100, lambda _, y: y @ eye, x))
    for value in (1, 2, 3):
        sending = peer.isend_array(slowly(jnp.full((size, size), value + rank, "float32"), jnp.eye(size)))
        got = peer.recv_array()
        sending.wait()
        assert isinstance(got, jax.Array)
        assert (np.asarray(got) == value + 1 - rank).all(), "the send did not wait for the computation"

    for array in (jnp.float32(2.5), jnp.zeros((0, 2)), jnp.arange(6, dtype="bfloat16").reshape(2, 3)):
        for scale in (1, 2):
            peer.send_array(array * scale)
        for scale, got in enumerate([peer.recv_array(), peer.recv_array(like=array)], start=1):
            assert got.devices() == array.devices()
            np.testing.assert_array_equal(np.asarray(got), np.asarray(array * scale), strict=True)
        assert not np.asarray(jnp.zeros_like(array)).any(), "a receive wrote into a shared constant"
        with pytest.raises(ValueError, match="use recv_array"):
            peer.irecv(array)

    peer.send_array(np.ones(2, "float64"))
    with pytest.raises(ValueError, match="jax_enable_x64"):
        peer.recv_array(like=array)
    assert peer.recv_array().tolist() == [1, 1]


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_jax(device):
    need("jax", device)
    run_ranks(jax_ranks, device, JAX_PLATFORMS=device, XLA_PYTHON_CLIENT_PREALLOCATE="false")
