"""The continuous batch: a waiting completion takes a row as soon as one is free."""

from collections.abc import Iterable, Iterator
from itertools import islice

import torch

from sampling_core import Request, Sampler

from .completion import Completion
from .model_batch import ModelBatch


def run_steps(
    completions: Iterable[Completion], batch: ModelBatch, sampler: Sampler, max_rows: int
) -> Iterator[list[Completion]]:
    """Take every completion to its end. After each step, yield those that it advanced."""
    waiting = iter(completions)
    running: list[Completion] = []
    while (joining := list(islice(waiting, max_rows - len(running)))) or running:
        logits = []
        if running:
            logits.append(batch.advance([completion.tokens[-1] for completion in running]))
        if joining:
            logits.append(batch.admit([completion.prompt for completion in joining]))
        running = running + joining
        _draw(running, torch.cat(logits), sampler)
        yield running
        unfinished = [row for row, completion in enumerate(running) if not completion.finish_reason]
        batch.keep(unfinished)
        running = [running[row] for row in unfinished]


def _draw(completions: list[Completion], logits: torch.Tensor, sampler: Sampler) -> None:
    """Draw a token for each completion from its row of `logits`, and release those that finish."""
    sampler.prepare_step([Request(each, each.params, each.prompt) for each in completions])
    bitmasks = [each.grammar.bitmask() for each in completions if each.grammar]
    bitmask = sampler.from_torch(torch.stack(bitmasks)) if bitmasks else None
    result = sampler.step(sampler.from_torch(logits), bitmask).cpu()
    again = []
    for row, completion in enumerate(completions):
        if not completion.accept(result, row):
            again.append(row)
        elif completion.finish_reason:
            sampler.release(completion)
    if again:
        _draw([completions[row] for row in again], logits[again], sampler)
