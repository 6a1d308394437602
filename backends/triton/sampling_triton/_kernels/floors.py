"""Finds a floor that the first k tokens all reach, and usually not many more, from the summaries alone.

If k disjoint sets of tokens each hold a logit of at least x, then the k-th token's logit is at least x too.
The sets are the chunks or, more cheaply, groups of chunks. Where the summaries are only upper bounds, fewer
than k tokens may reach the floor, so the caller has to count them.
"""

import triton
import triton.language as tl

from .keys import LOWEST_KEY, MINUS_INF_ORDER, from_order, to_order
from .numerics import INF, count, count_below, midpoint
from .row import scanned_chunks
from .summaries import SEGMENT, THREADS, Ranking, read_bests, read_next_bests

GROUPS = tl.constexpr(128)
# Beyond this rank, too many chunks share a group with a better one, and the floor comes out too low.
MAX_RANK_BY_GROUPS = tl.constexpr(104)
# A floor is lowered for the sake of one logit only until it has passed this many groups.
MAX_LOWERED_RANK = tl.constexpr(64)


@triton.jit
def group_bests(ranking: Ranking) -> tl.tensor:
    """The best logit of each of GROUPS disjoint sets of chunks.

    A group takes chunks from all over the row, since a model's likely tokens crowd at low ids.
    """
    # Neighbouring threads share a group, so they take chunks that lie far apart.
    threads, found = tl.arange(0, THREADS), tl.full((THREADS,), -INF, tl.float32)
    apart = threads // 2 + threads % 2 * GROUPS
    start, end = scanned_chunks(ranking.row)
    while start < end:
        bests, size = read_next_bests(ranking, start, apart)
        found, start = tl.maximum(found, tl.max(bests, 1)), start + size
    return tl.max(tl.reshape(found, (GROUPS, THREADS // GROUPS)), 1)


@triton.jit
def floor_by_groups(groups: tl.tensor, rank: tl.tensor, also_wanted: tl.tensor) -> tl.tensor:
    """A floor for the first `rank` tokens, from `group_bests`.

    The logit `also_wanted` reaches it too, unless that would lower it past MAX_LOWERED_RANK groups.
    """
    # How many groups are at least as good as each. Where this counts too few, the floor only gets lower.
    reached = -count_below(groups[None, :], groups[:, None], 1) + GROUPS
    is_low_enough = (reached >= rank) & ((groups <= also_wanted) | (reached > MAX_LOWERED_RANK))
    order = tl.max(to_order(tl.where(is_low_enough, groups, -INF)))
    return tl.maximum(order.to(tl.int64) << 32, LOWEST_KEY)


@triton.jit(noinline=True)
def floor_by_chunks(ranking: Ranking, rank: tl.tensor) -> tl.tensor:
    """A floor for the first `rank` tokens, however many they are.

    It bisects between two orders. `low` is always -inf or reached by `rank` chunks, so the search may stop
    as soon as it is close enough: when at most a sixteenth more chunks reach it.
    """
    row = ranking.row
    first_segment = read_bests(row, ranking.chunk_bests, 0)
    low = tl.full((), MINUS_INF_ORDER, tl.int32)
    high = tl.where(rank <= row.chunk_count, to_order(ranking.best), MINUS_INF_ORDER)
    trial = tl.min(tl.min(tl.where(first_segment > -INF, to_order(first_segment), high), 1))
    while low < high:
        reaching, start = count(first_segment >= from_order(trial), 1), SEGMENT
        while row.chunk_count > start:
            reaching += count(read_bests(row, ranking.chunk_bests, start) >= from_order(trial), 1)
            start += SEGMENT
        surplus = tl.sum(reaching) - rank
        low = tl.where(surplus >= 0, trial, low)
        high = tl.where(surplus < 0, trial - 1, tl.where(surplus <= rank // 16, low, high))
        # Once the ends are closer than a bfloat16's step, there is likely nothing but ties between them.
        high = tl.where(high >> 16 == low >> 16, low, high)
        trial = midpoint(low, high)
    return tl.maximum(low.to(tl.int64) << 32, LOWEST_KEY)
