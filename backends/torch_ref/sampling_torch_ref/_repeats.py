"""What clauses 2.7 and 2.8 share: the tokens that would repeat a piece of the window."""

from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from sampling_core import BackendConfig

from ._history import NO_TOKEN, Histories
from ._rows import Rows


class Repeats(NamedTuple):
    """One entry for each distinct token that would continue a repeat."""

    rows: Tensor
    ids: Tensor
    lengths: Tensor
    """The most of the window's last tokens that also stand directly before this one, up to `max_match`."""


def read_windows(rows: Rows, histories: Histories, sizes: list[int]) -> Tensor:
    """The windows as `[rows, width]`, oldest first. A shorter one has `NO_TOKEN` on its left."""
    filled = torch.minimum(torch.tensor(sizes, device=rows.device), histories.lengths(rows))
    width = int(filled.max())
    distances = torch.arange(width, 0, -1, device=rows.device)
    return histories.last_tokens(rows, width).masked_fill(distances > filled[:, None], NO_TOKEN)


def is_listed(windows: Tensor, bitsets: list[NDArray[np.int32] | None]) -> Tensor:
    """Which tokens of the windows have a 1 in their row's bitset."""
    listed = torch.zeros_like(windows, dtype=torch.bool)
    for row, bitset in enumerate(bitsets):
        if bitset is not None:
            ids = windows[row].clamp(min=0)
            listed[row] = (torch.tensor(bitset, device=windows.device)[ids // 32] >> ids % 32) & 1
    return listed


def find_repeats(windows: Tensor, shortest: list[int], spared: Tensor | None = None) -> Repeats:
    """The repeats of at least their row's `shortest` length. No `spared` place continues one."""
    lengths = _match_lengths(windows)
    counts = (lengths >= lengths.new_tensor(shortest)[:, None]) & (windows != NO_TOKEN)
    rows, places = (counts if spared is None else counts & ~spared).nonzero(as_tuple=True)
    # A token may stand at several places, and the longest repeat is the one that holds.
    size = BackendConfig.max_vocab_size
    pairs, pair_of_place = torch.unique(rows * size + windows[rows, places], return_inverse=True)
    longest = torch.zeros_like(pairs).scatter_reduce_(0, pair_of_place, lengths[rows, places], "amax")
    return Repeats(pairs // size, pairs % size, longest)


def _match_lengths(windows: Tensor) -> Tensor:
    """For each place, how many tokens directly before it are the same as the window's last ones."""
    lengths = torch.zeros_like(windows, dtype=torch.int64)
    matching = torch.ones_like(windows, dtype=torch.bool)
    for back in range(1, min(BackendConfig.max_match + 1, windows.shape[1])):
        wanted = windows[:, -back, None]
        matching[:, back - 1] = False  # The window begins here.
        matching[:, back:] &= (windows[:, :-back] == wanted) & (wanted != NO_TOKEN)
        if not matching.any():
            break
        lengths += matching
    return lengths
