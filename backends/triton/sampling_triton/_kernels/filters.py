"""What a row's filters keep (specification, section 3), and the draw among candidates that hold it."""

from typing import NamedTuple

import triton
import triton.language as tl

from .cutoff import orders_of
from .gather import candidates
from .layout import MAX_CANDIDATES, MIN_P_AFTER_TOP_P, MIN_P_HALF_GAP
from .numerics import (
    ABSENT,
    INF,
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
from .summaries import Ranking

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
def weight_limit(filters: Filters, total: tl.tensor) -> tl.tensor:
    """At least 1, so that the first token is kept."""
    return tl.maximum((total.to(tl.float32) * filters.top_p_cut).to(tl.int64), 1)


@triton.jit
def floors(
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
def draw_among(
    ranking: Ranking,
    filters: Filters,
    stream: tl.tensor,
    keys: tl.tensor,  # the candidates, which are the first of the ranking
    in_top_k: tl.tensor,  # where they are among the first k, or tie with the k-th
    k: tl.tensor,  # 0: top-k is off, and `so_far` has the limit
    are_all: tl.tensor,  # if they may not be all that is kept, draw only if they hold k tokens or the nucleus
    so_far: Drawn,
) -> Drawn:
    orders = orders_of(keys)
    highest, last = tl.split(
        tl.max(tl.join(orders, tl.where(in_top_k & (keys > NO_KEY), ~orders, ABSENT)), 0)
    )
    best, cutoff = unordered(highest), tl.maximum((~last).to(tl.int64) << 32, so_far.floor)
    floor, summed = floors(ranking, filters, best, cutoff)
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
        limit = weight_limit(filters, total - tl.maximum(extra, 0) * tie_weight)
    if are_all | tl.where(k > 0, extra >= 0, total >= limit):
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
