"""Counts or weighs the tokens that reach a floor, however many they are."""

import triton
import triton.language as tl

from .layout import ADJUSTMENTS, BIASED, CHUNK, PENALISED
from .numerics import (
    INF,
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
from .summaries import THREADS, Ranking, list_chunks, listed_chunks


@triton.jit
def _chunks_at(row: Row, places: tl.tensor, listed: tl.tensor) -> tl.tensor:
    """Where most chunks count, all are read in their own order, which is quicker than a list's."""
    are_all = listed == row.pitch
    return tl.where(
        are_all & (places < listed), places, listed_chunks(row, places, tl.where(are_all, 0, listed))
    )


@triton.jit
def _read_ahead(
    ranking: Ranking, chunks: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    row, tokens = ranking.row, chunks[:, None, None] * CHUNK + block_lanes()
    loaded = load_logits(row.logits, tokens, (chunks >= 0)[:, None, None])
    bests = as_float(tl.load(ranking.bests + chunks, mask=chunks >= 0, other=-0x800000))
    seen, biased = marked_words(row, chunks, chunks >= 0)
    return loaded, bests, allowed_words(row, chunks, chunks >= 0), seen, biased


@triton.jit
def _amounts(
    values: tl.tensor, least: tl.tensor, bests: tl.tensor, scale: tl.tensor, WEIGHS: tl.constexpr
) -> tl.tensor:
    return tl.where(values >= least, chunk_weights(half_gap(values, bests), scale) if WEIGHS else 1, 0)


@triton.jit(noinline=True)
def measure(ranking: Ranking, floor: tl.tensor, WEIGHS: tl.constexpr) -> tl.tensor:
    """As an int64. Weighing needs exact bests. Each thread takes a chunk at a time, and reads one ahead."""
    row, threads = ranking.row, tl.arange(0, THREADS)
    # Only in this chunk do some ties reach the floor and others not, so its tokens get a thread each.
    split = key_token(floor) >> 5
    in_split = (threads < CHUNK) & (split >= 0) & (split < row.pitch)
    keys = read_keys(row, split * CHUNK + threads % CHUNK, in_split)
    if WEIGHS:
        totals = fixed_weight(
            tl.where(keys >= floor, log_weight(key_value(keys), ranking.best, ranking.scale), -INF)
        )
    else:
        totals = (keys >= floor).to(tl.int64)

    tl.debug_barrier()
    listed = list_chunks(ranking, floor, row.pitch // 2, True)
    listed = tl.where(listed > row.pitch // 2, row.pitch, listed)
    chunks, following = _chunks_at(row, threads, listed), _chunks_at(row, threads + THREADS, listed)
    loaded, bests, allowed, seen, biased = _read_ahead(ranking, chunks)
    values, start = loaded.to(tl.float32), 0
    while listed > start:
        ahead = _read_ahead(ranking, following)
        afterwards = _chunks_at(row, threads + start + 2 * THREADS, listed)
        least = least_reaching(floor, chunks < split)
        marked = (seen | biased) & allowed
        if (row.flags & ADJUSTMENTS) != 0:
            values = tl.where(((allowed & ~marked)[:, None, None] & (1 << block_lanes())) != 0, values, -INF)
        amounts = _amounts(values, least[:, None, None], bests[:, None, None], ranking.scale, WEIGHS)
        own = tl.sum(tl.sum(amounts, 2), 1)
        if (row.flags & (PENALISED | BIASED)) != 0:
            left = tl.max(count_bits(marked))
            while left > 0:
                picks, _, marked = pick(row, chunks, marked, seen, biased)
                own += tl.sum(_amounts(picks, least[:, None], bests[:, None], ranking.scale, WEIGHS), 1)
                left -= PICKS
        own = tl.where(chunks == split, 0, own)
        totals += (
            row_weight(own, log_weight(bests, ranking.best, ranking.scale)) if WEIGHS else own.to(tl.int64)
        )
        # Widened last: whatever first touches the logits that were read ahead waits for them.
        values, bests, allowed, seen, biased = ahead[0].to(tl.float32), ahead[1], ahead[2], ahead[3], ahead[4]
        chunks, following, start = following, afterwards, start + THREADS
    return tl.sum(totals)
