"""Times our backend and the peers on the rows of one cell of the comparison."""

import functools

from sampling_tools.bench.report import FLOOR
from sampling_tools.bench.steps import Bench
from sampling_tools.bench.timing import Graph, Timing, time_on_the_host
from sampling_tools.bench.workloads import MODES, Batch

from .answers import Examiner
from .engine import Engine
from .samplers import WAYS

# The specification runs on the host while the GPU waits, and the suite has proved far more rows.
_CHECKED_ROWS = 2


class Cell:
    """One mode at one vocabulary and batch size. What its samplers share is built once, on first use."""

    def __init__(self, bench: Bench, mode: str, vocab_size: int, rows: int) -> None:
        self._bench, self.mode, self.vocab_size, self.rows = bench, mode, vocab_size, rows

    def time(self, sampler: str) -> Timing:
        if sampler == FLOOR:
            from sampling_tools.bench.floor import time_one_read

            return time_one_read(self.rows, self.vocab_size)
        if sampler == self._bench.backend:
            return self._bench.time(self._batches, _CHECKED_ROWS)
        way = WAYS[self.mode][sampler]
        calls = [
            functools.partial(way.call, engine, batch.logits)
            for engine, batch in zip(self._engines, self._batches, strict=True)
        ]
        calls[0]()  # This compiles the kernels.
        for engine in self._engines:
            engine.rewind()
        if not self._bench.in_graphs:
            self._examiner.check([call() for call in calls], way.has_tokenspeeds_penalties)
            return time_on_the_host(lambda: [call().tokens.cpu() for call in calls], 1, len(calls))
        graph = Graph(calls)
        self._examiner.check(graph.results, way.has_tokenspeeds_penalties)
        return graph.time()

    def compile(self, peer: str) -> None:
        """Leaves the peer's kernels in Triton's cache on disk."""
        batch = self._batches[0]
        WAYS[self.mode][peer].call(Engine(batch), batch.logits)

    @functools.cached_property
    def _batches(self) -> list[Batch]:
        return self._bench.batches(MODES[self.mode], self.rows, self.vocab_size)

    @functools.cached_property
    def _engines(self) -> list[Engine]:
        return [Engine(batch) for batch in self._batches]

    @functools.cached_property
    def _examiner(self) -> Examiner:
        return Examiner(self._batches)
