"""Finds the highest score above a floor (4.2), scoring only the chunks whose ceilings allow it."""

import triton
import triton.language as tl

from .layout import CHUNK_BONUS
from .numerics import NO_KEY, as_float, key_order, key_token, log_weight, make_key, noise, ordered
from .row import read_chunks, summary
from .summaries import SEGMENT, THREADS, Ranking, may_reach, read_bests, read_segment, segment_places

# Each round scores the most promising chunk of each of HEATS sets.
HEATS = tl.constexpr(16)
OUT = tl.constexpr(-(2**31))


@triton.jit
def _hopes(ranking: Ranking, start: tl.tensor, floor: tl.tensor) -> tl.tensor:
    """Each chunk's ceiling as an ordered integer, whose low bits give way to its place in the segment."""
    row = ranking.row
    bests = read_bests(row, ranking.bests, start)
    bonuses = as_float(read_segment(row, summary(row, CHUNK_BONUS), start, 0))
    ceilings = ordered(log_weight(bests, ranking.best, ranking.scale) + bonuses)
    return tl.where(may_reach(bests, start, floor), (ceilings & -SEGMENT) | segment_places(), OUT)


@triton.jit(noinline=True)
def race(ranking: Ranking, stream: tl.tensor, floor: tl.tensor) -> tl.tensor:
    """The token with the highest score among those that reach `floor`."""
    winner = tl.full((), NO_KEY, tl.int64)
    start = 0
    while start < ranking.row.pitch:
        hopes = _hopes(ranking, start, floor)
        own = tl.max(hopes, 1)
        open_race = True
        while open_race:
            in_heats = tl.reshape(own, (THREADS // HEATS, HEATS))
            leaders = tl.max(in_heats, 0)
            chunks = start + (leaders[:, None] & (SEGMENT - 1))
            values, tokens = read_chunks(ranking.row, chunks, leaders[:, None] != OUT)
            taken = tl.reshape(tl.where(in_heats == leaders[None, :], in_heats, OUT), (THREADS,))
            hopes = tl.where(hopes == taken[:, None], OUT, hopes)
            own = tl.max(hopes, 1)
            best_left = tl.max(own) | (SEGMENT - 1)
            scores = log_weight(values, ranking.best, ranking.scale) + noise(stream, tokens)
            entries = tl.where(make_key(values, tokens) >= floor, make_key(scores, tokens), NO_KEY)
            winner = tl.maximum(winner, tl.max(entries))
            open_race = best_left >= key_order(winner)
        start += SEGMENT
    return key_token(winner)
