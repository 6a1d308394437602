"""Section 7: the requests' histories, which are all the state that lives on the device."""

from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from sampling_core import BackendConfig, History

# The end of each output is kept in a ring buffer of this length, for matching bad words.
_TAIL_LENGTH = BackendConfig.tail_length

# One int32 records a token's occurrences. Its lowest bit says whether the prompt has the token, and the bits
# above count it in the output.
_IN_PROMPT = 1
_PER_OUTPUT = 2


class Seen(NamedTuple):
    """One entry for each distinct token in some histories."""

    rows: Tensor
    ids: Tensor
    counts: Tensor
    """How often the output has the token, which is 0 if only the prompt has it."""


class Histories:
    """One history for each slot. A slot holds rubbish until `admit` fills it."""

    def __init__(self, config: BackendConfig, device: torch.device) -> None:
        slots = config.max_requests
        self._occurrences = torch.empty((slots, config.vocab_size), dtype=torch.int32, device=device)
        self._tails = torch.empty((slots, _TAIL_LENGTH), dtype=torch.int32, device=device)
        self._prompt_lengths = torch.empty(slots, dtype=torch.int64, device=device)
        self._output_lengths = torch.empty(slots, dtype=torch.int64, device=device)

    def admit(self, slot: int, history: History) -> None:
        """Replace all that the slot held."""
        occurrences = self._occurrences[slot].zero_()
        occurrences[self._upload(history.prompt_ids)] = _IN_PROMPT
        occurrences[self._upload(history.output_ids)] += self._upload(history.output_counts) * _PER_OUTPUT
        tail = np.full(_TAIL_LENGTH, -1, dtype=np.int32)
        tail[np.arange(history.output_length - len(history.tail), history.output_length) % _TAIL_LENGTH] = (
            history.tail
        )
        self._tails[slot] = self._upload(tail)
        self._prompt_lengths[slot] = history.prompt_length
        self._output_lengths[slot] = history.output_length

    def append(self, slots: Tensor, tokens: Tensor, wanted: Tensor) -> None:
        """Append the `wanted` ones among `tokens`; both are `[rows, m]`."""
        positions = self._output_lengths[slots, None] + wanted.cumsum(1) - 1
        lengths = self._output_lengths[slots] + wanted.sum(1)
        # More tokens than the ring holds would race for its places, so only the last ones are written.
        rows, columns = (wanted & (positions >= lengths[:, None] - _TAIL_LENGTH)).nonzero(as_tuple=True)
        self._count(slots, tokens, wanted, _PER_OUTPUT)
        self._tails[slots[rows], positions[rows, columns] % _TAIL_LENGTH] = tokens[rows, columns].int()
        self._output_lengths[slots] = lengths

    def undo(self, slots: Tensor, tokens: Tensor, wanted: Tensor) -> None:
        """Take back the last `append`.

        The ring needs no repair: it has room for the most pending tokens as well as the longest bad word.
        """
        self._count(slots, tokens, wanted, -_PER_OUTPUT)
        self._output_lengths[slots] -= wanted.sum(1)

    def seen(self, slots: Tensor) -> Seen:
        occurrences = self._occurrences.index_select(0, slots)
        rows, ids = occurrences.nonzero(as_tuple=True)
        return Seen(rows, ids, occurrences[rows, ids] // _PER_OUTPUT)

    def output_lengths(self, slots: Tensor) -> Tensor:
        return self._output_lengths[slots]

    def positions(self, slots: Tensor) -> Tensor:
        """The position that keys each request's noise (4.4), not yet reduced modulo 2^32."""
        return self._prompt_lengths[slots] + self._output_lengths[slots] - 1

    def last_tokens(self, slots: Tensor, count: int) -> Tensor:
        """The outputs' ends as `[rows, count]`, filled with -1 on the left."""
        positions = self._output_lengths[slots, None] + torch.arange(-count, 0, device=slots.device)
        return self._tails[slots[:, None], positions % _TAIL_LENGTH].masked_fill(positions < 0, -1)

    def _count(self, slots: Tensor, tokens: Tensor, wanted: Tensor, change: int) -> None:
        rows, columns = wanted.nonzero(as_tuple=True)
        changes = self._occurrences.new_full(rows.shape, change)
        self._occurrences.index_put_((slots[rows], tokens[rows, columns]), changes, accumulate=True)

    def _upload(self, array: NDArray[np.int32]) -> Tensor:
        return torch.tensor(array, device=self._occurrences.device)
