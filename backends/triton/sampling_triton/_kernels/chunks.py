"""Loads a whole chunk of logits for each thread, 16 bytes at a time.

Such a load must start at a multiple of 16 bytes, and the rows of an odd vocabulary do not. There a thread
loads the aligned *vectors* that cover its chunk, and shifts their words into place.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from .layout import CHUNK, PIECE, PIECES
from .numerics import INF, MINUS_INF_BITS, as_float, as_mask
from .row import Columns, lanes_in_pieces, load_logits

VECTOR_WORDS = tl.constexpr(4)
# Two logits of -inf in one word.
BFLOAT16_BLANK = tl.constexpr(0xFF80FF80 - 2**32)
FLOAT16_BLANK = tl.constexpr(0xFC00FC00 - 2**32)


class Loaded(NamedTuple):
    """Chunks as they arrive. Only `widen` waits for them. bfloat16 stays in pairs, to save registers."""

    logits: Columns
    words: (
        tl.tensor
    )  # `[chunks, vectors, VECTOR_WORDS]`, or `[chunks, PIECES, PIECE]` in the logits' own type
    beyond: tl.tensor  # the vector after each chunk's, if they are still to be shifted. If not, a scalar.


@triton.constexpr_function
def _blank(dtype: tl.dtype) -> int:
    """A word that holds nothing but -inf."""
    blanks = {"bf16": BFLOAT16_BLANK, "fp16": FLOAT16_BLANK, "fp32": MINUS_INF_BITS}
    return int(blanks[dtype.name].value)


@triton.jit
def _load_vectors(
    start: tl.tensor, firsts: tl.tensor, steps: tl.tensor, mask: tl.tensor, POLICY: tl.constexpr
) -> tl.tensor:
    """Load the vectors `firsts + steps`. Their last axis has a length of 1, and the words take its place."""
    words = tl.multiple_of(start.to(tl.pointer_type(tl.int32)), 16) + firsts * VECTOR_WORDS
    words += steps * VECTOR_WORDS + tl.arange(0, VECTOR_WORDS)
    if mask is None:
        loaded = tl.load(words, eviction_policy=POLICY)
    else:
        loaded = tl.load(words, mask=mask, other=_blank(start.dtype.element_ty), eviction_policy=POLICY)
    return loaded


@triton.jit
def _load_last_vector(logits: Columns, first_token: tl.tensor) -> tl.tensor:
    """The vector in which the row ends is loaded logit by logit, so that nothing past the row is read."""
    BLANK: tl.constexpr = _blank(logits.start.dtype.element_ty)
    if logits.start.dtype.element_ty == tl.float32:
        start, tokens = logits.start.to(tl.pointer_type(tl.int32)), first_token + tl.arange(0, VECTOR_WORDS)
        words = tl.load(start + tokens, mask=tokens < logits.end, other=BLANK)
    else:
        start = logits.start.to(tl.pointer_type(tl.int16))
        tokens = first_token + 2 * tl.arange(0, VECTOR_WORDS)
        low = tl.load(start + tokens, mask=tokens < logits.end, other=BLANK >> 16)
        high = tl.load(start + tokens + 1, mask=tokens + 1 < logits.end, other=BLANK >> 16)
        words = (low.to(tl.int32) & 0xFFFF) | (high.to(tl.int32) << 16)
    return words


@triton.jit
def _advance(words: tl.tensor, last: tl.tensor) -> tl.tensor:
    """Drop the first of each thread's `[n, m]` words, and append `last`. This only renames registers."""
    if words.shape[1] == 2:
        advanced = tl.join(tl.split(words)[1], last)
    else:
        even, odd = tl.split(tl.reshape(words, (words.shape[0], words.shape[1] // 2, 2)))
        advanced = tl.reshape(tl.join(odd, _advance(even, last)), words.shape)
    return advanced


@triton.jit
def _shift_down(words: tl.tensor, beyond: tl.tensor, shift: tl.tensor, HALVES: tl.constexpr) -> tl.tensor:
    """Shift `[n, m]` words by `shift` logits, and fill them up from the vector `beyond` them."""
    even, odd = tl.split(tl.reshape(beyond, (beyond.shape[0], 2, 2)))
    first, third = tl.split(even)
    second, fourth = tl.split(odd)
    word_shift = shift >> 1 if HALVES else shift
    by_two, by_one = as_mask((word_shift & 2) != 0), as_mask((word_shift & 1) != 0)
    words = tl.where(by_two, _advance(_advance(words, first), second), words)
    first, second = tl.where(by_two, third, first), tl.where(by_two, fourth, second)
    words = tl.where(by_one, _advance(words, first), words)
    if HALVES:
        following = _advance(words, tl.where(by_one, second, first))
        both = (following.to(tl.int64) << 32) | words.to(tl.uint32).to(tl.int64)
        words = (both >> ((shift & 1) * 16)).to(tl.int32)
    return words


@triton.jit
def _load_shifted(
    logits: Columns, chunks: tl.tensor, mask: tl.tensor, are_inner: tl.tensor, POLICY: tl.constexpr
) -> Loaded:
    dtype: tl.constexpr = logits.start.dtype.element_ty
    VECTOR: tl.constexpr = VECTOR_WORDS * 32 // dtype.primitive_bitwidth
    start, steps = logits.start - logits.shift, tl.arange(0, CHUNK // VECTOR)[None, :, None]
    firsts, next_ones = chunks[:, None, None] * (CHUNK // VECTOR), (chunks[:, None] + 1) * (CHUNK // VECTOR)
    if are_inner:
        words = _load_vectors(start, firsts, steps, None, POLICY)
        beyond = _load_vectors(start, next_ones, 0, None, POLICY)
    else:
        last = (logits.end + logits.shift) // VECTOR
        words = _load_vectors(start, firsts, steps, mask[:, None, None] & (firsts + steps < last), POLICY)
        beyond = _load_vectors(start, next_ones, 0, mask[:, None] & (next_ones < last), POLICY)
        last_words = _load_last_vector(logits, last * VECTOR - logits.shift)
        words = tl.where(mask[:, None, None] & (firsts + steps == last), last_words, words)
        beyond = tl.where(mask[:, None] & (next_ones == last), last_words, beyond)
    return Loaded(logits, words, beyond)


@triton.jit
def _in_place(shifted: Loaded) -> tl.tensor:
    """The `words` that an aligned row would have given."""
    dtype: tl.constexpr = shifted.logits.start.dtype.element_ty
    COUNT: tl.constexpr = shifted.words.shape[0]
    words = tl.reshape(shifted.words, (COUNT, shifted.words.shape[1] * VECTOR_WORDS))
    words = _shift_down(words, shifted.beyond, shifted.logits.shift, dtype != tl.float32)
    if dtype == tl.bfloat16:
        loaded = tl.reshape(words, (COUNT, PIECES, VECTOR_WORDS))
    elif dtype == tl.float16:
        halves = tl.join(words.to(tl.int16), (words >> 16).to(tl.int16))
        loaded = tl.reshape(halves, (COUNT, PIECES, PIECE)).to(tl.float16, bitcast=True)
    else:
        loaded = as_float(tl.reshape(words, (COUNT, PIECES, PIECE)))
    return loaded


@triton.jit
def end_of_inner(logits: Columns) -> tl.tensor:
    """The first chunk whose vectors reach past the columns. A shifted chunk's reach into the next one."""
    reach: tl.constexpr = 0 if logits.shift.dtype == tl.int1 else PIECE
    return (logits.end - reach) >> 5


@triton.jit
def is_inner(logits: Columns, first_chunk: tl.tensor, end_chunk: tl.tensor) -> tl.tensor:
    """Whether the columns hold all that these chunks load."""
    return (first_chunk * CHUNK >= logits.first.to(tl.int32)) & (end_chunk <= end_of_inner(logits))


@triton.jit
def load_chunks(
    logits: Columns,
    chunks: tl.tensor,
    mask: tl.tensor,  # Where it is off, the logits are -inf.
    are_inner: tl.tensor,  # If `is_inner` holds for them, this may be set, and the mask is then ignored.
    POLICY: tl.constexpr,  # of eviction from the L2 cache
) -> Loaded:
    IS_DENSE: tl.constexpr = logits.stride.dtype == tl.int1
    IS_ALIGNED: tl.constexpr = logits.shift.dtype == tl.int1
    if IS_DENSE and IS_ALIGNED and logits.start.dtype.element_ty == tl.bfloat16:
        firsts, steps = chunks[:, None, None] * PIECES, tl.arange(0, PIECES)[None, :, None]
        if are_inner:
            words = _load_vectors(logits.start, firsts, steps, None, POLICY)
        else:
            is_held = mask[:, None, None] & (firsts + steps < logits.end // PIECE)
            if logits.first.dtype != tl.int1:
                is_held &= firsts + steps >= logits.first // PIECE
            words = _load_vectors(logits.start, firsts, steps, is_held, POLICY)
        loaded = Loaded(logits, words, logits.end)
    elif IS_DENSE and not IS_ALIGNED and logits.first.dtype == tl.int1:
        loaded = _load_shifted(logits, chunks, mask, are_inner, POLICY)
    else:
        values = load_logits(logits, chunks[:, None, None] * CHUNK + lanes_in_pieces(), mask[:, None, None])
        loaded = Loaded(logits, values, logits.end)
    return loaded


@triton.jit
def load_listed(logits: Columns, chunks: tl.tensor, end_chunk: tl.tensor = None) -> Loaded:
    """Load chunks that hold some of the columns, and lie before `end_chunk`. One of -1 gives rubbish."""
    first_chunk = logits.first.to(tl.int32) // CHUNK
    if end_chunk is None:
        end_chunk = tl.cdiv(logits.end, CHUNK)
    are_inner = is_inner(logits, first_chunk, tl.maximum(end_chunk, first_chunk + 1))
    return load_chunks(logits, tl.maximum(chunks, first_chunk), chunks >= 0, are_inner, "")


@triton.jit
def widen(loaded: Loaded) -> tl.tensor:
    """float32 `[chunks, PIECES, PIECE]`. A bfloat16 is the high half of its float32."""
    words = _in_place(loaded) if len(loaded.beyond.shape) == 2 else loaded.words
    if words.dtype == tl.int32:
        values = as_float(tl.reshape(tl.join(words << 16, words & -0x10000), (words.shape[0], PIECES, PIECE)))
    else:
        values = words.to(tl.float32)
    return values


@triton.jit
def with_lanes(values: tl.tensor, words: tl.tensor, others: tl.tensor) -> tl.tensor:
    """Each token whose bit in its chunk's word is 1 gets that chunk's entry of `others`."""
    return tl.where((words[:, None, None] & (1 << lanes_in_pieces())) != 0, others[:, None, None], values)


@triton.jit
def only_lanes(values: tl.tensor, words: tl.tensor) -> tl.tensor:
    """-inf for each token whose bit in its chunk's word is 0."""
    return tl.where((words[:, None, None] & (1 << lanes_in_pieces())) != 0, values, -INF)
