"""Draws a row's token (specification, sections 3 and 4).

Top-p needs no sort. Take the winner among all tokens that the other filters keep, and accept it if the
weight ranked before it is under the limit. If not, only the tokens before it can be kept: repeat there.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from .cutoff import ABSENT, bisect, count_higher, find_cutoff, orders_of
from .gather import candidates, gather, gather_between, read_candidates
from .layout import (
    BOUNDS,
    CHUNK_WEIGHT,
    FEW,
    MAX_CANDIDATES,
    MIN_P_AFTER_TOP_P,
    MIN_P_HALF_GAP,
    MOST_LISTED,
    RISES,
    SCAN_WEIGHTS,
)
from .measure import measure
from .numerics import (
    HIGHEST_KEY,
    INF,
    LOWEST_KEY,
    NO_KEY,
    as_float,
    fixed_weight,
    key_token,
    key_value,
    log_weight,
    make_key,
    noise,
    ordered,
    unordered,
)
from .race import race
from .row import key_of, summary
from .summaries import Ranking, floor_at, floor_by_chunks, rank_groups, total_weight

# A nucleus is first looked for among at least this many tokens.
NUCLEUS_RANK = tl.constexpr(72)
# Penalties push some tokens under a floor that was set by bounds, so it is set up to this many ranks lower.
MOST_SLACK = tl.constexpr(128)
# A tally of candidates has their number in the bits from here up, and their weight below.
COUNT_SHIFT = tl.constexpr(52)
WEIGHT_BITS = tl.constexpr(2**COUNT_SHIFT.value - 1)


class Filters(NamedTuple):
    top_k: tl.tensor
    top_p_cut: tl.tensor
    log_min_p: tl.tensor


class Drawn(NamedTuple):
    token: tl.tensor  # -1: not yet
    floor: tl.tensor  # the key that top-k and min-p ask for, but for ties at a top-k up to MOST_LISTED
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
        least = tl.minimum((best * 0.5 + as_float(tl.load(ranking.row.slot + MIN_P_HALF_GAP))) * 2.0, best)
        rounded_down = (log_weight(least, best, ranking.scale) < filters.log_min_p) & (least < best)
        floor = tl.maximum(floor, (ordered(least).to(tl.int64) + rounded_down.to(tl.int64)) << 32)
    return floor, tl.where((ranking.row.flags & MIN_P_AFTER_TOP_P) != 0, cutoff, floor)


@triton.jit
def _draw_among(
    ranking: Ranking,
    filters: Filters,
    stream: tl.tensor,
    keys: tl.tensor,  # the candidates, which are the first of the ranking
    in_top_k: tl.tensor,  # where they are among the first k, or tie with the k-th
    k: tl.tensor,  # 0: draw only if the candidates hold the nucleus
    are_all: tl.tensor,  # if not, draw only if there are k of them
    so_far: Drawn,
) -> Drawn:
    orders = orders_of(keys)
    highest, last = tl.split(
        tl.max(tl.join(orders, tl.where(in_top_k & (keys > NO_KEY), ~orders, ABSENT)), 0)
    )
    best, cutoff = unordered(highest), tl.maximum((~last).to(tl.int64) << 32, so_far.floor)
    floor, summed = _floors(ranking, filters, best, cutoff)
    leads = tl.where(keys >= summed, log_weight(key_value(keys), best, ranking.scale), -INF)
    tallies = tl.where(keys >= cutoff, fixed_weight(leads) + (WEIGHT_BITS + 1), 0)
    # The place rides below the id, so that one reduction finds the winner's key too.
    ids = key_token(keys) * MAX_CANDIDATES + tl.arange(0, keys.shape[0])
    entries = tl.where(keys >= floor, make_key(leads + noise(stream, key_token(keys)), ids), NO_KEY)
    tally = tl.sum(tallies)
    extra, total = ((tally >> COUNT_SHIFT) & 0xFFF) - k, tally & WEIGHT_BITS
    token, limit = -1, so_far.limit
    if k > 0:
        tie_weight = fixed_weight(
            tl.where(cutoff >= summed, log_weight(key_value(cutoff), best, ranking.scale), -INF)
        )
        limit = _weight_limit(filters, total - tl.maximum(extra, 0) * tie_weight)
    if tl.where(k > 0, are_all | (extra >= 0), total >= limit):
        while token < 0:
            winner = tl.load(candidates(ranking.row) + (key_token(tl.max(entries)) & (MAX_CANDIDATES - 1)))
            token = key_token(winner)
            if (filters.top_p_cut < 1) | (extra > 0):
                entries = tl.where(keys > winner, entries, NO_KEY)
                before = tl.sum(tl.where(keys > winner, tallies, 0))
                in_nucleus = ((before & WEIGHT_BITS) < limit) | (filters.top_p_cut == 1)
                token = tl.where(in_nucleus & ((before >> COUNT_SHIFT < k) | (k == 0)), token, -1)
    return Drawn(
        token, tl.where((token < 0) | (k == 0), so_far.floor, floor), tl.where(token < 0, so_far.limit, limit)
    )


@triton.jit(noinline=True)
def _draw_among_many(
    ranking: Ranking,
    filters: Filters,
    stream: tl.tensor,
    held: tl.tensor,
    k: tl.tensor,
    are_all: tl.tensor,
    so_far: Drawn,
) -> Drawn:
    keys = read_candidates(ranking.row, held, MAX_CANDIDATES)
    last = tl.full((), ABSENT, tl.int32)
    if k > 0:
        last = bisect(orders_of(keys), 1, k)
    return _draw_among(ranking, filters, stream, keys, orders_of(keys) >= last, k, are_all, so_far)


@triton.jit
def _draw_among_first(
    ranking: Ranking, filters: Filters, stream: tl.tensor, groups: tl.tensor, k: tl.tensor, so_far: Drawn
) -> Drawn:
    """Among the first k tokens; or for a k of 0, among a likely nucleus, if it proves to be that."""
    row, group_ranks = ranking.row, rank_groups(groups)
    slack = tl.where((row.flags & BOUNDS) != 0, tl.minimum(k // 3 + 3, MOST_SLACK), 0)
    rank, again = tl.where(k == 0, NUCLEUS_RANK, k + slack), True
    while again:
        floor = tl.maximum(floor_at(ranking, groups, group_ranks, rank), so_far.floor)
        held, keys = gather(ranking, floor, None, (row.flags & RISES) != 0)
        are_all = floor == LOWEST_KEY
        if (held > MAX_CANDIDATES) & (k > 0):
            exact = find_cutoff(ranking, so_far.floor, k.to(tl.int64), False)
            held, are_all = gather_between(ranking, exact, tl.full((), HIGHEST_KEY, tl.int64)), k > 0
            keys = read_candidates(row, held, FEW)
        if held <= FEW:
            in_top_k = count_higher(row, tl.where(k > 0, held, 0), keys) < tl.maximum(k, 1)
            so_far = _draw_among(ranking, filters, stream, keys, in_top_k, k, are_all, so_far)
        elif held <= MAX_CANDIDATES:
            so_far = _draw_among_many(ranking, filters, stream, held, k, are_all, so_far)
        again, rank = (k > 0) & (so_far.token < 0), tl.maximum(2 * rank, NUCLEUS_RANK)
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
            total = measure(ranking, summed, True)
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
            leading = tl.sum(
                (fixed_weight(log_weight(groups, ranking.best, ranking.scale)) >> 20).to(tl.int32)
            )
            is_narrow = leading >= (drawn.limit - (drawn.limit >> 2)) >> 20
    if is_narrow:
        drawn = _draw_among_first(ranking, filters, stream, groups, k, drawn)
    token, floor = drawn.token, drawn.floor
    while token < 0:
        token = race(ranking, stream, floor)
        if filters.top_p_cut < 1:
            floor = key_of(ranking.row, token) + 1
            token = tl.where(measure(ranking, floor, True) < drawn.limit, token, -1)
    return Drawn(token, drawn.floor, drawn.limit)
