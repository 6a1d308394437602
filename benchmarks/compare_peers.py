"""Times the triton backend beside FlashInfer, TokenSpeed and vLLM, on the same rows in the same run.

It writes JSON, from which report_peers.py makes the table and the plot of docs/performance.md.
"""

import argparse
import functools
import itertools
import sys
from collections.abc import Iterator
from pathlib import Path

import torch
from peers import loading
from prepare_peers import ROWS, VOCAB_SIZES

from sampling_core import Sampler
from sampling_tools.bench.floor import time_one_read
from sampling_tools.bench.recording import read_recording
from sampling_tools.bench.report import FLOOR, Entry, as_json
from sampling_tools.bench.steps import CHECKED_ROWS, Bench
from sampling_tools.bench.timing import Graph, Timing
from sampling_tools.bench.workloads import MODES, Batch


def check_kept(name: str, batch: Batch, tokens: torch.Tensor) -> None:
    """Peers have their own noise and their own rules for ties, so all that holds is that a token is kept."""
    batch, tokens = batch.part(slice(CHECKED_ROWS)), tokens[:CHECKED_ROWS].long()
    with Sampler(
        "torch_ref", vocab_size=batch.logits.shape[1], max_requests=len(tokens), device="cuda"
    ) as plain:
        plain.prepare_step(batch.requests)
        adjusted = plain.apply_penalties(batch.logits)
    params = batch.requests[0].params
    weights = ((adjusted - adjusted.amax(1, keepdim=True)) / max(params.temperature, 1e-9)).exp()
    if params.top_k:
        weights *= adjusted >= adjusted.topk(params.top_k).values[:, -1:] - 1e-4
    own = weights.gather(1, tokens[:, None])
    before = (weights * (weights > 1.001 * own)).sum(1) / weights.sum(1)
    if not bool(((own[:, 0] > 0.999 * params.min_p) & (before < params.top_p + 1e-3)).all()):
        sys.exit(f"{name} drew a token that {params} leaves out: it is called wrongly")


def time_peers(mode: str, batches: list[Batch]) -> Iterator[tuple[str, Timing]]:
    from peers.samplers import STEPS, Engine

    for name, step in STEPS.get(mode, {}).items():
        step(Engine(batches[0]), batches[0].logits)  # Compiles.
        engines = [Engine(batch) for batch in batches]
        graph = Graph(
            [
                functools.partial(step, *each)
                for each in zip(engines, (b.logits for b in batches), strict=True)
            ]
        )
        check_kept(name, batches[0], graph.results[0])
        yield name, graph.time()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="from prepare_peers.py")
    parser.add_argument("--logits", type=Path, required=True, help="from record_logits.py")
    parser.add_argument("--json", type=Path, required=True)
    parser.add_argument("--modes", nargs="+", choices=MODES, default=list(MODES))
    parser.add_argument("--rows", type=int, nargs="+", choices=ROWS, default=ROWS)
    parser.add_argument("--vocab-size", type=int, nargs="+", choices=VOCAB_SIZES, default=VOCAB_SIZES)
    arguments = parser.parse_args()
    bench = Bench("triton", "cuda", read_recording(arguments.logits))
    loading.load(arguments.folder.resolve())
    from peers.samplers import STEPS

    # The modes that no peer has are timed at the first vocabulary alone.
    lines = [
        (mode, bench.vocab_size_of(MODES[mode], size))
        for size in arguments.vocab_size
        for mode in arguments.modes
        if mode in STEPS or size == arguments.vocab_size[0]
    ]
    entries = []
    for (mode, size), rows in itertools.product(dict.fromkeys(lines), arguments.rows):
        batches = bench.batches(MODES[mode], rows, size)
        timings = {bench.backend: bench.time(batches), **dict(time_peers(mode, batches))}
        entries += [Entry(name, mode, size, rows, timing) for name, timing in timings.items()]
        if mode == "greedy":
            entries.append(Entry(FLOOR, FLOOR, size, rows, time_one_read(rows, size)))
        print(mode, size, rows, {name: timing.median for name, timing in timings.items()}, flush=True)
        arguments.json.write_text(as_json(bench, entries))


if __name__ == "__main__":
    main()
