"""Device memory by each protocol, on the real driver or the stand-in."""

import asyncio
import atexit
import gc
import time
import types
import weakref
from pathlib import Path

import driver
import pytest
from driver import CapsuleArray, ExchangeArray, InterfaceArray, Stream
from kit import LONG, eventually, interrupted, program, require, run, run_ranks

import gdr_transport as gdrt

KINDS = [ExchangeArray, CapsuleArray, InterfaceArray]
# Long enough for a transfer that does not wait for the kernel to come first.
DELAY = 0.15


@pytest.fixture(autouse=True)
def _gpu():
    require("gpu", driver.why_no_gpu())


@pytest.fixture
def warm_pair(pair):
    """Give a pair that has done its set-up, which may itself wait for kernels."""
    for end in pair:
        end.warm_up(0)
    for nbytes in (64, LONG):
        sending = pair[0].isend(InterfaceArray(nbytes))
        pair[1].recv(InterfaceArray(nbytes))
        sending.wait()
    return pair


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("nbytes", [64, LONG])
def test_a_send_comes_after_the_current_stream(warm_pair, kind, nbytes):
    outgoing, inbox = kind(nbytes), bytearray(nbytes)
    with Stream():
        outgoing.fill(7, after=DELAY)
        sending = warm_pair[0].isend(outgoing)
    assert warm_pair[1].recv(inbox).nbytes == sending.wait().nbytes == nbytes
    assert set(inbox) == {7}


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("is_claimed", [False, True])
def test_a_receive_comes_after_the_current_stream(warm_pair, kind, is_claimed):
    incoming, earlier = kind(), kind()
    warm_pair[0].isend(bytes([9]) * LONG)
    with Stream() as stream:
        earlier.copy_from(incoming, after=DELAY)
        (warm_pair[1].claim() if is_claimed else warm_pair[1]).recv(incoming)
    stream.synchronize()
    assert (earlier.values(), incoming.values()) == ({0}, {9})


def test_a_named_stream_takes_the_place_of_the_current_one(warm_pair):
    outgoing, inbox = ExchangeArray(), bytearray(LONG)
    with Stream() as stream:
        outgoing.fill(7, after=DELAY)
    warm_pair[0].isend(outgoing, stream=stream)
    warm_pair[1].recv(inbox)
    assert set(inbox) == {7}


@pytest.mark.parametrize("is_null", [False, True])
def test_a_named_stream_still_waits_for_the_work_that_produces_a_dlpack_array(warm_pair, is_null):
    outgoing, inbox = CapsuleArray(), bytearray(LONG)
    named = types.SimpleNamespace(cuda_stream=0) if is_null else Stream()
    with Stream():
        outgoing.fill(7, after=DELAY)
        warm_pair[0].isend(outgoing, stream=named)
    warm_pair[1].recv(inbox)
    assert set(inbox) == {7}


def test_exports_are_deleted_however_the_call_ends(pair):
    array = ExchangeArray()
    pair[0].explain(array)
    with pytest.raises(TimeoutError):
        pair[0].send(array, timeout=0)
    with pytest.raises(TypeError):
        pair[0].send(array, stream="default")
    pair[0].irecv(array, 5).cancel()
    pair[0].isend(array)
    assert len(driver.exports) == 1
    pair[1].recv(array := bytearray(LONG))
    eventually(lambda: not driver.exports)


def test_ctrl_c_ends_a_receive_behind_a_long_kernel_and_the_next_gets_the_message(warm_pair):
    incoming, inbox = InterfaceArray(), bytearray(LONG)
    warm_pair[0].isend(bytes([9]) * LONG)
    warm_pair[0].send(b"later")
    with Stream(), interrupted():
        incoming.fill(1, after=1)
        warm_pair[1].recv(incoming)
    assert warm_pair[1].try_probe().nbytes == LONG
    warm_pair[1].recv(inbox, timeout=30)
    assert set(inbox) == {9}


def swap_between_processes():
    world = gdrt.World.join()
    peer = world.endpoint(1 - world.rank)
    for kind in KINDS:
        array, incoming = kind(), kind()
        assert peer.explain(array).path == "cuda-ipc"
        with Stream():
            array.fill(1 + world.rank, after=DELAY)
            assert peer.sendrecv(array, incoming).path == "cuda-ipc"
            assert incoming.values() == {2 - world.rank}
            array.fill(3 + world.rank, after=DELAY)
            peer.sendrecv(array, array)
            assert array.values() == {4 - world.rank}
    # The exit has to deliver this one.
    if world.rank == 0:
        peer.isend(array)
    else:
        time.sleep(DELAY)
        peer.recv(incoming)
        assert incoming.values() == {4}


def test_two_processes_swap_by_cuda_ipc():
    run_ranks(swap_between_processes, GDRT_PATHS="cuda-ipc,host")


def test_a_list_whose_members_are_on_two_streams_needs_one_named(pair):
    with pytest.raises(ValueError, match="pass stream="), Stream():
        pair[0].isend([ExchangeArray(64), CapsuleArray(64)])


def exit_during_a_warm_up():
    def print_threads():
        time.sleep(0.1)
        print([path.read_text() for path in Path("/proc/self/task").glob("*/comm")])

    # It runs after the package's own handler.
    atexit.register(print_threads)
    atexit.unregister(gdrt._process._exit)
    atexit.register(gdrt._process._exit)
    context = gdrt.Context()
    peer = context.connect(context.address())
    # Loading the library's kernels waits for this one.
    InterfaceArray(64).fill(1, after=1)
    with pytest.raises(TimeoutError):
        asyncio.run(asyncio.wait_for(peer.warm_up_async(0), 0.05))


def test_an_exit_waits_for_a_cancelled_warm_up():
    threads, errors = run(program(exit_during_a_warm_up))
    assert ("python" in threads, "gdrt-call" in threads, errors) == (True, False, "")


def step_through_channels():
    world = gdrt.World.join()
    peer = world.endpoint(1 - world.rank)
    outgoing, incoming = ExchangeArray(4096), ExchangeArray(4096)
    channels = [peer.send_channel(outgoing, 1), peer.recv_channel(incoming, 1)]
    with Stream() as stream:
        for step in range(3):
            outgoing.fill(10 * step + world.rank, after=0.02)
            gdrt.Channel.start_all(channels)
        stream.synchronize()
        assert (incoming.values(), channels[1].check()) == ({21 - world.rank}, 3)
        assert channels[0].matched().path == "cuda-ipc"
        with stream.capture() as graph:
            outgoing.fill(50 + world.rank)
            gdrt.Channel.start_all(channels)
    replay, destroy = graph
    is_alive = weakref.ref(outgoing)
    del channels, outgoing
    gc.collect()
    time.sleep(DELAY)
    assert is_alive() is not None, "the graph still uses it"
    replay()
    stream.synchronize()
    assert incoming.values() == {51 - world.rank}
    world.barrier()
    destroy()
    eventually(lambda: is_alive() is None)


def test_channels_run_on_the_current_stream_and_in_a_graph_that_keeps_their_arrays():
    run_ranks(step_through_channels)


def test_a_channel_that_cannot_start_says_why(pair):
    with pytest.raises(ValueError, match="device"):
        pair[0].send_channel(bytearray(8), 1).start()
    with pair[0].send_channel(CapsuleArray(64), 2) as lonely:
        with interrupted():
            lonely.start()
        other_end = pair[1].recv_channel(CapsuleArray(64), 2)
        with pytest.raises(ValueError, match="pass stream="):
            other_end.start()
    with pytest.raises(gdrt.ClosedError):
        lonely.check()
