"""Worlds under each launcher, the gdrt command, the log, and the manual's examples."""

import asyncio
import logging
import re
import secrets
import shutil
import socket
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from kit import (
    FOLDER,
    GDRT,
    eventually,
    finish,
    interrupted,
    interrupted_just_before,
    program,
    require,
    run,
    run_ranks,
    started,
)

import gdr_transport as gdrt


def ring(launcher):
    world = gdrt.World.join()
    assert (world.launcher, world.size, world.local_rank) == (launcher, 2, world.rank)
    world.endpoint(1 - world.rank).send(bytes([world.rank]))
    inbox = bytearray(1)
    assert world.rank_of(world.context.any_source().recv(inbox).peer) == inbox[0] == 1 - world.rank
    world.barrier()
    asyncio.run(world.barrier_async())
    print("done")


def test_gdrt_run():
    assert run_ranks(ring, "root").count("done") == 2


def test_torchruns_variables():
    job = {"WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "2", "TORCHELASTIC_RUN_ID": secrets.token_hex(8)}
    job |= {"MASTER_ADDR": "localhost", "MASTER_PORT": "29500"}
    command = program(ring, "torchrun")
    with started(command, RANK="0", **job) as first, started(command, RANK="1", **job) as second:
        assert finish(first) == finish(second) == ("done\n", "")


@pytest.mark.parametrize(("mpi", "launcher"), [("openmpi", "pmix"), ("mpich", "pmi-1")])
def test_mpirun(mpi, launcher):
    require("mpi", None if shutil.which(f"mpirun.{mpi}") else f"mpirun.{mpi} is not installed")
    allowed = {"OMPI_ALLOW_RUN_AS_ROOT": "1", "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1"}
    allowed |= {"OMPI_MCA_rmaps_base_oversubscribe": "1", "OMPI_MCA_oob_tcp_if_include": "lo", "HYDRA_IFACE": "lo"}
    assert run([f"mpirun.{mpi}", "-n", "2", *program(ring, launcher)], **allowed)[0].count("done") == 2


def join_and_meet_after_ctrl_c():
    with interrupted():
        gdrt.World.join()
    print(flush=True)
    world = gdrt.World.join()
    with interrupted():
        world.barrier()
    world.endpoint(1).send(b"")
    world.barrier()


def join_and_meet():
    world = gdrt.World.join()
    world.endpoint(0).recv(bytearray())
    world.barrier()


def join_and_meet_when_told():
    context = gdrt.Context()
    print(flush=True)
    input()
    world = gdrt.World.join(context)
    input()
    world.barrier()
    world.endpoint(0).recv(bytearray())


def join_and_meet_just_after_ctrl_c():
    context = gdrt.Context()
    with started(program(join_and_meet_when_told), GDRT_RANK="1") as other:
        other.stdout.readline()
        with interrupted_just_before(lambda: print(file=other.stdin, flush=True)):
            gdrt.World.join(context)
        world = gdrt.World.join(context)
        with interrupted_just_before(lambda: print(file=other.stdin, flush=True)):
            world.barrier()
        world.barrier()
        world.endpoint(1).send(b"")
        finish(other)


def test_a_join_and_a_barrier_that_end_just_after_ctrl_c_count_once():
    job = {"GDRT_WORLD_SIZE": "2", "GDRT_ROOT": "@" + secrets.token_hex(8)}
    run(program(join_and_meet_just_after_ctrl_c), GDRT_RANK="0", **job)


def test_a_join_and_a_barrier_go_on_after_ctrl_c():
    job = {"GDRT_WORLD_SIZE": "2", "GDRT_ROOT": "@" + secrets.token_hex(8)}
    with started(program(join_and_meet_after_ctrl_c), GDRT_RANK="0", **job) as first:
        first.stdout.readline()
        run(program(join_and_meet), GDRT_RANK="1", **job)
        finish(first)


def test_a_world_through_a_collective_of_ones_own():
    parts, everyone = [b"", b""], threading.Barrier(2)

    def join(rank):
        def all_gather(ours):
            parts[rank] = ours
            everyone.wait()
            return parts

        return gdrt.World.with_all_gather(rank, 2, all_gather)

    with ThreadPoolExecutor() as pool:
        first, second = pool.map(join, range(2))
    first.endpoint(1).send(b"hi")
    assert second.endpoint(0).probe().nbytes == 2
    with pytest.raises(ValueError, match="no rank -1 in a job of 2"):
        first.endpoint(-1)
    with pytest.raises(ValueError, match="each of the 2 ranks"):
        gdrt.World.with_all_gather(0, 2, lambda ours: [ours])
    with pytest.raises(ZeroDivisionError):
        gdrt.World.with_all_gather(0, 2, lambda _: 1 / 0)


def test_the_command_starts_its_second_process_and_passes_on_an_exit_status():
    options = "--mem H --sizes 8 --figures latency --figure-ms 10 --format csv"
    assert "\n8," in run([*GDRT, "bench", *options.split()])[0]
    with started([*GDRT, "run", "-n", "1", "sh", "-c", "exit 42"]) as process:
        assert process.wait() == 42


def test_the_log_goes_through_logging(caplog):
    with caplog.at_level(5, "gdr_transport"), gdrt.Context() as context:
        context.connect(context.address()).sendrecv(b"abc", bytearray(3), tag=77)
        eventually(lambda: any(it.levelno == 5 and "tag=77 bytes=3" in it.getMessage() for it in caplog.records))
        assert any(it.levelno == logging.DEBUG for it in caplog.records)


def test_the_log_variable_shows_the_log():
    code = "import gdr_transport as gdrt; gdrt.World.join()"
    assert "DEBUG: joined the job" in run([sys.executable, "-c", code], GDRT_LOG="debug")[1]
    assert run([sys.executable, "-c", code]) == ("", "")


def test_importing_starts_nothing_and_host_messages_start_no_cuda():
    code = """if True:
        import ctypes, os, sys, gdr_transport
        assert len(os.listdir("/proc/self/task")) == 1
        assert "libcuda" not in open("/proc/self/maps").read()
        gdr_transport.World.join().endpoint(0).sendrecv(bytes(1 << 20), bytearray(1 << 20))
        if "libcuda" in open("/proc/self/maps").read():
            not_initialized = 3
            assert ctypes.CDLL("libcuda.so.1").cuDeviceGetCount(ctypes.byref(ctypes.c_int())) == not_initialized
        assert not {"numpy", "torch", "cupy", "jax"} & sys.modules.keys()
    """
    run([sys.executable, "-c", code])


def examples_in(page):
    checkout = FOLDER.parents[1]
    require("checkout", None if (checkout / "gdr-transport-python").exists() else "the tests are outside the checkout")
    return re.findall(r"```python\n(.*?)```", (checkout / page).read_text(), re.DOTALL)


def test_the_readmes_example_runs():
    assert "by host" in run([*GDRT, "run", "-n", "2", sys.executable, "-c", *examples_in("README.md")])[0]


def test_the_pytorch_guide_shows_the_example_that_is_tested():
    assert examples_in("docs/pytorch.md")[0] in (FOLDER / "ddp.py").read_text()


def test_the_manuals_first_program_prints_what_it_shows():
    printed = run([*GDRT, "run", "-n", "2", sys.executable, "-c", examples_in("docs/python.md")[0]])[0]
    assert printed == "[0. 1. 2.] 24 bytes by host (eager) over shm\n"


def test_the_manuals_service_answers_its_client():
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = str(free.getsockname()[1])
    server, client = (it.replace("7070", port) for it in examples_in("docs/python.md") if "7070" in it)
    with started([sys.executable, "-c", server]):
        assert run([sys.executable, "-c", client])[0] == "[0 2 4]\n"
