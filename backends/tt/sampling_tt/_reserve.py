"""Tensors that are set aside before any trace exists, for later calls to use again and again.

A trace writes to addresses that were free when it ended, so a tensor that is allocated later is never safe.
"""

import contextlib
import sys
from collections import defaultdict
from collections.abc import Iterator

from ._chips import Chips, Tensor, TensorSpec


class Reserve:
    def __init__(self, chips: Chips) -> None:
        self._chips = chips
        self._tensors: defaultdict[tuple[TensorSpec, bool], list[Tensor]] = defaultdict(list)
        self._is_filling = False

    @contextlib.contextmanager
    def filling(self) -> Iterator[None]:
        """Whatever is allocated meanwhile stays in the reserve."""
        self._is_filling = True
        try:
            yield
        finally:
            self._is_filling = False

    def empty(self, spec: TensorSpec, is_result: bool = False) -> Tensor:
        """A tensor of the reserve that nobody else holds, or else a new one.

        Results are kept apart, since a caller's trace goes on writing to the others without holding them.
        """
        own = self._tensors.get((spec, is_result), [])
        for place in range(len(own)):
            # The list and this call's argument are the two references that a free tensor has.
            if sys.getrefcount(own[place]) == 2 and self._chips.is_allocated(own[place]):
                return own[place]
        tensor = self._chips.empty(spec)
        if self._is_filling:
            self._tensors[spec, is_result].append(tensor)
        return tensor

    def shares(self, tensor: Tensor) -> bool:
        """Whether all calls and traces take turns with it. If a trace held it, the next would allocate."""
        lists = (own for (_, is_result), own in self._tensors.items() if not is_result)
        return any(tensor is each for own in lists for each in own)

    def clear(self) -> None:
        self._tensors.clear()
