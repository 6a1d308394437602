"""Finds the highest score above a floor (4.2), scoring only the chunks whose ceilings allow it."""

import triton
import triton.language as tl

from .layout import CHUNK, CHUNK_BONUS
from .numerics import NO_KEY, as_float, half_gap, key_token, log_weight, make_key, noise
from .row import read_tokens, summary
from .summaries import SEGMENT, THREADS, Ranking, may_reach, read_bests, read_segment, segment_places

# The first-ranked token is always kept, and no noise is under -3. So a score that can win is positive once
# this is added, and then orders as its bits do.
LIFT = tl.constexpr(4.0)


@triton.jit
def _hopes(ranking: Ranking, start: tl.tensor, floor: tl.tensor) -> tl.tensor:
    """The bits of each chunk's lifted ceiling, the low ones given to its place. Negative: no hope."""
    row = ranking.row
    bests = read_bests(row, ranking.bests, start)
    bonuses = as_float(read_segment(row, summary(row, CHUNK_BONUS), start, 0))
    ceilings = tl.fma(half_gap(bests, ranking.best), ranking.scale, bonuses + LIFT).to(tl.int32, bitcast=True)
    return tl.where(may_reach(bests, start, floor), (ceilings & -SEGMENT) | segment_places(), -1)


@triton.jit
def _leaders(own: tl.tensor) -> tl.tensor:
    """For each thread, the highest in its set of CHUNK threads."""
    in_sets = tl.reshape(own, (THREADS // CHUNK, CHUNK))
    return tl.reshape(tl.broadcast_to(tl.max(in_sets, 1)[:, None], in_sets.shape), (THREADS,))


@triton.jit
def race(ranking: Ranking, stream: tl.tensor, floor: tl.tensor) -> tl.tensor:
    """The token with the highest score among those that reach `floor`.

    In each round, every set of threads scores its most promising chunk. The ceilings that are left run too,
    as token -1: the race is over once a real token beats them.
    """
    lanes = tl.arange(0, THREADS) % CHUNK
    entries, winner = tl.full((THREADS,), NO_KEY, tl.int64), 0
    start = 0
    while start < ranking.row.pitch:
        hopes = _hopes(ranking, start, floor)
        own, winner = tl.max(hopes, 1), -1
        while winner < 0:
            leaders = _leaders(own)
            chunks = start + (leaders & (SEGMENT - 1))
            values, tokens = read_tokens(ranking.row, chunks, lanes, leaders >= 0), chunks * CHUNK + lanes
            hopes = tl.where(hopes == leaders[:, None], -1, hopes)
            own = tl.max(hopes, 1)
            scores = log_weight(values, ranking.best, ranking.scale) + noise(stream, tokens)
            entries = tl.maximum(
                entries, tl.where(make_key(values, tokens) >= floor, make_key(scores, tokens), NO_KEY)
            )
            ceilings = tl.where(
                own >= 0,
                make_key(as_float(own | (SEGMENT - 1)) - LIFT, tl.full(own.shape, -1, tl.int32)),
                NO_KEY,
            )
            best_entry = tl.max(tl.maximum(entries, ceilings))
            winner = tl.where(best_entry == NO_KEY, 0, key_token(best_entry))
        start += SEGMENT
    return winner
