"""The handles that operations return. Once `wait` has returned, the CPU and the current stream see the result."""

from __future__ import annotations

import concurrent.futures
import sys
import threading
from datetime import timedelta
from typing import TYPE_CHECKING

import torch
import torch.distributed as dist

import gdr_transport as gdrt

from ._queue import translated

if TYPE_CHECKING:
    from torch import Tensor

    from ._queue import Job, Queue

_NONE = timedelta()


def seconds(timeout: timedelta | None) -> float | None:
    """PyTorch gives zero or less for no time-out."""
    return timeout.total_seconds() if timeout is not None and timeout > _NONE else None


class Finished(dist.Work):
    """A collective that was not asynchronous, and the base of the other handles."""

    _future: torch.Future | None = None

    def __init__(self, tensors: list[Tensor]) -> None:
        dist.Work.__init__(self)
        self._tensors = tensors

    def wait(self, timeout: timedelta | None = None) -> bool:  # noqa: ARG002
        return True

    def is_completed(self) -> bool:
        return True

    def exception(self) -> BaseException | None:
        return None

    def is_success(self) -> bool:
        return self.exception() is None

    def result(self) -> list[Tensor]:
        return self._tensors

    def synchronize(self) -> None:
        self.wait()

    def block_current_stream(self) -> None:
        self.wait()

    def get_future(self) -> torch.Future:
        if self._future is None:
            outcome, tensors = self._outcome(), self._tensors
            # With its devices named, a future orders the kernels of its callbacks before those of whoever waits for it.
            # That costs a DDP step 5%, and DDP's own reducer, which has no Python frame, adds no callback.
            is_for_python = sys._getframe().f_back is not None
            ended = torch.futures.Future(devices=list({it.device for it in tensors if is_for_python and it.is_cuda}))
            # `set_exception` would look like a result to C++ callers such as DDP. A callback's error does not.
            self._future = ended.then(lambda _: outcome.result() or tensors)
            outcome.add_done_callback(lambda _: ended.set_result(None))
        return self._future

    def get_future_result(self) -> torch.Future:
        raise NotImplementedError("gdrt has no get_future_result; use get_future")

    def _outcome(self) -> concurrent.futures.Future[None]:
        outcome: concurrent.futures.Future[None] = concurrent.futures.Future()
        outcome.set_result(None)
        return outcome


class Queued(Finished):
    """An asynchronous collective."""

    def __init__(self, tensors: list[Tensor], queue: Queue, job: Job) -> None:
        super().__init__(tensors)
        self._queue, self._job = queue, job

    def wait(self, timeout: timedelta | None = None) -> bool:
        limit = seconds(timeout)
        if limit is None:
            self._queue.help_with(self._job)
        try:
            self._job.outcome.result(limit)
        except TimeoutError:
            raise dist.DistBackendError(
                f"gdrt: the collective has not finished within {limit} s, and goes on"
            ) from None
        if self._future is not None:
            self._future.wait()
        return True

    def is_completed(self) -> bool:
        return self._job.outcome.done()

    def exception(self) -> BaseException | None:
        return self._job.outcome.exception() if self.is_completed() else None

    def _outcome(self) -> concurrent.futures.Future[None]:
        return self._job.outcome


class Transfer(Finished):
    """A send."""

    def __init__(self, tensors: list[Tensor], request: gdrt.Request, peer: int | None, timeout: float) -> None:
        dist.Work.__init__(self)
        self._tensors, self._request, self._peer, self._timeout = tensors, request, peer, timeout

    def wait(self, timeout: timedelta | None = None) -> bool:
        self._report(seconds(timeout))
        return True

    def is_completed(self) -> bool:
        return self._request.done()

    def exception(self) -> BaseException | None:
        try:
            if self.is_completed():
                self.wait()
        except dist.DistBackendError as error:
            return error  # type: ignore[no-any-return]
        return None

    def _report(self, limit: float | None) -> gdrt.Transfer:
        try:
            return self._request.wait(limit or self._timeout)
        except gdrt.TimeoutError as error:
            if limit is None:
                self._request.cancel()
            text = f"gdrt: the {self._name()} has not finished within {limit or self._timeout} s"
            raise dist.DistBackendError(text + (", and goes on" if limit else ", the group's time-out")) from error
        except gdrt.Error as error:
            raise dist.DistBackendError(f"gdrt: the {self._name()} has failed: {error}") from error

    def _name(self) -> str:
        return f"send to rank {self._peer}"

    def _outcome(self) -> concurrent.futures.Future[None]:
        outcome: concurrent.futures.Future[None] = concurrent.futures.Future()

        def wait() -> None:
            try:
                self.wait()
            except Exception as error:  # noqa: BLE001
                outcome.set_exception(translated(error))
            else:
                outcome.set_result(None)

        # Transfers finish in any order, so each future has a thread.
        threading.Thread(target=wait, name="gdrt-torch-future", daemon=True).start()
        return outcome


class Receive(Transfer):
    """A receive. `Group` sets the attributes below."""

    world: gdrt.World
    unattended: list[gdrt.Request]
    """Where its request goes if the program drops it too early, since that would cancel the receive."""
    _got: gdrt.Transfer | None = None

    def wait(self, timeout: timedelta | None = None) -> bool:
        self._got = self._report(seconds(timeout))
        if self._got.nbytes != self._tensors[0].nbytes:
            text = f"has got {self._got.nbytes} bytes for a tensor of {self._tensors[0].nbytes}"
            raise dist.DistBackendError(f"gdrt: the {self._name()} {text}")
        return True

    def _source_rank(self) -> int | None:
        return self.world.rank_of(self._report(None).peer)

    def source_rank(self) -> int | None:
        return self._source_rank()

    def _name(self) -> str:
        return "receive from " + ("any rank" if self._peer is None else f"rank {self._peer}")

    def __del__(self) -> None:
        if self._got is None and not self._request.done():
            self.unattended.append(self._request)
