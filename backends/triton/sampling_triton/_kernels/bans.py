"""Keeps up the bans that follow from a request's output (2.6).

Stop ids and bad words are *moving bans*, since each appended token can change them. They are worked into the
slot's ALLOWED whenever the output changes, so that a step reads one bitset for all its bans.
"""

import triton
import triton.language as tl

from .arguments import Slots
from .layout import (
    ALLOWED,
    ARRAYS,
    BAD_WORD_BOUNDS,
    BAD_WORD_COUNT,
    BAD_WORDS,
    BLOCK_CHUNKS,
    CHUNK,
    MAX_BAD_WORDS,
    MAX_STOP_IDS,
    MIN_TOKENS,
    MOVING_BANS,
    STOP_ID_COUNT,
    STOP_IDS,
)
from .numerics import as_mask
from .recent import End, Recent, recent_of_row, recent_of_slot, tokens_back
from .row import Row, slot_array

# This many tokens of each bad word are compared at a time.
COMPARED = tl.constexpr(8)


@triton.jit
def load_stop_ids(slot: tl.tensor) -> tl.tensor:
    """All MAX_STOP_IDS places, with -1 in the unused ones."""
    places = tl.arange(0, MAX_STOP_IDS)
    return tl.load(slot + STOP_IDS + places, mask=places < tl.load(slot + STOP_ID_COUNT), other=-1)


@triton.jit
def _end_the_output(recent: Recent, lasts: tl.tensor, rests: tl.tensor, mask: tl.tensor) -> tl.tensor:
    """Whether the output ends with the rest of each word: the `rests` tokens before the pointer `lasts`."""
    matches, done = mask & (rests <= recent.output_length), 0
    while tl.max(tl.where(matches, rests, 0)) > done:
        distances = done + 1 + tl.arange(0, COMPARED)[None, :]
        is_compared = matches[:, None] & (distances <= rests[:, None])
        expected = tl.load(lasts[:, None] - distances, mask=is_compared, other=0)
        differs = is_compared & (expected != tokens_back(recent, distances, distances > 0))
        matches &= tl.max(differs.to(tl.int32), 1) == 0
        done += COMPARED
    return matches


@triton.jit
def _write_moving_bans(
    slot: tl.tensor,
    allowed: tl.tensor,
    first_token: tl.tensor,
    end_token: tl.tensor,
    recent: Recent,
    ALLOWS_STOP_IDS: tl.constexpr,
) -> None:
    """Decide the bits of stop ids and of bad words' last tokens, from `first_token` to before `end_token`.

    `Settings` promises that no lasting ban covers any of these tokens. So all of them can be allowed first,
    and those that are due can then be banned again.
    """
    stops = load_stop_ids(slot)
    is_stop = (stops >= first_token) & (stops < end_token)
    too_short = as_mask(recent.output_length < tl.load(slot + MIN_TOKENS))

    words = tl.arange(0, MAX_BAD_WORDS)
    starts, ends = tl.load(slot + BAD_WORD_BOUNDS + words), tl.load(slot + BAD_WORD_BOUNDS + words + 1)
    last_pointers = slot + BAD_WORDS + ends - 1
    lasts = tl.load(last_pointers, mask=words < tl.load(slot + BAD_WORD_COUNT), other=-1)
    is_word = (lasts >= first_token) & (lasts < end_token)
    matches = _end_the_output(recent, last_pointers, ends - starts - 1, is_word)

    tl.atomic_or(allowed + (stops >> 5), 1 << (stops & 31), mask=is_stop)
    tl.atomic_or(allowed + (lasts >> 5), 1 << (lasts & 31), mask=is_word)
    tl.debug_barrier()
    if not ALLOWS_STOP_IDS:
        tl.atomic_and(allowed + (stops >> 5), ~(1 << (stops & 31)), mask=is_stop & too_short)
    tl.atomic_and(allowed + (lasts >> 5), ~(1 << (lasts & 31)), mask=matches)


@triton.jit
def write_own_bans(
    row: Row, slots: Slots, first_chunk: tl.tensor, end_chunk: tl.tensor, ALLOWS_STOP_IDS: tl.constexpr
) -> None:
    """Fill whole blocks of the row's OWN_ALLOWED with its bans as they are after its pending tokens."""
    start = first_chunk
    while start < end_chunk:
        chunks = start + tl.arange(0, BLOCK_CHUNKS)
        tl.store(row.allowed + chunks, tl.load(slot_array(row, ALLOWED) + chunks))
        start += BLOCK_CHUNKS
    recent = recent_of_row(row, slots)
    tl.debug_barrier()
    _write_moving_bans(row.slot, row.allowed, first_chunk * CHUNK, end_chunk * CHUNK, recent, ALLOWS_STOP_IDS)
    tl.debug_barrier()


@triton.jit(noinline=True)
def _rewrite_moving_bans(slot: tl.tensor, slots: Slots, end: End) -> None:
    tl.debug_barrier()
    allowed, recent = slot + ARRAYS + slots.chunk_count * ALLOWED, recent_of_slot(slot, slots, end)
    _write_moving_bans(slot, allowed, 0, slots.vocab_size, recent, ALLOWS_STOP_IDS=False)


@triton.jit
def update_moving_bans(slot: tl.tensor, slots: Slots, flags: tl.tensor, end: End) -> None:
    """Bring the slot's ALLOWED up to date with a history that ends there."""
    if (flags & MOVING_BANS) != 0:
        _rewrite_moving_bans(slot, slots, end)
