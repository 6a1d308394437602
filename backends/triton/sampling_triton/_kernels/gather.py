"""Gathers the keys in a range as the row's candidates, from the chunks that may hold any."""

import triton
import triton.language as tl

from .layout import BIASED, CANDIDATES, CHUNK, FEW, FEW_LOGITS, MAX_CANDIDATES, PENALISED, PIECE
from .numerics import NO_KEY, count_bits, key_token, key_value, least_reaching
from .row import PICKS, Row, allowed_words, load_logits, marked_words, pick, read_keys
from .summaries import THREADS, Ranking, extend_list, list_chunks, listed_chunks

# Each thread takes half a chunk at a time.
HALF = tl.constexpr(CHUNK.value // 2)
HALF_LANES = tl.constexpr(2**HALF.value - 1)
# The places that may go to ties in the chunks of a range's two ends.
SPARE_PLACES = tl.constexpr(2 * CHUNK.value)


@triton.jit
def candidates(row: Row) -> tl.tensor:
    return (row.scratch + CANDIDATES).to(tl.pointer_type(tl.int64))


@triton.jit
def read_candidates(row: Row, held: tl.tensor, SIZE: tl.constexpr) -> tl.tensor:
    places = tl.arange(0, SIZE)
    return tl.load(candidates(row) + places, mask=places < held, other=NO_KEY)


@triton.jit
def _lanes_within(
    row: Row, chunks: tl.tensor, low: tl.tensor, high: tl.tensor, sifts: tl.tensor
) -> tl.tensor:
    """A bit for each token in this thread's half of its chunk that may lie in the range."""
    first_lanes = tl.arange(0, THREADS) % 2 * HALF
    lanes = tl.arange(0, HALF // PIECE)[None, :, None] * PIECE + tl.arange(0, PIECE)[None, None, :]
    tokens = (chunks * CHUNK + first_lanes)[:, None, None] + lanes
    values = load_logits(row.logits, tokens, (chunks >= 0)[:, None, None]).to(tl.float32)
    allowed = allowed_words(row, chunks, chunks >= 0) & (tl.full((), HALF_LANES, tl.int32) << first_lanes)
    least = least_reaching(low, chunks <= key_token(low) >> 5)[:, None]
    inside = values >= least[:, :, None]
    if high is not None:
        too_high = least_reaching(high, chunks < key_token(high) >> 5)[:, None]
        inside &= ~(values >= too_high[:, :, None])
    found = (tl.sum(tl.sum(tl.where(inside, 1 << lanes, 0), 2), 1) << first_lanes) & allowed
    if ((row.flags & (PENALISED | BIASED)) != 0) & sifts:
        seen, biased = marked_words(row, chunks, chunks >= 0)
        marked = (seen | biased) & allowed
        found &= ~marked
        left = tl.max(count_bits(marked))
        while left > 0:
            picks, ids, marked = pick(row, chunks, marked, seen, biased)
            picked = picks >= least
            if high is not None:
                picked &= ~(picks >= too_high)
            found |= tl.sum(tl.where(picked, 1 << (ids & 31), 0), 1)
            left -= PICKS
    return found


@triton.jit
def gather(
    ranking: Ranking, low: tl.tensor, high: tl.tensor, sifts: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """Store the keys from `low` to `high` among NO_KEYs. Returns the places taken, and the first FEW.

    If they are over MAX_CANDIDATES, the keys did not fit. `high` may be None. Tokens are listed by their raw
    logits, and only then adjusted. With `sifts`, marked ones are listed by their adjusted logits: that is
    needed if they may rise, or fall from over `high`.
    """
    row, threads = ranking.row, tl.arange(0, THREADS)
    listed = list_chunks(ranking, low, high is not None)
    held, start, more = 0, 0, True
    while more:
        chunks = listed_chunks(row, start + threads // 2, listed)
        lanes = _lanes_within(row, chunks, low, high, sifts)
        held = extend_list(candidates(row), held, MAX_CANDIDATES, chunks * CHUNK, lanes, 1, 2)
        start += THREADS // 2
        more = (held <= MAX_CANDIDATES) & (listed > start)
    tl.debug_barrier()
    keys = tl.full((FEW,), NO_KEY, tl.int64)
    start = tl.where(held <= MAX_CANDIDATES, tl.maximum(held - 1, 0) & -FEW, -1)
    while start >= 0:
        places = start + threads
        tokens = tl.load(candidates(row) + places, mask=places < held, other=0).to(tl.int32)
        keys = read_keys(row, tokens, places < held)
        keys = tl.where(keys >= low if high is None else (keys >= low) & (keys <= high), keys, NO_KEY)
        tl.store(candidates(row) + places, keys)
        start -= FEW
    tl.store(row.scratch + FEW_LOGITS + threads, key_value(keys).to(tl.int32, bitcast=True))
    tl.debug_barrier()
    return held, keys


@triton.jit(noinline=True)
def gather_between(ranking: Ranking, low: tl.tensor, high: tl.tensor) -> tl.tensor:
    """`gather` for the rare paths, which share one copy of it so that the kernel stays quick to compile."""
    tl.debug_barrier()
    return gather(ranking, low, high, True)[0]
