"""Finds a shard's staircase, and scores only a few chunks for it.

A step *bars* every later token whose score is more than MARGIN under its own. As in the race, chunks are scored
from the highest bounds down. Each token that is not barred becomes a step, and may bar whole chunks.
"""

import triton
import triton.language as tl

from ..adjust import read_tokens
from ..gather import candidates
from ..keys import NO_KEY, key_token, key_value, make_key
from ..layout import CHUNK, CHUNK_SCORE_BOUND, FEW, FEW_LOGITS, UNFILTERED
from ..noise import noise
from ..numerics import INF, MINUS_INF_BITS, as_float, count
from ..race import BOUND_OFFSET, highest_in_team
from ..row import Row, scanned_chunks, scratch_array
from ..summaries import THREADS, Ranking
from ..weights import half_gap, log_weight
from .layout import MARGIN, ROOM

# This many chunks are searched at a time.
STRETCH = tl.constexpr(1024)
# The shard's first token has a higher score than this, whatever its noise.
LEAST_SCORE = tl.constexpr(-3.5)
# While they are found, the steps' keys lie among the row's candidates, and their scores here.
SCORES = FEW_LOGITS


@triton.jit
def _as_compared(row: Row, keys: tl.tensor) -> tl.tensor:
    """Without a filter, a step bars earlier tokens too."""
    return tl.where((row.flags & UNFILTERED) != 0, NO_KEY, keys)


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
    places = threads[:, None] + tl.arange(0, STRETCH // THREADS)[None, :] * THREADS
    is_there = start + places < scanned_chunks(row)[1]
    bests = as_float(tl.load(ranking.chunk_bests + start + places, mask=is_there, other=MINUS_INF_BITS))
    own_bounds = tl.load(scratch_array(row, CHUNK_SCORE_BOUND) + start + places, mask=is_there, other=0)
    bounds = tl.fma(half_gap(bests, ranking.best), ranking.scale, as_float(own_bounds))
    highest_keys = make_key(bests, (start + places) * CHUNK)
    is_open = (highest_keys >= floor) & (bounds >= _least_scores(row, length, highest_keys))
    # As in the race, a bound's bits order the chunks, and the lowest ones name the chunk.
    packed = tl.where(is_open, ((bounds + BOUND_OFFSET).to(tl.int32, bitcast=True) & -STRETCH) | places, -1)
    while (tl.max(tl.max(packed, 1)) >= 0) & (length < FEW):
        chosen = highest_in_team(tl.max(packed, 1))
        packed = tl.where(packed == chosen[:, None], -1, packed)
        chunks, lanes = start + (chosen & (STRETCH - 1)), threads % CHUNK
        values, tokens = read_tokens(row, chunks, lanes, chosen >= 0), chunks * CHUNK + lanes
        keys, scores = (
            make_key(values, tokens),
            log_weight(values, ranking.best, ranking.scale) + noise(stream, tokens),
        )
        scores = tl.where((keys >= floor) & (scores >= _least_scores(row, length, keys)), scores, -INF)
        highest = tl.max(make_key(scores, threads))
        while (key_value(highest) > -INF) & (length < FEW):
            is_step = threads == key_token(highest)
            step, bar = tl.max(tl.where(is_step, keys, NO_KEY)), key_value(highest) - MARGIN
            tl.store(candidates(row) + length, step)
            tl.store(row.scratch + SCORES + length, key_value(highest).to(tl.int32, bitcast=True))
            scores = tl.where(is_step | ((step > _as_compared(row, keys)) & (scores < bar)), -INF, scores)
            packed = tl.where((step > _as_compared(row, highest_keys)) & (bounds < bar), -1, packed)
            highest, length = tl.max(make_key(scores, threads)), length + 1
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
