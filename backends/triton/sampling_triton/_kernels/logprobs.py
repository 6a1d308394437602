"""Reports a row's logprobs (specification, section 6)."""

from typing import NamedTuple

import triton
import triton.language as tl

from .cutoff import find_cutoff, gather, measure
from .draw import Filters
from .layout import CHUNK, CHUNK_WEIGHT, RAW_BEST, RAW_WEIGHT
from .numerics import HIGHEST_KEY, INF, LOWEST_KEY, NO_KEY, WEIGHT_ONE, key_token, key_value, log_weight
from .row import Row, array
from .summaries import Ranking, group_bests, leading_chunk, read_keys, total_weight


class Report(NamedTuple):
    """Where one row's logprobs go."""

    logprob: tl.tensor
    rank: tl.tensor
    top_ids: tl.tensor
    top_logprobs: tl.tensor


@triton.jit
def clear_report(report: Report, max_logprobs: tl.tensor) -> None:
    tl.store(report.logprob, -INF)
    tl.store(report.rank, 0)
    start = 0
    while start < max_logprobs:
        places = start + tl.arange(0, 32)
        tl.store(report.top_ids + places, -1, mask=places < max_logprobs)
        tl.store(report.top_logprobs + places, -INF, mask=places < max_logprobs)
        start += 32


@triton.jit
def _write(
    report: Report,
    ranking: Ranking,
    token: tl.tensor,
    wanted: tl.tensor,
    floor: tl.tensor,
    log_min_p: tl.tensor,
    total: tl.tensor,
) -> None:
    """Report on the tokens that reach `floor` and min-p, which weigh `total`. Uses up `ranking.bests`."""
    row = ranking.row
    own_chunk = read_keys(row, token // CHUNK)
    chosen = tl.max(tl.where(key_token(own_chunk) == token, own_chunk, NO_KEY))
    rank = measure(ranking, chosen + 1, -INF)[0] + 1
    certain = ranking.best == INF  # 6.4; the weights then mean nothing
    log_total = tl.log(total.to(tl.float32) * (1 / WEIGHT_ONE))
    logprob = log_weight(key_value(chosen), ranking.best, ranking.scale) - log_total
    tl.store(report.rank, rank)
    tl.store(report.logprob, tl.where(certain, tl.where(rank == 1, 0.0, -INF), logprob))

    # The next token is in the leading chunk, whose entry then drops to the best that it has left.
    wanted = tl.where(certain, tl.minimum(wanted, 1), wanted)
    last = tl.full((), HIGHEST_KEY, tl.int64)
    place = 0
    while place < wanted:
        chunk = leading_chunk(row, ranking.bests)
        keys = read_keys(row, chunk)
        last = tl.max(tl.where(keys < last, keys, NO_KEY))
        left = key_value(tl.max(tl.where(keys < last, keys, NO_KEY)))
        lead = log_weight(key_value(last), ranking.best, ranking.scale)
        if (last >= floor) & ~(lead < log_min_p):
            tl.store(report.top_ids + place, key_token(last))
            tl.store(report.top_logprobs + place, tl.where(certain, 0.0, lead - log_total))
            tl.store(ranking.bests + chunk, left.to(tl.int32, bitcast=True))
            place += 1
        else:
            place = wanted
        tl.debug_barrier()


@triton.jit
def report_raw(report: Report, row: Row, token: tl.tensor, wanted: tl.tensor) -> None:
    bests = array(row, RAW_BEST)
    ranking = Ranking(row, bests, tl.max(group_bests(row, bests)), 2.0)
    _write(report, ranking, token, wanted, LOWEST_KEY, -INF, total_weight(ranking, array(row, RAW_WEIGHT)))


@triton.jit
def report_processed(
    report: Report,
    ranking: Ranking,
    filters: Filters,
    token: tl.tensor,
    wanted: tl.tensor,
    cutoff: tl.tensor,  # as from `draw`
    limit: tl.tensor,  # as from `draw`
) -> None:
    if (filters.top_p_cut < 1) & (ranking.best < INF):
        cutoff = find_cutoff(ranking, cutoff, gather(ranking, cutoff, HIGHEST_KEY), limit, True)
    if (filters.top_k == 0) & (filters.top_p_cut == 1) & (filters.log_min_p == -INF):
        total = total_weight(ranking, array(ranking.row, CHUNK_WEIGHT))
    else:
        total = measure(ranking, cutoff, filters.log_min_p)[1]
    _write(report, ranking, token, wanted, cutoff, filters.log_min_p, total)
