"""Times `draw`, trees and rejection sampling, each beside the call that it is held against, in one run."""

import argparse
import contextlib
import functools
from collections.abc import Callable
from typing import Any

import torch

from sampling_core import DraftProbs, Sampler
from sampling_tools.bench.timing import Graph, calls_in_a_graph, time_on_the_host
from sampling_tools.bench.workloads import MODES, TEMPERATURE, Batch, make_batch

NODES, LEVELS, DRAFTS = 16, 5, 4
Call = Callable[[], Any]


def step(sampler: Sampler, batch: Batch) -> Call:
    sampler.prepare_step(batch.requests)
    return functools.partial(sampler.step, batch.logits)


def draw(sampler: Sampler, batch: Batch) -> Call:
    return functools.partial(sampler.draw, batch.logits, **batch.params_to_draw())


def binary_trees(logits: torch.Tensor) -> dict[str, torch.Tensor]:
    """The tensors of `verify_packed` for trees in which each first child is its parent's likeliest token."""
    rows = torch.arange(len(logits), device=logits.device)
    nodes = rows % NODES
    parents = (nodes - 1) // 2
    inputs = logits.topk(2).indices[rows - nodes + parents.relu(), (nodes + 1) % 2]
    offsets = torch.arange(0, len(logits) + 1, NODES, device=logits.device)
    return {"inputs": inputs, "offsets": offsets, "parents": parents}


def trees(sampler: Sampler, batch: Batch) -> Call:
    sampler.prepare_step(batch.requests[::NODES])
    tensors = binary_trees(batch.logits)
    return functools.partial(sampler.verify_packed, batch.logits, max_length=LEVELS, **tensors)


def chains(sampler: Sampler, batch: Batch, is_sampled: bool = False) -> Call:
    """The drafter is the model itself, at twice the temperature."""
    logits = batch.logits.view(-1, DRAFTS + 1, batch.logits.shape[1])
    sampler.prepare_step(batch.requests[:: DRAFTS + 1])
    probs = DraftProbs(logits.clone(), 2 * TEMPERATURE) if is_sampled else None
    return functools.partial(sampler.verify, logits, logits[:, :-1].argmax(2), draft_probs=probs)


# Each has its mode, the rows of logits for a request, the call, and the call that it is held against.
COMPARISONS = {
    **{
        f"draw / step, {mode}": (mode, 1, draw, step)
        for mode in ("top-k+top-p", "top-p", "temperature", "greedy")
    },
    "tree / step over its rows": ("full", NODES, trees, step),
    "sampled / exact drafts": ("full", DRAFTS + 1, functools.partial(chains, is_sampled=True), chains),
}


def microseconds(backend: str, make_call: Callable[[Sampler, Batch], Call], batches: list[Batch]) -> float:
    (rows, vocab_size), device = batches[0].logits.shape, batches[0].logits.device
    with contextlib.ExitStack() as stack:
        sizes: dict[str, Any] = {"vocab_size": vocab_size, "max_requests": rows, "device": device}
        calls = [make_call(stack.enter_context(Sampler(backend, **sizes)), batch) for batch in batches]
        for call in calls:
            call()
        return (Graph(calls).time() if device.type == "cuda" else time_on_the_host(calls[0])).median


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--backend", default="triton")
    parser.add_argument("--device", default="cuda", type=torch.device)
    parser.add_argument("--vocab-size", type=int, default=128_256)
    parser.add_argument("--requests", type=int, nargs="+", default=[1, 8, 32])
    arguments = parser.parse_args()
    for name, (mode, rows_each, *calls) in COMPARISONS.items():
        for requests in arguments.requests:
            rows, on_gpu = requests * rows_each, arguments.device.type == "cuda"
            count = calls_in_a_graph(rows, arguments.vocab_size) if on_gpu else 1
            whole = make_batch(MODES[mode], count * rows, arguments.vocab_size, arguments.device)
            batches = [whole.part(slice(start, start + rows)) for start in range(0, count * rows, rows)]
            own, other = (microseconds(arguments.backend, call, batches) for call in calls)
            print(f"{name:28} {requests:4} requests: {own:10.1f} / {other:10.1f} µs = {own / other:.2f}")


if __name__ == "__main__":
    main()
