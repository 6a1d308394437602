"""Finds each row's best places from the maxima of its chunks.

torch takes a maximum with vector instructions, but `argmax` and `topk` go through a row value by value.
"""

import math

import torch
from torch import Tensor

from ._keys import keys_of

CHUNK = 128


class Chunks:
    """Rows of float32 without NaN, cut into runs of neighbouring places.

    Places rank by their values, and equal ones by the lower place. Chunks rank as their best places do.
    """

    def __init__(self, values: Tensor) -> None:
        self._values = values
        if padding := -values.shape[1] % CHUNK:
            values = torch.nn.functional.pad(values, (0, padding), value=-math.inf)
        self._chunks = values.view(values.shape[0], values.shape[1] // CHUNK, CHUNK)
        self._maxima = self._chunks.amax(2)
        highest = self._maxima.max(1, keepdim=True)
        self.best, self._first_chunk = highest.values, highest.indices

    def first_place(self) -> Tensor:
        """The first-ranked place, as `[rows, 1]`."""
        return self._contents(self._first_chunk).argmax(1, keepdim=True).add_(self._first_chunk, alpha=CHUNK)

    def first_places(self, count: int) -> Tensor:
        """`[rows, count]`, in their ranking. `count` is at most the width."""
        if count >= self._maxima.shape[1]:
            return _first_places(self._values, count)
        # Each of the first `count` chunks has a place that ranks before all places of the remaining chunks.
        # They are put back in their order, so that equal values stay in theirs.
        chosen = _first_places(self._maxima, count).sort().values
        places = _first_places(self._contents(chosen), count)
        return chosen.gather(1, places // CHUNK) * CHUNK + places % CHUNK

    def _contents(self, chosen: Tensor) -> Tensor:
        """Each row's `chosen` chunks, end to end."""
        rows = torch.arange(len(chosen), device=chosen.device).unsqueeze(1)
        return chunks_at(self._chunks, rows, chosen).view(len(chosen), -1)


def chunks_at(chunks: Tensor, rows: Tensor, numbers: Tensor) -> Tensor:
    """`chunks[rows, numbers]` with one chunk to a line. Indexing would copy them value by value."""
    return chunks.flatten(0, 1).index_select(0, numbers.add(rows, alpha=chunks.shape[1]).flatten())


def _first_places(values: Tensor, count: int) -> Tensor:
    # torch.topk picks among equal values as it likes, but no two keys are equal.
    return keys_of(values, torch.arange(values.shape[1], device=values.device)).topk(count).indices
