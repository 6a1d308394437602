"""The host's view of a batch, which decides the rows that each operation has to touch."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from sampling_core import Settings


@dataclass(frozen=True, eq=False)
class LiveRequest:
    """What the host knows of the request in a slot. All that a step changes is in `Histories`."""

    slot: int
    seed: int
    settings: Settings

    @cached_property
    def bad_words(self) -> NDArray[np.int32]:
        """A line for each token of each word: the word's number, how many tokens follow in it, and the id."""
        lines = [
            (number, distance, token)
            for number, word in enumerate(self.settings.bad_words)
            for distance, token in enumerate(reversed(word))
        ]
        return np.array(lines, dtype=np.int32)


@dataclass(frozen=True, eq=False)
class Rows:
    """Some rows of a tensor, none of them idle, and their requests.

    A subset from `where` or `groups` numbers its rows within this set. So it indexes the tensor that this
    set's `take` returned, and not the original one.
    """

    places: Sequence[int]
    """The indices of the rows in the tensor, in ascending order."""
    requests: Sequence[LiveRequest]
    device: torch.device

    def __len__(self) -> int:
        return len(self.places)

    @cached_property
    def settings(self) -> list[Settings]:
        return [request.settings for request in self.requests]

    @property
    def seeds(self) -> list[int]:
        return [request.seed for request in self.requests]

    @cached_property
    def index(self) -> Tensor:
        """`places`, on the device."""
        return self.integers(self.places)

    @cached_property
    def slots(self) -> Tensor:
        return self.integers([request.slot for request in self.requests])

    def take(self, tensor: Tensor) -> Tensor:
        """These rows of `tensor`, for reading only: consecutive ones come as a view."""
        if len(self.places) == tensor.shape[0]:
            return tensor
        first, last = self.places[0], self.places[-1]
        if last - first + 1 == len(self):
            return tensor[first : last + 1]
        return tensor.index_select(0, self.index)

    def integers(self, values: Sequence[int] | Sequence[Sequence[int]]) -> Tensor:
        return torch.tensor(values, dtype=torch.int64, device=self.device)

    def column(self, value: Callable[[Settings], float], dtype: torch.dtype = torch.float32) -> Tensor:
        """One number for each row, as `[rows, 1]`."""
        return torch.tensor([value(each) for each in self.settings], dtype=dtype, device=self.device).view(
            -1, 1
        )

    def joined(self, arrays: Sequence[NDArray[Any]]) -> Tensor:
        """One array for each row, end to end on the device."""
        return torch.from_numpy(np.concatenate(arrays)).to(self.device)

    def owners(self, arrays: Sequence[NDArray[Any]]) -> Tensor:
        """For each entry of `joined(arrays)`, which of these rows it came from."""
        return torch.from_numpy(np.repeat(np.arange(len(self)), list(map(len, arrays)))).to(self.device)

    def where(self, wanted: Callable[[Settings], object]) -> Rows:
        return self._subset([place for place, each in enumerate(self.settings) if wanted(each)])

    def groups(self, keys: Iterable[Hashable | None]) -> list[Rows]:
        """The subsets that share a key, given one key for each row. None leaves a row out."""
        places = defaultdict(list)
        for place, key in enumerate(keys):
            if key is not None:
                places[key].append(place)
        return [self._subset(group) for group in places.values()]

    def slices(self, size: int) -> list[Rows]:
        """The same rows of the same tensor, at most `size` at a time."""
        if 0 < len(self) <= size:
            return [self]
        return [
            Rows(self.places[start : start + size], self.requests[start : start + size], self.device)
            for start in range(0, len(self), size)
        ]

    @cached_property
    def _all(self) -> Rows:
        return Rows(range(len(self)), self.requests, self.device)

    @cached_property
    def _none(self) -> Rows:
        return Rows([], [], self.device)

    def _subset(self, places: list[int]) -> Rows:
        # The two common subsets are kept, so that later steps find their tensors made.
        if len(places) in (0, len(self.places)):
            return self._all if places else self._none
        return Rows(places, [self.requests[place] for place in places], self.device)
