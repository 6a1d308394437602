"""The two passes over the chunks that may reach a floor. Each thread takes a chunk at a time.

They are called from several places and not inlined, which keeps the kernel small and quick to compile.
"""

import triton
import triton.language as tl

from .layout import ADJUSTMENTS, BIASED, CANDIDATES, CHUNK, MAX_CANDIDATES, PENALISED
from .numerics import (
    INF,
    NO_KEY,
    as_float,
    chunk_weights,
    count_bits,
    fixed_weight,
    half_gap,
    key_token,
    key_value,
    least_reaching,
    log_weight,
    row_weight,
)
from .row import PICKS, Row, allowed_words, block_lanes, load_logits, marked_words, pick, read_keys
from .summaries import THREADS, Ranking, extend_list, list_chunks, listed_chunks

# The places that `gather` may spend on ties in the chunks of its two ends.
SPARE_PLACES = tl.constexpr(2 * CHUNK.value)


@triton.jit
def candidates(row: Row) -> tl.tensor:
    return (row.scratch + CANDIDATES).to(tl.pointer_type(tl.int64))


@triton.jit
def _load_chunks(row: Row, chunks: tl.tensor) -> tl.tensor:
    tokens = chunks[:, None, None] * CHUNK + block_lanes()
    return load_logits(row.logits, tokens, (chunks >= 0)[:, None, None])


@triton.jit
def _sum_chunks(values: tl.tensor) -> tl.tensor:
    return tl.sum(tl.sum(values, 2), 1)


@triton.jit(noinline=True)
def gather(ranking: Ranking, low: tl.tensor, high: tl.tensor, sifts: tl.tensor) -> tl.tensor:
    """Store the keys from `low` to `high` as the candidates, among NO_KEYs, and return the places taken.

    If that is over MAX_CANDIDATES, they did not fit. Tokens are listed by their raw logits, and only then
    adjusted. With `sifts`, marked ones are listed by their adjusted logits: that is needed if they may
    rise, or fall from over `high`.
    """
    row = ranking.row
    listed = list_chunks(ranking, low)
    held = 0
    start = 0
    while (start < listed) & (held <= MAX_CANDIDATES):
        chunks = listed_chunks(row, start, listed)
        values = _load_chunks(row, chunks).to(tl.float32)
        allowed = allowed_words(row, chunks, chunks >= 0)
        least = least_reaching(low, chunks <= key_token(low) >> 5)
        too_high = least_reaching(high, chunks < key_token(high) >> 5)
        inside = (values >= least[:, None, None]) & ~(values >= too_high[:, None, None])
        lanes = _sum_chunks(tl.where(inside, 1 << block_lanes(), 0)) & allowed
        if ((row.flags & (PENALISED | BIASED)) != 0) & sifts:
            seen, biased = marked_words(row, chunks, chunks >= 0)
            marked = (seen | biased) & allowed
            lanes &= ~marked
            left = tl.max(count_bits(marked))
            while left > 0:
                picks, ids, marked = pick(row, chunks, marked, seen, biased)
                picked = (picks >= least[:, None]) & ~(picks >= too_high[:, None])
                lanes |= tl.sum(tl.where(picked, 1 << (ids & 31), 0), 1)
                left -= PICKS
        held = extend_list(candidates(row), held, MAX_CANDIDATES, chunks * CHUNK, 1, lanes)
        start += THREADS
    tl.debug_barrier()
    start = 0
    while (start < held) & (held <= MAX_CANDIDATES):
        places = start + tl.arange(0, THREADS)
        tokens = tl.load(candidates(row) + places, mask=places < held, other=0).to(tl.int32)
        keys = read_keys(row, tokens, places < held)
        tl.store(candidates(row) + places, tl.where((keys >= low) & (keys <= high), keys, NO_KEY))
        start += THREADS
    tl.debug_barrier()
    return held


@triton.jit(noinline=True)
def measure(ranking: Ranking, floor: tl.tensor, weighs: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The number of tokens that reach `floor`. With `weighs`, which needs exact bests, their weight too."""
    row = ranking.row
    # Only in this chunk do some ties reach the floor and others not, so its tokens get a thread each.
    split, lanes = key_token(floor) >> 5, tl.arange(0, THREADS)
    keys = read_keys(row, split * CHUNK + lanes % CHUNK, (lanes < CHUNK) & (split >= 0) & (split < row.pitch))
    counts = (keys >= floor).to(tl.int32)
    leads = log_weight(key_value(keys), ranking.best, ranking.scale)
    weights = fixed_weight(tl.where(keys >= floor, leads, -INF))

    listed = list_chunks(ranking, floor)
    chunks = listed_chunks(row, 0, listed)
    start = 0
    while start < listed:
        chunks = tl.where(chunks == split, -1, chunks)
        values = _load_chunks(row, chunks).to(tl.float32)
        bests = as_float(tl.load(ranking.bests + chunks, mask=chunks >= 0, other=-0x800000))
        start += THREADS
        following = listed_chunks(row, start, listed)
        least = least_reaching(floor, chunks < split)
        own = tl.zeros_like(chunks)
        if (row.flags & ADJUSTMENTS) != 0:
            allowed = allowed_words(row, chunks, chunks >= 0)
            seen, biased = marked_words(row, chunks, chunks >= 0)
            marked = (seen | biased) & allowed
            values = tl.where(((allowed & ~marked)[:, None, None] & (1 << block_lanes())) != 0, values, -INF)
            left = tl.max(count_bits(marked))
            while left > 0:
                picks, _, marked = pick(row, chunks, marked, seen, biased)
                picks_weights = chunk_weights(half_gap(picks, bests[:, None]), ranking.scale)
                counts += tl.sum((picks >= least[:, None]).to(tl.int32), 1)
                own += tl.sum(tl.where(picks >= least[:, None], picks_weights, 0), 1)
                left -= PICKS
        inside = values >= least[:, None, None]
        counts += _sum_chunks(inside.to(tl.int32))
        if weighs:
            own += _sum_chunks(
                tl.where(inside, chunk_weights(half_gap(values, bests[:, None, None]), ranking.scale), 0)
            )
            weights += row_weight(own, log_weight(bests, ranking.best, ranking.scale))
        chunks = following
    return tl.sum(counts), tl.sum(weights)
