"""Adds up a whole row's weight over shards, to the very bits of `row_weight`.

That sum is rounded for each chunk and for each block, against their best logits. A shard's *edges* are its
first and its last chunk, and the blocks around them, which it may share with its neighbours. It offers its
best logit in each. Once it knows their true ones, it sends those back with five integers: the weight of its
part of each edge chunk, that of its other chunks in each edge block, and that of its other blocks. Parts that
belong together are then added, and rounded just where one sampler rounds.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from ..adjust import read_whole_chunks
from ..arguments import Messages
from ..keys import MINUS_INF_ORDER, from_order, to_order
from ..layout import BLOCK_CHUNKS, CHUNK
from ..numerics import MINUS_INF_BITS, as_float
from ..reduce import half_gaps_in_chunks, weights_in_block, weights_of_chunks
from ..row import Columns, Row
from ..summaries import Ranking, row_weight
from ..weights import log_weight, rescale_block_weight
from .layout import STANDING
from .messages import Received, read, read_counted, received_offers, received_sums

BLOCK_SHIFT = tl.constexpr(BLOCK_CHUNKS.value.bit_length() - 1)
# Where the first edge's word lies, among the BESTS of an offer and in a TOTAL. The last edge's follows it.
OF_CHUNKS = tl.constexpr(1)
OF_BLOCKS = tl.constexpr(3)
TRUE_BESTS = tl.constexpr(4)  # In a TOTAL, each edge's true best logit lies this far after its weight.


class Edges(NamedTuple):
    """Each member is `[2 * RANKS]`, with the first and the last edge of every shard."""

    chunks: tl.tensor
    previous_chunks: tl.tensor  # those of the entry before, or -1
    next_chunks: tl.tensor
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
def _chunks_at(entries: tl.tensor, row: Row, messages: Messages) -> tl.tensor:
    """Entry 2 r is the first edge of shard r, and the next its last. Other entries give -1."""
    shards, width = entries >> 1, messages.shard_width
    chunks = tl.minimum(shards * width + (entries & 1) * (width - 1), row.logits.length - 1) // CHUNK
    return tl.where((shards >= 0) & (shards < messages.shard_count), chunks, -1)


@triton.jit
def _true_best(target: tl.tensor, names: tl.tensor, orders: tl.tensor, name: tl.tensor) -> tl.tensor:
    """The best logit that any shard has offered for one chunk or block, which is also stored."""
    order = tl.max(tl.where(names == name, orders, MINUS_INF_ORDER))
    tl.store(target + TRUE_BESTS, order)
    return from_order(order)


@triton.jit
def own_edges(
    target: tl.tensor,  # the TOTAL that is to be sent
    ranking: Ranking,
    messages: Messages,
    WORD: tl.constexpr,  # BESTS or RAW_BESTS
    standing: tl.tensor,
    RANKS: tl.constexpr,
) -> OwnEdges:
    offers, entries = received_offers(messages), tl.arange(0, 2 * RANKS)
    names, words = _chunks_at(entries, ranking.row, messages), entries % 2 + WORD
    in_chunks = read_counted(offers, entries // 2, words + OF_CHUNKS, standing, MINUS_INF_ORDER)
    in_blocks = read_counted(offers, entries // 2, words + OF_BLOCKS, standing, MINUS_INF_ORDER)
    first, last = _edge_chunks(ranking.row.logits)
    places = tl.arange(0, 2 * BLOCK_CHUNKS)
    sides, first_block, last_block = places // BLOCK_CHUNKS, first // BLOCK_CHUNKS, last // BLOCK_CHUNKS
    chunks = tl.where(sides == 0, first_block, last_block) * BLOCK_CHUNKS + places % BLOCK_CHUNKS
    is_own = (chunks >= first) & (chunks <= last) & (sides <= last_block - first_block)
    bests = as_float(tl.load(ranking.chunk_bests + chunks, mask=is_own, other=MINUS_INF_BITS))
    bests = tl.where(chunks == last, _true_best(target + OF_CHUNKS + 1, names, in_chunks, last), bests)
    bests = tl.where(chunks == first, _true_best(target + OF_CHUNKS, names, in_chunks, first), bests)
    block_bests = tl.where(
        sides == 0,
        _true_best(target + OF_BLOCKS, names // BLOCK_CHUNKS, in_blocks, first_block),
        _true_best(target + OF_BLOCKS + 1, names // BLOCK_CHUNKS, in_blocks, last_block),
    )
    targets = tl.where(chunks == first, OF_CHUNKS, tl.where(chunks == last, OF_CHUNKS + 1, sides + OF_BLOCKS))
    return OwnEdges(tl.where(is_own, chunks, -1), bests, block_bests, targets)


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
        logits.shift,
    )
    row = Row(inner, row.bitmask, row.pending, row.slot, row.scratch, row.allowed, row.chunk_count, row.flags)
    return Ranking(row, ranking.chunk_bests, ranking.best, ranking.scale)


@triton.jit
def send_total(
    target: tl.tensor, own: OwnEdges, inner: tl.tensor, in_chunks: tl.tensor, in_blocks: tl.tensor
) -> None:
    """`in_chunks` are the amounts of `own`, and `in_blocks` the same against their blocks' best logits."""
    is_edge, is_other = (
        (own.chunks >= 0) & (own.words < OF_BLOCKS),
        (own.chunks >= 0) & (own.words >= OF_BLOCKS),
    )
    of_blocks = tl.sum(tl.reshape(tl.where(is_other, in_blocks, 0), (2, BLOCK_CHUNKS)), 1)
    tl.store(target, inner)
    tl.store(target + own.words, in_chunks, mask=is_edge)
    tl.store(target + OF_BLOCKS + tl.arange(0, 2), of_blocks)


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
    """`target` is all 0. A shard that does not count still sends the true bests."""
    own = own_edges(target, ranking, messages, WORD, standing, RANKS)
    if read(received_offers(messages), messages.rank, STANDING, True, 0) >= standing:
        gaps = half_gaps_in_chunks(read_whole_chunks(ranking.row, own.chunks), own.bests)
        weights = weights_of_chunks(gaps, ranking.scale)
        in_blocks = weights_in_block(weights, own.bests, own.block_bests, ranking.scale)
        send_total(target, own, row_weight(inner_blocks(ranking), BLOCK_BESTS), weights, in_blocks)


@triton.jit
def _read_parts(sums: Received, WORD: tl.constexpr, entries: tl.tensor) -> tl.tensor:
    return read(sums, entries // 2, entries % 2 + WORD, True, 0)


@triton.jit
def all_edges(row: Row, messages: Messages, WORD: tl.constexpr, RANKS: tl.constexpr) -> Edges:
    """WORD is TOTAL or RAW_TOTAL, here and below."""
    sums, entries = received_sums(messages), tl.arange(0, 2 * RANKS)
    return Edges(
        _chunks_at(entries, row, messages),
        _chunks_at(entries - 1, row, messages),
        _chunks_at(entries + 1, row, messages),
        from_order(_read_parts(sums, WORD + OF_CHUNKS + TRUE_BESTS, entries).to(tl.int32)),
        from_order(_read_parts(sums, WORD + OF_BLOCKS + TRUE_BESTS, entries).to(tl.int32)),
    )


@triton.jit
def _higher(first: tl.tensor, second: tl.tensor) -> tl.tensor:
    return tl.maximum(first, second)


@triton.jit
def _join(parts: tl.tensor, edges: Edges, SHIFT: tl.constexpr) -> tl.tensor:
    """Add up the parts whose chunks agree after this shift. The sum takes the last place, and 0 the rest."""
    names, running = edges.chunks >> SHIFT, tl.cumsum(parts, 0)
    before = tl.associative_scan(
        tl.where(names != edges.previous_chunks >> SHIFT, running - parts, 0), 0, _higher
    )
    return tl.where(names != edges.next_chunks >> SHIFT, running - before, 0)


@triton.jit
def join_chunks(sums: Received, WORD: tl.constexpr, edges: Edges) -> tl.tensor:
    """The amount of each edge chunk, once."""
    entries = tl.arange(0, edges.chunks.shape[0])
    return _join(_read_parts(sums, WORD + OF_CHUNKS, entries), edges, 0).to(tl.int32)


@triton.jit
def join_blocks(sums: Received, WORD: tl.constexpr, edges: Edges, of_edge_chunks: tl.tensor) -> tl.tensor:
    """The amount of each edge block, once, in float32 as a scan would have stored it."""
    parts = _read_parts(sums, WORD + OF_BLOCKS, tl.arange(0, edges.chunks.shape[0])) + of_edge_chunks
    return _join(parts, edges, BLOCK_SHIFT).to(tl.float32)


@triton.jit
def join_inner(sums: Received, WORD: tl.constexpr, edges: Edges) -> tl.tensor:
    return tl.sum(read(sums, tl.arange(0, edges.chunks.shape[0] // 2), WORD, True, 0))


@triton.jit
def block_weights(sums: Received, WORD: tl.constexpr, edges: Edges, scale: tl.tensor) -> tl.tensor:
    in_blocks = weights_in_block(join_chunks(sums, WORD, edges), edges.chunk_bests, edges.block_bests, scale)
    return join_blocks(sums, WORD, edges, in_blocks)


@triton.jit
def total_weight(sums: Received, WORD: tl.constexpr, edges: Edges, ranking: Ranking) -> tl.tensor:
    log_weights = log_weight(edges.block_bests, ranking.best, ranking.scale)
    of_edges = rescale_block_weight(block_weights(sums, WORD, edges, ranking.scale), log_weights)
    return tl.sum(of_edges) + join_inner(sums, WORD, edges)
