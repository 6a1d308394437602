"""Chooses how a row's token is drawn (sections 3 and 4).

The quick ways come first. Each either finds the exact token or sees that it cannot, and leaves the row to a
more thorough way.

Top-p needs no sort. Take the winner among all the tokens that the other filters keep, and add up the weight
ranked before it. If that is under the limit, the winner is kept, and it has beaten every other kept token.
If not, all kept tokens rank before it, so the same is done again among those. A token's noise never changes,
so this ends with the very token that drawing from the nucleus would give.
"""

import triton
import triton.language as tl

from .adjust import read_key, read_tokens
from .candidates import draw_among
from .cutoff import bisect, count_logits_above, find_cutoff
from .filters import Drawn, Filters, apply_min_p, top_p_limit
from .floors import GROUPS, MAX_RANK_BY_GROUPS, floor_by_chunks, floor_by_groups, group_bests
from .gather import gather_few, gather_many, gather_range, read_candidates
from .keys import HIGHEST_KEY, LOWEST_KEY, make_key, orders_of
from .layout import BLOCK_BEST, CHUNK, FEW, GREEDY, MAX_CANDIDATES, MAX_GATHERED_K, SCAN_WEIGHTS, UPPER_BOUNDS
from .measure import ROUGH_BITS, measure
from .numerics import INF
from .race import race
from .summaries import Ranking, first_best_chunk, row_weight
from .weights import WEIGHT_ONE, fixed_weight, log_weight

# A nucleus is first looked for among at least this many tokens.
NUCLEUS_RANK = tl.constexpr(72)
MAX_SPARE_RANKS = tl.constexpr(128)


@triton.jit
def _nothing_drawn() -> Drawn:
    return Drawn(-1, tl.full((), LOWEST_KEY, tl.int64), tl.zeros((), tl.int64))


@triton.jit
def rank_to_gather(ranking: Ranking, k: tl.tensor) -> tl.tensor:
    """Penalties push some tokens under a floor that came from upper bounds, so such a floor is set lower."""
    return k + tl.where((ranking.row.flags & UPPER_BOUNDS) != 0, tl.minimum(k // 3 + 3, MAX_SPARE_RANKS), 0)


@triton.jit
def take_best(ranking: Ranking, filters: Filters) -> Drawn:
    """Take the first-ranked token. This fails if `ranking.best` is an upper bound that its chunk misses."""
    tokens, no_token = (
        first_best_chunk(ranking) * CHUNK + tl.arange(0, CHUNK),
        ranking.row.chunk_count * CHUNK,
    )
    values = read_tokens(ranking.row, tokens >> 5, tokens & 31, tokens >= 0)
    first = tl.min(tl.where(values == ranking.best, tokens, no_token))
    floor = tl.where((filters.top_k == 1) & (first < no_token), make_key(ranking.best, first), LOWEST_KEY)
    return Drawn(tl.where(first < no_token, first, -1), floor, tl.zeros((), tl.int64))


@triton.jit
def _groups_hold_most_of(weight_limit: tl.tensor, ranking: Ranking, groups: tl.tensor) -> tl.tensor:
    """Whether the groups' best tokens weigh three quarters of the limit, so that FEW may hold the nucleus.

    This only decides whether the quick way is worth trying, so coarse int32 weights will do.
    """
    weight = tl.sum((fixed_weight(log_weight(groups, ranking.best, ranking.scale)) >> 20).to(tl.int32))
    return weight >= (weight_limit - (weight_limit >> 2)) >> 20


@triton.jit
def _draw_among_few(ranking: Ranking, filters: Filters, stream: tl.tensor) -> Drawn:
    """Try a small top-k, or top-p without a top-k. This fails if the kept tokens are not among FEW."""
    row, k, drawn = ranking.row, filters.top_k, _nothing_drawn()
    rank, lowest_floor = rank_to_gather(ranking, k), drawn.floor
    if k == 0:
        rank = tl.zeros_like(k) + NUCLEUS_RANK
        lowest_floor = apply_min_p(ranking, filters, ranking.best, drawn.floor)[0]
        if (row.flags & SCAN_WEIGHTS) != 0:
            drawn = Drawn(drawn.token, lowest_floor, top_p_limit(filters, row_weight(ranking, BLOCK_BEST)))
        else:
            # Top-p sums what min-p keeps, so all of that must be gathered. A k out of reach demands it.
            k += MAX_CANDIDATES
    # No token weighs more than WEIGHT_ONE, so a higher limit than this takes more than FEW tokens.
    groups, may_fit = tl.zeros((GROUPS,), tl.float32), drawn.weight_limit.to(tl.float32) <= FEW * WEIGHT_ONE
    if may_fit:
        groups = group_bests(row, ranking.chunk_bests)
        if k == 0:
            may_fit = _groups_hold_most_of(drawn.weight_limit, ranking, groups)
    if may_fit:
        floor = tl.maximum(floor_by_groups(groups, rank, INF), lowest_floor)
        # A row whose scan adjusted the marked tokens is gathered so too. It then takes the same way, with
        # the same rounding, as `sample` would take with its adjusted logits (7.3).
        length, keys = gather_few(ranking, floor, adjusts_marked=(row.flags & UPPER_BOUNDS) == 0)
        if length <= FEW:
            # If top-k cuts none of the candidates, no pair needs comparing.
            compared = tl.where((k > 0) & (k < length), length, 0)
            in_top_k = count_logits_above(row, compared, keys) < tl.maximum(k, 1)
            drawn = draw_among(ranking, filters, stream, keys, in_top_k, k, floor == lowest_floor, drawn)
    return drawn


@triton.jit
def _draw_among_many(ranking: Ranking, filters: Filters, stream: tl.tensor) -> Drawn:
    """Draw under a top-k of up to MAX_GATHERED_K, lowering the floor until k tokens reach it."""
    k, drawn, highest = filters.top_k, _nothing_drawn(), tl.full((), HIGHEST_KEY, tl.int64)
    rank = tl.maximum(rank_to_gather(ranking, k), 2 * MAX_RANK_BY_GROUPS)
    while drawn.token < 0:
        floor = floor_by_chunks(ranking, rank)
        length = gather_many(ranking, floor, highest, adjusts_marked=(ranking.row.flags & UPPER_BOUNDS) == 0)
        is_complete = floor == LOWEST_KEY
        if length > MAX_CANDIDATES:
            # Too many tokens reach the floor, so just the first k are gathered.
            cutoff = find_cutoff(ranking, drawn.floor, k.to(tl.int64), BY_WEIGHT=False)
            length, is_complete = gather_range(ranking, cutoff, highest), True
        keys = read_candidates(ranking.row, length, MAX_CANDIDATES)
        in_top_k = orders_of(keys) >= bisect(orders_of(keys), 1, k)
        drawn, rank = draw_among(ranking, filters, stream, keys, in_top_k, k, is_complete, drawn), 2 * rank
    return drawn


@triton.jit
def _draw_from_row(ranking: Ranking, filters: Filters, stream: tl.tensor) -> Drawn:
    """Draw under any filters, without listing the kept tokens. The row has SCAN_SCORES, not UPPER_BOUNDS."""
    top_k_floor, weight_limit = tl.full((), LOWEST_KEY, tl.int64), tl.zeros((), tl.int64)
    if filters.top_k > 0:
        top_k_floor = find_cutoff(
            ranking, floor_by_chunks(ranking, filters.top_k), filters.top_k.to(tl.int64), BY_WEIGHT=False
        )
    kept_floor, summed_floor = apply_min_p(ranking, filters, ranking.best, top_k_floor)
    if filters.top_p_cut < 1:
        if (ranking.row.flags & SCAN_WEIGHTS) != 0:
            weight_limit = top_p_limit(filters, row_weight(ranking, BLOCK_BEST))
        else:
            weight_limit = top_p_limit(filters, measure(ranking, summed_floor, BY_WEIGHT=True))
    token, floor = -1, kept_floor
    while token < 0:
        token = race(ranking, stream, floor)
        if filters.top_p_cut < 1:
            floor = read_key(ranking.row, token) + 1
            before = measure(ranking, floor, BY_WEIGHT=True, ROUGHLY=True)
            if tl.abs(before - weight_limit) <= weight_limit >> ROUGH_BITS:
                before = measure(ranking, floor, BY_WEIGHT=True)
            token = tl.where(before < weight_limit, token, -1)
    return Drawn(token, kept_floor, weight_limit)


@triton.jit(noinline=True)
def _draw_thoroughly(ranking: Ranking, filters: Filters, stream: tl.tensor) -> Drawn:
    """This never fails. It is not inlined and comes last, so that the quick ways keep their registers."""
    if (filters.top_k > 0) & (filters.top_k <= MAX_GATHERED_K):
        drawn = _draw_among_many(ranking, filters, stream)
    else:
        drawn = _draw_from_row(ranking, filters, stream)
    return drawn


@triton.jit
def draw(ranking: Ranking, filters: Filters, stream: tl.tensor) -> Drawn:
    """Draw from a row that is not empty."""
    drawn = _nothing_drawn()
    if ((ranking.row.flags & GREEDY) != 0) | (ranking.best == INF):
        drawn = take_best(ranking, filters)
        # Should that have failed, a top-k of 1 finds the same token.
        filters = Filters(tl.zeros_like(filters.top_k) + 1, filters.top_p_cut, filters.log_min_p)
    elif (filters.top_k == 0) & (filters.top_p_cut == 1):
        floor = apply_min_p(ranking, filters, ranking.best, drawn.floor)[0]
        drawn = Drawn(race(ranking, stream, floor), floor, drawn.weight_limit)
    if (drawn.token < 0) & (rank_to_gather(ranking, filters.top_k) <= MAX_RANK_BY_GROUPS):
        drawn = _draw_among_few(ranking, filters, stream)
    if drawn.token < 0:
        drawn = _draw_thoroughly(ranking, filters, stream)
    return drawn
