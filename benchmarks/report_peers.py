"""Makes the tables and the plot of docs/performance.md from compare_peers.py's JSON."""

import argparse
import json
import math
from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path

FLOOR = "one read"
_ODD_VOCAB_SIZE, _NEXT_MULTIPLE = 50_257, 50_304
_TOLERATED_SLOWDOWN = 1.03
_PANELS_ACROSS = 4
Line = tuple[int, str]
"""A vocabulary and a mode."""


class Run:
    """The results in one file. A run may lack any cell, or any sampler of a cell."""

    def __init__(self, path: Path) -> None:
        saved = json.loads(path.read_text())
        self.failures = saved.get("failures", [])
        self._ours: dict[tuple[Line, int], dict[str, float]] = {}
        self._peers: dict[tuple[Line, int], list[tuple[float, str]]] = {}
        for entry in saved["results"]:
            cell = (entry["vocab_size"], entry["mode"]), entry["rows"]
            if entry["sampler"] in (saved["backend"], FLOOR):
                self._ours[cell] = entry["microseconds"]
            else:
                self._peers.setdefault(cell, []).append((entry["microseconds"]["median"], entry["sampler"]))
        self.cells = list(self._ours)
        self.rows = sorted({rows for _, rows in self.cells})
        self.lines = list(dict.fromkeys(line for line, _ in self.cells))

    def ours(self, line: Line, rows: int, figure: str = "median") -> float:
        """A time that the run lacks is NaN, as is all that is worked out from it."""
        return self._ours.get((line, rows), {}).get(figure, math.nan)

    def best_peer(self, line: Line, rows: int) -> tuple[float, str]:
        return min(self._peers.get((line, rows), []), default=(math.nan, ""))

    def speed(self, line: Line, rows: int) -> float:
        """Ours over the best peer's, rounded as the table shows it."""
        return round(self.best_peer(line, rows)[0] / self.ours(line, rows), 2)


def cell_text(run: Run, line: Line, rows: int) -> str:
    if math.isnan(run.ours(line, rows)):
        return "not timed"
    text, peer = (
        f"{run.ours(line, rows):.1f} ({run.ours(line, rows, 'slowest'):.1f})",
        run.best_peer(line, rows)[1],
    )
    return f"{text}, **{run.speed(line, rows):.2f}x** {peer[0].upper()}" if peer else text


def table(run: Run, headers: list[str], body: Iterable[list[str]]) -> str:
    headers = headers + [f"{rows} row{'s' * (rows > 1)}" for rows in run.rows]
    return "\n".join(f"| {' | '.join(cells)} |" for cells in [headers, ["---"] * len(headers), *body])


def tables_of_times(run: Run) -> Iterator[str]:
    """Real text has a table of its own, which also shows the one read at its vocabularies."""
    sizes = list(dict.fromkeys(size for size, _ in run.lines))
    for of_text in (True, False):
        lines = [line for line in run.lines if line[1] != FLOOR and line[1].startswith("text-") == of_text]
        lines += [line for line in run.lines if line[1] == FLOOR and line[0] in dict(lines)]
        body = [
            [f"{line[0]:,}", line[1], *(cell_text(run, line, rows) for rows in run.rows)]
            for line in sorted(lines, key=lambda line: sizes.index(line[0]))
        ]
        if body:
            yield table(run, ["vocabulary", "mode"], body)


def table_of_ratios(run: Run) -> Iterator[str]:
    pairs = {
        f"{mode} at {size:,} over {_NEXT_MULTIPLE:,}": ((size, mode), (_NEXT_MULTIPLE, mode))
        for size, mode in run.lines
        if size == _ODD_VOCAB_SIZE and mode != FLOOR
    } | {
        f"{mode} at {size:,} over {FLOOR}": ((size, mode), (size, FLOOR))
        for size, mode in run.lines
        if mode == "text-score"
    }
    body = [
        [name, *(f"{run.ours(line, rows) / run.ours(base, rows):.2f}" for rows in run.rows)]
        for name, (line, base) in pairs.items()
        if base in run.lines
    ]
    if body:
        yield table(run, ["our time"], body)


def named(line: Line, rows: int) -> str:
    return f"{line[1]} at {line[0]:,} with {rows} row{'s' * (rows > 1)}"


def verdict(run: Run) -> Iterator[str]:
    speeds = {cell: run.speed(*cell) for cell in run.cells if run.best_peer(*cell)[1]}
    counts = Counter("won" if speed > 1 else "lost" if speed < 1 else "level" for speed in speeds.values())
    tally = ", ".join(f"{counts[outcome]} {outcome}" for outcome in ("won", "level", "lost"))
    yield f"Of {len(speeds)} cells with a peer: {tally}."
    for cell, speed in speeds.items():
        if speed < 1:
            yield f"- lost: {named(*cell)}, {speed:.2f}x {run.best_peer(*cell)[1]}"
    for each in run.failures:
        cell = (each["vocab_size"], each["mode"]), each["rows"]
        yield f"- {each['sampler']} FAILED in {named(*cell)}: {each['error'].splitlines()[0]}"


def changes(run: Run, before: Run) -> Iterator[str]:
    cells = [cell for cell in run.cells if cell in before.cells and cell[0][1] != FLOOR]
    slower = [cell for cell in cells if run.ours(*cell) > _TOLERATED_SLOWDOWN * before.ours(*cell)]
    yield f"Of {len(cells)} cells in both runs: {len(slower)} slower by over {_TOLERATED_SLOWDOWN - 1:.0%}."
    for cell in slower:
        old, new = before.ours(*cell), run.ours(*cell)
        yield f"- slower: {named(*cell)}, {old:.2f} to {new:.2f} µs ({new / old - 1:+.1%})"


def plot(run: Run, lines: list[Line], path: Path) -> None:
    import matplotlib.pyplot as plt

    down = math.ceil(len(lines) / _PANELS_ACROSS)
    figure, panels = plt.subplots(
        down, _PANELS_ACROSS, figsize=(12, 0.5 + 2.4 * down), sharey=True, layout="constrained"
    )
    for panel, line in zip(panels.flat, lines, strict=False):
        peers = [run.best_peer(line, rows)[0] for rows in run.rows]
        ours, floors = ([run.ours(each, rows) for rows in run.rows] for each in (line, (line[0], FLOOR)))
        panel.loglog(run.rows, peers, "s-", color="#b5651d", label="best peer")
        panel.loglog(run.rows, ours, "o-", color="#1f5fa8", label="sampling-core")
        panel.loglog(run.rows, floors, ":", color="gray", label=FLOOR)
        panel.set(title=line[1], xticks=run.rows, xticklabels=run.rows)
        panel.minorticks_off()
        panel.yaxis.set_major_formatter("{x:g}")
    for panel in panels.flat[len(lines) :]:
        panel.set_axis_off()
    panels.flat[0].legend(frameon=False)
    figure.supxlabel("rows")
    figure.supylabel("µs a call")
    figure.savefig(path, dpi=90)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path)
    parser.add_argument("plot", type=Path, nargs="?", help="the picture to write, which needs matplotlib")
    parser.add_argument("--before", type=Path, help="another revision's results, to list what got slower")
    arguments = parser.parse_args()

    def read(path: Path) -> Run:
        try:
            return Run(path)
        except OSError as error:
            parser.error(f"cannot read {path}: {error.strerror}")
        except (ValueError, KeyError, TypeError, AttributeError):
            parser.error(f"{path} is not from compare_peers.py")

    run, before = read(arguments.results), arguments.before and read(arguments.before)
    print(*tables_of_times(run), *table_of_ratios(run), "\n".join(verdict(run)), sep="\n\n")
    if before:
        print("", *changes(run, before), sep="\n")
    if arguments.plot:
        compared = [line for line in run.lines if any(run.best_peer(line, rows)[1] for rows in run.rows)]
        if not compared:
            parser.error(f"{arguments.results} has no peer's time to plot")
        plot(run, [line for line in compared if line[0] == compared[0][0]], arguments.plot)


if __name__ == "__main__":
    main()
