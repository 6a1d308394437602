"""Clause 6.5: the logprobs of given tokens, in logits that belong to no request."""

import math

import torch
from torch import Tensor

from sampling_core.backend import ScoreResult, Status

from ._candidates import Candidates
from ._weights import entropy_of, fixed_surprises, fixed_weights, log_weights, real_total


def score_rows(
    logits: Tensor, had_nan: list[bool], tokens: Tensor, temperature: Tensor, top: int
) -> ScoreResult[Tensor]:
    """`logits` are clean and masked, `tokens` int64 `[rows, m]` and `temperature` float32 `[rows, 1]`."""
    source = Candidates(logits).collapse_infinite_rows()
    logits, best = source.logits, source.best
    status = torch.tensor([Status.NAN if nan else Status.OK for nan in had_nan], device=logits.device)
    is_empty = best[:, 0] == -math.inf
    # This limit keeps NaN out of an empty row.
    best = best.clamp(min=torch.finfo(torch.float32).min)
    weights = fixed_weights(logits, best, temperature)
    total = weights.sum(1, keepdim=True)
    surprise = fixed_surprises(weights, log_weights(logits, best, temperature)).sum(1, keepdim=True)

    # A stable sort ranks equal logits by lower id. Adding 0 turns -0.0 into 0.0.
    ranked, ids = (logits + 0.0).sort(descending=True, stable=True)
    places = torch.empty_like(ids).scatter_(
        1, ids, torch.arange(ids.shape[1], device=ids.device).expand_as(ids)
    )
    is_token = (tokens >= 0) & (tokens < logits.shape[1])
    tokens = torch.where(is_token, tokens, 0)
    own = torch.where(is_token, logits.gather(1, tokens), -math.inf)
    spare = (0, max(top - ids.shape[1], 0))
    ranked = torch.nn.functional.pad(ranked[:, :top], spare, value=-math.inf)
    return ScoreResult(
        logprobs=log_weights(own, best, temperature) - real_total(total).log(),
        ranks=torch.where(own > -math.inf, places.gather(1, tokens) + 1, 0).int(),
        top_ids=torch.nn.functional.pad(ids[:, :top], spare).masked_fill(ranked == -math.inf, -1),
        top_logprobs=log_weights(ranked, best, temperature) - real_total(total).log(),
        entropy=entropy_of(total, surprise)[:, 0],
        status=torch.where(is_empty, Status.EMPTY, status).int(),
    )
