"""What the tests share: other processes, waiting, and skipping."""

import contextlib
import inspect
import os
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

FOLDER = Path(__file__).parent
GDRT = [sys.executable, "-m", "gdr_transport"]
# Past the eager limit, so that a send waits for its receive.
LONG = 1 << 20
PATIENCE = 100


def require(name, why_not):
    """Skip the test if there is a reason, or fail it if TEST_REQUIRE lists `name`."""
    import pytest

    if why_not:
        (pytest.fail if name in os.environ.get("TEST_REQUIRE", "").split(",") else pytest.skip)(why_not)


def program(function, *arguments):
    """Return a command line that calls a function of a test's module."""
    module = inspect.getmodule(function).__name__
    call = f"{module}.{function.__name__}(*{arguments!r})"
    return [sys.executable, "-c", f"import sys; sys.path.append({str(FOLDER)!r}); import {module}; {call}"]


@contextlib.contextmanager
def started(command, **variables):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen(command, env=os.environ | variables, text=True, **pipes) as process:
        try:
            yield process
        finally:
            process.kill()


def finish(process):
    """Return the output and the errors of a process that must succeed."""
    output, errors = process.communicate(timeout=PATIENCE)
    assert process.returncode == 0, output + errors
    return output, errors


def run(command, **variables):
    with started(command, **variables) as process:
        return finish(process)


def run_ranks(function, *arguments, **variables):
    return run([*GDRT, "run", "-n", "2", *program(function, *arguments)], **variables)[0]


def eventually(condition):
    deadline = time.monotonic() + PATIENCE / 4
    while not condition():
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.005)


def stop(process):
    process.send_signal(signal.SIGSTOP)
    os.waitid(os.P_PID, process.pid, os.WSTOPPED)


@contextlib.contextmanager
def interrupted(after=0.05):
    """Expect Ctrl-C, which comes `after` so many seconds, to end the block.

    A call that does not heed it hangs, or returns, which fails the test. How soon it heeds it is not judged.
    """
    earlier = signal.signal(signal.SIGALRM, signal.default_int_handler)
    signal.setitimer(signal.ITIMER_REAL, after)
    try:
        yield
    except KeyboardInterrupt:
        return
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, earlier)
    raise AssertionError("the call returned")


@contextlib.contextmanager
def interrupted_just_before(event):
    """Expect Ctrl-C to end the block, although `event` follows it before a waiting call has looked for signals."""

    def interrupt():
        signal.pthread_kill(threading.get_ident(), signal.SIGINT)
        event()

    earlier, thread = signal.signal(signal.SIGINT, signal.default_int_handler), threading.Timer(0.02, interrupt)
    try:
        thread.start()
        yield
    except KeyboardInterrupt:
        return
    finally:
        thread.join()
        signal.signal(signal.SIGINT, earlier)
    raise AssertionError("the call returned")


def pattern(seed, nbytes=LONG):
    return bytes((seed + index) % 251 for index in range(251)) * (nbytes // 251) + bytes([seed]) * (nbytes % 251)
