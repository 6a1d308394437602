"""Finds a row's finalists among the offers of all shards."""

import triton
import triton.language as tl

from ..filters import Filters, apply_min_p, top_p_limit
from ..keys import (
    HIGHEST_KEY,
    LOWEST_KEY,
    NO_KEY,
    from_order,
    key_order,
    key_token,
    key_value,
    make_key,
    to_order,
)
from ..layout import EMPTY, NAN, OK, OVERFLOW
from ..noise import noise
from ..numerics import INF, INT32_MAX, INT32_MIN
from ..summaries import Ranking
from ..warps import WARP
from ..weights import fixed_weight, log_weight
from .first_keys import Lists, merge_first_keys, read_listed
from .layout import HAS_NAN, HAS_NOTHING, OFFERED, OFFERED_COUNT, ROOM
from .messages import Choice, Received, is_short, read_counted, read_each, takes_first


@triton.jit
def _score_orders(keys: tl.tensor, best: tl.tensor, scale: tl.tensor, stream: tl.tensor) -> tl.tensor:
    return to_order(log_weight(key_value(keys), best, scale) + noise(stream, key_token(keys)))


@triton.jit
def _weights(keys: tl.tensor, floor: tl.tensor, best: tl.tensor, scale: tl.tensor) -> tl.tensor:
    return fixed_weight(tl.where(keys >= floor, log_weight(key_value(keys), best, scale), -INF))


@triton.jit
def _draw_among_first(
    listed: tl.tensor, length: tl.tensor, ranking: Ranking, filters: Filters, stream: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """The winner among the row's whole top-k, and the last key that is kept.

    The list is taken in two halves. Each fits a warp, which can add and compare without any barrier.
    """
    places, best, scale = tl.arange(0, WARP), key_value(tl.load(listed)), ranking.scale
    early = tl.load(listed + places, mask=places < length, other=NO_KEY)
    late = tl.load(listed + WARP + places, mask=places + WARP < length, other=NO_KEY)
    floor, summed_floor = apply_min_p(ranking, filters, best, tl.full((), LOWEST_KEY, tl.int64))
    keeps_early, keeps_late = early >= floor, late >= floor
    if filters.top_p_cut < 1:
        of_early, of_late = (
            _weights(early, summed_floor, best, scale),
            _weights(late, summed_floor, best, scale),
        )
        before_late = tl.sum(of_early)
        limit = top_p_limit(filters, before_late + tl.sum(of_late))
        keeps_early &= tl.cumsum(of_early, 0) - of_early < limit
        keeps_late &= before_late + tl.cumsum(of_late, 0) - of_late < limit
    early_scores = tl.where(keeps_early, _score_orders(early, best, scale, stream), INT32_MIN)
    late_scores = tl.where(keeps_late, _score_orders(late, best, scale, stream), INT32_MIN)
    highest = tl.max(tl.maximum(early_scores, late_scores))
    # Of equal scores the lower id wins, and the place rides along below it.
    first = tl.where(early_scores == highest, key_token(early) * ROOM + places, INT32_MAX)
    second = tl.where(late_scores == highest, key_token(late) * ROOM + places + WARP, INT32_MAX)
    kept = tl.sum(keeps_early.to(tl.int32) + keeps_late.to(tl.int32))
    return tl.load(listed + tl.min(tl.minimum(first, second)) % ROOM), tl.load(listed + kept - 1)


@triton.jit
def _draw_short(
    finalists: tl.tensor,
    offers: Received,
    lists: Lists,
    ranking: Ranking,
    filters: Filters,
    stream: tl.tensor,
    RANKS: tl.constexpr,
) -> Choice:
    """`ranking.best` may be just an upper bound."""
    if takes_first(ranking.row, ranking.best):
        shards = tl.arange(0, RANKS)
        winner = tl.max(read_listed(offers, lists, shards, tl.zeros_like(shards), shards >= 0))
        best, floor = key_value(winner), tl.where(filters.top_k == 0, LOWEST_KEY, winner)
    else:
        listed, length = merge_first_keys(ranking.row, offers, lists, filters.top_k, HIGHEST_KEY)
        best = key_value(tl.load(listed))
        winner, floor = _draw_among_first(listed, length, ranking, filters, stream)
    tl.store(finalists, winner)
    return Choice(tl.full((), OK, tl.int32), best, floor, floor, tl.full((), 1, tl.int32))


@triton.jit
def _climb(
    finalists: tl.tensor,
    offers: Received,
    lists: Lists,
    ranking: Ranking,
    filters: Filters,
    stream: tl.tensor,
    RANKS: tl.constexpr,
) -> Choice:
    """Take the winner among all candidates, then the winner among those that rank before it, and so on."""
    entries = tl.arange(0, RANKS * ROOM)
    keys = read_listed(offers, lists, entries // ROOM, entries % ROOM, entries >= 0)
    floor, summed_floor = apply_min_p(ranking, filters, ranking.best, tl.full((), LOWEST_KEY, tl.int64))
    scores = tl.where(keys >= floor, _score_orders(keys, ranking.best, ranking.scale, stream), INT32_MIN)
    found, most = tl.zeros((), tl.int32), tl.where((filters.top_k > 0) | (filters.top_p_cut < 1), ROOM + 1, 1)
    highest = tl.max(scores)
    while (found < most) & (highest > INT32_MIN):
        token = tl.min(tl.where(scores == highest, key_token(keys), INT32_MAX))
        order = tl.max(tl.where(key_token(keys) == token, key_order(keys), INT32_MIN))
        winner = make_key(from_order(order), token)
        tl.store(finalists + found, winner, mask=found < ROOM)
        scores = tl.where(keys > winner, scores, INT32_MIN)
        found, highest = found + 1, tl.max(scores)
    status = tl.where(found > ROOM, OVERFLOW, OK)
    return Choice(status, ranking.best, floor, tl.where(filters.top_p_cut < 1, summed_floor, floor), found)


@triton.jit
def choose(
    finalists: tl.tensor,
    offers: Received,
    standing: tl.tensor,
    ranking: Ranking,  # with the best logit that any shard has offered
    filters: Filters,
    stream: tl.tensor,
    RANKS: tl.constexpr,
) -> Choice:
    lists, nothing = Lists(OFFERED, ROOM, OFFERED_COUNT, standing), tl.full((), HIGHEST_KEY, tl.int64)
    most_offered = tl.max(read_counted(offers, tl.arange(0, RANKS), OFFERED_COUNT, standing, 0))
    has_nan = tl.max(read_each(offers, HAS_NAN, RANKS).to(tl.int32)) != 0
    if (standing == HAS_NOTHING) | ((most_offered > ROOM) & (ranking.best < INF)):
        status = tl.where(standing == HAS_NOTHING, EMPTY, OVERFLOW)
        choice = Choice(status, ranking.best, nothing, nothing, tl.zeros((), tl.int32))
    elif is_short(ranking.row, filters, ranking.best):
        choice = _draw_short(finalists, offers, lists, ranking, filters, stream, RANKS)
    else:
        choice = _climb(finalists, offers, lists, ranking, filters, stream, RANKS)
    status = tl.where((choice.status == OK) & has_nan, NAN, choice.status)
    return Choice(status, choice.best, choice.floor, choice.summed_floor, choice.finalist_count)
