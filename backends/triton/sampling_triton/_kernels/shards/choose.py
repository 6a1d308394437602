"""Finds a row's finalists among the offers of all shards."""

import triton
import triton.language as tl

from ..filters import Filters, apply_min_p, top_p_limit
from ..keys import HIGHEST_KEY, LOWEST_KEY, NO_KEY, key_token, key_value, make_key
from ..layout import EMPTY, NAN, OK, OVERFLOW
from ..noise import noise
from ..numerics import INF
from ..summaries import THREADS, Ranking
from ..weights import fixed_weight, log_weight
from .first_keys import merge_first_keys, read_listed
from .layout import HAS_NAN, HAS_NOTHING, OFFERED, OFFERED_COUNT, ROOM
from .messages import Choice, Received, counts, is_short, read, read_each, takes_first


@triton.jit
def _winner(
    keys: tl.tensor, is_kept: tl.tensor, best: tl.tensor, scale: tl.tensor, stream: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """The highest score among the kept keys, as a key itself, and the key that has it. Both may be NO_KEY."""
    scores = log_weight(key_value(keys), best, scale) + noise(stream, key_token(keys))
    score_keys = tl.where(is_kept, make_key(scores, key_token(keys)), NO_KEY)
    highest = tl.max(score_keys)
    return highest, tl.max(tl.where(is_kept & (score_keys == highest), keys, NO_KEY))


@triton.jit
def _draw_short(
    finalists: tl.tensor,
    offers: Received,
    standing: tl.tensor,
    ranking: Ranking,
    filters: Filters,
    stream: tl.tensor,
) -> Choice:
    """The whole top-k is among the offers. `ranking.best` may be just an upper bound."""
    row, lowest = ranking.row, tl.full((), LOWEST_KEY, tl.int64)
    wanted = tl.where(takes_first(row, ranking.best), 1, filters.top_k)
    keys = merge_first_keys(row, offers, OFFERED_COUNT, OFFERED, standing, wanted, HIGHEST_KEY)
    winner = tl.max(keys)
    best, floor = key_value(winner), tl.where(filters.top_k == 0, lowest, winner)
    if wanted > 1:
        floor, summed_floor = apply_min_p(ranking, filters, best, lowest)
        is_kept = keys >= floor
        if filters.top_p_cut < 1:
            weights = fixed_weight(
                tl.where(keys >= summed_floor, log_weight(key_value(keys), best, ranking.scale), -INF)
            )
            is_kept &= tl.cumsum(weights, 0) - weights < top_p_limit(filters, tl.sum(weights))
        floor, winner = (
            tl.min(tl.where(is_kept, keys, HIGHEST_KEY)),
            _winner(keys, is_kept, best, ranking.scale, stream)[1],
        )
    tl.store(finalists, winner)
    return Choice(tl.full((), OK, tl.int32), best, floor, floor, tl.full((), 1, tl.int32))


@triton.jit
def _climb(
    finalists: tl.tensor,
    offers: Received,
    standing: tl.tensor,
    most_offered: tl.tensor,
    ranking: Ranking,
    filters: Filters,
    stream: tl.tensor,
) -> Choice:
    """Take the winner among all candidates, then the winner among those that rank before it, and so on."""
    floor, summed_floor = apply_min_p(ranking, filters, ranking.best, tl.full((), LOWEST_KEY, tl.int64))
    most = tl.where((filters.top_k > 0) | (filters.top_p_cut < 1), ROOM + 1, 1)
    found, lowest = tl.zeros((), tl.int32), floor
    while (found < most) & (lowest > NO_KEY):
        highest, winner, start = tl.full((), NO_KEY, tl.int64), tl.full((), NO_KEY, tl.int64), 0
        while most_offered * offers.shard_count > start:
            entries = start + tl.arange(0, THREADS)
            keys = read_listed(offers, OFFERED_COUNT, OFFERED, standing, entries, entries >= 0)
            score, key = _winner(keys, keys >= lowest, ranking.best, ranking.scale, stream)
            highest, winner = tl.maximum(highest, score), tl.where(score > highest, key, winner)
            start += THREADS
        if winner > NO_KEY:
            tl.store(finalists + found, winner, mask=found < ROOM)
            found += 1
        lowest = tl.where(winner > NO_KEY, winner + 1, NO_KEY)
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
    shards = tl.arange(0, RANKS)
    most_offered = tl.max(read(offers, shards, OFFERED_COUNT, counts(offers, shards, standing), 0)).to(
        tl.int32
    )
    has_nan, nothing = tl.max(read_each(offers, HAS_NAN, RANKS)) != 0, tl.full((), HIGHEST_KEY, tl.int64)
    if (standing == HAS_NOTHING) | ((most_offered > ROOM) & (ranking.best < INF)):
        choice = Choice(
            tl.where(standing == HAS_NOTHING, EMPTY, OVERFLOW),
            ranking.best,
            nothing,
            nothing,
            tl.zeros((), tl.int32),
        )
    elif is_short(ranking.row, filters, ranking.best):
        choice = _draw_short(finalists, offers, standing, ranking, filters, stream)
    else:
        choice = _climb(finalists, offers, standing, most_offered, ranking, filters, stream)
    status = tl.where((choice.status == OK) & has_nan, NAN, choice.status)
    return Choice(status, choice.best, choice.floor, choice.summed_floor, choice.finalist_count)
