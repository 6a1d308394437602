"""Times a backend beside FlashInfer, TokenSpeed and vLLM, on the same rows in the same run.

It writes JSON after each cell, from which report_peers.py makes the tables and the plot of
docs/performance.md. A sampler that fails is named there, the run goes on, and the exit status is 1.
"""

import argparse
import contextlib
import functools
import itertools
import json
import multiprocessing
import os
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import torch
from peers import loading
from peers.cell import Cell
from peers.samplers import WAYS
from prepare_peers import ROWS, SYNTHETIC_VOCAB_SIZES, TEXT_VOCAB_SIZES

import sampling_core
from sampling_tools.bench.command import check_logit_count, check_recorded, check_sizes
from sampling_tools.bench.recording import read_recording
from sampling_tools.bench.report import FLOOR, Entry, as_json
from sampling_tools.bench.steps import Bench
from sampling_tools.bench.timing import Timing
from sampling_tools.bench.workloads import MODES
from sampling_tools.reports import check_writable, write_reports
from sampling_tools.terminal import CommandError

OURS_ALONE = ["mixed", "full+bitmask", "full+logprobs", "k-1000", "all-equal", "k-20000-flat", "verify"]
"""These show what further features cost, and our slowest cases."""
_BESIDE_ONE_READ = ("text-score", "greedy")
# Larger batches take the same kernels, and many processes could not hold them at once.
_MOST_ROWS_TO_COMPILE = 128
Line = tuple[str, int]
"""A mode and a vocabulary."""


class Results:
    """The times and the failures so far. With `resumes`, they include those that the file already has."""

    def __init__(self, bench: Bench, path: Path, resumes: bool) -> None:
        self._bench, self._path = bench, path
        self.entries: list[Entry] = []
        self.failures: list[dict[str, Any]] = []
        if resumes and path.exists():
            try:
                saved = json.loads(path.read_text())
                for each in saved["results"]:
                    self.entries.append(Entry(**each | {"microseconds": Timing(**each["microseconds"])}))
                self.failures, device = saved["failures"], saved["device"]["name"]
            except (ValueError, KeyError, TypeError):
                raise CommandError(f"--resume: {path} is not from compare_peers.py") from None
            if device != bench.device_info.name:
                raise CommandError(f"--resume: {path} is from {device}, and this is {bench.device_info.name}")

    def wants(self, sampler: str, cell: Cell) -> bool:
        """A peer that has crashed the GPU gets no further cell of that mode, since each costs a restart."""
        key = sampler, cell.mode, cell.vocab_size, cell.rows
        crashed = [(each["sampler"], each["mode"]) for each in self.failures if each["crashed"]]
        timed = [(each.sampler, each.mode, each.vocab_size, each.rows) for each in self.entries]
        return key[:2] not in crashed and key not in timed

    def measure(self, sampler: str, cell: Cell) -> str:
        """Adds a time or a failure, and returns a few words about it."""
        key = {"sampler": sampler, "mode": cell.mode, "vocab_size": cell.vocab_size, "rows": cell.rows}
        self.failures = [each for each in self.failures if not key.items() <= each.items()]
        try:
            timing = cell.time(sampler)
        except Exception as error:  # A peer's code can raise anything.
            problem, crashed = f"{type(error).__name__}: {error}"[:1000], not _gpu_still_works(self._bench)
            if crashed and sampler in (self._bench.backend, FLOOR):
                raise CommandError(f"{sampler} crashed the GPU in {cell.mode}: {problem}") from None
            self.failures.append(key | {"error": problem, "crashed": crashed})
            if crashed:
                self.write()
                _start_again(f"{sampler} crashed the GPU in {cell.mode}: {problem}")
            return f"{sampler} FAILED"
        self.entries.append(Entry(sampler, cell.mode, cell.vocab_size, cell.rows, timing))
        return f"{sampler} {timing.median}"

    def write(self) -> None:
        write_reports([("--json", self._path, as_json(self._bench, self.entries, failures=self.failures))])


def _gpu_still_works(bench: Bench) -> bool:
    try:
        if bench.on_gpu:
            # A capture that has failed can leave torch's generator unusable, so that is tried too.
            torch.rand(1, device=bench.batch_device).item()
    except RuntimeError:
        return False
    return True


def _start_again(reason: str) -> None:
    """After a fault in a kernel, CUDA serves only a new process."""
    print(reason, flush=True)
    os.execv(sys.executable, [sys.executable, *sys.argv, "--resume", "--jobs", "1"])


def lines_of(arguments: argparse.Namespace, bench: Bench) -> list[Line]:
    """The lines of real text come first, then the others that have peers, each kind by its vocabularies."""
    kinds = [
        ([mode for mode in arguments.modes if MODES[mode].text == "real"], TEXT_VOCAB_SIZES),
        (
            [mode for mode in arguments.modes if mode in WAYS and MODES[mode].text != "real"],
            SYNTHETIC_VOCAB_SIZES,
        ),
        ([mode for mode in arguments.modes if mode not in WAYS], SYNTHETIC_VOCAB_SIZES[:1]),
    ]
    lines = []
    for modes, sizes in kinds:
        for size in arguments.vocab_size or sizes:
            lines += [(mode, bench.vocab_size_of(MODES[mode], size)) for mode in modes]
            if bench.on_gpu and any(mode in _BESIDE_ONE_READ for mode in modes):
                lines.append((FLOOR, size))
    return list(dict.fromkeys(lines))


def peers_of(arguments: argparse.Namespace, mode: str) -> list[str]:
    return list(WAYS.get(mode, {})) if arguments.folder else []


@functools.cache
def open_bench(backend: str, device: str, logits: Path, folder: Path | None) -> Bench:
    bench = Bench(backend, device, read_recording(logits))
    if folder is not None:
        loading.load(folder.resolve(), bench.batch_device)
    return bench


def compile_peer(arguments: argparse.Namespace, peer: str, line: Line) -> None:
    torch.set_num_threads(1)
    bench = open_bench(arguments.backend, arguments.device, arguments.logits, arguments.folder)
    for rows in {min(rows, _MOST_ROWS_TO_COMPILE) for rows in arguments.rows}:
        Cell(bench, *line, rows).compile(peer)


def compile_side_by_side(arguments: argparse.Namespace, bench: Bench, lines: list[Line]) -> None:
    """Fills Triton's cache. A failure here comes again when that cell is timed, and is reported then."""
    with ProcessPoolExecutor(arguments.jobs - 1, multiprocessing.get_context("spawn")) as workers:
        for line in lines:
            for peer in peers_of(arguments, line[0]):
                workers.submit(compile_peer, arguments, peer, line)
        for mode, size in lines:
            with contextlib.suppress(Exception):
                Cell(bench, mode, size, arguments.rows[0]).time(FLOOR if mode == FLOOR else bench.backend)


def compare(arguments: argparse.Namespace) -> Results:
    start = time.monotonic()
    check_sizes(arguments.rows, arguments.vocab_size or ())
    check_writable("--json", arguments.json)
    recorded = read_recording(arguments.logits)
    for mode in arguments.modes:
        check_recorded(mode, arguments.logits, recorded)
    bench = open_bench(arguments.backend, arguments.device, arguments.logits, arguments.folder)
    lines, results = lines_of(arguments, bench), Results(bench, arguments.json, arguments.resume)
    check_logit_count(max(arguments.rows), max(size for _, size in lines))
    print(
        f"{bench.backend} on {bench.device_info.name}, with {Path(sampling_core.__file__).parent}", flush=True
    )
    if arguments.jobs > 1:
        compile_side_by_side(arguments, bench, lines)
    for (mode, size), rows in itertools.product(lines, arguments.rows):
        cell = Cell(bench, mode, size, rows)
        samplers = [FLOOR] if mode == FLOOR else [bench.backend, *peers_of(arguments, mode)]
        if notes := [results.measure(each, cell) for each in samplers if results.wants(each, cell)]:
            results.write()
            print(f"{time.monotonic() - start:4.0f} s  {mode} {size} x {rows}:", "; ".join(notes), flush=True)
    return results


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("folder", type=Path, nargs="?", help="from prepare_peers.py. Without it, no peer is timed")
    add("--logits", type=Path, required=True, help="from record_logits.py")
    add("--json", type=Path, required=True)
    add("--modes", nargs="+", choices=MODES, default=[*WAYS, *OURS_ALONE], metavar="MODE")
    add("--rows", type=int, nargs="+", default=ROWS)
    add("--vocab-size", type=int, nargs="+", help="default: those that prepare_peers.py has compiled for")
    add("--backend", default="triton")
    add("--device", default="cuda")
    add("--jobs", type=int, default=1, help="first compile the Triton kernels in so many processes")
    add("--resume", action="store_true", help="keep the times that --json has, and add those that it lacks")
    arguments = parser.parse_args()
    if arguments.folder is not None and not (arguments.folder / "site").is_dir():
        parser.error(f"{arguments.folder} is not a folder that prepare_peers.py has filled")
    if arguments.jobs < 1:
        parser.error(f"--jobs must be at least 1, got {arguments.jobs}")
    return arguments


def main() -> int:
    try:
        failures = compare(parse_arguments()).failures
    except (CommandError, sampling_core.SamplingError) as error:
        sys.exit(f"error: {error}")
    for each in failures:
        print("{sampler} failed in {mode} {vocab_size} x {rows}: {error}".format_map(each), file=sys.stderr)
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main())
