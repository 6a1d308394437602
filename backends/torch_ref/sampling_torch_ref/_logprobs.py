"""Section 6: the chosen token's logprob and rank, and the best alternatives."""

import math

import torch
from torch import Tensor

from sampling_core import StepResult

from ._candidates import Candidates, collapse_infinite_rows
from ._rows import Rows
from ._weights import fixed_weights, log_weights, real_total


def report_logprobs(result: StepResult[Tensor], rows: Rows, source: Candidates, temperature: Tensor) -> None:
    """Fill in these rows of `result`, whose tokens are drawn, from the softmax of `source`."""
    tokens = rows.take(result.tokens)[:, None].int()
    result.ranks[rows.index] = _ranks(source, tokens)

    source = Candidates(collapse_infinite_rows(source.logits), source.ids)
    # Raw logits may be all -inf where the caller's own adjusted ones are not; this bound keeps NaN out.
    best = source.logits.amax(1, keepdim=True).clamp(min=torch.finfo(torch.float32).min)
    total = fixed_weights(source.logits, best, temperature).sum(1, keepdim=True)
    log_total = real_total(total).log()
    result.logprobs[rows.index] = (log_weights(_logit_of(source, tokens), best, temperature) - log_total)[
        :, 0
    ]

    if any(settings.logprobs for settings in rows.settings):
        top = source.keep_best(rows.column(lambda settings: settings.logprobs or 0, torch.int64))
        # Adding 0 turns -0.0 into 0.0, which a radix sort might tell apart.
        logits, places = (top.logits + 0.0).sort(descending=True, stable=True)
        listed = min(top.width, result.top_ids.shape[1])
        logits, places = logits[:, :listed], places[:, :listed]
        result.top_ids[rows.index, :listed] = top.ids_at(places).masked_fill(logits == -math.inf, -1)
        result.top_logprobs[rows.index, :listed] = log_weights(logits, best, temperature) - log_total


def _logit_of(source: Candidates, tokens: Tensor) -> Tensor:
    return torch.where(source.ids == tokens, source.logits, -math.inf).amax(1, keepdim=True)


def _ranks(source: Candidates, tokens: Tensor) -> Tensor:
    own = _logit_of(source, tokens)
    ahead = (source.logits > own) | ((source.logits == own) & (source.ids < tokens))
    return ahead.sum(1, dtype=torch.int32) + 1
