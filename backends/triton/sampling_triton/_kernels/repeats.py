"""Works out what each token loses to 2.7 and 2.8 at one position, in a form that `adjust` can look up.

The form is that of the biases. REPEATED marks the tokens, LOSSES has a word for each in the order of their
ids, and LOSS_START says where each chunk's words start. A word holds half of the loss, since the whole might
overflow, or infinity for a ban.
"""

import triton
import triton.language as tl

from .adjust import place_in_table
from .batch import PAST_L1
from .layout import CHUNK, HALF_LOSSES, LOSS_START, LOSSES, REPEATED
from .matches import list_matches
from .numerics import count, count_bits
from .recent import Recent
from .row import Row, scratch_array


@triton.jit
def _listed(entries: tl.tensor, places: tl.tensor, length: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The tokens and the levels at these places of the list. Past its end, the token is -1."""
    packed = tl.load(entries + places, mask=places < length, other=-1, cache_modifier=PAST_L1)
    return packed >> 8, packed & 0xFF


@triton.jit
def write_losses(
    row: Row,
    recent: Recent,
    first_chunk: tl.tensor,
    end_chunk: tl.tensor,
    THREADS: tl.constexpr,
    CHUNKS_AT_A_TIME: tl.constexpr,
) -> tl.tensor:
    """Write the tables for these chunks. Returns the number of matches that lower any token of the row.

    Several programs may do so for one row, each for its own chunks. They all write the same list of matches.
    """
    repeated, starts, losses = (
        scratch_array(row, REPEATED),
        scratch_array(row, LOSS_START),
        scratch_array(row, LOSSES),
    )
    start = first_chunk
    while start < end_chunk:
        chunks = start + tl.arange(0, CHUNKS_AT_A_TIME)
        tl.store(repeated + chunks, 0, mask=chunks < end_chunk)
        start += CHUNKS_AT_A_TIME
    entries = losses + tl.minimum(recent.ring_size, row.chunk_count * CHUNK)
    length = list_matches(entries, row, recent, THREADS)
    tl.debug_barrier()
    if length > 0:
        first_token, end_token = first_chunk * CHUNK, end_chunk * CHUNK
        # Earlier chunks need no more words than they have entries, nor more than they have tokens.
        taken, done = tl.zeros_like(length), 0
        while length > done:
            tokens, _ = _listed(entries, done + tl.arange(0, THREADS), length)
            is_own = (tokens >= first_token) & (tokens < end_token)
            tl.atomic_or(repeated + (tokens >> 5), 1 << (tokens & 31), mask=is_own, sem="relaxed")
            taken += count((tokens >= 0) & (tokens < first_token), 0)
            done += THREADS
        first_word = tl.minimum(taken, first_token)
        tl.debug_barrier()

        taken, start = first_word, first_chunk
        while start < end_chunk:
            chunks = start + tl.arange(0, CHUNKS_AT_A_TIME)
            counts = count_bits(
                tl.load(repeated + chunks, mask=chunks < end_chunk, other=0, cache_modifier=PAST_L1)
            )
            tl.store(starts + chunks, taken + tl.cumsum(counts, 0) - counts, mask=counts != 0)
            taken += tl.sum(counts)
            start += CHUNKS_AT_A_TIME
        while first_word < taken:
            places = first_word + tl.arange(0, THREADS)
            tl.store(losses + places, 0, mask=places < taken)
            first_word += THREADS
        tl.debug_barrier()

        # A longer match loses more, and floats that are not negative compare as their bits do.
        done = 0
        while length > done:
            tokens, levels = _listed(entries, done + tl.arange(0, THREADS), length)
            is_own = (tokens >= first_token) & (tokens < end_token)
            words = tl.load(repeated + (tokens >> 5), mask=is_own, other=0, cache_modifier=PAST_L1)
            firsts = tl.load(starts + (tokens >> 5), mask=is_own, other=0, cache_modifier=PAST_L1)
            halves = tl.load(row.slot + HALF_LOSSES + levels, mask=is_own, other=0)
            tl.atomic_max(
                losses + place_in_table(firsts, words, tokens & 31), halves, mask=is_own, sem="relaxed"
            )
            done += THREADS
        tl.debug_barrier()
    return length
