"""The file of raw measurements: a JSON object for the run, then one for each job, a line each."""

import json
import statistics
import threading
from dataclasses import asdict, dataclass, field
from pathlib import Path

MAX_FILE_BYTES = 16 << 20


@dataclass
class Record:
    """What one job measured."""

    setup: str
    stack: str
    command: str
    seconds: float = 0
    error: str | None = None
    # By field and then size, every repeat's value.
    figures: dict[str, dict[str, list[float]]] = field(default_factory=dict)
    paths: dict[str, str] = field(default_factory=dict)

    def add(self, name: str, size: int, value: float) -> None:
        """Keep one value, to five digits."""
        self.figures.setdefault(name, {}).setdefault(str(size), []).append(float(f"{value:.5g}"))


class Results:
    """The records of one run, on one machine."""

    def __init__(self, path: Path, about: dict[str, str], records: list[Record]) -> None:
        """Use `create` or `load`."""
        self.path, self.about, self.records = path, about, records
        self._lock = threading.Lock()

    @classmethod
    def create(cls, path: Path, about: dict[str, str]) -> "Results":
        """Start a file, in place of any that is there."""
        path.write_text(json.dumps(about) + "\n")
        return cls(path, about, [])

    @classmethod
    def load(cls, path: Path) -> "Results":
        """Read a file, or exit with the reason."""
        try:
            if path.stat().st_size > MAX_FILE_BYTES:
                message = f"{path} is over the limit of {MAX_FILE_BYTES} bytes"
                raise SystemExit(message)
            about, *records = map(json.loads, path.read_text().splitlines())
            about = {name: str(about[name]) for name in ("gpu", "cpu", "date", "command")}
            return cls(path, about, [Record(**record) for record in records])
        except (OSError, ValueError, TypeError, KeyError) as error:
            message = f"cannot read {path} as the output of compare: {error!r}"
            raise SystemExit(message) from error

    def append(self, record: Record) -> None:
        """Add a record, and write it at once, so that a run which is cut short keeps it."""
        with self._lock, self.path.open("a") as file:
            self.records.append(record)
            file.write(json.dumps(asdict(record), separators=(",", ":")) + "\n")

    def series(self, setup: str, stack: str, name: str) -> dict[int, float]:
        """Return the median of a field at each size, in ascending order of size."""
        values: dict[int, list[float]] = {}
        for record in self.records:
            if (record.setup, record.stack) == (setup, stack):
                for size, repeats in record.figures.get(name, {}).items():
                    values.setdefault(int(size), []).extend(repeats)
        return {size: statistics.median(values[size]) for size in sorted(values)}
