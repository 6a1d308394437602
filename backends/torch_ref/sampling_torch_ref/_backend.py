"""The backend's calls. Each works through the batch in slices of rows, which bounds its temporaries."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import fields, replace

import torch
from torch import Tensor

from sampling_core import Backend, BackendConfig, Capabilities, Status, StepPlan, StepResult, Unsupported
from sampling_core.backend import BackendUnavailable, DraftProbs, Drafts, RowParams, ScoreResult, phase

from ._bans import ban
from ._clean import clean, holds_nan
from ._columns import Columns
from ._device import resolve_device
from ._history import Histories
from ._penalties import penalize
from ._rejection import judge
from ._results import copy_result, idle_result
from ._rows import LiveRequest, Rows
from ._sample import Adjusted, kept_rows, probabilities, sample_rows
from ._score import score_rows
from ._shards.batch import ShardedCalls
from ._thinking import force_ends
from ._weights import GREEDY_BELOW

# A CPU is quickest on slices that stay in its cache; an accelerator wants few launches.
_CPU_SLICE_LOGITS = 2**20
_ACCELERATOR_SLICE_LOGITS = 2**24


class TorchRefBackend(Backend[Tensor]):
    """Keeps histories on the device, and parameters on the host, where they decide what work is needed."""

    capabilities = Capabilities(
        capture=True,
        features=(
            *("device_rows", "positions", "device_counts", "min_tokens_yields"),
            *("ordered_history", "thinking", "shard_summaries"),
            *("verify_packed", "trees", "draft_probs", "kept", "score", "draw"),
        ),
    )

    def __init__(self, config: BackendConfig) -> None:
        super().__init__(config)
        self.device = resolve_device(config.device)
        self._shard = shard = config.shard
        self._sharded = None if shard is None else ShardedCalls(shard, config)
        self._whole = Columns(range(config.vocab_size))
        self._own = self._whole if shard is None else Columns(shard.tokens)
        self._histories = Histories(config, self._own, self.device)
        self._requests: dict[int, LiveRequest] = {}
        self._slot_of_row: dict[int, int] = {}
        self._cached_batch: Rows | None = None
        slice_logits = _CPU_SLICE_LOGITS if self.device.type == "cpu" else _ACCELERATOR_SLICE_LOGITS
        # With a small vocabulary, a row's window and its table of bad words are larger than its logits.
        self._slice_rows = max(slice_logits // max(config.vocab_size, config.recent_length), 1)

    def prepare_step(self, plan: StepPlan) -> None:
        self._refuse_cuda_capture()
        self.begin_change()
        for slot, history in plan.token_histories.items():
            self._histories.admit(slot, history)
        for slot, settings in plan.settings.items():
            seed = (
                plan.token_histories[slot].seed if slot in plan.token_histories else self._requests[slot].seed
            )
            self._requests[slot] = LiveRequest(slot, seed, settings)
        self._slot_of_row = {row: slot for row, slot in enumerate(plan.slots) if slot >= 0}
        self._cached_batch = None

    def idle_row(self, row: int, slots: Sequence[int]) -> None:
        self._refuse_cuda_capture()
        self.begin_change()
        del self._slot_of_row[row]
        self._cached_batch = None

    def apply_penalties(self, logits: Tensor, bitmask: Tensor | None) -> Tensor:
        self._refuse_cuda_capture()
        shape = len(logits), self._own.width
        adjusted = torch.full(shape, -math.inf, dtype=torch.float32, device=self.device)
        is_lifted = torch.zeros(len(logits), dtype=torch.bool, device=self.device)
        for part in self._adjusted(logits, bitmask):
            adjusted[part.rows.index] = part.logits
            is_lifted[part.rows.index] = is_lifted.new_tensor(part.is_lifted)
        return adjusted if self._shard is None else self._shard.gather_adjusted(adjusted, is_lifted)

    def sample(self, adjusted: Tensor, raw: Tensor | None) -> StepResult[Tensor]:
        self._refuse_cuda_capture()
        return self._sample(len(adjusted), self._given(adjusted[:, self._own.tokens.start :], raw, self._own))

    def accumulate_counts(self, tokens: Tensor, status: Tensor | None = None, undo: bool = False) -> None:
        self._refuse_cuda_capture()
        batch = self._batch()
        if not batch:
            return
        given = batch.take((tokens[:, None] if tokens.ndim == 1 else tokens).long()).tolist()
        statuses = [Status.OK] * len(batch) if status is None else batch.take(status).tolist()
        ids = [
            [token for token in own if 0 <= token < self.config.vocab_size] if code <= Status.NAN else []
            for own, code in zip(given, statuses, strict=True)
        ]
        change = self._histories.undo if undo else self._histories.append
        self.begin_change()
        with phase("append"):
            change(batch, ids)

    def propose(self, logits: Tensor, pending: Tensor | None, bitmask: Tensor | None) -> StepResult[Tensor]:
        """Adjust and draw one slice at a time, so that the whole batch's adjusted logits are never held.

        The inherited `step` and `verify` call this, and so does the inherited handling of `pending`.
        """
        if pending is not None:
            return super().propose(logits, pending, bitmask)
        self._refuse_cuda_capture()
        return self._sample(len(logits), self._adjusted(logits, bitmask))

    def propose_with_probs(
        self, logits: Tensor, pending: Tensor | None, bitmask: Tensor | None, probs: Tensor
    ) -> StepResult[Tensor]:
        if pending is not None:
            return self.after_pending(pending, lambda: self.propose_with_probs(logits, None, bitmask, probs))
        result = self.propose(logits, None, bitmask)
        parts = self._whole_rows(logits, bitmask)
        with torch.inference_mode():  # See `copy_into`.
            probs = probs[:, : self.config.vocab_size].zero_()
            for part in parts:
                probs[part.rows.index] = probabilities(part.logits, part.rows, self.config)
        return result

    def verify_drafts(self, logits: Tensor, drafts: Drafts, bitmask: Tensor | None) -> StepResult[Tensor]:
        if self._shard is None:
            return super().verify_drafts(logits, drafts, bitmask)
        restore = self._histories.save(self._batch())
        try:
            return super().verify_drafts(logits, drafts, bitmask)
        except BackendUnavailable:
            # A rank was lost, perhaps after some places had been appended.
            restore()
            self.change_begun = False
            raise

    def judge_drafts(
        self, logits: Tensor, bitmask: Tensor | None, drafts: Tensor, probs: DraftProbs
    ) -> tuple[StepResult[Tensor], Tensor]:
        self._refuse_cuda_capture()
        result = self._idle_result(len(logits))
        rejected = torch.zeros(len(logits), dtype=torch.bool, device=self.device)
        for part in self._whole_rows(logits, bitmask):
            rows = part.rows
            p = probabilities(part.logits, rows, self.config)
            chosen, rejected[rows.index] = judge(p, rows.take(drafts), probs, rows, part.positions)
            sample_rows(part, self.config, result, chosen)
        return result, rejected

    def draw(self, logits: Tensor, params: RowParams, bitmask: Tensor | None) -> StepResult[Tensor]:
        self._refuse_cuda_capture()
        logits = self._whole.without_padding(
            logits if self._shard is None else self._shard.gather_columns(logits)
        )
        result = self._idle_result(len(logits))
        result.status.fill_(Status.INVALID)
        # These requests have no slot, and nothing that is called below asks for one.
        valid = {
            row: LiveRequest(-1, seed, settings)
            for row, (seed, settings) in enumerate(params.read(self.config))
            if settings is not None
        }
        for rows in Rows(list(valid), list(valid.values()), self.device).slices(self._slice_rows):
            cleaned, had_nan = clean(rows.take(logits))
            if bitmask is not None:
                self._whole.ban_zero_bits(cleaned, rows.take(bitmask))
            positions = rows.take(params.positions.long()).tolist()
            part = Adjusted(rows, cleaned, None, had_nan, [False] * len(rows), positions)
            sample_rows(part, self.config, result)
        return result

    def kept(self, logits: Tensor, bitmask: Tensor | None) -> Tensor:
        self._refuse_cuda_capture()
        shape = len(logits), math.ceil(self.config.vocab_size / 32)
        mask = torch.zeros(shape, dtype=torch.int32, device=self.device)
        if self._sharded is not None:
            return self._sharded.kept(self._adjusted(logits, bitmask), mask)
        for part in self._adjusted(logits, bitmask):
            mask[part.rows.index] = kept_rows(part.logits, part.rows, self.config)
        return mask

    def score(
        self, logits: Tensor, tokens: Tensor, temperature: float | Tensor, bitmask: Tensor | None, top: int
    ) -> ScoreResult[Tensor]:
        self._refuse_cuda_capture()
        raw, ids = self._own.without_padding(logits), tokens.long()
        given = torch.as_tensor(temperature, dtype=torch.float32, device=self.device).detach()
        temperatures = torch.where(given.isfinite() & (given >= GREEDY_BELOW), given, 1.0).expand(len(raw))
        # Shards take all rows at once, so that they exchange only twice.
        size, parts = self._slice_rows if self._sharded is None else max(len(raw), 1), []
        for start in range(0, max(len(raw), 1), size):
            own = slice(start, start + size)
            cleaned, had_nan = clean(raw[own])
            if bitmask is not None:
                self._own.ban_zero_bits(cleaned, bitmask[own])
            rows = (
                cleaned,
                had_nan,
                ids[own, None] if ids.ndim == 1 else ids[own],
                temperatures[own, None],
                top,
            )
            parts += self._sharded.score(*rows) if self._sharded and len(raw) else [score_rows(*rows)]
        result = ScoreResult(
            **{
                each.name: torch.cat([getattr(part, each.name) for part in parts])
                for each in fields(ScoreResult)
            }
        )
        return replace(result, logprobs=result.logprobs.view(ids.shape), ranks=result.ranks.view(ids.shape))

    def capture(
        self, logits: Tensor, bitmask: Tensor | None, out: Tensor | None
    ) -> Callable[[], StepResult[Tensor]]:
        """Record nothing: a replay runs the step again on these buffers."""
        self._refuse_cuda_capture()
        with torch.inference_mode(False):  # A replay may come outside it.
            own = self._idle_result(len(logits))
        result = own if out is None else replace(own, tokens=out)

        def replay() -> StepResult[Tensor]:
            copy_result(self.step(logits, bitmask, out), own)
            return result

        return replay

    def copy_into(self, tokens: Tensor, out: Tensor) -> None:
        with torch.inference_mode():  # The one mode that can write any tensor, wherever it was made.
            out.copy_(tokens)

    def close(self) -> None:
        del self._histories, self._requests, self._cached_batch

    def _batch(self) -> Rows:
        """The rows that are not idle."""
        if self.row_selection.slots is not None:
            first_rows: dict[int, int] = {}
            for row, slot in enumerate(self.row_selection.slots.tolist()):
                if slot in self._requests:
                    first_rows.setdefault(slot, row)
            return Rows(list(first_rows.values()), [self._requests[slot] for slot in first_rows], self.device)
        # The plan's rows are listed when they are first needed, so that a release costs little.
        if self._cached_batch is None:
            requests = [self._requests[slot] for slot in self._slot_of_row.values()]
            self._cached_batch = Rows(list(self._slot_of_row), requests, self.device)
        return self._cached_batch

    def _positions(self, rows: Rows) -> list[int]:
        given = self.row_selection.positions
        return self._histories.positions(rows) if given is None else rows.take(given.long()).tolist()

    def _slices(self) -> list[Rows]:
        return self._batch().slices(self._slice_rows)

    def _adjusted(self, logits: Tensor, bitmask: Tensor | None) -> Iterator[Adjusted]:
        """Section 2, one slice at a time."""
        config, histories, logits = self.config, self._histories, self._own.without_padding(logits)
        for rows in self._slices():
            with phase("adjust"):
                raw = rows.take(logits)
                adjusted, had_nan = clean(raw)
                penalize(adjusted, rows, histories, config.conventions)
                mask = None if bitmask is None else rows.take(bitmask)
                is_lifted = ban(adjusted, rows, histories, mask, config.min_tokens_yields)
                if config.thinking is not None:
                    for row in force_ends(adjusted, rows, histories, config.thinking).tolist():
                        is_lifted[row] = False
            yield Adjusted(rows, adjusted, raw, had_nan, is_lifted, self._positions(rows))

    def _given(self, adjusted: Tensor, raw: Tensor | None, columns: Columns) -> Iterator[Adjusted]:
        """The slices of logits that are adjusted already."""
        for rows in self._slices():
            cleaned, had_nan = clean(rows.take(columns.without_padding(adjusted)))
            raw_rows = None if raw is None else rows.take(columns.without_padding(raw))
            if raw_rows is not None:
                had_nan = [own or in_raw for own, in_raw in zip(had_nan, holds_nan(raw_rows), strict=True)]
            yield Adjusted(rows, cleaned, raw_rows, had_nan, [False] * len(rows), self._positions(rows))

    def _whole_rows(self, logits: Tensor, bitmask: Tensor | None) -> Iterator[Adjusted]:
        """`_adjusted` with every shard's columns, which 8.2 needs."""
        if self._shard is None:
            return self._adjusted(logits, bitmask)
        return self._given(
            self.apply_penalties(logits, bitmask), self._shard.gather_columns(logits), self._whole
        )

    def _sample(self, row_count: int, parts: Iterator[Adjusted]) -> StepResult[Tensor]:
        result = self._idle_result(row_count)
        if self._sharded is not None:
            self._sharded.sample(parts, result)
            return result
        with torch.inference_mode():  # It spares each small operation autograd's bookkeeping.
            for part in parts:
                with phase("draw"):
                    sample_rows(part, self.config, result)
        return result

    def _idle_result(self, rows: int) -> StepResult[Tensor]:
        return idle_result(rows, self.config.max_logprobs, self.device)

    def _refuse_cuda_capture(self) -> None:
        if self.device.type != "cuda":
            return
        with torch.cuda.device(self.device):
            if torch.cuda.is_current_stream_capturing():
                raise Unsupported(
                    "backend 'torch_ref' cannot be recorded in a CUDA graph, since its work depends on "
                    "values that it reads on the host: use backend 'triton', or sample outside the graph"
                )
