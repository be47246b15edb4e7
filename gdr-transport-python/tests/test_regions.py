"""Gets and puts."""

import asyncio
import gc
import signal
import sys
import weakref

import driver
import numpy as np
import pytest
from kit import LONG, PATIENCE, eventually, interrupted, pattern, program, require, run, started, stop

import gdr_transport as gdrt


def pages(count=16):
    return np.arange(count * 1024, dtype=np.int32).reshape(count, -1)


def test_a_get_reads_blocks_and_tells_the_owner(pair):
    with pair[0].context.expose(pages(), writable=False) as region:
        remote, ours = pair[1].attach(region.key), np.zeros_like(pages(4))
        assert remote.nbytes == region.nbytes == 16 * 4096
        got = remote.get(ours.ravel(), block=4096, local=[3, 0], remote=np.array([9, 2]), notify=9, word=5)
        assert got.nbytes == 4 * np.count_nonzero(ours) == 8192
        np.testing.assert_array_equal(ours[[3, 0]], pages()[[9, 2]])
        assert pair[0].recv(bytearray(), 9, timeout=5).word == 5

        remote.get(ours[::-1], block=4096, remote=range(0, 8, 2), offset=4096)
        np.testing.assert_array_equal(ours[::-1], pages()[1:9:2])
        remote.get([ours[1, :2], ours[0, :1]], offset=40)
        assert (*ours[1, :2], ours[0, 0]) == (10, 11, 12)
        assert pair[0].try_probe(mask=0) is None


def test_puts_can_be_awaited(pair):
    async def main():
        async with pair[0].context.expose(np.zeros_like(pages()), writable=True) as region:
            remote, ours = pair[1].attach(bytearray(region.key)), pages()

            def put(at):
                return remote.iput(ours, block=4096, local=[at], remote=[15 - at], notify=1)

            await asyncio.gather(*(put(at) for at in range(15)))
            remote.put(ours[15])
            await remote.iget(ours)
        for array in (region.array, ours):
            np.testing.assert_array_equal(array, pages()[::-1])
        with pytest.raises(ValueError, match="key"):
            await remote.iget(ours)

    asyncio.run(main())


def test_what_is_wrong_is_refused(pair):
    context, ours = pair[0].context, pages(2)
    region = context.expose(bytes(8192))
    remote = pair[1].attach(region.key)
    for call, text in (
        (lambda: context.expose(bytes(8), writable=True), "read-only"),
        (lambda: context.expose(ours.T), "one contiguous array"),
        (lambda: context.expose([ours]), "one contiguous array"),
        (lambda: pair[1].attach(b"short"), "key"),
        (lambda: remote.put(ours), "reading only"),
        (lambda: remote.iget(bytes(8)), "read-only"),
        (lambda: remote.get(ours, offset=1), "run past"),
        (lambda: remote.get(ours, offset=-1), "offset is -1"),
        (lambda: remote.get(ours, block=4096, local=[0], remote=[2]), "run past"),
        (lambda: remote.get(ours, block=4096, local=[0], remote=[0, 1]), "picks 8192 bytes"),
        (lambda: remote.get(ours, block=4096, local=[1, 1], remote=[0, 1]), "twice"),
        (lambda: remote.get(ours, local=[0], remote=[0]), "needs block="),
        (lambda: remote.get(ours, block=4096), "local= or remote="),
    ):
        with pytest.raises(ValueError, match=text):
            call()
    np.testing.assert_array_equal(ours, pages(2))


def test_a_region_keeps_its_array_until_it_is_dropped(pair):
    array = pages()
    region, is_alive = pair[0].context.expose(array), weakref.ref(array)
    remote, ours = pair[1].attach(region.key), np.zeros_like(array)
    del array, region.array
    gc.collect()
    remote.get(ours)
    np.testing.assert_array_equal(ours, pages())
    del region
    eventually(lambda: is_alive() is None)
    with pytest.raises(ValueError, match="key"):
        remote.get(ours)


def expose_and_wait(address):
    global kept  # noqa: PLW0603
    peer = gdrt.Context().connect(address)
    kept = peer.context.expose(pattern(1))
    peer.send(kept.key)
    sys.stdin.read()


def test_a_get_from_a_stopped_owner_can_be_interrupted_and_the_owner_exits_with_its_region_open():
    with gdrt.Context() as context, started(program(expose_and_wait, context.address())) as owner:
        key, ours = bytearray(32), bytearray(LONG)
        remote = context.endpoint(context.any_source().recv(key, timeout=PATIENCE).peer).attach(key)
        stop(owner)
        with interrupted():
            remote.get(ours)
        owner.send_signal(signal.SIGCONT)
        remote.get(ours)
        assert ours == pattern(1)
        assert (owner.communicate(timeout=PATIENCE), owner.returncode) == (("", ""), 0)


def leave_a_put_running(address, key):
    gdrt.Context().connect(address).attach(key).iput(pattern(2))


def test_an_exit_finishes_a_put():
    with gdrt.Context() as context, context.expose(bytearray(LONG), writable=True) as region:
        assert run(program(leave_a_put_running, context.address(), region.key)) == ("", "")
        assert region.array == pattern(2)


def test_an_exposure_and_a_put_come_after_the_current_stream(pair):
    require("gpu", driver.why_no_gpu())
    theirs, ours, inbox = driver.ExchangeArray(), driver.ExchangeArray(), bytearray(LONG)
    pair[0].warm_up(0)
    with driver.Stream():
        theirs.fill(7, after=0.15)
        region = pair[0].context.expose(theirs, writable=True)
        remote = pair[1].attach(region.key)
        remote.get(inbox)
        assert set(inbox) == {7}
        ours.fill(9, after=0.15)
        remote.put(ours)
    assert theirs.values() == {9}
    region.close()
