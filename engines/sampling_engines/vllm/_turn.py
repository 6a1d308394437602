"""One call of vLLM's sampler, in the library's terms."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from torch import Tensor
from vllm.v1.worker.gpu.spec_decode.rejection_sampler import gather_draft_sampled

from sampling_core import DraftProbs


class Drafts(NamedTuple):
    """The arguments of `verify_packed` that describe each request's run."""

    inputs: Tensor
    offsets: Tensor
    max_length: int
    draft_probs: DraftProbs | None = None


class Turn(NamedTuple):
    logits: Tensor
    slots: NDArray[np.intp]
    """Each request's slot, on the host."""
    rows: Tensor
    """The same on the device, with -1 for a request that the library must leave alone."""
    drafts: Drafts | None
    """None if every request has one row of logits."""


def drafts_of(batch: Any, stock: Any, total: int, draft_logits: Any) -> Drafts:
    """`total` is the number of rows of logits."""
    if batch.has_prefill and batch.num_draft_tokens_per_req[batch.is_prefilling_np].any():
        # The drafts of a request that is still within its prompt are placeholders, which this blanks.
        inputs, _ = gather_draft_sampled(
            batch.input_ids,
            batch.positions,
            batch.logits_indices,
            batch.expanded_idx_mapping,
            batch.expanded_local_pos,
            stock.req_states.prefill_len.gpu,
        )
    elif batch.num_tokens == total:  # Every token that was fed has a row of logits.
        inputs = batch.input_ids[:total]
    else:
        inputs = batch.input_ids.index_select(0, batch.logits_indices)
    return Drafts(inputs, batch.cu_num_logits, stock.num_speculative_tokens, probs_of(draft_logits, stock))


def probs_of(draft_logits: Any, stock: Any) -> DraftProbs | None:
    """vLLM keeps `draft_logits` only if it samples its drafts."""
    if draft_logits is None:
        return None
    return DraftProbs(draft_logits.values, stock.sampling_states.temperature.gpu, by_slot=True)
