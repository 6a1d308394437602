"""What the scan's summaries tell about a row, and which chunks they say are worth reading again."""

from typing import NamedTuple

import triton
import triton.language as tl

from .layout import BLOCK_CHUNKS, BLOCK_NAN, CHUNK_LIST, MAX_BLOCKS
from .numerics import (
    INF,
    LOG2_E,
    LOWEST_KEY,
    NOTHING,
    as_float,
    count_bits,
    key_token,
    key_value,
    least_reaching,
    log_weight,
    lowest_bit,
    midpoint,
    ordered,
    unordered,
)
from .row import Row, summary

# Summaries are read SEGMENT at a time, shared among THREADS: all at once, up to a vocabulary of 131,072.
SEGMENT = tl.constexpr(4096)
THREADS = tl.constexpr(256)
WARP = tl.constexpr(32)
GROUPS = tl.constexpr(128)
# Beyond this rank, too many chunks share a group with a better one.
MOST_BY_GROUPS = tl.constexpr(104)
FAR_DOWN = tl.constexpr(64)


class Ranking(NamedTuple):
    """One distribution over a row: the raw one, or the one that is drawn from."""

    row: Row
    bests: tl.tensor  # the array of each chunk's best logit
    best: tl.tensor
    scale: tl.tensor


@triton.jit
def _thread_steps() -> tl.tensor:
    return tl.arange(0, SEGMENT // THREADS)[None, :] * THREADS


@triton.jit
def segment_places() -> tl.tensor:
    """Each thread has a row of these to itself."""
    return tl.arange(0, THREADS)[:, None] + _thread_steps()


@triton.jit
def read_segment(row: Row, words: tl.tensor, start: tl.tensor, other: tl.constexpr) -> tl.tensor:
    """Here and below, the steps stand alone, so that they become constants in the instructions."""
    firsts = start + tl.arange(0, THREADS)[:, None]
    if start + SEGMENT <= row.pitch:
        segment = tl.load(words + firsts + _thread_steps())
    else:
        segment = tl.load(
            words + firsts + _thread_steps(), mask=_thread_steps() < row.pitch - firsts, other=other
        )
    return segment


@triton.jit
def read_bests(row: Row, bests: tl.tensor, start: tl.tensor) -> tl.tensor:
    return as_float(read_segment(row, bests, start, -0x800000))


@triton.jit
def may_reach(bests: tl.tensor, start: tl.tensor, floor: tl.tensor) -> tl.tensor:
    last_with_ties = (key_token(floor) >> 5) - start - tl.arange(0, THREADS)[:, None]
    return bests >= least_reaching(floor, _thread_steps() <= last_with_ties)


@triton.jit
def count(conditions: tl.tensor, AXIS: tl.constexpr) -> tl.tensor:
    return tl.sum(conditions.to(tl.int32), AXIS)


@triton.jit
def count_below(values: tl.tensor, others: tl.tensor, AXIS: tl.constexpr) -> tl.tensor:
    """By the difference's sign, which is quicker. So -0.0 is below 0.0, and inf may be below itself."""
    return tl.sum((values - others).to(tl.uint32, bitcast=True) >> 31, AXIS).to(tl.int32)


@triton.jit
def group_bests(row: Row, bests: tl.tensor) -> tl.tensor:
    """The best logit of each of GROUPS disjoint sets of chunks.

    A group takes chunks from all over the row, since a model's likely tokens crowd at low ids.
    """
    found = tl.full((THREADS,), -INF, tl.float32)
    start = 0
    while start < row.pitch:
        found = tl.maximum(found, tl.max(read_bests(row, bests, start), 1))
        start += SEGMENT
    return tl.max(tl.reshape(found, (GROUPS, THREADS // GROUPS)), 1)


@triton.jit
def _read_blocks(row: Row, words: tl.constexpr, START: tl.constexpr, other: tl.constexpr) -> tl.tensor:
    """No more than a warp's worth, so that reducing them needs no barrier."""
    blocks = tl.arange(START, START + WARP)
    return tl.load(row.scratch + words + blocks, mask=blocks < row.pitch // BLOCK_CHUNKS, other=other)


@triton.jit
def best_of_blocks(row: Row, block_bests: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """The row's best logit, and whether it has a NaN."""
    orders, nans = _read_blocks(row, block_bests, 0, NOTHING), _read_blocks(row, BLOCK_NAN, 0, 0)
    if row.pitch > WARP * BLOCK_CHUNKS:
        for start in tl.static_range(WARP, MAX_BLOCKS, WARP):
            orders = tl.maximum(orders, _read_blocks(row, block_bests, start, NOTHING))
            nans |= _read_blocks(row, BLOCK_NAN, start, 0)
    return unordered(tl.max(orders)), tl.max(nans) != 0


@triton.jit
def _block_weights(ranking: Ranking, block_bests: tl.constexpr, START: tl.constexpr) -> tl.tensor:
    bests = unordered(_read_blocks(ranking.row, block_bests, START, NOTHING))
    weights = as_float(_read_blocks(ranking.row, block_bests + MAX_BLOCKS, START, 0))
    return (weights * tl.exp2(log_weight(bests, ranking.best, ranking.scale) * LOG2_E)).to(tl.int64)


@triton.jit
def total_weight(ranking: Ranking, block_bests: tl.constexpr) -> tl.tensor:
    """The weight of the whole row, from the scan's weight of each block."""
    sums = _block_weights(ranking, block_bests, 0)
    if ranking.row.pitch > WARP * BLOCK_CHUNKS:
        for start in tl.static_range(WARP, MAX_BLOCKS, WARP):
            sums += _block_weights(ranking, block_bests, start)
    return tl.sum(sums)


@triton.jit
def leading_chunk(ranking: Ranking) -> tl.tensor:
    """The first chunk that has the best logit."""
    found = tl.zeros((THREADS,), tl.int32) + ranking.row.pitch
    start = 0
    while start < ranking.row.pitch:
        leads = read_bests(ranking.row, ranking.bests, start) == ranking.best
        steps = tl.min(tl.where(leads, _thread_steps(), ranking.row.pitch), 1)
        found = tl.minimum(found, start + tl.arange(0, THREADS) + steps)
        start += SEGMENT
    return tl.min(found)


@triton.jit
def floor_by_groups(groups: tl.tensor, rank: tl.tensor, also: tl.tensor) -> tl.tensor:
    """A key that the first `rank` tokens all reach, and usually not many more, if the bests are exact.

    If k disjoint sets each hold a logit of at least x, so does the k-th token. The logit `also` reaches
    the key too, unless it is far down.
    """
    reached = -count_below(groups[None, :], groups[:, None], 1) + GROUPS  # or fewer, which is safe
    least = tl.max(
        ordered(tl.where((reached >= rank) & ((groups <= also) | (reached > FAR_DOWN)), groups, -INF))
    )
    return tl.maximum(least.to(tl.int64) << 32, LOWEST_KEY)


@triton.jit(noinline=True)
def floor_by_chunks(ranking: Ranking, rank: tl.tensor) -> tl.tensor:
    """The same for any rank, with the chunks themselves as the sets. It bisects until it is close enough."""
    row = ranking.row
    first = read_bests(row, ranking.bests, 0)
    low, high = tl.full((), NOTHING, tl.int32), tl.where(rank <= row.pitch, ordered(ranking.best), NOTHING)
    trial = tl.min(tl.min(tl.where(first > -INF, ordered(first), high), 1))
    while low < high:
        hits, start = count(first >= unordered(trial), 1), SEGMENT
        while row.pitch > start:
            hits += count(read_bests(row, ranking.bests, start) >= unordered(trial), 1)
            start += SEGMENT
        extra = tl.sum(hits) - rank
        low = tl.where(extra >= 0, trial, low)
        high = tl.where(extra < 0, trial - 1, tl.where(extra <= rank // 16, low, high))
        # Closer than a bfloat16's step, there is likely nothing but ties.
        high = tl.where(high >> 16 == low >> 16, low, high)
        trial = midpoint(low, high)
    return tl.maximum(low.to(tl.int64) << 32, LOWEST_KEY)


@triton.jit
def extend_list(
    entries: tl.tensor,
    length: tl.tensor,
    room: tl.tensor,
    firsts: tl.tensor,
    bits: tl.tensor,
    STEP: tl.constexpr,
    USUAL: tl.constexpr,  # so many of a thread's entries are added without a loop
) -> tl.tensor:
    """Add `firsts + STEP * i` to a list for each bit i that is set, if they fit. Returns its new length."""
    counts = count_bits(bits)
    places = length + tl.cumsum(counts, 0) - counts
    for place in tl.static_range(USUAL):
        tl.store(
            entries + places + place,
            firsts + lowest_bit(bits) * STEP,
            mask=(bits != 0) & (places + place < room),
        )
        bits &= bits - 1
    # One sum tells the total, and whether any thread has entries left.
    tally = tl.sum(counts + tl.where(bits != 0, 1 << 16, 0))
    length += tally & 0xFFFF
    if (tally >> 16 != 0) & (length <= room):
        done, most = tl.zeros_like(length) + USUAL, tl.max(counts)
        while done < most:
            tl.store(entries + places + done, firsts + lowest_bit(bits) * STEP, mask=bits != 0)
            bits, done = bits & (bits - 1), done + 1
    return length


@triton.jit
def list_chunks(ranking: Ranking, floor: tl.tensor, room: tl.tensor, MINDS_TIES: tl.constexpr) -> tl.tensor:
    """Count the chunks that may hold a token that reaches `floor`, and list them unless they pass `room`."""
    row = ranking.row
    listed = 0
    start = 0
    while start < row.pitch:
        bests = read_bests(row, ranking.bests, start)
        wanted = may_reach(bests, start, floor) if MINDS_TIES else bests >= key_value(floor)
        bits = tl.sum(tl.where(wanted, 1 << tl.arange(0, SEGMENT // THREADS)[None, :], 0), 1)
        firsts = start + tl.arange(0, THREADS)
        listed = extend_list(summary(row, CHUNK_LIST), listed, room, firsts, bits, THREADS, 4)
        start += SEGMENT
    tl.debug_barrier()
    return listed


@triton.jit
def listed_chunks(row: Row, places: tl.tensor, listed: tl.tensor) -> tl.tensor:
    return tl.load(summary(row, CHUNK_LIST) + places, mask=places < listed, other=-1)
