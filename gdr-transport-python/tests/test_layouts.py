"""Strided arrays, blocks and lists, in host and device memory."""

import array
import ctypes
import math

import driver
import numpy as np
import pytest
from kit import require, run_ranks
from test_arrays import PROTOCOLS

import gdr_transport as gdrt

SIZE = 1 << 16
# Each is a view of SIZE elements that can be received into.
VIEWS = {
    "column": lambda flat: flat.reshape(-1, 8, 16)[:, :, 1],
    "transposed": lambda flat: flat.reshape(256, -1).T,
    "reversed": lambda flat: flat[::-1],
    "flipped": lambda flat: flat.reshape(-1, 8, 16)[::-2, 1:, ::-3],
    "six dimensions": lambda flat: flat.reshape(4, 4, 8, 8, 8, 8).transpose(5, 0, 3, 1, 4, 2)[1:, ::-1],
    "twelve dimensions": lambda flat: flat[: 1 << 12].reshape((2,) * 12).T[::-1],
}
FOR_SENDS = {
    "broadcast": lambda flat: np.broadcast_to(flat[:6, None], (100, 6, 3)),
    "windows": lambda flat: np.lib.stride_tricks.sliding_window_view(flat[:999], 5),
}


class OnHost:
    def __init__(self, values):
        self.values = values

    def view(self, pick):
        return pick(self.values)

    def read(self):
        return self.values


class OnDevice(OnHost):
    def __init__(self, values):
        self.values, self.address = values, driver.Memory(values.nbytes).address
        driver.call("cuMemcpyHtoD_v2", self.address, values.ctypes.data, values.nbytes)

    def view(self, pick):
        interface = pick(self.values).__array_interface__
        address = self.address + interface["data"][0] - self.values.ctypes.data
        return type("View", (), {"__cuda_array_interface__": interface | {"data": (address, False)}})()

    def read(self):
        driver.call("cuMemcpyDtoH_v2", self.values.ctypes.data, self.address, self.values.nbytes)
        return self.values


@pytest.fixture(params=[OnHost, OnDevice])
def place(request, pair):
    if request.param is OnDevice:
        require("gpu", driver.why_no_gpu())
        driver.start()
        pair[0].warm_up(0)
    return request.param


def numbers(size=SIZE):
    return np.arange(1, size + 1, dtype=np.int32)


def whole(flat):
    return flat


def move(pair, outgoing, incoming):
    sending = pair[0].isend(outgoing)
    got = pair[1].recv(incoming, timeout=30)
    sending.wait()
    return got


def only(picks, size=SIZE):
    """Return `numbers` with zero wherever none of `picks` reaches."""
    expected = np.zeros(size, np.int32)
    for pick in picks:
        pick(expected)[...] = pick(numbers(size))
    return expected


@pytest.mark.parametrize("name", VIEWS | FOR_SENDS)
def test_any_strides_move_the_elements_in_row_major_order(pair, place, name):
    pick = (VIEWS | FOR_SENDS)[name]
    expected = pick(numbers()).ravel()
    packed = place(np.zeros(expected.size, np.int32))
    assert move(pair, place(numbers()).view(pick), packed.view(whole)).reason != "no-kernel"
    np.testing.assert_array_equal(packed.read(), expected)
    if name in VIEWS:
        target = place(np.zeros(SIZE, np.int32))
        move(pair, packed.view(whole), target.view(pick))
        np.testing.assert_array_equal(target.read(), only([pick]))


@pytest.mark.parametrize("wrap", PROTOCOLS)
def test_every_protocol_tells_its_strides(pair, wrap):
    pick, target = VIEWS["flipped"], np.zeros(SIZE, np.int32)
    move(pair, wrap(pick(numbers())), wrap(pick(target)))
    np.testing.assert_array_equal(target, only([pick]))


def test_a_reversed_array_may_have_more_elements_than_a_layout_has_ranges(pair):
    outgoing = np.arange(1 << 22 | 1, dtype=np.uint8)
    incoming = np.empty_like(outgoing)
    move(pair, [outgoing[:0:-1], outgoing[:1]], incoming)
    np.testing.assert_array_equal(incoming, outgoing[::-1])


@pytest.mark.parametrize("step", [1, 50])
def test_a_list_with_strided_members_matches_another(pair, place, step):
    """A few pieces become one list of ranges, and many stay with their members."""
    picks = [
        lambda flat: flat[: SIZE // 2][::-step],
        lambda flat: flat[:0],
        lambda flat: flat[SIZE // 2 :][:1001],
        lambda flat: flat[-SIZE // 4 :].reshape(128, -1).T[::step],
    ]
    source, target = place(numbers()), place(np.zeros(SIZE, np.int32))
    message = np.concatenate([pick(numbers()).ravel() for pick in picks])
    move(pair, [source.view(pick) for pick in picks], tuple(target.view(pick) for pick in reversed(picks)))
    np.testing.assert_array_equal(np.concatenate([pick(target.read()).ravel() for pick in reversed(picks)]), message)
    assert np.count_nonzero(target.read()) == message.size


@pytest.mark.parametrize(
    "convert",
    [
        list,
        lambda indices: np.array(indices, np.int64),
        lambda indices: np.array(indices, np.uint32),
        lambda indices: np.array(indices, ">i8"),
        lambda indices: np.array(indices[::-1], np.int16)[::-1],
        lambda indices: array.array("i", indices),
        lambda indices: (ctypes.c_int64 * len(indices))(*indices),
    ],
)
def test_indices_pick_blocks(pair, convert):
    source, target = numbers().reshape(64, 4, -1), np.zeros((64, SIZE // 64), np.int32)
    got = move(pair, gdrt.Blocks(source, convert([9, 2, 63])), gdrt.Blocks(target.ravel(), [0, 5, 4], block=4096))
    assert got.nbytes == 3 * 4096 == 4 * np.count_nonzero(target)
    np.testing.assert_array_equal(target[[0, 5, 4]].ravel(), source[[9, 2, 63]].ravel())


def test_a_list_may_have_the_blocks_of_each_layer(pair, place):
    layers, indices = [place(numbers() + layer) for layer in range(3)], np.arange(SIZE // 2)[::-3]
    packed = place(np.zeros(3 * 2 * len(indices), np.int32))
    move(pair, [gdrt.Blocks(layer.view(whole), indices, block=8) for layer in layers], packed.view(whole))
    expected = [layer.values.reshape(-1, 2)[indices] for layer in layers]
    np.testing.assert_array_equal(packed.read(), np.ravel(expected))


def test_every_call_takes_them(pair):
    ours, theirs = pair
    grid = numbers(36).reshape(6, 6)
    ours.send_array(grid.T[::-1])
    np.testing.assert_array_equal(theirs.recv_array(), grid.T[::-1], strict=True)
    assert ours.explain([grid[0], grid[:, 1]]).path == "host"
    ours.send([b"ab", b"", b"c"])
    parts = [bytearray(1), bytearray(2)]
    theirs.claim().recv(parts)
    assert parts == [b"a", b"bc"]
    ours.send([])
    assert theirs.recv([]).nbytes == 0

    echo = ours.context.connect(ours.context.address())
    for outgoing, incoming in ((np.s_[:, 1], np.s_[:, 0]), (np.s_[::-1], np.s_[:]), (np.s_[0], np.s_[::-1, 0])):
        expected = grid.copy()
        expected[incoming] = grid[outgoing].copy()
        echo.sendrecv(grid[outgoing], grid[incoming])
        np.testing.assert_array_equal(grid, expected)
    expected = grid[[1, 0]]
    echo.sendrecv([grid[1], grid[0]], [grid[0], grid[1]])
    np.testing.assert_array_equal(grid[:2], expected)


def test_a_cancelled_receive_puts_a_scattered_message_back(pair):
    grid, inbox = np.zeros((3, 3), np.uint8), bytearray(4)
    receiving = pair[1].irecv([grid[::-1, 0], grid[1, 1:2]])
    pair[0].send(b"abcd", synchronous=True)
    receiving.close()
    pair[1].recv(inbox, timeout=5)
    assert inbox == b"abcd"


def test_what_cannot_be_received_into_is_refused(pair):
    flat = numbers(16)
    for target, text in (
        ([flat[:5], flat[4:]], "share memory"),
        ([flat[::2], flat[2::4]], "share memory"),
        (gdrt.Blocks(flat, [3, 1, 3]), "block 3 twice"),
        (gdrt.Blocks(flat, [3, 16]), "needs a buffer of 68 bytes for block 16"),
        ([flat[:1], gdrt.Blocks(flat, [16])], "needs a buffer of 68 bytes"),
        (gdrt.Blocks(flat[::2], [1]), "contiguous array"),
        ([flat, b"frozen"], "read-only"),
    ):
        with pytest.raises(ValueError, match=text):
            pair[0].irecv(target)
    for indices, error, text in (
        ([-1], ValueError, "negative"),
        (np.array([[1]]), ValueError, "one dimension"),
        (np.array([1.0]), TypeError, "integers"),
        (flat > 3, TypeError, "integers"),
        (gdrt.Blocks(np.arange(4), [1]), TypeError, "not Blocks"),
    ):
        with pytest.raises(error, match=text):
            gdrt.Blocks(flat, indices)
    with pytest.raises(TypeError, match="item 1 of the list"):
        pair[0].send([flat, [flat]])


def move_between_processes():
    world = gdrt.World.join()
    peer = world.endpoint(1 - world.rank)
    driver.start()
    peer.warm_up(0)

    # More members than a peer maps allocations, in no order.
    stores = [OnDevice(numbers() * (1 - world.rank)) for _ in range(3)]
    picks = [lambda flat, at=at: flat[at * 200 :][: 1 + at % 199] for at in range(299, -1, -1)]
    members = [store.view(pick) for pick in picks for store in stores]
    got = (peer.recv if world.rank else peer.send)(members)
    assert (got.path, got.method) == ("cuda-ipc", "direct")
    for store in stores[: 3 * world.rank]:
        np.testing.assert_array_equal(store.read(), only(picks))

    source, target, pick = OnDevice(numbers()), OnDevice(np.zeros(SIZE, np.int32)), VIEWS["six dimensions"]
    assert peer.sendrecv(source.view(pick), target.view(pick)).method == "direct"
    np.testing.assert_array_equal(target.read(), only([pick]))

    target, pick = OnDevice(np.zeros(SIZE, np.int32)), VIEWS["reversed"]
    peer.sendrecv([source.view(pick), source.view(lambda flat: flat[:0])], [target.view(pick)])
    np.testing.assert_array_equal(target.read(), numbers())

    target, pick = OnDevice(np.zeros(SIZE, np.int32)), VIEWS["reversed"]
    halves = [target.view(lambda flat, half=half: np.split(pick(flat), 2)[half]) for half in range(2)]
    channels = [peer.send_channel(source.view(pick)), peer.recv_channel(halves)]
    stream = driver.Stream()
    gdrt.Channel.start_all(channels, stream=stream)
    stream.synchronize()
    assert channels[1].matched().nbytes == 4 * math.prod(pick(numbers()).shape)
    np.testing.assert_array_equal(target.read(), only([pick]))
    world.barrier()


def test_they_move_directly_between_two_processes_and_in_channels():
    require("gpu", driver.why_no_gpu())
    run_ranks(move_between_processes, GDRT_PATHS="cuda-ipc,host")
