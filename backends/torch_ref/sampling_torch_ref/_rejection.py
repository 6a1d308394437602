"""Clause 8.2: rejection sampling at one place of each row's chain."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from sampling_core import DraftProbs

from ._chunks import Chunks
from ._noise import gumbel_noise, uniform
from ._rows import Rows
from ._weights import GREEDY_BELOW, softmax

# No vocabulary reaches these ids, so their noise is apart from that which a draft was drawn with.
_ACCEPTANCE_ID = 2**20
_RESIDUAL_IDS = 2**21


class Judged(NamedTuple):
    """Each has an entry for each row."""

    tokens: Tensor
    """The accepted draft, or the token that replaces it. It is -1 where `step`'s token stands."""
    rejected: Tensor


def judge(p: Tensor, drafts: Tensor, probs: DraftProbs, rows: Rows, positions: list[int]) -> Judged:
    """`p` is float32 `[rows, vocab_size]`, and `drafts` has a token for each row."""
    q = _draft_distributions(probs, rows, p.shape[1])
    is_token = (drafts >= 0) & (drafts < p.shape[1])
    p_draft, q_draft = (each.gather(1, (drafts * is_token)[:, None])[:, 0] for each in (p, q))
    applies = is_token & ((q >= 0) & (q <= 1)).all(1) & (q_draft > 0) & (p.amax(1) > 0)

    ids = torch.arange(p.shape[1], dtype=torch.int32, device=p.device)[None]
    u = uniform(rows.seeds, positions, ids[:, :1] + _ACCEPTANCE_ID)[:, 0]
    # A quotient, because u times a tiny q could round to 0.
    is_accepted = u < p_draft / q_draft
    residual = torch.where(p > q, (p - q).log(), -math.inf)
    scores = residual + gumbel_noise(rows.seeds, positions, ids + _RESIDUAL_IDS)
    replacements = Chunks(scores).first_place()[:, 0]
    tokens = torch.where(is_accepted, drafts, torch.where((p > q).any(1), replacements, -1))
    return Judged(torch.where(applies, tokens, -1), applies & ~is_accepted)


def _draft_distributions(probs: DraftProbs, rows: Rows, vocab_size: int) -> Tensor:
    """Each row's q, with a NaN in those that have none."""
    entries, count = rows.slots if probs.by_slot else rows.index, len(probs.values)
    if not count:
        return torch.full((len(rows), vocab_size), math.nan, dtype=torch.float32, device=rows.device)
    has_q, entries = (entries < count)[:, None], entries.clamp(max=count - 1)
    q = probs.values.detach()[entries, :vocab_size].float()
    if probs.temperature is not None:
        temperatures = torch.as_tensor(probs.temperature, dtype=torch.float32, device=rows.device)
        temperature, best = temperatures.detach().expand(count)[entries, None], q.amax(1, keepdim=True)
        has_q &= best.isfinite() & temperature.isfinite() & (temperature >= GREEDY_BELOW)
        q = softmax(q, best, temperature)
    return torch.where(has_q, q, math.nan)
