"""Draws a row's token (specification, sections 3 and 4): quickly where that suffices, and else thoroughly.

Top-p needs no sort. Take the winner among all tokens that the other filters keep, and accept it if the
weight ranked before it is under the limit. If not, only the tokens before it can be kept: repeat there.
"""

import triton
import triton.language as tl

from .cutoff import bisect, count_higher, find_cutoff, orders_of
from .filters import Drawn, Filters, draw_among, floors, weight_limit
from .gather import gather_few, gather_many, read_candidates
from .layout import BLOCK_BEST, BOUNDS, CHUNK, FEW, GREEDY, MAX_CANDIDATES, MOST_LISTED, SCAN_WEIGHTS
from .measure import measure
from .numerics import HIGHEST_KEY, INF, LOWEST_KEY, WEIGHT_ONE, fixed_weight, log_weight, make_key
from .race import race
from .row import key_of, read_tokens
from .summaries import (
    GROUPS,
    MOST_BY_GROUPS,
    Ranking,
    floor_by_chunks,
    floor_by_groups,
    group_bests,
    leading_chunk,
    total_weight,
)

# A nucleus is first looked for among at least this many tokens.
NUCLEUS_RANK = tl.constexpr(72)
# Penalties push some tokens under a floor that was set by bounds, so it is set up to this many ranks lower.
MOST_SLACK = tl.constexpr(128)


@triton.jit
def _undrawn() -> Drawn:
    return Drawn(-1, tl.full((), LOWEST_KEY, tl.int64), tl.zeros((), tl.int64))


@triton.jit
def _rank_for(ranking: Ranking, k: tl.tensor) -> tl.tensor:
    return k + tl.where((ranking.row.flags & BOUNDS) != 0, tl.minimum(k // 3 + 3, MOST_SLACK), 0)


@triton.jit
def _take_best(ranking: Ranking, filters: Filters) -> Drawn:
    """This finds none if the best was a bound, and a penalty has lowered that logit."""
    tokens, none = leading_chunk(ranking) * CHUNK + tl.arange(0, CHUNK), ranking.row.pitch * CHUNK
    values = read_tokens(ranking.row, tokens >> 5, tokens & 31, tokens >= 0)
    first = tl.min(tl.where(values == ranking.best, tokens, none))
    floor = tl.where((filters.top_k == 1) & (first < none), make_key(ranking.best, first), LOWEST_KEY)
    return Drawn(tl.where(first < none, first, -1), floor, tl.zeros((), tl.int64))


@triton.jit
def _draw_among_few(ranking: Ranking, filters: Filters, stream: tl.tensor) -> Drawn:
    """For a small top-k, or top-p alone or after min-p, if the tokens that are kept prove to be few."""
    row, k, drawn = ranking.row, filters.top_k, _undrawn()
    rank, least = _rank_for(ranking, k), drawn.floor
    if k == 0:
        rank, least = tl.zeros_like(k) + NUCLEUS_RANK, floors(ranking, filters, ranking.best, drawn.floor)[0]
        if (row.flags & SCAN_WEIGHTS) != 0:
            drawn = Drawn(drawn.token, least, weight_limit(filters, total_weight(ranking, BLOCK_BEST)))
        else:
            k += MAX_CANDIDATES  # All that min-p keeps must be there.
    # No token weighs more than one.
    groups, is_likely = tl.zeros((GROUPS,), tl.float32), drawn.limit.to(tl.float32) <= FEW * WEIGHT_ONE
    if is_likely:
        groups = group_bests(row, ranking.bests)
        if k == 0:
            leading = tl.sum(
                (fixed_weight(log_weight(groups, ranking.best, ranking.scale)) >> 20).to(tl.int32)
            )
            is_likely = leading >= (drawn.limit - (drawn.limit >> 2)) >> 20
    if is_likely:
        floor = tl.maximum(floor_by_groups(groups, rank, INF), least)
        # By sifting, a row with exact bests goes the same way here as its adjusted logits would.
        held, keys = gather_few(ranking, floor, (row.flags & BOUNDS) == 0)
        if held <= FEW:
            in_top_k = count_higher(row, tl.where((k > 0) & (k < held), held, 0), keys) < tl.maximum(k, 1)
            drawn = draw_among(ranking, filters, stream, keys, in_top_k, k, floor == least, drawn)
    return drawn


@triton.jit
def _draw_among_many(ranking: Ranking, filters: Filters, stream: tl.tensor) -> Drawn:
    """For a top-k of up to MOST_LISTED."""
    k, drawn, highest = filters.top_k, _undrawn(), tl.full((), HIGHEST_KEY, tl.int64)
    rank = tl.maximum(_rank_for(ranking, k), 2 * MOST_BY_GROUPS)
    while drawn.token < 0:
        floor = floor_by_chunks(ranking, rank)
        held, are_all = (
            gather_many(ranking, floor, highest, (ranking.row.flags & BOUNDS) == 0),
            floor == LOWEST_KEY,
        )
        if held > MAX_CANDIDATES:
            held = gather_many(
                ranking, find_cutoff(ranking, drawn.floor, k.to(tl.int64), False), highest, k > 0
            )
            are_all = k > 0
        keys = read_candidates(ranking.row, held, MAX_CANDIDATES)
        in_top_k = orders_of(keys) >= bisect(orders_of(keys), 1, k)
        drawn, rank = draw_among(ranking, filters, stream, keys, in_top_k, k, are_all, drawn), 2 * rank
    return drawn


@triton.jit
def _draw_from_row(ranking: Ranking, filters: Filters, stream: tl.tensor) -> Drawn:
    """For any filters, where the bests are exact."""
    cutoff, limit = tl.full((), LOWEST_KEY, tl.int64), tl.zeros((), tl.int64)
    if filters.top_k > 0:
        cutoff = find_cutoff(
            ranking, floor_by_chunks(ranking, filters.top_k), filters.top_k.to(tl.int64), False
        )
    kept, summed = floors(ranking, filters, ranking.best, cutoff)
    if filters.top_p_cut < 1:
        if (ranking.row.flags & SCAN_WEIGHTS) != 0:
            limit = weight_limit(filters, total_weight(ranking, BLOCK_BEST))
        else:
            limit = weight_limit(filters, measure(ranking, summed, True))
    token, floor = -1, kept
    while token < 0:
        token = race(ranking, stream, floor)
        if filters.top_p_cut < 1:
            floor = key_of(ranking.row, token) + 1
            token = tl.where(measure(ranking, floor, True) < limit, token, -1)
    return Drawn(token, kept, limit)


@triton.jit(noinline=True)
def _draw_thoroughly(ranking: Ranking, filters: Filters, stream: tl.tensor) -> Drawn:
    """Not inlined and called last, so that the quick ways keep their values in registers."""
    if (filters.top_k > 0) & (filters.top_k <= MOST_LISTED):
        drawn = _draw_among_many(ranking, filters, stream)
    else:
        drawn = _draw_from_row(ranking, filters, stream)
    return drawn


@triton.jit
def draw(ranking: Ranking, filters: Filters, stream: tl.tensor) -> Drawn:
    """The row is not empty."""
    drawn = _undrawn()
    if ((ranking.row.flags & GREEDY) != 0) | (ranking.best == INF):
        drawn = _take_best(ranking, filters)
        filters = Filters(tl.zeros_like(filters.top_k) + 1, filters.top_p_cut, filters.log_min_p)
    elif (filters.top_k == 0) & (filters.top_p_cut == 1):
        floor = floors(ranking, filters, ranking.best, drawn.floor)[0]
        drawn = Drawn(race(ranking, stream, floor), floor, drawn.limit)
    if (drawn.token < 0) & (_rank_for(ranking, filters.top_k) <= MOST_BY_GROUPS):
        drawn = _draw_among_few(ranking, filters, stream)
    if drawn.token < 0:
        drawn = _draw_thoroughly(ranking, filters, stream)
    return drawn
