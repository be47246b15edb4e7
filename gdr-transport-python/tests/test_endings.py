"""Ctrl-C, garbage collection and the interpreter's exit."""

import gc
import multiprocessing
import os
import signal
import socket
import sys
import threading
import time
import weakref

import numpy as np
import pytest
from kit import (
    LONG,
    PATIENCE,
    eventually,
    finish,
    interrupted,
    interrupted_just_before,
    pattern,
    program,
    run,
    started,
    stop,
)

import gdr_transport as gdrt


def send_and_wait(address):
    gdrt.Context().connect(address).send(pattern(1))
    sys.stdin.read()


@pytest.mark.parametrize("call", ["recv", "send", "sendrecv", "probe", "claim", "recv_array"])
def test_ctrl_c_ends_a_call_and_leaves_nothing_behind(pair, call):
    ours, theirs = pair
    arguments = {"recv": [bytearray(8)], "send": [pattern(1)], "sendrecv": [pattern(1), bytearray(8)]}.get(call, [])
    with interrupted():
        getattr(ours, call)(*arguments)
    for sender, receiver in ((ours, theirs), (theirs, ours)):
        sender.send(b"next")
        assert receiver.recv(bytearray(LONG), timeout=10).nbytes == 4


@pytest.mark.parametrize("call", ["recv", "sendrecv", "claim", "recv_array"])
def test_a_message_that_comes_just_after_ctrl_c_stays(pair, call):
    ours, theirs = pair
    arguments = {"recv": [bytearray(8)], "sendrecv": [b"", bytearray(8)]}.get(call, [])
    with interrupted_just_before(lambda: theirs.send_array(np.array([7]))):
        getattr(ours, call)(*arguments)
    assert ours.recv_array(timeout=5) == 7


def test_a_peer_that_comes_just_after_ctrl_c_stays():
    with gdrt.Context() as context, gdrt.Context() as other:
        listener, events, clients = context.listen("localhost:0"), context.peer_events(), []
        with interrupted_just_before(lambda: clients.append(other.connect(listener.address))):
            listener.accept()
        client = listener.accept(5)
        assert events.wait(5).kind == "connected"
        with interrupted_just_before(clients[0].close):
            events.wait()
        assert events.wait(5)[:2] == ("closed", client.id)


def test_ctrl_c_leaves_a_request_running(pair):
    request = pair[1].irecv(bytearray(2))
    with interrupted():
        request.wait()
    pair[0].send(b"hi")
    assert request.wait().nbytes == 2


def test_ctrl_c_ends_the_waits_for_peers():
    with gdrt.Context(connect_timeout="600s") as context, socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        listener, events = context.listen("localhost:0"), context.peer_events()
        for call in (listener.accept, events.wait, lambda: context.connect(f"127.0.0.1:{deaf.getsockname()[1]}")):
            with interrupted():
                call()
        client = context.connect(listener.address)
        assert listener.accept().link == client.link
        assert events.wait().kind == "connected"


def test_ctrl_c_ends_a_receive_from_a_stopped_peer_and_the_next_gets_the_message():
    with gdrt.Context(links="tcp") as context, started(program(send_and_wait, context.address())) as sender:
        peer = context.endpoint(context.any_source().probe().peer)
        stop(sender)
        inbox = bytearray(LONG)
        with interrupted():
            peer.recv(inbox)
        with pytest.raises(TimeoutError):
            peer.recv(inbox, timeout=0.01)
        assert peer.irecv(bytearray(), tag=1).cancel() is None, "another tag is not held up"
        threading.Timer(0.05, sender.send_signal, [signal.SIGCONT]).start()
        peer.recv(inbox, timeout=PATIENCE)
        assert inbox == pattern(1)


def test_a_send_whose_request_is_dropped_arrives_and_then_frees_its_array(pair):
    outgoing = np.full(LONG, 7, np.uint8)
    is_alive = weakref.ref(outgoing)
    pair[0].isend(outgoing)
    del outgoing
    gc.collect()
    time.sleep(0.05)
    assert is_alive() is not None
    inbox = np.zeros(LONG, np.uint8)
    pair[1].recv(inbox, timeout=10)
    assert (inbox == 7).all()
    eventually(lambda: is_alive() is None)


def test_a_receive_whose_request_is_dropped_takes_no_message(pair):
    abandoned, inbox = bytearray(2), bytearray(2)
    pair[1].irecv(abandoned)
    pair[0].send(b"hi")
    pair[1].recv(inbox, timeout=10)
    assert (abandoned, inbox) == (bytes(2), b"hi")


def test_a_collected_context_closes_once_its_sends_have_arrived():
    with gdrt.Context() as context:
        gdrt.Context().connect(context.address()).isend(pattern(1))
        gc.collect()
        inbox = bytearray(LONG)
        peer = context.endpoint(context.any_source().recv(inbox, timeout=10).peer)
        assert inbox == pattern(1)
        with pytest.raises(gdrt.ClosedError):
            peer.recv(inbox, timeout=10)


kept = []


def send_and_return(address):
    peer = gdrt.Context().connect(address)
    kept.extend([peer, peer.isend(pattern(1)), peer.irecv(bytearray(1))])
    peer.isend(pattern(2))
    # The interpreter waits for this thread, so the context has to stay open for it.
    threading.Timer(0.1, peer.send, [b"last"]).start()


def receive_late(context):
    peer = context.endpoint(context.any_source().probe(timeout=PATIENCE).peer)
    time.sleep(0.4)
    inbox = bytearray(LONG)
    for seed in (1, 2):
        peer.recv(inbox)
        assert inbox == pattern(seed)
    assert peer.recv(inbox).nbytes == 4
    with pytest.raises(gdrt.ClosedError):
        peer.recv(inbox)


@pytest.mark.parametrize("link", ["shm", "tcp"])
def test_an_exit_delivers_what_was_sent(link):
    with gdrt.Context(links=link) as context, started(program(send_and_return, context.address())) as sender:
        receive_late(context)
        assert finish(sender) == ("", "")


def start_with_multiprocessing(method):
    with gdrt.Context() as context:
        child = multiprocessing.get_context(method).Process(target=send_and_return, args=[context.address()])
        child.start()
        receive_late(context)
        child.join()
        assert child.exitcode == 0


@pytest.mark.parametrize("method", ["fork", "forkserver", "spawn"])
def test_a_child_of_multiprocessing_delivers_what_it_sent(method):
    assert run(program(start_with_multiprocessing, method), PYTHONWARNINGS="ignore") == ("", "")


def exit_with_everything_waiting():
    context = gdrt.Context(close_timeout="200ms")
    peer, listener = context.connect(context.address()), context.listen("localhost:0")
    for call in (lambda: peer.recv(bytearray(1), 1), lambda: peer.probe(2), listener.accept):
        threading.Thread(target=call, daemon=True).start()
    peer.isend(pattern(1))
    time.sleep(0.05)


def test_an_exit_neither_hangs_nor_hides_a_send_that_nobody_receives():
    _, errors = run(program(exit_with_everything_waiting))
    assert "were given up" in errors
    assert "Traceback" not in errors


def fork_with_requests_running():
    context = gdrt.Context()
    peer, inbox = context.connect(context.address()), bytearray(LONG)
    requests = [peer.isend(pattern(1), 1), peer.irecv(inbox, 2)]
    if not (child := os.fork()):
        with pytest.raises(gdrt.Error, match="make a new context in the child"):
            peer.send(b"")
        requests.clear()
        own = gdrt.Context()
        assert own.connect(own.address()).sendrecv(b"x", inbox).nbytes == 1
        return
    assert os.waitpid(child, 0)[1] == 0
    peer.recv(inbox, 1)
    assert inbox == pattern(1)
    peer.send(pattern(2), 2)
    assert [request.wait().nbytes for request in requests] == [LONG, LONG]


def test_a_forked_child_leaves_its_parents_context_alone():
    assert run(program(fork_with_requests_running), PYTHONWARNINGS="ignore") == ("", "")
