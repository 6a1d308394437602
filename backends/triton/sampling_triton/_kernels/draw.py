"""Draws a row's token (specification, sections 3 and 4).

Top-p needs no sort. Take the winner among all tokens that the other filters keep, and accept it if the
weight ranked before it is under the limit. If not, only the tokens before it can be kept: repeat there.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from .cutoff import candidates, find_cutoff, gather, measure
from .layout import CHUNK_WEIGHT, MIN_P_AFTER_TOP_P, SCAN_HASHES, SCAN_WEIGHTS
from .numerics import (
    HIGHEST_KEY,
    INF,
    LOWEST_KEY,
    NO_KEY,
    fixed_weight,
    key_token,
    key_value,
    log_weight,
    make_key,
    noise,
)
from .row import array
from .summaries import (
    SEGMENT,
    THREADS,
    TILE,
    Ranking,
    extend_list,
    read_listed,
    score_ceilings,
    segment_chunks,
    top_k_floor,
    total_weight,
)

# Up to this many candidates are ranked by comparing every pair, RIVALS at a time.
FEW = tl.constexpr(256)
RIVALS = tl.constexpr(16)
# The winner is rarely further than this below the highest ceiling, so those chunks are scored first.
FIRST_REACH = tl.constexpr(4.0)


class Filters(NamedTuple):
    top_k: tl.tensor
    top_p_cut: tl.tensor
    log_min_p: tl.tensor


@triton.jit
def _weight_limit(filters: Filters, total: tl.tensor) -> tl.tensor:
    """3.3 keeps a token while the weight before it is under this, so always the first."""
    return tl.maximum((total.to(tl.float32) * filters.top_p_cut).to(tl.int64), 1)


@triton.jit
def _min_p_before_top_p(ranking: Ranking, filters: Filters) -> tl.tensor:
    return tl.where((ranking.row.flags & MIN_P_AFTER_TOP_P) != 0, -INF, filters.log_min_p)


@triton.jit
def _draw_among_few(
    ranking: Ranking, filters: Filters, stream: tl.tensor, count: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """`draw`, where the `count` gathered candidates include the first k."""
    places = tl.arange(0, FEW)
    keys = tl.load(candidates(ranking.row) + places, mask=places < count, other=NO_KEY)
    ranks = tl.zeros((FEW,), tl.int32)
    start = 0
    while start < count:
        others = start + tl.arange(0, RIVALS)[:, None]
        rivals = tl.load(candidates(ranking.row) + others, mask=others < count, other=NO_KEY)
        ranks += tl.sum((rivals > keys[None, :]).to(tl.int32), 0)
        start += RIVALS
    in_top_k = (places < count) & (ranks < filters.top_k)
    tokens = key_token(keys)
    leads = tl.where(in_top_k, log_weight(key_value(keys), ranking.best, ranking.scale), -INF)
    weights = fixed_weight(leads)
    summed = tl.where(leads >= _min_p_before_top_p(ranking, filters), weights, 0)
    limit = _weight_limit(filters, tl.sum(summed))

    # The rank rides in the low bits, so one reduction tells both the winner's id and its rank.
    entries = make_key(leads + noise(stream, tokens), tokens * FEW + ranks)
    entries = tl.where(in_top_k & (leads >= filters.log_min_p), entries, NO_KEY)
    winner = key_token(tl.max(entries))
    if filters.top_p_cut < 1:
        while tl.sum(tl.where(ranks < winner % FEW, weights, 0)) >= limit:
            winner = key_token(tl.max(tl.where(ranks < winner % FEW, entries, NO_KEY)))
    return winner // FEW, tl.min(tl.where(in_top_k, keys, HIGHEST_KEY)), limit


@triton.jit
def _highest_ceiling(ranking: Ranking, floor: tl.tensor, log_min_p: tl.tensor) -> tl.tensor:
    highest = tl.full((THREADS,), -INF, tl.float32)
    start = 0
    while start < ranking.row.pitch:
        ceilings = score_ceilings(ranking, segment_chunks(start), floor, log_min_p)
        highest = tl.maximum(highest, tl.max(ceilings, 1))
        start += SEGMENT
    return tl.max(highest)


@triton.jit
def _list_contenders(ranking: Ranking, floor: tl.tensor, log_min_p: tl.tensor, reach: tl.tensor) -> tl.tensor:
    """List the chunks that may hold a kept token with a score of `reach` or more."""
    tl.debug_barrier()
    listed = 0
    start = 0
    while start < ranking.row.pitch:
        chunks = segment_chunks(start)
        wanted = score_ceilings(ranking, chunks, floor, log_min_p) >= reach
        listed = extend_list(ranking.row, listed, chunks, wanted)
        start += SEGMENT
    tl.debug_barrier()
    return listed


@triton.jit
def _winner(ranking: Ranking, stream: tl.tensor, floor: tl.tensor, log_min_p: tl.tensor) -> tl.tensor:
    """The key of the token with the highest score among those that reach `floor` and min-p."""
    # The first-ranked token is always kept, and no noise is under -3.
    lowest_score = -3.0
    reach = lowest_score
    if (ranking.row.flags & SCAN_HASHES) != 0:
        reach = _highest_ceiling(ranking, floor, log_min_p) - FIRST_REACH
    winner = tl.full((), NO_KEY, tl.int64)
    settled = False
    while not settled:
        listed = _list_contenders(ranking, floor, log_min_p, reach)
        entries = tl.full((TILE,), NO_KEY, tl.int64)
        entry_keys = tl.full((TILE,), NO_KEY, tl.int64)
        start = 0
        while start < listed:
            values, tokens = read_listed(ranking.row, start, listed)
            keys = make_key(values, tokens)
            leads = log_weight(values, ranking.best, ranking.scale)
            scored = make_key(leads + noise(stream, tokens), tokens)
            scored = tl.where((keys >= floor) & (leads >= log_min_p), scored, NO_KEY)
            leaders = tl.max(scored, 1)
            leader_keys = tl.max(tl.where(scored == leaders[:, None], keys, NO_KEY), 1)
            entry_keys = tl.where(leaders > entries, leader_keys, entry_keys)
            entries = tl.maximum(entries, leaders)
            start += TILE
        entry = tl.max(entries)
        winner = tl.max(tl.where(entries == entry, entry_keys, NO_KEY))
        score = tl.maximum(key_value(entry), lowest_score)
        settled = score >= reach
        reach = score
    return winner


@triton.jit
def _draw_from_row(
    ranking: Ranking, filters: Filters, stream: tl.tensor, cutoff: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """The token and top-p's weight limit, where top-k keeps the keys from `cutoff` up."""
    total = tl.zeros_like(cutoff)
    if filters.top_p_cut < 1:
        if (ranking.row.flags & SCAN_WEIGHTS) != 0:
            total = total_weight(ranking, array(ranking.row, CHUNK_WEIGHT))
        else:
            total = measure(ranking, cutoff, _min_p_before_top_p(ranking, filters))[1]
    limit = _weight_limit(filters, total)
    floor = cutoff
    accepted = False
    while not accepted:
        floor = _winner(ranking, stream, floor, filters.log_min_p) + 1
        accepted = filters.top_p_cut == 1
        if not accepted:
            accepted = measure(ranking, floor, -INF)[1] < limit
    return key_token(floor - 1), limit


@triton.jit
def draw(
    ranking: Ranking, filters: Filters, stream: tl.tensor, groups: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The token, the key at which top-k cuts, and top-p's weight limit. The best logit is finite."""
    cutoff = tl.full((), LOWEST_KEY, tl.int64)
    count = 0
    if filters.top_k > 0:
        cutoff = top_k_floor(ranking, groups, filters.top_k)
        count = gather(ranking, cutoff, HIGHEST_KEY)
    if (filters.top_k > 0) & (count <= FEW):
        token, cutoff, limit = _draw_among_few(ranking, filters, stream, count)
    else:
        if count > filters.top_k:
            cutoff = find_cutoff(ranking, cutoff, count, filters.top_k, False)
        token, limit = _draw_from_row(ranking, filters, stream, cutoff)
    return token, cutoff, limit
