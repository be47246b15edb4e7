"""Judging the targets by the measurements, and the tables that show it, in Markdown."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from .results import Results
from .setups import KIB, MIB, OURS, Setup
from .targets import Target


@dataclass(frozen=True)
class Point:
    """Our figure and the best other one, at one size. A ratio above 1 means that we are ahead."""

    where: str
    ratio: float
    figures: str


def size_name(size: int) -> str:
    """Write a message size."""
    unit, name = next(unit for unit in ((MIB, "MiB"), (KIB, "KiB"), (1, "B")) if size % unit[0] == 0)
    return f"{size // unit} {name}"


def _number(value: float) -> str:
    return f"{float(f'{value:.3g}'):g}"


def _place(setup: Setup, size: int) -> str:
    if setup.solver_ranks:
        return f"{size}² on {setup.solver_ranks} ranks"
    return f"{size_name(size)} on {setup.exchange_ranks} ranks" if setup.exchange_ranks else size_name(size)


def _points(target: Target, results: Results, lacking: set[str]) -> Iterator[Point]:
    """Yield the sizes that can be judged, and add to `lacking` each stack that lacks a figure."""
    is_rate = target.field.endswith("gbps")
    unit = "GB/s" if is_rate else "µs"
    for setup in target.setups:
        ours = results.series(setup.name, OURS, target.field)
        their_setup, their_field = target.their_setup or setup, target.their_field or target.field
        theirs = {stack: results.series(their_setup.name, stack, their_field) for stack in target.against}
        for size in target.sizes:
            lacking.update(stack for stack, series in (*theirs.items(), (OURS, ours)) if size not in series)
            others = [(series[size], stack) for stack, series in theirs.items() if size in series]
            if size in ours and not target.against:
                yield Point(_place(setup, size), ours[size], f"{_number(ours[size])} {unit}")
            elif size in ours and others:
                best, stack = max(others) if is_rate else min(others)
                whose = {"copy_gbps": "copy", "pcie_gbps": "PCIe"}.get(their_field, stack)
                ratio = ours[size] / best if is_rate else best / ours[size]
                yield Point(_place(setup, size), ratio, f"{_number(ours[size])} {unit}, {whose} {_number(best)}")


def _line(target: Target, results: Results) -> list[str]:
    lacking: set[str] = set()
    points = sorted(_points(target, results, lacking), key=lambda point: point.ratio)
    names = [f"{size}²" if target.setups[0].solver_ranks else size_name(size) for size in target.sizes]
    asked = [target.row, target.case, " to ".join(dict.fromkeys((names[0], names[-1]))), f"{target.least:g}"]
    if not points:
        return [*asked, "", "", "", "", "not measured"]
    worst, misses = points[0], sum(point.ratio < target.least for point in points)
    if misses:
        verdict = f"**missed** at {misses} of {len(points)}"
    else:
        verdict = "met" if len(points) == len(target.setups) * len(target.sizes) else "incomplete"
    if lacking:
        verdict += f" (lacks {', '.join(sorted(lacking))})"
    return [*asked, _number(worst.ratio), _number(points[-1].ratio), worst.where, worst.figures, verdict]


def markdown(header: Sequence[str], lines: Iterable[Sequence[str]]) -> str:
    """Return a table, in which any text stays text."""

    def cell(text: str) -> str:
        return "".join(f"\\{it}" if it in "|<[\\" else it if it.isprintable() else " " for it in text)

    return "".join(f"| {' | '.join(map(cell, line))} |\n" for line in (header, ["---"] * len(header), *lines))


def verbatim(text: str) -> str:
    """Return a block of code, which nothing in `text` can end."""
    lines = ("".join(it if it.isprintable() else " " for it in line.expandtabs()) for line in text.splitlines())
    return "".join(f"    {line}\n" for line in lines)


def summary(targets: Iterable[Target], results: Results) -> str:
    """Return the table of targets."""
    header = ("row", "case", "sizes", "target", "worst", "best", "worst at", "figures there", "verdict")
    return markdown(header, (_line(target, results) for target in targets))


def headline(results: Results) -> str:
    """Return the README's table, of what an application gets with MPS and without."""
    cases = (
        ("8 bytes, 0.1 to 2 ms apart", "spaced-cuMemAlloc", 8, "spaced_us", "spaced_us"),
        ("4 MiB, as far apart", "spaced-cuMemAlloc", 4 * MIB, "spaced_us", "spaced_us"),
        ("an iteration of a Jacobi solver, 4096²", "jacobi-2", 4096, "plain_us", "plain_us"),
        ("the same, 256²", "jacobi-2", 256, "plain_us", "plain_us"),
        ("the same, in a CUDA graph", "jacobi-2", 256, "graph_us", "plain_us"),
    )

    def cells(setup: str, size: int, our_field: str, their_field: str) -> tuple[str, str, str]:
        ours = results.series(setup, OURS, our_field).get(size)
        theirs = [it for stack in ("ucx", "smcuda") if (it := results.series(setup, stack, their_field).get(size))]
        if not ours or not theirs:
            return "not measured", "", ""
        return f"{_number(min(theirs))} µs", f"{_number(ours)} µs", f"{min(theirs) / ours:.1f}"

    header = ("", "under MPS: Open MPI", "gdr-transport", "ratio", "without MPS: Open MPI", "gdr-transport", "ratio")
    lines = (
        [case, *cells(f"{setup}-mps", size, ours, theirs), *cells(setup, size, ours, theirs)]
        for case, setup, size, ours, theirs in cases
    )
    return markdown(header, lines)


def details(results: Results) -> str:
    """Return a table for each setup, with the median of every figure at every size."""
    tables = []
    for setup in dict.fromkeys(record.setup for record in results.records):
        records = [record for record in results.records if record.setup == setup]
        keys = dict.fromkeys((name, record.stack) for record in records for name in record.figures)
        series = {key: results.series(setup, key[1], key[0]) for key in sorted(keys, key=lambda key: key[0])}
        sizes = sorted({size for values in series.values() for size in values})
        lines = [
            [name, stack, *(_number(values[size]) if size in values else "" for size in sizes)]
            for (name, stack), values in series.items()
        ]
        if paths := {size: path for record in records for size, path in record.paths.items()}:
            lines.append(["path", OURS, *(paths.get(str(size), "") for size in sizes)])
        names = (f"{size}²" if setup.startswith("jacobi") else size_name(size) for size in sizes)
        if lines:
            tables.append(markdown((setup, "stack", *names), lines))
    return "\n".join(tables)


def conditions(results: Results) -> str:
    """Return where and how the run was made, and which jobs failed."""
    failures = [(f"{record.setup} on {record.stack}", record.error[:160]) for record in results.records if record.error]
    about = markdown(list(results.about), [list(results.about.values())])
    return about + ("\n" + markdown(("failed job", "why"), failures) if failures else "")
