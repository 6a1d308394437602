"""Works out what each token loses to 2.7 and 2.8 at one position, as a table that `adjust` can look up.

A value is half of the loss, since the whole might overflow, or infinity for a ban.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from .batch import PAST_L1
from .history import MAX_APPENDED
from .layout import CHUNK, FEW_MATCHES, HALF_LOSSES, MAX_FEW_MATCHES, SPAN
from .matches import THREADS, list_matches
from .numerics import count_bits
from .recent import Recent
from .row import Row
from .tables import Table, find_values, losses_of

# This many words of the bitset are cleared at a time.
CLEARED = tl.constexpr(1024)
SPAN_TOKENS = tl.constexpr(SPAN.value * CHUNK.value)


class Share(NamedTuple):
    """The list of matches, and the tokens that one program writes the table for."""

    entries: tl.tensor
    length: tl.tensor
    first_token: tl.tensor
    end_token: tl.tensor


@triton.jit
def _listed(share: Share, places: tl.tensor) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The tokens at these places of the list, whether they are the program's own, and their levels."""
    entries = tl.load(share.entries + places, mask=places < share.length, other=-1)
    tokens = entries >> 8
    return tokens, (tokens >= share.first_token) & (tokens < share.end_token), entries & 0xFF


@triton.jit
def _load(pointers: tl.tensor, mask: tl.tensor) -> tl.tensor:
    return tl.load(pointers, mask=mask, other=0, cache_modifier=PAST_L1)


@triton.jit
def _mark(losses: Table, share: Share) -> tl.tensor:
    """Set the tokens' bits. Returns where the program's values start.

    Each entry also signs its span's start with a negative number, and one signature stays.
    """
    earlier, start = tl.zeros((THREADS,), tl.int32), 0
    while share.length > start:
        places = start + tl.arange(0, THREADS)
        tokens, is_own, _ = _listed(share, places)
        tl.atomic_or(losses.bitset + (tokens >> 5), 1 << (tokens & 31), mask=is_own, sem="relaxed")
        tl.store(losses.starts + tokens // SPAN_TOKENS, ~places, mask=is_own)
        earlier += ((tokens >= 0) & (tokens < share.first_token)).to(tl.int32)
        start += THREADS
    tl.debug_barrier()
    # Earlier chunks need no more values than they have entries, nor more than they have tokens.
    first_value = share.first_token
    if first_value > 0:
        first_value = tl.minimum(tl.sum(earlier), first_value)
    return first_value


@triton.jit
def _give_out_room(losses: Table, share: Share, first_value: tl.tensor) -> None:
    """The entry whose signature has stayed takes the room for its whole span."""
    end_value, start = first_value, 0
    while share.length > start:
        places = start + tl.arange(0, THREADS)
        tokens, is_own, _ = _listed(share, places)
        spans, counts = tokens // SPAN_TOKENS, tl.zeros_like(tokens)
        for chunk in tl.static_range(SPAN):
            counts += count_bits(_load(losses.bitset + spans * SPAN + chunk, is_own))
        counts = tl.where(_load(losses.starts + spans, is_own) == ~places, counts, 0)
        tl.store(losses.starts + spans, end_value + tl.cumsum(counts, 0) - counts, mask=counts != 0)
        end_value += tl.sum(counts)
        start += THREADS
    while first_value < end_value:
        places = first_value + tl.arange(0, THREADS)
        tl.store(losses.contents + places, 0, mask=places < end_value)
        first_value += THREADS
    tl.debug_barrier()


@triton.jit
def _fill_values(losses: Table, share: Share, half_losses: tl.tensor) -> None:
    """A token keeps its greatest loss. Floats that are not negative compare as their bits do."""
    start = 0
    while share.length > start:
        tokens, is_own, levels = _listed(share, start + tl.arange(0, THREADS))
        words = _load(losses.bitset + (tokens >> 5), is_own)
        pointers = find_values(losses, tokens >> 5, tokens & 31, words, is_own, PAST_L1)
        tl.atomic_max(
            pointers, tl.load(half_losses + levels, mask=is_own, other=0), mask=is_own, sem="relaxed"
        )
        start += THREADS
    tl.debug_barrier()


@triton.jit
def _room_for_matches(row: Row, recent: Recent) -> tl.tensor:
    """There is at most a match for each distance that a window can reach, and a value for each token too."""
    reach = recent.ring_size - MAX_APPENDED
    past_values = losses_of(row).contents + tl.minimum(reach, row.chunk_count * CHUNK)
    return tl.where(reach > MAX_FEW_MATCHES, past_values, row.scratch + FEW_MATCHES)


@triton.jit(noinline=True)
def write_losses(row: Row, recent: Recent, first_chunk: tl.tensor, end_chunk: tl.tensor) -> None:
    """Write the table for these chunks, which are whole spans.

    Several programs may do so for one row, each for its own chunks. They all write the same list of matches.
    """
    losses, entries, start = losses_of(row), _room_for_matches(row, recent), first_chunk
    while start < end_chunk:
        places = tl.arange(0, CLEARED)
        tl.store(losses.bitset + start + places, 0, mask=places < end_chunk - start)
        start += CLEARED
    share = Share(entries, list_matches(entries, row, recent), first_chunk * CHUNK, end_chunk * CHUNK)
    tl.debug_barrier()
    if share.length > 0:
        _give_out_room(losses, share, _mark(losses, share))
        _fill_values(losses, share, row.slot + HALF_LOSSES)
