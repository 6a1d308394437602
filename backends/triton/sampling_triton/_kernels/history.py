"""Reads and extends a request's output, and keeps up the bans that follow from it (section 7).

Stop ids and bad words are *moving bans*, since each appended token can change them. They are worked into the
slot's ALLOWED whenever the output changes, so that a step reads one bitset for all its bans.
"""

import triton
import triton.language as tl

from .batch import PAST_L1
from .layout import (
    ALLOWED,
    ARRAYS,
    BAD_WORD_COUNT,
    BAD_WORD_LENGTH,
    BAD_WORDS,
    BLOCK_CHUNKS,
    CHUNK,
    COUNTS,
    FLAGS,
    MAX_BAD_WORDS,
    MAX_STOP_IDS,
    MIN_TOKENS,
    MOVING_BANS,
    OUTPUT_LENGTH,
    SEEN,
    STOP_ID_COUNT,
    STOP_IDS,
    TAIL,
    TAIL_LENGTH,
)
from .numerics import as_mask
from .row import Row, pending_token, slot_array


@triton.jit
def output_length(slot: tl.tensor) -> tl.tensor:
    return tl.load(slot + OUTPUT_LENGTH, cache_modifier=PAST_L1)


@triton.jit
def length_with_pending(row: Row) -> tl.tensor:
    length, place = output_length(row.slot), 0
    while place < row.pending.length:
        length += (pending_token(row, place, EARLY=True) >= 0).to(tl.int32)
        place += 1
    return length


@triton.jit
def record_tokens(
    slot: tl.tensor, chunk_count: tl.tensor, tokens: tl.tensor, places: tl.tensor, mask: tl.tensor
) -> None:
    """Count `tokens`, which take these places in the output. `mask` may be None.

    One call takes at most TAIL_LENGTH tokens, so that no two of them share a place in the ring.
    """
    tl.atomic_add(slot + ARRAYS + chunk_count * COUNTS + tokens, 2, mask=mask, sem="relaxed")
    tl.atomic_or(
        slot + ARRAYS + chunk_count * SEEN + tokens // CHUNK, 1 << tokens % CHUNK, mask=mask, sem="relaxed"
    )
    tl.store(slot + TAIL + places % TAIL_LENGTH, tokens, mask=mask)


@triton.jit
def bad_word_places(length: tl.tensor) -> tl.tensor:
    """The places in the output that a padded bad word would take, if the next token were its last."""
    return length - (BAD_WORD_LENGTH - 1) + tl.arange(0, BAD_WORD_LENGTH)[None, :]


@triton.jit
def read_tail(slot: tl.tensor, places: tl.tensor) -> tl.tensor:
    return tl.load(slot + TAIL + (places & (TAIL_LENGTH - 1)), mask=places >= 0, other=-1)


@triton.jit
def load_stop_ids(slot: tl.tensor) -> tl.tensor:
    """All MAX_STOP_IDS places, with -1 in the unused ones."""
    places = tl.arange(0, MAX_STOP_IDS)
    return tl.load(slot + STOP_IDS + places, mask=places < tl.load(slot + STOP_ID_COUNT), other=-1)


@triton.jit
def write_moving_bans(
    slot: tl.tensor,
    allowed: tl.tensor,
    first_token: tl.tensor,
    end_token: tl.tensor,
    length: tl.tensor,
    ending: tl.tensor,  # the output's tokens at `bad_word_places(length)`
    ALLOWS_STOP_IDS: tl.constexpr = False,
) -> None:
    """Decide the bits of stop ids and of bad words' last tokens, from `first_token` to before `end_token`.

    `Settings` promises that no lasting ban covers any of these tokens. So all of them can be allowed first,
    and those that are due can then be banned again.
    """
    stops = load_stop_ids(slot)
    is_stop = (stops >= first_token) & (stops < end_token)
    too_short = as_mask(length < tl.load(slot + MIN_TOKENS))

    words = tl.arange(0, MAX_BAD_WORDS)
    starts = slot + BAD_WORDS + words * BAD_WORD_LENGTH
    lasts = tl.load(starts + BAD_WORD_LENGTH - 1, mask=words < tl.load(slot + BAD_WORD_COUNT), other=-1)
    is_word = (lasts >= first_token) & (lasts < end_token)
    columns = tl.arange(0, BAD_WORD_LENGTH)[None, :]
    prefixes = tl.load(
        starts[:, None] + columns, mask=is_word[:, None] & (columns < BAD_WORD_LENGTH - 1), other=-1
    )
    matches = tl.sum(((prefixes >= 0) & (prefixes != ending)).to(tl.int32), 1) == 0

    tl.atomic_or(allowed + (stops >> 5), 1 << (stops & 31), mask=is_stop)
    tl.atomic_or(allowed + (lasts >> 5), 1 << (lasts & 31), mask=is_word)
    tl.debug_barrier()
    if not ALLOWS_STOP_IDS:
        tl.atomic_and(allowed + (stops >> 5), ~(1 << (stops & 31)), mask=is_stop & too_short)
    tl.atomic_and(allowed + (lasts >> 5), ~(1 << (lasts & 31)), mask=is_word & matches)


@triton.jit
def write_own_bans(
    row: Row, first_chunk: tl.tensor, end_chunk: tl.tensor, ALLOWS_STOP_IDS: tl.constexpr
) -> None:
    """Fill whole blocks of the row's OWN_ALLOWED with its bans as they are after its pending tokens."""
    start = first_chunk
    while start < end_chunk:
        chunks = start + tl.arange(0, BLOCK_CHUNKS)
        tl.store(row.allowed + chunks, tl.load(slot_array(row, ALLOWED) + chunks))
        start += BLOCK_CHUNKS
    places = bad_word_places(length_with_pending(row))
    ending, length, place = read_tail(row.slot, places), output_length(row.slot), 0
    while place < row.pending.length:
        token = pending_token(row, place)
        ending = tl.where((places == length) & (token >= 0), token, ending)
        length += (token >= 0).to(tl.int32)
        place += 1
    tl.debug_barrier()
    first_token, end_token = first_chunk * CHUNK, end_chunk * CHUNK
    write_moving_bans(row.slot, row.allowed, first_token, end_token, length, ending, ALLOWS_STOP_IDS)
    tl.debug_barrier()


@triton.jit
def update_moving_bans(slot: tl.tensor, chunk_count: tl.tensor, length: tl.tensor) -> None:
    """Bring the slot's ALLOWED up to date with an output of this length."""
    if (tl.load(slot + FLAGS) & MOVING_BANS) != 0:
        tl.debug_barrier()
        ending = read_tail(slot, bad_word_places(length))
        write_moving_bans(slot, slot + ARRAYS + chunk_count * ALLOWED, 0, chunk_count * CHUNK, length, ending)
