"""Section 7: the requests' histories, which are all the state that lives on the device."""

from typing import NamedTuple

import torch
from torch import Tensor

from sampling_core.backend import BackendConfig, TokenHistory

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
        slots, self._sees_prompt = config.max_requests, config.conventions.repetition_sees_prompt
        self._occurrences = torch.empty((slots, config.vocab_size), dtype=torch.int32, device=device)
        self._tails = torch.empty((slots, _TAIL_LENGTH), dtype=torch.int32, device=device)
        self._prompt_lengths = torch.empty(slots, dtype=torch.int64, device=device)
        self._output_lengths = torch.empty(slots, dtype=torch.int64, device=device)

    def admit(self, slot: int, history: TokenHistory) -> None:
        """Replace all that the slot held."""
        prompt, output = (torch.as_tensor(ids, device=self._occurrences.device).long() for ids in history[1:])
        occurrences, size = self._occurrences[slot].zero_(), self._occurrences.shape[1]
        if self._sees_prompt:
            occurrences[prompt[(prompt >= 0) & (prompt < size)]] = _IN_PROMPT
        is_token = (output >= 0) & (output < size)
        occurrences += torch.bincount(output[is_token], minlength=size) * _PER_OUTPUT
        recent = torch.arange(max(len(output) - _TAIL_LENGTH, 0), len(output), device=output.device)
        self._tails[slot, recent % _TAIL_LENGTH] = torch.where(is_token, output, -1)[recent].int()
        self._prompt_lengths[slot] = len(prompt)
        self._output_lengths[slot] = len(output)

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
