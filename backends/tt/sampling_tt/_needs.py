"""Chooses the exchanges of each call on a mesh, from the requests that are in the slots."""

from dataclasses import replace
from itertools import product

from sampling_core.backend import BackendConfig, Exchanges, StepPlan

# Each size of an offer needs tensors, programs and traces of its own. So the room for a top-n list starts at
# this, and grows fourfold up to `max_logprobs`.
_LEAST_ROOM = 64


class Needs:
    """In all that this gives, `top` is the room in an offer. One chip exchanges nothing, whatever it gets."""

    def __init__(self, config: BackendConfig, shards: int) -> None:
        self._config, self._is_mesh = config, shards > 1
        self._rooms = [min(_LEAST_ROOM, config.max_logprobs)]
        while self._rooms[-1] < config.max_logprobs:
            self._rooms.append(min(4 * self._rooms[-1], config.max_logprobs))
        # Each slot's needs in a step, and in `kept`.
        self._slots = [(Exchanges(), Exchanges())] * config.max_requests
        self._planned_slots: list[int] = []
        self._chosen: dict[tuple[bool, bool], Exchanges] = {}

    def follow(self, plan: StepPlan) -> None:
        if self._is_mesh:
            for slot, settings in plan.settings.items():
                in_step, in_kept = (Exchanges.of(settings, self._config, kept) for kept in (False, True))
                self._slots[slot] = in_step, in_kept
            self._planned_slots = [slot for slot in plan.slots if slot >= 0]
            self._chosen.clear()

    def of_rows(self, are_planned: bool, kept: bool = False) -> Exchanges:
        """The fewest that serve the last plan's rows, or else any rows that a tensor may name."""
        if (are_planned, kept) not in self._chosen:
            self._chosen[are_planned, kept] = (
                self._fewest(are_planned, kept) if self._is_mesh else Exchanges()
            )
        return self._chosen[are_planned, kept]

    def of_any_rows(self, kept: bool = False) -> Exchanges:
        return Exchanges.serving_any(self._config, kept)

    def to_warm_up(self) -> list[Exchanges]:
        """Steps with these use every program and tensor that any step does."""
        if not self._is_mesh:
            return [Exchanges()]
        return [replace(self.of_any_rows(), top=room) for room in self._rooms]

    def of_every_step(self) -> list[Exchanges]:
        """All that `of_rows` can give for a step. Cuts and top-n lists always come with the sums."""
        if not self._is_mesh:
            return [Exchanges()]
        most = self.of_any_rows()
        choices = product(self._rooms, {False, most.top_k_cut}, [True], {False, most.top_p_cut})
        return [Exchanges(self._rooms[0]), *(Exchanges(*choice) for choice in choices)]

    def _fewest(self, are_planned: bool, kept: bool) -> Exchanges:
        if are_planned and not self._planned_slots:
            # An empty batch makes the exchanges of a caller's own trace, which lets them warm that up.
            return self.of_any_rows(kept)
        slots = [self._slots[slot] for slot in self._planned_slots] if are_planned else self._slots
        needs = Exchanges.serving(each[kept] for each in slots)
        return needs if kept else replace(needs, top=next(room for room in self._rooms if room >= needs.top))
