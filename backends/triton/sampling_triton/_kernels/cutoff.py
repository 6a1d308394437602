"""Finds where top-k or top-p cuts the ranking, exactly, for any k, nucleus and number of ties."""

import triton
import triton.language as tl

from .layout import CANDIDATES, MAX_CANDIDATES
from .numerics import HIGHEST_KEY, INF, NO_KEY, fixed_weight, key_value, log_weight, make_key
from .row import Row
from .summaries import TILE, Ranking, list_chunks, read_listed


@triton.jit
def candidates(row: Row) -> tl.tensor:
    return (row.slot + CANDIDATES).to(tl.pointer_type(tl.int64))


@triton.jit
def gather(ranking: Ranking, low: tl.tensor, high: tl.tensor) -> tl.tensor:
    """Count the keys from `low` to `high`, and store as many as fit among the candidates."""
    listed = list_chunks(ranking, low, -INF)
    found = 0
    start = 0
    while start < listed:
        values, tokens = read_listed(ranking.row, start, listed)
        keys = make_key(values, tokens)
        inside = (keys >= low) & (keys <= high)
        ones = inside.to(tl.int32)
        per_chunk = tl.sum(ones, 1)
        places = (found + tl.cumsum(per_chunk, 0) - per_chunk)[:, None] + tl.cumsum(ones, 1) - 1
        tl.store(candidates(ranking.row) + places, keys, mask=inside & (places < MAX_CANDIDATES))
        found += tl.sum(per_chunk)
        start += TILE
    tl.debug_barrier()
    return found


@triton.jit
def measure(ranking: Ranking, floor: tl.tensor, log_min_p: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The number and the weight of the tokens that reach `floor` and min-p."""
    listed = list_chunks(ranking, floor, log_min_p)
    counts = tl.zeros((TILE,), tl.int32)
    weights = tl.zeros((TILE,), tl.int64)
    start = 0
    while start < listed:
        values, tokens = read_listed(ranking.row, start, listed)
        leads = log_weight(values, ranking.best, ranking.scale)
        inside = (make_key(values, tokens) >= floor) & ~(leads < log_min_p)  # +inf leads by NaN, and counts
        counts += tl.sum(inside.to(tl.int32), 1)
        weights += tl.sum(fixed_weight(tl.where(inside, leads, -INF)), 1)
        start += TILE
    return tl.sum(counts), tl.sum(weights)


@triton.jit
def _amounts(ranking: Ranking, keys: tl.tensor, counted: tl.tensor, BY_WEIGHT: tl.constexpr) -> tl.tensor:
    if BY_WEIGHT:
        leads = log_weight(key_value(keys), ranking.best, ranking.scale)
        amounts = fixed_weight(tl.where(counted, leads, -INF))
    else:
        amounts = counted.to(tl.int32)
    return amounts


@triton.jit
def _midpoint(low: tl.tensor, high: tl.tensor) -> tl.tensor:
    """Rounded up, and without overflow."""
    return (low >> 1) + (high >> 1) + ((low | high) & 1)


@triton.jit
def find_cutoff(
    ranking: Ranking,
    low: tl.tensor,  # a key that all kept tokens reach
    inside: tl.tensor,  # what `gather` returned for all keys from `low` up
    target: tl.tensor,
    BY_WEIGHT: tl.constexpr,
) -> tl.tensor:
    """The key that a token must reach for the count, or the weight, before it to be under `target`.

    Bisects the keys: over the row while they are too many to hold, then among the candidates. Each
    round moves an end of the range onto a real key, so ties and gaps cost no extra rounds.
    """
    high = make_key(ranking.best, tl.zeros_like(inside))
    remaining = target.to(tl.int64)
    while inside > MAX_CANDIDATES:
        pivot = _midpoint(low, high)
        listed = list_chunks(ranking, low, -INF)
        counts = tl.zeros((TILE,), tl.int32)
        amounts = tl.zeros((TILE,), tl.int64)
        least_above = tl.full((TILE,), HIGHEST_KEY, tl.int64)
        most_below = tl.full((TILE,), NO_KEY, tl.int64)
        start = 0
        while start < listed:
            values, tokens = read_listed(ranking.row, start, listed)
            keys = make_key(values, tokens)
            upper = (keys >= pivot) & (keys <= high)
            counts += tl.sum(upper.to(tl.int32), 1)
            amounts += tl.sum(_amounts(ranking, keys, upper, BY_WEIGHT), 1)
            least_above = tl.minimum(least_above, tl.min(tl.where(upper, keys, HIGHEST_KEY), 1))
            most_below = tl.maximum(most_below, tl.max(tl.where(keys < pivot, keys, NO_KEY), 1))
            start += TILE
        count, amount = tl.sum(counts), tl.sum(amounts)
        if amount >= remaining:
            low, inside = tl.min(least_above), count
        else:
            high, inside, remaining = tl.max(most_below), inside - count, remaining - amount
        if inside <= MAX_CANDIDATES:
            inside = gather(ranking, low, high)

    places = tl.arange(0, MAX_CANDIDATES)
    held = tl.load(candidates(ranking.row) + places, mask=places < inside, other=NO_KEY)
    held_amounts = _amounts(ranking, held, places < inside, BY_WEIGHT)
    while low < high:
        middle = _midpoint(low, high)
        if tl.sum(tl.where(held >= middle, held_amounts, 0)) >= remaining:
            low = tl.min(tl.where(held >= middle, held, HIGHEST_KEY))
        else:
            high = tl.max(tl.where(held < middle, held, NO_KEY))
    return low
