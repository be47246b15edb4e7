"""Awaiting, and cancelling tasks."""

import asyncio
import gc
import os
import signal
from pathlib import Path

import numpy as np
import pytest
from kit import LONG, pattern, program, started, stop
from test_endings import send_and_wait

import gdr_transport as gdrt


async def cancel(awaitable):
    task = asyncio.ensure_future(awaitable)
    await asyncio.sleep(0.01)
    task.cancel()
    with pytest.raises(asyncio.CancelledError):
        await task


def test_a_service_answers_many_clients_on_one_thread():
    async def answer(client):
        await client.isend_array(2 * await client.recv_array_async())

    async def ask(address, number):
        async with gdrt.Context() as context:
            server = await context.connect_async(address)
            await server.isend_array(np.full((100, 1000), number))
            return (await server.recv_array_async())[-1, -1]

    async def main():
        async with gdrt.Context() as context, asyncio.TaskGroup() as tasks:
            listener = context.listen("localhost:0")
            answers = [tasks.create_task(ask(listener.address, number)) for number in range(5)]
            for _ in answers:
                tasks.create_task(answer(await listener.accept_async()))
        assert [task.result() for task in answers] == [0, 2, 4, 6, 8]

    asyncio.run(main())


def test_two_tasks_await_one_request(pair):
    async def main():
        request = pair[1].irecv(bytearray(2))
        tasks = [asyncio.ensure_future(request) for _ in range(2)]
        await asyncio.sleep(0.01)
        pair[0].send(b"hi")
        assert [got.nbytes for got in await asyncio.gather(*tasks)] == [2, 2]

    asyncio.run(main())


def test_cancelled_calls_take_and_deliver_nothing(pair):
    ours, theirs = pair

    async def main():
        requests = [theirs.irecv(bytearray(LONG), 1), ours.isend(pattern(1), 2)]
        listener = theirs.context.listen("localhost:0")
        for call in (*requests, theirs.claim_async(1), theirs.recv_array_async(1), listener.accept_async()):
            await cancel(call)
        for request in requests:
            with pytest.raises(gdrt.CancelledError):
                request.wait()
        for tag in (1, 2):
            await ours.isend(b"next", tag)
            assert (await theirs.irecv(bytearray(LONG), tag)).nbytes == 4
        client = await ours.context.connect_async(listener.address)
        await client.isend(b"hi")
        assert (await (await listener.accept_async()).probe_async()).nbytes == 2

    asyncio.run(main())


def test_a_task_that_is_cancelled_before_it_has_run_cancels_its_request(pair):
    ours, theirs = pair

    async def main():
        tasks = [asyncio.ensure_future(it) for it in (theirs.irecv(bytearray(1)), theirs.isend(pattern(1)))]
        for task in tasks:
            task.cancel()
        await asyncio.wait(tasks)
        for sender, receiver in ((ours, theirs), (theirs, ours)):
            sender.send(b"next")
            assert receiver.recv(bytearray(LONG), timeout=5).nbytes == 4

    asyncio.run(main())


def test_a_request_can_be_made_a_task(pair):
    async def main():
        async with asyncio.TaskGroup() as tasks:
            receiving = tasks.create_task(pair[1].irecv(bytearray(LONG)))
            await asyncio.sleep(0.01)
            assert "Request" in repr(receiving)
            tasks.create_task(pair[0].isend(pattern(1)))
        assert receiving.result().nbytes == LONG
        with pytest.raises(gdrt.TimeoutError):
            await asyncio.create_task(pair[1].irecv(bytearray(1), timeout=0.01))

    asyncio.run(main())


@pytest.mark.parametrize("nbytes", [8, LONG])
def test_a_task_that_is_cancelled_after_its_message_has_come_puts_it_back(pair, nbytes):
    ours, theirs = pair

    async def main():
        first = bytearray(nbytes)
        task = asyncio.ensure_future(theirs.irecv(first))
        await asyncio.sleep(0.01)
        # It blocks the loop, so the task cannot run in between.
        ours.send(pattern(1, nbytes), synchronous=True)
        task.cancel()
        with pytest.raises(asyncio.CancelledError):
            await task
        first[:] = bytes(nbytes)
        ours.isend(pattern(2, nbytes))
        for seed in (1, 2):
            await theirs.irecv(first, timeout=10)
            assert first == pattern(seed, nbytes)

    asyncio.run(main())


@pytest.mark.parametrize("has_run", [False, True])
def test_a_receive_may_be_repeated_before_its_cancelled_task_has_ended(pair, has_run):
    ours, theirs = pair

    async def main():
        inbox = bytearray(3)
        task = asyncio.create_task(theirs.irecv(inbox))
        if has_run:
            await asyncio.sleep(0.01)
        ours.send(b"one", synchronous=True)
        ours.send(b"two")
        theirs.probe()
        task.cancel()
        for expected in (b"one", b"two"):
            await theirs.irecv(inbox, timeout=5)
            assert inbox == expected

    asyncio.run(main())


def test_time_outs_that_race_with_arrivals_lose_no_array(pair):
    ours, theirs = pair

    async def main():
        sends = [ours.isend_array(np.full(1 + number % 3 * 50_000, number)) for number in range(60)]
        for number in range(60):
            for attempt in range(10_000):
                try:
                    async with asyncio.timeout(attempt * 1e-4):
                        array = await theirs.recv_array_async()
                    break
                except TimeoutError:
                    continue
            assert (array == number).all()
        await asyncio.gather(*sends)

    asyncio.run(main())


def test_a_cancel_waits_until_the_array_is_free_without_blocking_the_loop():
    async def main():
        async with gdrt.Context(links="tcp") as context:
            with started(program(send_and_wait, context.address())) as sender:
                peer = context.endpoint((await context.any_source().probe_async()).peer)
                stop(sender)
                inbox = bytearray(LONG)
                task = asyncio.ensure_future(peer.irecv(inbox))
                await asyncio.sleep(0.01)
                task.cancel()
                await asyncio.sleep(0.2)
                assert not task.done()
                sender.send_signal(signal.SIGCONT)
                with pytest.raises(asyncio.CancelledError):
                    await task
                inbox[:] = bytes(LONG)
                await peer.irecv(inbox)
                assert inbox == pattern(1)

    asyncio.run(main())


def test_a_message_that_is_on_its_way_back_does_not_block_the_loop():
    async def main():
        async with gdrt.Context(links="tcp") as context:
            with started(program(send_and_wait, context.address())) as sender:
                peer = context.endpoint((await context.any_source().probe_async()).peer)
                stop(sender)
                peer.irecv(bytearray(LONG)).cancel()
                inbox = bytearray(LONG)
                assert (await peer.probe_async(timeout=5)).nbytes == LONG
                with pytest.raises(gdrt.TimeoutError):
                    await peer.irecv(inbox, timeout=0.01)
                await cancel(peer.irecv(inbox, timeout=5))
                asyncio.get_running_loop().call_later(0.02, sender.send_signal, signal.SIGCONT)
                await peer.irecv(inbox, timeout=5)
                assert inbox == pattern(1)

    asyncio.run(main())


def test_a_service_learns_of_a_death_and_goes_on():
    async def main():
        async with gdrt.Context() as context:
            events = context.peer_events()
            receives = [context.any_source(ignore_losses=it).irecv(bytearray(2), 9) for it in (False, True)]
            with started(program(send_and_wait, context.address())):
                connected = await events.wait_async()
            lost = await events.wait_async()
            assert (connected.kind, lost.kind, lost.peer) == ("connected", "lost", connected.peer)
            with pytest.raises(gdrt.PeerLostError, match="its process ended") as caught:
                await receives[0]
            assert caught.value.peer == lost.peer
            await context.connect(context.address()).isend(b"hi", 9)
            assert (await receives[1]).nbytes == 2

    asyncio.run(main())


def test_event_loops_leave_no_descriptors(pair):
    async def main():
        await pair[0].isend(b"")

    def descriptors():
        gc.collect()
        return sum("eventfd" in os.path.realpath(it) for it in Path("/proc/self/fd").iterdir())

    before = descriptors()
    for _ in range(10):
        asyncio.run(main())
    assert descriptors() <= before
