"""Sends, receives, probes, reports and errors, in host memory."""

import pickle
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from kit import LONG, eventually, interrupted, pattern

import gdr_transport as gdrt


@pytest.mark.parametrize("link", ["shm", "tcp"])
@pytest.mark.parametrize("nbytes", [0, 1, 40_000, 5 * LONG])
def test_bytes_arrive_and_are_reported(link, nbytes):
    with gdrt.Context(links=[link]) as context, gdrt.Context() as server, server.listen("localhost:0") as listener:
        ours, theirs = context.connect(listener.address), listener.accept()
        sending = ours.isend(pattern(1, nbytes), tag=2**64 - 1, word=2**63)
        inbox = bytearray(nbytes + 3)
        got = theirs.recv(inbox, 2**64 - 1)
        assert inbox == pattern(1, nbytes) + bytes(3)
        assert (got.nbytes, got.tag, got.word, got.peer) == (nbytes, 2**64 - 1, 2**63, theirs.id)
        assert (got.path, got.link, ours.link, got.copier) == ("host", link, link, None)
        assert str(got).startswith(f"{nbytes} bytes by host ({got.method}) over {link}")
        assert sending.wait().nbytes == sending.wait().nbytes == nbytes
        assert context.counters()["sent.host.bytes"] == server.counters()["received.host.bytes"] == nbytes


def test_tags_and_masks_choose_the_message(pair):
    ours, theirs = pair
    for tag in (0x10, 0x21, 0x22):
        ours.send(bytes([tag]), np.int64(tag))
    inbox = bytearray(1)
    assert theirs.recv(inbox, 0x22).tag == inbox[0] == 0x22
    assert theirs.recv(inbox, 0x20, mask=0xF0).tag == inbox[0] == 0x21
    got = theirs.context.any_source().recv(inbox, mask=0)
    assert (got.tag, theirs.context.endpoint(got.peer)) == (0x10, theirs)


def test_sendrecv_swaps_long_messages_even_in_place(pair):
    arrays = [bytearray(pattern(1)), bytearray(pattern(2))]
    with ThreadPoolExecutor() as pool:
        list(pool.map(lambda end, array: end.sendrecv(array, array), pair, arrays))
    assert arrays == [pattern(2), pattern(1)]
    view = memoryview(arrays[0])
    with pytest.raises(ValueError, match="overlap"):
        pair[0].sendrecv(view[:8], view[4:12])


def test_a_sendrecv_whose_send_fails_leaves_the_message_that_came(pair):
    ours, theirs = pair
    theirs.send(b"answer")
    inbox = bytearray(6)
    with pytest.raises(TimeoutError):
        ours.sendrecv(pattern(1), inbox, timeout=0.05)
    assert ours.recv(inbox, timeout=10).nbytes == 6


def test_probes_look_and_claims_take(pair):
    ours, theirs = pair
    assert theirs.try_probe(5) is theirs.try_claim(5) is None
    ours.send(b"first", 5, word=9)
    ours.send(b"second", 5)
    ours.send(b"third", 5)
    envelope = theirs.probe(5)
    assert (envelope.nbytes, envelope.tag, envelope.word, envelope.peer) == (5, 5, 9, theirs.id)
    first = theirs.claim(5)
    assert first.envelope == envelope
    theirs.claim(5).discard()
    inbox = bytearray(5)
    theirs.recv(inbox, 5)
    assert inbox == b"third"
    with pytest.raises(ValueError, match="read-only"):
        first.recv(b"12345")
    first.recv(inbox)
    assert inbox == b"first"
    with pytest.raises(ValueError, match="already been received"):
        first.recv(inbox)


@pytest.mark.parametrize("timeout", [0, 0.15])
def test_time_outs_are_pythons_and_consume_nothing(pair, timeout):
    ours, theirs = pair
    inbox = bytearray(LONG)
    for call in (
        lambda: theirs.recv(inbox, timeout=timeout),
        lambda: theirs.probe(timeout=timeout),
        lambda: theirs.claim(timeout=timeout),
        lambda: theirs.recv_array(timeout=timeout),
        lambda: ours.send(pattern(1), timeout=timeout),
        lambda: ours.send(b"short", timeout=timeout, synchronous=True),
    ):
        with pytest.raises(TimeoutError, match="matched tag 0 in time") as caught:
            call()
        assert isinstance(caught.value, gdrt.Error)
    ours.send(b"next", timeout=float("inf"))
    assert theirs.recv(inbox).nbytes == 4


def test_a_timed_wait_leaves_the_request_running(pair):
    ours, theirs = pair
    request = theirs.irecv(bytearray(2))
    with pytest.raises(TimeoutError, match="still running"):
        request.wait(0.01)
    assert not request.done()
    ours.send(b"hi")
    eventually(request.done)
    assert request.wait(0).nbytes == 2


@pytest.mark.parametrize("ending", ["timeout", "cancel", "ctrl-c"])
def test_a_receive_that_is_repeated_into_the_same_array_gets_each_message_once(pair, ending):
    ours, theirs = pair
    inbox = bytearray(1)
    earlier = theirs.irecv(inbox)
    if ending != "cancel":
        with interrupted() if ending == "ctrl-c" else pytest.raises(TimeoutError):
            earlier.wait(None if ending == "ctrl-c" else 0)
    ours.send(b"1", synchronous=True)
    ours.send(b"2")
    if ending == "cancel":
        earlier.cancel()
    for expected in (b"1", b"2"):
        theirs.irecv(inbox).wait(10)
        assert inbox == expected
    with pytest.raises(gdrt.CancelledError):
        earlier.wait()


def test_a_timed_wait_survives_a_receive_into_another_array(pair):
    ours, theirs = pair
    first, second = bytearray(1), bytearray(1)
    request = theirs.irecv(first)
    with pytest.raises(TimeoutError):
        request.wait(0)
    ours.send(b"1")
    ours.send(b"2")
    theirs.recv(second)
    assert (request.wait().nbytes, first, second) == (1, b"1", b"2")


def test_another_thread_runs_during_a_wait_and_can_cancel(pair):
    request = pair[0].irecv(bytearray(2))
    threading.Timer(0.05, request.cancel).start()
    with pytest.raises(gdrt.CancelledError):
        request.wait()


def test_many_threads_share_an_endpoint(pair):
    ours, theirs = pair

    def echo(tag):
        inbox = bytearray(50_000)
        for seed in range(30):
            sending = ours.isend(pattern(tag + seed, len(inbox)), tag)
            theirs.recv(inbox, tag)
            assert inbox == pattern(tag + seed, len(inbox))
            sending.wait()

    with ThreadPoolExecutor(6) as pool:
        list(pool.map(echo, range(6)))


def test_a_truncated_message_names_its_length_and_the_error_can_leave_a_worker(pair):
    ours, theirs = pair
    ours.send(b"too long")
    inbox = bytearray(3)
    with pytest.raises(gdrt.TruncatedError) as caught:
        theirs.recv(inbox)
    assert (inbox, caught.value.envelope.nbytes, caught.value.peer) == (b"too", 8, theirs.id)
    copy = pickle.loads(pickle.dumps(caught.value))  # noqa: S301
    assert (type(copy), str(copy), copy.kind) == (gdrt.TruncatedError, str(caught.value), "truncated")


def test_a_close_is_a_connection_error_on_both_sides(pair):
    ours, theirs = pair
    ours.close()
    for call in (lambda: theirs.recv(bytearray(1)), lambda: ours.isend(b"x")):
        with pytest.raises(ConnectionError, match="closed") as caught:
            call()
        assert caught.type is gdrt.ClosedError


def test_a_forbidden_path_is_explained_and_refused():
    with gdrt.Context(paths="cuda-ipc", cross_memory=False) as context:
        assert context.settings()["GDRT_CROSS_MEMORY"] == "off"
        peer = context.connect(context.address())
        explanation = peer.explain(b"x")
        assert (explanation.path, explanation.why_not("host")) == (None, "forbidden")
        assert "GDRT_PATHS" in str(explanation)
        with pytest.raises(ValueError, match="the paths are cuda-ipc"):
            explanation.why_not("ipc")
        with pytest.raises(gdrt.Error) as caught:
            peer.send(b"x")
        assert (caught.value.kind, caught.value.reason) == ("no-path", "forbidden")


def test_bad_arguments_are_named(pair):
    peer = pair[0]
    for call, text in (
        (lambda: peer.send(b"", tag=-1), "tag is -1"),
        (lambda: peer.send(b"", word=2**64), "word is"),
        (lambda: peer.probe(mask="all"), "mask is 'all'"),
        (lambda: peer.recv(bytearray(), timeout=-1), "timeout is -1"),
        (lambda: peer.recv_array(timeout=float("nan")), "timeout is NaN"),
        (lambda: gdrt.Context(pathz="host"), "GDRT_PATHZ"),
        (lambda: peer.context.connect(b"junk"), "address"),
        (lambda: peer.context.connect(("localhost", 1)), "not tuple"),
        (lambda: peer.send(b"", stream=12345), "stream must be"),
        (lambda: pickle.dumps(peer), "another process"),
    ):
        with pytest.raises((ValueError, TypeError), match=text):
            call()


def test_a_listener_times_out_and_its_close_ends_a_waiting_accept():
    with gdrt.Context() as context:
        listener = context.listen("localhost:0")
        with pytest.raises(TimeoutError, match="no peer connected"):
            listener.accept(0.01)
        threading.Timer(0.05, listener.close).start()
        with pytest.raises(gdrt.ClosedError):
            listener.accept()
        context.listen(listener.address).close()
