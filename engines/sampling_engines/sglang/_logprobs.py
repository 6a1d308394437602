"""SGLang's logprobs, from `score`: those of the adjusted logits over the temperature, before any filter."""

import itertools
from typing import Any

import torch
from sglang.srt.layers.logprob_processor import LogprobResult
from sglang.srt.managers.req_types import TokenIdRows
from sglang.srt.utils.device import async_h2d
from torch import Tensor

from sampling_core import SlotSampler

# SGLang writes its logprobs as JSON, which has no -inf.
_LEAST = torch.finfo(torch.float32).min


def for_sglang(
    core: SlotSampler,
    logits: Tensor,
    temperature: Any,
    tokens: Tensor,
    top_counts: list[int],
    named: list[Any],
) -> Any:
    """`top_counts` has the length of each row's top-n list, and `named` the ids it asks about, or None."""
    # `TokenIdRows` are about the prompt, for which SGLang has code of its own.
    named_ids: list[list[int]] = [[] if ids is None or isinstance(ids, TokenIdRows) else ids for ids in named]
    scored = tokens[:, None]
    if any(named_ids):
        columns = list(itertools.zip_longest(*named_ids, fillvalue=-1))
        scored = torch.cat([scored, async_h2d(columns, dtype=tokens.dtype, device=tokens.device).T], 1)
    scores = core.score(logits, scored, temperature, top=max(top_counts, default=0))
    logprobs = scores.logprobs.clamp_(min=_LEAST)
    result = LogprobResult(token_logprobs=logprobs[:, 0].contiguous())
    if any(top_counts):
        # A row with too few possible tokens lists token 0, where SGLang lists any impossible ones.
        lists = scores.top_logprobs.clamp_(min=_LEAST), scores.top_ids.clamp_(min=0)
        result.top_logprobs_val, result.top_logprobs_idx = (
            [row[:count] for row, count in zip(rows, top_counts, strict=True)] for rows in lists
        )
    if any(ids is not None for ids in named):
        result.token_ids_logprobs_idx = named_ids
        result.token_ids_logprobs_val = [
            row[1 : 1 + len(ids)] for row, ids in zip(logprobs, named_ids, strict=True)
        ]
    return result
