"""Checks a backend's tokens for a workload, and then times its call."""

import contextlib
import functools
import math
from collections.abc import Callable
from typing import Any

import torch

from sampling_conformance import Mismatch, ShadowedSampler
from sampling_core import Sampler, ScoreResult, StepResult

from .recording import Recording
from .timing import REPLAYS, Graph, Timing, calls_in_a_graph, time_on_the_host
from .workloads import Batch, Mode, make_batch

CHECKED_ROWS = 8
"""The specification takes milliseconds a row, so only so many are checked, spread over the batch."""
_REPLAYS_PER_COPY = 16
_FEWEST_ROWS_OF_TEXT = 8
"""Real rows differ much in what they cost, so a time is the mean over at least so many."""

Result = StepResult[Any] | ScoreResult[Any]


class WrongTokens(Exception):
    pass


class Bench:
    """Times one backend on one device. `recorded` has the rows for the modes with real logits.

    With `captured`, the steps are replays of `Sampler.capture`.
    """

    def __init__(
        self, backend: str, device: str | None, recorded: Recording | None = None, captured: bool = False
    ) -> None:
        with Sampler(backend, vocab_size=1, max_requests=1, device=device) as sampler:
            self.backend, self.device_info = sampler.backend_name, sampler.device_info
            self.on_gpu = isinstance(sampler.device, torch.device) and sampler.device.type == "cuda"
            self.in_graphs = self.on_gpu and not captured and "caller_graphs" in sampler.capabilities.features
            self.batch_device = sampler.device if self.on_gpu else torch.device("cpu")
        self._device, self._captured = device, captured
        self._recorded = recorded and recorded.to(self.batch_device)
        # Off hardware a step may take many seconds, and its time means nothing, so few are made.
        self._repeats, replays = (
            (REPLAYS, _REPLAYS_PER_COPY) if self.device_info.kind == "hardware" else (1, 2)
        )
        self._steps_per_copy = replays if captured else 1
        if self.on_gpu:
            torch.cuda.set_device(self.batch_device)

    @property
    def method(self) -> str:
        if self._captured:
            return f"in {self._steps_per_copy} replays and one copy of the result to the host"
        return "in a CUDA graph" if self.in_graphs else "with its result's copy to the host"

    def vocab_size_of(self, mode: Mode, asked: int) -> int:
        keeps_its_own = mode.logits == "real" and mode.text != "real"
        return self._recorded.logits.shape[1] if self._recorded and keeps_its_own else asked

    def batches(self, mode: Mode, rows: int, vocab_size: int) -> list[Batch]:
        """A batch for each call in the graph, so that no call finds its logits or its state in a cache."""
        rows *= mode.row_multiple
        count = calls_in_a_graph(rows * (mode.drafts + 1), vocab_size) if self.in_graphs else 1
        if mode.text == "real" and self.device_info.kind == "hardware":
            count = max(count, math.ceil(_FEWEST_ROWS_OF_TEXT / rows))
        whole = make_batch(mode, count * rows, vocab_size, self.batch_device, self._recorded)
        return [whole.part(slice(start, start + rows)) for start in range(0, count * rows, rows)]

    def time(self, batches: list[Batch], checked_rows: int = CHECKED_ROWS) -> Timing:
        checked = slice(0, None, math.ceil(len(batches[0].requests) / checked_rows))
        with contextlib.ExitStack() as stack:
            samplers = [stack.enter_context(self._sampler(batch)) for batch in batches]
            # This comes before any capture, since a trace may overwrite what is allocated after it.
            expected = self._specified(batches[0].part(checked))
            calls = list(map(self._call, samplers, batches))
            if self.in_graphs:
                self._compile(batches[0], calls[0])
                graph = Graph(calls)
            _compare((graph.results[0] if self.in_graphs else calls[0]()).cpu(), checked, expected)
            if not self.in_graphs:
                return self._time_by_clock(calls)
            return graph.time(functools.partial(_restore_repeats, samplers, batches))

    def _compile(self, batch: Batch, call: Callable[[], Result]) -> None:
        """Runs the kernels once, without appending to a history that will be timed."""
        if batch.mode.call != "step":
            call()
            return
        with self._sampler(batch) as spare:
            self._call(spare, batch)()

    def _time_by_clock(self, calls: list[Callable[[], Result]]) -> Timing:
        def steps() -> None:
            for call in calls:
                for _ in range(self._steps_per_copy):
                    result = call()
                result.cpu()  # This waits for the device.

        return time_on_the_host(steps, self._repeats, len(calls) * self._steps_per_copy)

    def _sizes(self, batch: Batch) -> dict[str, Any]:
        return {
            "vocab_size": batch.logits.shape[-1],
            "max_requests": len(batch.requests),
            "device": self._device,
            **batch.mode.sizes,
        }

    def _sampler(self, batch: Batch) -> Sampler:
        return Sampler(self.backend, **self._sizes(batch))

    def _call(self, sampler: Sampler, batch: Batch) -> Callable[[], Result]:
        if batch.scored is not None:
            return functools.partial(sampler.score, *map(sampler.from_torch, (batch.logits, batch.scored)))
        sampler.prepare_step(batch.requests)
        tensors = (batch.logits, batch.drafts, batch.bitmask)
        logits, drafts, bitmask = (None if each is None else sampler.from_torch(each) for each in tensors)
        if self._captured:
            return sampler.capture(logits, bitmask)
        if batch.mode.call == "propose":
            return functools.partial(sampler.propose, logits, bitmask=bitmask)
        if drafts is None:
            return functools.partial(sampler.step, logits, bitmask)
        return functools.partial(sampler.verify, logits, drafts, bitmask)

    def _specified(self, batch: Batch) -> Result:
        """The backend's result for these rows alone, checked against the specification."""
        try:
            with ShadowedSampler(self.backend, **self._sizes(batch)) as shadow:
                if batch.scored is not None:
                    return shadow.score(batch.logits, batch.scored)
                shadow.prepare_step(batch.requests)
                if batch.mode.call == "propose":
                    return shadow.propose(batch.logits, bitmask=batch.bitmask)
                if batch.drafts is None:
                    return shadow.step(batch.logits, batch.bitmask)
                return shadow.verify(batch.logits, batch.drafts, batch.bitmask)
        except Mismatch as mismatch:
            raise WrongTokens(str(mismatch)) from None


def _compare(result: Result, rows: slice, alone: Result) -> None:
    """A row's result does not depend on its batch, so the rows that were checked alone vouch for it."""
    for name in ("tokens", "ranks", "logprobs"):
        if hasattr(result, name):
            given, expected = getattr(result, name)[rows], getattr(alone, name)
            if not torch.allclose(given.double(), expected.double(), rtol=0, atol=1e-3, equal_nan=True):
                raise WrongTokens(
                    f"the batch gave the {name} {given.tolist()}, and its rows alone {expected.tolist()}"
                )


def _restore_repeats(samplers: list[Sampler], batches: list[Batch]) -> None:
    """A drawn token ends the repeat that a history was made to end in, so such requests are admitted anew."""
    for sampler, batch in zip(samplers, batches, strict=True):
        if batch.mode.text in ("phrases", "one token"):
            for request in batch.requests:
                sampler.release(request.id)
            sampler.prepare_step(batch.requests)
