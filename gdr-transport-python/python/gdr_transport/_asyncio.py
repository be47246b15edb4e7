"""Awaiting the extension module's requests and operations."""

from __future__ import annotations

import asyncio
import weakref
from typing import TYPE_CHECKING, Any, TypeVar

from ._native import Notifier, Request

if TYPE_CHECKING:
    from collections.abc import Coroutine

    from ._native import Operation, Transfer

T = TypeVar("T")


class _Waiters:
    """The tasks of one event loop that wait for the library, by the id of what they wait for."""

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self.notifier = Notifier()
        self.futures: dict[int, set[asyncio.Future[None]]] = {}
        # What each task that was made from a request is running.
        self.steps: dict[object, Coroutine[Any, None, Transfer]] = {}
        # The request that each task awaits, and how many cancels the task had had by then.
        self.requests: dict[asyncio.Task[Any] | None, tuple[Request, int]] = {}
        loop.add_reader(self.notifier.fileno(), self._on_readable)

    def _on_readable(self) -> None:
        for key in self.notifier.take_woken():
            self.wake(key)

    def wake(self, key: int) -> None:
        for future in self.futures.pop(key, ()):
            # A task that its closed loop has left behind ends when it is collected.
            if not future.done() and not future.get_loop().is_closed():
                future.set_result(None)


# A loop keeps its waiters alive through the reader, until it is closed.
_by_loop: weakref.WeakValueDictionary[asyncio.AbstractEventLoop, _Waiters] = weakref.WeakValueDictionary()


def _waiters(loop: asyncio.AbstractEventLoop) -> _Waiters:
    return _by_loop.get(loop) or _by_loop.setdefault(loop, _Waiters(loop))


async def finished(awaited: Request | Operation[Any]) -> None:
    """Wait until it has finished. A cancel leaves it running."""
    loop, key = asyncio.get_running_loop(), id(awaited)
    waiters = _waiters(loop)
    try:
        while not awaited._poll(waiters.notifier, key):
            future = loop.create_future()
            waiters.futures.setdefault(key, set()).add(future)
            await future
    finally:
        # Other tasks may be waiting for the same request, whose one waker this task has used.
        waiters.wake(key)


async def outcome(operation: Operation[T]) -> T:
    """Await an operation, and end it if the task is cancelled."""
    try:
        await finished(operation)
    except BaseException:
        operation.end()
        raise
    return operation.wait()


async def transfer(request: Request, thrown: BaseException | None = None) -> Transfer:
    """Await a request. If the task is cancelled, so is the request, and a receive puts its message back."""
    requests, task = _waiters(asyncio.get_running_loop()).requests, asyncio.current_task()
    requests[task] = request, task.cancelling() if task else 0
    try:
        if thrown is not None:
            raise thrown
        await finished(request)
    except asyncio.CancelledError:
        request.cancel()
        try:
            # One that has matched is still using its array.
            await finished(request)
        finally:
            request.close()
        raise
    finally:
        requests.pop(task, None)
    return request.wait()


def notice_cancels() -> None:
    """Cancel the requests of the tasks that have been cancelled, and have yet to run and find that out."""
    try:
        loop = asyncio.get_running_loop()
    except RuntimeError:
        return
    requests = _waiters(loop).requests
    for task in asyncio.all_tasks(loop):
        request, earlier_cancels = requests.get(task) or (task.get_coro(), 0)
        if task.cancelling() > earlier_cancels and isinstance(request, Request):
            request.cancel()


def step(request: Request, thrown: BaseException | None = None) -> Any:
    """Run a task that was made from a request, up to its next wait.

    asyncio wraps a mere awaitable in a coroutine. A task that was cancelled before its first step would never start
    that, and its receive would stay to take a message.
    """
    steps, task = _waiters(asyncio.get_running_loop()).steps, asyncio.current_task()
    if (coroutine := steps.pop(task, None)) is None:
        coroutine, thrown = transfer(request, thrown), None
    future = coroutine.send(None) if thrown is None else coroutine.throw(thrown)
    steps[task] = coroutine
    return future
