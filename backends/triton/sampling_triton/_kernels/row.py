"""Reads a row's logits and adjusts them (specification, section 2).

Every kernel adjusts through `adjust`, with contraction into FMAs off, so all see the very same values.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from .layout import (
    ADJUSTMENTS,
    ALLOWED,
    ARRAYS,
    BANS,
    BIAS_AFTER_PENALTIES,
    BIAS_START,
    BIAS_VALUES,
    BIASED,
    CHUNK,
    COUNTS,
    COUNTS_PENALISED,
    FLAGS,
    FREQUENCY,
    GRAMMAR,
    HAS_BIAS,
    OUTPUT_LENGTH,
    PENALISED,
    PRESENCE,
    PROMPT_LENGTH,
    REPETITION,
    REPETITION_AFTER_COUNTS,
    SEED_HIGH,
    SEED_LOW,
    SEEN,
)
from .numerics import FLOAT_MAX, INF, INTERPRETED, absorb, as_float, count_bits, without_nans


class Row(NamedTuple):
    logits: tl.tensor  # the row's first logit
    column_stride: tl.tensor
    vocab_size: tl.tensor
    slot: tl.tensor  # the slot's first word
    pitch: tl.tensor
    flags: tl.tensor
    grammar: tl.tensor  # the first word of the row's bitmask
    grammar_stride: tl.tensor
    grammar_words: tl.tensor
    repetition: tl.tensor
    frequency: tl.tensor
    presence: tl.tensor


@triton.jit
def slot_of(row_slots: tl.tensor, max_rows: tl.tensor, index: tl.tensor) -> tl.tensor:
    return tl.load(row_slots + index, mask=index < max_rows, other=-1).to(tl.int64)


@triton.jit
def open_row(
    logits: tl.tensor,
    column_stride: tl.tensor,
    vocab_size: tl.tensor,
    slot: tl.tensor,
    pitch: tl.tensor,
    grammar: tl.tensor,
    grammar_stride: tl.tensor,
    grammar_words: tl.tensor,  # -1: no bitmask
    ADJUST: tl.constexpr,
) -> Row:
    flags = tl.load(slot + FLAGS) | tl.where(grammar_words >= 0, GRAMMAR, 0)
    if not ADJUST:
        flags &= ~ADJUSTMENTS
    return Row(
        logits, column_stride, vocab_size, slot, pitch, flags, grammar, grammar_stride, grammar_words,
        as_float(tl.load(slot + REPETITION)),
        as_float(tl.load(slot + FREQUENCY)),
        as_float(tl.load(slot + PRESENCE)),
    )  # fmt: skip


@triton.jit
def unadjusted(row: Row, logits: tl.tensor, column_stride: tl.tensor) -> Row:
    """The same request over other logits, which are read as they are."""
    return Row(
        logits, column_stride, row.vocab_size, row.slot, row.pitch, tl.zeros_like(row.flags),
        row.grammar, row.grammar_stride, row.grammar_words, row.repetition, row.frequency, row.presence,
    )  # fmt: skip


@triton.jit
def array(row: Row, which: tl.constexpr) -> tl.tensor:
    return row.slot + ARRAYS + row.pitch * which


@triton.jit
def noise_stream(row: Row) -> tl.tensor:
    """The hash's state after the seed and the position (4.3, 4.4)."""
    position = tl.load(row.slot + PROMPT_LENGTH) + tl.load(row.slot + OUTPUT_LENGTH) - 1
    state = absorb(tl.full((), 0, tl.uint32), tl.load(row.slot + SEED_LOW))
    return absorb(absorb(state, tl.load(row.slot + SEED_HIGH)), position)


@triton.jit
def read_logits(logits: tl.tensor, column_stride: tl.tensor, tokens: tl.tensor, mask: tl.tensor) -> tl.tensor:
    """As float32, with -inf where `mask` is off. NaNs stay."""
    pointers = logits + tokens.to(tl.int64) * column_stride
    if INTERPRETED and logits.dtype.element_ty == tl.bfloat16:
        # By their bits, since the interpreter's own conversion loses denormals.
        bits = tl.load(pointers.to(tl.pointer_type(tl.int16)), mask=mask, other=-0x80)
        values = (bits.to(tl.int32) << 16).to(tl.float32, bitcast=True)
    else:
        values = tl.load(pointers, mask=mask, other=-INF).to(tl.float32)
    return values


@triton.jit
def allowed_words(row: Row, chunks: tl.tensor, mask: tl.tensor) -> tl.tensor:
    """A bit for each token of these chunks that 2.6 leaves."""
    words = tl.load(array(row, ALLOWED) + chunks, mask=mask & ((row.flags & BANS) != 0), other=-1)
    grammar = tl.load(
        row.grammar + chunks.to(tl.int64) * row.grammar_stride,
        mask=mask & (chunks < row.grammar_words),
        other=0,
    )
    return words & tl.where((row.flags & GRAMMAR) != 0, grammar, -1)


@triton.jit
def marked_words(row: Row, chunks: tl.tensor, mask: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """A bit for each token of these chunks that may have a penalty, and one for each that has a bias."""
    seen = tl.load(array(row, SEEN) + chunks, mask=mask & ((row.flags & PENALISED) != 0), other=0)
    biased = tl.load(array(row, HAS_BIAS) + chunks, mask=mask & ((row.flags & BIASED) != 0), other=0)
    return seen, biased


@triton.jit
def _saturate(before: tl.tensor, after: tl.tensor, applies: tl.tensor) -> tl.tensor:
    clamped = tl.minimum(tl.maximum(after, -FLOAT_MAX), FLOAT_MAX)
    return tl.where(applies & (tl.abs(before) != INF), clamped, before)


@triton.jit
def _add_bias(
    row: Row, values: tl.tensor, chunks: tl.tensor, lanes: tl.tensor, biased: tl.tensor
) -> tl.tensor:
    # One load for each chunk at a time. A load for each token would bring a slow layout to the whole kernel.
    counts = count_bits(biased)
    table = array(row, BIAS_VALUES) + tl.load(array(row, BIAS_START) + chunks, mask=biased != 0, other=0)
    places = tl.where((biased & (1 << lanes)) != 0, count_bits(biased & ~(-1 << lanes)), -1)
    place = tl.max(counts)
    while place > 0:
        place -= 1
        bias = as_float(tl.load(table + place, mask=place < counts, other=0))
        values = _saturate(values, values + bias, places == place)
    return values


@triton.jit
def _subtract_counts(row: Row, values: tl.tensor, history: tl.tensor) -> tl.tensor:
    # In quarters: the penalty may overflow float32 where the result does not.
    penalty = (row.frequency * 0.25) * (history >> 1).to(tl.float32) + row.presence * 0.25
    applies = (history > 1) & ((row.flags & COUNTS_PENALISED) != 0)
    return _saturate(values, (values * 0.25 - penalty) * 4.0, applies)


@triton.jit
def adjust(
    row: Row,
    values: tl.tensor,  # [n, m], without NaNs
    chunks: tl.tensor,  # [n, 1]
    lanes: tl.tensor,  # [n or 1, m]: each value's place in its chunk
    history: tl.tensor,  # [n, m]: their words of COUNTS
    biased: tl.tensor,  # [n, 1]
) -> tl.tensor:
    """2.3 to 2.5, in the order of the sampler's conventions."""
    if (row.flags & (BIASED | BIAS_AFTER_PENALTIES)) == BIASED:
        values = _add_bias(row, values, chunks, lanes, biased)
    if (row.flags & REPETITION_AFTER_COUNTS) != 0:
        values = _subtract_counts(row, values, history)
    # A correctly rounded quotient: 2.25 / 1.125 must tie with 2 here as on any other device.
    repeated = tl.where(values > 0, tl.div_rn(values, row.repetition), values * row.repetition)
    values = _saturate(values, repeated, history != 0)
    if (row.flags & REPETITION_AFTER_COUNTS) == 0:
        values = _subtract_counts(row, values, history)
    if (row.flags & (BIASED | BIAS_AFTER_PENALTIES)) == (BIASED | BIAS_AFTER_PENALTIES):
        values = _add_bias(row, values, chunks, lanes, biased)
    return values


@triton.jit
def read_chunks(row: Row, chunks: tl.tensor, mask: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The adjusted logits of `[n, 1]` chunks and their ids, both `[n, CHUNK]`; -inf where `mask` is off."""
    lanes = tl.arange(0, CHUNK)[None, :]
    tokens = chunks * CHUNK + lanes
    values = read_logits(row.logits, row.column_stride, tokens, mask & (tokens < row.vocab_size))
    # Outside any branch: all these loads then travel together, and the compiler gives them one layout.
    allowed = allowed_words(row, chunks, mask)
    seen, biased = marked_words(row, chunks, mask)
    history = tl.load(array(row, COUNTS) + tokens, mask=seen != 0, other=0)
    values = tl.where((allowed & (1 << lanes)) != 0, without_nans(values), -INF)
    if (row.flags & (PENALISED | BIASED)) != 0:
        values = adjust(row, values, chunks, lanes, history, biased)
    return values, tokens
