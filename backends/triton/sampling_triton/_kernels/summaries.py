"""How `finish` reads the scan's summaries, and what they tell about a row."""

from typing import NamedTuple

import triton
import triton.language as tl

from .keys import MINUS_INF_ORDER, from_order, key_token, least_logit_reaching
from .layout import BLOCK_CHUNKS, BLOCK_NAN, MAX_BLOCKS
from .numerics import MINUS_INF_BITS, as_float
from .row import Row, is_scanned, scanned_chunks
from .warps import WARP, total_of
from .weights import log_weight, rescale_block_weight

THREADS = tl.constexpr(256)  # in a program of `finish`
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
def read_segment(
    row: Row, words: tl.tensor, start: tl.tensor, other: tl.constexpr, threads: tl.tensor = None
) -> tl.tensor:
    """`words[start + segment_places()]`, with `other` where nothing was scanned.

    `threads` may share the rows of that among the threads in another order.
    """
    firsts = start + (tl.arange(0, THREADS) if threads is None else threads)[:, None]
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
def read_bests(row: Row, chunk_bests: tl.tensor, start: tl.tensor, threads: tl.tensor = None) -> tl.tensor:
    return as_float(read_segment(row, chunk_bests, start, MINUS_INF_BITS, threads))


@triton.jit
def stretch_places(threads: tl.tensor = None) -> tl.tensor:
    """As `segment_places`. `threads` is as for `read_segment`."""
    firsts = (tl.arange(0, THREADS) if threads is None else threads)[:, None]
    return firsts + tl.arange(0, STRETCH // THREADS)[None, :] * THREADS


@triton.jit
def read_stretch(row: Row, words: tl.tensor, chunks: tl.tensor) -> tl.tensor:
    """Floats, with -inf past the last chunk that was scanned."""
    return as_float(tl.load(words + chunks, mask=chunks < scanned_chunks(row)[1], other=MINUS_INF_BITS))


@triton.jit
def read_next_bests(
    ranking: Ranking, start: tl.tensor, threads: tl.tensor = None
) -> tuple[tl.tensor, tl.tensor]:
    """The best logits of a segment, or on a shard those of a stretch, and how many chunks that is."""
    if ranking.row.logits.first.dtype == tl.int1:
        bests, size = read_bests(ranking.row, ranking.chunk_bests, start, threads), SEGMENT
    else:
        bests, size = read_stretch(ranking.row, ranking.chunk_bests, start + stretch_places(threads)), STRETCH
    return bests, size


@triton.jit
def as_bits(wanted: tl.tensor) -> tl.tensor:
    """A word for each thread, with a bit for each of its chunks."""
    return tl.sum(tl.where(wanted, 1 << tl.arange(0, wanted.shape[1])[None, :], 0), 1)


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
def read_blocks(row: Row, WORDS: tl.constexpr, COUNT: tl.constexpr, other: tl.constexpr) -> tl.tensor:
    """The words of the first COUNT blocks, with `other` for those that were not scanned."""
    blocks = tl.arange(0, COUNT)
    return tl.load(row.scratch + WORDS + blocks, mask=is_scanned(row, blocks * BLOCK_CHUNKS), other=other)


@triton.jit
def has_few_blocks(row: Row) -> tl.tensor:
    """Every warp can reduce up to WARP blocks on its own, without a barrier."""
    return row.chunk_count <= WARP * BLOCK_CHUNKS


@triton.jit
def best_of_blocks(row: Row, BESTS: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """The row's best logit, and whether it has a NaN. BESTS is BLOCK_BEST or RAW_BLOCK_BEST."""
    if has_few_blocks(row):
        orders, nans = read_blocks(row, BESTS, WARP, MINUS_INF_ORDER), read_blocks(row, BLOCK_NAN, WARP, 0)
        order, has_nan = tl.max(orders), tl.max(nans)
    else:
        all_orders = read_blocks(row, BESTS, MAX_BLOCKS, MINUS_INF_ORDER)
        order, has_nan = tl.split(tl.max(tl.join(all_orders, read_blocks(row, BLOCK_NAN, MAX_BLOCKS, 0)), 0))
    return from_order(order), has_nan != 0


@triton.jit
def _weigh_blocks(ranking: Ranking, BESTS: tl.constexpr, COUNT: tl.constexpr) -> tl.tensor:
    bests = from_order(read_blocks(ranking.row, BESTS, COUNT, MINUS_INF_ORDER))
    weights = as_float(read_blocks(ranking.row, BESTS + MAX_BLOCKS, COUNT, 0))
    return total_of(rescale_block_weight(weights, log_weight(bests, ranking.best, ranking.scale)))


@triton.jit
def row_weight(ranking: Ranking, BESTS: tl.constexpr) -> tl.tensor:
    """The weight of the whole row, if the scan has weighed its blocks."""
    if has_few_blocks(ranking.row):
        total = _weigh_blocks(ranking, BESTS, WARP)
    else:
        total = _weigh_blocks(ranking, BESTS, MAX_BLOCKS)
    return total
