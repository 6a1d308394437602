"""Draws a row's token (specification, sections 3 and 4).

Top-p needs no sort. Take the winner among all tokens that the other filters keep, and accept it if the
weight ranked before it is under the limit. If not, only the tokens before it can be kept: repeat there.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from .cutoff import FEW, cut_candidates, find_cutoff, rank_few, read_candidates
from .layout import BOUNDS, CHUNK_WEIGHT, MAX_CANDIDATES, MIN_P_AFTER_TOP_P, MOST_LISTED, RISES, SCAN_WEIGHTS
from .numerics import (
    HIGHEST_KEY,
    INF,
    LOWEST_KEY,
    NO_KEY,
    fixed_weight,
    key_order,
    key_token,
    key_value,
    log_weight,
    make_key,
    noise,
    ordered,
    unordered,
)
from .passes import gather, measure
from .race import race
from .row import key_of, summary
from .summaries import Ranking, floor_at, floor_by_chunks, rank_groups, total_weight

# A nucleus is first looked for among at least this many tokens.
NUCLEUS_RANK = tl.constexpr(88)
# Penalties push some tokens under a floor that was set by bounds, so it is set up to this many ranks lower.
MOST_SLACK = tl.constexpr(128)


class Filters(NamedTuple):
    top_k: tl.tensor
    top_p_cut: tl.tensor
    log_min_p: tl.tensor


class Drawn(NamedTuple):
    token: tl.tensor  # -1: not yet
    floor: tl.tensor  # the key that top-k and min-p ask for
    limit: tl.tensor  # top-p keeps a token while the weight before it is under this; 0: not yet known


@triton.jit
def _weight_limit(filters: Filters, total: tl.tensor) -> tl.tensor:
    """At least 1, so that the first token is kept."""
    return tl.maximum((total.to(tl.float32) * filters.top_p_cut).to(tl.int64), 1)


@triton.jit
def _floors(
    ranking: Ranking, filters: Filters, best: tl.tensor, cutoff: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """Where top-k cuts at `cutoff`: the key that it and min-p ask for, and the key from which top-p sums."""
    floor = cutoff
    if filters.log_min_p > -INF:
        least = tl.minimum((best * 0.5 + tl.div_rn(filters.log_min_p, ranking.scale)) * 2.0, best)
        rounded_down = (log_weight(least, best, ranking.scale) < filters.log_min_p) & (least < best)
        floor = tl.maximum(floor, (ordered(least).to(tl.int64) + rounded_down.to(tl.int64)) << 32)
    return floor, tl.where((ranking.row.flags & MIN_P_AFTER_TOP_P) != 0, cutoff, floor)


@triton.jit
def _draw_among(
    ranking: Ranking,
    filters: Filters,
    stream: tl.tensor,
    keys: tl.tensor,
    cutoff: tl.tensor,
    limit: tl.tensor,
) -> Drawn:
    """`keys` are the first of the ranking. Given a `limit`, this draws only if they hold the nucleus."""
    best = unordered(tl.max(key_order(keys)))
    floor, summed = _floors(ranking, filters, best, cutoff)
    leads = tl.where(keys >= summed, log_weight(key_value(keys), best, ranking.scale), -INF)
    weights = fixed_weight(leads)
    total = tl.sum(weights)
    token = -1
    if total >= limit:
        limit = tl.where(limit == 0, _weight_limit(filters, total), limit)
        entries = tl.where(
            keys >= floor, make_key(leads + noise(stream, key_token(keys)), key_token(keys)), NO_KEY
        )
        while token < 0:
            winner = tl.max(entries)
            token = key_token(winner)
            if filters.top_p_cut < 1:
                value = unordered(tl.max(key_order(tl.where(entries == winner, keys, NO_KEY))))
                is_before = keys > make_key(value, token)
                entries = tl.where(is_before, entries, NO_KEY)
                token = tl.where(tl.sum(tl.where(is_before, weights, 0)) < limit, token, -1)
    return Drawn(token, floor, limit)


@triton.jit(noinline=True)
def _draw_among_many(
    ranking: Ranking, filters: Filters, stream: tl.tensor, held: tl.tensor, k: tl.tensor, so_far: Drawn
) -> Drawn:
    cutoff = so_far.floor
    if k > 0:
        cutoff = cut_candidates(ranking, held, k.to(tl.int64), False)
    keys = read_candidates(ranking.row, held, MAX_CANDIDATES)
    return _draw_among(ranking, filters, stream, keys, cutoff, so_far.limit)


@triton.jit
def _draw_among_first(
    ranking: Ranking, filters: Filters, stream: tl.tensor, groups: tl.tensor, k: tl.tensor, so_far: Drawn
) -> Drawn:
    """Among the first k tokens; or for a k of 0, among a likely nucleus, if it proves to be that."""
    row = ranking.row
    bounds, rises = (row.flags & BOUNDS) != 0, (row.flags & RISES) != 0
    rank = tl.where(k == 0, NUCLEUS_RANK, k + tl.where(bounds, tl.minimum(k // 2 + 4, MOST_SLACK), 0))
    group_ranks = rank_groups(groups)
    held, keys, too_few = 0, tl.full((FEW,), NO_KEY, tl.int64), True
    while too_few:
        floor = tl.maximum(floor_at(ranking, groups, group_ranks, rank), so_far.floor)
        held = gather(ranking, floor, tl.full((), HIGHEST_KEY, tl.int64), rises)
        keys, too_few = read_candidates(row, held, FEW), False
        if bounds & (floor > LOWEST_KEY) & (held <= MAX_CANDIDATES):
            found = tl.sum((keys > NO_KEY).to(tl.int32))
            if held > FEW:
                found = tl.sum((read_candidates(row, held, MAX_CANDIDATES) > NO_KEY).to(tl.int32))
            too_few, rank = found < k, tl.maximum(2 * rank, NUCLEUS_RANK)
    if (held > MAX_CANDIDATES) & (k > 0):
        exact = find_cutoff(ranking, so_far.floor, k.to(tl.int64), False)
        held = gather(ranking, exact, tl.full((), HIGHEST_KEY, tl.int64), True)
        keys = read_candidates(row, held, FEW)
    if held <= FEW:
        cutoff = so_far.floor
        if k > 0:
            last = tl.max(tl.where(rank_few(row, held, keys) == k - 1, keys, NO_KEY))
            cutoff = tl.maximum(cutoff, last)
        so_far = _draw_among(ranking, filters, stream, keys, cutoff, so_far.limit)
    elif held <= MAX_CANDIDATES:
        so_far = _draw_among_many(ranking, filters, stream, held, k, so_far)
    return so_far


@triton.jit
def _filter_row(ranking: Ranking, filters: Filters) -> Drawn:
    """The floor and the limit, for a row with exact bests."""
    cutoff, limit = tl.full((), LOWEST_KEY, tl.int64), tl.zeros((), tl.int64)
    if filters.top_k > 0:
        cutoff = find_cutoff(
            ranking, floor_by_chunks(ranking, filters.top_k), filters.top_k.to(tl.int64), False
        )
    floor, summed = _floors(ranking, filters, ranking.best, cutoff)
    if filters.top_p_cut < 1:
        if (ranking.row.flags & SCAN_WEIGHTS) != 0:
            total = total_weight(ranking, summary(ranking.row, CHUNK_WEIGHT))
        else:
            total = measure(ranking, summed, True)[1]
        limit = _weight_limit(filters, total)
    return Drawn(-1, floor, limit)


@triton.jit
def draw(ranking: Ranking, filters: Filters, stream: tl.tensor, groups: tl.tensor) -> Drawn:
    """The best logit is finite."""
    k = tl.where(filters.top_k <= MOST_LISTED, filters.top_k, 0)
    drawn, is_narrow = Drawn(-1, tl.full((), LOWEST_KEY, tl.int64), tl.zeros((), tl.int64)), k > 0
    if k == 0:
        drawn = _filter_row(ranking, filters)
        if filters.top_p_cut < 1:
            # Only a guess: both ways below are exact.
            leading = tl.sum(fixed_weight(log_weight(groups, ranking.best, ranking.scale)))
            is_narrow = leading >= drawn.limit - (drawn.limit >> 2)
    if is_narrow:
        drawn = _draw_among_first(ranking, filters, stream, groups, k, drawn)
    token, floor = drawn.token, drawn.floor
    while token < 0:
        token = race(ranking, stream, floor)
        if filters.top_p_cut < 1:
            floor = key_of(ranking.row, token) + 1
            token = tl.where(measure(ranking, floor, True)[1] < drawn.limit, token, -1)
    return Drawn(token, drawn.floor, drawn.limit)
