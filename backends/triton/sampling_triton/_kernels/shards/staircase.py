"""Finds a shard's staircase, and scores only a few chunks for it.

A step *bars* every later token whose score is more than MARGIN under its own. As in the race, chunks are
scored from the highest bounds down. Each token that is not barred becomes a step, and may bar whole chunks.
"""

import triton
import triton.language as tl

from ..adjust import read_tokens
from ..gather import candidates
from ..keys import NO_KEY, from_order, key_order, make_key
from ..layout import CHUNK, CHUNK_SCORE_BOUND, FEW, FEW_LOGITS, UNFILTERED
from ..noise import noise
from ..numerics import INT32_MIN, MINUS_INF_BITS, as_float, count
from ..race import BOUND_OFFSET, highest_in_team
from ..row import Row, scanned_chunks, scratch_array
from ..summaries import STRETCH, THREADS, Ranking, read_stretch, stretch_places
from ..weights import half_gap, log_weight
from .layout import MARGIN, ROOM

# The shard's first token has a higher score than this, whatever its noise.
LEAST_SCORE = tl.constexpr(-3.5)
# While they are found, the steps' keys lie among the row's candidates, and their scores here.
SCORES = FEW_LOGITS


@triton.jit
def _as_compared(row: Row, keys: tl.tensor) -> tl.tensor:
    """Without a filter, a step bars earlier tokens too."""
    return tl.where((row.flags & UNFILTERED) != 0, NO_KEY, keys)


@triton.jit
def _as_rising_bits(scores: tl.tensor) -> tl.tensor:
    """As in the race, these order the scores that can win, and the lowest ones have room for a place."""
    return (scores + BOUND_OFFSET).to(tl.int32, bitcast=True)


@triton.jit
def _least_scores(row: Row, length: tl.tensor, keys: tl.tensor) -> tl.tensor:
    """What tokens with these keys need, so that none of the steps so far bars them."""
    least, place = tl.full(keys.shape, LEAST_SCORE, tl.float32), tl.zeros_like(length)
    while place < length:
        step, score = tl.load(candidates(row) + place), as_float(tl.load(row.scratch + SCORES + place))
        least = tl.where(step > _as_compared(row, keys), tl.maximum(least, score - MARGIN), least)
        place += 1
    return least


@triton.jit
def _drop_barred(row: Row, length: tl.tensor) -> tl.tensor:
    """A step may have been found before the one that bars it. Returns the new length."""
    places = tl.arange(0, FEW)
    keys = tl.load(candidates(row) + places, mask=places < length, other=NO_KEY)
    scores = tl.load(row.scratch + SCORES + places, mask=places < length, other=MINUS_INF_BITS)
    stays = as_float(scores) >= _least_scores(row, length, keys)
    places = tl.cumsum(stays.to(tl.int32), 0) - 1
    tl.debug_barrier()
    tl.store(candidates(row) + places, keys, mask=stays)
    tl.store(row.scratch + SCORES + places, scores, mask=stays)
    tl.debug_barrier()
    return count(stays, 0)


@triton.jit
def _search(
    ranking: Ranking, stream: tl.tensor, floor: tl.tensor, start: tl.tensor, length: tl.tensor
) -> tl.tensor:
    """Add the steps of one stretch. Returns the new length, which is FEW if some may be missing."""
    row, threads = ranking.row, tl.arange(0, THREADS)
    places = stretch_places()
    bests = read_stretch(row, ranking.chunk_bests, start + places)
    own_bounds = read_stretch(row, scratch_array(row, CHUNK_SCORE_BOUND), start + places)
    bounds = tl.fma(half_gap(bests, ranking.best), ranking.scale, own_bounds)
    highest_keys = make_key(bests, (start + places) * CHUNK)
    is_open = (highest_keys >= floor) & (bounds >= _least_scores(row, length, highest_keys))
    packed = tl.where(is_open, (_as_rising_bits(bounds) & -STRETCH) | places, -1)
    while (tl.max(tl.max(packed, 1)) >= 0) & (length < FEW):
        chosen = highest_in_team(tl.max(packed, 1))
        packed = tl.where(packed == chosen[:, None], -1, packed)
        chunks, lanes = start + (chosen & (STRETCH - 1)), threads % CHUNK
        values, tokens = read_tokens(row, chunks, lanes, chosen >= 0), chunks * CHUNK + lanes
        keys, scores = (
            make_key(values, tokens),
            log_weight(values, ranking.best, ranking.scale) + noise(stream, tokens),
        )
        is_left = (keys >= floor) & (scores >= _least_scores(row, length, keys))
        ranked = (_as_rising_bits(scores) & -THREADS) | threads
        highest = tl.max(tl.where(is_left, ranked, -1))
        while (highest >= 0) & (length < FEW):
            is_step, unused = is_left & (ranked == highest), tl.zeros_like(threads)
            tl.store(candidates(row) + length + unused, keys, mask=is_step)
            tl.store(row.scratch + SCORES + length + unused, scores.to(tl.int32, bitcast=True), mask=is_step)
            halves = tl.join(tl.where(is_step, key_order(keys), INT32_MIN), tl.where(is_step, tokens, 0))
            order, token = tl.split(tl.max(halves, 0))
            # The score that these bits stand for is rounded down, so it bars nothing that it should not.
            step, bar = (
                make_key(from_order(order), token),
                as_float(highest & -THREADS) - (BOUND_OFFSET + 2 * MARGIN),
            )
            is_left &= ~is_step & ((step <= _as_compared(row, keys)) | (scores >= bar))
            packed = tl.where((step > _as_compared(row, highest_keys)) & (bounds < bar), -1, packed)
            highest, length = tl.max(tl.where(is_left, ranked, -1)), length + 1
        tl.debug_barrier()
    return length


@triton.jit
def write_staircase(target: tl.tensor, ranking: Ranking, stream: tl.tensor, floor: tl.tensor) -> tl.tensor:
    """Write the steps that reach `floor`, and return their number. Above ROOM, they have overflowed."""
    row, length = ranking.row, tl.zeros((), tl.int32)
    start, end = scanned_chunks(row)
    while (start < end) & (length < FEW):
        length = _search(ranking, stream, floor, start, length)
        if length < FEW:
            length = _drop_barred(row, length)
        start += STRETCH
    places = tl.arange(0, ROOM)
    tl.store(target + places, tl.load(candidates(row) + places, mask=places < length, other=NO_KEY))
    return length
