"""Times calls: in a CUDA graph on a GPU, and by the host's clock elsewhere."""

import math
import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

REPLAYS = 9
_EVICTION_BYTES = 256 * 2**20
_LOGIT_BYTES_PER_GRAPH = 110e6  # This is about twice an H100's L2 cache.


@dataclass(frozen=True)
class Timing:
    """The time of one call, in microseconds."""

    median: float
    slowest: float

    @classmethod
    def of(cls, seconds: Sequence[float]) -> "Timing":
        return cls(round(1e6 * statistics.median(seconds), 2), round(1e6 * max(seconds), 2))


def calls_in_a_graph(rows: int, vocab_size: int) -> int:
    """Enough calls for their bfloat16 logits to overflow the L2 cache, but at least 4 and at most 16.

    Fewer logits than that are not found in the cache either: each call has its own, and `Graph.time` evicts
    them before each replay.
    """
    return min(16, max(4, math.ceil(_LOGIT_BYTES_PER_GRAPH / (2 * rows * vocab_size))))


class Graph:
    """A CUDA graph of calls whose kernels are already compiled. `results` has the last replay's values."""

    def __init__(self, calls: Sequence[Callable[[], Any]]) -> None:
        self._graph = torch.cuda.CUDAGraph()
        torch.cuda.synchronize()
        # Earlier graphs leave their memory reserved, and torch cannot take it back during a capture.
        if torch.cuda.memory_reserved() > torch.cuda.mem_get_info()[0]:
            torch.cuda.empty_cache()
        # torch.cuda.graph would run Python's garbage collector first, which is slow.
        with torch.cuda.stream(torch.cuda.Stream()):  # type: ignore[no-untyped-call]
            self._graph.capture_begin()
            try:
                self.results = [call() for call in calls]
            finally:
                self._graph.capture_end()
        self._graph.replay()

    def time(self, prepare: Callable[[], None] = lambda: None) -> Timing:
        """`prepare` comes before each replay, and is not timed."""
        other_data = torch.zeros(_EVICTION_BYTES // 4, device="cuda")
        seconds = []
        for _ in range(REPLAYS):
            prepare()
            start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))  # type: ignore[no-untyped-call]
            other_data.sum()  # Evicts the L2 cache.
            start.record()
            self._graph.replay()
            end.record()
            end.synchronize()
            seconds.append(start.elapsed_time(end) / 1000 / len(self.results))
        return Timing.of(seconds)


def time_on_the_host(call: Callable[[], object], repeats: int = REPLAYS, steps: int = 1) -> Timing:
    """The time of a step, if `call` makes `steps` of them."""
    seconds = []
    for _ in range(repeats):
        start = time.perf_counter()
        call()
        seconds.append((time.perf_counter() - start) / steps)
    return Timing.of(seconds)
