"""The backend's calls. Each works through the batch in slices of rows, which bounds its temporaries."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import fields, replace

import torch
from torch import Tensor

from sampling_core import Backend, BackendConfig, Capabilities, Status, StepPlan, StepResult, Unsupported
from sampling_core.backend import DraftProbs, RowParams, ScoreResult, phase

from ._bans import ban, ban_zero_bits
from ._clean import clean, holds_nan
from ._device import resolve_device
from ._history import Histories
from ._penalties import penalize
from ._rejection import judge
from ._results import copy_rows, idle_result
from ._rows import LiveRequest, Rows
from ._sample import kept_rows, probabilities, sample_rows
from ._score import score_rows
from ._thinking import force_ends

# A CPU is quickest on slices that stay in its cache; an accelerator wants few launches.
_CPU_SLICE_LOGITS = 2**20
_ACCELERATOR_SLICE_LOGITS = 2**24


class TorchRefBackend(Backend[Tensor]):
    """Keeps histories on the device, and parameters on the host, where they decide what work is needed."""

    capabilities = Capabilities(
        capture=True,
        features=(
            *("device_rows", "positions", "device_counts", "min_tokens_yields"),
            *("ordered_history", "thinking"),
            *("verify_packed", "trees", "draft_probs", "kept", "score", "draw"),
        ),
    )

    def __init__(self, config: BackendConfig) -> None:
        super().__init__(config)
        self.device = resolve_device(config.device)
        self._histories = Histories(config, self.device)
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
        shape = len(logits), self.config.vocab_size
        adjusted = torch.full(shape, -math.inf, dtype=torch.float32, device=self.device)
        for rows in self._slices():
            adjusted[rows.index] = self._adjust(self._read(logits, rows), bitmask, rows)[0]
        return adjusted

    def sample(self, adjusted: Tensor, raw: Tensor | None) -> StepResult[Tensor]:
        self._refuse_cuda_capture()
        result = self._idle_result(len(adjusted))
        for rows in self._slices():
            cleaned, had_nan = clean(self._read(adjusted, rows))
            raw_rows = None if raw is None else self._read(raw, rows)
            if raw_rows is not None:
                had_nan |= holds_nan(raw_rows)
            drawn = sample_rows(cleaned, raw_rows, had_nan, rows, self._positions(rows), self.config)
            copy_rows(drawn, result, rows.index)
        return result

    def accumulate_counts(self, tokens: Tensor, status: Tensor | None = None, undo: bool = False) -> None:
        self._refuse_cuda_capture()
        batch = self._batch()
        if not batch:
            return
        ids = batch.take(tokens.long())
        if ids.ndim == 1:
            ids = ids[:, None]
        wanted = (ids >= 0) & (ids < self.config.vocab_size)
        if status is not None:
            wanted &= batch.take(status)[:, None] <= Status.NAN
        change = self._histories.undo if undo else self._histories.append
        self.begin_change()
        with phase("append"):
            change(batch.slots, ids, wanted)

    def propose(self, logits: Tensor, pending: Tensor | None, bitmask: Tensor | None) -> StepResult[Tensor]:
        """Adjust and draw one slice at a time, so that the whole batch's adjusted logits are never held.

        The inherited `step` and `verify` call this, and so does the inherited handling of `pending`.
        """
        if pending is not None:
            return super().propose(logits, pending, bitmask)
        self._refuse_cuda_capture()
        result = self._idle_result(len(logits))
        for rows in self._slices():
            raw = self._read(logits, rows)
            with phase("adjust"):
                adjusted, had_nan = self._adjust(raw, bitmask, rows)
            with phase("draw"):
                drawn = sample_rows(adjusted, raw, had_nan, rows, self._positions(rows), self.config)
            copy_rows(drawn, result, rows.index)
        return result

    def propose_with_probs(
        self, logits: Tensor, pending: Tensor | None, bitmask: Tensor | None, probs: Tensor
    ) -> StepResult[Tensor]:
        if pending is not None:
            return self.after_pending(pending, lambda: self.propose_with_probs(logits, None, bitmask, probs))
        result = self.propose(logits, None, bitmask)
        with torch.inference_mode():  # See `copy_into`.
            probs = probs[:, : self.config.vocab_size].zero_()
            for rows in self._slices():
                adjusted, _ = self._adjust(self._read(logits, rows), bitmask, rows)
                probs[rows.index] = probabilities(adjusted, rows, self.config)
        return result

    def judge_drafts(
        self, logits: Tensor, bitmask: Tensor | None, drafts: Tensor, probs: DraftProbs
    ) -> tuple[StepResult[Tensor], Tensor]:
        self._refuse_cuda_capture()
        result = self._idle_result(len(logits))
        rejected = torch.zeros(len(logits), dtype=torch.bool, device=self.device)
        for rows in self._slices():
            raw, positions = self._read(logits, rows), self._positions(rows)
            adjusted, had_nan = self._adjust(raw, bitmask, rows)
            p = probabilities(adjusted, rows, self.config)
            chosen, rejected[rows.index] = judge(p, rows.take(drafts), probs, rows, positions)
            drawn = sample_rows(adjusted, raw, had_nan, rows, positions, self.config, chosen)
            copy_rows(drawn, result, rows.index)
        return result, rejected

    def draw(self, logits: Tensor, params: RowParams, bitmask: Tensor | None) -> StepResult[Tensor]:
        self._refuse_cuda_capture()
        result = self._idle_result(len(logits))
        result.status.fill_(Status.INVALID)
        # These requests have no slot, and nothing that is called below asks for one.
        valid = {
            row: LiveRequest(-1, seed, settings)
            for row, (seed, settings) in enumerate(params.read(self.config))
            if settings is not None
        }
        for rows in Rows(list(valid), list(valid.values()), self.device).slices(self._slice_rows):
            cleaned, had_nan = clean(self._read(logits, rows))
            if bitmask is not None:
                ban_zero_bits(cleaned, rows.take(bitmask))
            drawn = sample_rows(cleaned, None, had_nan, rows, rows.take(params.positions.long()), self.config)
            copy_rows(drawn, result, rows.index)
        return result

    def kept(self, logits: Tensor, bitmask: Tensor | None) -> Tensor:
        self._refuse_cuda_capture()
        shape = len(logits), math.ceil(self.config.vocab_size / 32)
        mask = torch.zeros(shape, dtype=torch.int32, device=self.device)
        for rows in self._slices():
            adjusted, _ = self._adjust(self._read(logits, rows), bitmask, rows)
            mask[rows.index] = kept_rows(adjusted, rows, self.config)
        return mask

    def score(
        self, logits: Tensor, tokens: Tensor, temperature: float | Tensor, bitmask: Tensor | None, top: int
    ) -> ScoreResult[Tensor]:
        self._refuse_cuda_capture()
        raw, ids = logits.detach()[:, : self.config.vocab_size], tokens.long()
        temperatures = torch.as_tensor(temperature, dtype=torch.float32, device=self.device)
        temperatures = temperatures.detach().expand(len(raw))
        parts = []
        for start in range(0, max(len(raw), 1), self._slice_rows):
            own = slice(start, start + self._slice_rows)
            own_ids = ids[own, None] if ids.ndim == 1 else ids[own]
            mask = None if bitmask is None else bitmask[own]
            parts.append(score_rows(raw[own], own_ids, temperatures[own, None], mask, top))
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
            copy_rows(self.step(logits, bitmask, out), own, slice(None))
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

    def _positions(self, rows: Rows) -> Tensor:
        given = self.row_selection.positions
        return self._histories.positions(rows.slots) if given is None else rows.take(given.long())

    def _slices(self) -> Iterator[Rows]:
        return self._batch().slices(self._slice_rows)

    def _read(self, logits: Tensor, rows: Rows) -> Tensor:
        """These rows without their padding (2.1)."""
        return rows.take(logits.detach()[:, : self.config.vocab_size])

    def _adjust(self, raw: Tensor, bitmask: Tensor | None, rows: Rows) -> tuple[Tensor, Tensor]:
        """Section 2 for one slice, and which of its rows held a NaN."""
        adjusted, had_nan = clean(raw)
        penalize(adjusted, rows, self._histories, self.config.conventions)
        ban(
            adjusted,
            rows,
            self._histories,
            None if bitmask is None else rows.take(bitmask),
            self.config.min_tokens_yields,
        )
        if self.config.thinking is not None:
            force_ends(adjusted, rows, self._histories, self.config.thinking)
        return adjusted, had_nan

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
