"""Compare a backend's seeded draws on real logits with the specification, in every mode but greedy.

Each mode admits one request for each row of logits, with a seed of its own, and draws at successive
positions. The exit status is 1 if any draw is wrong, or if 1 in 10,000 needs the excuse of a near-tie.
"""

import argparse
import functools
import hashlib
import math
import multiprocessing
import os
import random
import sys
from collections import Counter
from collections.abc import Sequence
from concurrent.futures import Executor, ProcessPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from rich.console import Console
from rich.table import Column, Table

from sampling_conformance import Judge, Mismatch, Row
from sampling_core import Request, Sampler, SamplingError, SamplingParams

Ids = NDArray[np.int64]

# Each mode's percent of the draws. An unfiltered draw is slow to judge, since every token needs its noise.
MODES = {
    "temperature": 4,
    "penalties": 1,
    "bias": 1,
    "top-k": 14,
    "top-p": 12,
    "min-p": 14,
    "top-k + top-p": 12,
    "top-k + min-p": 6,
    "top-p + min-p": 6,
    "top-k + top-p + min-p": 8,
    "top-p + penalties": 6,
    "min-p + bias": 6,
    "top-k + top-p + min-p + penalties + bias": 10,
}
CHOICES: dict[str, dict[str, Sequence[float]]] = {
    "temperature": {"temperature": (0.6, 0.7, 0.8, 1.0, 1.0, 1.2, 1.5)},
    "top-k": {"top_k": (5, 20, 40, 50, 100, 1000)},
    "top-p": {"top_p": (0.5, 0.8, 0.9, 0.95, 0.99)},
    "min-p": {"min_p": (0.001, 0.01, 0.05, 0.1)},
    "penalties": {
        "repetition_penalty": (1.05, 1.1, 1.3),
        "frequency_penalty": (-0.1, 0.0, 0.2, 0.5),
        "presence_penalty": (0.0, 0.3, 1.5),
    },
}
PROMPT_LENGTH = OUTPUT_LENGTH = 128
BATCH_ROWS = 256
EXCUSED_LIMIT = 10_000
COLUMNS = ("compared", "with a choice", "excused", "wrong")


class Recording(NamedTuple):
    logits: torch.Tensor
    tokens: list[int]
    fillers: list[int]
    """Each row's least likely token. Appending it moves the position on."""


@functools.cache
def load(path: Path) -> Recording:
    saved = torch.load(path, weights_only=True, mmap=True)
    fillers = [int(row.float().numpy().argmin()) for row in saved["logits"]]
    return Recording(saved["logits"], saved["tokens"].tolist(), fillers)


@dataclass(frozen=True)
class Series:
    """The draws of one mode from one row of logits. Any process can build their request from this alone."""

    path: Path
    mode: str
    row: int
    length: int

    @property
    def seed(self) -> int:
        return random.Random(f"seed for {self.mode} {self.row}").getrandbits(64)

    def request(self) -> Request:
        recording, features = load(self.path), self.mode.split(" + ")
        generator = random.Random(f"parameters for {self.mode} {self.row}")
        # Tokens that followed other rows, so that the penalties and biases meet likely ones.
        earlier = range(self.row - PROMPT_LENGTH - OUTPUT_LENGTH, self.row)
        history = [recording.tokens[index % len(recording.tokens)] for index in earlier]
        fields: dict[str, Any] = {
            name: generator.choice(values)
            for feature in ("temperature", *features)
            for name, values in CHOICES.get(feature, {}).items()
        }
        biases = {}
        if "bias" in features:
            biases = {
                token: generator.uniform(-4, 4) for token in [*history[-32:], recording.tokens[self.row]]
            }
        if "penalties" in features:
            # Banned, the filler's rising count changes no logit, and one `Row` serves every position.
            biases[recording.fillers[self.row]] = -math.inf
        params = SamplingParams(**fields, logit_bias=biases or None, seed=self.seed)
        return Request(self.row, params, prompt=history[:PROMPT_LENGTH], output=history[PROMPT_LENGTH:])

    def specification(self) -> Row:
        request, logits = self.request(), load(self.path).logits[self.row].float().numpy()
        return Row(logits, request.params, list(request.prompt), list(request.output))


def expect(series: Series) -> tuple[Ids, bool]:
    """The specification's tokens, and whether the filters left more than one to choose from."""
    row = series.specification()
    return row.tokens([series.seed], range(row.position, row.position + series.length)), len(row.kept) > 1


def find_faults(series: Series, differing: dict[int, int]) -> list[str]:
    """What is wrong with those of the differing tokens, by step, that no near-tie excuses."""
    judge, faults = Judge(series.specification()), []
    for step, token in differing.items():
        position = judge.row.position + step
        if not judge.accepts(token, series.seed, position):
            mismatch = Mismatch("10.2", "token", token, judge.row.token(series.seed, position))
            mismatch.context["in"] = f"{series.mode}, row {series.row}, position {position}"
            mismatch.context["params"] = repr(judge.row.params)
            faults.append(str(mismatch))
    return faults


def draw(sampler: Sampler, logits: Any, batch: Sequence[Series]) -> Ids:
    """`[series, length]` tokens, which stay on the device until the last is drawn."""
    fillers = sampler.from_torch(torch.tensor([load(each.path).fillers[each.row] for each in batch]))
    sampler.prepare_step([each.request() for each in batch])
    steps = []
    for _ in range(batch[0].length):
        steps.append(sampler.to_torch(sampler.propose(logits).tokens))
        sampler.accumulate_counts(fillers)
    sampler.release_all()
    return torch.stack(steps, dim=1).cpu().long().numpy()


def draw_all(arguments: argparse.Namespace, plan: Sequence[Series]) -> dict[Series, Ids]:
    logits = load(arguments.logits).logits
    drawn: dict[Series, Ids] = {}
    with Sampler(
        arguments.backend, vocab_size=logits.shape[1], max_requests=BATCH_ROWS, device=arguments.device
    ) as sampler:
        print(
            f"{sampler.backend_name} on {sampler.device_info.name} ({sampler.device_info.kind})", flush=True
        )
        if "bfloat16" not in sampler.capabilities.logit_dtypes:
            logits = logits.float()
        width = min(BATCH_ROWS, sampler.capabilities.max_rows or BATCH_ROWS)
        for start in range(0, arguments.rows, width):
            rows = range(start, min(start + width, arguments.rows))
            on_device = sampler.from_torch(logits[rows.start : rows.stop])
            for mode in MODES:
                batch = [each for each in plan if each.mode == mode and each.row in rows]
                drawn.update(zip(batch, draw(sampler, on_device, batch), strict=True))
    return drawn


def compare(arguments: argparse.Namespace, workers: Executor) -> tuple[dict[str, Counter[str]], list[str]]:
    plan = [
        Series(arguments.logits, mode, row, math.ceil(arguments.draws * percent / 100 / arguments.rows))
        for mode, percent in MODES.items()
        for row in range(arguments.rows)
    ]
    # This starts the workers before the device is opened, and keeps them busy while its kernels compile.
    expectations = workers.map(expect, plan, chunksize=16)
    drawn = draw_all(arguments, plan)
    tallies: dict[str, Counter[str]] = {mode: Counter() for mode in MODES}
    verdicts = []
    for series, (expected, has_choice) in zip(plan, expectations, strict=True):
        tallies[series.mode].update({"compared": series.length, "with a choice": series.length * has_choice})
        differing = {
            int(step): int(drawn[series][step]) for step in np.flatnonzero(drawn[series] != expected)
        }
        if differing:
            verdicts.append((series.mode, len(differing), workers.submit(find_faults, series, differing)))
    faults = []
    for mode, count, verdict in verdicts:
        found = verdict.result()
        tallies[mode].update(wrong=len(found), excused=count - len(found))
        faults += found
    return tallies, faults


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--logits", type=Path, required=True, help="a file from record_logits.py")
    parser.add_argument("--backend", default="auto")
    parser.add_argument("--device", help="default: the backend's own")
    parser.add_argument(
        "--draws", type=int, default=1_000_000, help="at least this many (default: %(default)s)"
    )
    parser.add_argument("--rows", type=int, help="use only the file's first rows")
    parser.add_argument("--jobs", type=int, default=min(16, os.cpu_count() or 1), help="processes that judge")
    arguments = parser.parse_args()
    if not arguments.logits.is_file():
        parser.error(f"--logits must name a file from record_logits.py, and {arguments.logits} is not a file")
    for name in ("draws", "rows", "jobs"):
        if (value := getattr(arguments, name)) is not None and value < 1:
            parser.error(f"--{name} must be at least 1, got {value}")
    return arguments


def main() -> int:
    arguments = parse_arguments()
    # The cores go to the workers, and a process whose torch has started threads cannot be forked safely.
    torch.set_num_threads(1)
    logits = load(arguments.logits).logits[: arguments.rows]
    arguments.rows = len(logits)
    # A forked worker need not import torch again.
    context = multiprocessing.get_context("fork" if sys.platform == "linux" else "spawn")
    workers = ProcessPoolExecutor(arguments.jobs, context)
    try:
        tallies, faults = compare(arguments, workers)
    except SamplingError as error:
        sys.exit(f"error: {error}")
    finally:
        workers.shutdown(cancel_futures=True)

    total: Counter[str] = sum(tallies.values(), Counter())
    table = Table("mode", *(Column(name, justify="right") for name in COLUMNS), box=None)
    for mode, tally in (tallies | {"all": total}).items():
        table.add_row(mode, *(f"{tally[name]:,}" for name in COLUMNS))
    Console(width=100).print(table)
    distinct = len({hashlib.sha256(row.view(torch.uint8).numpy().data).digest() for row in logits})
    print(f"{distinct:,} distinct rows of {logits.shape[1]:,} logits", *faults[:10], sep="\n")
    passed = not faults and total["excused"] * EXCUSED_LIMIT < total["compared"]
    print("passed" if passed else f"FAILED: no draw may be wrong, and under 1 in {EXCUSED_LIMIT:,} excused")
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())
