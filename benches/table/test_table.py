"""Tests of planning, reading and judging: `python3 -m unittest discover -t benches -s benches/table`."""

# ruff: noqa: S101, D102

import tempfile
import unittest
from pathlib import Path

from . import report, setups
from .jobs import Job, Method, plan
from .results import Record, Results
from .targets import TARGETS, Target

Figures = dict[str, dict[int, list[float]]]


def _judged(name: str, least: float, figures: Figures) -> list[str]:
    """Return the worst ratio, the best, the worst size, its figures and the verdict, by way of a file."""
    with tempfile.TemporaryDirectory() as folder:
        results = Results.create(Path(folder, "results"), dict.fromkeys(("gpu", "cpu", "date", "command"), ""))
        for stack, values in figures.items():
            results.append(Record("device", stack, "", figures={name: {str(size): values[size] for size in values}}))
        target = Target("row", "case", least, (setups.DEVICE,), name, (8, 4096))
        return report.summary([target], Results.load(results.path)).splitlines()[-1].strip("| ").split(" | ")[4:]


class Table(unittest.TestCase):
    """On made-up figures, and on the recorded ones."""

    def test_medians_are_held_against_the_better_stack(self) -> None:
        figures: Figures = {
            "gdrt": {8: [1, 10, 99], 4096: [10]},
            "ucx": {8: [100], 4096: [90]},
            "smcuda": {8: [200], 4096: [80]},
        }
        assert _judged("latency_us", 9, figures) == ["8", "10", "4 KiB", "10 µs, smcuda 80", "**missed** at 1 of 2"]
        assert _judged("latency_us", 8, figures)[-1] == "met"
        assert _judged("window_gbps", 0.05, figures) == ["0.05", "0.111", "8 B", "10 GB/s, smcuda 200", "met"]

    def test_the_readme_has_the_figures_of_the_recorded_run(self) -> None:
        checkout = Path(__file__).parents[2]
        table = report.headline(Results.load(checkout / "docs/results.jsonl"))
        assert table in (checkout / "README.md").read_text(), "run benches/report docs/results.jsonl --update README.md"

    def test_a_verdict_says_what_it_lacks(self) -> None:
        ucx = {8: [100.0], 4096: [100.0]}
        assert _judged("latency_us", 1, {"gdrt": ucx, "ucx": ucx})[-1] == "met (lacks smcuda)"
        assert _judged("latency_us", 1, {"gdrt": {8: [1]}, "ucx": ucx, "smcuda": ucx})[-1] == "incomplete (lacks gdrt)"
        assert _judged("latency_us", 1, {"ucx": ucx})[-1] == "not measured"

    def test_rows_share_their_jobs(self) -> None:
        jobs = plan([target for target in TARGETS if target.row in {"latency", "window-small", "pool"}], ["smcuda"])
        assert list(map(str, jobs)) == ["device on gdrt", "device on ucx", "pool on gdrt"]
        assert jobs[1].fields == {"latency_us", "window_gbps"}

    def test_every_interface_is_held_against_the_same_jobs_on_ucx(self) -> None:
        jobs = plan([target for target in TARGETS if target.row.startswith("shm-window")], [])
        assert {job.setup.name for job in jobs if job.stack == "ucx"} == {"shm-window", "shm-window-cuda"}

    def test_spaced_messages_are_in_the_same_memory_on_every_stack(self) -> None:
        method = Method(Path("gdrt"), Path("jacobi"), Path("c_figures"), Path("baseline"), 5, 30)
        jobs = plan([target for target in TARGETS if target.setups == (setups.SPACED_MPS["pool"],)], ["smcuda"])
        (_, ours), (variables, theirs) = (job.command(method) for job in jobs)
        assert {"--allocator=pool", "--no-warm-up", "--figures=spaced,spaced-nonblocking"} <= set(ours)
        assert variables["BASELINE_ALLOCATOR"] == "pool"
        assert "spaced,spaced-nonblocking" in theirs

    def test_a_programs_output_stays_in_its_block(self) -> None:
        assert report.verbatim("a\r# b\x1b[2J\n```") == "    a\n    # b [2J\n    ```\n"

    def test_a_solver_time_without_its_check_is_dropped(self) -> None:
        record, line = Record("", "", ""), "256 x 256 on 2 ranks, 5 laps of 40 steps, {}: 12.50 us a step\n"
        output = "warning 1" + line.format("plain") + "all 65536 values match the one-rank run\n" + line.format("graph")
        Job(setups.JACOBI[0], "gdrt").read(output, record)
        assert record.figures == {"plain_us": {"256": [12.5]}}
