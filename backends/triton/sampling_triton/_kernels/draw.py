"""Chooses how a row's token is drawn (sections 3 and 4).

Top-p needs no sort. Take the winner among all the tokens that the other filters keep, and add up the weight
ranked before it. If that is under the limit, the winner is kept, and it has beaten every other kept token.
If not, all kept tokens rank before it, so the same is done again among those. A token's noise never changes,
so this ends with the very token that drawing from the nucleus would give.
"""

import triton
import triton.language as tl

from .cutoff import find_cutoff
from .filters import Drawn, Filters, apply_min_p, top_p_limit
from .floors import floor_by_chunks
from .keys import LOWEST_KEY, from_order, make_key, to_order
from .layout import BLOCK_BEST, GREEDY, MAX_GATHERED_K, SCAN_WEIGHTS
from .measure import measure
from .nucleus import floor_under_nucleus, is_in_nucleus, is_surely_in_nucleus
from .numerics import INF, condition
from .race import race
from .summaries import Ranking, row_weight
from .top_k import draw_in_top_k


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
    top_k_floor, total = tl.full((), LOWEST_KEY, tl.int64), tl.zeros((), tl.int64)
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
    floor = apply_min_p(ranking, filters, ranking.best, tl.full((), LOWEST_KEY, tl.int64))[0]
    total = tl.zeros((), tl.int64)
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
        drawn = draw_in_top_k(ranking, filters, stream, takes_best)
    elif (filters.top_k == 0) & ((filters.top_p_cut == 1) | ((ranking.row.flags & SCAN_WEIGHTS) != 0)):
        drawn = _draw_without_top_k(ranking, filters, stream)
    else:
        drawn = _draw_after_search(ranking, filters, stream)
    return drawn
