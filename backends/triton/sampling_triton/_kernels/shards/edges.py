"""Adds up a whole row's weight over shards, to the very bits of `row_weight`.

That sum is rounded for each chunk and for each block, against their best logits. A shard's *edges* are its first
and its last chunk, and the blocks around them, which it may share with its neighbours. It offers its best logit
in each. Once it knows their true ones, it sends five integers: the weight of its other blocks against the row's
best, that of its part of each edge chunk, and that of its other chunks in each edge block. Parts that belong
together are then added, and rounded just where one sampler rounds.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from ..arguments import Messages
from ..keys import MINUS_INF_ORDER, from_order, to_order
from ..layout import BLOCK_CHUNKS, CHUNK
from ..measure import measure_chunks
from ..numerics import FLOAT_MAX, INF, MINUS_INF_BITS, as_float
from ..reduce import weights_in_block
from ..row import Columns, Row
from ..summaries import Ranking, row_weight
from ..weights import log_weight, rescale_block_weight
from .messages import Received, counts, read, received_offers

# Where the first edge's word lies, among the BESTS of an offer and in a TOTAL. The last edge's follows it.
OF_CHUNKS = tl.constexpr(1)
OF_BLOCKS = tl.constexpr(3)


class Edges(NamedTuple):
    """Each member is `[2 * RANKS]`, with the first and the last edge of every shard."""

    chunks: tl.tensor
    chunk_bests: tl.tensor
    block_bests: tl.tensor


class OwnEdges(NamedTuple):
    """Each member is `[2 * BLOCK_CHUNKS]`, with the chunks of this shard's first block and of its last."""

    chunks: tl.tensor  # -1 for one that is not the shard's, or that has come already
    bests: tl.tensor
    block_bests: tl.tensor
    words: tl.tensor  # where in a TOTAL each is added


@triton.jit
def _edge_chunks(logits: Columns) -> tuple[tl.tensor, tl.tensor]:
    return logits.first // CHUNK, tl.maximum(logits.end - 1, logits.first) // CHUNK


@triton.jit
def offer_bests(target: tl.tensor, ranking: Ranking, BLOCK_BESTS: tl.constexpr) -> None:
    first, last = _edge_chunks(ranking.row.logits)
    sides = tl.arange(0, 2)
    chunks = tl.where(sides == 0, first, last)
    tl.store(target, to_order(ranking.best))
    tl.store(target + OF_CHUNKS + sides, to_order(as_float(tl.load(ranking.chunk_bests + chunks))))
    tl.store(target + OF_BLOCKS + sides, tl.load(ranking.row.scratch + BLOCK_BESTS + chunks // BLOCK_CHUNKS))


@triton.jit
def _highest_among_equal(names: tl.tensor, orders: tl.tensor) -> tl.tensor:
    return from_order(tl.max(tl.where(names[:, None] == names[None, :], orders[None, :], MINUS_INF_ORDER), 1))


@triton.jit
def _sum_among_equal(names: tl.tensor, amounts: tl.tensor) -> tl.tensor:
    """The sum for each name at its first place, and 0 at its later ones."""
    places, is_same = tl.arange(0, names.shape[0]), names[:, None] == names[None, :]
    is_first = tl.min(tl.where(is_same, places[None, :], names.shape[0]), 1) == places
    return tl.where(is_first, tl.sum(tl.where(is_same, amounts[None, :], 0), 1), 0)


@triton.jit
def find_edges(
    row: Row, messages: Messages, WORD: tl.constexpr, standing: tl.tensor, RANKS: tl.constexpr
) -> Edges:
    """WORD is BESTS or RAW_BESTS."""
    offers, entries = received_offers(messages), tl.arange(0, 2 * RANKS)
    shards, sides, width = entries // 2, entries % 2, messages.shard_width
    chunks = tl.minimum(shards * width + sides * (width - 1), row.logits.length - 1) // CHUNK
    does_count = counts(offers, shards, standing)
    in_chunks = read(offers, shards, sides + WORD + OF_CHUNKS, does_count, MINUS_INF_ORDER).to(tl.int32)
    in_blocks = read(offers, shards, sides + WORD + OF_BLOCKS, does_count, MINUS_INF_ORDER).to(tl.int32)
    return Edges(
        chunks,
        _highest_among_equal(chunks, in_chunks),
        _highest_among_equal(chunks // BLOCK_CHUNKS, in_blocks),
    )


@triton.jit
def _at(values: tl.tensor, place: tl.tensor) -> tl.tensor:
    return tl.max(tl.where(tl.arange(0, values.shape[0]) == place, values, -INF))


@triton.jit
def own_edges(ranking: Ranking, edges: Edges, rank: tl.tensor) -> OwnEdges:
    first, last = _edge_chunks(ranking.row.logits)
    places = tl.arange(0, 2 * BLOCK_CHUNKS)
    sides, first_block, last_block = places // BLOCK_CHUNKS, first // BLOCK_CHUNKS, last // BLOCK_CHUNKS
    chunks = tl.where(sides == 0, first_block, last_block) * BLOCK_CHUNKS + places % BLOCK_CHUNKS
    is_own = (chunks >= first) & (chunks <= last) & (sides <= last_block - first_block)
    bests = as_float(tl.load(ranking.chunk_bests + chunks, mask=is_own, other=MINUS_INF_BITS))
    bests = tl.where(chunks == last, _at(edges.chunk_bests, 2 * rank + 1), bests)
    bests = tl.where(chunks == first, _at(edges.chunk_bests, 2 * rank), bests)
    block_bests = tl.where(sides == 0, _at(edges.block_bests, 2 * rank), _at(edges.block_bests, 2 * rank + 1))
    words = tl.where(chunks == first, OF_CHUNKS, tl.where(chunks == last, OF_CHUNKS + 1, sides + OF_BLOCKS))
    return OwnEdges(tl.where(is_own, chunks, -1), bests, block_bests, words)


@triton.jit
def inner_blocks(ranking: Ranking) -> Ranking:
    """The same ranking, of which only the blocks between the edges count as scanned."""
    row, logits = ranking.row, ranking.row.logits
    first, last = _edge_chunks(logits)
    size: tl.constexpr = BLOCK_CHUNKS * CHUNK
    inner = Columns(
        logits.start,
        logits.stride,
        logits.length,
        (first // BLOCK_CHUNKS + 1) * size,
        last // BLOCK_CHUNKS * size,
    )
    row = Row(inner, row.bitmask, row.pending, row.slot, row.scratch, row.allowed, row.chunk_count, row.flags)
    return Ranking(row, ranking.chunk_bests, ranking.best, ranking.scale)


@triton.jit
def send_total(
    target: tl.tensor, own: OwnEdges, inner: tl.tensor, in_chunks: tl.tensor, in_blocks: tl.tensor
) -> None:
    """`in_chunks` are the amounts of the chunks of `own`, and `in_blocks` the same against their blocks' bests."""
    amounts = tl.where(own.chunks < 0, 0, tl.where(own.words < OF_BLOCKS, in_chunks.to(tl.int64), in_blocks))
    words = tl.arange(0, 4) + OF_CHUNKS
    tl.store(target, inner)
    tl.store(target + words, tl.sum(tl.where(own.words[:, None] == words[None, :], amounts[:, None], 0), 0))


@triton.jit(noinline=True)
def send_weight(
    target: tl.tensor,
    ranking: Ranking,
    BLOCK_BESTS: tl.constexpr,
    messages: Messages,
    WORD: tl.constexpr,
    standing: tl.tensor,
    RANKS: tl.constexpr,
) -> None:
    own = own_edges(ranking, find_edges(ranking.row, messages, WORD, standing, RANKS), messages.rank)
    least = tl.full(own.chunks.shape, -FLOAT_MAX, tl.float32)
    weights = measure_chunks(ranking, own.chunks, least, own.bests, BY_WEIGHT=True, IN_CHUNKS=True)
    in_blocks = weights_in_block(weights, own.bests, own.block_bests, ranking.scale)
    send_total(target, own, row_weight(inner_blocks(ranking), BLOCK_BESTS), weights, in_blocks)


@triton.jit
def _read_parts(sums: Received, word: tl.tensor, edges: Edges) -> tl.tensor:
    entries = tl.arange(0, edges.chunks.shape[0])
    return read(sums, entries // 2, entries % 2 + word, True, 0)


@triton.jit
def join_chunks(sums: Received, WORD: tl.constexpr, edges: Edges) -> tl.tensor:
    """The amount of each edge chunk, once."""
    return _sum_among_equal(edges.chunks, _read_parts(sums, WORD + OF_CHUNKS, edges)).to(tl.int32)


@triton.jit
def join_blocks(sums: Received, WORD: tl.constexpr, edges: Edges, of_edge_chunks: tl.tensor) -> tl.tensor:
    """The amount of each edge block, once, in float32 as a scan would have stored it."""
    parts = _read_parts(sums, WORD + OF_BLOCKS, edges) + of_edge_chunks
    return _sum_among_equal(edges.chunks // BLOCK_CHUNKS, parts).to(tl.float32)


@triton.jit
def join_inner(sums: Received, WORD: tl.constexpr, edges: Edges) -> tl.tensor:
    return tl.sum(read(sums, tl.arange(0, edges.chunks.shape[0] // 2), WORD, True, 0))


@triton.jit
def block_weights(sums: Received, WORD: tl.constexpr, edges: Edges, scale: tl.tensor) -> tl.tensor:
    in_blocks = weights_in_block(join_chunks(sums, WORD, edges), edges.chunk_bests, edges.block_bests, scale)
    return join_blocks(sums, WORD, edges, in_blocks)


@triton.jit
def total_weight(sums: Received, WORD: tl.constexpr, edges: Edges, ranking: Ranking) -> tl.tensor:
    """WORD is TOTAL or RAW_TOTAL."""
    log_weights = log_weight(edges.block_bests, ranking.best, ranking.scale)
    of_edges = rescale_block_weight(block_weights(sums, WORD, edges, ranking.scale), log_weights)
    return tl.sum(of_edges) + join_inner(sums, WORD, edges)
