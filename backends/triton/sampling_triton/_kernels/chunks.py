"""Loads a whole chunk of logits for each thread, and works on such chunks."""

from typing import NamedTuple

import triton
import triton.language as tl

from .layout import CHUNK, PIECE, PIECES
from .numerics import INF, as_float
from .row import Columns, lanes_in_pieces, load_logits
from .vectors import load_shifted, load_vectors, shift_into_place


class Loaded(NamedTuple):
    """Chunks as they arrive. Only `widen` waits for them. bfloat16 stays in pairs, to save registers."""

    logits: Columns
    words: tl.tensor  # int32 vectors, or `[chunks, PIECES, PIECE]` in the logits' own type
    beyond: tl.tensor  # the vector after each chunk's, if they are still to be shifted. If not, a scalar.


@triton.jit
def end_of_inner(logits: Columns) -> tl.tensor:
    """The first chunk whose vectors reach past the columns. Shifted ones reach into the next chunk."""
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
    mask: tl.tensor,  # a scalar. If it is off, nothing is read, and the logits are -inf.
    are_inner: tl.tensor,  # If `is_inner` holds for them, this may be set, and the mask is then ignored.
    POLICY: tl.constexpr,  # of eviction from the L2 cache
) -> Loaded:
    IS_DENSE: tl.constexpr = logits.stride.dtype == tl.int1
    IS_ALIGNED: tl.constexpr = logits.shift.dtype == tl.int1
    if IS_DENSE and IS_ALIGNED and logits.start.dtype.element_ty == tl.bfloat16:
        firsts, steps = chunks[:, None, None] * PIECES, tl.arange(0, PIECES)[None, :, None]
        if are_inner:
            words = load_vectors(logits.start, firsts, steps, None, POLICY)
        else:
            is_held = (firsts + steps < logits.end // PIECE) & mask
            if logits.first.dtype != tl.int1:
                is_held &= firsts + steps >= logits.first // PIECE
            words = load_vectors(logits.start, firsts, steps, is_held, POLICY)
        loaded = Loaded(logits, words, logits.end)
    elif IS_DENSE and not IS_ALIGNED and logits.first.dtype == tl.int1:
        words, beyond = load_shifted(logits, chunks, mask, are_inner, POLICY)
        loaded = Loaded(logits, words, beyond)
    else:
        values = load_logits(logits, chunks[:, None, None] * CHUNK + lanes_in_pieces(), mask)
        loaded = Loaded(logits, values, logits.end)
    return loaded


@triton.jit
def load_listed(logits: Columns, chunks: tl.tensor, end_chunk: tl.tensor = None) -> Loaded:
    """Load chunks that hold some of the columns, and lie before `end_chunk`. One of -1 gives rubbish."""
    first_chunk = logits.first.to(tl.int32) // CHUNK
    if end_chunk is None:
        end_chunk = tl.cdiv(logits.end, CHUNK)
    are_inner = is_inner(logits, first_chunk, tl.maximum(end_chunk, first_chunk + 1))
    return load_chunks(logits, tl.maximum(chunks, first_chunk), True, are_inner, "")


@triton.jit
def widen(loaded: Loaded) -> tl.tensor:
    """float32 `[chunks, PIECES, PIECE]`. A bfloat16 is the high half of its float32."""
    words = loaded.words
    if len(loaded.beyond.shape) == 2:
        words = shift_into_place(loaded.logits, words, loaded.beyond)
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
