"""The jobs that some targets need, their commands, and the reading of their output."""

import json
import re
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from pathlib import Path

from .results import Record
from .setups import FIRST, LARGE_GRID, OURS, SMALL_GRID, SOLVER_MODES, Setup
from .targets import RIVALS, Target

STEPS_PER_LAP = {SMALL_GRID: 40, LARGE_GRID: 20}
# The solver's time counts only with the verdict of its check, on the next line.
# Neither is tied to the start of a line, where a library may have left some output of its own.
SOLVED = re.compile(r"(\d+) x \1 on .* steps, (\w+): ([\d.]+) us a step.*\nall \d+ values match")
ROW = re.compile(r'\{"bytes".*\}$', re.MULTILINE)


@dataclass(frozen=True)
class Method:
    """Where the programs are, and how long they measure."""

    gdrt: Path
    jacobi: Path
    c_figures: Path
    baseline: Path
    repeats: int
    figure_ms: int
    has_gpu: bool = True


@dataclass
class Job:
    """One start of one program, shared by all the targets that need its figures."""

    setup: Setup
    stack: str
    fields: set[str] = field(default_factory=set)
    sizes: set[int] = field(default_factory=set)

    def __str__(self) -> str:
        """Name the job."""
        return f"{self.setup.name} on {self.stack}"

    def command(self, method: Method) -> tuple[dict[str, str], list[str]]:
        """Return the variables to set, and the command."""
        if self.setup.solver_ranks:
            return self._solver_command(method)
        sizes, repeats = sorted(self.sizes), self._repeats(method)
        if self.setup.exchange_ranks:
            return self._exchange_command(method, [",".join(map(str, sizes)), str(repeats), str(method.figure_ms)])
        if self.setup == FIRST:
            # Only a new size gets new buffers.
            sizes, repeats = sizes * repeats, 1
        values = [",".join(self._figures()), ",".join(map(str, sizes)), str(repeats), str(method.figure_ms)]
        variables = {"BASELINE_START_CUDA": "1"} if self.setup.starts_cuda and method.has_gpu else {}
        if self.stack != OURS or self.setup.interface == "ofi":
            stack = "gdrt-ofi" if self.stack == OURS else self.stack
            variables |= {"BASELINE_PROGRAM": "mpi_figures", "BASELINE_ALLOCATOR": self.setup.allocator}
            return variables, [str(method.baseline / "run"), stack, *self.setup.memory, *values]
        if self.setup.interface == "c":
            program = [str(method.c_figures), *values, str(self.setup.threads)]
            return variables, [str(method.gdrt), "run", "-n", "2", *program]
        names = ("figures", "sizes", "repeats", "figure-ms")
        options = [f"--{name}={value}" for name, value in zip(names, values, strict=True)]
        options += [f"--mem={','.join(self.setup.memory)}", "--format=json", *self.setup.options]
        if self.setup.uses_gpu:
            options.append(f"--allocator={self.setup.allocator}")
        return dict(self.setup.settings), [str(method.gdrt), "bench", *options]

    def _exchange_command(self, method: Method, values: list[str]) -> tuple[dict[str, str], list[str]]:
        ranks, program = str(self.setup.exchange_ranks), self.setup.exchange_program
        if self.stack != OURS:
            variables = {"BASELINE_PROGRAM": f"mpi_{program}", "BASELINE_RANKS": ranks}
            return variables, [str(method.baseline / "run"), self.stack, *values]
        return {}, [str(method.gdrt), "run", "-n", ranks, str(method.c_figures.with_name(program)), *values]

    def _solver_command(self, method: Method) -> tuple[dict[str, str], list[str]]:
        ranks = str(self.setup.solver_ranks)
        grids = [(str(side), str(STEPS_PER_LAP[side])) for side in sorted(self.sizes)]
        if self.stack != OURS:
            variables = {"BASELINE_PROGRAM": "mpi_jacobi", "BASELINE_RANKS": ranks}
            return variables, [str(method.baseline / "run"), self.stack, *(word for grid in grids for word in grid)]
        modes = [mode for mode in SOLVER_MODES if mode in self._figures()]
        problems = [word for mode in modes for grid in grids for word in (*grid, mode)]
        return {}, [str(method.gdrt), "run", "-n", ranks, str(method.jacobi), *problems]

    def _figures(self) -> list[str]:
        return sorted({re.sub(r"(_mean|_p99)?_(us|gbps)$", "", name).replace("_", "-") for name in self.fields})

    def _repeats(self, method: Method) -> int:
        return method.repeats if self.setup.repeated else 1

    def rough_seconds(self, method: Method) -> float:
        """Foresee how long it takes: starting, the rounds of each figure, and filling and checking."""
        seconds = 1.5 if self.stack == OURS else 2.5
        if not self.setup.uses_gpu and not self.setup.starts_cuda and self.stack == OURS:
            seconds -= 1.25
        figures = self._figures()
        if self.setup.solver_ranks:
            return seconds + self.setup.solver_ranks * (0.25 + 0.15 * len(figures) * len(self.sizes))
        seconds += 0.25 * self.setup.exchange_ranks
        for size in self.sizes:
            window = min(64 * size, 1 << 30) if {"window", "both-ways"} & set(figures) else size
            seconds += window * 1e-9
            for figure in figures:
                fewest_rounds = 9 * (window if figure == "window" else 2 * size) / (self.setup.rough_gbps * 1e9)
                if figure.startswith("step"):
                    fewest_rounds = 0.03 if self.setup.mps else 0.2
                timed = max(fewest_rounds, 1.2e-3 * method.figure_ms)
                seconds += self._repeats(method) * {"alternating": 0.42, "first": 0.02}.get(figure, timed)
        return seconds

    def read(self, output: str, record: Record) -> None:
        """Add to `record` every checked figure in `output`, which a failure may have cut short."""
        if self.setup.solver_ranks:
            for side, mode, micros in SOLVED.findall(output):
                record.add(f"{mode}_us", int(side), float(micros))
            return
        for row in map(json.loads, ROW.findall(output)):
            for name in sorted(self.fields):
                if row.get(name) is not None:
                    record.add(name, int(row["bytes"]), float(row[name]))
            if "path" in row:
                paths = dict.fromkeys(row[key] for key in ("path", "window_path") if row[key])
                record.paths[str(row["bytes"])] = "/".join(paths)


def plan(targets: Iterable[Target], skipped_stacks: Iterable[str]) -> list[Job]:
    """Return the jobs in the order to run them: a setup's together, and those under MPS last."""
    jobs: dict[Setup, dict[str, Job]] = {}

    def need(setup: Setup, stack: str, name: str, sizes: tuple[int, ...]) -> None:
        job = jobs.setdefault(setup, {}).setdefault(stack, Job(setup, stack))
        job.fields.add(name)
        job.sizes.update(sizes)

    for target in targets:
        for setup in target.setups:
            need(setup, OURS, target.field, target.sizes)
            for stack in target.against:
                need(target.their_setup or setup, stack, target.their_field or target.field, target.sizes)
    wanted = [job for of_setup in jobs.values() for job in of_setup.values() if job.stack not in skipped_stacks]
    again = [replace(job, sizes={size for size in job.sizes if size <= job.setup.restarted_up_to}) for job in wanted]
    for start in range(1, max((job.setup.starts for job in again), default=1)):
        wanted += [job for job in again if job.sizes and start < job.setup.starts]
    # smcuda is seldom the better, so it is what a short budget should lose.
    return sorted(wanted, key=lambda job: (job.stack == RIVALS[1], job.setup.mps))
