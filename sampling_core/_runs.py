"""Where each request's run stands among the rows of logits, for the default verification (section 8)."""

from __future__ import annotations

from abc import ABC, abstractmethod
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from ._drafts import Drafts

if TYPE_CHECKING:
    from ._backend import Backend


class Runs(ABC):
    """All runs move together. One that has ended stands at some row of logits, whose draw nobody uses."""

    has_logits: Tensor
    """False for a request that is idle for want of them."""

    @abstractmethod
    def here(self, tensor: Any) -> Any:
        """One row for each request, from the logits, the bitmask or the positions."""

    @abstractmethod
    def next_drafts(self) -> Tensor:
        """In a chain, the token that each run must draw in order to go on, or -1 at its end."""

    @abstractmethod
    def move_on(self, tokens: Tensor) -> Tensor:
        """Move to the rows that these tokens lead to. Returns which runs have one."""


class EvenChains(Runs):
    """The runs of `verify`, whose tensors have an axis for the places."""

    def __init__(self, backend: Backend[Any], drafts: Drafts) -> None:
        self._backend, self._place = backend, 0
        self._drafts = torch.nn.functional.pad(backend.to_torch(drafts.tokens).long(), (0, 1), value=-1)
        self.has_logits = self._drafts.new_ones(len(self._drafts), dtype=torch.bool)

    def here(self, tensor: Any) -> Any:
        return self._backend.select_position(tensor, self._place)

    def next_drafts(self) -> Tensor:
        return self._drafts[:, self._place]

    def move_on(self, tokens: Tensor) -> Tensor:
        self._place += 1
        return tokens == self._drafts[:, self._place - 1]


class PackedChains(Runs):
    def __init__(self, backend: Backend[Any], drafts: Drafts) -> None:
        self._backend, self._inputs = backend, backend.to_torch(drafts.tokens).long()
        offsets = backend.to_torch(drafts.offsets).long()
        starts, ends = offsets[:-1], offsets[1:]
        self.has_logits = (starts >= 0) & (starts < ends) & (ends <= len(self._inputs))
        self._starts, self._ends = starts * self.has_logits, ends * self.has_logits
        self.rows = self._starts
        """The row of logits at which each run stands."""

    def here(self, tensor: Any, ahead: int = 0) -> Any:
        whole = self._backend.to_torch(tensor)
        return self._backend.from_torch(_rows_of(whole, self.rows + ahead))

    def next_drafts(self) -> Tensor:
        return torch.where(self.rows + 1 < self._ends, _rows_of(self._inputs, self.rows + 1), -1)

    def move_on(self, tokens: Tensor) -> Tensor:
        is_accepted = tokens == self.next_drafts()
        self.rows = self.rows + 1
        return is_accepted


class Trees(PackedChains):
    def __init__(self, backend: Backend[Any], drafts: Drafts) -> None:
        super().__init__(backend, drafts)
        furthest_ends = self._ends.cummax(0).values
        self.has_logits[1:] &= self._starts[1:] >= furthest_ends[:-1]
        # No two trees share a row, so a row can only belong to the first request that ends after it.
        self._all_rows = rows = torch.arange(len(self._inputs), device=self._inputs.device)
        self._owners = torch.searchsorted(furthest_ends, rows, right=True)
        starts, parents = _rows_of(self._starts, self._owners), backend.to_torch(drafts.parents).long()
        is_owned = (self._owners < len(self.rows)) & _rows_of(self.has_logits, self._owners)
        is_child = is_owned & (parents >= 0) & (parents < rows - starts)
        self._parent_rows = torch.where(is_child, starts + parents, -1)

    def move_on(self, tokens: Tensor) -> Tensor:
        total, owners = len(self._inputs), self._owners
        leads_here = (self._parent_rows == _rows_of(self.rows, owners)) & (
            self._inputs == _rows_of(tokens, owners)
        )
        # The spare entry takes the rows that no request owns.
        children = self.rows.new_full((len(self.rows) + 1,), total)
        children.scatter_reduce_(0, owners, torch.where(leads_here, self._all_rows, total), "amin")
        self.rows = children[:-1]
        return self.rows < total


def _rows_of(tensor: Tensor, rows: Tensor) -> Tensor:
    """`tensor[rows]`. Anything will do for a row past the end, even if the tensor has no rows at all."""
    if not len(tensor):
        return tensor.new_zeros(*rows.shape, *tensor.shape[1:])
    return tensor[rows.clamp(max=len(tensor) - 1)]
