"""The Backend interface on Tenstorrent chips: it chooses each call's exchange, and records traces."""

import dataclasses
import functools
from collections.abc import Callable, Sequence

import torch

from sampling_core.backend import (
    Backend,
    BackendConfig,
    Capabilities,
    Drafts,
    RowParams,
    RowSelection,
    ScoreResult,
    Settings,
    StepOrderError,
    StepPlan,
    StepResult,
    Unsupported,
)

from ._chips import Chips, Tensor, Trace
from ._exchange import Exchange, widest_exchange
from ._launch import Draw, Launcher
from ._layout import Arguments
from ._patches import has_repeats
from ._reserve import Reserve
from ._results import Results
from ._state import State
from ._tensors import Tensors

_FEATURES_WITHOUT_TRACES = (
    *("device_rows", "positions", "verify_packed", "trees", "kept", "score", "draw"),
    *("ordered_history", "thinking"),
)
# A loop holds its last step's result while it takes the next one, and a captured step holds another.
_HELD_RESULTS = 3


class TTBackend(Backend[Tensor]):
    capabilities = Capabilities(
        capture=True,
        shards=True,
        options=("sub_core_grids", "vocab_axis", "sub_device_id", "command_queue"),
        features=("caller_graphs", *_FEATURES_WITHOUT_TRACES),
    )

    def __init__(self, config: BackendConfig) -> None:
        super().__init__(config)
        self._chips = chips = self._open_chips()
        self._owned: list[Tensor] = []
        self._reserve = Reserve(chips)
        self._traces: dict[Callable[[], StepResult[Tensor]], list[Trace]] = {}
        self._forced_exchange: Exchange | None = None
        try:
            self._state = State(chips, config, self._owned)
            self._launcher = Launcher(chips, config, self._state, self._reserve)
            # Admission must never compile, since a request may come at any time. This changes no slot.
            self._launcher.apply_settings()
        except BaseException:
            self.close()
            raise
        self._results = Results(self._reserve, config)
        self._tensors = Tensors(chips, config.vocab_size, self._state.geometry.shard_width)
        self.device = chips.device
        if not chips.can_capture:
            self.capabilities = dataclasses.replace(
                self.capabilities, capture=False, features=_FEATURES_WITHOUT_TRACES
            )

    def _open_chips(self) -> Chips:
        from ._mesh import Mesh

        return Mesh(self.config.device, self.config.options)

    def prepare_step(self, plan: StepPlan) -> None:
        self._refuse_while_recording("prepare_step, or a change of rows that are given as a list,")
        self.begin_change()
        for count in self._state.stage_patches(plan) if plan.settings else ():
            self._launcher.store_patches(count)
        self._state.set_rows(plan)
        if any(map(_follows_history, plan.settings.values())):
            self._launcher.apply_settings()

    def idle_row(self, row: int, slots: Sequence[int]) -> None:
        self._refuse_while_recording("release")
        self.begin_change()
        self._state.idle_row(row)

    def apply_penalties(self, logits: Tensor, bitmask: Tensor | None) -> Tensor:
        return self._launcher.adjust(self._batch_of(logits), self._draw_of(logits, bitmask), is_result=True)

    def sample(self, adjusted: Tensor, raw: Tensor | None) -> StepResult[Tensor]:
        raw = None if raw is None else self._readable(raw)
        return self._draw(Draw(self._readable(adjusted), adjust=False, raw=raw), self._exchange())

    def accumulate_counts(self, tokens: Tensor, status: Tensor | None = None, undo: bool = False) -> None:
        rows, *count = self.describe("tokens", tokens)[0]
        self.begin_change()
        if count != [0]:
            batch = self._launcher.select(rows, RowSelection(self.row_selection.slots))
            self._launcher.append(batch, tokens, count[0] if count else None, status, undo)

    def step(self, logits: Tensor, bitmask: Tensor | None, out: Tensor | None) -> StepResult[Tensor]:
        return self._draw(self._draw_of(logits, bitmask, commit=True), self._exchange(), out)

    def propose(self, logits: Tensor, pending: Tensor | None, bitmask: Tensor | None) -> StepResult[Tensor]:
        exchange = self._exchange()  # If this refuses, it must do so before anything is appended.
        if pending is not None:
            return super().propose(logits, pending, bitmask)
        return self._draw(self._draw_of(logits, bitmask), exchange)

    def verify_drafts(self, logits: Tensor, drafts: Drafts, bitmask: Tensor | None) -> StepResult[Tensor]:
        exchange, selection, is_packed = self._exchange(), self.row_selection, drafts.offsets is not None
        if is_packed:
            rows = self.describe("offsets", drafts.offsets)[0][0] - 1
        else:
            rows = self.describe("logits", logits)[0][0]
        draw = self._draw_of(logits, bitmask, commit=True)
        result = self._results.of_runs(rows, drafts.max_length, is_packed)
        batch = self._launcher.select(rows, selection)
        self.begin_change()
        self._launcher.verify(batch, draw, drafts, selection.positions, result, exchange)
        return result

    def draw(self, logits: Tensor, params: RowParams, bitmask: Tensor | None) -> StepResult[Tensor]:
        self._exchange()
        result = self._results.of_step(self.describe("logits", logits)[0][0])
        self._launcher.draw_with(params, self._draw_of(logits, bitmask), result)
        return result

    def kept(self, logits: Tensor, bitmask: Tensor | None) -> Tensor:
        self._exchange()
        batch = self._batch_of(logits)
        kept = self._results.of_kept(batch.rows)
        self._launcher.write_kept(batch, self._draw_of(logits, bitmask), kept)
        return kept

    def score(
        self, logits: Tensor, tokens: Tensor, temperature: float | Tensor, bitmask: Tensor | None, top: int
    ) -> ScoreResult[Tensor]:
        self._exchange()
        result = self._results.of_score(self.describe("tokens", tokens)[0], top)
        self._launcher.score(self._draw_of(logits, bitmask), tokens, temperature, result)
        return result

    def warm_up(self, calls: Callable[[], object]) -> None:
        """Each exchange has its own programs and tensors."""
        self._refuse_while_recording("warm_up")
        try:
            with self._reserve.filling():
                for exchange in self._exchanges():
                    self._forced_exchange = exchange
                    held = [calls() for _ in range(_HELD_RESULTS)]
                    held.clear()
        finally:
            self._forced_exchange = None

    def capture(
        self, logits: Tensor, bitmask: Tensor | None, out: Tensor | None
    ) -> Callable[[], StepResult[Tensor]]:
        self._refuse_while_recording("capture")
        selection, rows = self.row_selection, self.describe("logits", logits)[0][0]
        result = self._results.of_step(rows, out)

        def launch(exchange: Exchange, commit: bool, into: StepResult[Tensor]) -> None:
            draw = self._draw_of(logits, bitmask, commit)
            self._launcher.draw(self._launcher.select(rows, selection), draw, into, exchange)

        # A mesh gets a trace for each exchange, and a replay takes the smallest that serves the batch.
        # ttnn cannot compile while it records, so each launch runs once before. That appends nothing, and
        # leaves `out` alone.
        exchanges = self._exchanges()
        with self._reserve.filling():
            for exchange in exchanges:
                launch(exchange, False, result if out is None else self._results.of_step(rows))

        traces: list[Trace] = []

        def replay() -> StepResult[Tensor]:
            needed = max(self._state.exchange(selection.slots is None), exchanges[0])
            traces[exchanges.index(needed)].replay()
            return result

        self._traces[replay] = traces
        try:
            for exchange in exchanges:
                traces.append(self._chips.record(functools.partial(launch, exchange, True, result)))
        except BaseException:
            self.release_capture(replay)
            raise
        return replay

    def release_capture(self, recording: Callable[[], StepResult[Tensor]]) -> None:
        for trace in self._traces.pop(recording):
            trace.release()

    def close(self) -> None:
        try:
            for recording in list(self._traces):
                self.release_capture(recording)
            self._reserve.clear()
        finally:
            self._chips.close(self._owned)

    def from_torch(self, tensor: torch.Tensor) -> Tensor:
        return self._tensors.from_torch(tensor)

    def to_torch(self, tensor: Tensor) -> torch.Tensor:
        return self._tensors.to_torch(tensor)

    def describe(self, name: str, tensor: object) -> tuple[tuple[int, ...], str]:
        return self._tensors.describe(name, tensor)

    def copy_into(self, source: Tensor, target: Tensor) -> None:
        self._chips.overwrite(target, self._chips.fetch(source))

    def _batch_of(self, logits: Tensor) -> Arguments:
        return self._launcher.select(self.describe("logits", logits)[0][0], self.row_selection)

    def _readable(self, logits: Tensor) -> Tensor:
        return self._chips.readable(logits, self._reserve.empty)

    def _draw_of(self, logits: Tensor, bitmask: Tensor | None, commit: bool = False) -> Draw:
        return Draw(self._readable(logits), adjust=True, force=True, commit=commit, bitmask=bitmask)

    def _draw(self, draw: Draw, exchange: Exchange, out: Tensor | None = None) -> StepResult[Tensor]:
        batch = self._batch_of(draw.logits)
        result = self._results.of_step(batch.rows, out)
        if draw.commit:
            self.begin_change()
        self._launcher.draw(batch, draw, result, exchange)
        return result

    def _exchanges(self) -> list[Exchange]:
        """All that this sampler's requests can need. One chip exchanges nothing, so any one serves it."""
        exchanges = [each for each in Exchange if each <= widest_exchange(self.config)]
        return exchanges if self._chips.shards > 1 else exchanges[-1:]

    def _exchange(self) -> Exchange:
        """The present call's. It refuses a call that is being recorded where that cannot work."""
        if self._forced_exchange is not None:
            return self._forced_exchange
        if not self._chips.is_recording():
            return self._state.exchange(self.row_selection.slots is None)
        if not self._chips.can_capture:
            raise Unsupported(
                "a step cannot be recorded in a trace on a mock cluster, or on a mesh whose fabric is off"
            )
        # The caller's trace must serve whatever requests come later.
        return widest_exchange(self.config)

    def _refuse_while_recording(self, call: str) -> None:
        if self._chips.is_recording():
            raise StepOrderError(f"{call} cannot be recorded in a trace: call before or between replays")


def _follows_history(settings: Settings) -> bool:
    """Whether a kernel has to work something out from the ordered history before the next step."""
    return settings.has_moving_bans or has_repeats(settings) or settings.thinking_budget is not None
