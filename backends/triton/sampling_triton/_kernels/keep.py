"""The kernel of `kept`, which takes the place of `finish` and writes the kept tokens as a bitmask (6.6).

It draws just as a step would, and then finds the exact cutoff. So the step's token is always in the bitmask.
"""

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_wait

from .adjust import read_chunks, read_key
from .arguments import Bitmask, Logits, Pending, Rows, Scratch, Slots
from .batch import Program, program_of_row, slot_of
from .cutoff import find_cutoff, kept_floor
from .draw import draw
from .filters import Filters, load_filters
from .keys import key_value, make_key
from .layout import GREEDY, SCALE, UPPER_BOUNDS
from .lists import list_chunks, listed_chunks
from .noise import noise_stream
from .numerics import INF, as_float
from .recent import output_length
from .rescan import rank_row
from .row import bitmask_of, logits_of, open_row
from .summaries import Ranking
from .thinking import forced_token

CHUNKS_PER_ROUND = tl.constexpr(64)
WORDS_CLEARED = tl.constexpr(4096)


@triton.jit
def _find_floor(ranking: Ranking, filters: Filters, stream: tl.tensor) -> tl.tensor:
    """The floor that just the kept tokens of a row reach. The row is not empty."""
    row, drawn = ranking.row, draw(ranking, filters, stream)
    floor = read_key(row, drawn.token)
    if ((row.flags & GREEDY) == 0) & (ranking.best < INF):
        best = ranking.best
        if (row.flags & UPPER_BOUNDS) != 0:
            # The draw weighed its candidates against the first-ranked token, not against the upper bound.
            best = key_value(find_cutoff(ranking, floor, tl.full((), 1, tl.int64), BY_WEIGHT=False))
        floor = kept_floor(Ranking(row, ranking.chunk_bests, best, ranking.scale), filters, drawn)
    return floor


@triton.jit
def write_words(words: tl.tensor, ranking: Ranking, floor: tl.tensor) -> None:
    """Write the word of every chunk that may hold a kept token."""
    row = ranking.row
    tl.debug_barrier()
    length, start = list_chunks(ranking, floor, row.chunk_count, SKIPS_LOSING_TIES=True), 0
    while length > start:
        chunks = listed_chunks(row, start + tl.arange(0, CHUNKS_PER_ROUND), length)
        values, tokens = read_chunks(row, chunks[:, None], chunks[:, None] >= 0)
        bits = tl.where(make_key(values, tokens) >= floor, 1 << (tokens & 31), 0)
        tl.store(words + chunks, tl.sum(bits, 1), mask=chunks >= 0)
        start += CHUNKS_PER_ROUND


@triton.jit
def cleared_words(kept: Bitmask, program: Program) -> tl.tensor:
    """A pointer to the row's words of the result."""
    words, start = bitmask_of(kept, program).start, 0
    while start < kept.word_count:
        places = start + tl.arange(0, WORDS_CLEARED)
        tl.store(words + places, 0, mask=places < kept.word_count)
        start += WORDS_CLEARED
    return words


@triton.jit
def keep(
    kept: Bitmask,  # with a word stride of 1
    logits: Logits,  # From here to OVERLAPS, the arguments are those of `scan`.
    raw: Logits,
    bitmask: Bitmask,
    pending: Pending,
    scratch: Scratch,
    rows: Rows,
    slots: Slots,
    ALIGNED: tl.constexpr,
    SPECULATES: tl.constexpr,
    OVERLAPS: tl.constexpr,
    YIELDS: tl.constexpr,
) -> None:
    """The grid is (rows,)."""
    tl.static_assert(not SPECULATES)
    if OVERLAPS:
        gdc_wait()
    program = program_of_row(tl.program_id(0))
    words, slot_number = cleared_words(kept, program), slot_of(rows, slots, program)
    if slot_number >= 0:
        own_logits = logits_of(logits, program, slots.vocab_size, ALIGNED)
        own_bitmask = bitmask_of(bitmask, program)
        row = open_row(program, own_logits, own_bitmask, pending, scratch, slots, slot_number, True, False)
        length = output_length(row.slot)
        stream = noise_stream(row.slot, length, rows, program)
        forced, scale = forced_token(row, slots), as_float(tl.load(row.slot + SCALE))
        ranking = rank_row(row, slots, forced >= 0, scale, stream, length, YIELDS)[0]
        if forced >= 0:
            tl.debug_barrier()
            tl.store(words + (forced >> 5), 1 << (forced & 31))
        elif ranking.best > -INF:
            write_words(words, ranking, _find_floor(ranking, load_filters(row.slot), stream))
