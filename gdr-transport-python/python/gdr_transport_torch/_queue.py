"""The order of a group's collectives, and the thread that runs the asynchronous ones.

Only threads wait for other ranks. If a stream did, then a `cudaFree` or a kernel's first launch, which wait for every
stream, could hold up the very call that the other rank is waiting for.
"""

from __future__ import annotations

import collections
import concurrent.futures
import contextlib
import copy
import queue
import threading
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
import torch.distributed as dist

import gdr_transport as gdrt

from ._collectives import plain

if TYPE_CHECKING:
    from collections.abc import Callable

_NO_CAPTURE = "gdrt's operations cannot be captured in a CUDA graph; call them between graphs"


class Job(NamedTuple):
    """An asynchronous collective."""

    collective: Callable[..., None]
    arguments: list[Any]
    events: dict[int, torch.Event]
    """For each GPU of its tensors, the end of the work that was on the current stream."""
    outcome: concurrent.futures.Future[None]


class Queue:
    """Runs collectives one at a time, in the order of their calls. Whichever thread has the turn runs the next."""

    def __init__(self, world: gdrt.World) -> None:
        self._world = world
        self._jobs: collections.deque[Job] = collections.deque()
        self._turn = threading.RLock()
        self._streams: dict[int, torch.Stream] = {}
        self._wakeups: queue.SimpleQueue[bool] = queue.SimpleQueue()
        self._is_stopped = False
        # The thread that is running a future's callbacks. Their collectives go ahead of those that are queued, and so
        # have the same place as on a rank where the future was complete before it got its callback.
        self._calling_back: int | None = None
        self._thread = threading.Thread(target=self._serve, name="gdrt-torch", daemon=True)
        self._thread.start()

    def run(self, collective: Callable[..., None], arguments: tuple[Any, ...]) -> None:
        """Run a collective on this thread and its current stream, after those that are queued."""
        has_begun = False
        try:
            with self._turn:
                while self._jobs and self._calling_back is None:
                    self._run_job(self._jobs.popleft())
                has_begun = True
                collective(self._world, *arguments)
        except BaseException as error:
            # Ctrl-C may have made this rank skip the collective, and its next one must not take that place.
            if not has_begun or not isinstance(error, Exception):
                self._world.abort()
            if isinstance(error, gdrt.Error):
                raise translated(error) from error
            raise

    def submit(self, collective: Callable[..., None], arguments: tuple[Any, ...]) -> Job:
        """Queue a collective, which comes after the work that is now on the current stream."""
        devices: set[int] = set()
        held = _held(list(arguments), devices)
        if devices and torch.cuda.is_current_stream_capturing():
            raise NotImplementedError(_NO_CAPTURE)
        events = {device: torch.accelerator.current_stream(device).record_event() for device in devices}
        job = Job(collective, held, events, concurrent.futures.Future())
        if self._calling_back == threading.get_ident():
            self._run_job(job)
        elif self._is_stopped:
            raise dist.DistBackendError("gdrt: the process group has been destroyed")
        else:
            self._jobs.append(job)
            self._wakeups.put(True)  # noqa: FBT003
        return job

    def help_with(self, job: Job) -> None:
        """Run the queue up to `job`, unless another thread is doing so. That saves the time of two wake-ups."""
        if self._turn.acquire(blocking=False):
            try:
                while self._jobs and not job.outcome.done():
                    self._run_job(self._jobs.popleft())
            finally:
                self._turn.release()

    def stop(self, timeout: float | None) -> bool:
        """End the thread after the last job, and tell whether it has ended within `timeout`."""
        self._is_stopped = True
        self._wakeups.put(False)  # noqa: FBT003
        if self._calling_back != threading.get_ident() and self._thread is not threading.current_thread():
            self._thread.join(timeout)
        return not self._thread.is_alive()

    def _serve(self) -> None:
        while self._wakeups.get():
            if not self._jobs:
                continue
            # Only the exit of the interpreter raises SystemExit here, and the job has its error by then.
            with self._turn, contextlib.suppress(SystemExit):
                if self._jobs:
                    self._run_job(self._jobs.popleft())

    def _run_job(self, job: Job) -> None:
        try:
            self._run_after(job, list(job.events.items()))
        except Exception as error:  # noqa: BLE001
            self._finish(job, translated(error))
        except BaseException:
            # This rank may have skipped the collective, and its next one must not take that place.
            self._world.abort()
            self._finish(job, dist.DistBackendError("gdrt: the collective was interrupted"))
            raise
        else:
            self._finish(job, None)

    def _run_after(self, job: Job, events: list[tuple[int, torch.Event]]) -> None:
        """Run `job` on streams that wait for these events and for nothing later, and that are idle afterwards."""
        if not events:
            job.collective(self._world, *job.arguments)
            return
        device, event = events.pop()
        if device not in self._streams:
            self._streams[device] = torch.Stream(torch.device("cuda", device), priority=-1)
        stream = self._streams[device]
        if not event.query():
            stream.wait_event(event)
        # Without the first, a thread that has chosen no GPU would go back to GPU 0, and make a CUDA context there.
        try:
            with torch.cuda.device(device), stream:
                self._run_after(job, events)
        finally:
            if not stream.query():
                stream.synchronize()

    def _finish(self, job: Job, error: Exception | None) -> None:
        job.arguments.clear()
        outer, self._calling_back = self._calling_back, threading.get_ident()
        try:
            if error is None:
                job.outcome.set_result(None)
            else:
                job.outcome.set_exception(error)
        finally:
            self._calling_back = outer


def _held(value: Any, devices: set[int]) -> Any:
    """Return a copy of an argument that no change to lists, options or a tensor's `data` reaches, and note its GPUs."""
    if isinstance(value, list):
        return [_held(it, devices) for it in value]
    if isinstance(value, torch.Tensor):
        if value.is_cuda:
            devices.add(value.get_device())
        return plain(value).detach()
    if isinstance(value, torch.device):
        devices.add(value.index)
    return copy.copy(value) if isinstance(value, dist.ReduceOp) else value


def translated(error: Exception) -> Exception:
    """Return the library's error as the RuntimeError that PyTorch's programs catch, and any other as it is."""
    if not isinstance(error, gdrt.Error):
        return error
    # Asking before each call would cost more. The library's first question about a capturing stream fails.
    is_capturing = False
    with contextlib.suppress(RuntimeError):
        may_be_refusal = error.kind == "cuda" or "is being captured" in str(error)
        is_capturing = may_be_refusal and torch.cuda.is_current_stream_capturing()
    result: Exception = NotImplementedError(_NO_CAPTURE) if is_capturing else dist.DistBackendError(f"gdrt: {error}")
    result.__cause__ = error
    return result
