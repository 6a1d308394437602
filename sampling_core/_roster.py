"""Gives each of a `Sampler`'s requests a slot, and finds it again by the request's id."""

from collections import Counter
from collections.abc import Hashable, Sequence

import numpy as np
import torch

from ._errors import CapacityError, InvalidParams, SamplingError, invalid
from ._params import Request
from ._plan import BackendConfig
from ._requests.checks import token_count
from ._requests.encode import checked_history
from ._slots import LiveRequest, Slots

_LISTS = (tuple, list)
_ARRAYS = (np.ndarray, torch.Tensor)
_REUSED = "if this is a new request, release the old one first or give it another id"


class Roster:
    def __init__(self, slots: Slots, config: BackendConfig) -> None:
        self._slots, self._config = slots, config
        self._by_id: dict[Hashable, LiveRequest] = {}
        self._free_slots = list(reversed(range(self._config.max_requests)))

    def declare(self, requests: Sequence[Request | None]) -> bool:
        """Make `requests` the batch, or change nothing. Returns whether its rows or parameters changed."""
        joining: dict[Hashable, LiveRequest] = {}
        try:
            rows = [-1 if request is None else self._place(request, joining) for request in requests]
            if len(set(rows) - {-1}) != len(rows) - rows.count(-1):
                repeated = Counter(request.id for request in requests if request).most_common(1)[0][0]
                raise InvalidParams(f"request {repeated!r} is in the batch twice")
            changed = self._slots.send(rows)
        except BaseException:
            self._slots.discard_staged()
            raise
        self._by_id.update(joining)
        del self._free_slots[len(self._free_slots) - len(joining) :]
        return changed

    def release(self, request_id: Hashable) -> bool:
        """Forget a request. Returns whether it had a row, which is now idle."""
        slot = self.find(request_id).slot
        had_row = self._slots.release(slot)
        del self._by_id[request_id]
        self._free_slots.append(slot)
        return had_row

    def release_all(self) -> bool:
        """Forget every request. Returns whether any had a row."""
        had_rows = self._slots.send([-1] * len(self._slots.rows))
        for request_id in list(self._by_id):
            self.release(request_id)
        return had_rows

    def find(self, request_id: Hashable) -> LiveRequest:
        try:
            return self._by_id[request_id]
        except (KeyError, TypeError):
            raise InvalidParams(f"request {request_id!r} is unknown: never admitted, or released") from None

    def _place(self, request: Request, joining: dict[Hashable, LiveRequest]) -> int:
        if not isinstance(request, Request):
            raise invalid("a row of the batch", request, "a Request, or None for an idle row")
        try:
            live = self._by_id.get(request.id)
        except TypeError:
            raise invalid("a request's id", request.id, "hashable") from None
        try:
            if live is None:
                return (joining.get(request.id) or self._admit(request, joining)).slot
            # This runs for every row of every step, so the usual cases make no call.
            prompt = request.prompt
            if isinstance(prompt, _LISTS):
                is_same = len(prompt) in (0, live.prompt_length)
            else:
                is_same = isinstance(prompt, _ARRAYS) and prompt.shape == (live.prompt_length,)
            if not is_same:
                _check_same_prompt(request, live)
            if request.params is not live.params:
                self._slots.stage_update(live, request.params, _REUSED)
        except SamplingError as error:
            raise type(error)(f"request {request.id!r}: {error}") from None
        return live.slot

    def _admit(self, request: Request, joining: dict[Hashable, LiveRequest]) -> LiveRequest:
        if isinstance(request.id, torch.Tensor) or request.id != request.id:
            # Tensors and NaN are found by identity, so each step would admit the request anew.
            raise invalid("id", request.id, "a value such as a string or an int (for a tensor, its .item())")
        if len(joining) == len(self._free_slots):
            raise CapacityError(
                f"all {self._config.max_requests} slots are taken: "
                "release finished requests, or raise the sampler's max_requests"
            )
        tokens = checked_history(request.prompt, request.output, self._config.vocab_size)
        slot = self._free_slots[-1 - len(joining)]
        joining[request.id] = self._slots.stage_admission(slot, request.params, *tokens)
        return joining[request.id]


def _check_same_prompt(request: Request, live: LiveRequest) -> None:
    length = token_count("prompt", request.prompt)
    if length and length != live.prompt_length:
        raise InvalidParams(
            f"it is live with a prompt of {live.prompt_length} tokens, not {length}; {_REUSED}"
        )
