"""The latency and the bandwidth plot."""

from pathlib import Path

import matplotlib as mpl  # type: ignore[import-not-found, unused-ignore]
from matplotlib.figure import Figure  # type: ignore[import-not-found, unused-ignore]

from .report import size_name
from .results import Results
from .setups import COMPUTING, DEVICE, MPS, OURS, Setup

# Colours that stay apart for colour-blind readers, and markers for print.
STACKS = {
    OURS: ("gdr-transport", "#0072b2", "o"),
    "ucx": ("Open MPI over UCX", "#d55e00", "s"),
    "smcuda": ("Open MPI smcuda", "#009e73", "^"),
}
LATENCY = (
    ("GPU idle", DEVICE, "latency_us"),
    ("both computing", COMPUTING, "busy_us"),
    ("under MPS", MPS, "latency_us"),
)
BANDWIDTH = (("without MPS", DEVICE, "window_gbps"), ("under MPS", MPS, "window_gbps"))


def draw(results: Results, folder: Path) -> None:
    """Write latency.svg and bandwidth.svg."""
    _draw(results, LATENCY, "one-way latency, µs (lower is better)", folder / "latency.svg")
    _draw(results, BANDWIDTH, "window rate, GB/s (higher is better)", folder / "bandwidth.svg")


def _draw(results: Results, panels: tuple[tuple[str, Setup, str], ...], quantity: str, path: Path) -> None:
    # Text stays text, and the same data gives the same file.
    mpl.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "gdrt", "font.size": 9, "text.parse_math": False})
    figure = Figure(figsize=(10, 3.8), layout="constrained")
    figure.suptitle(f"Device to device, two processes sharing one {results.about['gpu']}")
    row = figure.subplots(1, len(panels), sharey=True, squeeze=False)[0]
    legend = {}
    for axes, (title, setup, name) in zip(row, panels, strict=True):
        sizes: set[int] = set()
        for stack, (label, colour, marker) in STACKS.items():
            if series := results.series(setup.name, stack, name):
                style = {"color": colour, "marker": marker, "markersize": 4, "zorder": 2 + (stack == OURS)}
                (legend[label],) = axes.loglog(list(series), list(series.values()), **style)
                sizes.update(series)
        axes.set_xticks(sorted(sizes), [size_name(size) for size in sorted(sizes)], rotation=45, ha="right")
        axes.minorticks_off()
        axes.yaxis.set_major_formatter("{x:g}")
        axes.set_title(title if sizes else f"{title}: not measured")
        axes.grid(color="#dddddd")
    row[0].set_ylabel(quantity)
    figure.legend(legend.values(), legend.keys(), loc="outside lower center", ncols=len(STACKS), frameon=False)
    figure.savefig(path, metadata={"Date": None, "Creator": None})
