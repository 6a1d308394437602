"""Reports a row's logprobs (specification, section 6)."""

from typing import NamedTuple

import triton
import triton.language as tl

from .cutoff import find_cutoff, rank_few
from .draw import Drawn, Filters
from .gather import gather, gather_between, read_candidates
from .layout import CHUNK_WEIGHT, FEW, MOST_LISTED, RAW_BEST, RAW_WEIGHT, SCAN_WEIGHTS
from .measure import measure
from .numerics import HIGHEST_KEY, INF, LOWEST_KEY, NO_KEY, WEIGHT_ONE, key_token, key_value, log_weight
from .row import Row, key_of, summary
from .summaries import Ranking, best_of, floor_at, group_bests, rank_groups, total_weight

# A top-n list is written PAGE tokens at a time.
PAGE = tl.constexpr(128)
# The first page takes in at least this many, which nearly always tells the chosen token's rank too.
LEAST_RANKED = tl.constexpr(24)


class Report(NamedTuple):
    """Where one row's logprobs go."""

    logprob: tl.tensor
    rank: tl.tensor
    top_ids: tl.tensor
    top_logprobs: tl.tensor
    room: tl.tensor


@triton.jit
def report_at(first: Report, place: tl.tensor) -> Report:
    top = place.to(tl.int64) * first.room
    return Report(
        first.logprob + place, first.rank + place, first.top_ids + top, first.top_logprobs + top, first.room
    )


@triton.jit
def clear_report(report: Report) -> None:
    tl.store(report.logprob, -INF)
    tl.store(report.rank, 0)
    start = 0
    while start < report.room:
        places = start + tl.arange(0, 32)
        tl.store(report.top_ids + places, -1, mask=places < report.room)
        tl.store(report.top_logprobs + places, -INF, mask=places < report.room)
        start += 32


@triton.jit
def _write(
    report: Report,
    ranking: Ranking,
    groups: tl.tensor,
    chosen: tl.tensor,
    wanted: tl.tensor,
    floor: tl.tensor,
    total: tl.tensor,
) -> None:
    """Report on the tokens that reach `floor`, which weigh `total`."""
    certain = ranking.best == INF  # 6.4; the weights then mean nothing
    log_total = tl.log(total.to(tl.float32) * (1 / WEIGHT_ONE))
    wanted = tl.where(certain, tl.minimum(wanted, 1), wanted)
    group_ranks = rank_groups(groups)
    rank, written, high = 0, 0, tl.full((), HIGHEST_KEY, tl.int64)
    while (written < wanted) & (high >= floor):
        end = tl.minimum(written + PAGE, wanted)
        low = floor_at(ranking, groups, group_ranks, tl.maximum(end, LEAST_RANKED))
        held, keys = gather(ranking, low, None, True)
        if (held > FEW) | (wanted > PAGE):
            low = find_cutoff(ranking, low, end.to(tl.int64), False)
            held = gather_between(ranking, low, high)
            keys = read_candidates(ranking.row, held, FEW)
        places = written + rank_few(ranking.row, held, keys)
        logprobs = log_weight(key_value(keys), ranking.best, ranking.scale) - log_total
        is_listed = (keys >= floor) & (places < end)
        tl.store(report.top_ids + places, key_token(keys), mask=is_listed)
        tl.store(report.top_logprobs + places, tl.where(certain, 0.0, logprobs), mask=is_listed)
        rank = tl.maximum(rank, tl.max(tl.where((keys == chosen) & (keys > NO_KEY), places + 1, 0)))
        written, high = end, low - 1
    if rank == 0:
        rank = measure(ranking, tl.maximum(chosen + 1, LOWEST_KEY), False).to(tl.int32) + 1
    logprob = log_weight(key_value(chosen), ranking.best, ranking.scale) - log_total
    tl.store(report.rank, rank)
    tl.store(report.logprob, tl.where(certain, tl.where(rank == 1, 0.0, -INF), logprob))


@triton.jit
def report_raw(report: Report, row: Row, token: tl.tensor, wanted: tl.tensor) -> None:
    chosen, groups = key_of(row, token), group_bests(row, summary(row, RAW_BEST))
    ranking = Ranking(row, summary(row, RAW_BEST), best_of(groups), 2.0)
    total = total_weight(ranking, summary(row, RAW_WEIGHT))
    _write(report, ranking, groups, chosen, wanted, tl.full((), LOWEST_KEY, tl.int64), total)


@triton.jit
def report_processed(
    report: Report, ranking: Ranking, groups: tl.tensor, filters: Filters, drawn: Drawn, wanted: tl.tensor
) -> None:
    chosen, floor = key_of(ranking.row, drawn.token), drawn.floor
    if (filters.top_k > 1) & (filters.top_k <= MOST_LISTED) & (ranking.best < INF):
        floor = find_cutoff(ranking, floor, filters.top_k.to(tl.int64), False)
    if (filters.top_p_cut < 1) & (ranking.best < INF):
        # Its sums may round otherwise than the draw's, which must not cut off the token that was drawn.
        floor = tl.minimum(find_cutoff(ranking, floor, drawn.limit, True), chosen)
    if (floor == LOWEST_KEY) & ((ranking.row.flags & SCAN_WEIGHTS) != 0):
        total = total_weight(ranking, summary(ranking.row, CHUNK_WEIGHT))
    else:
        total = measure(ranking, floor, True)
    _write(report, ranking, groups, chosen, wanted, floor, total)
