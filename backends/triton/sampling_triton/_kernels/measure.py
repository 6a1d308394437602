"""Counts or weighs the tokens that reach a floor, however many they are."""

import triton
import triton.language as tl

from .layout import ADJUSTMENTS, CHUNK
from .numerics import (
    INF,
    as_float,
    as_mask,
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

# Two chunks for each thread, so that it waits for memory half as often.
TILE = tl.constexpr(2 * THREADS.value)


@triton.jit
def _chunks_at(row: Row, start: tl.tensor, listed: tl.tensor) -> tl.tensor:
    """Where most chunks count, all are read in their own order, which is quicker than a list's."""
    places, are_all = start + tl.arange(0, TILE), listed == row.pitch
    from_list = listed_chunks(row, places, tl.where(are_all, 0, listed))
    return tl.where(are_all & (places < listed), places, from_list)


@triton.jit
def _amounts(
    values: tl.tensor, least: tl.tensor, bests: tl.tensor, scale: tl.tensor, WEIGHS: tl.constexpr
) -> tl.tensor:
    if WEIGHS:
        amounts = chunk_weights(tl.where(values >= least, half_gap(values, bests), -INF), scale)
    else:
        amounts = (values >= least).to(tl.int32)
    return amounts


@triton.jit
def _measure_chunk(ranking: Ranking, chunk: tl.tensor, floor: tl.tensor, WEIGHS: tl.constexpr) -> tl.tensor:
    tokens = chunk * CHUNK + tl.arange(0, CHUNK)
    keys = read_keys(ranking.row, tokens, (tokens >= 0) & as_mask(chunk < ranking.row.pitch))
    if WEIGHS:
        leads = log_weight(key_value(keys), ranking.best, ranking.scale)
        amounts = fixed_weight(tl.where(keys >= floor, leads, -INF))
    else:
        amounts = (keys >= floor).to(tl.int64)
    return tl.sum(amounts)


@triton.jit(noinline=True)
def measure(ranking: Ranking, floor: tl.tensor, WEIGHS: tl.constexpr) -> tl.tensor:
    """As an int64. Weighing needs exact bests."""
    row = ranking.row
    # Only in this chunk do some ties reach the floor and others not, so it is measured by its keys.
    split = key_token(floor) >> 5
    in_split = _measure_chunk(ranking, split, floor, WEIGHS)
    tl.debug_barrier()
    listed = list_chunks(ranking, floor, row.pitch // 2, True)
    listed = tl.where(listed > row.pitch // 2, row.pitch, listed)
    totals, start = tl.zeros((TILE,), tl.int64), 0
    while listed > start:
        chunks = _chunks_at(row, start, listed)
        chunks = tl.where(chunks == split, -1, chunks)
        tokens = chunks[:, None, None] * CHUNK + block_lanes()
        values = load_logits(row.logits, tokens, (chunks >= 0)[:, None, None]).to(tl.float32)
        bests = as_float(tl.load(ranking.bests + chunks, mask=chunks >= 0, other=-0x800000))
        least, own = least_reaching(floor, chunks < split), tl.zeros_like(chunks)
        if (row.flags & ADJUSTMENTS) != 0:
            allowed = allowed_words(row, chunks, chunks >= 0)
            seen, biased = marked_words(row, chunks, chunks >= 0)
            marked = (seen | biased) & allowed
            values = tl.where(((allowed & ~marked)[:, None, None] & (1 << block_lanes())) != 0, values, -INF)
            left = tl.max(count_bits(marked))
            while left > 0:
                picks, _, marked = pick(row, chunks, marked, seen, biased)
                own += tl.sum(_amounts(picks, least[:, None], bests[:, None], ranking.scale, WEIGHS), 1)
                left -= PICKS
        amounts = _amounts(values, least[:, None, None], bests[:, None, None], ranking.scale, WEIGHS)
        own += tl.sum(tl.sum(amounts, 2), 1)
        if WEIGHS:
            totals += row_weight(own, log_weight(bests, ranking.best, ranking.scale))
        else:
            totals += own.to(tl.int64)
        start += TILE
    return tl.sum(totals) + in_split
