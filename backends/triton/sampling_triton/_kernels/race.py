"""The *race* finds the token with the highest score in a whole row (4.2), but scores only a few chunks.

The scan has left an upper bound on each chunk's scores. Chunks are scored from the highest bounds down, until
a token's score is above every bound that is left. No other token can then beat it.
"""

import triton
import triton.language as tl

from .adjust import read_tokens
from .keys import LOWEST_KEY, NO_KEY, key_token, make_key
from .layout import BLOCK_CHUNKS, CHUNK, CHUNK_SCORE_BOUND, MAX_BLOCKS
from .noise import noise
from .numerics import INF, MINUS_INF_BITS, as_float, condition, step_towards
from .row import scratch_array
from .summaries import SEGMENT, THREADS, Ranking, may_reach, read_bests, read_segment, segment_places
from .warps import highest_key
from .weights import half_gap, log_weight

# The first-ranked token is always kept, its log-weight is 0, and no noise is under -3. So a bound that can
# still win is positive once this is added, and positive floats compare as their bits do.
BOUND_OFFSET = tl.constexpr(4.0)
CHUNK_BITS = tl.constexpr(MAX_BLOCKS.value * BLOCK_CHUNKS.value - 1)
TEAMS = tl.constexpr(THREADS.value // CHUNK.value)


@triton.jit
def _pack(ranking: Ranking, bests: tl.tensor, own_bounds: tl.tensor, chunks: tl.tensor) -> tl.tensor:
    """An int32 for each chunk that orders the chunks by their bounds, and names the chunk.

    It is the bits of the bound plus BOUND_OFFSET, with the chunk written over the lowest ones. It is negative
    for a chunk that cannot hold the winner.
    """
    bounds = tl.fma(half_gap(bests, ranking.best), ranking.scale, as_float(own_bounds) + BOUND_OFFSET)
    return (bounds.to(tl.int32, bitcast=True) & ~CHUNK_BITS) | chunks


@triton.jit
def _highest_bounds(ranking: Ranking, floor: tl.tensor) -> tl.tensor:
    """For each place of a segment, the highest packed bound that any segment has there."""
    row, start = ranking.row, 0
    highest = tl.full(segment_places().shape, -1, tl.int32)
    while start < row.chunk_count:
        bests = read_bests(row, ranking.chunk_bests, start)
        own_bounds = read_segment(row, scratch_array(row, CHUNK_SCORE_BOUND), start, 0)
        if floor > LOWEST_KEY:
            bests = tl.where(may_reach(bests, start, floor), bests, -INF)
        highest = tl.maximum(highest, _pack(ranking, bests, own_bounds, start + segment_places()))
        start += SEGMENT
    return highest


@triton.jit
def _next_bounds(ranking: Ranking, taken: tl.tensor, floor: tl.tensor) -> tl.tensor:
    """The packed bounds that follow the `taken` ones at their places, from the other segments."""
    row, following, start = ranking.row, tl.full((THREADS,), -1, tl.int32), 0
    while (row.chunk_count > SEGMENT) & (start < row.chunk_count):
        chunks = start + (taken & (SEGMENT - 1))
        is_chunk = chunks < row.chunk_count
        bests = as_float(tl.load(ranking.chunk_bests + chunks, mask=is_chunk, other=MINUS_INF_BITS))
        own_bounds = tl.load(scratch_array(row, CHUNK_SCORE_BOUND) + chunks, mask=is_chunk, other=0)
        packed = _pack(ranking, bests, own_bounds, chunks)
        is_left = (packed < taken) & (make_key(bests, chunks * CHUNK) >= floor)
        following = tl.maximum(following, tl.where(is_left, packed, -1))
        start = step_towards(start, SEGMENT, row.chunk_count)
    return following


@triton.jit
def _bound_keys(packed: tl.tensor) -> tl.tensor:
    """Packed bounds as score keys of token -1, which wins every tie.

    The bits that held the chunk are all set, which rounds up, so each is still an upper bound.
    """
    bounds = as_float(packed | CHUNK_BITS) - BOUND_OFFSET
    return tl.where(packed >= 0, make_key(bounds, tl.full(packed.shape, -1, tl.int32)), NO_KEY)


@triton.jit
def highest_in_team(values: tl.tensor) -> tl.tensor:
    """For each thread, the highest value in its *team*: the CHUNK threads that score one chunk together."""
    by_team = tl.reshape(values, (TEAMS, CHUNK))
    return tl.reshape(tl.broadcast_to(tl.max(by_team, 1)[:, None], by_team.shape), (THREADS,))


@triton.jit
def race(ranking: Ranking, stream: tl.tensor, floor: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The token with the highest score among those that reach `floor`.

    In each round, every team scores the chunk with its highest bound. The scores so far and the bounds that
    are left then go into one maximum. If a bound wins it, the result is token -1, and another round follows.

    It also returns a logit for each thread, of which the winner's is the highest.
    """
    threads = tl.arange(0, THREADS)
    lanes = threads % CHUNK
    score_keys, logits = tl.full((THREADS,), NO_KEY, tl.int64), tl.full((THREADS,), -INF, tl.float32)
    bounds, highest, winner = _highest_bounds(ranking, floor), tl.full((), NO_KEY, tl.int64), -1
    thread_bound = tl.max(bounds, 1)
    while condition(winner < 0, disable_licm=True):
        # A model's likely tokens crowd into neighbouring chunks, so those are dealt to different teams.
        team_bound = highest_in_team(tl.gather(thread_bound, lanes * TEAMS + threads // CHUNK, 0))
        taken, chunks = tl.gather(team_bound, threads % TEAMS * CHUNK, 0), team_bound & CHUNK_BITS
        following = _next_bounds(ranking, taken, floor)
        tokens = chunks * CHUNK + lanes
        # This comes first, so that the assembler can do it while the logits travel.
        bounds = tl.where(bounds == taken[:, None], following[:, None], bounds)
        thread_bound, noises = tl.max(bounds, 1), noise(stream, tokens)
        values = read_tokens(ranking.row, chunks, lanes, team_bound >= 0)
        new_keys = make_key(log_weight(values, ranking.best, ranking.scale) + noises, tokens)
        is_better = (make_key(values, tokens) >= floor) & (new_keys > score_keys)
        score_keys, logits = tl.where(is_better, new_keys, score_keys), tl.where(is_better, values, logits)
        highest = highest_key(tl.maximum(score_keys, _bound_keys(thread_bound)))
        # Only logits that were overwritten after the scan can leave no token. Token 0 then ends the rounds.
        winner = tl.where(highest == NO_KEY, 0, key_token(highest))
    return winner, tl.where(score_keys == highest, logits, -INF)
