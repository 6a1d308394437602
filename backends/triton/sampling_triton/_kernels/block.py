"""Summarises one block of a row.

Every chunk and every block gets its best logit. The row's flags may also ask for an upper bound on each
chunk's scores, for each block's weight, and for the best logits and the weights of the raw row.

No program knows the row's best logit yet. So a chunk's score bound is relative to the chunk's best logit, and
a block's weight to the block's. `finish` shifts both.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from .adjust import (
    MARKED_PER_ROUND,
    adjust_next_marked,
    combine_bans,
    marked_words,
    read_chunks,
    scan_adjusts_marked,
)
from .arguments import Slots
from .bans import write_own_bans
from .keys import to_order
from .layout import (
    BANS,
    BITMASK,
    BLOCK_BEST,
    BLOCK_CHUNKS,
    BLOCK_NAN,
    CHUNK,
    CHUNK_BEST,
    CHUNK_LIST,
    CHUNK_SCORE_BOUND,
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
from .numerics import INF, INTERPRETED, as_float, count_bits, without_nans
from .recent import recent_of_row
from .reduce import (
    bests_of_chunks,
    half_gaps_in_chunks,
    magnitudes_of_chunks,
    per_chunk,
    store_block_best,
    store_block_weight,
    weights_of_chunks,
)
from .repeats import write_losses
from .row import (
    Row,
    lanes_in_pieces,
    load_bitmask,
    load_logits,
    scanned_block,
    scanned_chunks,
    scratch_array,
    widen,
)

# A block is *crowded* if one of its chunks has more marked tokens than this. It is then quicker to adjust all
# its tokens, CROWDED_CHUNKS chunks at a time.
MAX_MARKED = tl.constexpr(6)
CROWDED_CHUNKS = tl.constexpr(16)


class Marks(NamedTuple):
    """A word for each of a block's chunks, and the most marked tokens that the scan must adjust in any."""

    allowed: tl.tensor
    seen: tl.tensor
    biased: tl.tensor
    most: tl.tensor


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
def _weights_and_costs(
    row: Row, values: tl.tensor, tokens: tl.tensor, bests: tl.tensor, scale: tl.tensor, stream: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """Each chunk's weight and its lowest rough cost, as far as the row needs them."""
    weights, costs = tl.zeros(bests.shape, tl.int32), tl.full(bests.shape, INF, tl.float32)
    if (row.flags & (SCAN_WEIGHTS | SCAN_SCORES)) != 0:
        gaps = half_gaps_in_chunks(values, bests)
        if (row.flags & SCAN_WEIGHTS) != 0:
            weights = weights_of_chunks(gaps, scale)
        if (row.flags & SCAN_SCORES) != 0:
            token_costs = rough_costs(gaps, scale, stream, tokens)
            if INTERPRETED:
                token_costs = -without_nans(-token_costs)
            costs = per_chunk(token_costs, tl.min)
    return weights, costs


@triton.jit
def _store_chunks(row: Row, chunks: tl.tensor, bests: tl.tensor, costs: tl.tensor) -> None:
    tl.store(scratch_array(row, CHUNK_BEST) + chunks, bests.to(tl.int32, bitcast=True))
    if (row.flags & SCAN_SCORES) != 0:
        tl.store(
            scratch_array(row, CHUNK_SCORE_BOUND) + chunks, score_bound(costs).to(tl.int32, bitcast=True)
        )


@triton.jit
def _summarise_raw(row: Row, chunks: tl.tensor, values: tl.tensor) -> None:
    """Raw logprobs have a temperature of 1, which is a scale of 2."""
    if (row.flags & SCAN_RAW) != 0:
        bests = bests_of_chunks(values)
        tl.store(scratch_array(row, RAW_CHUNK_BEST) + chunks, bests.to(tl.int32, bitcast=True))
        best_order, best_pointer = (
            tl.max(to_order(bests)),
            row.scratch + RAW_BLOCK_BEST + scanned_block(row.logits),
        )
        tl.store(best_pointer, best_order)
        weights = weights_of_chunks(half_gaps_in_chunks(values, bests), 2.0)
        store_block_weight(best_pointer, best_order, bests, weights, 2.0)


@triton.jit(noinline=True)
def summarise_in_parts(row: Row, block: tl.tensor, scale: tl.tensor, stream: tl.tensor) -> None:
    """Adjust all of a block's tokens, and store its summaries but for BLOCK_NAN and the raw ones.

    It goes in parts, to need few registers. Their weights wait in CHUNK_LIST, which is free until the draw.
    """
    tl.debug_barrier()
    first_chunk = block * BLOCK_CHUNKS
    stored_weights, start = scratch_array(row, CHUNK_LIST), first_chunk
    while start < first_chunk + BLOCK_CHUNKS:
        part = start + tl.arange(0, CROWDED_CHUNKS)
        adjusted, tokens = read_chunks(row, part[:, None], part[:, None] >= 0)
        bests = bests_of_chunks(adjusted)
        weights, costs = _weights_and_costs(row, adjusted, tokens, bests, scale, stream)
        _store_chunks(row, part, bests, costs)
        tl.store(stored_weights + part, weights)
        start += CROWDED_CHUNKS
    tl.debug_barrier()
    chunks = first_chunk + tl.arange(0, BLOCK_CHUNKS)
    bests = as_float(tl.load(scratch_array(row, CHUNK_BEST) + chunks))
    best_order, best_pointer = tl.max(to_order(bests)), row.scratch + BLOCK_BEST + block
    tl.store(best_pointer, best_order)
    if (row.flags & SCAN_WEIGHTS) != 0:
        store_block_weight(best_pointer, best_order, bests, tl.load(stored_weights + chunks), scale)
    tl.debug_barrier()


@triton.jit
def no_marks(row: Row, chunks: tl.tensor, bitmask_words: tl.tensor) -> Marks:
    allowed = combine_bans(row, bitmask_words, chunks, chunks >= 0)
    return Marks(allowed, tl.zeros_like(chunks), tl.zeros_like(chunks), tl.zeros((), tl.int32))


@triton.jit
def find_marks(row: Row, chunks: tl.tensor, bitmask_words: tl.tensor) -> Marks:
    allowed = combine_bans(row, bitmask_words, chunks, chunks >= 0)
    seen, biased, most = tl.zeros_like(chunks), tl.zeros_like(chunks), tl.zeros((), tl.int32)
    if scan_adjusts_marked(row):
        seen, biased = marked_words(row, chunks, chunks >= 0)
        most = tl.max(count_bits((seen | biased) & allowed))
    return Marks(allowed, seen, biased, most)


@triton.jit
def summarise(
    row: Row,
    marks: Marks,
    scale: tl.tensor,
    stream: tl.tensor,
    loaded: tl.tensor,  # the block's logits, from `load_block` or `load_logits`
    raw: tl.tensor,  # the raw logits likewise, or None if `loaded` are the raw ones
) -> None:
    """Summarise this program's block, which is not crowded.

    Marked tokens are adjusted twice: before the others for the chunks' best logits, and after them for the
    weights and the scores. At both times few registers are in use, so this costs less than keeping them.
    """
    block = scanned_block(row.logits)
    chunks, marked = (
        block * BLOCK_CHUNKS + tl.arange(0, BLOCK_CHUNKS),
        (marks.seen | marks.biased) & marks.allowed,
    )
    bests, remaining, taken = tl.full(chunks.shape, -INF, tl.float32), marked, 0
    # Where the compiler knows that nothing is marked, these branches let it drop the loops.
    if marks.most > 0:
        while marks.most > taken:
            adjusted, _, remaining = adjust_next_marked(row, chunks, remaining, marks.seen, marks.biased)
            bests = tl.maximum(bests, tl.max(adjusted, 1))
            taken += MARKED_PER_ROUND

    values = widen(loaded)
    magnitudes = magnitudes_of_chunks(values)
    if raw is None:
        _summarise_raw(row, chunks, values)
    else:
        magnitudes += magnitudes_of_chunks(widen(raw))
        _summarise_raw(row, chunks, widen(raw))
    if ((row.flags & (BANS | BITMASK)) | marks.most) != 0:
        is_plain = ((marks.allowed & ~marked)[:, None, None] & (1 << lanes_in_pieces())) != 0
        values = tl.where(is_plain, values, -INF)
    bests = tl.maximum(bests, bests_of_chunks(values))
    tokens = chunks[:, None, None] * CHUNK + lanes_in_pieces()
    weights, costs = _weights_and_costs(row, values, tokens, bests, scale, stream)
    if marks.most > 0:
        while ((row.flags & (SCAN_WEIGHTS | SCAN_SCORES)) != 0) & (taken > 0):
            adjusted, ids, marked = adjust_next_marked(row, chunks, marked, marks.seen, marks.biased)
            more_weights, more_costs = _weights_and_costs(row, adjusted, ids, bests, scale, stream)
            weights, costs = weights + more_weights, tl.minimum(costs, more_costs)
            taken -= MARKED_PER_ROUND
    _store_chunks(row, chunks, bests, costs)
    best_order = store_block_best(row, block, bests, magnitudes)
    if (row.flags & SCAN_WEIGHTS) != 0:
        store_block_weight(row.scratch + BLOCK_BEST + block, best_order, bests, weights, scale)


@triton.jit(noinline=True)
def summarise_thoroughly(
    row: Row, slots: Slots, scale: tl.tensor, stream: tl.tensor, SPECULATES: tl.constexpr
) -> None:
    """Summarise a block that is crowded, or whose logits depend on the request's latest tokens.

    It loads the logits again, so that no value outlives the call and costs other blocks a register.
    """
    block = scanned_block(row.logits)
    first_chunk = block * BLOCK_CHUNKS
    end_chunk, chunks = first_chunk + BLOCK_CHUNKS, first_chunk + tl.arange(0, BLOCK_CHUNKS)
    if ((row.flags & MOVING_BANS) != 0) & SPECULATES:
        write_own_bans(row, slots, first_chunk, end_chunk, ALLOWS_STOP_IDS=False)
    if scan_writes_losses(row):
        is_alone = (row.flags & UPPER_BOUNDS) != 0
        write_losses(
            row, recent_of_row(row, slots), first_chunk, tl.where(is_alone, scanned_chunks(row)[1], end_chunk)
        )
    loaded = load_logits(row.logits, chunks[:, None, None] * CHUNK + lanes_in_pieces(), True)
    marks = find_marks(row, chunks, load_bitmask(row.bitmask, chunks, chunks >= 0))
    if marks.most > MAX_MARKED:
        magnitudes = magnitudes_of_chunks(loaded.to(tl.float32))
        tl.store(row.scratch + BLOCK_NAN + block, tl.max((magnitudes != magnitudes).to(tl.int32)))
        _summarise_raw(row, chunks, loaded.to(tl.float32))
        summarise_in_parts(row, block, scale, stream)
    else:
        summarise(row, marks, scale, stream, loaded, None)
