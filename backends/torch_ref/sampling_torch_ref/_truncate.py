"""Section 3: min-p, top-k and top-p. Each narrows the candidates, so that the next has less to do."""

import math
from collections.abc import Hashable

import torch
from torch import Tensor

from sampling_core import Conventions, Settings

from ._candidates import Candidates
from ._rows import Rows
from ._weights import fixed_weights, log_weights, top_p_limit

# The bins reach down to a log-weight of -32, below which every fixed weight is 0.
_BINS, _BINS_A_NAT = 512, 16


def filters_of(settings: Settings) -> Hashable:
    """Equal for rows that can be truncated together: the same filters, and k within a factor of two."""
    return settings.top_k.bit_length(), settings.min_p > 0, settings.top_p_cut < 1


def truncate(whole: Candidates, rows: Rows, conventions: Conventions) -> Candidates:
    """The kept tokens of rows that agree in `filters_of`, and whose best logits are finite."""
    shared, kept, best = rows.settings[0], whole, whole.best
    # Both top-k and min-p keep the head of one ranking, so it does not matter which comes first.
    if shared.top_k:
        kept = kept.ranked([settings.top_k for settings in rows.settings])
    elif kept.logits.amin() == -math.inf:  # Bans may have left few tokens.
        kept = kept.keep(kept.logits > -math.inf)
    if shared.min_p > 0 and not conventions.min_p_after_top_p:
        kept = _min_p(kept, rows, best)
    if shared.top_p_cut < 1:
        kept = _top_p(kept, rows, best)
    if shared.min_p > 0 and conventions.min_p_after_top_p:
        kept = _min_p(kept, rows, best)
    return kept


def _min_p(kept: Candidates, rows: Rows, best: Tensor) -> Candidates:
    temperature = rows.column(lambda settings: settings.temperature)
    floor = rows.column(lambda settings: math.log(settings.min_p))
    return kept.keep(log_weights(kept.logits, best, temperature) >= floor)


def _top_p(kept: Candidates, rows: Rows, best: Tensor) -> Candidates:
    temperature = rows.column(lambda settings: settings.temperature)
    weights = fixed_weights(kept.logits, best, temperature)
    total = weights.sum(1, keepdim=True)
    threshold = top_p_limit(total, rows.column(lambda settings: settings.top_p_cut))

    if not rows.settings[0].top_k:  # Top-k leaves its tokens ranked.
        is_near = _near_nucleus(log_weights(kept.logits, best, temperature), weights, threshold)
        kept = kept.keep(is_near).ranked(is_near.sum(1, dtype=torch.int32).tolist())
        weights = fixed_weights(kept.logits, best, temperature)

    weight_before = weights.cumsum(1) - weights
    return kept.keep(weight_before < threshold)


def _near_nucleus(logarithms: Tensor, weights: Tensor, threshold: Tensor) -> Tensor:
    """Flags all that top-p keeps and few more, from a histogram, so that only those have to be sorted."""
    bins = logarithms.mul_(-_BINS_A_NAT).clamp_(max=_BINS - 1).long()
    in_bins = weights.new_zeros((len(weights), _BINS)).scatter_add_(1, bins, weights)
    # A bin's tokens rank after those of every earlier bin, so none past the threshold's bin is kept.
    return bins <= (in_bins.cumsum(1) < threshold).sum(1, keepdim=True)
