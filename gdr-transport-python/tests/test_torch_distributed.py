"""The backend of torch.distributed, on the CPU and on a real GPU. TEST_REQUIRE may list torch and gpu."""

import sys

import pytest
from kit import FOLDER, finish, run, started
from test_frameworks import need

DEVICES = pytest.mark.parametrize("device", ["cpu", "cuda"])
SIZES = pytest.mark.parametrize("size", [2, 4])


def command(function, *arguments):
    call = f"import torch_programs; torch_programs.{function}(*{arguments!r})"
    return [sys.executable, "-c", f"import sys; sys.path.append({str(FOLDER)!r}); {call}"]


def launch(folder, size, device, *names, last_status=0, **variables):
    need("torch", device)
    # PyTorch would start CUDA in a backward pass on the CPU.
    variables |= {"CUDA_VISIBLE_DEVICES": ""} if device == "cpu" else {}
    output, errors = run(command("launch", str(folder / "store"), size, device, *names), **variables)
    assert output.splitlines()[-1] == str([0] * (size - 1) + [last_status]), errors


@DEVICES
@SIZES
def test_each_operation(tmp_path, size, device):
    names = "lists_and_tensors ops_and_dtypes objects_and_groups futures point_to_point mistakes streams functional"
    launch(tmp_path, size, device, *names.split(), "reused_options")


@DEVICES
@SIZES
def test_training_gives_the_losses_of_one_process(tmp_path, size, device):
    launch(tmp_path, size, device, "ddp", "fsdp2", "pipeline")


def test_expandable_segments(tmp_path):
    names = "lists_and_tensors", "point_to_point", "streams"
    launch(tmp_path, 2, "cuda", *names, PYTORCH_CUDA_ALLOC_CONF="expandable_segments:True")


def test_a_capture_is_refused(tmp_path):
    launch(tmp_path, 2, "cuda", "capture")


@DEVICES
def test_time_outs_and_ctrl_c(tmp_path, device):
    launch(tmp_path, 2, device, "time_outs")


@DEVICES
def test_every_survivor_hears_of_a_death(tmp_path, device):
    launch(tmp_path, 3, device, "death", last_status=-9)


@DEVICES
def test_a_second_group_on_one_store_and_an_exit_with_no_destroy(tmp_path, device):
    need("torch", device)
    first, second = (command("restart_and_exit", str(tmp_path / "store"), rank, device) for rank in (0, 1))
    with started(first) as sender, started(second) as receiver:
        assert (finish(sender), finish(receiver)) == (("", ""), ("1\n", ""))


def test_a_child_of_multiprocessing_finishes_its_queued_collectives(tmp_path):
    need("torch", "cpu")
    assert run(command("exit_from_multiprocessing", str(tmp_path / "store"))) == ("[0, 0]\n", "")


def test_the_example_under_torchrun():
    need("torch", "cpu")
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1"]
    assert run([*torchrun, "--nproc-per-node", "2", FOLDER / "ddp.py"])[0] == "2 ranks found y = 3.00 x + 1.00\n"


def test_importing_torch_loads_only_the_entry_point():
    need("torch", "cpu")
    loaded = "[name for name in sys.modules if name.startswith('gdr_')]"
    program = f"import sys, torch; print(torch.distributed.is_backend_available('gdrt'), {loaded})"
    assert run([sys.executable, "-c", program]) == ("True ['gdr_transport_torch']\n", "")


def test_a_pytorch_that_refuses_the_backend_is_still_imported():
    program = """
import importlib.metadata, sys, types
sys.modules["torch"] = sys.modules["torch.distributed"] = types.ModuleType("torch")
[entry] = importlib.metadata.entry_points(group="torch.backends", name="gdrt")
entry.load()()
"""
    assert "the backend gdrt is not available" in run([sys.executable, "-c", program])[1]
