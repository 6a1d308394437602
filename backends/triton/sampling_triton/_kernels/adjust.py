"""Reads a row's logits with its bans, biases and penalties applied (section 2).

Adjusted logits are not stored: whoever needs one computes it again. All do so through `adjust`, and the
compiler may not fuse multiplications with additions, so all get the very same bits.

A token is *marked* if its bit is set in SEEN or in HAS_BIAS. Only a marked token can have a penalty, a loss
or a bias, and most chunks have none or few. Code that goes through many chunks therefore takes the other
tokens' logits as they are, and adjusts the marked ones on their own with `adjust_next_marked`.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from .batch import PAST_L1
from .chunks import load_listed, only_lanes, widen, with_lanes
from .keys import make_key
from .layout import (
    BANS,
    BIAS_AFTER_PENALTIES,
    BIASES,
    BITMASK,
    CHUNK,
    COUNT_PENALTIES,
    FREQUENCY,
    HAS_BIAS,
    IN_PROMPT,
    MAY_RAISE_LOGITS,
    NGRAM_BAN,
    ONE_IN_OUTPUT,
    OUTPUT_SHIFT,
    PENALTIES,
    PRESENCE,
    REPEATS,
    REPETITION,
    REPETITION_AFTER_COUNTS,
    SEEN,
    UPPER_BOUNDS,
)
from .numerics import FLOAT_MAX, INF, as_float, as_mask, count_bits, load_words, lowest_bit, without_nans
from .row import (
    Row,
    is_scanned,
    load_bitmask,
    load_counts,
    load_logits,
    pending_token,
    prefetch_counts,
    slot_array,
)
from .tables import biases_of, find_values, losses_of

# How many marked tokens of each chunk one call of `adjust_next_marked` takes.
MARKED_PER_ROUND = tl.constexpr(2)


class Marks(NamedTuple):
    """Each member has a word for each of some chunks."""

    allowed: tl.tensor
    seen: tl.tensor
    biased: tl.tensor


@triton.jit
def scan_adjusts_marked(row: Row) -> tl.tensor:
    return ((row.flags & (PENALTIES | BIASES)) != 0) & ((row.flags & UPPER_BOUNDS) == 0)


@triton.jit
def may_raise_logits(row: Row) -> tl.tensor:
    return ((row.flags & (PENALTIES | BIASES)) != 0) & ((row.flags & MAY_RAISE_LOGITS) != 0)


@triton.jit
def chunk_bests_are_raw(row: Row) -> tl.tensor:
    """Whether no scan changes a logit, so that CHUNK_BEST holds the same as RAW_CHUNK_BEST."""
    return ((row.flags & (BANS | BITMASK | NGRAM_BAN)) == 0) & ~scan_adjusts_marked(row)


@triton.jit
def combine_bans(row: Row, bitmask_words: tl.tensor, chunks: tl.tensor, mask: tl.tensor) -> tl.tensor:
    """`allowed_words`, for a caller that has loaded the bitmask's words already."""
    words = load_words(row.allowed + chunks, mask & as_mask((row.flags & BANS) != 0), -1)
    return words & tl.where((row.flags & BITMASK) != 0, bitmask_words, -1)


@triton.jit
def allowed_words(row: Row, chunks: tl.tensor, mask: tl.tensor) -> tl.tensor:
    """A word for each chunk, with a bit for each token that 2.6 does not ban."""
    return combine_bans(row, load_bitmask(row.bitmask, chunks, mask), chunks, mask)


@triton.jit
def marked_words(row: Row, chunks: tl.tensor, mask: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """These chunks' words of SEEN, with the pending tokens added, and their words of HAS_BIAS."""
    penalised = mask & as_mask((row.flags & PENALTIES) != 0)
    seen = load_words(slot_array(row, SEEN) + chunks, penalised, 0)
    biased = load_words(slot_array(row, HAS_BIAS) + chunks, mask & as_mask((row.flags & BIASES) != 0), 0)
    place = 0
    while place < row.pending.length:
        token = pending_token(row, place)
        seen |= tl.where(penalised & (chunks == token >> 5), 1 << (token & 31), 0)
        place += 1
    return seen, biased


@triton.jit
def find_marks(row: Row, chunks: tl.tensor, mask: tl.tensor) -> Marks:
    seen, biased = marked_words(row, chunks, mask)
    return Marks(allowed_words(row, chunks, mask), seen, biased)


@triton.jit
def marked_lanes(marks: Marks) -> tl.tensor:
    """The marked tokens that are not banned."""
    return (marks.seen | marks.biased) & marks.allowed


@triton.jit
def _counts_with_pending(row: Row, tokens: tl.tensor, mask: tl.tensor) -> tl.tensor:
    counts = load_counts(row, tokens, mask)
    place = 0
    while place < row.pending.length:
        counts += tl.where(tokens == pending_token(row, place), ONE_IN_OUTPUT, 0)
        place += 1
    return counts.to(tl.uint32, bitcast=True)


@triton.jit
def _load_biases(row: Row, chunks: tl.tensor, lanes: tl.tensor, biased: tl.tensor) -> tl.tensor:
    """0.0 for a token without one."""
    pointers = find_values(biases_of(row), chunks, lanes, biased, biased != 0, "")
    return as_float(tl.load(pointers, mask=(biased & (1 << lanes)) != 0, other=0))


@triton.jit
def _saturate(before: tl.tensor, after: tl.tensor, applies: tl.tensor) -> tl.tensor:
    """Take `after` where a clause applies. An infinite logit stays as it is, and a finite one finite."""
    clamped = tl.minimum(tl.maximum(after, -FLOAT_MAX), FLOAT_MAX)
    return tl.where((tl.abs(before) != INF) & applies, clamped, before)


@triton.jit
def _apply_count_penalties(row: Row, values: tl.tensor, counts: tl.tensor) -> tl.tensor:
    """2.5. It works in quarters, because the penalty may overflow float32 where the result does not."""
    frequency, presence = as_float(tl.load(row.slot + FREQUENCY)), as_float(tl.load(row.slot + PRESENCE))
    penalty = (frequency * 0.25) * (counts >> OUTPUT_SHIFT).to(tl.float32) + presence * 0.25
    applies = (counts >= ONE_IN_OUTPUT) & ((row.flags & COUNT_PENALTIES) != 0)
    return _saturate(values, (values * 0.25 - penalty) * 4.0, applies)


@triton.jit
def _apply_losses(row: Row, values: tl.tensor, chunks: tl.tensor, lanes: tl.tensor) -> tl.tensor:
    """2.7 and 2.8, from the table of repeats.py. Another program's losses may share a line of the cache."""
    is_chunk = is_scanned(row, chunks)
    losses = losses_of(row)
    words = load_words(losses.bitset + chunks, is_chunk, 0, PAST_L1)
    pointers = find_values(losses, chunks, lanes, words, is_chunk, PAST_L1)
    has_loss = (words & (1 << lanes)) != 0
    halves = as_float(tl.load(pointers, mask=has_loss, other=0, cache_modifier=PAST_L1))
    return tl.where(halves == INF, -INF, _saturate(values, (values * 0.5 - halves) * 2.0, has_loss))


@triton.jit
def adjust(
    row: Row,
    values: tl.tensor,  # without NaNs
    chunks: tl.tensor,
    lanes: tl.tensor,
    counts: tl.tensor,  # the tokens' words of COUNTS
    biased: tl.tensor,  # their chunks' words of HAS_BIAS
) -> tl.tensor:
    """Apply 2.3 to 2.5, in the order of the sampler's conventions, and then 2.7 and 2.8."""
    # Raw logits serve as upper bounds unless a logit may rise. Rounding a denormal must not break that.
    upper_bounds = tl.where((row.flags & MAY_RAISE_LOGITS) != 0, INF, values)
    biases = tl.zeros_like(values)
    if (row.flags & BIASES) != 0:
        biases = _load_biases(row, chunks, lanes, biased)
        values = _saturate(values, values + biases, (row.flags & BIAS_AFTER_PENALTIES) == 0)
    if (row.flags & REPETITION_AFTER_COUNTS) != 0:
        values = _apply_count_penalties(row, values, counts)
    # The quotient is correctly rounded, because 2.25 / 1.125 must tie with 2 here as on any other device.
    repetition = as_float(tl.load(row.slot + REPETITION))
    repeated = tl.where(
        values > 0, tl.div_rn(tl.where(values > 0, values, 1.0), repetition), values * repetition
    )
    values = _saturate(values, repeated, counts >= IN_PROMPT)
    if (row.flags & REPETITION_AFTER_COUNTS) == 0:
        values = _apply_count_penalties(row, values, counts)
    if (row.flags & (BIASES | BIAS_AFTER_PENALTIES)) == (BIASES | BIAS_AFTER_PENALTIES):
        values = _saturate(values, values + biases, True)
    if (row.flags & REPEATS) != 0:
        values = _apply_losses(row, values, chunks, lanes)
    return tl.where(values > upper_bounds, upper_bounds, values)


@triton.jit
def read_tokens(row: Row, chunks: tl.tensor, lanes: tl.tensor, mask: tl.tensor) -> tl.tensor:
    """Adjusted logits, with -inf where `mask`, which is shaped as `chunks`, is off."""
    tokens = chunks * CHUNK + lanes
    values = load_logits(row.logits, tokens, mask).to(tl.float32)
    # These loads stand outside any branch, so that they travel together and get one layout from the compiler.
    marks = find_marks(row, chunks, mask)
    if len(tokens.shape) == 1:
        # For single tokens, loading counts that may be zero is quicker than waiting for `seen`.
        counts = _counts_with_pending(row, tokens, mask & as_mask((row.flags & PENALTIES) != 0))
    else:
        counts = _counts_with_pending(row, tokens, marks.seen != 0)
    values = tl.where((marks.allowed & (1 << lanes)) != 0, without_nans(values), -INF)
    if (row.flags & (PENALTIES | BIASES)) != 0:
        values = adjust(row, values, chunks, lanes, counts, marks.biased)
    return values


@triton.jit
def read_chunks(row: Row, chunks: tl.tensor, mask: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The adjusted logits of `[n, 1]` chunks and their token ids, both `[n, CHUNK]`."""
    lanes = tl.arange(0, CHUNK)[None, :]
    return read_tokens(row, chunks, lanes, mask), chunks * CHUNK + lanes


@triton.jit
def read_keys(row: Row, tokens: tl.tensor, mask: tl.tensor) -> tl.tensor:
    return make_key(read_tokens(row, tokens >> 5, tokens & 31, mask), tokens)


@triton.jit
def read_key(row: Row, token: tl.tensor) -> tl.tensor:
    tokens = tl.zeros((1,), tl.int32) + token
    return tl.max(read_keys(row, tokens, tokens >= 0))


@triton.jit
def adjust_next_marked(
    row: Row, chunks: tl.tensor, marked: tl.tensor, marks: Marks
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Adjust the tokens of the two lowest bits in each chunk's word of `marked`. Both are `[n]`.

    Returns their logits and their ids, both `[n, 2]`, and `marked` without those bits. Where a chunk has no
    such bit, the logit is -inf.
    """
    without_first = marked & (marked - 1)
    words = tl.where(tl.arange(0, MARKED_PER_ROUND)[None, :] == 0, marked[:, None], without_first[:, None])
    lanes = lowest_bit(words)
    tokens = chunks[:, None] * CHUNK + lanes
    values = without_nans(load_logits(row.logits, tokens, words != 0).to(tl.float32))
    counts = _counts_with_pending(row, tokens, (words != 0) & (marks.seen != 0)[:, None])
    values = adjust(row, values, chunks[:, None], lanes, counts, marks.biased[:, None])
    return values, tokens, without_first & (without_first - 1)


@triton.jit
def adjust_chunks(row: Row, values: tl.tensor, chunks: tl.tensor, marks: Marks, most: tl.tensor) -> tl.tensor:
    """Adjust whole chunks, as `widen` gives them. None has more than `most` marked tokens."""
    marked = marked_lanes(marks)
    if most > MARKED_PER_ROUND:
        # Otherwise each round would wait for memory anew.
        for lane in tl.static_range(0, CHUNK, CHUNK // 2):
            has_any = ((marks.seen >> lane) & 0xFFFF) != 0
            prefetch_counts(row, tl.where(has_any, chunks * CHUNK + lane, -1))
    # Where the compiler knows that nothing is marked, this branch lets it drop the loop.
    if most > 0:
        while most > 0:
            first_bit = marked & -marked
            adjusted, _, remaining = adjust_next_marked(row, chunks, marked, marks)
            first, second = tl.split(adjusted)
            values = with_lanes(with_lanes(values, first_bit, first), marked ^ first_bit ^ remaining, second)
            marked, most = remaining, most - MARKED_PER_ROUND
    if (row.flags & (BANS | BITMASK)) != 0:
        values = only_lanes(values, marks.allowed)
    return values


@triton.jit
def read_whole_chunks(row: Row, chunks: tl.tensor) -> tl.tensor:
    """The adjusted logits of a chunk for each thread. A chunk of -1 gives rubbish."""
    values, marks = widen(load_listed(row.logits, chunks)), find_marks(row, chunks, chunks >= 0)
    return adjust_chunks(row, without_nans(values), chunks, marks, tl.max(count_bits(marked_lanes(marks))))
