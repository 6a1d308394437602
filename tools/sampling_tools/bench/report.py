"""A benchmark's results, as a table and as JSON."""

import dataclasses
import functools
import json
from importlib import metadata

from rich.table import Column, Table

from .steps import Bench
from .timing import Timing

FLOOR = "one read"


@dataclasses.dataclass(frozen=True)
class Entry:
    sampler: str
    mode: str
    vocab_size: int
    rows: int
    microseconds: Timing


def heading(bench: Bench) -> str:
    device = bench.device_info
    kind = "" if device.kind == "hardware" else f" ({device.kind}: not the times of any hardware)"
    return f"{bench.backend} on {device.name}{kind}\nµs a step {bench.method}: median (slowest)"


def as_table(entries: list[Entry]) -> Table:
    rows = sorted({entry.rows for entry in entries})
    lines: dict[tuple[str, int], dict[int, Timing]] = {}
    for entry in entries:
        lines.setdefault((entry.mode, entry.vocab_size), {})[entry.rows] = entry.microseconds
    headers = ["vocabulary", *(f"{count:,} row{'s' * (count > 1)}" for count in rows)]
    table = Table("mode", *(Column(header, justify="right") for header in headers), box=None)
    for (mode, vocab_size), timings in lines.items():
        cells = (f"{timings[count].median:,.1f} ({timings[count].slowest:,.1f})" for count in rows)
        table.add_row(mode, f"{vocab_size:,}", *cells)
    return table


def as_json(bench: Bench, entries: list[Entry], **more: object) -> str:
    report = {
        "backend": bench.backend,
        "device": dataclasses.asdict(bench.device_info),
        "in_graphs": bench.in_graphs,
        "method": bench.method,
        "versions": {
            name: version
            for name in ("sampling-core", "torch", "triton", "ttnn")
            if (version := _version(name))
        },
        "results": [dataclasses.asdict(entry) for entry in entries],
        **more,
    }
    return json.dumps(report, indent=1) + "\n"


@functools.cache
def _version(package: str) -> str | None:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return None
