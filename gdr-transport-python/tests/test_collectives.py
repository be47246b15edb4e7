"""The collectives of a World, with a thread for each rank."""

import ctypes
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import driver
import numpy as np
import pytest
from kit import LONG, PATIENCE, interrupted, require, run_ranks
from test_frameworks import need

import gdr_transport as gdrt

OPS = {"sum": np.add, "product": np.multiply, "min": np.minimum, "max": np.maximum}


def on_each(function, items):
    with ThreadPoolExecutor(len(items)) as pool:
        return list(pool.map(function, items, timeout=PATIENCE))


def make_worlds(size):
    table, everyone = [None] * size, threading.Barrier(size)

    def join(rank):
        def all_gather(ours):
            table[rank] = ours
            everyone.wait()
            return table

        return gdrt.World.with_all_gather(rank, size, all_gather)

    return on_each(join, range(size))


@pytest.fixture(scope="module")
def worlds():
    return make_worlds(3)


class Described:
    """Host memory that tells its dtype as CuPy's arrays do."""

    def __init__(self, array):
        self.array, self.__array_interface__ = array, array.__array_interface__


class Exported:
    def __init__(self, array):
        self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__


@pytest.mark.parametrize("wrap", [np.asarray, Described, Exported])
def test_each_protocol_tells_each_dtype(worlds, wrap):
    def check(world):
        for dtype in "?bBhHiIqQefdFD":
            inputs = [(np.arange(-3, 4) * (rank - 1) + rank).astype(dtype) for rank in range(3)]
            inputs = [it * (1 + 2j) for it in inputs] if dtype in "FD" else inputs
            for op in ["sum"] if dtype in "FD" else OPS:
                ours = inputs[world.rank].copy()
                world.all_reduce(wrap(ours), op=op)
                np.testing.assert_array_equal(ours, OPS[op].reduce(inputs, dtype=dtype), strict=True)

    on_each(check, worlds)


@pytest.mark.parametrize("count", [0, 2, 30_000])
@pytest.mark.parametrize("step", [1, -2])
def test_each_collective_against_numpy(worlds, count, step):
    inputs = np.arange(9.0 * count).reshape(3, 3, count)

    def placed(values):
        array = np.empty((*values.shape[:-1], count * abs(step)))[..., ::step]
        array[...] = values
        return array

    def check(world):
        ours, same = placed(inputs[world.rank]), np.testing.assert_array_equal
        same(world.all_reduce(ours, "average", out=placed(0 * ours)), inputs.mean(0))
        same(world.reduce_scatter(ours, placed(0 * ours[0]), "max"), inputs.max(0)[world.rank])
        same(world.all_gather(ours, placed(0 * inputs)), inputs)
        same(world.all_to_all(ours, placed(0 * ours)), inputs[:, world.rank])
        same(ours, inputs[world.rank])
        same(world.all_to_all(placed(ours)), inputs[:, world.rank])
        same(world.all_reduce(placed(ours)), inputs.sum(0))
        ours.flags.writeable = world.rank != 1
        same(world.broadcast(ours, root=1), inputs[1])

    on_each(check, worlds)


def test_uneven_counts_are_of_elements_of_any_dtype(worlds):
    def check(world):
        for dtype in ("i2", "c16", "S3"):
            ours, out = np.full(3, world.rank).astype(dtype), np.zeros(3 * world.rank, dtype)
            world.all_to_all(ours, out, sent=[0, 1, 2], received=[world.rank] * 3)
            np.testing.assert_array_equal(out, np.repeat([0, 1, 2], world.rank).astype(dtype))
        assert world.all_gather(b"abc"[world.rank :][:1], bytearray(3)) == b"abc"
        assert world.all_reduce(ctypes.c_double(1.5)).value == 4.5
        assert world.counters()["sent.host.messages"] > 0

    on_each(check, worlds)


def test_split(worlds):
    def check(world):
        part = world.split(world.rank % 2, key=-world.rank)
        return part.rank, part.size, part.all_reduce(np.array([world.rank])).item()

    assert on_each(check, worlds) == [(1, 2, 2), (0, 1, 1), (0, 2, 2)]


@pytest.mark.parametrize(
    ("mistake", "text"),
    [
        (lambda world: world.all_reduce(np.ones(4)), "32 bytes"),
        (lambda world: world.all_reduce(np.ones(3, "i8")), "i64"),
        (lambda world: world.all_reduce(np.ones(3), "max"), "max"),
        (lambda world: world.all_reduce(np.ones(3), "mean"), "give one of"),
        (lambda world: world.all_reduce(1.0), "expected an array"),
        (lambda world: world.all_reduce(np.ones(3, ">f8")), "byte order"),
        (lambda world: world.all_reduce(np.ones(3, "g")), "16 to 64 bits"),
        (lambda world: world.all_reduce(np.ones(3, "D"), "min"), "only a sum"),
        (lambda world: world.all_reduce(np.ones(3, "?"), "average"), "no average"),
        (lambda world: world.all_reduce(np.ones(3), out=np.ones(3, "i8")), "different dtypes"),
        (lambda world: world.all_reduce(np.ones(3), timeout=-1), "from 0 up"),
        (lambda world: world.all_reduce(bytes(24)), "read-only"),
        (lambda world: world.all_reduce(memoryview(bytearray(6))[::2]), "not memoryview"),
        (lambda world: world.broadcast(np.ones(3), root=-1), "must be a rank"),
        (lambda world: world.all_to_all(np.ones(3), sent=[1, 1, 1]), "must both"),
        (lambda world: world.split(-1), "from 0 up"),
    ],
)
def test_one_ranks_mistake_is_an_error_on_all_and_the_world_goes_on(worlds, mistake, text):
    def check(world):
        ours = np.ones(3)
        if world.rank == 2:
            with pytest.raises((gdrt.InvalidArgumentError, TypeError), match=text):
                mistake(world)
        else:
            with pytest.raises(gdrt.InvalidArgumentError, match="rank 2"):
                world.all_reduce(ours, timeout=PATIENCE / 4)
        assert world.all_reduce(ours).tolist() == [3, 3, 3]

    on_each(check, worlds)


def test_ctrl_c_ends_the_collective_on_every_rank():
    ours, theirs = make_worlds(2)
    with interrupted():
        ours.all_reduce(np.ones(3))
    with pytest.raises(gdrt.Error, match="rank 0 has aborted"):
        theirs.all_reduce(np.ones(3), timeout=PATIENCE / 4)


def test_a_signal_handler_that_returns_leaves_the_collective_running():
    ours, theirs = make_worlds(2)
    late = threading.Thread(target=theirs.all_reduce, args=[np.ones(1)])

    def handle(*_):
        with pytest.raises(gdrt.InvalidArgumentError, match="a signal handler cannot"):
            ours.all_reduce(np.ones(1))
        late.start()

    earlier = signal.signal(signal.SIGALRM, handle)
    signal.setitimer(signal.ITIMER_REAL, 0.05)
    try:
        assert ours.all_reduce(np.ones(1), timeout=PATIENCE / 4) == 2
    finally:
        signal.signal(signal.SIGALRM, earlier)
    late.join()


def test_a_time_out_and_an_abort():
    for call in (lambda it: it.all_reduce(np.ones(1), timeout=0.15), lambda it: it.barrier(timeout=0.01)):
        ours, _theirs = make_worlds(2)
        with pytest.raises(gdrt.TimeoutError, match="rank 1"):
            call(ours)
    ours, _theirs = make_worlds(2)
    threading.Timer(0.02, ours.abort).start()
    with pytest.raises(gdrt.CancelledError):
        ours.all_reduce(np.ones(1))


def device_ranks():
    world, stream = gdrt.World.join(), driver.Stream()
    for nbytes in (64, LONG):
        array = driver.ExchangeArray(nbytes)
        # The first round loads kernels, which waits for the GPU and so could hide a race.
        for value, delay in ((1, 0.0), (2, 0.15)):
            with stream:
                array.fill(value + world.rank, after=delay)
                world.all_reduce(array, op="sum")
            assert array.values() == {2 * value + 1}


def test_device_memory_is_reduced_after_the_current_stream():
    require("gpu", driver.why_no_gpu())
    run_ranks(device_ranks)


def cupy_ranks():
    import cupy

    world = gdrt.World.join()
    with cupy.cuda.Stream(non_blocking=True):
        for count in (4, 1 << 20):
            array = cupy.full((count, 2), world.rank + 1, "float32")
            assert (world.all_reduce(array) == 3).all()
            world.all_reduce(array[:, 1])
            assert (array == cupy.array([3, 6])).all()


def test_cupy():
    need("cupy", "cuda")
    run_ranks(cupy_ranks)
