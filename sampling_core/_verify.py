"""The default `verify` and `verify_packed`: section 8, as one step for each place in the runs."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

import torch

from ._result import Status, StepResult

if TYPE_CHECKING:
    from ._backend import Backend

# What is reported at places that were not emitted.
_PADDING = {"tokens": -1, "logprobs": -math.inf, "ranks": 0, "top_ids": -1, "top_logprobs": -math.inf}


def verify(backend: Backend[Any], logits: Any, drafts: Any, bitmask: Any) -> StepResult[Any]:
    guesses = backend.to_torch(drafts).long()
    is_running = torch.ones(len(guesses), dtype=torch.bool, device=guesses.device)
    runs = _Runs(logits, bitmask, guesses, is_running, backend.select_position)
    return _result(backend, _follow(backend, runs))


def verify_packed(
    backend: Backend[Any], logits: Any, inputs: Any, offsets: Any, max_length: int, bitmask: Any
) -> StepResult[Any]:
    ids, bounds = backend.to_torch(inputs).long(), backend.to_torch(offsets).long()
    starts, ends = bounds[:-1], bounds[1:]
    is_running = (starts >= 0) & (starts < ends) & (ends <= len(ids))
    rows = starts[:, None] + torch.arange(max_length, device=ids.device)
    # A place past a request's end reads some row of logits, but no run gets there.
    is_owned = is_running[:, None] & (rows < ends[:, None])
    rows = torch.where(is_owned, rows, 0)

    def at_place(tensor: Any, place: int) -> Any:
        return backend.from_torch(_rows_of(backend.to_torch(tensor), rows[:, place]))

    guesses = torch.where(is_owned, _rows_of(ids, rows), -1)[:, 1:]
    fields = _follow(backend, _Runs(logits, bitmask, guesses, is_running, at_place))
    return _result(backend, fields | {"reached": torch.where(fields["tokens"] >= 0, rows, -1).int()})


class _Runs(NamedTuple):
    logits: Any
    bitmask: Any
    guesses: torch.Tensor
    """`[requests, places - 1]`: the token that a run must draw in order to go on."""
    is_running: torch.Tensor
    """False for a request that has no rows of logits."""
    at_place: Callable[[Any, int], Any]
    """Takes one row for each request from the logits, the bitmask or the positions."""


def _follow(backend: Backend[Any], runs: _Runs) -> dict[str, torch.Tensor]:
    """Step and append until every run has ended. Returns the result's fields."""
    selection, running = backend.row_selection, runs.is_running
    status = torch.where(running, Status.OK, Status.IDLE).int()
    columns: dict[str, list[torch.Tensor]] = {name: [] for name in _PADDING}
    for place in range(runs.guesses.shape[1] + 1):
        if place:
            running = running & (columns["tokens"][-1] == runs.guesses[:, place - 1])
        if selection.positions is not None:
            backend.row_selection = selection._replace(positions=runs.at_place(selection.positions, place))
        mask = None if runs.bitmask is None else runs.at_place(runs.bitmask, place)
        drawn = backend.propose(runs.at_place(runs.logits, place), None, mask)
        drawn_status = backend.to_torch(drawn.status).int()
        status = torch.where(running, torch.maximum(status, drawn_status), status)
        running = running & (drawn_status <= Status.NAN)
        for name, padding in _PADDING.items():
            values = backend.to_torch(getattr(drawn, name))
            columns[name].append(
                torch.where(running[:, None] if values.ndim == 2 else running, values, padding)
            )
        backend.accumulate_counts(backend.from_torch(columns["tokens"][-1]))
        backend.begin_change()
    fields = {name: torch.stack(column, dim=1) for name, column in columns.items()}
    return fields | {"status": status, "lengths": (fields["tokens"] >= 0).sum(1, dtype=torch.int32)}


def _rows_of(tensor: torch.Tensor, rows: torch.Tensor) -> torch.Tensor:
    """`tensor[rows]`, even if there are no logits at all and so every request is idle."""
    return tensor[rows] if len(tensor) else tensor.new_zeros(*rows.shape, *tensor.shape[1:])


def _result(backend: Backend[Any], fields: dict[str, torch.Tensor]) -> StepResult[Any]:
    return StepResult(**{name: backend.from_torch(values) for name, values in fields.items()})
