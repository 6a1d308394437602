"""Finds where top-k or top-p ends, in histograms over the bits of the logits."""

from typing import NamedTuple

import torch
from torch import Tensor

from sampling_core.backend import Exchanges

from .lockstep import Talk, exchange

_BINS = 2**Exchanges.cut_bits


class Cut(NamedTuple):
    kept: Tensor
    """This shard's keys."""
    above: int
    """The amount of all shards' tokens whose logit is above the last kept one."""
    ties: int
    """The amount of those that have this logit, kept or not."""
    last: Tensor
    """A key with that logit, as `[1]`."""


def find_cut(keys: Tensor, amounts: Tensor, target: int, rank: int) -> Talk[Cut]:
    """A token is kept while the amount before it is under `target`. `keys` are in the order of their ids."""
    orders, found, above = (keys >> 32) + 2**31, 0, 0
    for rounds_left in reversed(range(Exchanges.cut_rounds)):
        leading = orders >> rounds_left * Exchanges.cut_bits
        inside = leading // _BINS == found
        (bins,) = yield from exchange(
            keys.new_zeros(_BINS).index_add_(0, leading[inside] % _BINS, amounts[inside])
        )
        from_bin_up = above + bins.sum(0).flip(0).cumsum(0).flip(0)
        # If all tokens together fall short of the target, this ends below the lowest of them.
        digit = max(int((from_bin_up >= target).sum()) - 1, 0)
        ties = bins[:, digit]
        found, above = found * _BINS + digit, int(from_bin_up[digit] - ties.sum())
    own_ties = torch.where(orders == found, amounts, 0)
    before = above + ties[:rank].sum() + own_ties.cumsum(0) - own_ties
    is_kept = (orders > found) | ((orders == found) & (before < target))
    return Cut(keys[is_kept], above, int(ties.sum()), keys.new_tensor([found - 2**31 << 32]))
