"""Counts or weighs the tokens that reach a floor, however many they are."""

import triton
import triton.language as tl

from .adjust import MARKED_PER_ROUND, adjust_next_marked, allowed_words, marked_words, read_keys
from .keys import key_token, key_value, least_logit_reaching
from .layout import ADJUSTMENTS, CHUNK
from .lists import list_chunks, listed_chunks
from .numerics import INF, MINUS_INF_BITS, as_float, as_mask, count_bits
from .row import Row, lanes_in_pieces, load_logits
from .summaries import THREADS, Ranking
from .weights import fixed_weight, half_gap, log_weight, rescale_chunk_weight, weights_in_chunk

# Each thread takes two chunks at a time, so that it waits for memory half as often.
CHUNKS_PER_ROUND = tl.constexpr(2 * THREADS.value)


@triton.jit
def _next_chunks(row: Row, start: tl.tensor, length: tl.tensor) -> tl.tensor:
    """A round's chunks, from CHUNK_LIST. A `length` of `chunk_count` means the whole row, without a list."""
    places, is_whole_row = start + tl.arange(0, CHUNKS_PER_ROUND), length == row.chunk_count
    from_list = listed_chunks(row, places, tl.where(is_whole_row, 0, length))
    return tl.where(is_whole_row & (places < length), places, from_list)


@triton.jit
def _amounts(
    values: tl.tensor, least: tl.tensor, bests: tl.tensor, scale: tl.tensor, BY_WEIGHT: tl.constexpr
) -> tl.tensor:
    """What each logit adds to its chunk's sum: nothing if it is under `least`, and else its weight or 1."""
    if BY_WEIGHT:
        amounts = weights_in_chunk(tl.where(values >= least, half_gap(values, bests), -INF), scale)
    else:
        amounts = (values >= least).to(tl.int32)
    return amounts


@triton.jit
def _measure_by_keys(
    ranking: Ranking, chunk: tl.tensor, floor: tl.tensor, BY_WEIGHT: tl.constexpr
) -> tl.tensor:
    tokens = chunk * CHUNK + tl.arange(0, CHUNK)
    keys = read_keys(ranking.row, tokens, (tokens >= 0) & as_mask(chunk < ranking.row.chunk_count))
    if BY_WEIGHT:
        log_weights = log_weight(key_value(keys), ranking.best, ranking.scale)
        amounts = fixed_weight(tl.where(keys >= floor, log_weights, -INF))
    else:
        amounts = (keys >= floor).to(tl.int64)
    return tl.sum(amounts)


@triton.jit(noinline=True)
def measure(ranking: Ranking, floor: tl.tensor, BY_WEIGHT: tl.constexpr) -> tl.tensor:
    """The number or the weight of the tokens that reach `floor`. A row with UPPER_BOUNDS cannot be weighed.

    Logits equal to the floor's reach it in the chunks before that of the floor's token, and not in those
    after it. So only that one chunk needs keys, and all others can be compared as floats.
    """
    row = ranking.row
    floor_chunk = key_token(floor) >> 5
    in_floor_chunk = _measure_by_keys(ranking, floor_chunk, floor, BY_WEIGHT)
    tl.debug_barrier()
    # If more than half of the chunks count, reading all of them in order is quicker than following a list.
    length = list_chunks(ranking, floor, row.chunk_count // 2, SKIPS_LOSING_TIES=True)
    length = tl.where(length > row.chunk_count // 2, row.chunk_count, length)
    totals, start = tl.zeros((CHUNKS_PER_ROUND,), tl.int64), 0
    while length > start:
        chunks = _next_chunks(row, start, length)
        chunks = tl.where(chunks == floor_chunk, -1, chunks)
        tokens = chunks[:, None, None] * CHUNK + lanes_in_pieces()
        values = load_logits(row.logits, tokens, (chunks >= 0)[:, None, None]).to(tl.float32)
        bests = as_float(tl.load(ranking.chunk_bests + chunks, mask=chunks >= 0, other=MINUS_INF_BITS))
        least, sums = least_logit_reaching(floor, chunks < floor_chunk), tl.zeros_like(chunks)
        if (row.flags & ADJUSTMENTS) != 0:
            allowed = allowed_words(row, chunks, chunks >= 0)
            seen, biased = marked_words(row, chunks, chunks >= 0)
            marked = (seen | biased) & allowed
            is_plain = ((allowed & ~marked)[:, None, None] & (1 << lanes_in_pieces())) != 0
            values = tl.where(is_plain, values, -INF)
            remaining = tl.max(count_bits(marked))
            while remaining > 0:
                adjusted, _, marked = adjust_next_marked(row, chunks, marked, seen, biased)
                sums += tl.sum(
                    _amounts(adjusted, least[:, None], bests[:, None], ranking.scale, BY_WEIGHT), 1
                )
                remaining -= MARKED_PER_ROUND
        amounts = _amounts(values, least[:, None, None], bests[:, None, None], ranking.scale, BY_WEIGHT)
        sums += tl.sum(tl.sum(amounts, 2), 1)
        if BY_WEIGHT:
            totals += rescale_chunk_weight(sums, log_weight(bests, ranking.best, ranking.scale))
        else:
            totals += sums.to(tl.int64)
        start += CHUNKS_PER_ROUND
    return tl.sum(totals) + in_floor_chunk
