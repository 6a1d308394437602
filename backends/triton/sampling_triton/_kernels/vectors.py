"""Loads chunks in *vectors* of 16 bytes, also from a row that does not start at a multiple of 16.

The rows of an odd vocabulary do not. There a thread loads the aligned vectors that cover its chunk, and
shifts their words into place.
"""

import triton
import triton.language as tl

from .layout import CHUNK, PIECE, PIECES
from .numerics import MINUS_INF_BITS, as_float, as_mask
from .row import Columns

VECTOR_WORDS = tl.constexpr(4)
# Two logits of -inf in one word.
BFLOAT16_BLANK = tl.constexpr(0xFF80FF80 - 2**32)
FLOAT16_BLANK = tl.constexpr(0xFC00FC00 - 2**32)


@triton.constexpr_function
def _blank(dtype: tl.dtype) -> int:
    """A word that holds nothing but -inf."""
    blanks = {"bf16": BFLOAT16_BLANK, "fp16": FLOAT16_BLANK, "fp32": MINUS_INF_BITS}
    return int(blanks[dtype.name].value)


@triton.jit
def load_vectors(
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
def _load_last_vector(logits: Columns, first_token: tl.tensor, mask: tl.tensor) -> tl.tensor:
    """The vector in which the row ends is loaded logit by logit, so that nothing past the row is read."""
    BLANK: tl.constexpr = _blank(logits.start.dtype.element_ty)
    if logits.start.dtype.element_ty == tl.float32:
        start, tokens = logits.start.to(tl.pointer_type(tl.int32)), first_token + tl.arange(0, VECTOR_WORDS)
        words = tl.load(start + tokens, mask=(tokens < logits.end) & mask, other=BLANK)
    else:
        start = logits.start.to(tl.pointer_type(tl.int16))
        tokens = first_token + 2 * tl.arange(0, VECTOR_WORDS)
        low = tl.load(start + tokens, mask=(tokens < logits.end) & mask, other=BLANK >> 16)
        high = tl.load(start + tokens + 1, mask=(tokens + 1 < logits.end) & mask, other=BLANK >> 16)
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
def load_shifted(
    logits: Columns, chunks: tl.tensor, mask: tl.tensor, are_inner: tl.tensor, POLICY: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The vectors from each chunk's first logit on, and the one beyond them. See `load_chunks`."""
    dtype: tl.constexpr = logits.start.dtype.element_ty
    VECTOR: tl.constexpr = VECTOR_WORDS * 32 // dtype.primitive_bitwidth
    start, steps = logits.start - logits.shift, tl.arange(0, CHUNK // VECTOR)[None, :, None]
    firsts, next_ones = chunks[:, None, None] * (CHUNK // VECTOR), (chunks[:, None] + 1) * (CHUNK // VECTOR)
    if are_inner:
        words = load_vectors(start, firsts, steps, None, POLICY)
        beyond = load_vectors(start, next_ones, 0, None, POLICY)
    else:
        last = (logits.end + logits.shift) // VECTOR
        words = load_vectors(start, firsts, steps, (firsts + steps < last) & mask, POLICY)
        beyond = load_vectors(start, next_ones, 0, (next_ones < last) & mask, POLICY)
        last_words = _load_last_vector(logits, last * VECTOR - logits.shift, mask)
        words = tl.where(firsts + steps == last, last_words, words)
        beyond = tl.where(next_ones == last, last_words, beyond)
    return words, beyond


@triton.jit
def shift_into_place(logits: Columns, words: tl.tensor, beyond: tl.tensor) -> tl.tensor:
    """What an aligned row would have given, from the results of `load_shifted`."""
    dtype: tl.constexpr = logits.start.dtype.element_ty
    COUNT: tl.constexpr = words.shape[0]
    words = tl.reshape(words, (COUNT, words.shape[1] * VECTOR_WORDS))
    words = _shift_down(words, beyond, logits.shift, dtype != tl.float32)
    if dtype == tl.bfloat16:
        loaded = tl.reshape(words, (COUNT, PIECES, VECTOR_WORDS))
    elif dtype == tl.float16:
        halves = tl.join(words.to(tl.int16), (words >> 16).to(tl.int16))
        loaded = tl.reshape(halves, (COUNT, PIECES, PIECE)).to(tl.float16, bitcast=True)
    else:
        loaded = as_float(tl.reshape(words, (COUNT, PIECES, PIECE)))
    return loaded
