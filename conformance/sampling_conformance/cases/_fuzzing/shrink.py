"""Cuts failing calls down to a few that still fail.

Hypothesis would shrink the draws of one example. But a fault may depend on what an earlier example left in a
slot, and a reader wants the calls themselves, so this works on all the calls that the sampler has seen.
"""

import math
import time
from collections.abc import Callable, Hashable, Iterator, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from sampling_core import Request, SamplingError

from ...spec.incident import given_fields
from .script import Call

Calls = list[Call]
Edit = Callable[[Calls], Calls | None]
"""Gives simpler calls, or None if it has nothing to change."""


def shrink(calls: Calls, still_fails: Callable[[Calls], bool], seconds: float) -> Calls:
    """The simplest failing calls that were found in time. The last call is the one that fails."""
    deadline = time.monotonic() + seconds
    for edits_of in (_fewer_calls, _fewer_rows, _plainer_requests, _fewer_arguments) * 2 + (_plainer_logits,):
        for edit in edits_of(calls):
            if time.monotonic() >= deadline:
                return calls
            simpler = edit(calls)
            if simpler is not None and still_fails(simpler):
                calls = simpler
    return calls


def _fewer_calls(calls: Calls) -> Iterator[Edit]:
    earlier = calls[:-1]
    # Most faults need only the batch and the call that fails.
    batches = [call for call in earlier if call.method == "prepare_step" and not call.refused]
    yield partial(_without, [call for call in earlier if not batches or call is not batches[-1]])
    for span in _halves(len(earlier)):
        yield partial(_without, earlier[span])


def _without(unwanted: Calls, calls: Calls) -> Calls | None:
    identities = set(map(id, unwanted))
    kept = [call for call in calls if id(call) not in identities]
    return kept if len(kept) < len(calls) else None


def _fewer_rows(calls: Calls) -> Iterator[Edit]:
    for request_id in dict.fromkeys(request.id for request in _requests(calls)):
        yield partial(_edit_request, request_id, lambda request: None)
    values = [value for call in calls for value in call.arguments.values()]
    rows = max((len(value) for value in values if isinstance(value, list | torch.Tensor)), default=0)
    for row in reversed(range(rows)):
        yield partial(_edit_arguments, partial(_without_row, row))


def _without_row(row: int, name: str, value: Any) -> Any:
    if not isinstance(value, list | torch.Tensor) or len(value) <= max(row, 1):
        return value
    if isinstance(value, list):
        return value[:row] + value[row + 1 :]
    return torch.cat([value[:row], value[row + 1 :]])


def _plainer_requests(calls: Calls) -> Iterator[Edit]:
    fields = {
        (request.id, name): None for request in _requests(calls) for name in given_fields(request.params)
    }
    for request_id, name in fields:
        if name != "seed":  # An unseeded request would draw other tokens in every attempt.
            yield partial(_edit_request, request_id, partial(_without_field, name))
    for request in {request.id: request for request in _requests(calls)}.values():
        for name in ("prompt", "output"):
            for length in (0, 1, 2, 4, 16):
                yield partial(_edit_request, request.id, partial(_with_shorter, name, length))


def _without_field(name: str, request: Request) -> Request:
    fields = given_fields(request.params)
    if fields.pop(name, None) is None:
        return request
    try:
        return replace(request, params=type(request.params)(**fields))
    except SamplingError:  # min_tokens needs its stop ids.
        return request


def _with_shorter(name: str, length: int, request: Request) -> Request:
    tokens = getattr(request, name)
    return replace(request, **{name: tokens[len(tokens) - length :]}) if len(tokens) > length else request


def _fewer_arguments(calls: Calls) -> Iterator[Edit]:
    def without(unwanted: str, name: str, value: Any) -> Any:
        return None if name == unwanted else value

    for optional in ("bitmask", "pending", "out", "positions"):
        yield partial(_edit_arguments, partial(without, optional))


def _plainer_logits(calls: Calls) -> Iterator[Edit]:
    width = max(
        (call.arguments["logits"].shape[-1] for call in calls if "logits" in call.arguments), default=0
    )
    for columns in _halves(width):
        for filler in (-math.inf, 0.0):
            yield partial(_fill_columns, columns, filler)


def _fill_columns(columns: slice, filler: float, calls: Calls) -> Calls | None:
    def fill(name: str, value: Any) -> Any:
        if name != "logits" or any((value[..., columns] == plain).all() for plain in (-math.inf, 0.0)):
            return value
        plainer = value.clone()
        plainer[..., columns] = filler
        return plainer

    return _edit_arguments(fill, calls)


def _halves(length: int) -> Iterator[slice]:
    """The whole, then its halves, its quarters, and so on to single places."""
    for power in reversed(range(length.bit_length() + 1)):
        yield from (slice(start, start + 2**power) for start in range(0, length, 2**power))


def _requests(calls: Calls) -> list[Request]:
    batches = [call.arguments.get("requests", []) for call in calls if not call.refused]
    return [request for batch in batches for request in batch if request is not None]


def _edit_request(
    request_id: Hashable, edit: Callable[[Request], Request | None], calls: Calls
) -> Calls | None:
    def edit_batch(name: str, value: Any) -> Any:
        if name != "requests":
            return value
        batch = [edit(row) if row is not None and row.id == request_id else row for row in value]
        return value if batch == value else batch

    return _edit_arguments(edit_batch, calls)


def _edit_arguments(edit: Callable[[str, Any], Any], calls: Calls) -> Calls | None:
    """`edit` gives the value itself to leave it, and None to drop it. Refused calls must stay as they are."""
    edited = []
    for call in calls:
        arguments: Mapping[str, Any] = {name: edit(name, value) for name, value in call.arguments.items()}
        if not call.refused and any(arguments[name] is not call.arguments[name] for name in arguments):
            call = replace(call, arguments={name: new for name, new in arguments.items() if new is not None})
        edited.append(call)
    return edited if any(new is not old for new, old in zip(edited, calls, strict=True)) else None
