"""Which request holds which slot and row. It plans each change first, and applies it only when told."""

import secrets
from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch

from ._backend import Backend
from ._errors import CapacityError, InvalidParams, SamplingError, invalid
from ._offer import Offer
from ._params import Request, SamplingParams, fixed_seed
from ._plan import BackendConfig, History, Settings, StepPlan
from ._requests.checks import token_count
from ._requests.encode import encode_history, encode_settings


@dataclass(slots=True)
class LiveRequest:
    """A request that has been admitted, and not yet released."""

    slot: int
    params: SamplingParams
    prompt_length: int
    seed: int
    asked_seed: int | None


@dataclass
class _Changes:
    live: dict[Hashable, LiveRequest] = field(default_factory=dict)
    histories: dict[int, History] = field(default_factory=dict)
    settings: dict[int, Settings] = field(default_factory=dict)
    seeds: set[int] = field(default_factory=set)
    last_salted: dict[int, int] = field(default_factory=dict)
    """By the seed asked for, so that many equal seeds do not each walk the whole chain."""
    encoded: dict[int, Settings] = field(default_factory=dict)
    """By the identity of their parameters, which requests often share."""


class Roster:
    """The host's record of the live requests. It tells the backend of each change before making its own."""

    def __init__(
        self,
        backend: Backend[Any],
        offer: Offer,
        config: BackendConfig,
        salt_seeds: bool,
        new_seed: Callable[[int], int] = lambda admitted: secrets.randbits(64),
    ) -> None:
        """`new_seed` is for unseeded requests. It is told how many requests were admitted before."""
        self._new_seed, self._admitted = new_seed, 0
        self._backend, self._offer, self._config = backend, offer, config
        self._salt_seeds = salt_seeds
        self._live: dict[Hashable, LiveRequest] = {}
        self._free_slots = list(reversed(range(self._config.max_requests)))
        self._seeds: Counter[int] = Counter()
        self.slots: list[int] = []
        self._row_of_slot: dict[int, int] = {}

    def declare(self, requests: Sequence[Request | None]) -> bool:
        """Make `requests` the batch. Returns whether its rows or their parameters changed."""
        changes = _Changes()
        slots = [-1 if request is None else self._place(request, changes) for request in requests]
        if slots == self.slots and not changes.settings:
            return False
        row_of_slot = {slot: row for row, slot in enumerate(slots) if slot >= 0}
        if len(row_of_slot) != len(slots) - slots.count(-1):
            repeated = Counter(request.id for request in requests if request).most_common(1)[0][0]
            raise InvalidParams(f"request {repeated!r} is in the batch twice")
        plan = StepPlan(slots=tuple(slots), histories=changes.histories, settings=changes.settings)
        self._backend.prepare_step(plan)
        self._backend.begin_change()
        self.slots, self._row_of_slot = slots, row_of_slot
        self._live.update(changes.live)
        self._admitted += len(changes.histories)
        for history in changes.histories.values():
            self._free_slots.pop()
            self._seeds[history.seed] += 1
        return True

    def release(self, request_id: Hashable) -> bool:
        """Forget a request. Returns whether it had a row, which is now idle."""
        slot = self._find(request_id).slot
        row = self._row_of_slot.get(slot)
        if row is not None:
            # The list is changed in place, since a copy for each release would cost time in its length.
            try:
                self.slots[row] = -1
                self._backend.idle_row(row, self.slots)
            except BaseException:
                self.slots[row] = slot
                raise
        self._forget(request_id)
        return row is not None

    def release_all(self) -> bool:
        """Forget every request. Returns whether any had a row."""
        had_rows = self.declare([None] * len(self.slots))
        for request_id in list(self._live):
            self._forget(request_id)
        return had_rows

    def seed_of(self, request_id: Hashable) -> int:
        return self._find(request_id).seed

    def batch_wants_logprobs(self) -> bool:
        rows = self._row_of_slot
        return any(m.params.logprobs is not None and m.slot in rows for m in self._live.values())

    def _forget(self, request_id: Hashable) -> None:
        self._backend.begin_change()
        live = self._live.pop(request_id)
        self._row_of_slot.pop(live.slot, None)
        self._free_slots.append(live.slot)
        self._seeds[live.seed] -= 1
        if not self._seeds[live.seed]:
            del self._seeds[live.seed]

    def _find(self, request_id: Hashable) -> LiveRequest:
        try:
            return self._live[request_id]
        except (KeyError, TypeError):
            raise InvalidParams(f"request {request_id!r} is unknown: never admitted, or released") from None

    def _place(self, request: Request, changes: _Changes) -> int:
        if not isinstance(request, Request):
            raise invalid("a row of the batch", request, "a Request, or None for an idle row")
        try:
            live = self._live.get(request.id)
        except TypeError:
            raise invalid("a request's id", request.id, "hashable") from None
        try:
            if live is None:
                return (changes.live.get(request.id) or self._admit(request, changes)).slot
            # This runs for every row of every step, so the usual cases make no call.
            prompt = request.prompt
            if isinstance(prompt, _LISTS):
                is_same = len(prompt) in (0, live.prompt_length)
            else:
                is_same = isinstance(prompt, _ARRAYS) and prompt.shape == (live.prompt_length,)
            if not is_same:
                _check_same_prompt(request, live)
            if request.params is not live.params:
                self._update(request, live, changes)
        except SamplingError as error:
            raise type(error)(f"request {request.id!r}: {error}") from None
        return live.slot

    def _admit(self, request: Request, changes: _Changes) -> LiveRequest:
        if isinstance(request.id, torch.Tensor) or request.id != request.id:
            # Tensors and NaN are found by identity, so each step would admit the request anew.
            raise invalid("id", request.id, "a value such as a string or an int (for a tensor, its .item())")
        if len(changes.histories) == len(self._free_slots):
            raise CapacityError(
                f"all {self._config.max_requests} slots are taken: "
                "release finished requests, or raise the sampler's max_requests"
            )
        slot = self._free_slots[-1 - len(changes.histories)]
        changes.settings[slot] = self._encode(request.params, changes)
        asked = fixed_seed(request.params)
        seed = self._new_seed(self._admitted + len(changes.histories)) if asked is None else asked
        if self._salt_seeds:
            seed = self._unheld_seed(seed, changes)
        history = changes.histories[slot] = encode_history(request, seed, self._config)
        changes.live[request.id] = LiveRequest(slot, request.params, history.prompt_length, seed, asked)
        return changes.live[request.id]

    def _unheld_seed(self, wanted: int, changes: _Changes) -> int:
        seed = changes.last_salted.get(wanted, wanted)
        while seed in self._seeds or seed in changes.seeds:
            seed = _salted(seed)
        changes.seeds.add(seed)
        changes.last_salted[wanted] = seed
        return seed

    def _update(self, request: Request, live: LiveRequest, changes: _Changes) -> None:
        params = request.params
        # vars compares faster than a dataclass's ==.
        if isinstance(params, SamplingParams) and vars(params) == vars(live.params):
            # Harmless even if the batch is refused, and the next step finds it by identity.
            live.params = params
            return
        changes.settings[live.slot] = self._encode(params, changes)
        if fixed_seed(params) not in (None, live.seed, live.asked_seed):
            raise InvalidParams(f"it is live with seed {live.seed}, not {params.seed}; {_REUSED}")
        changes.live[request.id] = replace(live, params=params)

    def _encode(self, params: SamplingParams, changes: _Changes) -> Settings:
        if not isinstance(params, SamplingParams):
            raise invalid("params", params, "a SamplingParams (SamplingParams.from_dict reads a dict)")
        if id(params) not in changes.encoded:
            self._offer.check_params(params)
            changes.encoded[id(params)] = encode_settings(params, self._config)
        return changes.encoded[id(params)]


_LISTS = (tuple, list)
_ARRAYS = (np.ndarray, torch.Tensor)
_REUSED = "if this is a new request, release the old one first or give it another id"


def _check_same_prompt(request: Request, live: LiveRequest) -> None:
    length = token_count("prompt", request.prompt)
    if length and length != live.prompt_length:
        raise InvalidParams(
            f"it is live with a prompt of {live.prompt_length} tokens, not {length}; {_REUSED}"
        )


def _salted(seed: int) -> int:
    """The next seed to try: a step of Knuth's 64-bit generator, which visits every value before it repeats.

    Seeded streams depend on these constants.
    """
    return (seed * 6364136223846793005 + 1442695040888963407) % 2**64
