"""Reports a row's logprobs (specification, section 6)."""

from typing import NamedTuple

import triton
import triton.language as tl

from .cutoff import find_cutoff, rank_few
from .filters import Drawn, Filters
from .gather import gather_few, gather_many, read_candidates
from .layout import BLOCK_BEST, CHUNK_BEST, FEW, MOST_LISTED, RAW_BEST, RAW_BLOCK_BEST, SCAN_WEIGHTS
from .measure import measure
from .numerics import (
    HIGHEST_KEY,
    INF,
    LOWEST_KEY,
    NO_KEY,
    WEIGHT_ONE,
    key_token,
    key_value,
    log_weight,
)
from .row import Row, key_of, summary
from .summaries import (
    MOST_BY_GROUPS,
    Ranking,
    best_of_blocks,
    floor_by_chunks,
    floor_by_groups,
    group_bests,
    total_weight,
)

# A long top-n list is written PAGE tokens at a time.
PAGE = tl.constexpr(128)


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


class Listing(NamedTuple):
    """What to report on: the first `wanted` of the tokens that reach `floor`, and the one that was chosen."""

    chosen: tl.tensor
    wanted: tl.tensor
    floor: tl.tensor
    log_total: tl.tensor


@triton.jit
def _logprobs(ranking: Ranking, listing: Listing, keys: tl.tensor, ranks: tl.tensor) -> tl.tensor:
    logprobs = log_weight(key_value(keys), ranking.best, ranking.scale) - listing.log_total
    return tl.where(ranking.best == INF, tl.where(ranks == 1, 0.0, -INF), logprobs)  # 6.4


@triton.jit
def _write_page(
    report: Report, ranking: Ranking, listing: Listing, written: tl.tensor, held: tl.tensor, keys: tl.tensor
) -> tl.tensor:
    """List the candidates, which follow `written` tokens. Returns the chosen one's rank, or else 0."""
    places = written + rank_few(ranking.row, held, keys)
    is_listed = (keys >= listing.floor) & (places < listing.wanted)
    tl.store(report.top_ids + places, key_token(keys), mask=is_listed)
    tl.store(report.top_logprobs + places, _logprobs(ranking, listing, keys, places + 1), mask=is_listed)
    return tl.max(tl.where((keys == listing.chosen) & (keys > NO_KEY), places + 1, 0))


@triton.jit(noinline=True)
def _write_thoroughly(report: Report, ranking: Ranking, listing: Listing) -> tl.tensor:
    """Returns the chosen token's rank."""
    written, high = 0, tl.full((), HIGHEST_KEY, tl.int64)
    while (listing.wanted > written) & (high >= listing.floor):
        end = tl.minimum(listing.wanted, written + PAGE)
        low = find_cutoff(ranking, floor_by_chunks(ranking, end), end.to(tl.int64), False)
        held = gather_many(ranking, low, high, tl.full((), 1, tl.int1))
        _write_page(report, ranking, listing, written, held, read_candidates(ranking.row, held, FEW))
        written, high = end, low - 1
    return measure(ranking, tl.maximum(listing.chosen + 1, LOWEST_KEY), False).to(tl.int32) + 1


@triton.jit
def _write(
    report: Report, ranking: Ranking, chosen: tl.tensor, wanted: tl.tensor, floor: tl.tensor, total: tl.tensor
) -> None:
    """Report on the tokens that reach `floor`, which weigh `total`."""
    wanted = tl.where(ranking.best == INF, tl.minimum(wanted, 1), wanted)
    log_total, rank = tl.log(total.to(tl.float32) * (1 / WEIGHT_ONE)), 0
    listing = Listing(chosen, wanted, floor, log_total)
    if wanted <= MOST_BY_GROUPS:
        low = floor_by_groups(group_bests(ranking.row, ranking.bests), wanted, key_value(chosen))
        held, keys = gather_few(ranking, low, True)
        if held <= FEW:
            rank = _write_page(report, ranking, listing, 0, held, keys)
            wanted = tl.zeros_like(wanted)
    if rank == 0:
        rank = _write_thoroughly(report, ranking, Listing(chosen, wanted, floor, log_total))
    tl.store(report.rank, rank)
    tl.store(report.logprob, _logprobs(ranking, listing, chosen, rank))


@triton.jit
def report_raw(
    report: Report, row: Row, token: tl.tensor, wanted: tl.tensor, shares_bests: tl.tensor
) -> None:
    """If the draw's bests are those of the raw logits too, they are quicker to read again."""
    chosen = key_of(row, token)
    bests = tl.where(shares_bests, summary(row, CHUNK_BEST), summary(row, RAW_BEST))
    ranking = Ranking(row, bests, best_of_blocks(row, RAW_BLOCK_BEST)[0], 2.0)
    _write(
        report,
        ranking,
        chosen,
        wanted,
        tl.full((), LOWEST_KEY, tl.int64),
        total_weight(ranking, RAW_BLOCK_BEST),
    )


@triton.jit(noinline=True)
def report_processed(
    report: Report, ranking: Ranking, filters: Filters, drawn: Drawn, wanted: tl.tensor
) -> None:
    chosen, floor = key_of(ranking.row, drawn.token), drawn.floor
    if (filters.top_k > 1) & (filters.top_k <= MOST_LISTED) & (ranking.best < INF):
        floor = find_cutoff(ranking, floor, filters.top_k.to(tl.int64), False)
    if (filters.top_p_cut < 1) & (ranking.best < INF):
        # Its sums may round otherwise than the draw's, which must not cut off the token that was drawn.
        floor = tl.minimum(find_cutoff(ranking, floor, drawn.limit, True), chosen)
    if (floor == LOWEST_KEY) & ((ranking.row.flags & SCAN_WEIGHTS) != 0):
        total = total_weight(ranking, BLOCK_BEST)
    else:
        total = measure(ranking, floor, True)
    _write(report, ranking, chosen, wanted, floor, total)
