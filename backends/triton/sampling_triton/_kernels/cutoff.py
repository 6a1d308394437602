"""Finds where top-k or top-p cuts the ranking, exactly, for any k, nucleus and number of ties."""

import triton
import triton.language as tl

from .layout import MAX_CANDIDATES
from .numerics import HIGHEST_KEY, INF, LOWEST_KEY, NO_KEY, fixed_weight, key_value, log_weight, make_key
from .passes import SPARE_PLACES, candidates, gather, measure
from .row import Row, read_keys
from .summaries import THREADS, Ranking

# Up to this many candidates are ranked by comparing every pair, RIVALS at a time.
FEW = tl.constexpr(THREADS.value)
RIVALS = tl.constexpr(16)


@triton.jit
def read_candidates(row: Row, held: tl.tensor, SIZE: tl.constexpr) -> tl.tensor:
    places = tl.arange(0, SIZE)
    return tl.load(candidates(row) + places, mask=places < held, other=NO_KEY)


@triton.jit
def rank_few(row: Row, held: tl.tensor, keys: tl.tensor) -> tl.tensor:
    """How many candidates come before each of `keys`. `gather` has filled up the first FEW with NO_KEYs."""
    ranks = tl.zeros((FEW,), tl.int32)
    start = 0
    while start < held:
        rivals = tl.load(candidates(row) + start + tl.arange(0, RIVALS)[:, None])
        ranks += tl.sum((rivals > keys[None, :]).to(tl.int32), 0)
        start += RIVALS
    return ranks


@triton.jit
def _midpoint(low: tl.tensor, high: tl.tensor) -> tl.tensor:
    """Rounded up, and without overflow."""
    return (low >> 1) + (high >> 1) + ((low | high) & 1)


@triton.jit(noinline=True)
def cut_candidates(
    ranking: Ranking, held: tl.tensor, target: tl.tensor, BY_WEIGHT: tl.constexpr
) -> tl.tensor:
    """The key that a candidate must reach for the count, or the weight, before it to be under `target`.

    Each round of the bisection moves an end onto a real key, so ties and gaps cost no extra rounds.
    """
    keys = read_candidates(ranking.row, held, MAX_CANDIDATES)
    if BY_WEIGHT:
        leads = log_weight(key_value(keys), ranking.best, ranking.scale)
        amounts = fixed_weight(tl.where(keys > NO_KEY, leads, -INF))
    else:
        amounts = tl.full(keys.shape, 1, tl.int32)
    low, high = tl.min(tl.where(keys > NO_KEY, keys, HIGHEST_KEY)), tl.max(keys)
    while low < high:
        middle = _midpoint(low, high)
        if tl.sum(tl.where(keys >= middle, amounts, 0)) >= target:
            low = tl.min(tl.where(keys >= middle, keys, HIGHEST_KEY))
        else:
            high = tl.max(tl.where(keys < middle, keys, NO_KEY))
    return tl.where(high > NO_KEY, low, LOWEST_KEY)


@triton.jit(noinline=True)
def find_cutoff(ranking: Ranking, floor: tl.tensor, target: tl.tensor, BY_WEIGHT: tl.constexpr) -> tl.tensor:
    """`cut_candidates` over all tokens from `floor` up.

    While they are too many to hold, passes over the row halve them. The pivots are the medians of a sample
    for as long as it lasts, so that the number of passes does not depend on the values.
    """
    row = ranking.row
    low, high, before = floor, make_key(ranking.best, tl.zeros_like(row.pitch)), tl.zeros_like(floor)
    held = gather(ranking, low, high, True)
    if held > MAX_CANDIDATES:
        places = tl.arange(0, FEW)
        sample = read_keys(row, places * row.logits.length // FEW, places >= 0)
        tl.store(candidates(row) + places, sample)
        tl.debug_barrier()
        ranks = rank_few(row, FEW, sample)
        reaching, above = measure(ranking, low, False)[0], 0
        while reaching - above > MAX_CANDIDATES - SPARE_PLACES:
            inside = (sample > low) & (sample <= high)
            median = tl.sum((sample > high).to(tl.int32)) + tl.sum(inside.to(tl.int32)) // 2
            pivot = tl.max(tl.where(inside & (ranks == median), sample, NO_KEY))
            pivot = tl.where(pivot == NO_KEY, _midpoint(low, high), pivot)
            count, weight = measure(ranking, pivot, BY_WEIGHT)
            amount = weight if BY_WEIGHT else count.to(tl.int64)
            if amount >= target:
                low, reaching = pivot, count
            else:
                high, above, before = pivot - 1, count, amount
        held = gather(ranking, low, high, True)
    return tl.maximum(cut_candidates(ranking, held, target - before, BY_WEIGHT), low)
