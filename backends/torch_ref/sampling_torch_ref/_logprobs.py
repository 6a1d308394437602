"""Section 6: the chosen token's logprob and rank, and the best alternatives."""

import math

import torch
from torch import Tensor

from sampling_core import StepResult

from ._candidates import Candidates
from ._rows import Rows
from ._weights import fixed_weights, log_weights, real_total


def report_logprobs(
    result: StepResult[Tensor], places: Tensor, rows: Rows, source: Candidates, temperature: Tensor
) -> None:
    """Fill in the rows' `places` of `result`, whose tokens are drawn, from the softmax of `source`."""
    tokens = result.tokens[places, None]
    chosen = source.places_of(tokens)
    own = source.logits.gather(1, chosen)
    ahead = (source.logits > own) | ((source.logits == own) & (source.ids < tokens.int()))
    result.ranks[places] = ahead.sum(1, dtype=torch.int32) + 1

    source = source.collapse_infinite_rows()
    # Raw logits may be all -inf where the caller's own adjusted ones are not; this bound keeps NaN out.
    best = source.best.clamp(min=torch.finfo(torch.float32).min)
    log_total = real_total(fixed_weights(source.logits, best, temperature).sum(1, keepdim=True)).log()
    logprobs = log_weights(source.logits.gather(1, chosen), best, temperature) - log_total
    result.logprobs[places] = logprobs[:, 0]

    if longest := max(settings.logprobs or 0 for settings in rows.settings):
        top = source.ranked(longest).keep_first(
            rows.column(lambda settings: settings.logprobs or 0, torch.int64)
        )
        result.top_ids[places, : top.width] = top.ids.long().masked_fill(top.logits == -math.inf, -1)
        # Adding 0 turns -0.0 into 0.0, as a key does.
        result.top_logprobs[places, : top.width] = (
            log_weights(top.logits + 0.0, best, temperature) - log_total
        )
