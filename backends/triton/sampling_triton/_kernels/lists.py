"""Builds dense lists in a row's scratch space from what each thread has found."""

import triton
import triton.language as tl

from .keys import key_value
from .layout import CHUNK_LIST
from .numerics import count_bits, lowest_bit
from .row import Row, scanned_chunks, scratch_array
from .summaries import SEGMENT, STRETCH, THREADS, Ranking, may_reach, read_bests, read_stretch, stretch_places


@triton.jit
def extend_list(
    entries: tl.tensor,  # a pointer to the list
    length: tl.tensor,
    room: tl.tensor,
    firsts: tl.tensor,  # [THREADS]
    bits: tl.tensor,  # [THREADS]
    STEP: tl.constexpr,
    UNROLLED: tl.constexpr,  # This many of a thread's entries, the usual most, are stored without a loop.
) -> tl.tensor:
    """Add `firsts + STEP * i` to a list for each bit i that is set. Returns the list's new length.

    If that length is above `room`, nothing was stored past the room, and the list is not to be read.
    """
    counts = count_bits(bits)
    places = length + tl.cumsum(counts, 0) - counts
    for place in tl.static_range(UNROLLED):
        tl.store(
            entries + places + place,
            firsts + lowest_bit(bits) * STEP,
            mask=(bits != 0) & (places + place < room),
        )
        bits &= bits - 1
    # One sum gives two answers. Its low half counts the entries, of which there are at most 32 * THREADS, and
    # its high half counts the threads that still have some to store.
    packed = tl.sum(counts + tl.where(bits != 0, 1 << 16, 0))
    length += packed & 0xFFFF
    if (packed >> 16 != 0) & (length <= room):
        done, most = tl.zeros_like(length) + UNROLLED, tl.max(counts)
        while done < most:
            tl.store(entries + places + done, firsts + lowest_bit(bits) * STEP, mask=bits != 0)
            bits, done = bits & (bits - 1), done + 1
    return length


@triton.jit
def list_segment(
    row: Row, length: tl.tensor, room: tl.tensor, start: tl.tensor, wanted: tl.tensor
) -> tl.tensor:
    """Add a segment's or a stretch's `wanted` chunks to CHUNK_LIST, as `extend_list` does."""
    bits = tl.sum(tl.where(wanted, 1 << tl.arange(0, wanted.shape[1])[None, :], 0), 1)
    firsts = start + tl.arange(0, THREADS)
    return extend_list(scratch_array(row, CHUNK_LIST), length, room, firsts, bits, THREADS, UNROLLED=4)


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
        if row.logits.first.dtype == tl.int1:
            bests, size = read_bests(row, ranking.chunk_bests, start), SEGMENT
        else:
            bests, size = read_stretch(row, ranking.chunk_bests, start + stretch_places()), STRETCH
        wanted = may_reach(bests, start, floor) if SKIPS_LOSING_TIES else bests >= key_value(floor)
        length = list_segment(row, length, room, start, wanted)
        start += size
    tl.debug_barrier()
    return length


@triton.jit
def listed_chunks(row: Row, places: tl.tensor, length: tl.tensor) -> tl.tensor:
    """-1 past the list's end."""
    return tl.load(scratch_array(row, CHUNK_LIST) + places, mask=places < length, other=-1)
