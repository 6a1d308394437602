"""The default verification: section 8, as one step for each place in the runs."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any

import torch

from ._drafts import DraftProbs, Drafts
from ._result import Status, StepResult
from ._runs import EvenChains, PackedChains, Runs, Trees

if TYPE_CHECKING:
    from ._backend import Backend

# What is reported at places that were not emitted.
_PADDING = {"tokens": -1, "logprobs": -math.inf, "ranks": 0, "top_ids": -1, "top_logprobs": -math.inf}


def verify(backend: Backend[Any], logits: Any, drafts: Drafts, bitmask: Any) -> StepResult[Any]:
    kind = EvenChains if drafts.offsets is None else PackedChains if drafts.parents is None else Trees
    runs: Runs = kind(backend, drafts)
    selection, running = backend.row_selection, runs.has_logits
    status = torch.where(running, Status.OK, Status.IDLE).int()
    columns: dict[str, list[torch.Tensor]] = {name: [] for name in _PADDING}
    for place in range(drafts.max_length):
        if selection.positions is not None:
            backend.row_selection = selection._replace(positions=runs.here(selection.positions))
        own_logits, mask = runs.here(logits), None if bitmask is None else runs.here(bitmask)
        probs = _probs_at(backend, drafts, runs, place)
        if probs is None:
            drawn, rejected = backend.propose(own_logits, None, mask), None
        else:
            next_drafts = backend.from_torch(runs.next_drafts())
            drawn, rejected = backend.judge_drafts(own_logits, mask, next_drafts, probs)
        drawn_status = backend.to_torch(drawn.status).int()
        status = torch.where(running, torch.maximum(status, drawn_status), status)
        running = running & (drawn_status <= Status.NAN)
        for name, padding in _PADDING.items():
            values = backend.to_torch(getattr(drawn, name))
            columns[name].append(
                torch.where(running[:, None] if values.ndim == 2 else running, values, padding)
            )
        if isinstance(runs, PackedChains):
            columns.setdefault("reached", []).append(torch.where(running, runs.rows, -1).int())
        backend.accumulate_counts(backend.from_torch(columns["tokens"][-1]))
        backend.begin_change()
        running = running & runs.move_on(columns["tokens"][-1])
        if rejected is not None:
            running = running & (backend.to_torch(rejected) == 0)
    fields = {name: torch.stack(column, dim=1) for name, column in columns.items()}
    fields |= {"status": status, "lengths": (fields["tokens"] >= 0).sum(1, dtype=torch.int32)}
    return StepResult(**{name: backend.from_torch(values) for name, values in fields.items()})


def _probs_at(backend: Backend[Any], drafts: Drafts, runs: Runs, place: int) -> DraftProbs | None:
    """The distributions of the drafts that follow this place, as `judge_drafts` takes them."""
    if (probs := drafts.probs) is None or place + 1 == drafts.max_length:
        return None
    shape, temperature = backend.describe("draft_probs", probs.values)[0], probs.temperature
    if isinstance(runs, PackedChains) and len(shape) == 2:
        if not isinstance(temperature, float | None):
            temperature = runs.here(temperature, ahead=1)
        return DraftProbs(runs.here(probs.values, ahead=1), temperature)
    if place >= shape[1]:
        return None
    return DraftProbs(backend.select_position(probs.values, place), temperature, probs.by_slot)
