"""Ranks candidates, and finds the *cutoff* of top-k or top-p: the floor that just the kept tokens reach.

The cutoff is exact for any k, any nucleus and any number of ties. An *amount* is a number of tokens for
top-k, and their weight for top-p.
"""

import triton
import triton.language as tl

from .adjust import read_keys
from .filters import Drawn, Filters
from .gather import MAX_GAPS, candidates, gather_range, read_candidates
from .keys import NO_KEY, key_value, make_key, orders_of
from .layout import FEW, FEW_LOGITS, MAX_CANDIDATES, MAX_GATHERED_K
from .measure import measure
from .numerics import INF, INT32_MAX, INT32_MIN, as_float, count, count_below, midpoint
from .row import Row
from .summaries import Ranking
from .weights import fixed_weight, log_weight

# Each of FEW candidates is compared with this many other keys, or other logits, at a time.
KEYS_COMPARED = tl.constexpr(8)
LOGITS_COMPARED = tl.constexpr(32)
# This many passes aim at where the counts so far put the cutoff. Later ones halve the range, which must end.
AIMED_PASSES = tl.constexpr(4)


@triton.jit
def count_keys_above(row: Row, length: tl.tensor, keys: tl.tensor) -> tl.tensor:
    """How many candidates rank before each of FEW `keys`. Gathering has left NO_KEY past the list's end."""
    above = tl.zeros((FEW,), tl.int32)
    start = 0
    while start < length:
        others = tl.load(tl.multiple_of(candidates(row) + start, 16) + tl.arange(0, KEYS_COMPARED)[:, None])
        above += tl.sum((others > keys[None, :]).to(tl.int32), 0)
        start += KEYS_COMPARED
    return above


@triton.jit
def count_logits_above(row: Row, length: tl.tensor, keys: tl.tensor) -> tl.tensor:
    """The same after `gather_few`, but equal logits do not count, which takes half the work."""
    above, values = tl.zeros((FEW,), tl.int32), key_value(keys)
    start = 0
    while start < length:
        first = tl.multiple_of(row.scratch + FEW_LOGITS + start, 16)
        others = tl.load(first + tl.arange(0, LOGITS_COMPARED)[:, None])
        above += count_below(values[None, :], as_float(others), 0)
        start += LOGITS_COMPARED
    return above


@triton.jit
def bisect(values: tl.tensor, amounts: tl.tensor, target: tl.tensor) -> tl.tensor:
    """The highest of the int32 `values` such that the amounts from it up add up to `target` or more.

    If there is none, it is the lowest value. INT32_MIN stands for no value. Each round moves one end of the
    range onto an actual value, so ties and empty stretches cost no extra rounds.
    """
    low, high = tl.min(tl.where(values != INT32_MIN, values, INT32_MAX)), tl.max(values)
    while low < high:
        middle = midpoint(low, high)
        if tl.sum(tl.where(values >= middle, amounts, 0)) >= target:
            low = tl.min(tl.where(values >= middle, values, INT32_MAX))
        else:
            high = tl.max(tl.where(values < middle, values, INT32_MIN))
    return tl.minimum(low, high)


@triton.jit
def _cutoff_among_candidates(
    ranking: Ranking, length: tl.tensor, target: tl.tensor, BY_WEIGHT: tl.constexpr
) -> tl.tensor:
    """Bisect for the key's high half, which is the logit, and then among its ties for the low half."""
    keys = read_candidates(ranking.row, length, MAX_CANDIDATES)
    if BY_WEIGHT:
        log_weights = log_weight(key_value(keys), ranking.best, ranking.scale)
        amounts = fixed_weight(tl.where(keys > NO_KEY, log_weights, -INF))
    else:
        amounts = tl.full(keys.shape, 1, tl.int32)
    orders = orders_of(keys)
    order = bisect(orders, amounts, target)
    ties = tl.where((orders == order) & (keys > NO_KEY), keys.to(tl.int32), INT32_MIN)
    last_tie = bisect(ties, amounts, target - tl.sum(tl.where(orders > order, amounts, 0)))
    return (order.to(tl.int64) << 32) | tl.maximum(last_tie, 0).to(tl.int64)


@triton.jit
def _narrow_range(
    ranking: Ranking, low: tl.tensor, high: tl.tensor, target: tl.tensor, BY_WEIGHT: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Narrow a range around the cutoff until its keys fit among the candidates.

    Returns the new ends, and the amount that ranks before the range. Each pass measures the row at a pivot,
    which becomes one of the ends. The pivots come from an even sample of the row for as long as the range
    holds any of it, so that the number of passes does not depend on how the logits are spread. The sample
    only steers the search: the ends move by exact measurements alone.
    """
    row, places = ranking.row, tl.arange(0, FEW)
    first_token = row.logits.first.to(tl.int32)
    width = row.logits.end - first_token
    sample = read_keys(row, first_token + places * width // FEW, places >= 0)
    tl.store(candidates(row) + places, sample)
    tl.debug_barrier()
    sample_ranks, spacing = count_keys_above(row, FEW, sample), width // FEW
    amount_before, above_high = tl.zeros_like(low), tl.zeros_like(low)
    reaching_low = tl.full((), INT32_MAX, tl.int64)  # This stands until `low` has been measured.
    aim, passes = target // spacing, tl.zeros_like(spacing)
    while reaching_low - above_high > MAX_CANDIDATES - MAX_GAPS:
        # The sample's keys inside the range have the ranks from `first` to before `end`.
        first, end = count(sample > high, None), count(sample > low, None)
        if BY_WEIGHT | (passes >= AIMED_PASSES):
            aim = ((first + end) // 2).to(tl.int64)
        rank = tl.minimum(tl.maximum(aim, first), end - 1)
        pivot = tl.max(tl.where(sample_ranks == rank, sample, NO_KEY))
        if first >= end:
            pivot = tl.where(reaching_low == INT32_MAX, low, midpoint(low, high))
        reaching = measure(ranking, pivot, BY_WEIGHT=False)
        amount = measure(ranking, pivot, BY_WEIGHT=True) if BY_WEIGHT else reaching
        # The next pass aims two ranks past the estimate, to land on the cutoff's other side.
        if amount >= target:
            low, reaching_low, aim = pivot, reaching, rank - (reaching - target) // spacing - 2
        elif pivot == low:  # All the tokens together fall short of the target, so all are kept.
            high, reaching_low, above_high = low - 1, reaching, reaching
        else:
            high, above_high, amount_before = pivot - 1, reaching, amount
            aim = rank + (target - reaching) // spacing + 2
        passes += 1
    return low, high, amount_before


@triton.jit(noinline=True)
def find_cutoff(ranking: Ranking, floor: tl.tensor, target: tl.tensor, BY_WEIGHT: tl.constexpr) -> tl.tensor:
    """The key, from `floor` up, that a token reaches just if the amount before it is under `target`."""
    low, high = floor, make_key(ranking.best, tl.zeros_like(ranking.row.chunk_count))
    amount_before = tl.zeros_like(floor)
    length = gather_range(ranking, low, high)
    if length > MAX_CANDIDATES:
        low, high, amount_before = _narrow_range(ranking, low, high, target, BY_WEIGHT)
        length = gather_range(ranking, low, high)
    return tl.maximum(_cutoff_among_candidates(ranking, length, target - amount_before, BY_WEIGHT), low)


@triton.jit
def kept_floor(ranking: Ranking, filters: Filters, drawn: Drawn) -> tl.tensor:
    """The exact cutoff of all filters, which the draw could do without. `ranking.best` must be exact too."""
    floor = drawn.floor
    if (filters.top_k > 1) & (filters.top_k <= MAX_GATHERED_K) & (ranking.best < INF):
        floor = find_cutoff(ranking, floor, filters.top_k.to(tl.int64), BY_WEIGHT=False)
    if (filters.top_p_cut < 1) & (ranking.best < INF):
        floor = find_cutoff(ranking, floor, drawn.weight_limit, BY_WEIGHT=True)
    return floor
