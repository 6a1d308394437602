"""Draws a greedy row, or one with a top-k of up to MAX_GATHERED_K.

The quick ways come first. Each either finds the exact token or sees that it cannot, and leaves the row to a
more thorough way.
"""

import triton
import triton.language as tl

from .adjust import find_marks, may_raise_logits, scan_adjusts_marked
from .candidates import draw_among
from .cutoff import bisect, count_logits_above, find_cutoff
from .filters import Drawn, Filters
from .floors import MAX_RANK_BY_GROUPS, floor_by_chunks, floor_by_groups, group_bests
from .gather import gather_few, gather_many, gather_range, read_candidates
from .keys import HIGHEST_KEY, LOWEST_KEY, NO_KEY, key_token, make_key, orders_of
from .layout import CHUNK, FEW, MAX_CANDIDATES, UPPER_BOUNDS
from .numerics import INF, INT32_MAX, condition
from .row import load_logits
from .summaries import Ranking, first_best_chunk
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
    values = load_logits(row.logits, chunks * CHUNK + lanes, True)
    marks = find_marks(row, chunks, chunks >= 0)
    is_marked = ((marks.seen | marks.biased) >> lanes) & 1
    # Where the scan has adjusted them, marked tokens may have risen to the best logit.
    may_be_best = (values.to(tl.float32) >= ranking.best) | ((is_marked != 0) & scan_adjusts_marked(row))
    may_be_best &= ((marks.allowed >> lanes) & 1) != 0
    first = tl.min(tl.where(may_be_best, (chunks * CHUNK + lanes) * 2 + is_marked, INT32_MAX))
    return tl.where((first & 1) == 0, first >> 1, -1)


@triton.jit
def _draw_among_few(ranking: Ranking, filters: Filters, stream: tl.tensor) -> Drawn:
    """Try a small top-k. This fails if the kept tokens are not among FEW."""
    row, k, drawn = ranking.row, filters.top_k, _nothing_drawn()
    rank, tries = rank_to_gather(ranking, k), 0
    # With the condition in a variable, the compiler rebuilds the loop and forgets `disable_licm`.
    while condition(
        (drawn.token < 0) & (tries < 2) & (rank > 0) & (rank <= MAX_RANK_BY_GROUPS), disable_licm=True
    ):
        floor = floor_by_groups(group_bests(ranking), rank, INF)
        length, keys = gather_few(ranking, floor)
        if k == 1:
            first = highest_key(keys)
            drawn = Drawn(tl.where(first > NO_KEY, key_token(first), -1), floor, drawn.weight_limit)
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
            cutoff = find_cutoff(ranking, tl.full((), LOWEST_KEY, tl.int64), k.to(tl.int64), BY_WEIGHT=False)
            length, is_complete = gather_range(ranking, cutoff, highest), True
        keys = read_candidates(ranking.row, length, MAX_CANDIDATES)
        in_top_k = orders_of(keys) >= bisect(orders_of(keys), 1, k)
        drawn, rank = draw_among(ranking, filters, stream, keys, in_top_k, is_complete), 2 * rank
    return drawn


@triton.jit
def draw_in_top_k(ranking: Ranking, filters: Filters, stream: tl.tensor, takes_best: tl.tensor) -> Drawn:
    drawn, top_k = _nothing_drawn(), filters.top_k
    if takes_best:
        drawn = Drawn(take_best(ranking), drawn.floor, drawn.weight_limit)
        # Should that have failed, a top-k of 1 finds the same token.
        filters = Filters(tl.zeros_like(filters.top_k) + 1, filters.top_p_cut, filters.log_min_p)
    if drawn.token < 0:
        drawn = _draw_among_few(ranking, filters, stream)
        if drawn.token < 0:
            drawn = _draw_among_many(ranking, filters, stream)
    # A top-k of 1 keeps just the first token, but a greedy temperature cuts nothing from the logprobs (6.2).
    floor_of_best = tl.where(top_k == 1, make_key(ranking.best, drawn.token), LOWEST_KEY)
    return Drawn(drawn.token, tl.where(takes_best, floor_of_best, drawn.floor), drawn.weight_limit)
