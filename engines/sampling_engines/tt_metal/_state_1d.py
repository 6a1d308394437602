"""`SamplingState1D`, as the runtime that uses tt-metal's `models/common/modules/sampling` calls it.

Every call reads and checks all that it is given before it changes anything. Calls out of order raise
`RuntimeError`, as tt-metal's do.
"""

import contextlib
import dataclasses
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from sampling_core import InvalidParams, Unsupported

from ._histories import read_slots
from ._lanes import Lanes, Output
from ._layout import Layout
from ._params import has_penalties, listed
from ._prepared import StaticIdentity, active_slots, check_prepared, empty_batch, identity_of, read_batch
from ._seeds import SeedManager, read_integers, read_moves, remapped


class _Pending(NamedTuple):
    """A step that `before_sampling` has begun."""

    sample_id: int
    logits: Any
    advanced_slots: tuple[int, ...]


@dataclasses.dataclass
class State:
    """The caller's handle on the requests, from `create_state` until `release`."""

    lanes: Lanes
    seeds: SeedManager
    active_mask: tuple[bool, ...]
    static_identity: StaticIdentity | None = None
    pending: _Pending | None = None
    next_sample_id: int = 0
    penalty_history_valid: bool = True
    released: bool = False

    @property
    def active_slots(self) -> tuple[int, ...]:
        return active_slots(self.active_mask)

    @property
    def pending_sample_id(self) -> int | None:
        return self.pending.sample_id if self.pending else None

    @property
    def seed_state(self) -> "SeedState":
        return SeedState(len(self.active_mask), list(self.active_mask), self.seeds.seeds)


@dataclasses.dataclass(frozen=True)
class SeedState:
    capacity: int
    active: list[bool]
    request_seeds: list[int | None]


class NoSeedBuffer:
    """The runtime's view of the seeds. They lie in the sampler's slots, so there is no buffer to manage."""

    def get_seed_device_buffer(self) -> "NoSeedBuffer":
        """The runtime checks that this stays the same. `Sampling1D` cannot draw with it."""
        return self

    def restore_defaults(self, state: SeedState) -> None:
        """A step that samples on the host leaves nothing here to restore."""


class SamplingState1D:
    """It reads only the configuration of `sampling`, and takes `k`, `p` and `temp` from `prepared`."""

    def __init__(
        self,
        sampling: Any,
        *,
        penalties_factory: Any = None,
        seed_manager_factory: Any = None,
        salt_duplicate_seeds: bool = True,
    ) -> None:
        if getattr(sampling, "config", None) is None:
            raise TypeError("sampling must expose a resolved Sampling1D config")
        if not isinstance(salt_duplicate_seeds, bool):
            raise TypeError("salt_duplicate_seeds must be bool")
        if penalties_factory or seed_manager_factory:
            raise Unsupported("penalties_factory and seed_manager_factory: our kernels do the work of both")
        self.sampling, self.sampling_config = sampling, sampling.config
        self.salt_duplicate_seeds, self.seed_manager = salt_duplicate_seeds, NoSeedBuffer()
        self._layout = Layout.of_1d_config(sampling.config)
        self._live: State | None = None

    def create_state(self) -> State:
        if self._live is not None:
            raise RuntimeError("one SamplingState1DState is already live for this lane")
        lanes = Lanes(self._layout)
        self._live = State(
            lanes, SeedManager(lanes, self.salt_duplicate_seeds), (False,) * self._layout.lanes
        )
        return self._live

    def release(self, state: State | None = None) -> None:
        if state is None and self._live is not None:
            raise InvalidParams("the live caller-owned state is required for release")
        if state is not None and not state.released:
            self._require_idle(state)
            state.active_mask, state.static_identity = (False,) * self._layout.lanes, None
            state.released, self._live = True, None
            state.lanes.close()

    def static_identity(self, prepared: Any) -> StaticIdentity:
        check_prepared(prepared, self.sampling_config)
        return identity_of(prepared)

    def admit(self, state: State, prepared: Any, *, slots: Iterable[int] | None = None) -> None:
        """Takes a whole batch. The requests in `slots` are new, and by default all are."""
        self._require_ready(state, prepared, "consume slot_remap with apply_slot_remap before admission")
        active = active_slots(prepared.active_mask)
        new = active if slots is None else tuple(map(int, slots))
        if len(set(new)) != len(new):
            raise InvalidParams("admission slots must be unique")
        if not set(new) <= set(active):
            raise InvalidParams("admission slots must be active prepared-sampling rows")
        self._take(state, prepared, with_histories=True, new=new)

    def admit_prefill(
        self, state: State, prepared: Any, *, slots: Iterable[int], positions: Sequence[int] | None = None
    ) -> None:
        """Starts one request. Its logits may be in any row, so until the next decode all lanes hold it."""
        self._require_ready(state, prepared)
        rows, new = active_slots(prepared.active_mask), read_slots(slots, self._layout.lanes)
        if len(rows) != 1 or len(new) != 1:
            raise InvalidParams("native device-sampled prefill currently requires exactly one active request")
        moves = self._moves(prepared)
        seed = read_integers("seeds", prepared.seeds, self._layout.lanes)[rows[0]]
        at = None if positions is None else self._positions({new[0]: listed(positions, 1)[0]}, new)
        had_penalties = any(map(has_penalties, state.lanes.params))
        state.lanes.stage(*read_batch(prepared, self._layout, with_histories=True).copies_of(rows[0]))
        state.seeds.move(moves)
        state.seeds.reset_seed([seed], new)
        state.seeds.align_seed_counters_to_positions(None, new, at)
        state.seeds.get_new_values(new, replicate_seeds=True)
        was_active = remapped(state.active_mask, moves, False)
        state.active_mask = tuple(was or slot in new for slot, was in enumerate(was_active))
        state.static_identity = identity_of(prepared)
        # The running requests have just lost their histories too.
        state.penalty_history_valid &= not (prepared.penalties_enabled or had_penalties)

    def apply_slot_remap(self, state: State, prepared: Any) -> Any:
        """Moves the requests, takes their histories anew, and returns `prepared` without its remap."""
        self._require_ready(state, prepared)
        if prepared.slot_remap is None:
            raise InvalidParams("prepared sampling state does not contain a slot_remap")
        moves, active = self._moves(prepared), active_slots(prepared.active_mask)
        was_active, seeds = (
            remapped(state.active_mask, moves, False),
            remapped(state.seeds.seeds, moves, None),
        )
        changed = [slot for slot in active if was_active[slot] and seeds[slot] != prepared.seeds[slot]]
        if changed or not any(was_active[slot] for slot in active):
            raise _needs_admission(changed or list(active))
        self._take(state, prepared, with_histories=True, moves=moves)
        return dataclasses.replace(prepared, slot_remap=None)

    def synchronize_decode(self, state: State, prepared: Any, *, reset_batch: bool) -> Any:
        """Only with `reset_batch` may requests join. It then takes all histories anew, but keeps streams."""
        self._require_ready(state, prepared)
        if not state.penalty_history_valid and not reset_batch:
            raise RuntimeError(
                "decode after sampled prefill requires reset_batch=True with complete output history"
            )
        if prepared.slot_remap is not None:
            return self.apply_slot_remap(state, prepared)
        if not reset_batch:
            self._require_running(state, prepared)
        self._take(state, prepared, with_histories=reset_batch)
        return prepared

    def cleanup(self, state: State, live_slots: Iterable[int], *, prepared: Any = None) -> None:
        """Ends all requests but those in `live_slots`, whose histories `prepared` must hold."""
        self._require_idle(state)
        live = read_slots(live_slots, self._layout.lanes)
        if len(set(live)) != len(live):
            raise InvalidParams("live_slots must be unique")
        if prepared is None:
            if live:
                raise InvalidParams("prepared sampling state is required to preserve live penalty history")
            return self.reset(state)
        self._require_ready(state, prepared, "consume slot_remap before cleanup")
        if set(live) != set(active_slots(prepared.active_mask)):
            raise InvalidParams("live_slots must match the active rows in prepared sampling state")
        self._take(state, prepared, with_histories=True)

    def reset(self, state: State, prepared: Any = None) -> None:
        """Ends all requests, and admits those of `prepared`."""
        if prepared is not None:
            return self.admit(state, prepared)
        self._require_idle(state)
        state.lanes.stage(*empty_batch(self._layout))
        state.seeds.deactivate_slots_except(())
        state.seeds.get_new_values(())
        state.active_mask, state.static_identity = (False,) * self._layout.lanes, None
        state.penalty_history_valid = True

    def refresh_dynamic_inputs(
        self, state: State, prepared: Any, *, positions: Any = None, advance_seeds: bool = True
    ) -> None:
        """Sends what the next draw needs, be that eager or in the caller's trace."""
        self._require_same_identity(state, prepared)
        self._require_running(state, prepared)
        active = active_slots(prepared.active_mask)
        at = None if positions is None else self._positions(positions, active)
        self._take(state, prepared, with_histories=False)
        if advance_seeds:
            state.seeds.align_seed_counters_to_positions(None, active, at)
            state.seeds.get_new_values(active)

    def prefill_forward(
        self,
        logits: Any,
        state: State,
        prepared: Any,
        *,
        k: Any = None,
        p: Any = None,
        temp: Any = None,
        tt_out_tok: Any = None,
        count_tokens: bool = True,
    ) -> Output:
        self._require_ready(state, prepared)
        output = state.lanes.draw(logits, tt_out_tok, counts=count_tokens)
        state.penalty_history_valid &= not (prepared.penalties_enabled and count_tokens)
        return output

    def decode_forward(
        self,
        logits: Any,
        state: State,
        prepared: Any,
        *,
        k: Any = None,
        p: Any = None,
        temp: Any = None,
        positions: Any = None,
        tt_out_tok: Any = None,
        count_tokens: bool = True,
        advance_seeds: bool = True,
    ) -> Output:
        """A whole step. Without `advance_seeds` it sends nothing, so the caller can record it."""
        with self._step(state, prepared, positions, advance_seeds):
            return state.lanes.draw(logits, tt_out_tok, counts=count_tokens)

    def before_sampling(
        self, logits: Any, state: State, prepared: Any, *, positions: Any = None, advance_seeds: bool = True
    ) -> tuple[Any, int]:
        """Begins a step in parts. Returns the logits after the penalties, and the id that ends the step."""
        with self._step(state, prepared, positions, advance_seeds) as advanced:
            adjusted = state.lanes.adjust(logits)
        state.pending = _Pending(state.next_sample_id, logits, advanced)
        state.next_sample_id += 1
        return adjusted, state.pending.sample_id

    def sample(self, adjusted: Any, state: State, *, tt_out_tok: Any = None) -> Output:
        """The draw of a step in parts, for which tt-metal would call its `Sampling1D`."""
        self._require_live(state)
        if state.pending is None:
            raise RuntimeError("call before_sampling first")
        return state.lanes.draw_adjusted(adjusted, state.pending.logits, tt_out_tok)

    def after_sampling(
        self, state: State, sampled_tokens: Any, *, sample_id: int, count_tokens: bool = True
    ) -> None:
        self._require_live(state)
        if state.pending_sample_id != sample_id:
            raise RuntimeError(
                f"sample_id {sample_id} is not the pending sampling step ({state.pending_sample_id})"
            )
        if count_tokens:
            state.lanes.count(sampled_tokens)
        state.pending = None

    def cancel_sampling(self, state: State, *, sample_id: int) -> None:
        self._require_live(state)
        if state.pending is None or state.pending.sample_id != sample_id:
            raise RuntimeError(f"cannot cancel non-pending sample_id {sample_id}")
        state.seeds.take_back(state.pending.advanced_slots)
        state.pending = None

    def _take(
        self,
        state: State,
        prepared: Any,
        with_histories: bool,
        new: Sequence[int] = (),
        moves: dict[int, int] | None = None,
    ) -> None:
        """Makes `prepared` the batch. A request that is not `new` and has its old seed keeps its stream."""
        active = active_slots(prepared.active_mask)
        seeds = read_integers("seeds", prepared.seeds, self._layout.lanes)
        state.lanes.stage(*read_batch(prepared, self._layout, with_histories))
        if moves:
            state.seeds.move(moves)
        state.seeds.deactivate_slots_except(set(active) - set(new))
        state.seeds.reset_seed_from_slots(seeds, active)
        state.lanes.send()
        state.active_mask, state.static_identity = tuple(prepared.active_mask), identity_of(prepared)
        state.penalty_history_valid |= with_histories

    @contextlib.contextmanager
    def _step(
        self, state: State, prepared: Any, positions: Any, advance_seeds: bool
    ) -> Iterator[tuple[int, ...]]:
        """Gives the slots whose streams it has moved on. A step that fails leaves them where they were."""
        if advance_seeds:
            self.refresh_dynamic_inputs(state, prepared, positions=positions)
        else:
            self._require_same_identity(state, prepared)
        advanced = state.active_slots if advance_seeds else ()
        try:
            yield advanced
        except BaseException:
            state.seeds.take_back(advanced)
            raise

    def _moves(self, prepared: Any) -> dict[int, int]:
        if prepared.slot_remap is None:
            return {}
        if len(listed(prepared.slot_remap, 1)) != self._layout.lanes:
            raise InvalidParams(f"slot remap must contain {self._layout.lanes} entries")
        return read_moves(prepared.slot_remap, self._layout.lanes)

    def _positions(self, positions: Any, slots: Sequence[int]) -> list[int | None]:
        if isinstance(positions, Mapping):
            positions = [positions.get(slot) for slot in range(self._layout.lanes)]
        given = read_integers("positions", positions, self._layout.lanes)
        for slot in slots:
            if (position := given[slot]) is None:
                raise InvalidParams(f"absolute positions do not cover active seed slot {slot}")
            if position < 0:
                raise InvalidParams("active seed positions must be nonnegative")
        return given

    def _require_live(self, state: State) -> None:
        if not isinstance(state, State):
            raise TypeError("state must be a caller-owned SamplingState1DState")
        if state.released:
            raise RuntimeError("sampling state was released")

    def _require_idle(self, state: State) -> None:
        self._require_live(state)
        if state.pending_sample_id is not None:
            raise RuntimeError(
                f"sampling step {state.pending_sample_id} must be completed or cancelled first"
            )

    def _require_ready(self, state: State, prepared: Any, refusal_of_remap: str = "") -> None:
        self._require_idle(state)
        check_prepared(prepared, self.sampling_config)
        if refusal_of_remap and prepared.slot_remap is not None:
            raise InvalidParams(refusal_of_remap)

    def _require_same_identity(self, state: State, prepared: Any) -> None:
        self._require_ready(state, prepared)
        if prepared.slot_remap is not None:
            raise RuntimeError("apply slot_remap before refreshing dynamic sampling inputs")
        if state.static_identity is None:
            raise RuntimeError("sampling state must be admitted before refresh")
        if state.static_identity != identity_of(prepared):
            raise RuntimeError("sampling static identity changed: admit, remap or reset the lane first")

    def _require_running(self, state: State, prepared: Any) -> None:
        seeds, active = state.seeds.seeds, active_slots(prepared.active_mask)
        if new := [
            each for each in active if not state.active_mask[each] or seeds[each] != prepared.seeds[each]
        ]:
            raise _needs_admission(new)


def _needs_admission(slots: list[int]) -> RuntimeError:
    return RuntimeError(
        f"new or changed active seed slots require reset_batch=True or an explicit prefill admission: {slots}"
    )
