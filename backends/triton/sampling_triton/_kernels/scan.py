"""A step's first launch: reads each logit once, and leaves a summary of every chunk.

Every chunk and every block gets its best logit. The row's flags may also ask for a ceiling on each chunk's
scores, for each block's weight, and for the same of the raw logits.
"""

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from .history import noise_stream, pending_length
from .inputs import UNSPECIALISED_INPUTS, locate, logits_at
from .layout import (
    BANS,
    BLOCK_BEST,
    BLOCK_CHUNKS,
    BLOCK_NAN,
    CHUNK,
    CHUNK_BEST,
    CHUNK_BONUS,
    CHUNK_LIST,
    FINISHED,
    GRAMMAR,
    MAX_BLOCKS,
    RAW_BEST,
    RAW_BLOCK_BEST,
    SCALE,
    SCAN_NOISE,
    SCAN_RAW,
    SCAN_WEIGHTS,
)
from .numerics import (
    INF,
    INTERPRETED,
    as_float,
    chunk_weights,
    count_bits,
    half_gap,
    log_weight,
    ordered,
    rough_scores,
    row_weight,
    score_ceiling,
    unordered,
    without_nans,
)
from .row import (
    PICKS,
    Row,
    Run,
    block_lanes,
    grammar_words_at,
    less_bans,
    load_logits,
    marked_words,
    open_row,
    pick,
    read_chunks,
    scan_adjusts,
    slot_of,
    summary,
)
from .speculation import apply_pending_bans

# A block with more marked tokens than this in one chunk is adjusted whole, CROWDED_CHUNKS at a time.
MOST_PICKED = tl.constexpr(6)
CROWDED_CHUNKS = tl.constexpr(16)


@triton.jit
def _best(values: tl.tensor) -> tl.tensor:
    """Of each chunk. A GPU's maximum passes over a NaN, as 2.2 asks; the interpreter's may not."""
    if INTERPRETED:
        values = without_nans(values)
    if len(values.shape) == 3:
        values = tl.max(values, 2)
    return without_nans(tl.max(values, 1))


@triton.jit
def _half_gaps(values: tl.tensor, best: tl.tensor) -> tl.tensor:
    reference = tl.where(tl.abs(best) == INF, 0.0, best)[:, None]
    if len(values.shape) == 3:
        reference = reference[:, :, None]
    return half_gap(values, reference)


@triton.jit
def _weigh(half_gaps: tl.tensor, scale: tl.tensor) -> tl.tensor:
    weights = chunk_weights(without_nans(half_gaps), scale)
    if len(half_gaps.shape) == 3:
        weights = tl.sum(weights, 2)
    return tl.sum(weights, 1)


@triton.jit
def _least(values: tl.tensor) -> tl.tensor:
    if INTERPRETED:
        values = tl.where(values == values, values, INF)
    if len(values.shape) == 3:
        values = tl.min(values, 2)
    return tl.min(values, 1)


@triton.jit
def _odds(
    row: Row, values: tl.tensor, tokens: tl.tensor, best: tl.tensor, scale: tl.tensor, stream: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """Each chunk's weight and its best rough score, where the row needs them."""
    weight, score = tl.zeros(best.shape, tl.int32), tl.full(best.shape, INF, tl.float32)
    if (row.flags & (SCAN_WEIGHTS | SCAN_NOISE)) != 0:
        gaps = _half_gaps(values, best)
        if (row.flags & SCAN_WEIGHTS) != 0:
            weight = _weigh(gaps, scale)
        if (row.flags & SCAN_NOISE) != 0:
            score = _least(rough_scores(gaps, scale, stream, tokens))
    return weight, score


@triton.jit
def _store_chunks(row: Row, chunks: tl.tensor, best: tl.tensor, score: tl.tensor) -> None:
    tl.store(summary(row, CHUNK_BEST) + chunks, best.to(tl.int32, bitcast=True))
    if (row.flags & SCAN_NOISE) != 0:
        tl.store(summary(row, CHUNK_BONUS) + chunks, score_ceiling(score).to(tl.int32, bitcast=True))


@triton.jit
def _store_block_weight(
    own_best: tl.tensor, order: tl.tensor, best: tl.tensor, weight: tl.tensor, scale: tl.tensor
) -> None:
    block_best = unordered(order)
    lead = tl.where(tl.abs(block_best) == INF, -INF, log_weight(best, block_best, scale))
    tl.store(
        own_best + MAX_BLOCKS, tl.sum(row_weight(weight, lead)).to(tl.float32).to(tl.int32, bitcast=True)
    )


@triton.jit
def _magnitudes(values: tl.tensor) -> tl.tensor:
    """Of each chunk. The sum is NaN just if one of its logits is, and costs less than comparing each."""
    return tl.sum(tl.sum(tl.abs(values), 2), 1)


@triton.jit
def _summarise_raw(row: Row, block: tl.tensor, values: tl.tensor) -> None:
    if (row.flags & SCAN_RAW) != 0:
        best = _best(values)
        tl.store(summary(row, RAW_BEST) + block, best.to(tl.int32, bitcast=True))
        order, own_best = tl.max(ordered(best)), row.scratch + RAW_BLOCK_BEST + tl.program_id(1)
        tl.store(own_best, order)
        _store_block_weight(own_best, order, best, _weigh(_half_gaps(values, best), 2.0), 2.0)


@triton.jit
def _summarise_crowded(
    row: Row, first: tl.tensor, scale: tl.tensor, stream: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """In parts, or this rare branch would cost every program its registers. Returns bests and weights."""
    weights, start = summary(row, CHUNK_LIST), first  # The list is not yet in use.
    while start < first + BLOCK_CHUNKS:
        part = start + tl.arange(0, CROWDED_CHUNKS)
        adjusted, ids = read_chunks(row, part[:, None], part[:, None] >= 0)
        best = _best(adjusted)
        weight, score = _odds(row, adjusted, ids, best, scale, stream)
        _store_chunks(row, part, best, score)
        tl.store(weights + part, weight)
        start += CROWDED_CHUNKS
    tl.debug_barrier()
    block = first + tl.arange(0, BLOCK_CHUNKS)
    return as_float(tl.load(summary(row, CHUNK_BEST) + block)), tl.load(weights + block)


@triton.jit
def _summarise(row: Row, first: tl.tensor, loaded: tl.tensor, raw: tl.tensor, grammar: tl.tensor) -> None:
    """`raw` is None if `loaded` are. Marked tokens come first and last, when few registers are in use."""
    block = first + tl.arange(0, BLOCK_CHUNKS)
    scale, stream = as_float(tl.load(row.slot + SCALE)), tl.full((), 0, tl.uint32)
    if (row.flags & SCAN_NOISE) != 0:
        stream = noise_stream(row.slot, pending_length(row))
    allowed = less_bans(row, grammar, block, block >= 0)
    seen, biased, most_marked = tl.zeros_like(block), tl.zeros_like(block), tl.zeros_like(first)
    if scan_adjusts(row):
        seen, biased = marked_words(row, block, block >= 0)
        most_marked = tl.max(count_bits((seen | biased) & allowed))
    marked, crowded = (seen | biased) & allowed, most_marked > MOST_PICKED
    best, left, picked = tl.full(block.shape, -INF, tl.float32), marked, 0
    while ~crowded & (most_marked > picked):
        picks, _, left = pick(row, block, left, seen, biased)
        best = tl.maximum(best, tl.max(picks, 1))
        picked += PICKS

    values = loaded.to(tl.float32)
    magnitudes = _magnitudes(values)
    if raw is None:
        _summarise_raw(row, block, values)
    else:
        magnitudes += _magnitudes(raw.to(tl.float32))
        _summarise_raw(row, block, raw.to(tl.float32))
    if crowded:
        best, weight = _summarise_crowded(row, first, scale, stream)
    else:
        if ((row.flags & (BANS | GRAMMAR)) | most_marked) != 0:
            values = tl.where(((allowed & ~marked)[:, None, None] & (1 << block_lanes())) != 0, values, -INF)
        best = tl.maximum(best, _best(values))
        weight, score = _odds(row, values, block[:, None, None] * CHUNK + block_lanes(), best, scale, stream)
        while ((row.flags & (SCAN_WEIGHTS | SCAN_NOISE)) != 0) & (picked > 0):
            picks, picked_ids, marked = pick(row, block, marked, seen, biased)
            picks_weight, picks_score = _odds(row, picks, picked_ids, best, scale, stream)
            weight, score, picked = weight + picks_weight, tl.minimum(score, picks_score), picked - PICKS
        _store_chunks(row, block, best, score)

    order, has_nan = tl.split(tl.max(tl.join(ordered(best), (magnitudes != magnitudes).to(tl.int32)), 0))
    own_best = row.scratch + BLOCK_BEST + tl.program_id(1)
    tl.store(own_best, order)
    tl.store(row.scratch + BLOCK_NAN + tl.program_id(1), has_nan)
    if (row.flags & SCAN_WEIGHTS) != 0:
        _store_block_weight(own_best, order, best, weight, scale)


@triton.jit(do_not_specialize=UNSPECIALISED_INPUTS)
def scan(
    logits: tl.tensor,  # [rows, positions, width]
    row_stride: tl.int64,
    position_stride: tl.int64,
    column_stride: tl.tensor,  # None is 1
    raw: tl.tensor,  # [rows, width]. None: `logits` are raw, and are to be adjusted
    raw_row_stride: tl.int64,
    raw_column_stride: tl.tensor,
    grammar: tl.tensor,  # int32 [rows, positions, grammar_words]
    grammar_row_stride: tl.int64,
    grammar_position_stride: tl.int64,
    grammar_stride: tl.int64,
    grammar_words: tl.int32,
    pending: tl.tensor,  # [rows, pending_count]. Position p has all but the last positions - 1 - p
    pending_row_stride: tl.int64,
    pending_stride: tl.int64,
    pending_count: tl.int32,
    positions: tl.int32,
    scratch: tl.tensor,  # int32 [slots, scratch_size], or if it SPECULATES [rows, positions, scratch_size]
    scratch_size: tl.int32,
    state: tl.tensor,  # int32 [slots, slot_size]
    row_slots: tl.tensor,  # int32 [max_rows]
    max_rows: tl.int32,
    slot_size: tl.int32,
    pitch: tl.int32,
    vocab_size: tl.int32,
    ALIGNED: tl.constexpr,  # vocab_size and the strides of rows and positions are multiples of PIECE
    SPECULATES: tl.constexpr,  # if not, there is one position, and nothing is pending
    OVERLAP: tl.constexpr,
) -> None:
    if OVERLAP:
        # In this order, so that `finish`, too, starts after all that came before.
        gdc_wait()
        gdc_launch_dependents()
    place, index, position, pending_count = locate(positions, pending_count, SPECULATES)
    own = logits_at(
        logits, index * row_stride + position * position_stride, column_stride, vocab_size, ALIGNED
    )
    first = tl.program_id(1) * BLOCK_CHUNKS
    block = first + tl.arange(0, BLOCK_CHUNKS)
    tokens = block[:, None, None] * CHUNK + block_lanes()
    mask_start = grammar + index * grammar_row_stride + position * grammar_position_stride
    mask = Run(mask_start, grammar_stride, grammar_words)
    loaded, mask_words = load_logits(own, tokens, True), grammar_words_at(mask, block, block >= 0)
    slot = slot_of(row_slots, max_rows, index)
    # These loads are to travel while the slot is looked up. Left free, the assembler moves them after that.
    tl.debug_barrier()
    if slot >= 0:
        row = open_row(
            own, mask,
            Run(pending + index * pending_row_stride, pending_stride, pending_count),
            state + slot * slot_size, scratch + (place if SPECULATES else slot) * scratch_size,
            pitch, raw is None, SPECULATES,
        )  # fmt: skip
        if SPECULATES:
            tl.store(row.scratch + FINISHED, 0, mask=first == 0)
            apply_pending_bans(row, first)
        if raw is None:
            _summarise(row, first, loaded, None, mask_words)
        else:
            raw_row = logits_at(raw, index * raw_row_stride, raw_column_stride, vocab_size, ALIGNED)
            _summarise(row, first, loaded, load_logits(raw_row, tokens, True), mask_words)
