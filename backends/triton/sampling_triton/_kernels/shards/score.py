"""A shard's three kernels of `score`, in their order. Each has the grid (rows,)."""

import triton
import triton.language as tl

from ..adjust import read_keys, read_whole_chunks
from ..arguments import Bitmask, Logits, Messages, Scored, Scores, Scratch, Slots
from ..batch import Program
from ..keys import LOWEST_KEY, NO_KEY
from ..layout import BLOCK_BEST, CHUNK_BEST
from ..logprobs import Listing, log_of_weight
from ..measure import measure
from ..numerics import INF
from ..reduce import weights_in_block
from ..row import Row, holds, scratch_array
from ..score import (
    load_scored,
    open_scored_row,
    row_surprise,
    scale_of,
    shift_surprises,
    sum_chunks,
    surprises_in_block,
    write_columns,
    write_row,
)
from ..summaries import Ranking, best_of_blocks, row_weight
from .decide import NO_LIMIT, sum_over_shards, write_top
from .edges import (
    Edges,
    all_edges,
    block_weights,
    inner_blocks,
    join_blocks,
    join_chunks,
    join_inner,
    offer_bests,
    own_edges,
    send_total,
    total_weight,
)
from .layout import (
    BESTS,
    COUNTS_BEFORE,
    HAS_NAN,
    HAS_NOTHING,
    HAS_TOKENS,
    OFFERED,
    RAW_TOTAL,
    STANDING,
    TOTAL,
)
from .messages import Received, best_offered, own_message, read, read_each, received_offers, received_sums
from .offer import offer_top

SURPRISE = RAW_TOTAL
COLUMNS_PER_ROUND = tl.constexpr(32)


@triton.jit
def _shared_ranking(
    row: Row, scored: Scored, program: Program, messages: Messages, RANKS: tl.constexpr
) -> Ranking:
    best = best_offered(received_offers(messages), BESTS, HAS_NOTHING, RANKS)
    return Ranking(row, scratch_array(row, CHUNK_BEST), best, scale_of(scored, program))


@triton.jit
def _offered_keys(messages: Messages, scored: Scored, columns: tl.tensor, RANKS: tl.constexpr) -> tl.tensor:
    """Every shard but a token's owner has offered NO_KEY for it."""
    shards, is_column = tl.arange(0, RANKS)[:, None], (columns < scored.token_count)[None, :]
    return tl.max(read(received_offers(messages), shards, columns[None, :] + OFFERED, is_column, NO_KEY), 0)


@triton.jit
def _total_surprise(sums: Received, edges: Edges, ranking: Ranking) -> tl.tensor:
    weights, surprises = join_chunks(sums, TOTAL, edges), join_chunks(sums, SURPRISE, edges)
    in_blocks = surprises_in_block(weights, surprises, edges.chunk_bests, edges.block_bests, ranking.scale)
    of_weights, of_surprises = (
        block_weights(sums, TOTAL, edges, ranking.scale),
        join_blocks(sums, SURPRISE, edges, in_blocks),
    )
    of_edges = shift_surprises(edges.block_bests, of_weights, of_surprises, ranking.best, ranking.scale)
    return tl.sum(of_edges) + join_inner(sums, SURPRISE, edges)


@triton.jit
def offer_scored(
    messages: Messages,
    logits: Logits,  # From here to ALIGNED, the arguments are those of `scan_scored`.
    bitmask: Bitmask,
    scored: Scored,
    scratch: Scratch,
    slots: Slots,
    ALIGNED: tl.constexpr,
) -> None:
    program, row = open_scored_row(logits, bitmask, scratch, slots, ALIGNED)
    message, start = own_message(messages.offers, messages.offer_size), 0
    best, has_nan = best_of_blocks(row, BLOCK_BEST)
    ranking = Ranking(row, scratch_array(row, CHUNK_BEST), best, scale_of(scored, program))
    tl.store(message + STANDING, HAS_TOKENS)
    tl.store(message + HAS_NAN, has_nan)
    offer_bests(message + BESTS, ranking, BLOCK_BEST)
    while start < scored.token_count:
        columns = start + tl.arange(0, COLUMNS_PER_ROUND)
        tokens = load_scored(scored, program, columns)
        is_own = (tokens >= 0) & holds(row.logits, tokens)
        keys = tl.where(is_own, read_keys(row, tokens, is_own), NO_KEY)
        tl.store(message + OFFERED + columns, keys, mask=columns < scored.token_count)
        start += COLUMNS_PER_ROUND
    offer_top(messages, ranking, row.logits.length)


@triton.jit
def settle_scored(
    messages: Messages,
    logits: Logits,  # From here to ALIGNED, the arguments are those of `scan_scored`.
    bitmask: Bitmask,
    scored: Scored,
    scratch: Scratch,
    slots: Slots,
    ALIGNED: tl.constexpr,
    RANKS: tl.constexpr,
) -> None:
    program, row = open_scored_row(logits, bitmask, scratch, slots, ALIGNED)
    message, ranking = (
        own_message(messages.sums, messages.sums_size),
        _shared_ranking(row, scored, program, messages, RANKS),
    )
    tl.store(message + tl.arange(0, 32), 0, mask=tl.arange(0, 32) < COUNTS_BEFORE)
    tl.debug_barrier()
    own, inner = (
        own_edges(message + TOTAL, ranking, messages, BESTS, HAS_NOTHING, RANKS),
        inner_blocks(ranking),
    )
    weights, surprises = sum_chunks(read_whole_chunks(row, own.chunks), own.bests, ranking.scale)
    in_blocks = weights_in_block(weights, own.bests, own.block_bests, ranking.scale)
    send_total(message + TOTAL, own, row_weight(inner, BLOCK_BEST), weights, in_blocks)
    in_blocks = surprises_in_block(weights, surprises, own.bests, own.block_bests, ranking.scale)
    send_total(message + SURPRISE, own, row_surprise(inner), surprises, in_blocks)
    column = 0
    while column < scored.token_count:
        key, before = (
            tl.max(_offered_keys(messages, scored, tl.zeros((1,), tl.int32) + column, RANKS)),
            tl.zeros((), tl.int64),
        )
        if key >= LOWEST_KEY:
            before = measure(ranking, key + 1, BY_WEIGHT=False)
        tl.store(message + COUNTS_BEFORE + column, before)
        column += 1


@triton.jit
def decide_scored(
    scores: Scores,
    messages: Messages,
    logits: Logits,  # From here to ALIGNED, the arguments are those of `scan_scored`.
    bitmask: Bitmask,
    scored: Scored,
    scratch: Scratch,
    slots: Slots,
    ALIGNED: tl.constexpr,
    RANKS: tl.constexpr,
) -> None:
    program, row = open_scored_row(logits, bitmask, scratch, slots, ALIGNED)
    ranking, sums = _shared_ranking(row, scored, program, messages, RANKS), received_sums(messages)
    edges, has_nan = (
        all_edges(row, messages, TOTAL, RANKS),
        tl.max(read_each(received_offers(messages), HAS_NAN, RANKS)) != 0,
    )
    total, start = total_weight(sums, TOTAL, edges, ranking), 0
    report = write_row(scores, ranking, has_nan, total, _total_surprise(sums, edges, ranking))
    while start < scored.token_count:
        columns = start + tl.arange(0, COLUMNS_PER_ROUND)
        before = sum_over_shards(messages, columns + COUNTS_BEFORE, columns < scored.token_count, RANKS)
        write_columns(
            scores,
            scored,
            ranking,
            total,
            columns,
            _offered_keys(messages, scored, columns, RANKS),
            before.to(tl.int32) + 1,
        )
        start += COLUMNS_PER_ROUND
    if ranking.best > -INF:
        tl.debug_barrier()  # Other threads may have cleared the words that are written now.
        floor = tl.full((), LOWEST_KEY, tl.int64)
        write_top(
            report,
            ranking,
            Listing(floor, scores.top, floor, log_of_weight(total)),
            tl.full((), NO_LIMIT, tl.int64),
            messages,
            HAS_NOTHING,
        )
