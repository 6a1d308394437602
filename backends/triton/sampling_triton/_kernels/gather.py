"""Gathers the keys in a range as the row's candidates, reading only the chunks that may hold any.

Tokens are first listed by comparing their logits as floats, which is cheap but may list a few too many. Then
each listed token is replaced by its exact key, or by NO_KEY if that lies outside the range. So the list of
candidates has gaps, and its `length` counts them too. A length above the list's room means that it failed.

A marked token is listed by its raw logit, unless `adjusts_marked` is set. That misses none only if logits
cannot rise and the range has no upper end.
"""

import triton
import triton.language as tl

from .adjust import (
    MARKED_PER_ROUND,
    Marks,
    adjust_next_marked,
    allowed_words,
    marked_lanes,
    marked_words,
    may_raise_logits,
    read_keys,
)
from .chunks import load_listed, widen
from .keys import HIGHEST_KEY, NO_KEY, key_token, key_value, least_logit_reaching
from .layout import BIASES, CANDIDATES, CHUNK, FEW, FEW_LOGITS, MAX_CANDIDATES, PENALTIES
from .lists import extend_list, list_chunks, listed_chunks
from .numerics import count_bits
from .reduce import per_chunk
from .row import Row, lanes_in_pieces
from .summaries import THREADS, Ranking

# `gather_many` makes this many keys at a time.
KEYS_PER_ROUND = tl.constexpr(512)
# The most gaps that ties can cause. They lie in the chunks of the two tokens at the ends of the range.
MAX_GAPS = tl.constexpr(2 * CHUNK.value)


@triton.jit
def candidates(row: Row) -> tl.tensor:
    """A pointer to the list of candidates."""
    return (row.scratch + CANDIDATES).to(tl.pointer_type(tl.int64))


@triton.jit
def read_candidates(row: Row, length: tl.tensor, SIZE: tl.constexpr) -> tl.tensor:
    places = tl.arange(0, SIZE)
    return tl.load(candidates(row) + places, mask=places < length, other=NO_KEY)


@triton.jit
def _lanes_in_range(
    row: Row, chunks: tl.tensor, low: tl.tensor, high: tl.tensor, adjusts_marked: tl.tensor
) -> tl.tensor:
    """A word for each thread's chunk or -1, with a bit for each token that may lie in the range."""
    loaded, allowed = (
        load_listed(row.logits, chunks),
        tl.where(chunks >= 0, allowed_words(row, chunks, chunks >= 0), 0),
    )
    values, least = widen(loaded), least_logit_reaching(low, chunks <= key_token(low) >> 5)[:, None]
    inside = values >= least[:, :, None]
    if high is not None:
        too_high = least_logit_reaching(high, chunks < key_token(high) >> 5)[:, None]
        inside &= ~(values >= too_high[:, :, None])
    found = per_chunk(tl.where(inside, 1 << lanes_in_pieces(), 0), tl.sum) & allowed
    if high is not None and ((row.flags & (PENALTIES | BIASES)) != 0) & adjusts_marked:
        seen, biased = marked_words(row, chunks, chunks >= 0)
        marks = Marks(allowed, seen, biased)
        marked = marked_lanes(marks)
        found &= ~marked
        remaining = tl.max(count_bits(marked))
        while remaining > 0:
            adjusted, ids, marked = adjust_next_marked(row, chunks, marked, marks)
            adjusted_inside = (adjusted >= least) & ~(adjusted >= too_high)
            found |= tl.sum(tl.where(adjusted_inside, 1 << (ids & 31), 0), 1)
            remaining -= MARKED_PER_ROUND
    return found


@triton.jit
def _list_tokens(
    ranking: Ranking,
    low: tl.tensor,
    high: tl.tensor,  # None if the range has no upper end
    adjusts_marked: tl.tensor,
    ROOM: tl.constexpr,
) -> tl.tensor:
    """List the ids of the tokens that may lie in the range, where their keys will be. Returns the length."""
    row = ranking.row
    chunks_listed = list_chunks(ranking, low, row.chunk_count, SKIPS_LOSING_TIES=high is not None)
    length, start = 0, 0
    while (chunks_listed > start) & (length <= ROOM):
        chunks = listed_chunks(row, start + tl.arange(0, THREADS), chunks_listed)
        lanes = _lanes_in_range(row, chunks, low, high, adjusts_marked)
        length = extend_list(candidates(row), length, ROOM, chunks * CHUNK, lanes, STEP=1)
        start += THREADS
    tl.debug_barrier()
    return length


@triton.jit(noinline=True)
def _list_many(ranking: Ranking, low: tl.tensor, high: tl.tensor, adjusts_marked: tl.tensor) -> tl.tensor:
    tl.debug_barrier()
    return _list_tokens(ranking, low, high, adjusts_marked, MAX_CANDIDATES)


@triton.jit
def _keys_of_listed(row: Row, places: tl.tensor, length: tl.tensor) -> tl.tensor:
    tokens = tl.load(candidates(row) + places, mask=places < length, other=0).to(tl.int32)
    return read_keys(row, tokens, places < length)


@triton.jit
def gather_few(ranking: Ranking, floor: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Gather the keys from `floor` up, with room for FEW. Returns the list's length and all FEW places."""
    row, places = ranking.row, tl.arange(0, FEW)
    if may_raise_logits(row):
        length = _list_many(ranking, floor, tl.full((), HIGHEST_KEY, tl.int64), tl.full((), 1, tl.int1))
    else:
        length = _list_tokens(ranking, floor, None, False, FEW)
    keys = _keys_of_listed(row, places, tl.where(length <= FEW, length, 0))
    keys = tl.where(keys >= floor, keys, NO_KEY)
    tl.store(candidates(row) + places, keys)
    tl.store(row.scratch + FEW_LOGITS + places, key_value(keys).to(tl.int32, bitcast=True))
    tl.debug_barrier()
    return length, keys


@triton.jit(noinline=True)
def gather_many(ranking: Ranking, low: tl.tensor, high: tl.tensor, adjusts_marked: tl.tensor) -> tl.tensor:
    """Gather the keys from `low` to `high`, with room for MAX_CANDIDATES. Returns the list's length."""
    length = _list_many(ranking, low, high, adjusts_marked)
    start = 0
    while (length <= MAX_CANDIDATES) & (length > start):
        places = start + tl.arange(0, KEYS_PER_ROUND)
        keys = _keys_of_listed(ranking.row, places, length)
        tl.store(candidates(ranking.row) + places, tl.where((keys >= low) & (keys <= high), keys, NO_KEY))
        start += KEYS_PER_ROUND
    tl.debug_barrier()
    return length


@triton.jit
def gather_range(ranking: Ranking, low: tl.tensor, high: tl.tensor) -> tl.tensor:
    """`gather_many` for any row and range. A plain `True` would compile a second copy of that function."""
    return gather_many(ranking, low, high, tl.full((), 1, tl.int1))
