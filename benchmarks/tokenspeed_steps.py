"""Times TokenSpeed's full step through the plugin beside its own `triton_full`, each in one CUDA graph.

It needs a GPU, and the packages that `scripts/test-engine tokenspeed` installs. First it checks that both
give the same greedy tokens. With `--device cpu` and TRITON_INTERPRET=1 it only shows that the script runs.
"""

import argparse
import functools
import os
from typing import Any

import torch
from peers.tokenspeed_runner import Runner, load

from sampling_tools.bench.timing import Graph, calls_in_a_graph, time_on_the_host
from sampling_tools.bench.workloads import MODES, TEMPERATURE, make_batch


def opened(stock: str | None, logits: torch.Tensor, **params: Any) -> Runner:
    from tokenspeed.runtime.sampling.sampling_params import SamplingParams

    rows, vocab_size = logits.shape
    runner = Runner(stock, logits.device.type, vocab_size, rows)
    runner.prepare([(str(row), row + 1, SamplingParams(**params, seed=row)) for row in range(rows)])
    return runner


def microseconds(stock: str | None, batches: list[torch.Tensor]) -> float:
    """TokenSpeed decodes through `verify`, with one candidate for each request."""
    runner = opened(stock, batches[0], temperature=TEMPERATURE, **MODES["full"].params or {})
    candidates = runner.pool_indices.int()[:, None]
    calls = [functools.partial(runner.run, logits, candidates) for logits in batches]
    calls[0]()
    return (Graph(calls).time() if batches[0].is_cuda else time_on_the_host(calls[0], 1)).median


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda", choices=["cuda", "cpu"])
    parser.add_argument("--vocab-size", type=int, default=128_256)
    parser.add_argument("--rows", type=int, nargs="+", default=[1, 32, 256])
    arguments = parser.parse_args()
    os.environ["SAMPLING_CORE_BACKEND"] = "triton"
    load()
    print("rows  triton_full (µs)  ours (µs)  ratio")
    for rows in arguments.rows:
        count = calls_in_a_graph(rows, arguments.vocab_size)
        whole = make_batch(MODES["full"], count * rows, arguments.vocab_size, torch.device(arguments.device))
        batches = list(whole.logits.split(rows))
        greedy = [
            opened(stock, batches[0], temperature=0).run(batches[0])[0] for stock in ("triton_full", None)
        ]
        # Of two equal logits, TokenSpeed may take either.
        if not torch.equal(*(batches[0].gather(1, tokens.long()[:, None]) for tokens in greedy)):
            raise SystemExit(
                f"greedy tokens differ at {rows} rows: {greedy[0].tolist()} and {greedy[1].tolist()}"
            )
        theirs, ours = (microseconds(stock, batches) for stock in ("triton_full", None))
        print(f"{rows:4}  {theirs:16.1f}  {ours:9.1f}  {theirs / ours:5.2f}")


if __name__ == "__main__":
    main()
