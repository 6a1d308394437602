"""What each request brings to a verification (section 8), read from the call's tensors."""

import itertools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from sampling_core import DraftProbs

from .rejection import GivenProbs


class Run(NamedTuple):
    """A request's *nodes* are its rows of logits, numbered from 0. A request with none is idle."""

    rows: Sequence[int | tuple[int, int]]
    """Where each node's logits are."""
    inputs: Sequence[int]
    """The draft that leads to each node. The root's is not read."""
    parents: Sequence[int]

    def child(self, node: int, token: int) -> int | None:  # 8.1
        later = range(node + 1, len(self.rows))
        return next(
            (each for each in later if (self.parents[each], self.inputs[each]) == (node, token)), None
        )


def even_runs(drafts: Tensor) -> list[Run]:
    """Those of `verify`."""
    nodes = range(drafts.shape[1] + 1)
    return [
        Run([(row, node) for node in nodes], [-1, *own], [node - 1 for node in nodes])
        for row, own in enumerate(drafts.tolist())
    ]


def packed_runs(inputs: Tensor, offsets: Tensor, parents: Tensor | None) -> list[Run]:  # 8.1
    runs, furthest_end = [], 0
    for start, end in itertools.pairwise(offsets.tolist()):
        rows = range(start, end) if 0 <= start < end <= len(inputs) else range(0)
        is_shared, furthest_end = rows.start < furthest_end, max(furthest_end, rows.stop)
        if parents is not None and is_shared:
            rows = range(0)
        own = slice(rows.start, rows.stop)
        own_parents = range(-1, len(rows) - 1) if parents is None else parents[own].tolist()
        runs.append(Run(rows, inputs[own].tolist(), own_parents))
    return runs


def reader_of_probs(
    draft_probs: DraftProbs | Tensor | None, vocab_size: int
) -> Callable[[int, object, Run, int], GivenProbs | None]:  # 8.2
    """Gives, for a request's number, its slot, its run and a node, the q of the draft that leads there."""
    probs = DraftProbs(draft_probs) if isinstance(draft_probs, Tensor) else draft_probs

    def read(request: int, slot: object, run: Run, node: int) -> GivenProbs | None:
        if probs is None:
            return None
        is_packed = probs.values.ndim == 2
        entry = run.rows[node] if is_packed else slot if probs.by_slot else request
        assert isinstance(entry, int)
        if not is_packed and (entry >= len(probs.values) or node > probs.values.shape[1]):
            return None
        values = probs.values[entry] if is_packed else probs.values[entry, node - 1]
        temperature = probs.temperature
        if temperature is not None:
            temperature = float(torch.as_tensor(temperature).expand(len(probs.values))[entry])
        return GivenProbs(values[:vocab_size].detach().cpu().float().numpy(), temperature)

    return read
