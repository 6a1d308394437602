"""Tells the kernels where a call's tensors lie, so that they can read one position of them without a copy."""

import math
from typing import NamedTuple

from ._chips import Chips, Tensor
from ._geometry import round_up
from ._layout import TILE, Buffer, Indexing, Numbers, Tiles, Words


class Position(NamedTuple):
    """Stands for one position of `verify` in a tensor: `tensor[:, place]`, or the runs' packed rows."""

    tensor: Tensor
    place: int
    is_packed: bool = False


View = Tensor
"""A tensor, or a `Position` in one."""


class Views:
    def __init__(self, chips: Chips) -> None:
        self._chips = chips

    def shape(self, view: View) -> tuple[int, ...]:
        return self._chips.spec_of("a tensor", tensor_of(view)).shape

    def dtype(self, view: View) -> str:
        return self._chips.spec_of("a tensor", tensor_of(view)).dtype

    def buffer(self, view: View) -> Buffer:
        return Buffer() if tensor_of(view) is None else self._chips.buffer(tensor_of(view))

    def tiles(self, logits: View) -> Tiles:
        if logits is None:
            return Tiles()
        *_, lines, width = self.shape(logits)
        # With three axes, each row's positions are padded to whole tiles.
        return Tiles(self.buffer(logits), math.ceil(width / TILE), _indexing(logits, round_up(lines, TILE)))

    def words(self, bitmask: View) -> Words:
        if tensor_of(bitmask) is None:
            return Words()
        *_, lines, words = self.shape(bitmask)
        return Words(self.buffer(bitmask), words, _indexing(bitmask, lines))

    def numbers(self, view: View, has_page_per_row: bool = False) -> Numbers:
        has_page_per_row |= isinstance(view, Position) and not view.is_packed
        return Numbers(self.buffer(view), has_page_per_row, _indexing(view, 1))


def tensor_of(view: View) -> Tensor:
    return view.tensor if isinstance(view, Position) else view


def _indexing(view: View, positions: int) -> Indexing:
    if not isinstance(view, Position):
        return Indexing()
    return Indexing(is_packed=True) if view.is_packed else Indexing(positions, view.place)
