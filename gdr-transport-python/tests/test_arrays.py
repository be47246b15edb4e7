"""Which objects are taken as arrays, and which are refused."""

import array
import ctypes
import gc
import mmap
import weakref

import numpy as np
import pytest
from kit import LONG, eventually, pattern


class ByDlpack:
    def __init__(self, inner):
        self.__dlpack__, self.__dlpack_device__ = inner.__dlpack__, inner.__dlpack_device__


class ByOldDlpack(ByDlpack):
    def __init__(self, inner):
        super().__init__(inner)
        self.__dlpack__ = lambda stream=None: inner.__dlpack__(stream=stream)


class ByInterface:
    def __init__(self, inner):
        self.inner, self.__array_interface__ = inner, inner.__array_interface__


PROTOCOLS = [memoryview, ByDlpack, ByOldDlpack, ByInterface]
GRID = np.arange(24, dtype=np.float32).reshape(2, 3, 4)


@pytest.mark.parametrize("wrap", PROTOCOLS)
@pytest.mark.parametrize("index", [np.s_[...], np.s_[1], np.s_[1:, 1:2, 1:], np.s_[1, 2, 3, ...], np.s_[:, :0, ::2]])
def test_a_contiguous_part_moves_exactly_its_bytes(pair, wrap, index):
    inbox, expected = np.zeros_like(GRID), np.zeros_like(GRID)
    expected[index] = GRID[index]
    pair[0].send(wrap(GRID[index]))
    assert pair[1].recv(wrap(inbox[index])).nbytes == GRID[index].nbytes
    np.testing.assert_array_equal(inbox, expected)


@pytest.mark.parametrize("wrap", [memoryview, ByDlpack, ByInterface])
def test_a_read_only_array_can_be_sent_but_not_received_into(pair, wrap):
    frozen = GRID.copy()
    frozen.flags.writeable = False
    pair[0].send(wrap(frozen))
    with pytest.raises(ValueError, match="read-only"):
        pair[1].recv(wrap(frozen))
    assert pair[1].probe().nbytes == GRID.nbytes


@pytest.mark.parametrize("strides", [(0, 4), (4, 4)])
def test_an_array_that_overlaps_itself_cannot_be_received_into(pair, strides):
    with pytest.raises(ValueError, match="share memory"):
        pair[0].irecv(np.lib.stride_tricks.as_strided(np.zeros(16, np.float32), (4, 4), strides))


@pytest.mark.parametrize(
    "make",
    [
        lambda: array.array("d", [0, 0, 0]),
        lambda: mmap.mmap(-1, 24),
        ctypes.c_int32 * 2 * 3,
        lambda: np.zeros(3, "M8[ns]"),
        lambda: np.zeros(3, "U2"),
        lambda: np.zeros(2, [("Odd", "i4"), ("when", "M8[s]")]),
        lambda: np.zeros(2, [("Odd", "i4"), ("Other", "f8")]),
    ],
)
def test_plain_data_of_any_type_moves_both_ways(pair, make):
    middle, inbox = make(), bytearray(24)
    pair[0].send(pattern(3, 24))
    pair[1].recv(middle)
    pair[1].send(middle)
    assert (pair[0].recv(inbox).nbytes, inbox) == (24, pattern(3, 24))


@pytest.mark.parametrize("dtype", [object, "T", [("a", "i4"), ("b", "O")], [("a", "M8[s]"), ("b", "O")]], ids=str)
def test_references_to_objects_are_refused(pair, dtype):
    for call in (pair[0].send, pair[0].irecv):
        with pytest.raises(TypeError, match="references to objects"):
            call(np.zeros(2, dtype))


def test_what_is_no_array_is_refused(pair):
    for value, text in (([[GRID]], "not a list"), ("text", "not str"), (3, "not int"), (None, "not NoneType")):
        with pytest.raises(TypeError, match=text):
            pair[0].send(value)


@pytest.mark.parametrize("wrap", PROTOCOLS)
def test_a_request_keeps_its_array_until_it_has_finished(pair, wrap):
    outgoing = np.full(LONG, 7, np.uint8)
    is_alive = weakref.ref(outgoing)
    sending = pair[0].isend(wrap(outgoing))
    del outgoing
    gc.collect()
    assert is_alive() is not None
    inbox = np.zeros(LONG, np.uint8)
    pair[1].recv(inbox)
    sending.wait()
    assert (inbox == 7).all()
    eventually(lambda: is_alive() is None)


def test_a_bytearray_cannot_move_during_its_transfer(pair):
    inbox = bytearray(1)
    receiving = pair[1].irecv(inbox)
    with pytest.raises(BufferError):
        inbox.extend(bytes(LONG))
    pair[0].send(b"x")
    receiving.wait()
    inbox.extend(b"y")
    assert inbox == b"xy"
