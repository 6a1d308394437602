"""A shard's last kernel of a step. It takes the winner among the finalists, reports on it, and appends it."""

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from ..arguments import Bitmask, Logits, Messages, Outputs, Pending, Rows, Scratch, Slots, Trees
from ..batch import slot_of
from ..filters import Filters, load_filters, top_p_limit
from ..keys import HIGHEST_KEY, LOWEST_KEY, NO_KEY, key_token, key_value
from ..layout import IDLE, LOGPROBS, NAN
from ..logprobs import (
    PAGE,
    Listing,
    Report,
    clear_report,
    log_of_weight,
    logprobs_of,
    report_forced,
    report_of,
    write_drawn,
)
from ..numerics import INF, count
from ..recent import load_end
from ..row import Row
from ..summaries import Ranking
from ..turn import find_program, hand_back, hand_back_nothing
from ..weights import fixed_weight, log_weight
from .edges import all_edges, total_weight
from .first_keys import Lists, merge_first_keys
from .layout import (
    COUNTS_BEFORE,
    FINALISTS,
    HAS_NOTHING,
    KEPT_TOTAL,
    RAW_TOTAL,
    ROOM,
    TOP_COUNT,
    WEIGHTS_BEFORE,
)
from .messages import (
    Choice,
    least_standing,
    load_choice,
    notes_of,
    open_shard,
    ranking_after_offer,
    read,
    received_offers,
    received_sums,
    unsettled,
)
from .settle import raw_key_of, shared_raw_ranking, summed_total

NO_LIMIT = tl.constexpr(2**63 - 1)


@triton.jit
def sum_over_shards(messages: Messages, words: tl.tensor, mask: tl.tensor, RANKS: tl.constexpr) -> tl.tensor:
    return tl.sum(
        read(received_sums(messages), tl.arange(0, RANKS)[:, None], words[None, :], mask[None, :], 0), 0
    )


@triton.jit
def write_top(
    report: Report,
    ranking: Ranking,
    listing: Listing,
    weight_limit: tl.tensor,
    messages: Messages,
    standing: tl.tensor,
) -> None:
    """Write the top-n list from those offered. It ends where the weight before reaches the limit."""
    top_n, offers = (
        tl.where(ranking.best == INF, tl.minimum(listing.top_n, 1), listing.top_n),
        received_offers(messages),
    )
    written, high, weight = tl.zeros_like(top_n), tl.full((), HIGHEST_KEY, tl.int64), tl.zeros((), tl.int64)
    lists = Lists(messages.top_start, messages.offer_size - messages.top_start, TOP_COUNT, standing)
    while written < top_n:
        wanted = tl.minimum(top_n - written, PAGE)
        listed, length = merge_first_keys(ranking.row, offers, lists, wanted, high)
        keys = tl.load(listed + tl.arange(0, PAGE), mask=tl.arange(0, PAGE) < length, other=NO_KEY)
        is_listed, places = keys >= listing.floor, written + tl.arange(0, PAGE)
        if weight_limit < NO_LIMIT:
            weights = fixed_weight(
                tl.where(is_listed, log_weight(key_value(keys), ranking.best, ranking.scale), -INF)
            )
            is_listed &= weight + tl.cumsum(weights, 0) - weights < weight_limit
            weight += tl.sum(weights)
        tl.store(report.top_ids + places, key_token(keys), mask=is_listed)
        tl.store(
            report.top_logprobs + places,
            logprobs_of(ranking, listing.log_total, keys, places + 1),
            mask=is_listed,
        )
        written += wanted
        if written < top_n:
            written = tl.where(count(is_listed, 0) < wanted, top_n, written)
            high = tl.min(tl.where(is_listed, keys, high)) - 1


@triton.jit
def _winning_place(
    choice: Choice, filters: Filters, limit: tl.tensor, messages: Messages, RANKS: tl.constexpr
) -> tl.tensor:
    """The first finalist that is kept. The last one always is."""
    place, places = tl.zeros((), tl.int32), tl.arange(0, ROOM)
    if choice.finalist_count > 1:
        is_finalist = places < choice.finalist_count
        counts = sum_over_shards(messages, places + COUNTS_BEFORE, is_finalist, RANKS).to(tl.int32)
        weights = sum_over_shards(messages, places + WEIGHTS_BEFORE, is_finalist, RANKS)
        place = tl.min(
            tl.where(((counts < filters.top_k) | (filters.top_k == 0)) & (weights < limit), places, ROOM)
        )
    return place


@triton.jit
def _report_raw(
    report: Report,
    raw_row: Row,
    key: tl.tensor,
    rank: tl.tensor,
    top_n: tl.tensor,
    messages: Messages,
    RANKS: tl.constexpr,
) -> None:
    ranking, standing = shared_raw_ranking(raw_row, messages, RANKS), tl.full((), HAS_NOTHING, tl.int32)
    edges = all_edges(raw_row, messages, RAW_TOTAL, RANKS)
    log_total = log_of_weight(total_weight(received_sums(messages), RAW_TOTAL, edges, ranking))
    listing = Listing(raw_key_of(key, messages), top_n, tl.full((), LOWEST_KEY, tl.int64), log_total)
    write_drawn(report, ranking, listing, rank)
    write_top(report, ranking, listing, tl.full((), NO_LIMIT, tl.int64), messages, standing)


@triton.jit
def _wait_and_clear(report: Report, outputs: Outputs, OVERLAPS: tl.constexpr) -> None:
    """The result may lie where a message did that an earlier launch still uses, so even clearing it waits."""
    if OVERLAPS:
        gdc_wait()
    if outputs.has_reports != 0:
        clear_report(report)


@triton.jit
def decide(
    outputs: Outputs,
    messages: Messages,
    logits: Logits,  # From here to `trees`, the arguments are those of `scan`.
    raw: Logits,
    bitmask: Bitmask,
    pending: Pending,
    scratch: Scratch,
    rows: Rows,
    slots: Slots,
    ALIGNED: tl.constexpr,
    SPECULATES: tl.constexpr,
    OVERLAPS: tl.constexpr,
    trees: Trees,
    PROCESSED_LOGPROBS: tl.constexpr,
    RANKS: tl.constexpr,
) -> None:
    """The grid is (rows * positions,)."""
    if OVERLAPS:
        gdc_launch_dependents()
    program, result_row = find_program(pending, trees, SPECULATES)
    slot_number, notes, report = (
        slot_of(rows, slots, program),
        notes_of(messages),
        report_of(outputs, program.number),
    )
    if slot_number >= 0:
        row, raw_row = open_shard(
            program, slot_number, logits, raw, bitmask, pending, scratch, slots, ALIGNED, SPECULATES
        )
        given_filters, top_n, end = load_filters(row.slot), tl.load(row.slot + LOGPROBS), load_end(row.slot)
        _wait_and_clear(report, outputs, OVERLAPS)
        choice, token = load_choice(notes), tl.zeros((), tl.int32)
        filters = unsettled(row, given_filters, choice.best)
        if choice.status <= NAN:
            ranking, limit = ranking_after_offer(row, choice.best, messages), tl.full((), NO_LIMIT, tl.int64)
            if filters.top_p_cut < 1:
                limit = top_p_limit(filters, summed_total(ranking, messages, RANKS))
            place = _winning_place(choice, filters, limit, messages, RANKS)
            key = tl.load(notes + FINALISTS + place)
            token = key_token(key)
            if top_n >= 0:
                tl.debug_barrier()  # Other threads may have cleared the words that are written now.
                before = tl.sum(
                    read(received_sums(messages), tl.arange(0, RANKS), place + COUNTS_BEFORE, True, 0)
                )
                if not PROCESSED_LOGPROBS:
                    _report_raw(report, raw_row, key, (before >> 32).to(tl.int32) + 1, top_n, messages, RANKS)
                elif choice.best == INF:
                    report_forced(report, token, top_n)
                else:
                    total = (
                        tl.load(notes + KEPT_TOTAL)
                        if filters.top_p_cut < 1
                        else summed_total(ranking, messages, RANKS)
                    )
                    listed = tl.where(filters.top_k > 0, tl.minimum(top_n, filters.top_k), top_n)
                    listing = Listing(key, listed, choice.floor, log_of_weight(total))
                    write_drawn(report, ranking, listing, before.to(tl.int32) + 1)
                    write_top(
                        report,
                        ranking,
                        listing,
                        limit,
                        messages,
                        least_standing(received_offers(messages), RANKS),
                    )
        hand_back(
            outputs,
            program,
            result_row,
            row,
            end,
            token,
            choice.status,
            top_n >= 0,
            pending,
            scratch,
            slots,
            SPECULATES,
            False,
        )
    else:
        _wait_and_clear(report, outputs, OVERLAPS)
        hand_back_nothing(outputs, program, result_row, pending, IDLE, SPECULATES)
