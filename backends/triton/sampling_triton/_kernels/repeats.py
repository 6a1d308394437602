"""Works out what each token loses to 2.7 and 2.8 at one position, in a form that `adjust` can look up.

The form is that of the biases. REPEATED marks the tokens, LOSSES has a word for each, and LOSS_START says
where each chunk's words start. A word holds half of the loss, since the whole might overflow, or infinity
for a ban.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from .adjust import place_in_table
from .batch import PAST_L1
from .layout import CHUNK, HALF_LOSSES, LOSS_START, LOSSES, REPEATED
from .matches import THREADS, list_matches
from .numerics import count_bits
from .recent import Recent
from .row import Row, scratch_array

# This many words of REPEATED are cleared at a time.
CLEARED = tl.constexpr(1024)


class Share(NamedTuple):
    """The list of matches, and the tokens that one program writes the tables for."""

    entries: tl.tensor
    length: tl.tensor
    first_token: tl.tensor
    end_token: tl.tensor


@triton.jit
def _listed(share: Share, places: tl.tensor) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The tokens at these places of the list, whether they are the program's own, and their levels."""
    entries = tl.load(share.entries + places, mask=places < share.length, other=-1)
    tokens = entries >> 8
    return tokens, (tokens >= share.first_token) & (tokens < share.end_token), entries & 0xFF


@triton.jit
def _of_chunks(row: Row, ARRAY: tl.constexpr, tokens: tl.tensor, mask: tl.tensor) -> tl.tensor:
    return tl.load(scratch_array(row, ARRAY) + (tokens >> 5), mask=mask, other=0, cache_modifier=PAST_L1)


@triton.jit
def _mark(row: Row, share: Share) -> tl.tensor:
    """Set the tokens' bits. Returns where the program's words of LOSSES start.

    Each entry also signs its chunk's LOSS_START with a negative number, and one signature stays.
    """
    earlier, start = tl.zeros((THREADS,), tl.int32), 0
    while share.length > start:
        places = start + tl.arange(0, THREADS)
        tokens, is_own, _ = _listed(share, places)
        tl.atomic_or(
            scratch_array(row, REPEATED) + (tokens >> 5), 1 << (tokens & 31), mask=is_own, sem="relaxed"
        )
        tl.store(scratch_array(row, LOSS_START) + (tokens >> 5), ~places, mask=is_own)
        earlier += ((tokens >= 0) & (tokens < share.first_token)).to(tl.int32)
        start += THREADS
    tl.debug_barrier()
    # Earlier chunks need no more words than they have entries, nor more than they have tokens.
    first_word = share.first_token
    if first_word > 0:
        first_word = tl.minimum(tl.sum(earlier), first_word)
    return first_word


@triton.jit
def _give_out_words(row: Row, share: Share, first_word: tl.tensor) -> None:
    """The entry whose signature has stayed takes the words for its whole chunk."""
    end_word, start = first_word, 0
    while share.length > start:
        places = start + tl.arange(0, THREADS)
        tokens, is_own, _ = _listed(share, places)
        words, signatures = (
            _of_chunks(row, REPEATED, tokens, is_own),
            _of_chunks(row, LOSS_START, tokens, is_own),
        )
        counts = tl.where(signatures == ~places, count_bits(words), 0)
        firsts = end_word + tl.cumsum(counts, 0) - counts
        tl.store(scratch_array(row, LOSS_START) + (tokens >> 5), firsts, mask=counts != 0)
        end_word += tl.sum(counts)
        start += THREADS
    while first_word < end_word:
        places = first_word + tl.arange(0, THREADS)
        tl.store(scratch_array(row, LOSSES) + places, 0, mask=places < end_word)
        first_word += THREADS
    tl.debug_barrier()


@triton.jit
def _fill_words(row: Row, share: Share) -> None:
    """A token keeps its greatest loss. Floats that are not negative compare as their bits do."""
    start = 0
    while share.length > start:
        tokens, is_own, levels = _listed(share, start + tl.arange(0, THREADS))
        words, firsts = _of_chunks(row, REPEATED, tokens, is_own), _of_chunks(row, LOSS_START, tokens, is_own)
        halves = tl.load(row.slot + HALF_LOSSES + levels, mask=is_own, other=0)
        losses = scratch_array(row, LOSSES) + place_in_table(firsts, words, tokens & 31)
        tl.atomic_max(losses, halves, mask=is_own, sem="relaxed")
        start += THREADS
    tl.debug_barrier()


@triton.jit
def write_losses(row: Row, recent: Recent, first_chunk: tl.tensor, end_chunk: tl.tensor) -> None:
    """Write the tables for these chunks.

    Several programs may do so for one row, each for its own chunks. They all write the same list of matches.
    """
    entries = scratch_array(row, LOSSES) + tl.minimum(recent.ring_size, row.chunk_count * CHUNK)
    start = first_chunk
    while start < end_chunk:
        places = tl.arange(0, CLEARED)
        tl.store(scratch_array(row, REPEATED) + start + places, 0, mask=places < end_chunk - start)
        start += CLEARED
    share = Share(entries, list_matches(entries, row, recent), first_chunk * CHUNK, end_chunk * CHUNK)
    tl.debug_barrier()
    if share.length > 0:
        _give_out_words(row, share, _mark(row, share))
        _fill_words(row, share)
