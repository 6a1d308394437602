"""Section 7: the requests' histories, which are all the state that lives on the device."""

from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from sampling_core import BackendConfig, History

_RING = BackendConfig.tail_length

# A token's mark holds both facts in one int32: its count in the output, above a bit for the prompt.
_IN_PROMPT = 1
_PER_OUTPUT = 2


class Seen(NamedTuple):
    """One entry for each distinct token in some histories."""

    rows: Tensor
    ids: Tensor
    counts: Tensor
    """In the output; 0 for a token that only the prompt holds."""


class Histories:
    """One history for each slot. A slot holds rubbish until `admit` fills it."""

    def __init__(self, config: BackendConfig, device: torch.device) -> None:
        slots = config.max_requests
        self._marks = torch.empty((slots, config.vocab_size), dtype=torch.int32, device=device)
        self._tails = torch.empty((slots, _RING), dtype=torch.int32, device=device)
        self._prompt_lengths = torch.empty(slots, dtype=torch.int64, device=device)
        self._output_lengths = torch.empty(slots, dtype=torch.int64, device=device)

    def admit(self, slot: int, history: History) -> None:
        """Replace all that the slot held."""
        marks = self._marks[slot].zero_()
        marks[self._upload(history.prompt_ids)] = _IN_PROMPT
        marks[self._upload(history.output_ids)] += self._upload(history.output_counts) * _PER_OUTPUT
        tail = np.full(_RING, -1, dtype=np.int32)
        tail[np.arange(history.output_length - len(history.tail), history.output_length) % _RING] = (
            history.tail
        )
        self._tails[slot] = self._upload(tail)
        self._prompt_lengths[slot] = history.prompt_length
        self._output_lengths[slot] = history.output_length

    def append(self, slots: Tensor, tokens: Tensor, wanted: Tensor) -> None:
        """Append the `wanted` ones among `tokens`; both are `[rows, m]`."""
        positions = self._output_lengths[slots, None] + wanted.cumsum(1) - 1
        lengths = self._output_lengths[slots] + wanted.sum(1)
        # Writes to one place of the ring would race, so only the last of them is made.
        rows, columns = (wanted & (positions >= lengths[:, None] - _RING)).nonzero(as_tuple=True)
        self._count(slots, tokens, wanted, _PER_OUTPUT)
        self._tails[slots[rows], positions[rows, columns] % _RING] = tokens[rows, columns].int()
        self._output_lengths[slots] = lengths

    def undo(self, slots: Tensor, tokens: Tensor, wanted: Tensor) -> None:
        """Take back the last `append`. The ring is long enough to hold the earlier tail still."""
        self._count(slots, tokens, wanted, -_PER_OUTPUT)
        self._output_lengths[slots] -= wanted.sum(1)

    def seen(self, slots: Tensor) -> Seen:
        marks = self._marks.index_select(0, slots)
        rows, ids = marks.nonzero(as_tuple=True)
        return Seen(rows, ids, marks[rows, ids] // _PER_OUTPUT)

    def output_lengths(self, slots: Tensor) -> Tensor:
        return self._output_lengths[slots]

    def positions(self, slots: Tensor) -> Tensor:
        """4.4, before the modulo."""
        return self._prompt_lengths[slots] + self._output_lengths[slots] - 1

    def last_tokens(self, slots: Tensor, count: int) -> Tensor:
        """The outputs' ends as `[rows, count]`, filled with -1 on the left."""
        positions = self._output_lengths[slots, None] + torch.arange(-count, 0, device=slots.device)
        return self._tails[slots[:, None], positions % _RING].masked_fill(positions < 0, -1)

    def _count(self, slots: Tensor, tokens: Tensor, wanted: Tensor, change: int) -> None:
        rows, columns = wanted.nonzero(as_tuple=True)
        changes = self._marks.new_full(rows.shape, change)
        self._marks.index_put_((slots[rows], tokens[rows, columns]), changes, accumulate=True)

    def _upload(self, array: NDArray[np.int32]) -> Tensor:
        return torch.tensor(array, device=self._marks.device)
