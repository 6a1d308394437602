"""The kernel that finds a cut. Each launch reads one round's histograms, and writes the next one."""

from typing import NamedTuple

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_wait

from ..adjust import read_chunks
from ..arguments import Bitmask, CutRound, Logits, Messages, Pending, Rows, Scratch, Slots, Trees
from ..batch import slot_of
from ..cutoff import find_cutoff
from ..filters import load_filters, top_p_limit
from ..floors import floor_by_chunks
from ..keys import HIGHEST_KEY, key_value, make_key
from ..layout import NAN
from ..lists import list_chunks, listed_chunks
from ..numerics import INF, count
from ..summaries import Ranking
from ..turn import find_program
from ..weights import fixed_weight, log_weight
from .layout import BINS, CUT_BITS, CUT_ROUNDS, CUT_STATE, KEPT_TOTAL, OWN_FLOOR
from .messages import (
    Received,
    load_choice,
    notes_of,
    open_shard,
    own_message,
    ranking_after_offer,
    read,
    received,
    unsettled,
)
from .settle import summed_total

CHUNKS_PER_ROUND = tl.constexpr(32)


class Search(NamedTuple):
    """An *amount* is a number of tokens for top-k, and their weight for top-p."""

    target: tl.tensor  # A token is kept while the amount before it is under this.
    floor: tl.tensor  # Only this shard's tokens that reach it are counted.
    found: tl.tensor  # the bits so far of the last kept logit's order, counted from the lowest order
    above: tl.tensor  # the amount whose bits are higher than those
    own_above: tl.tensor  # this shard's part of that


@triton.jit
def _store_search(words: tl.tensor, search: Search) -> None:
    tl.debug_barrier()
    for member in tl.static_range(5):
        tl.store(words + member, search[member])


@triton.jit
def _load_search(words: tl.tensor) -> Search:
    return Search(
        tl.load(words), tl.load(words + 1), tl.load(words + 2), tl.load(words + 3), tl.load(words + 4)
    )


@triton.jit
def _floor_of(order: tl.tensor) -> tl.tensor:
    return (order - 2**31) << 32


@triton.jit
def _send_histogram(bins: tl.tensor, ranking: Ranking, search: Search, cut_round: CutRound) -> None:
    row, shift = ranking.row, (-cut_round.number.to(tl.int64) + (CUT_ROUNDS - 1)) * CUT_BITS
    floor = tl.maximum(search.floor, _floor_of(search.found << (shift + CUT_BITS)))
    tl.store(bins + tl.arange(0, BINS), 0)
    length, start = list_chunks(ranking, floor, row.chunk_count, SKIPS_LOSING_TIES=False), 0
    while length > start:
        chunks = listed_chunks(row, start + tl.arange(0, CHUNKS_PER_ROUND), length)[:, None]
        values, tokens = read_chunks(row, chunks, chunks >= 0)
        keys = make_key(values, tokens)
        leading = ((keys >> 32) + 2**31) >> shift
        is_inside = (keys >= floor) & (leading >> CUT_BITS == search.found)
        weights = fixed_weight(tl.where(is_inside, log_weight(values, ranking.best, ranking.scale), -INF))
        amounts = tl.where(cut_round.by_weight != 0, weights, is_inside.to(tl.int64))
        tl.atomic_add(bins + (leading & (BINS - 1)), amounts, mask=amounts > 0, sem="relaxed")
        start += CHUNKS_PER_ROUND


@triton.jit
def _narrow(search: Search, histograms: Received, rank: tl.tensor) -> tuple[Search, tl.tensor, tl.tensor]:
    """Settle the next bits. Also returns the amount with just those, in all shards and in earlier ones."""
    digits = tl.arange(0, BINS)
    bins, earlier, shard = tl.zeros((BINS,), tl.int64), tl.zeros((BINS,), tl.int64), tl.zeros_like(rank)
    while shard < histograms.shard_count:
        earlier = tl.where(shard == rank, bins, earlier)
        bins, shard = bins + read(histograms, tl.zeros_like(digits) + shard, digits, True, 0), shard + 1
    own = read(histograms, tl.zeros_like(digits) + rank, digits, True, 0)
    from_bin_up = search.above + tl.sum(bins) - tl.cumsum(bins, 0) + bins
    # If all tokens together fall short of the target, the search ends below the lowest of them.
    digit = tl.maximum(count(from_bin_up >= search.target, 0) - 1, 0)
    above = search.above + tl.sum(tl.where(digits > digit, bins, 0))
    own_above = search.own_above + tl.sum(tl.where(digits > digit, own, 0))
    search = Search(search.target, search.floor, search.found * BINS + digit, above, own_above)
    return search, tl.sum(tl.where(digits == digit, bins, 0)), tl.sum(tl.where(digits == digit, earlier, 0))


@triton.jit
def _end_search(
    notes: tl.tensor,
    ranking: Ranking,
    search: Search,
    ties: tl.tensor,
    earlier_ties: tl.tensor,
    by_weight: tl.tensor,
) -> None:
    """Lower ranks hold lower ids, so their ties are kept first."""
    floor, total, missing = search.floor, search.above, search.target - search.above
    if ties > 0:
        last, for_own_ties = _floor_of(search.found), missing - earlier_ties
        floor = tl.maximum(floor, tl.where(for_own_ties > 0, last, _floor_of(search.found + 1)))
        if (for_own_ties > 0) & (floor < HIGHEST_KEY):
            if by_weight != 0:
                floor = find_cutoff(ranking, floor, search.own_above + for_own_ties, BY_WEIGHT=True)
            else:
                floor = find_cutoff(ranking, floor, search.own_above + for_own_ties, BY_WEIGHT=False)
        tie = tl.maximum(fixed_weight(log_weight(key_value(last), ranking.best, ranking.scale)), 1)
        total += (missing + tie - 1) // tie * tie
    tl.debug_barrier()
    tl.store(notes + OWN_FLOOR, floor)
    tl.store(notes + KEPT_TOTAL, total)


@triton.jit
def cut(
    messages: Messages,
    cut_round: CutRound,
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
    RANKS: tl.constexpr,
) -> None:
    """The grid is (rows * positions,)."""
    if OVERLAPS:
        gdc_wait()
    program = find_program(pending, trees, SPECULATES)[0]
    slot_number, notes = slot_of(rows, slots, program), notes_of(messages)
    if slot_number >= 0:
        row, choice = (
            open_shard(
                program, slot_number, logits, raw, bitmask, pending, scratch, slots, ALIGNED, SPECULATES
            )[0],
            load_choice(notes),
        )
        filters, ranking = (
            unsettled(row, load_filters(row.slot), choice.best),
            ranking_after_offer(row, choice.best, messages),
        )
        if (choice.status <= NAN) & tl.where(
            cut_round.by_weight != 0, filters.top_p_cut < 1, filters.top_k > 0
        ):
            zero = tl.zeros((), tl.int64)
            if cut_round.number > 0:
                histograms = received(cut_round.received, BINS, messages)
                search, ties, earlier_ties = _narrow(
                    _load_search(notes + CUT_STATE), histograms, messages.rank
                )
                if cut_round.number == CUT_ROUNDS:
                    _end_search(notes, ranking, search, ties, earlier_ties, cut_round.by_weight)
            elif cut_round.by_weight != 0:
                limit = top_p_limit(filters, summed_total(ranking, messages, RANKS))
                search = Search(limit, tl.maximum(choice.floor, tl.load(notes + OWN_FLOOR)), zero, zero, zero)
            else:
                # The row's k-th token ranks no later than this shard's own.
                floor = tl.maximum(floor_by_chunks(ranking, filters.top_k), tl.load(notes + OWN_FLOOR))
                search = Search(
                    filters.top_k.to(tl.int64), tl.maximum(floor, choice.summed_floor), zero, zero, zero
                )
            if cut_round.number < CUT_ROUNDS:
                _store_search(notes + CUT_STATE, search)
                _send_histogram(own_message(cut_round.sent, BINS), ranking, search, cut_round)
