"""Times what a step of the triton backend costs the host: the calls themselves, with the GPU idle."""

import itertools
import statistics
import time
from collections.abc import Callable

import torch

from sampling_core import Sampler
from sampling_tools.bench.workloads import MODES, make_batch

ROWS, VOCAB_SIZE = 256, 128_256


def microseconds(call: Callable[[], object]) -> float:
    seconds = []
    for _ in range(200):
        torch.cuda.synchronize()
        start = time.perf_counter()
        call()
        seconds.append(time.perf_counter() - start)
    return 1e6 * statistics.median(seconds)


def main() -> None:
    batch = make_batch(MODES["full"], ROWS, VOCAB_SIZE, torch.device("cuda"))
    start = time.perf_counter()
    with Sampler("triton", vocab_size=VOCAB_SIZE, max_requests=ROWS) as sampler:
        sampler.prepare_step(batch.requests)
        sampler.step(batch.logits).cpu()
        print(f"{'the first prepare_step and step':<36}{time.perf_counter() - start:8.1f} s")
        orders = itertools.cycle([batch.requests[::-1], batch.requests])
        calls = {
            "an eager step": lambda: sampler.step(batch.logits),
            "a replay": sampler.capture(batch.logits),
            "prepare_step, unchanged": lambda: sampler.prepare_step(batch.requests),
            "prepare_step, reordered": lambda: sampler.prepare_step(next(orders)),
        }
        for name, call in calls.items():
            print(f"{name:<36}{microseconds(call):8.1f} µs")


if __name__ == "__main__":
    main()
