"""Counts or weighs the tokens that reach a floor, however many they are."""

import triton
import triton.language as tl

from .adjust import MARKED_PER_ROUND, adjust_next_marked, allowed_words, marked_words, read_keys
from .keys import key_token, key_value, least_logit_reaching
from .layout import ADJUSTMENTS, CHUNK
from .lists import list_chunks, listed_chunks
from .numerics import INF, MINUS_INF_BITS, as_float, as_mask, count_bits
from .row import lanes_in_pieces, load_logits
from .summaries import THREADS, Ranking
from .weights import fixed_weight, half_gap, log_weight, rescale_chunk_weight, weights_in_chunk

# Each thread takes two chunks at a time, so that it waits for memory half as often.
CHUNKS_PER_ROUND = tl.constexpr(2 * THREADS.value)
FEW_CHUNKS = tl.constexpr(24)
ROUGH_BITS = tl.constexpr(15)


@triton.jit
def _amounts(
    values: tl.tensor,
    least: tl.tensor,
    bests: tl.tensor,
    ranking: Ranking,
    BY_WEIGHT: tl.constexpr,
    IN_CHUNKS: tl.constexpr,
) -> tl.tensor:
    """What each logit adds to its chunk's sum: nothing if it is under `least`, and else its weight or 1."""
    if IN_CHUNKS:
        amounts = weights_in_chunk(tl.where(values >= least, half_gap(values, bests), -INF), ranking.scale)
    elif BY_WEIGHT:
        amounts = fixed_weight(
            tl.where(values >= least, log_weight(values, ranking.best, ranking.scale), -INF)
        )
    else:
        amounts = (values >= least).to(tl.int32)
    return amounts


@triton.jit
def measure_chunks(
    ranking: Ranking,
    chunks: tl.tensor,  # -1 for none
    least: tl.tensor,
    bests: tl.tensor,
    BY_WEIGHT: tl.constexpr,
    IN_CHUNKS: tl.constexpr,  # Whether the sums are of `weights_in_chunk`. Only those need `bests`.
) -> tl.tensor:
    """For each chunk, the number or the weight of its tokens whose logit is `least` or more."""
    row, tokens = ranking.row, chunks[:, None, None] * CHUNK + lanes_in_pieces()
    values = load_logits(row.logits, tokens, (chunks >= 0)[:, None, None]).to(tl.float32)
    sums = tl.zeros(chunks.shape, tl.int64 if BY_WEIGHT and not IN_CHUNKS else tl.int32)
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
                _amounts(adjusted, least[:, None], bests[:, None], ranking, BY_WEIGHT, IN_CHUNKS), 1
            )
            remaining -= MARKED_PER_ROUND
    amounts = _amounts(values, least[:, None, None], bests[:, None, None], ranking, BY_WEIGHT, IN_CHUNKS)
    return sums + tl.sum(tl.sum(amounts, 2), 1)


@triton.jit
def _measure_by_keys(
    ranking: Ranking, chunks: tl.tensor, floor: tl.tensor, BY_WEIGHT: tl.constexpr
) -> tl.tensor:
    """What one token for each thread adds. CHUNK threads in a row have the same chunk, or -1."""
    keys = read_keys(ranking.row, chunks * CHUNK + tl.arange(0, THREADS) % CHUNK, chunks >= 0)
    if BY_WEIGHT:
        log_weights = log_weight(key_value(keys), ranking.best, ranking.scale)
        amounts = fixed_weight(tl.where(keys >= floor, log_weights, -INF))
    else:
        amounts = (keys >= floor).to(tl.int64)
    return amounts


@triton.jit(noinline=True)
def measure(
    ranking: Ranking, floor: tl.tensor, BY_WEIGHT: tl.constexpr, ROUGHLY: tl.constexpr = False
) -> tl.tensor:
    """The number or the weight of the tokens that reach `floor`.

    ROUGHLY weighs each chunk against its own best logit, which is quicker. The result is then off by less
    than 2^-ROUGH_BITS of itself, and the row may not have UPPER_BOUNDS.

    Logits equal to the floor's reach it in the chunks before that of the floor's token, and not in those
    after it. So only that one chunk needs keys, and all others can be compared as floats. If few chunks
    count at all, it is quicker to take them all by their keys.
    """
    row, floor_chunk, teams = ranking.row, key_token(floor) >> 5, tl.arange(0, THREADS) // CHUNK
    first = row.logits.first.to(tl.int32) // CHUNK
    length = tl.cdiv(row.logits.end, CHUNK) - first
    tl.debug_barrier()
    # If more than half of the chunks count, reading them all in order is quicker than following a list.
    room = tl.maximum(length // 2, FEW_CHUNKS)
    listed = list_chunks(ranking, floor, room, SKIPS_LOSING_TIES=True)
    is_listed, are_few = as_mask(listed <= room), as_mask(listed <= FEW_CHUNKS)
    by_keys, start = tl.zeros((THREADS,), tl.int64), 0
    while tl.where(are_few, listed, 1) > start:
        only_the_floors = tl.where((teams == 0) & as_mask(floor_chunk < row.chunk_count), floor_chunk, -1)
        chunks = tl.where(
            are_few, listed_chunks(row, start + teams, tl.where(are_few, listed, 0)), only_the_floors
        )
        by_keys += _measure_by_keys(ranking, chunks, floor, BY_WEIGHT)
        start += THREADS // CHUNK
    length = tl.where(are_few, 0, tl.where(is_listed, listed, length))
    totals, start = tl.zeros((CHUNKS_PER_ROUND,), tl.int64), 0
    while length > start:
        places = start + tl.arange(0, CHUNKS_PER_ROUND)
        from_list = listed_chunks(row, places, tl.where(is_listed, length, 0))
        chunks = tl.where(~is_listed & (places < length), first + places, from_list)
        chunks = tl.where(chunks == floor_chunk, -1, chunks)
        least = least_logit_reaching(floor, chunks < floor_chunk)
        if ROUGHLY:
            bests = as_float(tl.load(ranking.chunk_bests + chunks, mask=chunks >= 0, other=MINUS_INF_BITS))
            sums = measure_chunks(ranking, chunks, least, bests, BY_WEIGHT, IN_CHUNKS=True)
            totals += rescale_chunk_weight(sums, log_weight(bests, ranking.best, ranking.scale))
        else:
            totals += measure_chunks(ranking, chunks, least, least, BY_WEIGHT, IN_CHUNKS=False).to(tl.int64)
        start += CHUNKS_PER_ROUND
    total = tl.sum(by_keys)
    if length > 0:
        total += tl.sum(totals)
    return total
