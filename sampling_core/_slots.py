"""The host's record of the slots. Changes are staged first, and reach the backend together in one plan."""

import secrets
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from ._backend import Backend
from ._encoder import Encoder
from ._errors import InvalidParams
from ._offer import Offer
from ._params import SamplingParams, fixed_seed
from ._plan import BackendConfig, Settings, StepPlan, TokenHistory
from ._requests.encode import count_on_host


@dataclass(slots=True)
class LiveRequest:
    """A request that has been admitted, and neither released nor replaced."""

    slot: int
    params: SamplingParams
    prompt_length: int
    seed: int
    asked_seed: int | None


class _Change(NamedTuple):
    request: LiveRequest
    params: SamplingParams
    settings: Settings
    history: TokenHistory | None
    """None if the slot keeps its request, and only the parameters change."""


class Slots:
    """Knows which request each slot holds, and which slot each row of the backend's batch has."""

    def __init__(
        self,
        backend: Backend[Any],
        offer: Offer,
        config: BackendConfig,
        salt_seeds: bool,
        new_seed: Callable[[int], int] = lambda admitted: secrets.randbits(64),
    ) -> None:
        """`new_seed` is for unseeded requests. It is told how many requests were admitted before."""
        self._backend, self._offer, self._config = backend, offer, config
        self._counts_on_device = "device_counts" in offer.capabilities.features
        self._writes_any_slot = "device_rows" in offer.capabilities.features
        self._salt_seeds, self._new_seed = salt_seeds, new_seed
        self._admitted = 0
        self._held_seeds: Counter[int] = Counter()
        self.live: dict[int, LiveRequest] = {}
        self.rows: list[int] = []
        """Each row's slot as the backend has it, or -1."""
        self._row_of_slot: dict[int, int] = {}
        self._encoder = Encoder(offer, config)
        self.discard_staged()

    def discard_staged(self) -> None:
        self.staged: dict[int, _Change] = {}
        self._staged_admissions = 0
        # How the staged admissions would change `_held_seeds`. Both are kept only where seeds are salted.
        self._staged_seeds: dict[int, int] = {}
        # The last seed that each asked seed led to, so that equal seeds do not each walk the whole chain.
        self._last_salted: dict[int, int] = {}
        self._encoder.end_plan()

    def find(self, slot: int) -> LiveRequest | None:
        """The slot's request, once the staged changes are sent."""
        return self.staged[slot].request if slot in self.staged else self.live.get(slot)

    def stage_admission(
        self, slot: int, params: SamplingParams, prompt: Any, output: Any, seed: int | None = None
    ) -> LiveRequest:
        """`prompt` and `output` are checked already, and in a form that `TokenHistory` takes."""
        settings, asked = self._encoder.encode(params), fixed_seed(params.seed if seed is None else seed)
        seed = self._new_seed(self._admitted + self._staged_admissions) if asked is None else asked
        if self._salt_seeds:
            seed = self._hold_seed(seed, self.find(slot))
        request = LiveRequest(slot, params, prompt.shape[0], seed, asked)
        self.staged[slot] = _Change(request, params, settings, TokenHistory(seed, prompt, output))
        self._staged_admissions += 1
        return request

    def stage_update(self, request: LiveRequest, params: SamplingParams, advice: str) -> None:
        """`advice` is for a caller who gives another seed, and so probably means another request."""
        earlier = self.staged.get(request.slot)
        # vars compares faster than a dataclass's ==.
        if earlier is None and isinstance(params, SamplingParams) and vars(params) == vars(request.params):
            # This is harmless even if the change is discarded, and lets the next step compare by identity.
            request.params = params
            return
        settings = self._encoder.encode(params)
        if fixed_seed(params.seed) not in (None, request.seed, request.asked_seed):
            raise InvalidParams(f"it is live with seed {request.seed}, not {params.seed}; {advice}")
        self.staged[request.slot] = _Change(request, params, settings, earlier.history if earlier else None)

    def send(self, rows: list[int]) -> bool:
        """Send the staged changes, and make `rows` the batch. Returns whether there was anything to send.

        No slot comes twice in `rows`, and each is live or staged.
        """
        if not self.staged and rows == self.rows:
            return False
        # A `Sampler` gives a row to every slot that it changes, so only a `SlotSampler` needs the detour.
        takes_detour = not self._writes_any_slot and rows is self.rows
        self._send_plan(rows, self._send_rowless_changes() if takes_detour else self.staged)
        if rows is not self.rows:
            self.rows, self._row_of_slot = rows, {slot: row for row, slot in enumerate(rows) if slot >= 0}
        for slot, change in self.staged.items():
            change.request.params = change.params
            self.live[slot] = change.request
        for seed, holders in self._staged_seeds.items():
            self._count_seed(seed, holders)
        self._admitted += self._staged_admissions
        self.discard_staged()
        return True

    def release(self, slot: int) -> bool:
        """Forget a live request that has no staged change. Returns whether it had a row, now idle."""
        row = self._row_of_slot.get(slot)
        if row is not None:
            # The list is changed in place, since a copy for each release would cost time in its length.
            try:
                self.rows[row] = -1
                self._backend.idle_row(row, self.rows)
            except BaseException:
                self.rows[row] = slot
                raise
        self._backend.begin_change()
        self._row_of_slot.pop(slot, None)
        request = self.live.pop(slot)
        if self._salt_seeds:
            self._count_seed(request.seed, -1)
        return row is not None

    def harmless_rows(self, given: Sequence[int]) -> list[int]:
        """`given` with -1 for each slot that holds no request, or that an earlier row has (4.5)."""
        rows, taken = [], set()
        for slot in given:
            rows.append(slot if slot in self.live and slot not in taken else -1)
            taken.add(slot)
        return rows

    def _send_plan(self, rows: list[int], changes: dict[int, _Change]) -> None:
        settings = {slot: change.settings for slot, change in changes.items()}
        admitted = {slot: change.history for slot, change in changes.items() if change.history}
        if self._counts_on_device:
            plan = StepPlan(slots=tuple(rows), settings=settings, token_histories=admitted)
        else:
            counted = {slot: count_on_host(history, self._config) for slot, history in admitted.items()}
            plan = StepPlan(slots=tuple(rows), settings=settings, histories=counted)
        self._backend.prepare_step(plan)
        self._backend.begin_change()

    def _send_rowless_changes(self) -> dict[int, _Change]:
        """Send the changes of slots that have no row, in batches of their own. Returns the other changes.

        In version 1 of the interface a plan changes only slots that it has rows for, and backends rely on it.
        """
        rowless = [slot for slot in self.staged if slot not in self._row_of_slot]
        most_rows = self._offer.capabilities.max_rows or self._config.max_rows
        for start in range(0, len(rowless), most_rows):
            slots = rowless[start : start + most_rows]
            self._send_plan(slots, {slot: self.staged[slot] for slot in slots})
        return {slot: change for slot, change in self.staged.items() if slot in self._row_of_slot}

    def _hold_seed(self, wanted: int, replaced: LiveRequest | None) -> int:
        """The first seed, from `wanted` on, that no other request holds."""
        staged = self._staged_seeds
        if replaced is not None:
            staged[replaced.seed] = staged.get(replaced.seed, 0) - 1
            self._last_salted.clear()
        seed = self._last_salted.get(wanted, wanted)
        while self._held_seeds[seed] + staged.get(seed, 0):
            seed = _salted(seed)
        staged[seed] = staged.get(seed, 0) + 1
        self._last_salted[wanted] = seed
        return seed

    def _count_seed(self, seed: int, holders: int) -> None:
        self._held_seeds[seed] += holders
        if not self._held_seeds[seed]:
            del self._held_seeds[seed]


def _salted(seed: int) -> int:
    """The next seed to try: a step of Knuth's 64-bit generator, which visits every value before it repeats.

    Seeded streams depend on these constants.
    """
    return (seed * 6364136223846793005 + 1442695040888963407) % 2**64
