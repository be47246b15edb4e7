"""Ctrl-C, garbage collection and the interpreter's exit."""

import gc
import multiprocessing
import os
import signal
import socket
import subprocess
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
from test_frameworks import need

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
        receiving = peer.irecv(inbox, timeout=5)
        assert not receiving.done()
        sender.send_signal(signal.SIGCONT)
        receiving.wait()
        assert inbox == pattern(1)


def test_an_interrupted_receive_and_another_into_its_array_do_not_mix_their_messages():
    with gdrt.Context(links="tcp") as context, started(program(send_and_wait, context.address())) as sender:
        peer, echo = context.endpoint(context.any_source().probe().peer), context.connect(context.address())
        stop(sender)
        inbox, other = bytearray(LONG), bytearray(LONG)
        with interrupted():
            peer.recv(inbox)
        echo.send(b"echo")
        receiving = echo.irecv(inbox)
        sender.send_signal(signal.SIGCONT)
        peer.recv(other)
        assert (receiving.wait().nbytes, inbox[:4], other) == (4, b"echo", pattern(1))


@pytest.mark.parametrize("is_listed", [False, True])
def test_an_interrupted_receive_keeps_the_storage_of_its_tensor(is_listed):
    need("torch", "cpu")
    import torch

    with gdrt.Context(links="tcp") as context, started(program(send_and_wait, context.address())) as sender:
        peer, memory = context.endpoint(context.any_source().probe().peer), np.zeros(LONG, np.uint8)
        tensor, is_alive, inbox = torch.from_numpy(memory), weakref.ref(memory), bytearray(LONG)
        del memory
        stop(sender)
        with interrupted():
            peer.recv([tensor] if is_listed else tensor)
        tensor.data = torch.zeros(1, dtype=torch.uint8)
        assert is_alive() is not None
        sender.send_signal(signal.SIGCONT)
        peer.recv(inbox)
        assert inbox == pattern(1)
        eventually(lambda: is_alive() is None)


def test_a_receive_that_is_replaced_keeps_its_message(pair):
    inbox = bytearray(3)
    request = pair[1].irecv(inbox)
    pair[0].send(b"one", synchronous=True)
    request = pair[1].irecv(inbox)
    pair[0].send(b"two")
    assert (request.wait().nbytes, inbox) == (3, b"one")


@pytest.mark.parametrize("is_blocking", [False, True])
def test_a_message_that_another_receive_has_overwritten_is_not_passed_on(pair, is_blocking):
    inbox = bytearray(3)
    requests = [pair[1].irecv(inbox)]
    pair[0].send(b"one", synchronous=True)
    pair[0].send(b"two")
    pair[1].probe()
    requests.append((pair[1].recv if is_blocking else pair[1].irecv)(inbox))
    del requests[0]
    with pytest.raises(ValueError, match="a buffer of its own"):
        pair[1].recv(bytearray(3), timeout=5)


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


def start_sends_and_exit(address):
    peer = gdrt.Context().connect(address)
    peer.isend(pattern(1))
    peer.isend(np.frombuffer(pattern(2), np.uint8)[::-1], synchronous=True)
    peer.isend(b"", synchronous=True)


@pytest.mark.parametrize("link", ["shm", "tcp"])
def test_sends_can_be_received_after_their_sender_has_exited(link):
    with gdrt.Context(links=link) as context:
        assert run(program(start_sends_and_exit, context.address())) == ("", "")
        inbox = bytearray(LONG)
        for expected in (pattern(1), pattern(2)[::-1], b""):
            assert inbox[: context.any_source().recv(inbox, timeout=5).nbytes] == expected


def start_a_receive_and_stop(address):
    peer, inbox = gdrt.Context().connect(address), bytearray(LONG)
    message = peer.claim()
    os.kill(os.getpid(), signal.SIGSTOP)
    message.recv(inbox)
    assert inbox == pattern(1)


def exit_while_the_receiver_is_stopped():
    context = gdrt.Context()
    events = context.peer_events()
    receiver = subprocess.Popen(program(start_a_receive_and_stop, context.address()))
    context.endpoint(events.wait().peer).isend(pattern(1))
    os.waitid(os.P_PID, receiver.pid, os.WSTOPPED)
    # This is past the time that a close gives a send.
    timer = threading.Timer(5.5, receiver.send_signal, [signal.SIGCONT])
    timer.daemon = True
    timer.start()


def test_an_exit_waits_for_a_stopped_receiver():
    _, errors = run(program(exit_while_the_receiver_is_stopped))
    assert [line for line in errors.splitlines() if "is still waiting" not in line] == []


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


def exit_with_everything_waiting(close_timeout):
    context = gdrt.Context(close_timeout=close_timeout)
    peer, listener = context.connect(context.address()), context.listen("localhost:0")
    for call in (lambda: peer.recv(bytearray(1), 1), lambda: peer.probe(2), listener.accept):
        threading.Thread(target=call, daemon=True).start()
    peer.isend(pattern(1))
    time.sleep(0.05)


@pytest.mark.parametrize("close_timeout", ["200ms", None])
def test_an_exit_neither_hangs_nor_hides_a_send_that_nobody_receives(close_timeout):
    _, errors = run(program(exit_with_everything_waiting, close_timeout))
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
