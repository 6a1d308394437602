"""The backend of one rank that holds a shard of the vocabulary."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any

import torch

from sampling_core.backend import (
    Backend,
    BackendConfig,
    BackendUnavailable,
    DraftProbs,
    Drafts,
    Exchanges,
    RowParams,
    RowSelection,
    ScoreResult,
    StepPlan,
    StepResult,
    Unsupported,
)

from ._backend import TritonBackend
from ._draw import Draw
from ._kernels import layout
from ._shard_launch import ShardLauncher

Tensor = torch.Tensor


class ShardBackend(TritonBackend):
    _launcher: ShardLauncher

    def __init__(self, config: BackendConfig) -> None:
        assert config.shard is not None
        self._shard = config.shard
        super().__init__(config)
        # By slot: what its request needs in a step, and in `kept`.
        self._needs: dict[int, tuple[Exchanges, Exchanges]] = {}
        self._planned_slots: tuple[int, ...] = ()
        self._of_batch = functools.cache(self._find_exchanges)
        if self._on_gpu and not self._shard.can_record:
            features = tuple(each for each in self.capabilities.features if each != "caller_graphs")
            self.capabilities = dataclasses.replace(self.capabilities, features=features)

    def prepare_step(self, plan: StepPlan) -> None:
        super().prepare_step(plan)
        self._planned_slots = plan.slots
        self._of_batch.cache_clear()
        for slot, settings in plan.settings.items():
            self._needs[slot] = (
                Exchanges.of(settings, self.config),
                Exchanges.of(settings, self.config, kept=True),
            )

    def apply_penalties(self, logits: Tensor, bitmask: Tensor | None) -> Tensor:
        shape = logits.shape[0], max(len(self._shard.tokens), 1)
        adjusted, draw = (
            logits.new_full(shape, -math.inf, dtype=torch.float32),
            self._draw_of(logits, bitmask),
        )
        self._launcher.write_adjusted(draw, adjusted)
        is_lifted = None
        if self.config.min_tokens_yields:
            is_lifted = adjusted.amax(1) == -math.inf
            self._launcher.write_stop_ids(draw, adjusted)
        return self._shard.gather_adjusted(adjusted, is_lifted)

    def sample(self, adjusted: Tensor, raw: Tensor | None) -> StepResult[Tensor]:
        return super().sample(adjusted[:, self._launcher.tokens.start :], raw)

    def propose_with_probs(
        self, logits: Tensor, pending: Tensor | None, bitmask: Tensor | None, probs: Tensor
    ) -> StepResult[Tensor]:
        if pending is not None:
            return self.after_pending(pending, lambda: self.propose_with_probs(logits, None, bitmask, probs))
        adjusted, raw = self._whole_rows(logits, bitmask)
        nothing = self._empty(torch.int64, len(logits), 0)
        return self._draw(Draw(adjusted, self.row_selection, raw=raw, pending=nothing, probs_out=probs))

    def verify_drafts(self, logits: Tensor, drafts: Drafts, bitmask: Tensor | None) -> StepResult[Tensor]:
        """A row's adjusted logits depend on the drafts before it, so 8.2 gathers them one place at a time."""
        if drafts.probs is None:
            return super().verify_drafts(logits, drafts, bitmask)
        restore = self._state.save_slots()
        try:
            return Backend.verify_drafts(self, logits, drafts, bitmask)
        except BackendUnavailable:
            # A rank was lost, perhaps after some places had been appended.
            restore()
            self.change_begun = False
            raise

    def judge_drafts(
        self, logits: Tensor, bitmask: Tensor | None, drafts: Tensor, probs: DraftProbs
    ) -> tuple[StepResult[Tensor], Tensor]:
        """The kernels judge a draft only where a position follows it, so each row is given twice."""

        def twice(tensor: Tensor) -> Tensor:
            return tensor[:, None].expand(-1, 2, *tensor.shape[1:])

        (adjusted, raw), (slots, positions) = (
            map(twice, self._whole_rows(logits, bitmask)),
            self.row_selection,
        )
        scratch = self._state.new_scratch(2 * len(logits))
        draw = Draw(
            adjusted,
            RowSelection(slots, None if positions is None else twice(positions)),
            raw=raw,
            pending=drafts[:, None],
            draft_probs=DraftProbs(probs.values[:, None], probs.temperature, probs.by_slot),
            scratch=scratch,
        )
        both = self._draw(draw)
        names = "tokens", "logprobs", "ranks", "top_ids", "top_logprobs"
        result = StepResult(status=both.status, **{name: getattr(both, name)[:, 0] for name in names})
        return result, scratch.start[layout.POSITION_REJECTED.value :: 2 * scratch.size]

    def draw(self, logits: Tensor, params: RowParams, bitmask: Tensor | None) -> StepResult[Tensor]:
        self._refuse_to_record()
        return super().draw(self._shard.gather_columns(logits), params, bitmask)

    def kept(self, logits: Tensor, bitmask: Tensor | None) -> Tensor:
        kept = self._empty(torch.int32, logits.shape[0], math.ceil(self.config.vocab_size / 32))
        self._launcher.write_kept(
            self._draw_of(logits, bitmask)._replace(exchanges=self._exchanges(kept=True)), kept
        )
        return self._shard.gather_kept(kept)

    def score(
        self, logits: Tensor, tokens: Tensor, temperature: float | Tensor, bitmask: Tensor | None, top: int
    ) -> ScoreResult[Tensor]:
        self._refuse_to_record()
        return super().score(logits, tokens, temperature, bitmask, top)

    def _new_launcher(self, nvidia_arch: int | None) -> ShardLauncher:
        return ShardLauncher(self.config, self._state, nvidia_arch, self._shard)

    def _draw_of(self, logits: Tensor, bitmask: Tensor | None, **others: Any) -> Draw:
        draw = super()._draw_of(logits, bitmask, **others)
        return draw._replace(tokens=self._launcher.tokens, exchanges=self._exchanges(kept=False))

    def _recording(self, draw: Draw, result: StepResult[Tensor]) -> Callable[[], object]:
        """There is a graph without cuts and one with them, and a replay takes the first that serves."""

        def serving(exchanges: Exchanges) -> Draw:
            return draw._replace(exchanges=exchanges)

        if not self._shard.can_record:
            return lambda: self._launch_into(serving(self._exchanges(kept=False)), result)
        widest = Exchanges.serving_any(self.config)
        without_cuts = dataclasses.replace(widest, top_k_cut=False, top_p_cut=False)
        record = super()._recording
        replays = {
            each.has_cuts: record(serving(each), result) for each in dict.fromkeys([without_cuts, widest])
        }
        return lambda: replays[self._exchanges(kept=False).has_cuts]()

    def _exchanges(self, kept: bool) -> Exchanges:
        self._refuse_to_record()
        if self._is_capturing():
            return Exchanges.serving_any(self.config, kept)
        return self._of_batch(kept, self.row_selection.slots is None)

    def _find_exchanges(self, kept: bool, has_planned_rows: bool) -> Exchanges:
        # Nobody has read rows that are on the device, so any request may be among them.
        slots = self._planned_slots if has_planned_rows else self._needs
        return Exchanges.serving(self._needs[slot][kept] for slot in slots if slot >= 0)

    def _whole_rows(self, logits: Tensor, bitmask: Tensor | None) -> tuple[Tensor, Tensor]:
        """The adjusted and the raw logits of all shards."""
        return self.apply_penalties(logits, bitmask), self._shard.gather_columns(logits)

    def _refuse_to_record(self) -> None:
        if self._is_capturing() and not self._shard.can_record:
            raise Unsupported("a CUDA graph can hold the exchanges of shards only if process_group uses NCCL")
