"""How `finish` reads the scan's summaries, and what they tell about a row."""

from typing import NamedTuple

import triton
import triton.language as tl

from .keys import MINUS_INF_ORDER, from_order, key_token, least_logit_reaching
from .layout import BLOCK_CHUNKS, BLOCK_NAN, MAX_BLOCKS
from .numerics import MINUS_INF_BITS, as_float
from .row import Row, is_scanned, scanned_chunks
from .weights import log_weight, rescale_block_weight

THREADS = tl.constexpr(256)  # in a program of `finish`
WARP = tl.constexpr(32)
# The summaries of a *segment* of chunks are read at once. Up to a vocabulary of 131,072, that is all of them.
SEGMENT = tl.constexpr(4096)
# Where speed counts, a shard reads a *stretch* at once instead, from its own first block on.
STRETCH = tl.constexpr(1024)


class Ranking(NamedTuple):
    """One distribution over a row: the raw one, or the one that is drawn from."""

    row: Row
    chunk_bests: tl.tensor  # a pointer to CHUNK_BEST or RAW_CHUNK_BEST
    best: tl.tensor  # the highest of them
    scale: tl.tensor  # 2 / temperature


@triton.jit
def _thread_offsets() -> tl.tensor:
    """How far each of a thread's chunks lies from its first one.

    Callers add these last, or compare with them alone, so that they become constants in the instructions.
    """
    return tl.arange(0, SEGMENT // THREADS)[None, :] * THREADS


@triton.jit
def segment_places() -> tl.tensor:
    """The chunks of a segment as `[THREADS, SEGMENT // THREADS]`, so that each thread has one row of them."""
    return tl.arange(0, THREADS)[:, None] + _thread_offsets()


@triton.jit
def read_segment(row: Row, words: tl.tensor, start: tl.tensor, other: tl.constexpr) -> tl.tensor:
    """`words[start + segment_places()]`, with `other` where nothing was scanned."""
    firsts = start + tl.arange(0, THREADS)[:, None]
    if row.logits.first.dtype != tl.int1:
        chunks = firsts + _thread_offsets()
        segment = tl.load(words + chunks, mask=is_scanned(row, chunks), other=other)
    elif start + SEGMENT <= row.chunk_count:
        segment = tl.load(words + firsts + _thread_offsets())
    else:
        segment = tl.load(
            words + firsts + _thread_offsets(), mask=_thread_offsets() < row.chunk_count - firsts, other=other
        )
    return segment


@triton.jit
def read_bests(row: Row, chunk_bests: tl.tensor, start: tl.tensor) -> tl.tensor:
    return as_float(read_segment(row, chunk_bests, start, MINUS_INF_BITS))


@triton.jit
def stretch_places() -> tl.tensor:
    """As `segment_places`."""
    return tl.arange(0, THREADS)[:, None] + tl.arange(0, STRETCH // THREADS)[None, :] * THREADS


@triton.jit
def read_stretch(row: Row, words: tl.tensor, chunks: tl.tensor) -> tl.tensor:
    """Floats, with -inf past the last chunk that was scanned."""
    return as_float(tl.load(words + chunks, mask=chunks < scanned_chunks(row)[1], other=MINUS_INF_BITS))


@triton.jit
def may_reach(bests: tl.tensor, start: tl.tensor, floor: tl.tensor) -> tl.tensor:
    """Which chunks of a segment or a stretch may hold a token that reaches `floor`.

    A logit equal to the floor's will do only up to the chunk of the floor's own token, since later ids lose.
    """
    last_with_ties = (key_token(floor) >> 5) - start - tl.arange(0, THREADS)[:, None]
    offsets = tl.arange(0, bests.shape[1])[None, :] * THREADS
    return bests >= least_logit_reaching(floor, offsets <= last_with_ties)


@triton.jit
def first_best_chunk(ranking: Ranking) -> tl.tensor:
    """The first chunk whose summary holds the row's best logit."""
    found = tl.zeros((THREADS,), tl.int32) + ranking.row.chunk_count
    start = 0
    while start < ranking.row.chunk_count:
        has_best = read_bests(ranking.row, ranking.chunk_bests, start) == ranking.best
        offsets = tl.min(tl.where(has_best, _thread_offsets(), ranking.row.chunk_count), 1)
        found = tl.minimum(found, start + tl.arange(0, THREADS) + offsets)
        start += SEGMENT
    return tl.min(found)


@triton.jit
def _read_blocks(row: Row, WORDS: tl.constexpr, START: tl.constexpr, other: tl.constexpr) -> tl.tensor:
    """The words of WARP blocks. Every warp can reduce so few on its own, without a barrier."""
    blocks = tl.arange(START, START + WARP)
    return tl.load(row.scratch + WORDS + blocks, mask=is_scanned(row, blocks * BLOCK_CHUNKS), other=other)


@triton.jit
def best_of_blocks(row: Row, BESTS: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """The row's best logit, and whether it has a NaN. BESTS is BLOCK_BEST or RAW_BLOCK_BEST."""
    orders, nans = _read_blocks(row, BESTS, 0, MINUS_INF_ORDER), _read_blocks(row, BLOCK_NAN, 0, 0)
    if row.chunk_count > WARP * BLOCK_CHUNKS:
        for start in tl.static_range(WARP, MAX_BLOCKS, WARP):
            orders = tl.maximum(orders, _read_blocks(row, BESTS, start, MINUS_INF_ORDER))
            nans |= _read_blocks(row, BLOCK_NAN, start, 0)
    return from_order(tl.max(orders)), tl.max(nans) != 0


@triton.jit
def _block_weights(ranking: Ranking, BESTS: tl.constexpr, START: tl.constexpr) -> tl.tensor:
    """The weights of WARP blocks, relative to the row's best logit."""
    bests = from_order(_read_blocks(ranking.row, BESTS, START, MINUS_INF_ORDER))
    weights = as_float(_read_blocks(ranking.row, BESTS + MAX_BLOCKS, START, 0))
    return rescale_block_weight(weights, log_weight(bests, ranking.best, ranking.scale))


@triton.jit
def row_weight(ranking: Ranking, BESTS: tl.constexpr) -> tl.tensor:
    """The weight of the whole row, if the scan has weighed its blocks."""
    sums = _block_weights(ranking, BESTS, 0)
    if ranking.row.chunk_count > WARP * BLOCK_CHUNKS:
        for start in tl.static_range(WARP, MAX_BLOCKS, WARP):
            sums += _block_weights(ranking, BESTS, start)
    return tl.sum(sums)
