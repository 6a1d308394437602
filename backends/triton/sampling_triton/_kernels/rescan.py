"""Scans some blocks of a row again, in the two rare cases in which the scan's summaries will not do.

A row with UPPER_BOUNDS is scanned without the bans of 2.8. Its bounds still hold, but they may hide that the
row is empty, or claim an infinite best. If they might, the finish makes them exact.

That a row is empty, so that 2.9 lifts the ban on its stop ids, is known only after the scan. The finish then
gives the row its own bans, in which they are allowed. Every other token is still -inf, so only the stop ids'
blocks change.
"""

import triton
import triton.language as tl

from .adjust import read_chunks
from .arguments import Slots
from .bans import load_stop_ids, write_own_bans
from .batch import PAST_L1
from .block import store_score_bounds
from .keys import MINUS_INF_ORDER, to_order
from .layout import (
    BLOCK_BEST,
    BLOCK_CHUNKS,
    CHUNK,
    CHUNK_BEST,
    CHUNK_WEIGHT,
    MAX_BLOCKS,
    MIN_TOKENS,
    MOVING_BANS,
    NGRAM_BAN,
    REPEATED,
    SCAN_SCORES,
    SCAN_WEIGHTS,
    UPPER_BOUNDS,
)
from .numerics import INF, as_float
from .reduce import half_gaps_in_chunks, store_block_weight, weights_of_chunks
from .row import Row, holds, scanned_chunks, scratch_array, with_own_bans
from .summaries import THREADS, Ranking, best_of_blocks


@triton.jit(noinline=True)
def _summarise_again(row: Row, block: tl.tensor, scale: tl.tensor, stream: tl.tensor) -> None:
    """Adjust all of a block's tokens, and store its summaries but for BLOCK_NAN and the raw ones.

    Each thread takes one token at a time, which keeps this rare code short.
    """
    tl.debug_barrier()
    first_chunk = block * BLOCK_CHUNKS
    stored_weights, start = scratch_array(row, CHUNK_WEIGHT), first_chunk
    while start < first_chunk + BLOCK_CHUNKS:
        part = start + tl.arange(0, THREADS // CHUNK)
        adjusted, tokens = read_chunks(row, part[:, None], part[:, None] >= 0)
        bests = tl.max(adjusted, 1)
        gaps = half_gaps_in_chunks(adjusted, bests)
        tl.store(scratch_array(row, CHUNK_BEST) + part, bests.to(tl.int32, bitcast=True))
        tl.store(stored_weights + part, weights_of_chunks(gaps, scale))
        if (row.flags & SCAN_SCORES) != 0:
            store_score_bounds(row, part, gaps, tokens, scale, stream)
        start += THREADS // CHUNK
    tl.debug_barrier()
    chunks = first_chunk + tl.arange(0, BLOCK_CHUNKS)
    bests = as_float(tl.load(scratch_array(row, CHUNK_BEST) + chunks))
    best_order, best_pointer = tl.max(to_order(bests)), row.scratch + BLOCK_BEST + block
    tl.store(best_pointer, best_order)
    if (row.flags & SCAN_WEIGHTS) != 0:
        store_block_weight(best_pointer, best_order, bests, tl.load(stored_weights + chunks), scale)
    tl.debug_barrier()


@triton.jit
def bans_stop_ids(row: Row, output_length: tl.tensor) -> tl.tensor:
    return ((row.flags & MOVING_BANS) != 0) & (output_length < tl.load(row.slot + MIN_TOKENS))


@triton.jit
def allow_stop_ids(row: Row, slots: Slots) -> None:
    """The row must have its own bans."""
    write_own_bans(row, slots, tl.zeros_like(row.chunk_count), row.chunk_count, ALLOWS_STOP_IDS=True)


@triton.jit(noinline=True)
def _best_with_stop_ids(row: Row, slots: Slots, scale: tl.tensor, stream: tl.tensor) -> tl.tensor:
    allow_stop_ids(row, slots)
    stop_ids = load_stop_ids(row.slot)
    blocks = tl.where(
        (stop_ids >= 0) & holds(row.logits, stop_ids), stop_ids // (BLOCK_CHUNKS * CHUNK), MAX_BLOCKS
    )
    block = tl.min(blocks)
    while block < MAX_BLOCKS:
        _summarise_again(row, block, scale, stream)
        block = tl.min(tl.where(blocks > block, blocks, MAX_BLOCKS))
    return best_of_blocks(row, BLOCK_BEST)[0]


@triton.jit(noinline=True)
def _best_after_bans(row: Row, best: tl.tensor) -> tl.tensor:
    """A finite bound may stand if some chunk holds a token that is left, and none that repeats."""
    first, end = scanned_chunks(row)
    is_left, start = tl.zeros((), tl.int32), first
    while (is_left == 0) & (end > start):
        chunks = start + tl.arange(0, BLOCK_CHUNKS)
        bests = as_float(tl.load(scratch_array(row, CHUNK_BEST) + chunks))
        repeated = tl.load(scratch_array(row, REPEATED) + chunks, cache_modifier=PAST_L1)
        is_left = tl.max(((bests > -INF) & (repeated == 0)).to(tl.int32))
        start += BLOCK_CHUNKS
    if (is_left == 0) | (best == INF):
        block = first // BLOCK_CHUNKS
        while block < end // BLOCK_CHUNKS:
            if tl.load(row.scratch + BLOCK_BEST + block) > MINUS_INF_ORDER:
                # A row with UPPER_BOUNDS has neither weights nor scores, so it needs no scale and no stream.
                _summarise_again(row, block, tl.zeros((), tl.float32), tl.zeros((), tl.uint32))
            block += 1
        best = best_of_blocks(row, BLOCK_BEST)[0]
    return best


@triton.jit
def rank_row(
    row: Row,
    slots: Slots,
    is_forced: tl.tensor,
    scale: tl.tensor,
    stream: tl.tensor,
    output_length: tl.tensor,
    YIELDS: tl.constexpr,
) -> tuple[Ranking, tl.tensor, tl.tensor]:
    """The distribution that a scanned row is drawn from, unless it is forced.

    It also returns whether the row has a NaN, and whether 2.9 has lifted the ban on its stop ids.
    """
    best, has_nan = best_of_blocks(row, BLOCK_BEST)
    if (row.flags & (NGRAM_BAN | UPPER_BOUNDS)) == NGRAM_BAN | UPPER_BOUNDS:
        best = _best_after_bans(row, best)
    lifts = tl.zeros((), tl.int1)
    if YIELDS:
        lifts = (best == -INF) & ~is_forced & bans_stop_ids(row, output_length)
        row = with_own_bans(row, lifts)
        if lifts:
            best = _best_with_stop_ids(row, slots, scale, stream)
    return Ranking(row, scratch_array(row, CHUNK_BEST), best, scale), has_nan, lifts
