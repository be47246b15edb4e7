"""The process's background thread, its log and its exit."""

import atexit
import functools
import logging
import os
import sys
import threading
from collections.abc import Callable

from . import _native

_TRACE = 5
_logger = logging.getLogger("gdr_transport")
# What the exit calls before it closes the contexts. In a child of multiprocessing, atexit would be too late for that.
before_exit: list[Callable[[], None]] = []


class _Background:
    """The thread that does the extension module's chores: it logs, and lets go of arrays."""

    def __init__(self) -> None:
        self.lock = threading.RLock()
        self.is_started = False
        self.has_exited = False

    def start(self) -> None:
        with self.lock:
            if not self.is_started:
                threading.Thread(target=self._run, name="gdrt-background", daemon=True).start()
                _close_before_multiprocessing_exits()
                self.is_started = True

    def _run(self) -> None:
        while True:
            _native.wait_for_chores()
            with self.lock:
                # A daemon thread that is stopped while it writes to standard error makes the interpreter abort.
                if self.has_exited:
                    return
                self.do_chores()

    def do_chores(self) -> None:
        for level, text in _native.do_chores():
            _logger.log(level, "%s", text)


_background = _Background()


def prepare() -> None:
    """Get the process ready for a new context."""
    _apply_log_variable()
    _native.start_log(_logger.isEnabledFor(_TRACE))
    _background.start()


@functools.cache
def _apply_log_variable() -> None:
    if os.environ.get("GDRT_LOG"):
        _logger.setLevel(_native.level_in_environment())
        if not _logger.hasHandlers():
            handler = logging.StreamHandler()
            handler.setFormatter(logging.Formatter("gdr-transport[%(process)d]: %(levelname)s: %(message)s"))
            _logger.addHandler(handler)


def _close_before_multiprocessing_exits() -> None:
    """Cover the processes that multiprocessing forks, which end with os._exit and so skip atexit."""
    multiprocessing = sys.modules.get("multiprocessing")
    if multiprocessing and multiprocessing.parent_process():
        sys.modules["multiprocessing.util"].Finalize(None, _exit_after_threads, exitpriority=-1000)


def _exit_after_threads() -> None:
    # multiprocessing makes this call only after its finalizers, and the threads may still be sending.
    getattr(threading, "_shutdown", lambda: None)()
    _exit()


@atexit.register
def _exit() -> None:
    if _background.is_started and not _background.has_exited:
        try:
            try:
                for call in before_exit:
                    call()
            finally:
                _native.close_all()
        finally:
            with _background.lock:
                _background.has_exited = True
                _background.do_chores()


def _after_fork() -> None:
    global _background  # noqa: PLW0603
    _background = _Background()


os.register_at_fork(after_in_child=_after_fork)
