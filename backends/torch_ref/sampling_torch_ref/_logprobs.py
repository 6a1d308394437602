"""Section 6: the chosen token's logprob and rank, and the best alternatives."""

import math

import torch
from torch import Tensor

from sampling_core import StepResult

from ._candidates import Candidates
from ._rows import Rows
from ._weights import fixed_weights, log_weights, real_total


def report_logprobs(
    result: StepResult[Tensor], index: Tensor, rows: Rows, source: Candidates, temperature: Tensor
) -> None:
    """Fill in `result` at `index`, where the rows' tokens are drawn, from the softmax of `source`."""
    tokens = result.tokens[index, None]
    own_place = source.places_of(tokens)
    own = source.logits.gather(1, own_place)
    ahead = (source.logits > own) | ((source.logits == own) & (source.ids < tokens.int()))
    result.ranks[index] = ahead.sum(1, dtype=torch.int32) + 1

    source = source.collapse_infinite_rows()
    # Raw logits may be all -inf where the caller's own adjusted ones are not; this bound keeps NaN out.
    best = source.best.clamp(min=torch.finfo(torch.float32).min)
    log_total = real_total(fixed_weights(source.logits, best, temperature).sum(1, keepdim=True)).log()
    logprobs = log_weights(source.logits.gather(1, own_place), best, temperature) - log_total
    result.logprobs[index] = logprobs[:, 0]

    if any(counts := [settings.logprobs or 0 for settings in rows.settings]):
        top = source.ranked(counts)
        result.top_ids[index, : top.width] = top.ids.long().masked_fill(top.logits == -math.inf, -1)
        logits = top.logits + 0.0  # This turns -0.0 into 0.0, as a shard's key does.
        result.top_logprobs[index, : top.width] = log_weights(logits, best, temperature) - log_total
