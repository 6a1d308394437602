"""The *race* finds the token with the highest score in a whole row (4.2), but scores only a few chunks.

The scan has left an upper bound on each chunk's scores. Chunks are scored from the highest bounds down, until
a token's score is above every bound that is left. No other token can then beat it.
"""

import triton
import triton.language as tl

from .adjust import read_tokens
from .keys import NO_KEY, key_token, make_key
from .layout import CHUNK, CHUNK_SCORE_BOUND
from .noise import noise
from .numerics import as_float
from .row import scratch_array
from .summaries import SEGMENT, THREADS, Ranking, may_reach, read_bests, read_segment, segment_places
from .weights import half_gap, log_weight

# The first-ranked token is always kept, its log-weight is 0, and no noise is under -3. So a bound that can
# still win is positive once this is added, and positive floats compare as their bits do.
BOUND_OFFSET = tl.constexpr(4.0)


@triton.jit
def _packed_bounds(ranking: Ranking, start: tl.tensor, floor: tl.tensor) -> tl.tensor:
    """An int32 for each chunk of a segment that orders the chunks by their bounds, and names the chunk.

    It is the bits of the bound plus BOUND_OFFSET, with the chunk's place in the segment written over the
    lowest ones. It is negative for a chunk that cannot hold the winner.
    """
    row = ranking.row
    bests = read_bests(row, ranking.chunk_bests, start)
    own_bounds = as_float(read_segment(row, scratch_array(row, CHUNK_SCORE_BOUND), start, 0))
    bounds = tl.fma(half_gap(bests, ranking.best), ranking.scale, own_bounds + BOUND_OFFSET)
    bits = bounds.to(tl.int32, bitcast=True)
    return tl.where(may_reach(bests, start, floor), (bits & -SEGMENT) | segment_places(), -1)


@triton.jit
def _bound_keys(packed: tl.tensor) -> tl.tensor:
    """Packed bounds as score keys of token -1, which wins every tie.

    The bits that held the chunk's place are all set, which rounds up, so each is still an upper bound.
    """
    return tl.where(
        packed >= 0,
        make_key(as_float(packed | (SEGMENT - 1)) - BOUND_OFFSET, tl.full(packed.shape, -1, tl.int32)),
        NO_KEY,
    )


@triton.jit
def highest_in_team(values: tl.tensor) -> tl.tensor:
    """For each thread, the highest value in its *team*: the CHUNK threads that score one chunk together."""
    by_team = tl.reshape(values, (THREADS // CHUNK, CHUNK))
    return tl.reshape(tl.broadcast_to(tl.max(by_team, 1)[:, None], by_team.shape), (THREADS,))


@triton.jit
def race(ranking: Ranking, stream: tl.tensor, floor: tl.tensor) -> tl.tensor:
    """The token with the highest score among those that reach `floor`.

    In each round, every team scores the chunk with its highest bound. The scores so far and the bounds that
    are left then go into one maximum. If a bound wins it, the result is token -1, and another round follows.
    """
    lanes = tl.arange(0, THREADS) % CHUNK
    score_keys, winner = tl.full((THREADS,), NO_KEY, tl.int64), 0
    start = 0
    while start < ranking.row.chunk_count:
        bounds = _packed_bounds(ranking, start, floor)
        thread_bound, winner = tl.max(bounds, 1), -1
        while winner < 0:
            team_bound = highest_in_team(thread_bound)
            chunks = start + (team_bound & (SEGMENT - 1))
            values, tokens = read_tokens(ranking.row, chunks, lanes, team_bound >= 0), chunks * CHUNK + lanes
            bounds = tl.where(bounds == team_bound[:, None], -1, bounds)
            thread_bound = tl.max(bounds, 1)
            scores = log_weight(values, ranking.best, ranking.scale) + noise(stream, tokens)
            score_keys = tl.maximum(
                score_keys, tl.where(make_key(values, tokens) >= floor, make_key(scores, tokens), NO_KEY)
            )
            highest = tl.max(tl.maximum(score_keys, _bound_keys(thread_bound)))
            # If nothing so far reaches the floor, token 0 ends the rounds, and a later segment replaces it.
            winner = tl.where(highest == NO_KEY, 0, key_token(highest))
        start += SEGMENT
    return winner
