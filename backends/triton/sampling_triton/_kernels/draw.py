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

from .adjust import find_marks, may_raise_logits, scan_adjusts_marked
from .candidates import draw_among
from .cutoff import bisect, count_logits_above, find_cutoff
from .filters import Drawn, Filters, apply_min_p, top_p_limit
from .floors import MAX_RANK_BY_GROUPS, floor_by_chunks, floor_by_groups, group_bests
from .gather import gather_few, gather_many, gather_range, read_candidates
from .keys import HIGHEST_KEY, LOWEST_KEY, NO_KEY, from_order, key_token, make_key, orders_of, to_order
from .layout import BLOCK_BEST, CHUNK, FEW, GREEDY, MAX_CANDIDATES, MAX_GATHERED_K, SCAN_WEIGHTS, UPPER_BOUNDS
from .measure import measure
from .nucleus import floor_under_nucleus, is_in_nucleus, is_surely_in_nucleus
from .numerics import INF, INT32_MAX, condition
from .race import race
from .row import load_logits
from .summaries import Ranking, first_best_chunk, row_weight
from .warps import highest_key

# In real text, penalties push up to about 20 of the first tokens down, however few of them are wanted.
MIN_SPARE_RANKS = tl.constexpr(20)
MAX_SPARE_RANKS = tl.constexpr(128)
# If a floor gives too few or too many candidates, one that lies this many ranks further is tried.
RETRY_RANKS = tl.constexpr(16)


@triton.jit
def _nothing_drawn() -> Drawn:
    return Drawn(-1, tl.full((), LOWEST_KEY, tl.int64), tl.zeros((), tl.int64))


@triton.jit
def rank_to_gather(ranking: Ranking, k: tl.tensor) -> tl.tensor:
    """Penalties push some tokens under a floor that came from upper bounds, so such a floor is set lower."""
    spare = tl.minimum(tl.maximum(k // 3, MIN_SPARE_RANKS), MAX_SPARE_RANKS)
    return k + tl.where((ranking.row.flags & UPPER_BOUNDS) != 0, spare, 0)


@triton.jit
def take_best(ranking: Ranking) -> tl.tensor:
    """The first-ranked token, without adjusting any. It is -1 if a marked token may be the first."""
    row, lanes = ranking.row, tl.arange(0, CHUNK)
    chunks = tl.zeros_like(lanes) + first_best_chunk(ranking)
    values, marks = (
        load_logits(row.logits, chunks * CHUNK + lanes, True),
        find_marks(row, chunks, chunks >= 0),
    )
    is_marked = ((marks.seen | marks.biased) >> lanes) & 1
    # Unless the best logit is a raw one, any marked token may have it.
    may_be_best = (values.to(tl.float32) == ranking.best) | ((is_marked != 0) & scan_adjusts_marked(row))
    may_be_best &= ((marks.allowed >> lanes) & 1) != 0
    first = tl.min(tl.where(may_be_best, (chunks * CHUNK + lanes) * 2 + is_marked, INT32_MAX))
    return tl.where((first & 1) == 0, first >> 1, -1)


@triton.jit
def _draw_among_few(ranking: Ranking, filters: Filters, stream: tl.tensor) -> Drawn:
    """Try a small top-k. This fails if the kept tokens are not among FEW."""
    row, k, drawn = ranking.row, filters.top_k, _nothing_drawn()
    rank, tries = rank_to_gather(ranking, k), 0
    while condition(
        (drawn.token < 0) & (tries < 2) & (rank > 0) & (rank <= MAX_RANK_BY_GROUPS), disable_licm=True
    ):
        floor = floor_by_groups(group_bests(row, ranking.chunk_bests), rank, INF)
        length, keys = gather_few(ranking, floor)
        if k == 1:
            first = highest_key(keys)
            drawn = Drawn(tl.where(first > NO_KEY, key_token(first), -1), first, drawn.weight_limit)
        elif length <= FEW:
            # If top-k cuts none of the candidates, no pair needs comparing.
            in_top_k = count_logits_above(row, tl.where(k < length, length, 0), keys) < k
            drawn = draw_among(ranking, filters, stream, keys, in_top_k, floor == LOWEST_KEY)
        rank, tries = rank + tl.where(length <= FEW, RETRY_RANKS, -RETRY_RANKS), tries + 1
    return drawn


@triton.jit(noinline=True)
def _draw_among_many(ranking: Ranking, filters: Filters, stream: tl.tensor) -> Drawn:
    """Draw under a top-k of up to MAX_GATHERED_K, lowering the floor until k tokens reach it."""
    k, drawn, highest = filters.top_k, _nothing_drawn(), tl.full((), HIGHEST_KEY, tl.int64)
    rank = tl.maximum(rank_to_gather(ranking, k), 2 * MAX_RANK_BY_GROUPS)
    while drawn.token < 0:
        floor = floor_by_chunks(ranking, rank)
        length = gather_many(ranking, floor, highest, adjusts_marked=may_raise_logits(ranking.row))
        is_complete = floor == LOWEST_KEY
        if length > MAX_CANDIDATES:
            # Too many tokens reach the floor, so just the first k are gathered.
            cutoff = find_cutoff(ranking, _nothing_drawn().floor, k.to(tl.int64), BY_WEIGHT=False)
            length, is_complete = gather_range(ranking, cutoff, highest), True
        keys = read_candidates(ranking.row, length, MAX_CANDIDATES)
        in_top_k = orders_of(keys) >= bisect(orders_of(keys), 1, k)
        drawn, rank = draw_among(ranking, filters, stream, keys, in_top_k, is_complete), 2 * rank
    return drawn


@triton.jit
def _key_of_winner(token: tl.tensor, logits: tl.tensor) -> tl.tensor:
    """From the results of `race`."""
    return make_key(from_order(tl.max(to_order(logits))), token)


@triton.jit(noinline=True)
def _race_until_kept(
    ranking: Ranking, filters: Filters, stream: tl.tensor, floor: tl.tensor, total: tl.tensor
) -> tl.tensor:
    """Draw among the tokens that reach `floor`. `total` is the weight that top-p sums."""
    token, weight_limit = -1, top_p_limit(filters, total)
    while condition(token < 0, disable_licm=True):
        token, logits = race(ranking, stream, floor)
        key = _key_of_winner(token, logits)
        if (filters.top_p_cut < 1) & ~is_surely_in_nucleus(ranking, key, total, weight_limit):
            token, floor = tl.where(is_in_nucleus(ranking, key, total, weight_limit), token, -1), key + 1
    return token


@triton.jit(noinline=True)
def _draw_after_search(ranking: Ranking, filters: Filters, stream: tl.tensor) -> Drawn:
    """Draw under a top-k above MAX_GATHERED_K, or under a top-p whose total the scan could not know."""
    top_k_floor, total = _nothing_drawn().floor, tl.zeros((), tl.int64)
    if filters.top_k > 0:
        top_k_floor = find_cutoff(
            ranking, floor_by_chunks(ranking, filters.top_k), filters.top_k.to(tl.int64), BY_WEIGHT=False
        )
    floor, summed_floor = apply_min_p(ranking, filters, ranking.best, top_k_floor)
    if filters.top_p_cut < 1:
        total = measure(ranking, summed_floor, BY_WEIGHT=True)
    return Drawn(_race_until_kept(ranking, filters, stream, floor, total), floor, top_p_limit(filters, total))


@triton.jit
def _draw_without_top_k(ranking: Ranking, filters: Filters, stream: tl.tensor) -> Drawn:
    """With top-p, the row has SCAN_WEIGHTS. The calls come last, so that the race keeps its registers."""
    floor, total = (
        apply_min_p(ranking, filters, ranking.best, _nothing_drawn().floor)[0],
        tl.zeros((), tl.int64),
    )
    if filters.top_p_cut < 1:
        total = row_weight(ranking, BLOCK_BEST)
        floor = tl.maximum(floor, floor_under_nucleus(ranking, top_p_limit(filters, total)))
    token, logits = race(ranking, stream, floor)
    weight_limit = top_p_limit(filters, total)
    if filters.top_p_cut < 1:
        key = _key_of_winner(token, logits)
        if ~is_surely_in_nucleus(ranking, key, total, weight_limit):  # noqa: SIM102  (The next is slow.)
            if ~is_in_nucleus(ranking, key, total, weight_limit):
                token = _race_until_kept(ranking, filters, stream, key + 1, total)
    return Drawn(token, floor, weight_limit)


@triton.jit
def draw(ranking: Ranking, filters: Filters, stream: tl.tensor) -> Drawn:
    """Draw from a row that is not empty."""
    takes_best = ((ranking.row.flags & GREEDY) != 0) | (ranking.best == INF)
    if takes_best | ((filters.top_k > 0) & (filters.top_k <= MAX_GATHERED_K)):
        drawn, keeps_all = _nothing_drawn(), takes_best & (filters.top_k != 1)
        if takes_best:
            token = take_best(ranking)
            drawn = Drawn(token, make_key(ranking.best, token), drawn.weight_limit)
            # Should that have failed, a top-k of 1 finds the same token.
            filters = Filters(tl.zeros_like(filters.top_k) + 1, filters.top_p_cut, filters.log_min_p)
        if drawn.token < 0:
            drawn = _draw_among_few(ranking, filters, stream)
            if drawn.token < 0:
                drawn = _draw_among_many(ranking, filters, stream)
        drawn = Drawn(drawn.token, tl.where(keeps_all, LOWEST_KEY, drawn.floor), drawn.weight_limit)
    elif (filters.top_k == 0) & ((filters.top_p_cut == 1) | ((ranking.row.flags & SCAN_WEIGHTS) != 0)):
        drawn = _draw_without_top_k(ranking, filters, stream)
    else:
        drawn = _draw_after_search(ranking, filters, stream)
    return drawn
