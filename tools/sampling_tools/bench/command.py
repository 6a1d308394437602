"""Time a backend's step, after checking its tokens against the specification."""

import argparse
import importlib.util
import itertools
from collections.abc import Sequence
from pathlib import Path

from rich.console import Console

from sampling_core import BackendConfig

from ..reports import check_writable, write_reports
from ..terminal import FAILURE, CommandError, divert_native_output, memory_for, note
from ..values import integer
from .recording import LIKELY_TOKENS, Recording, read_recording
from .report import FLOOR, Entry, as_json, as_table, heading
from .steps import Bench, WrongTokens
from .workloads import COMMON_MODES, MODES, TEXT_MODES

_MOST_LOGITS = 2**31
_ROWS_ON_A_GPU = [1, 8, 32, 128, 512]
_ROWS_ELSEWHERE = [1, 32]
_DEFAULT_MODES = list(COMMON_MODES)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--backend", default="auto", metavar="NAME", help="default: the best that can run here")
    add("--device", help="such as cpu or cuda:1 (default: the backend's own)")
    add(
        "--modes",
        nargs="+",
        choices=[*MODES, "all"],
        default=_DEFAULT_MODES,
        metavar="MODE",
        help=f"all, or any of: {', '.join(MODES)} (default: the first {len(TEXT_MODES)} if --logits has "
        f"histories, else {' '.join(COMMON_MODES)})",
    )
    add("--rows", type=int, nargs="+", metavar="N", help="default: 1 8 32 128 512 on a GPU, else 1 32")
    add("--vocab-size", type=int, nargs="+", default=[128_256], metavar="N", help="default: 128256")
    add("--logits", type=Path, metavar="FILE", help="a model's rows, for the text- and the -real modes")
    add("--captured", action="store_true", help="time the replays of Sampler.capture, by the host's clock")
    add("--json", type=Path, metavar="FILE", help="write the results as JSON")


def run(arguments: argparse.Namespace) -> int:
    recorded = arguments.logits and read_recording(arguments.logits)
    modes = _checked_modes(arguments, recorded)
    check_sizes(arguments.rows or (), arguments.vocab_size)
    if arguments.json is not None:
        check_writable("--json", arguments.json)
    divert_native_output()
    bench = Bench(arguments.backend, arguments.device, recorded, arguments.captured)
    rows = sorted(set(arguments.rows or (_ROWS_ON_A_GPU if bench.on_gpu else _ROWS_ELSEWHERE)))
    entries = []
    lines = [
        (name, bench.vocab_size_of(MODES[name], size)) for size in arguments.vocab_size for name in modes
    ]
    check_logit_count(rows[-1], max(size for _, size in lines))
    for name, size in dict.fromkeys(lines):
        note(f"timing {name} at vocabulary {size:,}")
        for count in rows:
            try:
                with memory_for(f"{name} with --rows {count} at a vocabulary of {size:,}"):
                    timing = bench.time(bench.batches(MODES[name], count, size))
            except WrongTokens as error:
                problem = f"{name} with --rows {count} gives wrong tokens, so nothing is reported: {error}"
                raise CommandError(problem, status=FAILURE) from None
            entries.append(Entry(bench.backend, name, size, count, timing))
    if bench.on_gpu and importlib.util.find_spec("triton"):
        from .floor import time_one_read

        for size, count in itertools.product(dict.fromkeys(size for _, size in lines), rows):
            entries.append(Entry(FLOOR, FLOOR, size, count, time_one_read(count, size)))
    console = Console(markup=False, emoji=False, highlight=False, width=1000)
    try:
        console.print(heading(bench), as_table(entries), sep="\n")
    finally:
        if arguments.json is not None:
            write_reports([("--json", arguments.json, as_json(bench, entries))])
    return 0


def check_sizes(rows: Sequence[int], vocab_sizes: Sequence[int]) -> None:
    for size in vocab_sizes:
        integer("--vocab-size", size, LIKELY_TOKENS, BackendConfig.max_vocab_size)
    for count in rows:
        integer("--rows", count, 1)


def check_logit_count(rows: int, vocab_size: int) -> None:
    if rows * vocab_size > _MOST_LOGITS:
        most = _MOST_LOGITS // vocab_size
        raise CommandError(f"--rows must be at most {most:,} at a vocabulary of {vocab_size:,}, got {rows}")


def check_recorded(name: str, path: Path | None, recorded: Recording | None) -> None:
    if problem := _lack_of_rows(name, path, recorded):
        raise CommandError(problem)


def _lack_of_rows(name: str, path: Path | None, recorded: Recording | None) -> str | None:
    if recorded is None:
        is_real = MODES[name].logits == "real"
        return f"the mode {name} needs a model's rows: give --logits FILE" if is_real else None
    if recorded.histories is None and MODES[name].text == "real":
        advice = "record it again with benchmarks/record_logits.py"
        return f"the mode {name} needs the text before each row, and {path} has no 'histories': {advice}"
    return None


def _checked_modes(arguments: argparse.Namespace, recorded: Recording | None) -> list[str]:
    def obstacle(name: str) -> str | None:
        if arguments.captured and not MODES[name].can_be_captured:
            return f"--captured cannot time the mode {name}, since capture records only a step"
        return _lack_of_rows(name, arguments.logits, recorded)

    if arguments.modes is _DEFAULT_MODES:
        return _DEFAULT_MODES if any(map(obstacle, TEXT_MODES)) else list(TEXT_MODES)
    for name in arguments.modes:
        if name != "all" and (problem := obstacle(name)):
            raise CommandError(problem)
    return [name for name in MODES if not obstacle(name)] if "all" in arguments.modes else arguments.modes
