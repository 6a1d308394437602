"""Clause 6.5 for one row."""

import math

import torch
from torch import Tensor

from sampling_core.backend import ScoreResult, Status

from .._keys import logits_of
from .._weights import entropy_of, fixed_surprises
from .keys import NO_KEY, first_keys, padded, possible, row_keys, sum_before
from .lockstep import Talk, exchange
from .softmax import Softmax


def score_row(
    logits: Tensor, first_id: int, had_nan: bool, tokens: Tensor, temperature: Tensor, top: int
) -> Talk[ScoreResult[Tensor]]:
    """`logits` are this shard's, after the bitmask. The result has one row."""
    keys, columns = row_keys(logits, first_id), tokens - first_id
    is_own = (tokens >= first_id) & (columns < len(keys))
    nans, scored, tops = yield from exchange(
        keys.new_tensor([had_nan]),
        torch.where(is_own, keys[torch.where(is_own, columns, 0)], NO_KEY),
        padded(first_keys(keys, max(top, 1)), max(top, 1)),
    )
    keys, scored, softmax = possible(keys), scored.amax(0), Softmax(first_keys(tops, 1), temperature)
    weights = softmax.weights(keys)
    parts = yield from exchange(
        weights.sum()[None],
        fixed_surprises(weights, softmax.log_weights(keys)).sum()[None],
        sum_before(keys, torch.ones_like(keys), scored),
    )
    total, surprise, counts_before = (part.sum(0) for part in parts)
    is_possible = (logits_of(scored) > -math.inf) & (softmax.logits(scored) > -math.inf)
    top_ids, top_logprobs = softmax.top_list(tops, top, total)
    status = Status.EMPTY if not len(softmax.first) else Status.NAN if nans.any() else Status.OK
    return ScoreResult(
        logprobs=torch.where(is_possible, softmax.logprobs(scored, total), -math.inf)[None],
        ranks=torch.where(is_possible, counts_before + 1, 0).int()[None],
        top_ids=top_ids[None],
        top_logprobs=top_logprobs[None],
        entropy=entropy_of(total, surprise),
        status=keys.new_tensor([status], dtype=torch.int32),
    )
