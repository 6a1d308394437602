"""Counts or weighs the tokens that reach a floor, however many they are.

Each thread goes through those of its own chunks that may hold such a token, one in each round. Its chunks lie
all over the row, so the work is shared out well enough without a list.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from .adjust import MARKED_PER_ROUND, Marks, adjust_next_marked, find_marks, marked_lanes
from .chunks import Loaded, end_of_inner, load_listed, only_lanes, widen
from .keys import key_token, key_value, least_logit_reaching, make_key
from .layout import ADJUSTMENTS, CHUNK
from .numerics import INF, LOG2_E, count_bits, lowest_bit
from .reduce import count_in_chunks, per_chunk
from .row import Row, lanes_in_pieces, scanned_chunks
from .summaries import THREADS, Ranking, as_bits, may_reach, read_next_bests
from .warps import total_of
from .weights import WEIGHT_ONE, fixed_weight, half_gap, log_weight

# What a token adds. A rough weight is added up in floats, which is quicker.
ONE = tl.constexpr(0)
WEIGHT = tl.constexpr(1)
ROUGH_WEIGHT = tl.constexpr(2)


class Round(NamedTuple):
    """A chunk for each thread."""

    chunks: tl.tensor  # -1 for none
    loaded: Loaded
    marks: Marks  # rubbish for a row without ADJUSTMENTS


class Walk(NamedTuple):
    """The rounds that are left for one segment, or on a shard for one stretch."""

    start: tl.tensor
    end: tl.tensor
    wanted: tl.tensor  # a word for each thread, with a bit for each of its chunks that is left
    next_round: Round  # that of the lowest bits, whose logits are on their way
    rounds: tl.tensor
    rounds_before_floor: tl.tensor  # how many come before the one that has the chunk of the floor's token
    inner_rounds: tl.tensor  # how many are sure to have inner chunks alone, which load faster


@triton.jit
def _load_round(row: Row, start: tl.tensor, wanted: tl.tensor, are_inner: tl.tensor) -> Round:
    chunks = tl.where(wanted != 0, start + tl.arange(0, THREADS) + lowest_bit(wanted) * THREADS, -1)
    end_chunk = tl.where(are_inner, end_of_inner(row.logits), tl.cdiv(row.logits.end, CHUNK))
    loaded, marks = load_listed(row.logits, chunks, end_chunk), Marks(chunks, chunks, chunks)
    if (row.flags & ADJUSTMENTS) != 0:
        marks = find_marks(row, chunks, wanted != 0)
    return Round(chunks, loaded, marks)


@triton.jit
def start_walk(ranking: Ranking, start: tl.tensor, floor: tl.tensor) -> Walk:
    bests, size = read_next_bests(ranking, start)
    wanted = as_bits(may_reach(bests, start, floor))
    inner_rounds = tl.zeros((), tl.int32)
    if ranking.row.logits.shift.dtype != tl.int1:
        own_inner = tl.cdiv(
            tl.maximum(end_of_inner(ranking.row.logits) - start - tl.arange(0, THREADS), 0), THREADS
        )
        has_outer = (wanted >> tl.minimum(own_inner, 31)) != 0
        inner_rounds = tl.min(tl.where(has_outer, count_bits(wanted) - 1, size))
    first_round, place = (
        _load_round(ranking.row, start, wanted, inner_rounds > 0),
        (key_token(floor) >> 5) - start,
    )
    is_owner = (tl.arange(0, THREADS) == (place & (THREADS - 1))) & (place >= 0) & (place < size)
    before_floor = tl.where(is_owner, count_bits(wanted & ~(-1 << (place // THREADS & 31))), -1)
    rounds, rounds_before_floor = tl.split(tl.max(tl.join(count_bits(wanted), before_floor), 0))
    return Walk(start, start + size, wanted, first_round, rounds, rounds_before_floor, inner_rounds)


@triton.jit
def _measure_marked(ranking: Ranking, own: Round, floor: tl.tensor, AMOUNT: tl.constexpr) -> tl.tensor:
    sums, marked = tl.zeros((THREADS,), tl.int64), marked_lanes(own.marks)
    remaining = tl.max(count_bits(marked))
    while remaining > 0:
        values, tokens, marked = adjust_next_marked(ranking.row, own.chunks, marked, own.marks)
        amounts = 1 if AMOUNT == ONE else fixed_weight(log_weight(values, ranking.best, ranking.scale))
        sums += tl.sum(tl.where(make_key(values, tokens) >= floor, amounts, 0), 1)
        remaining -= MARKED_PER_ROUND
    return sums


@triton.jit
def take_round(
    ranking: Ranking, walk: Walk, floor: tl.tensor, AMOUNT: tl.constexpr
) -> tuple[Walk, tl.tensor]:
    """Returns the rest of the walk, and each thread's sum. The next logits travel while these are summed."""
    own, wanted = walk.next_round, walk.wanted & (walk.wanted - 1)
    following = _load_round(ranking.row, walk.start, wanted, walk.inner_rounds > 1)
    sums, values = tl.zeros((THREADS,), tl.int64), widen(own.loaded)
    if (ranking.row.flags & ADJUSTMENTS) != 0:
        sums = _measure_marked(ranking, own, floor, AMOUNT)
        values = only_lanes(values, own.marks.allowed & ~marked_lanes(own.marks))
    if walk.rounds_before_floor == 0:
        # Logits equal to the floor's reach it only up to the floor's own token.
        last_tie = (key_token(floor) - tl.maximum(own.chunks, 0) * CHUNK)[:, None, None]
        values = tl.where((values == key_value(floor)) & (lanes_in_pieces() > last_tie), -INF, values)
    reaches = values >= least_logit_reaching(floor, own.chunks <= key_token(floor) >> 5)[:, None, None]
    if AMOUNT == ONE:
        plain = count_in_chunks(reaches).to(tl.int64)
    elif AMOUNT == ROUGH_WEIGHT:
        weights = tl.exp2(half_gap(values, ranking.best) * (ranking.scale * LOG2_E))
        plain = (per_chunk(tl.where(reaches, weights, 0.0), tl.sum) * WEIGHT_ONE).to(tl.int64)
    else:
        log_weights = tl.where(reaches, log_weight(values, ranking.best, ranking.scale), -INF)
        plain = per_chunk(fixed_weight(log_weights), tl.sum)
    rest = Walk(
        walk.start,
        walk.end,
        wanted,
        following,
        walk.rounds - 1,
        walk.rounds_before_floor - 1,
        walk.inner_rounds - 1,
    )
    return rest, sums + tl.where(own.chunks >= 0, plain, 0)


@triton.jit(noinline=True)
def measure(ranking: Ranking, floor: tl.tensor, BY_WEIGHT: tl.constexpr) -> tl.tensor:
    """The number or the weight of the tokens that reach `floor`."""
    totals = tl.zeros((THREADS,), tl.int64)
    start, end = scanned_chunks(ranking.row)
    while start < end:
        walk = start_walk(ranking, start, floor)
        while walk.rounds > 0:
            walk, sums = take_round(ranking, walk, floor, WEIGHT if BY_WEIGHT else ONE)
            totals += sums
        start = walk.end
    return total_of(totals)
