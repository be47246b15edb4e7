"""The machine: its GPU, its cores and its MPS daemon."""

import contextlib
import ctypes
import os
import re
import signal
import subprocess
from collections.abc import Iterator
from pathlib import Path

Core = tuple[int, ...]
TIME_TO_END = 3


def gpu() -> str | None:
    """Describe GPU 0. The driver stays open, with no context, which spares each job the GPU's wake-up."""
    try:
        cuda = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return None
    name, version = ctypes.create_string_buffer(256), ctypes.c_int()
    if cuda.cuInit(0) or cuda.cuDeviceGetName(name, len(name), 0) or cuda.cuDriverGetVersion(ctypes.byref(version)):
        return None
    return f"{name.value.decode()} (CUDA {version.value // 1000}.{version.value % 1000 // 10} driver)"


def cpu() -> str:
    """Describe the CPUs that this process may use."""
    model = re.search(r"^model name\s*: (.*)", Path("/proc/cpuinfo").read_text(), re.MULTILINE)
    return f"{len(os.sched_getaffinity(0))} CPUs in {len(cores())} cores" + (f" of {model[1]}" if model else "")


def cores() -> list[Core]:
    """Return the hardware threads of each core that this process may use."""
    groups: dict[str, Core] = {}
    for number in sorted(os.sched_getaffinity(0)):
        siblings = Path(f"/sys/devices/system/cpu/cpu{number}/topology/thread_siblings_list")
        key = siblings.read_text() if siblings.exists() else f"alone {number}"
        groups[key] = (*groups.get(key, ()), number)
    return list(groups.values())


def end(process: subprocess.Popen[bytes]) -> None:
    """End a process that leads its own group, and the rest of that group."""
    for request in (signal.SIGTERM, signal.SIGKILL):
        if process.poll() is None:
            os.killpg(process.pid, request)
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(TIME_TO_END)


@contextlib.contextmanager
def mps(baseline: Path) -> Iterator[dict[str, str]]:
    """Keep a private daemon running, and give the variables that lead to it: none if it did not start."""
    # The shell tells where the daemon is, and keeps it until its input ends.
    command = [str(baseline / "with-mps"), "sh", "-c", 'echo "pipe=$CUDA_MPS_PIPE_DIRECTORY"; exec cat']
    holder = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, start_new_session=True)  # noqa: S603
    try:
        lines = (line.decode().strip() for line in holder.stdout or ())
        pipe = next((line.removeprefix("pipe=") for line in lines if line.startswith("pipe=")), None)
        yield {"CUDA_MPS_PIPE_DIRECTORY": pipe} if pipe else {}
    finally:
        if holder.stdin:
            holder.stdin.close()
        with contextlib.suppress(subprocess.TimeoutExpired):
            holder.wait(2 * TIME_TO_END)
        end(holder)
