"""Summarises one block of a row.

Every chunk and every block gets its best logit. The row's flags may also ask for an upper bound on each
chunk's scores, for each chunk's and block's weight, and for the best logits and the weights of the raw row.

No program knows the row's best logit yet. So a chunk's score bound is relative to the chunk's best logit, and
a block's weight to the block's. `finish` shifts both.
"""

import triton
import triton.language as tl

from .adjust import Marks, adjust_chunks, combine_bans, marked_lanes, marked_words, scan_adjusts_marked
from .arguments import Slots
from .bans import write_own_bans
from .chunks import Loaded, is_inner, load_chunks, widen
from .layout import (
    BANS,
    BITMASK,
    BLOCK_BEST,
    BLOCK_CHUNKS,
    BLOCK_NAN,
    CHUNK,
    CHUNK_BEST,
    CHUNK_SCORE_BOUND,
    CHUNK_WEIGHT,
    MOVING_BANS,
    RAW_BLOCK_BEST,
    RAW_CHUNK_BEST,
    REPEATS,
    SCAN_RAW,
    SCAN_SCORES,
    SCAN_WEIGHTS,
    UPPER_BOUNDS,
)
from .noise import rough_costs, score_bound
from .numerics import INTERPRETED, count_bits, without_nans
from .recent import recent_of_row
from .reduce import (
    bests_of_block,
    clean_block,
    half_gaps_in_chunks,
    per_chunk,
    store_block_weight,
    weights_of_chunks,
)
from .repeats import write_losses
from .row import Columns, Row, lanes_in_pieces, load_bitmask, scanned_block, scanned_chunks, scratch_array


@triton.jit
def chunks_of_block(logits: Columns) -> tl.tensor:
    """Those of this program of a scan."""
    return scanned_block(logits) * BLOCK_CHUNKS + tl.arange(0, BLOCK_CHUNKS)


@triton.jit
def load_block(logits: Columns, mask: tl.tensor) -> Loaded:
    """This program's logits. They leave the L2 cache first, so that the summaries stay there."""
    first_chunk = scanned_block(logits) * BLOCK_CHUNKS
    are_inner = is_inner(logits, first_chunk, first_chunk + BLOCK_CHUNKS) & mask
    return load_chunks(logits, chunks_of_block(logits), mask, are_inner, "evict_first")


@triton.jit
def scan_writes_losses(row: Row) -> tl.tensor:
    """Each program writes its own block's losses before it needs them.

    With UPPER_BOUNDS only the finish needs any, and the first program writes them all while the others scan.
    """
    return ((row.flags & REPEATS) != 0) & (((row.flags & UPPER_BOUNDS) == 0) | (tl.program_id(1) == 0))


@triton.jit
def needs_only_bests(row: Row) -> tl.tensor:
    return ((row.flags & (SCAN_SCORES | SCAN_WEIGHTS | SCAN_RAW)) == 0) & ~scan_adjusts_marked(row)


@triton.jit
def store_bests(row: Row, bests: tl.tensor, best_order: tl.tensor, ARE_RAW: tl.constexpr = False) -> None:
    """Store the best logits of this program's chunks, and the order of its block's."""
    chunk_bests = scratch_array(row, RAW_CHUNK_BEST if ARE_RAW else CHUNK_BEST)
    tl.store(chunk_bests + chunks_of_block(row.logits), bests.to(tl.int32, bitcast=True))
    tl.store(
        row.scratch + (RAW_BLOCK_BEST if ARE_RAW else BLOCK_BEST) + scanned_block(row.logits), best_order
    )


@triton.jit
def store_score_bounds(
    row: Row, chunks: tl.tensor, gaps: tl.tensor, tokens: tl.tensor, scale: tl.tensor, stream: tl.tensor
) -> None:
    """`gaps` are from `half_gaps_in_chunks`."""
    costs = rough_costs(gaps, scale, stream, tokens)
    if INTERPRETED:
        costs = -without_nans(-costs)
    bounds = score_bound(per_chunk(costs, tl.min))
    tl.store(scratch_array(row, CHUNK_SCORE_BOUND) + chunks, bounds.to(tl.int32, bitcast=True))


@triton.jit
def _summarise_raw(row: Row, values: tl.tensor, bests: tl.tensor, best_order: tl.tensor) -> None:
    """Raw logprobs have a temperature of 1, which is a scale of 2."""
    if (row.flags & SCAN_RAW) != 0:
        store_bests(row, bests, best_order, ARE_RAW=True)
        best_pointer = row.scratch + RAW_BLOCK_BEST + scanned_block(row.logits)
        weights = weights_of_chunks(half_gaps_in_chunks(values, bests), 2.0)
        store_block_weight(best_pointer, best_order, bests, weights, 2.0)


@triton.jit
def summarise(
    row: Row,
    bitmask_words: tl.tensor,
    scale: tl.tensor,
    stream: tl.tensor,
    loaded: Loaded,
    raw: Loaded,  # None if `loaded` are the raw ones
) -> None:
    """Summarise this program's block."""
    block, chunks = scanned_block(row.logits), chunks_of_block(row.logits)
    marks = Marks(combine_bans(row, bitmask_words, chunks, chunks >= 0), chunks * 0, chunks * 0)
    if scan_adjusts_marked(row):
        seen, biased = marked_words(row, chunks, chunks >= 0)
        marks = Marks(marks.allowed, seen, biased)
    values, bests, best_order, has_nan = clean_block(widen(loaded))
    if raw is None:
        _summarise_raw(row, values, bests, best_order)
    else:
        raw_values, raw_bests, raw_order, raw_has_nan = clean_block(widen(raw))
        _summarise_raw(row, raw_values, raw_bests, raw_order)
        has_nan |= raw_has_nan
    tl.store(row.scratch + BLOCK_NAN + block, has_nan.to(tl.int32))

    most = tl.zeros((), tl.int32)
    if scan_adjusts_marked(row):
        most = tl.max(count_bits(marked_lanes(marks)))
    if ((row.flags & (BANS | BITMASK)) | most) != 0:
        values = adjust_chunks(row, values, chunks, marks, most)
        bests, best_order = bests_of_block(values)
    store_bests(row, bests, best_order)
    if (row.flags & (SCAN_WEIGHTS | SCAN_SCORES)) != 0:
        gaps = half_gaps_in_chunks(values, bests)
        if (row.flags & SCAN_WEIGHTS) != 0:
            weights = weights_of_chunks(gaps, scale)
            tl.store(scratch_array(row, CHUNK_WEIGHT) + chunks, weights)
            store_block_weight(row.scratch + BLOCK_BEST + block, best_order, bests, weights, scale)
        if (row.flags & SCAN_SCORES) != 0:
            store_score_bounds(
                row, chunks, gaps, chunks[:, None, None] * CHUNK + lanes_in_pieces(), scale, stream
            )


@triton.jit(noinline=True)
def summarise_with_history(
    row: Row, slots: Slots, scale: tl.tensor, stream: tl.tensor, SPECULATES: tl.constexpr
) -> None:
    """Summarise a block whose logits depend on the request's latest tokens.

    It loads the logits again, so that no value outlives the call and costs other blocks a register.
    """
    first_chunk, chunks = scanned_block(row.logits) * BLOCK_CHUNKS, chunks_of_block(row.logits)
    end_chunk = first_chunk + BLOCK_CHUNKS
    if ((row.flags & MOVING_BANS) != 0) & SPECULATES:
        write_own_bans(row, slots, first_chunk, end_chunk, ALLOWS_STOP_IDS=False)
    if scan_writes_losses(row):
        is_alone = (row.flags & UPPER_BOUNDS) != 0
        write_losses(
            row, recent_of_row(row, slots), first_chunk, tl.where(is_alone, scanned_chunks(row)[1], end_chunk)
        )
    bitmask_words = load_bitmask(row.bitmask, chunks, chunks >= 0)
    summarise(row, bitmask_words, scale, stream, load_block(row.logits, True), None)
