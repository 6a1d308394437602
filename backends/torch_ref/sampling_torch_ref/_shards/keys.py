"""One row's tokens as a list of their keys."""

import math

import torch
from torch import Tensor

from .._keys import keys_of, logits_of

NO_KEY = -(2**63)


def row_keys(logits: Tensor, first_id: int) -> Tensor:
    """Those of neighbouring tokens."""
    return keys_of(logits, torch.arange(first_id, first_id + len(logits), device=logits.device))


def possible(keys: Tensor) -> Tensor:
    """The keys of tokens above -inf, along one axis. NO_KEY reads as a NaN, so it goes too."""
    return keys[logits_of(keys) > -math.inf]


def first_keys(keys: Tensor, count: int) -> Tensor:
    """Up to `count` possible keys, in their ranking."""
    keys = possible(keys)
    return keys.topk(min(count, len(keys))).values


def padded(keys: Tensor, length: int) -> Tensor:
    """Cut or filled up to this length."""
    return torch.cat([keys[:length], keys.new_full((max(length - len(keys), 0),), NO_KEY)])


def sum_before(keys: Tensor, amounts: Tensor, others: Tensor) -> Tensor:
    """For each of `others`, the sum of the `amounts` of those `keys` that rank before it."""
    ascending, order = others.sort()
    # A key's bin is the number of others that it ranks before.
    bins = amounts.new_zeros(len(others) + 1).index_add_(0, torch.searchsorted(ascending, keys), amounts)
    return torch.empty_like(others).scatter_(0, order, (amounts.sum() - bins.cumsum(0))[:-1])
