"""Times what the triton backend's calls cost the host, with the GPU idle."""

import itertools
import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

import torch

from sampling_core import Sampler, SamplingParams, SlotSampler
from sampling_tools.bench.workloads import MODES, Batch, make_batch

ROWS, VOCAB_SIZE, ROUNDS, REPEATS = 256, 128_256, 40, 5


def report(calls: dict[str, Callable[[], object]]) -> None:
    """Each call's median. Short rounds alternate, so that a drift of the machine reaches all calls alike."""
    seconds: dict[str, list[float]] = {name: [] for name in calls}
    for _, name, _ in itertools.product(range(ROUNDS), calls, range(REPEATS)):
        torch.cuda.synchronize()
        start = time.perf_counter()
        calls[name]()
        seconds[name].append(time.perf_counter() - start)
    for name, times in seconds.items():
        print(f"{name:<72}{1e6 * statistics.median(times):8.1f} µs")


def time_steps(batch: Batch) -> None:
    start = time.perf_counter()
    with Sampler("triton", vocab_size=VOCAB_SIZE, max_requests=ROWS) as sampler:
        sampler.prepare_step(batch.requests)
        sampler.step(batch.logits).cpu()
        print(f"{'the first prepare_step and step':<72}{time.perf_counter() - start:8.1f} s")
        orders = itertools.cycle([batch.requests[::-1], batch.requests])
        report(
            {
                "an eager step": lambda: sampler.step(batch.logits),
                "a replay": sampler.capture(batch.logits),
                "prepare_step, unchanged": lambda: sampler.prepare_step(batch.requests),
                "prepare_step, reordered": lambda: sampler.prepare_step(next(orders)),
            }
        )


def time_admissions(batch: Batch) -> None:
    """Every request has its own seed. Its other parameters have been seen before, or never."""
    params, seeds = batch.requests[0].params, range(8 * ROUNDS * REPEATS)
    kinds = {
        "known": lambda seed: replace(params, seed=seed),
        "new": lambda seed: replace(params, seed=seed, temperature=0.5 + torch.rand(()).item()),
    }
    table = torch.randint(VOCAB_SIZE, (100_000,), dtype=torch.int32, device="cuda")
    prompts = {
        "800 tokens in a list": table[:800].tolist(),
        "800 tokens on the GPU": table[:800],
        "100,000 tokens on the GPU": table,
    }
    with SlotSampler("triton", vocab_size=VOCAB_SIZE, max_requests=ROWS) as sampler:

        def admit(count: int, waiting: list[SamplingParams], prompt: Sequence[int] | torch.Tensor) -> None:
            for slot in range(count):
                sampler.admit(slot, waiting.pop(), prompt)
            sampler.prepare_step()

        calls: dict[str, Callable[[], object]] = {}
        for kind, name, count in itertools.product(kinds, prompts, (1, 8)):
            call = partial(admit, count, list(map(kinds[kind], seeds)), prompts[name])
            calls[f"admitting {count}, with {kind} parameters and {name}"] = call
        rows = torch.arange(ROWS, device="cuda")
        report(calls | {"an eager step with rows on the GPU": lambda: sampler.step(batch.logits, rows)})


if __name__ == "__main__":
    full = make_batch(MODES["full"], ROWS, VOCAB_SIZE, torch.device("cuda"))
    time_steps(full)
    time_admissions(full)
