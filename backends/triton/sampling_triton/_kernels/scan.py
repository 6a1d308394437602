"""A step's first launch: reads each logit once, and leaves a summary of every chunk in the slot.

Every chunk gets its best adjusted logit. The row's flags may also ask for its weight, its least hash,
and the best and the weight of its raw logits.
"""

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents

from .layout import (
    ADJUSTMENTS,
    CHUNK,
    CHUNK_BEST,
    CHUNK_HASH,
    CHUNK_WEIGHT,
    COUNTS,
    NAN_BLOCKS,
    RAW_BEST,
    RAW_WEIGHT,
    SCALE,
    SCAN_HASHES,
    SCAN_RAW,
    SCAN_WEIGHTS,
)
from .numerics import INF, INTERPRETED, as_float, coarse_hash, count_bits, log_weight, without_nans
from .row import (
    Row,
    adjust,
    allowed_words,
    array,
    marked_words,
    noise_stream,
    open_row,
    read_chunks,
    read_logits,
    slot_of,
)

# A block is [chunks, PIECES, PIECE]. Loads then give each thread a whole chunk, which it reduces alone.
PIECE = tl.constexpr(8)
PIECES = tl.constexpr(CHUNK.value // PIECE.value)
# Most chunks have few tokens to adjust, so those are picked out and adjusted on their own, PICKS at a time.
PICKS = tl.constexpr(2)
MOST_PICKED = tl.constexpr(6)
CROWDED_CHUNKS = tl.constexpr(32)


@triton.jit
def show_alignment(
    row_stride: tl.tensor, raw_row_stride: tl.tensor, vocab_size: tl.tensor, ALIGNED: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The same numbers, in a form from which the compiler can tell that wide loads are safe."""
    if ALIGNED:
        row_stride, raw_row_stride = row_stride // PIECE * PIECE, raw_row_stride // PIECE * PIECE
        vocab_size = vocab_size // PIECE * PIECE
    return row_stride, raw_row_stride, vocab_size


@triton.jit
def _lanes() -> tl.tensor:
    return tl.arange(0, PIECES)[None, :, None] * PIECE + tl.arange(0, PIECE)[None, None, :]


@triton.jit
def _best(values: tl.tensor) -> tl.tensor:
    """Of each chunk. A GPU's maximum passes over a NaN, as 2.2 asks; the interpreter's may not."""
    if INTERPRETED:
        values = without_nans(values)
    if len(values.shape) == 3:
        values = tl.max(values, 2)
    return without_nans(tl.max(values, 1))


@triton.jit
def _weigh(values: tl.tensor, best: tl.tensor, scale: tl.tensor) -> tl.tensor:
    """Each chunk's weight relative to its own best. The mantissa of 1 + w is w in fixed point."""
    reference = tl.where(tl.abs(best) == INF, 0.0, best)[:, None]
    if len(values.shape) == 3:
        reference = reference[:, :, None]
    weights = tl.exp(without_nans(log_weight(values, reference, scale)))
    mantissas = (weights + 1.0).to(tl.int32, bitcast=True) - 0x3F800000
    if len(values.shape) == 3:
        mantissas = tl.sum(mantissas, 2)
    return tl.sum(mantissas, 1)


@triton.jit
def _store_summary(row: Row, block: tl.tensor, values: tl.tensor) -> None:
    best = _best(values)
    tl.store(array(row, CHUNK_BEST) + block, best.to(tl.int32, bitcast=True))
    if (row.flags & SCAN_WEIGHTS) != 0:
        tl.store(array(row, CHUNK_WEIGHT) + block, _weigh(values, best, as_float(tl.load(row.slot + SCALE))))


@triton.jit
def _pick(
    row: Row, block: tl.tensor, marked: tl.tensor, seen: tl.tensor, biased: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """The adjusted logits of each chunk's first two marked tokens, or -inf, and the marks that are left."""
    second = marked & (marked - 1)
    rest = tl.where(tl.arange(0, PICKS)[None, :] == 0, marked[:, None], second[:, None])
    # The lowest set bit is a power of two, so its exponent tells its lane.
    lanes = (((rest & -rest).to(tl.float32).to(tl.int32, bitcast=True) >> 23) - 127) & 31
    tokens = block[:, None] * CHUNK + lanes
    values = read_logits(row.logits, row.column_stride, tokens, rest != 0)
    history = tl.load(array(row, COUNTS) + tokens, mask=(rest != 0) & (seen != 0)[:, None], other=0)
    values = adjust(row, without_nans(values), block[:, None], lanes, history, biased[:, None])
    return values, second & (second - 1)


@triton.jit
def _store_adjusted_summary(row: Row, first: tl.tensor, values: tl.tensor) -> None:
    block = first + tl.arange(0, values.shape[0])
    allowed = allowed_words(row, block, block < row.pitch)
    seen, biased = marked_words(row, block, block < row.pitch)
    marked = (seen | biased) & allowed
    most_marked = tl.max(count_bits(marked))
    if most_marked > MOST_PICKED:
        # In parts, or this rare branch would cost every program its registers.
        start = first
        while start < first + values.shape[0]:
            part = start + tl.arange(0, CROWDED_CHUNKS)
            _store_summary(row, part, read_chunks(row, part[:, None], part[:, None] < row.pitch)[0])
            start += CROWDED_CHUNKS
    else:
        plain = tl.where(((allowed & ~marked)[:, None, None] & (1 << _lanes())) != 0, values, -INF)
        best, left, picked = _best(plain), marked, 0
        while picked < most_marked:
            picks, left = _pick(row, block, left, seen, biased)
            best = tl.maximum(best, tl.max(picks, 1))
            picked += PICKS
        tl.store(array(row, CHUNK_BEST) + block, best.to(tl.int32, bitcast=True))
        if (row.flags & SCAN_WEIGHTS) != 0:
            scale = as_float(tl.load(row.slot + SCALE))
            weight, left, picked = _weigh(plain, best, scale), marked, 0
            while picked < most_marked:
                picks, left = _pick(row, block, left, seen, biased)
                weight += _weigh(picks, best, scale)
                picked += PICKS
            tl.store(array(row, CHUNK_WEIGHT) + block, weight)


# Each specialisation is a compilation of its own. ALIGNED stands for all that these could tell.
UNSPECIALISED_INPUTS = [
    *("row_stride", "raw_row_stride", "vocab_size", "max_rows"),
    *("grammar", "grammar_row_stride", "grammar_stride", "grammar_words"),
]


@triton.jit(do_not_specialize=UNSPECIALISED_INPUTS)
def scan(
    logits: tl.tensor,  # [rows, width]
    row_stride: tl.int64,
    column_stride: tl.tensor,  # an integer type here would stop Triton from specialising on 1
    raw: tl.tensor,  # None: `logits` are raw, and are to be adjusted
    raw_row_stride: tl.int64,
    raw_column_stride: tl.tensor,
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
    ALIGNED: tl.constexpr,  # the row strides and vocab_size are multiples of PIECE
    BLOCK_CHUNKS: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    if OVERLAP:
        gdc_launch_dependents()
    row_stride, raw_row_stride, vocab_size = show_alignment(row_stride, raw_row_stride, vocab_size, ALIGNED)
    index = tl.program_id(0).to(tl.int64)
    first = tl.program_id(1) * BLOCK_CHUNKS
    block = first + tl.arange(0, BLOCK_CHUNKS)
    tokens = block[:, None, None] * CHUNK + _lanes()
    # Asked for first, so that they travel while the slot is looked up.
    values = read_logits(logits + index * row_stride, column_stride, tokens, tokens < vocab_size)
    slot = slot_of(row_slots, max_rows, index)
    if slot >= 0:
        row = open_row(
            logits + index * row_stride, column_stride, vocab_size, state + slot * slot_size, pitch,
            grammar + index * grammar_row_stride, grammar_stride, grammar_words, raw is None,
        )  # fmt: skip
        if (row.flags & ADJUSTMENTS) != 0:
            _store_adjusted_summary(row, first, values)
        else:
            _store_summary(row, block, values)
        raw_values = values
        if raw is not None:
            raw_row = raw + index * raw_row_stride
            raw_values = read_logits(raw_row, raw_column_stride, tokens, tokens < vocab_size)
        if (row.flags & SCAN_RAW) != 0:
            raw_best = _best(raw_values)
            tl.store(array(row, RAW_BEST) + block, raw_best.to(tl.int32, bitcast=True))
            tl.store(array(row, RAW_WEIGHT) + block, _weigh(raw_values, raw_best, 2.0))
        # A sum of magnitudes is NaN just if one of them is, and costs less than comparing each.
        magnitude = tl.sum(tl.sum(tl.abs(values), 2), 1)
        if raw is not None:
            magnitude += tl.sum(tl.sum(tl.abs(raw_values), 2), 1)
        tl.store(row.slot + NAN_BLOCKS + tl.program_id(1), tl.max((magnitude != magnitude).to(tl.int32)))
        if (row.flags & SCAN_HASHES) != 0:
            hashes = coarse_hash(noise_stream(row), block[None, :] * CHUNK + tl.arange(0, CHUNK)[:, None])
            tl.store(array(row, CHUNK_HASH) + block, tl.min(hashes, 0).to(tl.int32, bitcast=True))
