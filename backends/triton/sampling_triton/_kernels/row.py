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
    BOUNDS,
    CHUNK,
    COUNTS,
    COUNTS_PENALISED,
    FLAGS,
    FREQUENCY,
    GRAMMAR,
    HAS_BIAS,
    MOVING_BANS,
    PENALISED,
    PENDING_ALLOWED,
    PIECE,
    PIECES,
    PRESENCE,
    REPETITION,
    REPETITION_AFTER_COUNTS,
    RISES,
    SEEN,
    SUMMARIES,
)
from .numerics import (
    FLOAT_MAX,
    INF,
    INTERPRETED,
    as_float,
    as_mask,
    count_bits,
    lowest_bit,
    make_key,
    without_nans,
)

# Most chunks have few tokens to adjust, so those are picked out and adjusted on their own, PICKS at a time.
PICKS = tl.constexpr(2)
# A launch that starts early could find an older value of what the last step wrote in the first cache.
PAST_L1 = tl.constexpr(".cg")


class Run(NamedTuple):
    """Evenly spaced elements: a row of logits, of a bitmask or of pending tokens."""

    start: tl.tensor
    stride: tl.tensor  # if its type is int1, it is 1: a type reaches functions that are not inlined
    length: tl.tensor


class Row(NamedTuple):
    logits: Run  # as long as the vocabulary
    grammar: Run
    pending: Run  # tokens that count as appended
    slot: tl.tensor  # the slot's first word
    scratch: tl.tensor
    allowed: tl.tensor
    pitch: tl.tensor
    flags: tl.tensor


@triton.jit
def slot_of(row_slots: tl.tensor, max_rows: tl.tensor, index: tl.tensor) -> tl.tensor:
    return tl.load(row_slots + index, mask=index < max_rows, other=-1).to(tl.int64)


@triton.jit
def open_row(
    logits: Run,
    grammar: Run,  # a length of -1: no bitmask
    pending: Run,
    slot: tl.tensor,
    scratch: tl.tensor,
    pitch: tl.tensor,
    ADJUST: tl.constexpr,
    SPECULATES: tl.constexpr,
) -> Row:
    flags = tl.load(slot + FLAGS) | tl.where(grammar.length >= 0, GRAMMAR, 0)
    if not ADJUST:
        flags &= ~(ADJUSTMENTS | BOUNDS)
    allowed = slot + ARRAYS + pitch * ALLOWED
    if SPECULATES:
        allowed = tl.where((flags & MOVING_BANS) != 0, scratch + SUMMARIES + pitch * PENDING_ALLOWED, allowed)
    return Row(logits, grammar, pending, slot, scratch, allowed, pitch, flags)


@triton.jit
def unadjusted(row: Row, logits: Run) -> Row:
    """The same request over other logits, which are read as they are."""
    flags = tl.zeros_like(row.flags)
    return Row(logits, row.grammar, row.pending, row.slot, row.scratch, row.allowed, row.pitch, flags)


@triton.jit
def scan_adjusts(row: Row) -> tl.tensor:
    return ((row.flags & (PENALISED | BIASED)) != 0) & ((row.flags & BOUNDS) == 0)


@triton.jit
def has_raw_bests(row: Row) -> tl.tensor:
    return ((row.flags & (BANS | GRAMMAR)) == 0) & ~scan_adjusts(row)


@triton.jit
def array(row: Row, which: tl.constexpr) -> tl.tensor:
    return row.slot + ARRAYS + row.pitch * which


@triton.jit
def summary(row: Row, which: tl.constexpr) -> tl.tensor:
    return row.scratch + SUMMARIES + row.pitch * which


@triton.jit
def pending_token(row: Row, place: tl.tensor, EARLY: tl.constexpr = False) -> tl.tensor:
    """-1 for an id outside the vocabulary, which appends nothing (7.2)."""
    given = tl.load(
        row.pending.start + place * row.pending.stride, cache_modifier=PAST_L1 if EARLY else ""
    ).to(tl.int64)
    return tl.where((given >= 0) & (given < row.logits.length), given, -1).to(tl.int32)


@triton.jit
def block_lanes() -> tl.tensor:
    return tl.arange(0, PIECES)[None, :, None] * PIECE + tl.arange(0, PIECE)[None, None, :]


@triton.jit
def load_logits(logits: Run, tokens: tl.tensor, mask: tl.tensor) -> tl.tensor:
    """In their own type, with -inf where `mask` is off and past the vocabulary."""
    if logits.stride.dtype == tl.int1:
        pointers = logits.start + tokens
    else:
        pointers = logits.start + tokens.to(tl.int64) * logits.stride
    mask = (tokens < logits.length) & mask
    if INTERPRETED and logits.start.dtype.element_ty == tl.bfloat16:
        # By their bits, since the interpreter's own conversion loses denormals.
        bits = tl.load(pointers.to(tl.pointer_type(tl.int16)), mask=mask, other=-0x80)
        values = (bits.to(tl.int32) << 16).to(tl.float32, bitcast=True)
    else:
        values = tl.load(pointers, mask=mask, other=-INF)
    return values


@triton.jit
def grammar_words_at(grammar: Run, chunks: tl.tensor, mask: tl.tensor) -> tl.tensor:
    pointers = grammar.start + chunks.to(tl.int64) * grammar.stride
    return tl.load(pointers, mask=mask & (chunks < grammar.length), other=0)


@triton.jit
def less_bans(row: Row, grammar: tl.tensor, chunks: tl.tensor, mask: tl.tensor) -> tl.tensor:
    words = tl.load(row.allowed + chunks, mask=mask & as_mask((row.flags & BANS) != 0), other=-1)
    return words & tl.where((row.flags & GRAMMAR) != 0, grammar, -1)


@triton.jit
def allowed_words(row: Row, chunks: tl.tensor, mask: tl.tensor) -> tl.tensor:
    """A bit for each token of these chunks that 2.6 leaves."""
    return less_bans(row, grammar_words_at(row.grammar, chunks, mask), chunks, mask)


@triton.jit
def marked_words(row: Row, chunks: tl.tensor, mask: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """A bit for each token of these chunks that may have a penalty, and one for each that has a bias."""
    penalised = mask & as_mask((row.flags & PENALISED) != 0)
    seen = tl.load(array(row, SEEN) + chunks, mask=penalised, other=0)
    biased = tl.load(array(row, HAS_BIAS) + chunks, mask=mask & as_mask((row.flags & BIASED) != 0), other=0)
    place = 0
    while place < row.pending.length:
        token = pending_token(row, place)
        seen |= tl.where(penalised & (chunks == token >> 5), 1 << (token & 31), 0)
        place += 1
    return seen, biased


@triton.jit
def _histories(row: Row, tokens: tl.tensor, mask: tl.tensor) -> tl.tensor:
    history = tl.load(array(row, COUNTS) + tokens, mask=mask, other=0)
    place = 0
    while place < row.pending.length:
        history += tl.where(tokens == pending_token(row, place), 2, 0)
        place += 1
    return history


@triton.jit
def _saturate(before: tl.tensor, after: tl.tensor, applies: tl.tensor) -> tl.tensor:
    clamped = tl.minimum(tl.maximum(after, -FLOAT_MAX), FLOAT_MAX)
    return tl.where((tl.abs(before) != INF) & applies, clamped, before)


@triton.jit
def _biases(row: Row, chunks: tl.tensor, lanes: tl.tensor, biased: tl.tensor) -> tl.tensor:
    """0.0 for a token without one."""
    table = array(row, BIAS_VALUES) + tl.load(array(row, BIAS_START) + chunks, mask=biased != 0, other=0)
    has_bias = (biased & (1 << lanes)) != 0
    return as_float(tl.load(table + count_bits(biased & ~(-1 << lanes)), mask=has_bias, other=0))


@triton.jit
def _subtract_counts(row: Row, values: tl.tensor, history: tl.tensor) -> tl.tensor:
    # In quarters: the penalty may overflow float32 where the result does not.
    frequency, presence = as_float(tl.load(row.slot + FREQUENCY)), as_float(tl.load(row.slot + PRESENCE))
    penalty = (frequency * 0.25) * (history >> 1).to(tl.float32) + presence * 0.25
    applies = (history > 1) & ((row.flags & COUNTS_PENALISED) != 0)
    return _saturate(values, (values * 0.25 - penalty) * 4.0, applies)


@triton.jit
def adjust(
    row: Row,
    values: tl.tensor,  # without NaNs
    chunks: tl.tensor,
    lanes: tl.tensor,  # each value's place in its chunk
    history: tl.tensor,  # their words of COUNTS
    biased: tl.tensor,  # their chunks' words of HAS_BIAS
) -> tl.tensor:
    """2.3 to 2.5, in the order of the sampler's conventions."""
    # Raw logits serve as bounds, which the rounding of a denormal could otherwise pass.
    ceilings = tl.where((row.flags & RISES) != 0, INF, values)
    biases = tl.zeros_like(values)
    if (row.flags & BIASED) != 0:
        biases = _biases(row, chunks, lanes, biased)
        values = _saturate(values, values + biases, (row.flags & BIAS_AFTER_PENALTIES) == 0)
    if (row.flags & REPETITION_AFTER_COUNTS) != 0:
        values = _subtract_counts(row, values, history)
    # A correctly rounded quotient: 2.25 / 1.125 must tie with 2 here as on any other device.
    repetition = as_float(tl.load(row.slot + REPETITION))
    repeated = tl.where(
        values > 0, tl.div_rn(tl.where(values > 0, values, 1.0), repetition), values * repetition
    )
    values = _saturate(values, repeated, history != 0)
    if (row.flags & REPETITION_AFTER_COUNTS) == 0:
        values = _subtract_counts(row, values, history)
    if (row.flags & (BIASED | BIAS_AFTER_PENALTIES)) == (BIASED | BIAS_AFTER_PENALTIES):
        values = _saturate(values, values + biases, True)
    return tl.where(values > ceilings, ceilings, values)


@triton.jit
def read_tokens(row: Row, chunks: tl.tensor, lanes: tl.tensor, mask: tl.tensor) -> tl.tensor:
    """Adjusted logits, with -inf where `mask`, which is shaped as `chunks`, is off."""
    tokens = chunks * CHUNK + lanes
    values = load_logits(row.logits, tokens, mask).to(tl.float32)
    # Outside any branch: all these loads then travel together, and the compiler gives them one layout.
    allowed = allowed_words(row, chunks, mask)
    seen, biased = marked_words(row, chunks, mask)
    if len(tokens.shape) == 1:
        # This spares waiting for `seen`.
        history = _histories(row, tokens, mask & as_mask((row.flags & PENALISED) != 0))
    else:
        history = _histories(row, tokens, seen != 0)
    values = tl.where((allowed & (1 << lanes)) != 0, without_nans(values), -INF)
    if (row.flags & (PENALISED | BIASED)) != 0:
        values = adjust(row, values, chunks, lanes, history, biased)
    return values


@triton.jit
def read_chunks(row: Row, chunks: tl.tensor, mask: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The adjusted logits of `[n, 1]` chunks and their ids, both `[n, CHUNK]`."""
    lanes = tl.arange(0, CHUNK)[None, :]
    return read_tokens(row, chunks, lanes, mask), chunks * CHUNK + lanes


@triton.jit
def read_keys(row: Row, tokens: tl.tensor, mask: tl.tensor) -> tl.tensor:
    return make_key(read_tokens(row, tokens >> 5, tokens & 31, mask), tokens)


@triton.jit
def key_of(row: Row, token: tl.tensor) -> tl.tensor:
    tokens = tl.zeros((1,), tl.int32) + token
    return tl.max(read_keys(row, tokens, tokens >= 0))


@triton.jit
def pick(
    row: Row, chunks: tl.tensor, marked: tl.tensor, seen: tl.tensor, biased: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The adjusted logits of each chunk's first two marked tokens or -inf, their ids, and the marks left."""
    second = marked & (marked - 1)
    rest = tl.where(tl.arange(0, PICKS)[None, :] == 0, marked[:, None], second[:, None])
    lanes = lowest_bit(rest)
    tokens = chunks[:, None] * CHUNK + lanes
    values = without_nans(load_logits(row.logits, tokens, rest != 0).to(tl.float32))
    history = _histories(row, tokens, (rest != 0) & (seen != 0)[:, None])
    values = adjust(row, values, chunks[:, None], lanes, history, biased[:, None])
    return values, tokens, second & (second - 1)
