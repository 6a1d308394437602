"""Builds dense lists in a row's scratch space from what each thread has found."""

import triton
import triton.language as tl

from .keys import key_value
from .layout import CHUNK_LIST
from .numerics import count_bits, lowest_bit
from .row import Row, scanned_chunks, scratch_array
from .summaries import THREADS, Ranking, as_bits, may_reach, read_next_bests

# A thread stores this many of its entries at a time.
ENTRIES_PER_ROUND = tl.constexpr(4)


@triton.jit
def extend_list(
    entries: tl.tensor,  # a pointer to the list
    length: tl.tensor,
    room: tl.tensor,
    firsts: tl.tensor,  # [THREADS]
    bits: tl.tensor,  # [THREADS]
    STEP: tl.constexpr,
) -> tl.tensor:
    """Add `firsts + STEP * i` to a list for each bit i that is set. Returns the list's new length.

    If that length is above `room`, nothing was stored, and the list is not to be read.
    """
    counts = count_bits(bits)
    ends = length + tl.cumsum(counts, 0)
    length, most = tl.split(tl.max(tl.join(ends, counts), 0))
    places, most = entries + (ends - counts), tl.where(length <= room, most, 0)
    while most > 0:
        for place in range(ENTRIES_PER_ROUND):
            tl.store(places + place, firsts + lowest_bit(bits) * STEP, mask=bits != 0)
            bits &= bits - 1
        places, most = places + ENTRIES_PER_ROUND, most - ENTRIES_PER_ROUND
    return length


@triton.jit
def list_segment(
    row: Row, length: tl.tensor, room: tl.tensor, start: tl.tensor, wanted: tl.tensor
) -> tl.tensor:
    """Add a segment's or a stretch's `wanted` chunks to CHUNK_LIST, as `extend_list` does."""
    firsts = start + tl.arange(0, THREADS)
    return extend_list(scratch_array(row, CHUNK_LIST), length, room, firsts, as_bits(wanted), THREADS)


@triton.jit
def list_chunks(
    ranking: Ranking, floor: tl.tensor, room: tl.tensor, SKIPS_LOSING_TIES: tl.constexpr
) -> tl.tensor:
    """Fill CHUNK_LIST with the chunks that may hold a token that reaches `floor`, as `extend_list` does.

    Without SKIPS_LOSING_TIES it looks only at the floor's logit, which is quicker but may list more chunks.
    """
    row = ranking.row
    length = 0
    start, end = scanned_chunks(row)
    while start < end:
        bests, size = read_next_bests(ranking, start)
        wanted = may_reach(bests, start, floor) if SKIPS_LOSING_TIES else bests >= key_value(floor)
        length = list_segment(row, length, room, start, wanted)
        start += size
    tl.debug_barrier()
    return length


@triton.jit
def listed_chunks(row: Row, places: tl.tensor, length: tl.tensor) -> tl.tensor:
    """-1 past the list's end."""
    return tl.load(scratch_array(row, CHUNK_LIST) + places, mask=places < length, other=-1)
