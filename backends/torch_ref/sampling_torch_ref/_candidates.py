"""The tokens that no filter has dropped yet, and their ranking (section 3)."""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from ._chunks import CHUNK, Chunks


@dataclass(frozen=True)
class Candidates:
    """Each row's tokens. Equal logits stand in order of id, so that the first of them ranks first.

    A place is a column of these tensors, and one whose logit is -inf holds no token. The width depends on the
    other rows of the batch, so no result may depend on it.
    """

    logits: Tensor
    """float32 `[rows, width]`, without NaN."""
    moved_ids: Tensor | None = None
    """int32 `[rows, width]`. There are none while each token of the vocabulary is in the place of its id."""

    @property
    def width(self) -> int:
        return self.logits.shape[1]

    @property
    def ids(self) -> Tensor:
        """int32 `[rows, width]`, or `[1, width]` if the rows share them."""
        if self.moved_ids is None:
            return torch.arange(self.width, dtype=torch.int32, device=self.logits.device)[None]
        return self.moved_ids

    @property
    def best(self) -> Tensor:
        """Each row's highest logit, as `[rows, 1]`."""
        return self._chunks.best

    def first_id(self) -> Tensor:
        """Each row's first-ranked token, as int64 `[rows, 1]`."""
        return self._ids_at(self._chunks.first_place()).long()

    def places_of(self, tokens: Tensor) -> Tensor:
        """Where each row holds its one of `tokens`, as `[rows, 1]`."""
        if self.moved_ids is None:
            return tokens
        return torch.where(self.moved_ids == tokens, self.logits, -math.inf).argmax(1, keepdim=True)

    def ranked(self, counts: list[int]) -> Candidates:
        """Each row's first `counts` tokens, in their ranking. Not all counts are 0."""
        width = min(max(counts), self.width)
        places = self._chunks.first_places(width)
        logits = self.logits.gather(1, places)
        if min(counts) < width:
            is_past = torch.arange(width, device=places.device) >= places.new_tensor(counts)[:, None]
            logits.masked_fill_(is_past, -math.inf)
        return Candidates(logits, self._ids_at(places).int())

    def keep(self, wanted: Tensor) -> Candidates:
        """Drop all but the `wanted` places, and close the gaps if that at least halves the width."""
        if self.width > CHUNK:  # Closing the gaps of a narrower row costs more than it saves.
            counts = wanted.sum(1, dtype=torch.int32)
            if 2 * (width := max(int(counts.max()), 1)) <= self.width:
                return self._packed(wanted, counts, width)
        return Candidates(torch.where(wanted, self.logits, -math.inf), self.moved_ids)

    def collapse_infinite_rows(self) -> Candidates:
        """Where a row's best logit is +inf, give its first-ranked token all the probability (4.1, 6.4)."""
        if [math.inf] not in self.best.tolist():
            return self
        certain = torch.full_like(self.logits, -math.inf).scatter_(1, self._chunks.first_place(), 0.0)
        return Candidates(torch.where(self.best == math.inf, certain, self.logits), self.moved_ids)

    @cached_property
    def _chunks(self) -> Chunks:
        return Chunks(self.logits)

    def _ids_at(self, places: Tensor) -> Tensor:
        return places if self.moved_ids is None else self.moved_ids.gather(1, places)

    def _packed(self, wanted: Tensor, counts: Tensor, width: int) -> Candidates:
        rows, old = wanted.nonzero(as_tuple=True)
        new = torch.arange(len(rows), device=rows.device) - (counts.cumsum(0) - counts)[rows]
        logits = self.logits.new_full((len(counts), width), -math.inf)
        ids = counts.new_zeros((len(counts), width))
        logits[rows, new] = self.logits[rows, old]
        ids[rows, new] = old.int() if self.moved_ids is None else self.moved_ids[rows, old]
        return Candidates(logits, ids)
