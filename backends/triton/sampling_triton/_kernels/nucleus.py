"""Top-p without a list of the kept tokens: which tokens may be in the nucleus, and whether one is."""

import triton
import triton.language as tl

from .floors import group_bests
from .keys import LOWEST_KEY, key_value, to_order
from .layout import CHUNK_WEIGHT, SCAN_WEIGHTS
from .measure import ROUGH_WEIGHT, measure, start_walk, take_round
from .numerics import INF, LOG2_E, MINUS_INF_BITS, as_float, as_mask
from .row import scratch_array
from .summaries import SEGMENT, THREADS, Ranking, read_bests, read_segment
from .weights import CHUNK_WEIGHT_ONE, WEIGHT_ONE, fixed_weight, half_gap, log_weight

# Without these low bits, the weights of all groups fit an int32. That rounds them down, which is safe.
DROPPED_BITS = tl.constexpr(20)
# A *share* is a weight as an int32, in which all that top-p sums is WHOLE.
WHOLE = tl.constexpr(2**29)
# Rough sums, a row's total and the rounding of shares are together off by less than this part of the whole.
DOUBT_BITS = tl.constexpr(15)
DOUBT = tl.constexpr(WHOLE.value >> DOUBT_BITS.value)
# Adding up the threads' shares stops them all, so it is not done after every round.
ROUNDS_PER_TEST = tl.constexpr(2)


@triton.jit
def floor_under_nucleus(ranking: Ranking, weight_limit: tl.tensor) -> tl.tensor:
    """A floor that the whole nucleus reaches, from the summaries alone.

    If the groups' best tokens from some logit up outweigh the limit, no lower token is kept. That spares a
    peaked row the winners from its long tail, which are the slowest to reject.
    """
    groups, limit = group_bests(ranking), (weight_limit >> DROPPED_BITS)
    weights = (fixed_weight(log_weight(groups, ranking.best, ranking.scale)) >> DROPPED_BITS).to(tl.int32)
    floor = tl.full((), LOWEST_KEY, tl.int64)
    if tl.sum(weights) > limit:
        reached = tl.sum(tl.where(groups[None, :] >= groups[:, None], weights[None, :], 0), 1)
        order = tl.max(to_order(tl.where(reached > limit.to(tl.int32), groups, -INF)))
        floor = tl.maximum(order.to(tl.int64) << 32, floor)
    return floor


@triton.jit
def _weight_of(ranking: Ranking, key: tl.tensor) -> tl.tensor:
    return fixed_weight(log_weight(key_value(key), ranking.best, ranking.scale))


@triton.jit
def _shares_in_chunks(
    ranking: Ranking, key: tl.tensor, bests: tl.tensor, weights: tl.tensor, unit: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """The least and the most that may rank before this token in each chunk, from its summaries. As floats."""
    of_best = tl.exp2(half_gap(bests, ranking.best) * (ranking.scale * LOG2_E)) * (unit * WEIGHT_ONE)
    of_all = of_best * (weights.to(tl.float32) * (1 / CHUNK_WEIGHT_ONE))
    return tl.where(bests > key_value(key), of_best, 0.0), tl.where(bests >= key_value(key), of_all, 0.0)


@triton.jit
def _shares_in_own_chunks(ranking: Ranking, key: tl.tensor, unit: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The same for all of each thread's chunks together."""
    row, start = ranking.row, 0
    least, most = tl.zeros((THREADS,), tl.float32), tl.zeros((THREADS,), tl.float32)
    while start < row.chunk_count:
        bests = read_bests(row, ranking.chunk_bests, start)
        weights = read_segment(row, scratch_array(row, CHUNK_WEIGHT), start, 0)
        lower, upper = _shares_in_chunks(ranking, key, bests, weights, unit)
        least, most, start = least + tl.sum(lower, 1), most + tl.sum(upper, 1), start + SEGMENT
    return least, most


@triton.jit
def _sum_bounds(least: tl.tensor, most: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    return tl.split(tl.sum(tl.join(least, most).to(tl.int32), 0))


@triton.jit
def _share_before(ranking: Ranking, key: tl.tensor, unit: tl.tensor, limit: tl.tensor) -> tl.tensor:
    """Roughly the share that ranks before this token, or a bound that lies clearly on its side of `limit`.

    The summaries bound what each chunk adds, which usually decides. Otherwise the bounds give way to the
    chunks' own sums until it is clear. That is soon, since the walk starts at the low ids, which weigh most.
    """
    row, start = ranking.row, tl.zeros_like(limit)
    is_weighed = (row.flags & SCAN_WEIGHTS) != 0
    own_least, own_most = tl.zeros((THREADS,), tl.float32), tl.full((THREADS,), WHOLE // THREADS, tl.float32)
    if is_weighed:
        own_least, own_most = _shares_in_own_chunks(ranking, key, unit)
    least, most = _sum_bounds(own_least, own_most)
    most -= (_weight_of(ranking, key).to(tl.float32) * unit).to(tl.int32)
    while (start < row.chunk_count) & (least <= limit + DOUBT) & (most >= limit - DOUBT):
        walk = start_walk(ranking, start, key + 1)
        while (walk.rounds > 0) & (least <= limit + DOUBT) & (most >= limit - DOUBT):
            chunks = walk.next_round.chunks
            is_known = (chunks >= 0) & as_mask(is_weighed)
            bests = as_float(tl.load(ranking.chunk_bests + chunks, mask=is_known, other=MINUS_INF_BITS))
            weights = tl.load(scratch_array(row, CHUNK_WEIGHT) + chunks, mask=is_known, other=0)
            walk, sums = take_round(ranking, walk, key + 1, ROUGH_WEIGHT)
            lower, upper = _shares_in_chunks(ranking, key, bests, weights, unit)
            share = sums.to(tl.float32) * unit
            own_least, own_most = own_least + (share - lower), own_most + (share - upper)
            if walk.rounds % ROUNDS_PER_TEST == 0:
                least, most = _sum_bounds(own_least, own_most)
        start = walk.end
    return tl.where(most < limit - DOUBT, most, least)


@triton.jit
def is_surely_in_nucleus(
    ranking: Ranking, key: tl.tensor, total: tl.tensor, weight_limit: tl.tensor
) -> tl.tensor:
    """A heavy token leaves too little of `total`, the weight that top-p sums, to reach the limit."""
    return total - _weight_of(ranking, key) < weight_limit - (total >> DOUBT_BITS)


@triton.jit(noinline=True)
def is_in_nucleus(ranking: Ranking, key: tl.tensor, total: tl.tensor, weight_limit: tl.tensor) -> tl.tensor:
    """The weight before this token is summed roughly, and then token by token if that leaves a doubt."""
    unit = tl.fdiv(tl.full((), WHOLE, tl.float32), total.to(tl.float32))
    limit = (weight_limit.to(tl.float32) * unit).to(tl.int32)
    before = _share_before(ranking, key, unit, limit)
    is_kept = before < limit
    if tl.abs(before - limit) <= DOUBT:
        is_kept = measure(ranking, key + 1, BY_WEIGHT=True) < weight_limit
    return is_kept
