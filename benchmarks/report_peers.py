"""Makes the table and the plot of docs/performance.md from compare_peers.py's JSON. It needs matplotlib."""

import argparse
import json
from collections import defaultdict
from pathlib import Path

import matplotlib.pyplot as plt

OURS, FLOOR = "triton", "one read"
Cell = dict[str, dict[str, float]]
"""Each sampler's median and slowest."""


def best_peer(cell: Cell) -> tuple[str, float] | None:
    peers = [(name, timing["median"]) for name, timing in cell.items() if name not in (OURS, FLOOR)]
    return min(peers, key=lambda peer: peer[1], default=None)


def cell_text(cell: Cell) -> str:
    own, peer = cell.get(OURS) or cell[FLOOR], best_peer(cell)
    text = f"{own['median']:.1f} ({own['slowest']:.1f})"
    if peer is None:
        return text
    return f"{text}, **{peer[1] / own['median']:.2f}x** {peer[0][0].upper()}"


def plot(lines: dict[tuple[int, str], dict[int, Cell]], vocab_size: int, path: Path) -> None:
    shown = {
        mode: cells for (size, mode), cells in lines.items() if size == vocab_size or mode == "top-p-real"
    }
    shown = {mode: cells for mode, cells in shown.items() if all(map(best_peer, cells.values()))}
    figure, panels = plt.subplots(2, 4, figsize=(12, 5.5), sharex=True, sharey=True, layout="constrained")
    for panel, (mode, cells) in zip(panels.flat, shown.items(), strict=False):
        rows = list(cells)
        peers = [peer[1] for cell in cells.values() if (peer := best_peer(cell))]
        panel.loglog(rows, peers, "s-", color="#b5651d", label="best peer")
        panel.loglog(
            rows,
            [cell[OURS]["median"] for cell in cells.values()],
            "o-",
            color="#1f5fa8",
            label="sampling-core",
        )
        if (vocab_size, mode) in lines:
            floors = [cell[FLOOR]["median"] for cell in lines[vocab_size, FLOOR].values()]
            panel.loglog(rows, floors, ":", color="gray", label=FLOOR)
        panel.set(title=mode, xticks=rows, xticklabels=rows)
        panel.minorticks_off()
        panel.yaxis.set_major_formatter("{x:g}")
    panels.flat[0].legend(frameon=False)
    figure.supxlabel("rows")
    figure.supylabel("µs a step")
    figure.savefig(path, dpi=90)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path)
    parser.add_argument("plot", type=Path)
    arguments = parser.parse_args()
    lines: dict[tuple[int, str], dict[int, Cell]] = defaultdict(lambda: defaultdict(dict))
    for entry in json.loads(arguments.results.read_text())["results"]:
        lines[entry["vocab_size"], entry["mode"]][entry["rows"]][entry["sampler"]] = entry["microseconds"]
    (vocab_size, _), first = next(iter(lines.items()))
    print("| vocabulary | mode | " + " | ".join(f"{rows} row{'s' * (rows > 1)}" for rows in first) + " |")
    print("| --- " * (2 + len(first)) + "|")
    sizes = list(dict.fromkeys(size for size, _ in lines))
    for (size, mode), cells in sorted(lines.items(), key=lambda line: sizes.index(line[0][0])):
        print(f"| {size:,} | {mode} | " + " | ".join(map(cell_text, cells.values())) + " |")
    plot(dict(lines), vocab_size, arguments.plot)


if __name__ == "__main__":
    main()
