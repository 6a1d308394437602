"""What vLLM's model runner calls in place of its sampler and its rejection sampler.

A turn's time is nearly all the host's, where one torch operation costs a tenth of the whole step. So an
ordinary turn makes one call of the library, and everything else waits behind a test of `needs`.
"""

import functools
from typing import Any

import numpy as np
import torch
from torch import Tensor
from vllm.utils.torch_utils import async_tensor_h2d
from vllm.v1.worker.gpu.sample.output import SamplerOutput

from sampling_core import SlotSampler, StepResult, Unsupported

from . import _handover, _logprobs
from ._columns import AllColumns
from ._mask import kept_as_logits, mask_for_vllm
from ._requests import HANDED_OVER, LOGPROBS, MAY_BE_EMPTY, NAMED_IDS, Requests
from ._stand_in import StandIn
from ._turn import Drafts, Turn, drafts_of, probs_of


class CoreSampler(StandIn):
    def __init__(
        self, core: SlotSampler, columns: AllColumns, stock: Any, stock_verifier: Any, draft_logits: Any
    ) -> None:
        """`draft_logits` is the cache that vLLM will give its rejection sampler, if it has one."""
        super().__init__(stock)
        self._core, self._stock_verifier, self._draft_logits = core, stock_verifier, draft_logits
        self._columns = columns
        self._requests = Requests(core, stock, speculates=stock_verifier is not None)
        self._processed = stock.logprobs_mode == "processed_logprobs"
        self._starting_up, self._is_warm = True, False
        # vLLM only reads these, so turns that are in flight together can share them.
        ones = torch.ones(stock.req_states.max_num_reqs, dtype=torch.int32, device=core.device)
        zeros = torch.zeros_like(ones)
        self._one_token_each = functools.cache(lambda requests: (ones[:requests], zeros[:requests]))

    def end_start_up(self) -> None:
        if self._starting_up:
            self._starting_up = False
            self._requests.forget_trials()

    def add_request(self, slot: int, params: Any) -> None:
        self._requests.add(slot, params)

    def apply_staged_writes(self) -> None:
        self._requests.admit_added(self._starting_up, self._is_warm)

    def __call__(self, logits: Tensor, batch: Any) -> Any:
        return self.sample_batch(logits, batch, None, self.stock)

    def sample_batch(
        self, logits: Tensor, batch: Any, drafts: Drafts | None, stock_call: _handover.Call
    ) -> Any:
        """`stock_call` is what vLLM would have called."""
        by_stock = functools.partial(self._on_whole_rows, stock_call)
        # The turns by which vLLM measures memory bring whole rows, even where all others bring a shard.
        logits = self._columns.own(logits)
        if self._starting_up:
            # vLLM's trial turns measure memory and compile kernels, which a handed-over request needs too.
            by_stock(logits, batch)
            if not self._is_warm:
                self._warm_up(logits, batch)
        slots, rows = batch.idx_mapping_np, batch.idx_mapping
        needs, handed_over, drawing = self._requests.needs_of(slots), None, None
        if batch.has_structured_output_reqs:
            needs |= MAY_BE_EMPTY
        if batch.has_prefill:  # Only a prompt's last chunk draws a token.
            drawing = (
                batch.num_computed_prefill_tokens_np + batch.num_scheduled_tokens >= batch.prefill_len_np
            )
        if needs & HANDED_OVER:
            handed_over = self._requests.needs[slots] == HANDED_OVER
            if handed_over.all():
                return by_stock(logits, batch)
            drawing = ~handed_over if drawing is None else drawing & ~handed_over
        if drawing is not None and np.count_nonzero(drawing) < len(slots):
            rows = async_tensor_h2d(np.where(drawing, slots, -1), rows.device, rows.dtype)

        output = self._draw(Turn(logits, slots, rows, drafts), needs)
        if rows is not batch.idx_mapping:
            is_drawing = rows >= 0
            output.num_sampled = output.num_sampled * is_drawing
            output.num_rejected = output.num_rejected * is_drawing
        if handed_over is not None:
            _handover.sample_into(output, logits, batch, np.flatnonzero(handed_over), by_stock)
        return output

    def _on_whole_rows(self, stock_call: _handover.Call, logits: Tensor, batch: Any) -> Any:
        return stock_call(self._columns.whole(logits), batch)

    def _draw(self, turn: Turn, needs: int) -> Any:
        core, stock = self._core, self.stock
        # These two must see the history as it is before the step appends to it.
        named = self._score_named_ids(turn) if needs & NAMED_IDS else None
        kept = kept_as_logits(core, turn, self._columns.vocab_size) if stock.return_sampling_mask else None

        drafts = turn.drafts
        if drafts is None:
            result = core.step(turn.logits, turn.rows)
        else:
            result = core.verify_packed(turn.logits, turn.rows, *drafts[:3], draft_probs=drafts.draft_probs)
        if needs & MAY_BE_EMPTY or stock.compute_nans:
            self._append_zero_where_empty(result, turn.rows)
        if drafts is None or result.lengths is None:
            tokens, (sampled, rejected) = result.tokens.unsqueeze(1), self._one_token_each(len(turn.slots))
        else:  # A run that is empty from its start emits token 0, as a step does.
            tokens, sampled = result.tokens.clamp_min_(0), result.lengths.clamp_min_(1)
            rejected = drafts.offsets.diff().sub_(sampled)

        output = SamplerOutput(tokens, None, None, sampled, rejected)
        if needs & LOGPROBS:
            length = int(np.maximum.reduce(self._requests.top_lengths[turn.slots]))
            few_tokens_left = self._processed or bool(needs & MAY_BE_EMPTY)
            output.logprobs_tensors = _logprobs.for_vllm(result, length, few_tokens_left, named)
        if kept is not None:
            most = int(stock.sampling_states.top_k.np[turn.slots].max())
            output.sampling_mask_tensors = mask_for_vllm(kept, sampled, most)
        if stock.compute_nans:
            output.num_nans = self._columns.count_nans(turn.logits)
        return output

    def _append_zero_where_empty(self, result: StepResult[Tensor], rows: Tensor) -> None:
        """vLLM must have a token from every request, and takes 0 from a row with none left, as it always has.

        A run of drafts that meets such a row after its start just ends, and the next turn starts there.
        A row that overflows a shard's summary counts as empty.
        """
        is_empty = self._columns.has_no_token(result.status)
        if result.lengths is not None:
            is_empty &= result.lengths == 0
        self._core.accumulate_counts(is_empty.long().sub_(1), rows)

    def _score_named_ids(self, turn: Turn) -> _logprobs.Named:
        ids = self._requests.named_ids[turn.slots]
        ids = np.ascontiguousarray(ids[:, : max(1, (ids >= 0).sum(1).max())])
        temperatures = self.stock.sampling_states.temperature.np[turn.slots] if self._processed else None
        return _logprobs.score_named_ids(self._core, self._columns, turn, ids, temperatures)

    def _warm_up(self, logits: Tensor, batch: Any) -> None:
        """The first trial turn shows the type and the layout that the model's logits will always have."""
        if logits.shape[1] != self._columns.width:
            raise Unsupported(
                f"sampling-core cannot serve this model, whose logits have {logits.shape[1]} columns for a "
                f"vocabulary of {self.stock.req_states.vocab_size}. Unset SAMPLING_CORE_BACKEND."
            )
        self._core.warm_up(lambda: self._make_every_call(logits[: batch.num_reqs], batch))
        self._is_warm = True

    def _make_every_call(self, logits: Tensor, batch: Any) -> list[Any]:
        """On idle rows, every call that a request can cause under this server's settings, and no other."""
        stock, slots, results = self.stock, batch.idx_mapping_np, []
        needs = MAY_BE_EMPTY
        # In the other modes, every kind of logprob is left to vLLM's own code.
        if stock.logprobs_mode.endswith("_logprobs"):
            needs |= LOGPROBS if self._processed and self._stock_verifier else LOGPROBS | NAMED_IDS
            results.append(_logprobs.of_prompt(self._core, logits, torch.zeros_like(batch.idx_mapping), 0))
        turn = Turn(logits, slots, torch.full_like(batch.idx_mapping, -1), None)
        results.append(self._draw(turn, needs))
        if self._stock_verifier:
            inputs = batch.input_ids.new_zeros(len(slots))
            offsets = torch.arange(len(slots) + 1, dtype=torch.int32, device=logits.device)
            probs = probs_of(self._draft_logits, stock)
            drafts = Drafts(inputs, offsets, stock.num_speculative_tokens, probs)
            results.append(self._draw(turn._replace(drafts=drafts), needs))
        return results


class CoreRejectionSampler(StandIn):
    def __init__(self, sampler: CoreSampler, stock: Any) -> None:
        super().__init__(stock)
        self._sampler = sampler

    # vLLM switches this off while it warms up, and its own rejection sampler must follow.
    @property
    def enable_adaptive_verification(self) -> bool:
        return bool(self.stock.enable_adaptive_verification)

    @enable_adaptive_verification.setter
    def enable_adaptive_verification(self, enabled: bool) -> None:
        self.stock.enable_adaptive_verification = enabled

    def __call__(self, logits: Tensor, batch: Any, draft_logits: Any = None) -> Any:
        drafts = drafts_of(batch, self.stock.sampler, logits.shape[0], draft_logits)
        stock_call = functools.partial(self.stock, draft_logits=draft_logits)
        return self._sampler.sample_batch(logits, batch, drafts, stock_call)
