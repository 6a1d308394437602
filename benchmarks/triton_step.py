"""Times the triton backend's public `step`, recorded in a caller's CUDA graph.

One graph holds 8 to 128 steps, each with its own logits and its own sampler. The L2 cache is evicted before
each replay, and the figure is the median of 9 replays. The first replay's first step is checked against
the specification.
"""

import argparse
import contextlib
import math
import statistics
import sys
from typing import Any

import torch
from workloads import MODES, peaked_logits, requests_for

from sampling_conformance import ShadowedSampler
from sampling_core import Sampler

REPLAYS = 9


def time_step(rows: int, vocab_size: int, params: dict[str, Any]) -> list[float]:
    """Microseconds a step, for each replay."""
    torch.manual_seed(0)
    steps = min(128, max(8, math.ceil(110e6 / (2 * rows * vocab_size))))  # twice an H100's L2 cache
    with contextlib.ExitStack() as stack:
        sizes: dict[str, Any] = {"vocab_size": vocab_size, "max_requests": rows}
        checked = stack.enter_context(ShadowedSampler("triton", **sizes))
        others = [stack.enter_context(Sampler("triton", **sizes)) for _ in range(steps - 1)]
        buffers = []
        for sampler in (checked, *others):
            logits, head = peaked_logits(rows, vocab_size, "cuda")
            sampler.prepare_step(requests_for(head, vocab_size, params))
            buffers.append(logits)
        checked.sampler.propose(buffers[0])
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            results = [s.step(x) for s, x in zip((checked.sampler, *others), buffers, strict=True)]
        graph.replay()
        checked.check_step(results[0], buffers[0])
        return [time_replay(graph) / steps for _ in range(REPLAYS)]


def time_replay(graph: torch.cuda.CUDAGraph) -> float:
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    torch.empty(256 << 20, dtype=torch.uint8, device="cuda").max()  # evicts the L2 cache
    start.record()
    graph.replay()
    end.record()
    end.synchronize()
    return float(start.elapsed_time(end)) * 1000


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, nargs="+", default=[1, 8, 32, 128, 512])
    parser.add_argument("--vocab-size", type=int, default=128_256)
    parser.add_argument("--modes", nargs="+", choices=MODES, default=list(MODES))
    arguments = parser.parse_args()
    if not torch.cuda.is_available():
        sys.exit("this benchmark needs a GPU, and torch sees none")
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}, vocabulary {arguments.vocab_size}")
    print(f"{'µs a step, by rows':<20}" + "".join(f"{rows:>9}" for rows in arguments.rows))
    for mode in arguments.modes:
        times = [time_step(rows, arguments.vocab_size, MODES[mode]) for rows in arguments.rows]
        print(f"{mode:<20}" + "".join(f"{statistics.median(each):>9.1f}" for each in times), flush=True)


if __name__ == "__main__":
    main()
