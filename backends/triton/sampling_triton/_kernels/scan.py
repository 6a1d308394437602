"""A step's first launch: reads each logit once, and leaves a summary of every chunk in the slot.

Every chunk gets its best adjusted logit. The row's flags may also ask for its weight, its least hash,
and the best and the weight of its raw logits.
"""

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents

from .layout import (
    ADJUSTMENTS,
    BIASED,
    CHUNK,
    CHUNK_BEST,
    CHUNK_HASH,
    CHUNK_WEIGHT,
    NAN_BLOCKS,
    PENALISED,
    RAW_BEST,
    RAW_WEIGHT,
    SCALE,
    SCAN_HASHES,
    SCAN_RAW,
    SCAN_WEIGHTS,
)
from .numerics import INF, as_float, coarse_hash, count_bits, log_weight
from .row import Row, adjust, allowed_words, array, marked_words, noise_stream, open_row, read_logits, slot_of

# Most chunks have few tokens to adjust. Up to this many are picked out, and adjusted on their own.
PICKED = tl.constexpr(4)


@triton.jit
def _weigh(values: tl.tensor, best: tl.tensor, scale: tl.tensor) -> tl.tensor:
    """Each chunk's weight relative to its own best. The mantissa of 1 + w is w in fixed point."""
    reference = tl.where(tl.abs(best) == INF, 0.0, best)[:, None]
    weights = tl.exp(log_weight(values, reference, scale))
    return tl.sum((weights + 1.0).to(tl.int32, bitcast=True) - 0x3F800000, 1)


@triton.jit
def _pick(row: Row, chunks: tl.tensor, marked: tl.tensor, seen: tl.tensor, biased: tl.tensor) -> tl.tensor:
    """The adjusted logits of each chunk's marked tokens, `[n, PICKED]`, filled up with -inf."""
    place = tl.arange(0, PICKED)[None, :]
    rest = marked + tl.zeros_like(place)
    for skipped in tl.static_range(1, PICKED):
        rest = tl.where(place >= skipped, rest & (rest - 1), rest)
    # The lowest set bit is a power of two, so its exponent is its lane.
    lanes = ((rest & -rest).to(tl.float32).to(tl.int32, bitcast=True) >> 23) + 1 & 31
    tokens = chunks * CHUNK + lanes
    values = read_logits(row.logits, row.column_stride, tokens, rest != 0)
    return adjust(row, tl.where(values == values, values, -INF), chunks, lanes, seen, biased)


@triton.jit
def _summarise(row: Row, block: tl.tensor, values: tl.tensor) -> None:
    chunks = block[:, None]
    lanes = tl.arange(0, CHUNK)[None, :]
    picked = tl.full((values.shape[0], PICKED), -INF, tl.float32)
    if (row.flags & ADJUSTMENTS) != 0:
        shown = allowed_words(row, chunks, chunks < row.pitch)
        if (row.flags & (PENALISED | BIASED)) != 0:
            seen, biased = marked_words(row, chunks, chunks < row.pitch)
            marked = (seen | biased) & shown
            if tl.max(count_bits(marked)) > PICKED:
                values = adjust(row, values, chunks, lanes, seen, biased)
            else:
                picked = _pick(row, chunks, marked, seen, biased)
                shown &= ~marked
        values = tl.where((shown & (1 << lanes)) != 0, values, -INF)

    best = tl.maximum(tl.max(values, 1), tl.max(picked, 1))
    tl.store(array(row, CHUNK_BEST) + block, best.to(tl.int32, bitcast=True))
    if (row.flags & SCAN_WEIGHTS) != 0:
        scale = as_float(tl.load(row.slot + SCALE))
        tl.store(array(row, CHUNK_WEIGHT) + block, _weigh(values, best, scale) + _weigh(picked, best, scale))
    if (row.flags & SCAN_HASHES) != 0:
        least = tl.min(coarse_hash(noise_stream(row), chunks * CHUNK + lanes), 1)
        tl.store(array(row, CHUNK_HASH) + block, least.to(tl.int32, bitcast=True))


@triton.jit(
    do_not_specialize=["grammar", "grammar_row_stride", "grammar_stride", "grammar_words", "max_rows"]
)
def scan(
    logits: tl.tensor,  # [rows, width]
    row_stride: tl.int64,
    column_stride: int,
    raw: tl.tensor,  # None: `logits` are raw, and are to be adjusted
    raw_row_stride: tl.int64,
    raw_column_stride: int,
    grammar: tl.tensor,  # int32 [rows, grammar_words]
    grammar_row_stride: tl.int64,
    grammar_stride: tl.int64,
    grammar_words: tl.int32,
    state: tl.tensor,  # int32 [slots, slot_size]
    row_slots: tl.tensor,  # int32 [max_rows]
    max_rows: tl.int32,
    slot_size: tl.int32,
    pitch: tl.int32,
    vocab_size: tl.int32,
    BLOCK_CHUNKS: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    if OVERLAP:
        gdc_launch_dependents()
    blocks = pitch // BLOCK_CHUNKS
    index = (tl.program_id(0) // blocks).to(tl.int64)
    block_index = tl.program_id(0) % blocks
    block = block_index * BLOCK_CHUNKS + tl.arange(0, BLOCK_CHUNKS)
    tokens = block[:, None] * CHUNK + tl.arange(0, CHUNK)[None, :]
    # Asked for first, so that they travel while the slot is looked up.
    values = read_logits(logits + index * row_stride, column_stride, tokens, tokens < vocab_size)
    slot = slot_of(row_slots, max_rows, index)
    if slot >= 0:
        row = open_row(
            logits + index * row_stride, column_stride, vocab_size, state + slot * slot_size, pitch,
            grammar + index * grammar_row_stride, grammar_stride, grammar_words, raw is None,
        )  # fmt: skip
        is_nan = values != values
        values = tl.where(is_nan, -INF, values)
        raw_values = values
        if raw is not None:
            raw_values = read_logits(
                raw + index * raw_row_stride, raw_column_stride, tokens, tokens < vocab_size
            )
            is_nan |= raw_values != raw_values
            raw_values = tl.where(raw_values == raw_values, raw_values, -INF)
        tl.store(row.slot + NAN_BLOCKS + block_index, tl.max(is_nan.to(tl.int32)))
        if (row.flags & SCAN_RAW) != 0:
            raw_best = tl.max(raw_values, 1)
            tl.store(array(row, RAW_BEST) + block, raw_best.to(tl.int32, bitcast=True))
            tl.store(array(row, RAW_WEIGHT) + block, _weigh(raw_values, raw_best, 2.0))
        _summarise(row, block, values)
