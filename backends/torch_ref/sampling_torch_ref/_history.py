"""Section 7: the requests' histories. All but their lengths live on the device."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from sampling_core.backend import BackendConfig, ThinkingMarkers, TokenHistory

from ._chunks import chunks_at
from ._columns import Columns
from ._rows import Rows

NO_TOKEN = -1
"""Stands for a placeholder (7.5), and for a place before a history begins. It matches nothing."""

# One int32 records a token's occurrences. Its lowest bit says whether the prompt has the token, and the bits
# above count it in the output.
_IN_PROMPT = 1
_PER_OUTPUT = 2

# The search for seen tokens skips the empty chunks. These are short, since a history's ids may be scattered.
_CHUNK = 32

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
        width = math.ceil(columns.width / _CHUNK) * _CHUNK
        self._occurrences = torch.empty((slots, width), dtype=torch.int32, device=device)
        # Token i of prompt and output together stands at place i, modulo the ring's length.
        self._ring_length = config.recent_length + config.max_pending
        self._rings = torch.empty((slots, self._ring_length), dtype=torch.int32, device=device)
        self._prompt_lengths: dict[int, int] = {}
        self._output_lengths: dict[int, int] = {}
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

    def append(self, rows: Rows, tokens: Sequence[Sequence[int]]) -> None:
        """`tokens` has a list for each row."""
        if self._markers is not None:
            self._follow_thoughts(rows, tokens, self._markers)
        recent = []
        for request, own in zip(rows.requests, tokens, strict=True):
            # More tokens than the ring holds would race for its places, so only the last ones are written.
            numbered = list(enumerate(own, self._length(request.slot)))[-self._ring_length :]
            recent += [(request.slot, place % self._ring_length, token) for place, token in numbered]
        _write(self._rings, recent, accumulate=False)
        self._count(rows, tokens, 1)

    def undo(self, rows: Rows, tokens: Sequence[Sequence[int]]) -> None:
        """Take back the last `append`.

        The ring needs no repair: it has room for the most pending tokens beside all that is ever read.
        """
        self._count(rows, tokens, -1)
        if self._markers is not None:
            self._thought_starts[rows.slots] = self._thought_starts_before_append[rows.slots]

    def save(self, rows: Rows) -> Callable[[], None]:
        """Returns a function that takes back all that is appended to these rows from now on."""
        tensors = self._occurrences, self._rings, self._thought_starts
        saved, output_lengths = [tensor[rows.slots] for tensor in tensors], dict(self._output_lengths)

        def restore() -> None:
            self._output_lengths = output_lengths
            for tensor, before in zip(tensors, saved, strict=True):
                tensor[rows.slots] = before

        return restore

    def seen(self, rows: Rows) -> Seen:
        chunks = self._occurrences.view(len(self._occurrences), -1, _CHUNK)
        # Taking all rows at once would copy their occurrences first.
        maxima = torch.stack([chunks[request.slot].amax(1) for request in rows.requests])
        owners, numbers = maxima.nonzero(as_tuple=True)
        occurrences = chunks_at(chunks, rows.slots[owners], numbers)
        found, lanes = occurrences.nonzero(as_tuple=True)
        columns = lanes.add(numbers.index_select(0, found), alpha=_CHUNK)
        return Seen(owners.index_select(0, found), columns, occurrences[found, lanes] // _PER_OUTPUT)

    def lengths(self, rows: Rows) -> Tensor:
        """Of prompt and output together."""
        return rows.integers([self._length(request.slot) for request in rows.requests])

    def output_lengths(self, rows: Rows) -> Tensor:
        return rows.integers([self._output_lengths[request.slot] for request in rows.requests])

    def thought_lengths(self, rows: Rows) -> Tensor:
        """How many tokens follow the last `start`, or -1 for a request that is not thinking."""
        starts = self._thought_starts[rows.slots]
        return torch.where(starts == _NOT_THINKING, -1, self.lengths(rows) - starts)

    def positions(self, rows: Rows) -> list[int]:
        """The position that keys each request's noise (4.4), not yet reduced modulo 2^32."""
        return [self._length(request.slot) - 1 for request in rows.requests]

    def tokens_back(self, rows: Rows, owners: Tensor, distances: Tensor) -> Tensor:
        """The tokens at these distances from the owners' ends, where 1 is the last. The two broadcast."""
        places = self.lengths(rows)[owners] - distances
        return self._rings[rows.slots[owners], places % self._ring_length].masked_fill(places < 0, NO_TOKEN)

    def last_tokens(self, rows: Rows, count: int) -> Tensor:
        """The histories' ends as `[rows, count]`, oldest first."""
        owners = torch.arange(len(rows), device=rows.device)[:, None]
        return self.tokens_back(rows, owners, torch.arange(count, 0, -1, device=rows.device))

    def _length(self, slot: int) -> int:
        return self._prompt_lengths[slot] + self._output_lengths[slot]

    def _count(self, rows: Rows, tokens: Sequence[Sequence[int]], sign: int) -> None:
        held, changes = self.columns.tokens, []
        for request, own in zip(rows.requests, tokens, strict=True):
            self._output_lengths[request.slot] += sign * len(own)
            changes += [
                (request.slot, token - held.start, sign * _PER_OUTPUT) for token in own if token in held
            ]
        _write(self._occurrences, changes, accumulate=True)

    def _follow_thoughts(self, rows: Rows, tokens: Sequence[Sequence[int]], markers: ThinkingMarkers) -> None:
        """Open or close each request's thought by the markers that end among the tokens to be appended."""
        most, slots = max(map(len, tokens)), rows.slots
        new = rows.integers([[*own, *[NO_TOKEN] * (most - len(own))] for own in tokens])
        # A marker may have begun in the tokens that the history already has.
        old = markers.max_length - 1
        start, end = _last_markers(torch.cat([self.last_tokens(rows, old), new], 1), markers)
        after = torch.where(start > end, self.lengths(rows) - old + start, _NOT_THINKING)
        before = self._thought_starts_before_append[slots] = self._thought_starts[slots]
        self._thought_starts[slots] = torch.where(torch.maximum(start, end) > old, after, before)


def _write(table: Tensor, entries: list[tuple[int, int, int]], accumulate: bool) -> None:
    """Each entry is a slot, a place in that slot's line, and a value."""
    if entries:
        slots, places, values = table.new_tensor(entries).unbind(1)
        table.index_put_((slots, places), values, accumulate)


def _last_markers(tokens: Tensor, markers: ThinkingMarkers) -> tuple[Tensor, Tensor]:
    """How many of each row's tokens there are up to and with its last `start`, and its last `end`, or 0."""
    return _end_of_last(tokens, markers.start), _end_of_last(tokens, markers.end)


def _end_of_last(tokens: Tensor, marker: tuple[int, ...]) -> Tensor:
    # With this padding, piece i is the one that ends after i tokens, and even an empty row has a piece.
    pieces = torch.nn.functional.pad(tokens, (len(marker), 0), value=NO_TOKEN).unfold(1, len(marker), 1)
    is_marker = (pieces == tokens.new_tensor(marker)).all(2)
    return (is_marker * torch.arange(is_marker.shape[1], device=tokens.device)).amax(1)
