"""The tokens with which a reasoning model opens and closes a thought (2.10)."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

import numpy as np
from numpy.typing import NDArray

from ._errors import invalid
from ._requests import checks


@dataclass(frozen=True, init=False)
class ThinkingMarkers:
    """A sampler's `thinking`. Each marker is 1 to 64 token ids.

    `forced_end` is what a request emits once its budget is spent. It defaults to `end`, and must end with it.
    """

    max_length: ClassVar[int] = 64

    start: tuple[int, ...]
    end: tuple[int, ...]
    forced_end: tuple[int, ...]

    def __init__(
        self, start: Sequence[int], end: Sequence[int], forced_end: Sequence[int] | None = None
    ) -> None:
        object.__setattr__(self, "start", self._checked("start", start))
        object.__setattr__(self, "end", self._checked("end", end))
        forced = self.end if forced_end is None else self._checked("forced_end", forced_end)
        if forced[-len(self.end) :] != self.end:
            raise invalid("forced_end", forced_end, f"token ids that end with end, which is {list(self.end)}")
        object.__setattr__(self, "forced_end", forced)

    def _checked(self, name: str, value: object) -> tuple[int, ...]:
        accepted = f"a list of 1 to {self.max_length} token ids, as the tokenizer gives them"
        tokens = checks.token_tuple(name, checks.ordered_items(name, value, accepted))
        if not 1 <= len(tokens) <= self.max_length:
            raise invalid(name, value, accepted)
        return tokens


def thought_start(history: NDArray[np.int32], markers: ThinkingMarkers) -> int:
    """The length of `history` up to and with the `start` of the thought that is open at its end, or -1."""
    start, end = (_end_of_last(history, marker) for marker in (markers.start, markers.end))
    return start if start > end else -1


def _end_of_last(history: NDArray[np.int32], marker: tuple[int, ...]) -> int:
    ends = np.flatnonzero(history[len(marker) - 1 :] == marker[-1]) + len(marker)
    for distance in range(2, len(marker) + 1):
        ends = ends[history[ends - distance] == marker[-distance]]
    return int(ends[-1]) if len(ends) else -1
