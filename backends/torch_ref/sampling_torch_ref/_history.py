"""Section 7: the requests' histories, which are all the state that lives on the device."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from sampling_core.backend import BackendConfig, ThinkingMarkers, TokenHistory

from ._columns import Columns

NO_TOKEN = -1
"""Stands for a placeholder (7.5), and for a place before a history begins. It matches nothing."""

# One int32 records a token's occurrences. Its lowest bit says whether the prompt has the token, and the bits
# above count it in the output.
_IN_PROMPT = 1
_PER_OUTPUT = 2

_NOT_THINKING = -1


class Seen(NamedTuple):
    """One entry for each distinct token in some histories."""

    rows: Tensor
    columns: Tensor
    counts: Tensor
    """How often the output has the token, which is 0 if only the prompt has it."""


class Histories:
    """One history for each slot. A slot holds rubbish until `admit` fills it. Only `columns` are counted."""

    def __init__(self, config: BackendConfig, columns: Columns, device: torch.device) -> None:
        slots, self._sees_prompt = config.max_requests, config.conventions.repetition_sees_prompt
        self._markers, self._vocab_size, self.columns = config.thinking, config.vocab_size, columns
        self._occurrences = torch.empty((slots, columns.width), dtype=torch.int32, device=device)
        # Token i of prompt and output together stands at place i, modulo the ring's length.
        self._ring_length = config.recent_length + config.max_pending
        self._rings = torch.empty((slots, self._ring_length), dtype=torch.int32, device=device)
        self._prompt_lengths = torch.empty(slots, dtype=torch.int64, device=device)
        self._output_lengths = torch.empty(slots, dtype=torch.int64, device=device)
        # How many tokens a history has up to and with the `start` of its open thought (2.10).
        self._thought_starts = torch.empty(slots, dtype=torch.int64, device=device)
        self._thought_starts_before_append = torch.empty_like(self._thought_starts)

    def admit(self, slot: int, history: TokenHistory) -> None:
        """Replace all that the slot held."""
        occurrences, size = self._occurrences[slot].zero_(), self._vocab_size
        given = (torch.as_tensor(ids, device=occurrences.device).long() for ids in history[1:])
        prompt, output = (torch.where((ids >= 0) & (ids < size), ids, NO_TOKEN) for ids in given)
        in_prompt, in_output = (
            ids[self.columns.holds(ids)] - self.columns.tokens.start for ids in (prompt, output)
        )
        if self._sees_prompt:
            occurrences[in_prompt] = _IN_PROMPT
        occurrences += torch.bincount(in_output, minlength=len(occurrences)) * _PER_OUTPUT
        both = torch.cat([prompt, output])
        recent = torch.arange(max(len(both) - self._ring_length, 0), len(both), device=both.device)
        self._rings[slot, recent % self._ring_length] = both[recent].int()
        self._prompt_lengths[slot] = len(prompt)
        self._output_lengths[slot] = len(output)
        if self._markers is not None:
            start, end = _last_markers(both[None], self._markers)
            self._thought_starts[slot] = torch.where(start > end, start, _NOT_THINKING)[0]

    def append(self, slots: Tensor, tokens: Tensor, wanted: Tensor) -> None:
        """Append the `wanted` ones among `tokens`; both are `[rows, m]`."""
        if self._markers is not None:
            self._follow_thoughts(slots, tokens, wanted, self._markers)
        before, added = self.lengths(slots)[:, None], wanted.sum(1)
        places = before + wanted.cumsum(1) - 1
        # More tokens than the ring holds would race for its places, so only the last ones are written.
        is_recent = places >= before + added[:, None] - self._ring_length
        rows, columns = (wanted & is_recent).nonzero(as_tuple=True)
        self._count(slots, tokens, wanted, _PER_OUTPUT)
        self._rings[slots[rows], places[rows, columns] % self._ring_length] = tokens[rows, columns].int()
        self._output_lengths[slots] += added

    def undo(self, slots: Tensor, tokens: Tensor, wanted: Tensor) -> None:
        """Take back the last `append`.

        The ring needs no repair: it has room for the most pending tokens beside all that is ever read.
        """
        self._count(slots, tokens, wanted, -_PER_OUTPUT)
        self._output_lengths[slots] -= wanted.sum(1)
        if self._markers is not None:
            self._thought_starts[slots] = self._thought_starts_before_append[slots]

    def save(self, slots: Tensor) -> Callable[[], None]:
        """Returns a function that takes back all that is appended to these slots from now on."""
        tensors = self._occurrences, self._rings, self._output_lengths, self._thought_starts
        saved = [tensor[slots] for tensor in tensors]

        def restore() -> None:
            for tensor, before in zip(tensors, saved, strict=True):
                tensor[slots] = before

        return restore

    def seen(self, slots: Tensor) -> Seen:
        occurrences = self._occurrences.index_select(0, slots)
        rows, columns = occurrences.nonzero(as_tuple=True)
        return Seen(rows, columns, occurrences[rows, columns] // _PER_OUTPUT)

    def lengths(self, slots: Tensor) -> Tensor:
        """Of prompt and output together."""
        return self._prompt_lengths[slots] + self._output_lengths[slots]

    def output_lengths(self, slots: Tensor) -> Tensor:
        return self._output_lengths[slots]

    def thought_lengths(self, slots: Tensor) -> Tensor:
        """How many tokens follow the last `start`, or -1 for a request that is not thinking."""
        starts = self._thought_starts[slots]
        return torch.where(starts == _NOT_THINKING, -1, self.lengths(slots) - starts)

    def positions(self, slots: Tensor) -> Tensor:
        """The position that keys each request's noise (4.4), not yet reduced modulo 2^32."""
        return self.lengths(slots) - 1

    def tokens_back(self, slots: Tensor, distances: Tensor) -> Tensor:
        """The tokens at these distances from the histories' ends, where 1 is the last. The two broadcast."""
        places = self.lengths(slots) - distances
        return self._rings[slots, places % self._ring_length].masked_fill(places < 0, NO_TOKEN)

    def last_tokens(self, slots: Tensor, count: int) -> Tensor:
        """The histories' ends as `[rows, count]`, oldest first."""
        return self.tokens_back(slots[:, None], torch.arange(count, 0, -1, device=slots.device))

    def _count(self, slots: Tensor, tokens: Tensor, wanted: Tensor, change: int) -> None:
        rows, columns = wanted.nonzero(as_tuple=True)
        places, _ = self.columns.find(slots[rows], tokens[rows, columns])
        self._occurrences.index_put_(
            places, self._occurrences.new_full(places[0].shape, change), accumulate=True
        )

    def _follow_thoughts(
        self, slots: Tensor, tokens: Tensor, wanted: Tensor, markers: ThinkingMarkers
    ) -> None:
        """Open or close each request's thought by the markers that end among the tokens to be appended."""
        wanted_first = wanted.int().sort(descending=True, stable=True).indices
        new = torch.where(wanted, tokens, NO_TOKEN).gather(1, wanted_first)
        # A marker may have begun in the tokens that the history already has.
        old = markers.max_length - 1
        start, end = _last_markers(torch.cat([self.last_tokens(slots, old), new], 1), markers)
        after = torch.where(start > end, self.lengths(slots) - old + start, _NOT_THINKING)
        before = self._thought_starts_before_append[slots] = self._thought_starts[slots]
        self._thought_starts[slots] = torch.where(torch.maximum(start, end) > old, after, before)


def _last_markers(tokens: Tensor, markers: ThinkingMarkers) -> tuple[Tensor, Tensor]:
    """How many of each row's tokens there are up to and with its last `start`, and its last `end`, or 0."""
    return _end_of_last(tokens, markers.start), _end_of_last(tokens, markers.end)


def _end_of_last(tokens: Tensor, marker: tuple[int, ...]) -> Tensor:
    # With this padding, piece i is the one that ends after i tokens, and even an empty row has a piece.
    pieces = torch.nn.functional.pad(tokens, (len(marker), 0), value=NO_TOKEN).unfold(1, len(marker), 1)
    is_marker = (pieces == tokens.new_tensor(marker)).all(2)
    return (is_marker * torch.arange(is_marker.shape[1], device=tokens.device)).amax(1)
