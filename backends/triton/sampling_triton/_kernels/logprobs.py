"""Reports a row's logprobs (section 6)."""

from typing import NamedTuple

import triton
import triton.language as tl

from .adjust import read_key
from .arguments import Outputs
from .cutoff import count_keys_above, find_cutoff
from .distribution import weigh_kept
from .filters import Drawn, Filters
from .floors import MAX_RANK_BY_GROUPS, floor_by_chunks, floor_by_groups, group_bests
from .gather import gather_few, gather_range, read_candidates
from .keys import HIGHEST_KEY, LOWEST_KEY, NO_KEY, key_token, key_value, make_key
from .layout import CHUNK_BEST, FEW, RAW_BLOCK_BEST, RAW_CHUNK_BEST
from .measure import measure
from .numerics import INF, count, step_towards, without_nans
from .row import Columns, Row, load_logits, scratch_array, unadjusted
from .summaries import STRETCH, Ranking, best_of_blocks, row_weight
from .weights import WEIGHT_ONE, log_weight

# A long top-n list is written this many tokens at a time. With their gaps, they fit among FEW candidates.
PAGE = tl.constexpr(128)


class Report(NamedTuple):
    """Pointers to where one position's logprobs go."""

    logprob: tl.tensor
    rank: tl.tensor
    top_ids: tl.tensor
    top_logprobs: tl.tensor
    max_logprobs: tl.tensor  # the length of the last two


class Listing(NamedTuple):
    """What a report covers: the drawn token, and the first `top_n` of the tokens that reach `floor`."""

    drawn_key: tl.tensor
    top_n: tl.tensor
    floor: tl.tensor
    log_total: tl.tensor  # the logarithm of the weight that reaches `floor`


@triton.jit
def report_of(outputs: Outputs, number: tl.tensor) -> Report:
    """The report of the program with this number."""
    top = number * outputs.max_logprobs
    return Report(
        outputs.logprobs + number,
        outputs.ranks + number,
        outputs.top_ids + top,
        outputs.top_logprobs + top,
        outputs.max_logprobs,
    )


@triton.jit
def clear_top(report: Report) -> None:
    start = 0
    while start < report.max_logprobs:
        places = start + tl.arange(0, 32)
        tl.store(report.top_ids + places, -1, mask=places < report.max_logprobs)
        tl.store(report.top_logprobs + places, -INF, mask=places < report.max_logprobs)
        start = step_towards(start, 32, report.max_logprobs)


@triton.jit
def clear_report(report: Report) -> None:
    tl.store(report.logprob, -INF)
    tl.store(report.rank, 0)
    clear_top(report)


@triton.jit
def log_of_weight(total: tl.tensor) -> tl.tensor:
    return tl.log(total.to(tl.float32) * (1 / WEIGHT_ONE))


@triton.jit
def logprobs_of(ranking: Ranking, log_total: tl.tensor, keys: tl.tensor, ranks: tl.tensor) -> tl.tensor:
    logprobs = log_weight(key_value(keys), ranking.best, ranking.scale) - log_total
    return tl.where(ranking.best == INF, tl.where(ranks == 1, 0.0, -INF), logprobs)  # 6.4


@triton.jit
def _write_page(
    report: Report, ranking: Ranking, listing: Listing, written: tl.tensor, length: tl.tensor, keys: tl.tensor
) -> tl.tensor:
    """Write the candidates into the top-n list, after the `written` tokens that rank before them.

    Returns the drawn token's rank if it is a candidate, and else 0.
    """
    places = written + count_keys_above(ranking.row, length, keys)
    is_listed = (keys >= listing.floor) & (places < listing.top_n)
    tl.store(report.top_ids + places, key_token(keys), mask=is_listed)
    logprobs = logprobs_of(ranking, listing.log_total, keys, places + 1)
    tl.store(report.top_logprobs + places, logprobs, mask=is_listed)
    return tl.max(tl.where((keys == listing.drawn_key) & (keys > NO_KEY), places + 1, 0))


@triton.jit
def count_before(ranking: Ranking, key: tl.tensor) -> tl.tensor:
    """How many tokens rank before this one.

    A forced token may have a raw logit of -inf. Then every higher logit does, and every lower id.
    """
    logits = ranking.row.logits
    if key >= LOWEST_KEY:
        found = measure(ranking, key + 1, BY_WEIGHT=False).to(tl.int32)
    else:
        first = logits.first.to(tl.int32)
        start = tl.minimum(tl.maximum(key_token(key), first), logits.end)
        found = start - first
        while start < logits.end:
            found += count(load_logits(logits, start + tl.arange(0, STRETCH), True).to(tl.float32) > -INF, 0)
            start += STRETCH
    return found


@triton.jit(noinline=True)
def _write_in_pages(report: Report, ranking: Ranking, listing: Listing) -> None:
    """Write a top-n list of any length."""
    written, high = 0, tl.full((), HIGHEST_KEY, tl.int64)
    while (listing.top_n > written) & (high >= listing.floor):
        end = tl.minimum(listing.top_n, written + PAGE)
        low = find_cutoff(ranking, floor_by_chunks(ranking, end), end.to(tl.int64), BY_WEIGHT=False)
        length = gather_range(ranking, low, high)
        _write_page(report, ranking, listing, written, length, read_candidates(ranking.row, length, FEW))
        written, high = end, low - 1


@triton.jit
def write_top(report: Report, ranking: Ranking, listing: Listing) -> tl.tensor:
    """Write the top-n list. Returns the drawn token's rank if that came to light, and else 0.

    Usually FEW candidates hold both the top-n list and the drawn token.
    """
    top_n, rank = tl.where(ranking.best == INF, tl.minimum(listing.top_n, 1), listing.top_n), 0
    listing, length = Listing(listing.drawn_key, top_n, listing.floor, listing.log_total), FEW + 1
    if top_n <= MAX_RANK_BY_GROUPS:
        groups = group_bests(ranking)
        length, keys = gather_few(ranking, floor_by_groups(groups, top_n, key_value(listing.drawn_key)))
        if length <= FEW:
            rank = _write_page(report, ranking, listing, 0, length, keys)
    if length > FEW:
        _write_in_pages(report, ranking, listing)
    return rank


@triton.jit
def write_drawn(report: Report, ranking: Ranking, listing: Listing, rank: tl.tensor) -> None:
    """Write the drawn token's own rank and logprob."""
    tl.store(report.rank, rank)
    logprob = logprobs_of(ranking, listing.log_total, listing.drawn_key, rank)
    tl.store(report.logprob, tl.where(ranking.best == -INF, -INF, logprob))


@triton.jit
def _write_report(report: Report, ranking: Ranking, listing: Listing) -> None:
    rank = 0
    if listing.top_n > 0:
        rank = write_top(report, ranking, listing)
    if rank == 0:
        rank = count_before(ranking, listing.drawn_key) + 1
    write_drawn(report, ranking, listing, rank)


@triton.jit
def raw_ranking(row: Row, chunk_bests_are_raw: tl.tensor) -> Ranking:
    """If CHUNK_BEST serves for the raw logits too, it is taken, since the draw has just read it."""
    bests = tl.where(chunk_bests_are_raw, scratch_array(row, CHUNK_BEST), scratch_array(row, RAW_CHUNK_BEST))
    return Ranking(row, bests, best_of_blocks(row, RAW_BLOCK_BEST)[0], 2.0)


@triton.jit(noinline=True)
def report_raw(
    report: Report,
    request: Row,
    raw: Columns,
    token: tl.tensor,
    top_n: tl.tensor,
    chunk_bests_are_raw: tl.tensor,
) -> None:
    """6.1."""
    row = unadjusted(request, raw)
    logit = load_logits(raw, token, True)
    ranking, floor = raw_ranking(row, chunk_bests_are_raw), tl.full((), LOWEST_KEY, tl.int64)
    log_total = log_of_weight(row_weight(ranking, RAW_BLOCK_BEST))
    listing = Listing(make_key(without_nans(logit.to(tl.float32)), token), top_n, floor, log_total)
    _write_report(report, ranking, listing)


@triton.jit(noinline=True)
def report_processed(
    report: Report, ranking: Ranking, filters: Filters, drawn: Drawn, top_n: tl.tensor
) -> None:
    """6.2."""
    drawn_key = read_key(ranking.row, drawn.token)
    floor, total = weigh_kept(ranking, filters, drawn)
    listing = Listing(drawn_key, top_n, floor, log_of_weight(total))
    _write_report(report, ranking, listing)


@triton.jit
def report_forced(report: Report, token: tl.tensor, top_n: tl.tensor) -> None:
    """6.2 for a token that 2.10 forces."""
    tl.debug_barrier()  # Other threads may have cleared these words.
    tl.store(report.logprob, 0.0)
    tl.store(report.rank, 1)
    tl.store(report.top_ids, token, mask=top_n > 0)
    tl.store(report.top_logprobs, 0.0, mask=top_n > 0)
