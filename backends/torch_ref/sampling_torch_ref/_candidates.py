"""The tokens that no filter has dropped yet, and their ranking (section 3)."""

from __future__ import annotations

import math
from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True)
class Candidates:
    """Each row's tokens in order of id, so that the first of equal logits is the one that ranks first.

    A place is a column of these tensors, and one whose logit is -inf holds no token. The width depends on the
    other rows of the batch, so no result may depend on it.
    """

    logits: Tensor
    """float32 `[rows, width]`, without NaN."""
    ids: Tensor
    """int32 `[rows, width]`, or `[1, width]` if the rows share them."""

    @classmethod
    def whole_vocabulary(cls, logits: Tensor) -> Candidates:
        return cls(logits, torch.arange(logits.shape[1], dtype=torch.int32, device=logits.device)[None])

    @property
    def width(self) -> int:
        return self.logits.shape[1]

    def ids_at(self, places: Tensor) -> Tensor:
        return self.ids.expand_as(self.logits).gather(1, places).long()

    def keep(self, wanted: Tensor) -> Candidates:
        """Drop all but the `wanted` places, and close the gaps if that at least halves the width."""
        counts = wanted.sum(1, dtype=torch.int32)
        width = max(int(counts.max()), 1)
        if 2 * width > self.width:
            return Candidates(torch.where(wanted, self.logits, -math.inf), self.ids)
        rows, old = wanted.nonzero(as_tuple=True)
        new = torch.arange(len(rows), device=rows.device) - (counts.cumsum(0) - counts)[rows]
        logits = self.logits.new_full((len(counts), width), -math.inf)
        ids = self.ids.new_zeros((len(counts), width))
        logits[rows, new] = self.logits[rows, old]
        ids[rows, new] = self.ids.expand_as(self.logits)[rows, old]
        return Candidates(logits, ids)

    def keep_best(self, counts: Tensor) -> Candidates:
        """Keep each row's `counts` best tokens, without a full sort. `counts` is `[rows, 1]`, not all 0."""
        counts = counts.clamp(max=self.width)
        return self.keep_leading(self.logits.topk(int(counts.max())).values, counts)

    def keep_leading(self, descending: Tensor, counts: Tensor) -> Candidates:
        """Keep each row's `counts` best tokens. `descending` has at least that many of its highest logits.

        The sort gives only the last logit to keep, because `torch.topk` picks among equal logits as it likes.
        The tokens that tie with that logit are then kept in order of id, until the count is reached.
        """
        last = descending.gather(1, (counts - 1).clamp(min=0))
        room_for_ties = (counts - (descending > last).sum(1, keepdim=True)).int()
        tied = self.logits == last
        tied &= tied.cumsum(1, dtype=torch.int32) <= room_for_ties
        return self.keep((self.logits > last) | tied)


def first_best(values: Tensor) -> Tensor:
    """The place of each row's highest value, the first of equal ones, as `[rows, 1]`."""
    return values.max(1, keepdim=True).indices  # Quicker on a CPU than argmax.


def collapse_infinite_rows(logits: Tensor) -> Tensor:
    """Where a row's best logit is +inf, give its first-ranked token all the probability (4.1, 6.4)."""
    infinite = logits.amax(1, keepdim=True) == math.inf
    if not infinite.any():
        return logits
    certain = torch.full_like(logits, -math.inf).scatter_(1, first_best(logits), 0.0)
    return torch.where(infinite, certain, logits)
