"""The Backend interface on Tenstorrent chips: it chooses each call's exchanges, and records traces."""

import dataclasses
import functools
from collections.abc import Callable, Sequence

import torch

from sampling_core.backend import (
    Backend,
    BackendConfig,
    Capabilities,
    Drafts,
    Exchanges,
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
from ._launch import Draw, Launcher
from ._layout import Arguments
from ._mesh_launch import MeshLauncher
from ._needs import Needs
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
        self._needs = Needs(config, chips.shards)
        self._being_warmed: Exchanges | None = None
        try:
            self._state = State(chips, config, self._owned)
            launcher_type = MeshLauncher if chips.shards > 1 else Launcher
            self._launcher = launcher_type(chips, config, self._state, self._reserve)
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
        self._needs.follow(plan)
        if any(map(_follows_history, plan.settings.values())):
            self._launcher.apply_settings()

    def idle_row(self, row: int, slots: Sequence[int]) -> None:
        self._refuse_while_recording("release")
        self.begin_change()
        self._state.idle_row(row)

    def apply_penalties(self, logits: Tensor, bitmask: Tensor | None) -> Tensor:
        return self._launcher.adjust(self._batch_of(logits), self._draw_of(logits, bitmask))

    def sample(self, adjusted: Tensor, raw: Tensor | None) -> StepResult[Tensor]:
        raw = None if raw is None else self._readable(raw)
        return self._draw(Draw(self._readable(adjusted), adjust=False, raw=raw), self._exchanges())

    def accumulate_counts(self, tokens: Tensor, status: Tensor | None = None, undo: bool = False) -> None:
        rows, *count = self.describe("tokens", tokens)[0]
        self.begin_change()
        if count != [0]:
            batch = self._launcher.select(rows, RowSelection(self.row_selection.slots))
            self._launcher.append(batch, tokens, count[0] if count else None, status, undo)

    def step(self, logits: Tensor, bitmask: Tensor | None, out: Tensor | None) -> StepResult[Tensor]:
        return self._draw(self._draw_of(logits, bitmask, commit=True), self._exchanges(), out)

    def propose(self, logits: Tensor, pending: Tensor | None, bitmask: Tensor | None) -> StepResult[Tensor]:
        exchanges = self._exchanges()  # If this refuses, it must do so before anything is appended.
        if pending is not None:
            return super().propose(logits, pending, bitmask)
        return self._draw(self._draw_of(logits, bitmask), exchanges)

    def verify_drafts(self, logits: Tensor, drafts: Drafts, bitmask: Tensor | None) -> StepResult[Tensor]:
        exchanges, selection, is_packed = self._exchanges(), self.row_selection, drafts.offsets is not None
        if is_packed:
            rows = self.describe("offsets", drafts.offsets)[0][0] - 1
        else:
            rows = self.describe("logits", logits)[0][0]
        draw = self._draw_of(logits, bitmask, commit=True)
        result = self._results.of_runs(rows, drafts.max_length, is_packed)
        batch = self._launcher.select(rows, selection)
        self.begin_change()
        self._launcher.verify(batch, draw, drafts, selection.positions, result, exchanges)
        return result

    def draw(self, logits: Tensor, params: RowParams, bitmask: Tensor | None) -> StepResult[Tensor]:
        self._refuse_impossible_trace()
        result = self._results.of_step(self.describe("logits", logits)[0][0])
        self._launcher.draw_with(params, self._draw_of(logits, bitmask), result)
        return result

    def kept(self, logits: Tensor, bitmask: Tensor | None) -> Tensor:
        exchanges, batch = self._exchanges(kept=True), self._batch_of(logits)
        kept = self._results.of_kept(batch.rows)
        self._launcher.write_kept(batch, self._draw_of(logits, bitmask), kept, exchanges)
        return kept

    def score(
        self, logits: Tensor, tokens: Tensor, temperature: float | Tensor, bitmask: Tensor | None, top: int
    ) -> ScoreResult[Tensor]:
        self._refuse_impossible_trace()
        result = self._results.of_score(self.describe("tokens", tokens)[0], top)
        self._launcher.score(self._draw_of(logits, bitmask), tokens, temperature, result)
        return result

    def warm_up(self, calls: Callable[[], object]) -> None:
        """On a mesh, each size of an offer has its own programs and tensors."""
        self._refuse_while_recording("warm_up")
        try:
            with self._reserve.filling():
                for exchanges in self._needs.to_warm_up():
                    self._being_warmed = exchanges
                    held = [calls() for _ in range(_HELD_RESULTS)]
                    held.clear()
        finally:
            self._being_warmed = None

    def capture(
        self, logits: Tensor, bitmask: Tensor | None, out: Tensor | None
    ) -> Callable[[], StepResult[Tensor]]:
        self._refuse_while_recording("capture")
        selection, rows = self.row_selection, self.describe("logits", logits)[0][0]
        result = self._results.of_step(rows, out)

        def launch(exchanges: Exchanges, commit: bool, into: StepResult[Tensor]) -> None:
            draw = self._draw_of(logits, bitmask, commit)
            self._launcher.draw(self._launcher.select(rows, selection), draw, into, exchanges)

        # ttnn cannot compile while it records, so each launch runs once before. That appends nothing, and
        # leaves `out` alone.
        with self._reserve.filling():
            for exchanges in self._needs.to_warm_up():
                launch(exchanges, False, result if out is None else self._results.of_step(rows))

        # A mesh gets a trace for each choice of exchanges, and a replay takes the one that the batch needs.
        choices = self._needs.of_every_step()
        traces: list[Trace] = []

        def replay() -> StepResult[Tensor]:
            traces[choices.index(self._needs.of_rows(selection.slots is None))].replay()
            return result

        self._traces[replay] = traces
        try:
            for exchanges in choices:
                work = functools.partial(launch, exchanges, True, result)
                traces.append(self._chips.record(work, self._reserve.shares))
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

    def _draw(self, draw: Draw, exchanges: Exchanges, out: Tensor | None = None) -> StepResult[Tensor]:
        batch = self._batch_of(draw.logits)
        result = self._results.of_step(batch.rows, out)
        if draw.commit:
            self.begin_change()
        self._launcher.draw(batch, draw, result, exchanges)
        return result

    def _exchanges(self, kept: bool = False) -> Exchanges:
        """The present call's. The caller's own trace must serve whatever requests come later."""
        self._refuse_impossible_trace()
        if self._being_warmed is not None and not kept:
            return self._being_warmed
        if self._being_warmed is not None or self._chips.is_recording():
            return self._needs.of_any_rows(kept)
        return self._needs.of_rows(self.row_selection.slots is None, kept)

    def _refuse_impossible_trace(self) -> None:
        if not self._chips.can_capture and self._chips.is_recording():
            raise Unsupported(
                "a step cannot be recorded in a trace on a mock cluster, or on a mesh whose fabric is off"
            )

    def _refuse_while_recording(self, call: str) -> None:
        if self._chips.is_recording():
            raise StepOrderError(f"{call} cannot be recorded in a trace: call before or between replays")


def _follows_history(settings: Settings) -> bool:
    """Whether a kernel has to work something out from the ordered history before the next step."""
    return settings.has_moving_bans or has_repeats(settings) or settings.thinking_budget is not None
