"""Clause 6.5: the logprobs of given tokens, in logits that belong to no request."""

import math

import torch
from torch import Tensor

from sampling_core.backend import ScoreResult, Status

from ._bans import ban_zero_bits
from ._candidates import collapse_infinite_rows
from ._clean import clean
from ._weights import FIXED_POINT_ONE, GREEDY_BELOW, fixed_weights, log_weights


def score_rows(
    raw: Tensor, tokens: Tensor, temperature: Tensor, bitmask: Tensor | None, top: int
) -> ScoreResult[Tensor]:
    """`raw` is `[rows, vocab_size]`, `tokens` int64 `[rows, m]` and `temperature` float32 `[rows, 1]`."""
    logits, had_nan = clean(raw)
    if bitmask is not None:
        ban_zero_bits(logits, bitmask)
    logits = collapse_infinite_rows(logits)
    temperature = torch.where(temperature.isfinite() & (temperature >= GREEDY_BELOW), temperature, 1.0)
    best = logits.amax(1, keepdim=True)
    is_empty = best[:, 0] == -math.inf
    # These two limits keep NaN out of an empty row.
    best = best.clamp(min=torch.finfo(torch.float32).min)
    weights = fixed_weights(logits, best, temperature)
    total = (weights.sum(1, keepdim=True).float() / FIXED_POINT_ONE).clamp(min=1.0)

    # This sum is in integers too, so that it does not depend on the batch (4.5). No term is above 1 / e.
    surprises = -log_weights(logits, best, temperature).clamp(min=-40.0)
    mean_surprise = (
        (weights.float() * surprises).long().sum(1, keepdim=True).float() / FIXED_POINT_ONE / total
    )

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
        logprobs=log_weights(own, best, temperature) - total.log(),
        ranks=torch.where(own > -math.inf, places.gather(1, tokens) + 1, 0).int(),
        top_ids=torch.nn.functional.pad(ids[:, :top], spare).masked_fill(ranked == -math.inf, -1),
        top_logprobs=log_weights(ranked, best, temperature) - total.log(),
        entropy=(total.log() + mean_surprise)[:, 0],
        status=torch.where(is_empty, Status.EMPTY, torch.where(had_nan, Status.NAN, Status.OK)).int(),
    )
