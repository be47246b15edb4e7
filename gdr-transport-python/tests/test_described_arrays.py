"""send_array and recv_array."""

import math
import random
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import gdr_transport as gdrt
from gdr_transport._description import ITEM_SIZES, Description, decode


@pytest.mark.parametrize("shape", [(), (0,), (3, 0, 70_000), (7,), (1, 1), (6, 35, 1, 121), (2,) * 15], ids=str)
@pytest.mark.parametrize("dtype", ["bool", "int16", "float32", "complex128"])
def test_shape_dtype_and_values_arrive(pair, shape, dtype):
    array = np.arange(math.prod(shape)).astype(dtype).reshape(shape)
    sending = pair[0].isend_array(array, 4)
    np.testing.assert_array_equal(pair[1].recv_array(4), array, strict=True)
    sending.wait()


def test_every_shape_of_up_to_eight_dimensions_fits_the_word():
    generator = random.Random(1)  # noqa: S311
    # The first has more divisors than any smaller number, and the second is the greatest count.
    for primes in ([2] * 6 + [3] * 4 + [5, 5, 7, 11, 13, 17, 19, 23], [2] * 40, [2] * 14 + [3] * 6 + [5] * 3 + [7, 11]):
        for _ in range(500):
            shape = [1] * generator.randint(1, 8)
            for prime in primes:
                shape[generator.choice([-1, generator.randrange(len(shape))])] *= prime
            description = Description("jax", is_on_gpu=True, dtype="bfloat16", shape=tuple(shape))
            assert decode(description.encode(), 2 * math.prod(shape)) == description


def test_no_word_describes_an_array_of_another_length():
    generator, accepted = random.Random(2), 0  # noqa: S311
    for _ in range(20_000):
        word = generator.getrandbits(generator.randint(8, 60)) << 4 | 0b1011
        nbytes = generator.choice([0, 1, 8, 97, 720, 1 << 20])
        if description := decode(word, nbytes):
            accepted += 1
            assert math.prod(description.shape) * ITEM_SIZES[description.dtype] == nbytes
            assert description.encode() == word
    assert accepted > 100


def test_a_refused_message_stays_waiting(pair):
    ours, theirs = pair
    ours.send_array(np.ones(100))
    with pytest.raises(gdrt.Error, match="longer than max_nbytes, 799") as caught:
        theirs.recv_array(max_nbytes=799)
    assert (caught.value.kind, caught.value.envelope.nbytes) == ("limit", 800)
    with pytest.raises(TypeError, match="like must be"):
        theirs.recv_array(like="cuda")
    assert theirs.recv_array(max_nbytes=800).sum() == 100

    ours.send(b"plain")
    with pytest.raises(ValueError, match="does not come from send_array"):
        theirs.recv_array()
    assert theirs.recv(bytearray(5)).nbytes == 5


def test_a_refused_message_stays_waiting_if_another_thread_takes_the_one_before(pair, monkeypatch):
    ours, theirs = pair
    ours.send_array(np.ones(1))
    ours.send_array(np.ones(100))
    empty = np.empty

    def be_overtaken(*arguments):
        theirs.recv(bytearray(8))
        return empty(*arguments)

    with monkeypatch.context() as patch:
        patch.setattr(np, "empty", be_overtaken)
        with pytest.raises(gdrt.Error, match="longer than max_nbytes"):
            theirs.recv_array(max_nbytes=8)
    assert theirs.recv_array(timeout=5).sum() == 100


def test_a_masked_array_does_not_arrive_without_its_mask(pair):
    with pytest.raises(ValueError, match="mask"):
        pair[0].send_array(np.ma.array([1, 2], mask=[False, True]))


def test_a_peer_cannot_have_a_framework_imported(pair):
    pair[0].send(b"\1\2", word=Description("cupy", is_on_gpu=True, dtype="uint8", shape=(2,)).encode())
    with pytest.raises(ValueError, match=r"not in use here \(cupy\)"):
        pair[1].recv_array()
    assert "cupy" not in sys.modules
    assert pair[1].recv_array(like=np.empty(0)).tolist() == [1, 2]


def test_what_cannot_be_described_is_refused(pair):
    for array, text in ((np.ones(2, ">f4"), "dtype >f4"), (np.ones((1,) * 16), "the shape"), (b"x", "not bytes")):
        with pytest.raises((ValueError, TypeError), match=text):
            pair[0].send_array(array)


def test_threads_that_share_a_tag_each_get_whole_arrays(pair):
    with ThreadPoolExecutor(4) as pool:
        receives = [pool.submit(pair[1].context.any_source().recv_array, mask=0) for _ in range(200)]
        for number in range(200):
            pair[0].send_array(np.full((number + 1, 3), number), number % 2)
        arrays = sorted((receive.result() for receive in receives), key=len)
    for number, array in enumerate(arrays):
        np.testing.assert_array_equal(array, np.full((number + 1, 3), number), strict=True)
