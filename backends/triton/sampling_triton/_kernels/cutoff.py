"""Finds where top-k or top-p cuts the ranking, exactly, for any k, nucleus and number of ties."""

import triton
import triton.language as tl

from .gather import SPARE_PLACES, candidates, gather_many, read_candidates
from .layout import FEW, FEW_LOGITS, MAX_CANDIDATES
from .measure import measure
from .numerics import (
    ABSENT,
    INF,
    NO_KEY,
    as_float,
    fixed_weight,
    key_order,
    key_value,
    log_weight,
    make_key,
    midpoint,
)
from .row import Row, read_keys
from .summaries import Ranking, count, count_below

# Few candidates are compared with so many others at a time.
RIVALS = tl.constexpr(32)
HIGHEST = tl.constexpr(2**31 - 1)
# So many passes aim where the counts so far put the cutoff. Later ones halve the range, which always ends.
AIMED_PASSES = tl.constexpr(4)


@triton.jit
def rank_few(row: Row, held: tl.tensor, keys: tl.tensor) -> tl.tensor:
    """How many candidates come before each of `keys`. Gathering leaves NO_KEYs after the last."""
    ranks = tl.zeros((FEW,), tl.int32)
    start = 0
    while start < held:
        rivals = tl.load(tl.multiple_of(candidates(row) + start, 16) + tl.arange(0, RIVALS // 4)[:, None])
        ranks += tl.sum((rivals > keys[None, :]).to(tl.int32), 0)
        start += RIVALS // 4
    return ranks


@triton.jit
def count_higher(row: Row, held: tl.tensor, keys: tl.tensor) -> tl.tensor:
    """As `rank_few`, but ties do not count, which takes half the work."""
    higher, values = tl.zeros((FEW,), tl.int32), key_value(keys)
    start = 0
    while start < held:
        rivals = tl.load(tl.multiple_of(row.scratch + FEW_LOGITS + start, 16) + tl.arange(0, RIVALS)[:, None])
        higher += count_below(values[None, :], as_float(rivals), 0)
        start += RIVALS
    return higher


@triton.jit
def bisect(values: tl.tensor, amounts: tl.tensor, target: tl.tensor) -> tl.tensor:
    """The highest of the int32 `values` from which the amounts reach `target`, or else the lowest.

    Each round moves an end onto one of them, so ties and gaps cost no extra rounds.
    """
    low, high = tl.min(tl.where(values != ABSENT, values, HIGHEST)), tl.max(values)
    while low < high:
        middle = midpoint(low, high)
        if tl.sum(tl.where(values >= middle, amounts, 0)) >= target:
            low = tl.min(tl.where(values >= middle, values, HIGHEST))
        else:
            high = tl.max(tl.where(values < middle, values, ABSENT))
    return tl.minimum(low, high)


@triton.jit
def orders_of(keys: tl.tensor) -> tl.tensor:
    return tl.where(keys > NO_KEY, key_order(keys), ABSENT)


@triton.jit
def _cut_candidates(
    ranking: Ranking, held: tl.tensor, target: tl.tensor, BY_WEIGHT: tl.constexpr
) -> tl.tensor:
    keys = read_candidates(ranking.row, held, MAX_CANDIDATES)
    if BY_WEIGHT:
        leads = log_weight(key_value(keys), ranking.best, ranking.scale)
        amounts = fixed_weight(tl.where(keys > NO_KEY, leads, -INF))
    else:
        amounts = tl.full(keys.shape, 1, tl.int32)
    orders = orders_of(keys)
    order = bisect(orders, amounts, target)
    ties = tl.where((orders == order) & (keys > NO_KEY), keys.to(tl.int32), ABSENT)
    last = bisect(ties, amounts, target - tl.sum(tl.where(orders > order, amounts, 0)))
    return (order.to(tl.int64) << 32) | tl.maximum(last, 0).to(tl.int64)


@triton.jit
def _narrow(
    ranking: Ranking, low: tl.tensor, high: tl.tensor, target: tl.tensor, BY_WEIGHT: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """A range around the cutoff whose keys fit among the candidates, and the amount before it.

    The pivots come from a sample while it lasts, so that the number of passes does not depend on the values.
    """
    row, places = ranking.row, tl.arange(0, FEW)
    sample = read_keys(row, places * row.logits.length // FEW, places >= 0)
    tl.store(candidates(row) + places, sample)
    tl.debug_barrier()
    ranks, spacing = rank_few(row, FEW, sample), row.logits.length // FEW
    before, above, reaching = tl.zeros_like(low), tl.zeros_like(low), tl.full((), HIGHEST, tl.int64)
    aim, passes = target // spacing, tl.zeros_like(spacing)
    while reaching - above > MAX_CANDIDATES - SPARE_PLACES:
        first, end = count(sample > high, None), count(sample > low, None)
        if BY_WEIGHT | (passes >= AIMED_PASSES):
            aim = ((first + end) // 2).to(tl.int64)
        rank = tl.minimum(tl.maximum(aim, first), end - 1)
        pivot = tl.max(tl.where(ranks == rank, sample, NO_KEY))
        if first >= end:
            pivot = tl.where(reaching == HIGHEST, low, midpoint(low, high))
        found = measure(ranking, pivot, False)
        amount = measure(ranking, pivot, True) if BY_WEIGHT else found
        if amount >= target:
            low, reaching, aim = pivot, found, rank - (found - target) // spacing - 2
        elif pivot == low:  # All that there is falls short.
            high, reaching, above = low - 1, found, found
        else:
            high, above, before, aim = pivot - 1, found, amount, rank + (target - found) // spacing + 2
        passes += 1
    return low, high, before


@triton.jit(noinline=True)
def find_cutoff(ranking: Ranking, floor: tl.tensor, target: tl.tensor, BY_WEIGHT: tl.constexpr) -> tl.tensor:
    """The key, from `floor` up, that tokens reach if the count or weight before them is under `target`."""
    low, high, before = floor, make_key(ranking.best, tl.zeros_like(ranking.row.pitch)), tl.zeros_like(floor)
    held = gather_many(ranking, low, high, tl.full((), 1, tl.int1))
    if held > MAX_CANDIDATES:
        low, high, before = _narrow(ranking, low, high, target, BY_WEIGHT)
        held = gather_many(ranking, low, high, tl.full((), 1, tl.int1))
    return tl.maximum(_cut_candidates(ranking, held, target - before, BY_WEIGHT), low)
