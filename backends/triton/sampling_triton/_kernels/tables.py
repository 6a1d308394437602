"""A *table* holds a value for each of the few tokens that a bitset marks. Biases and losses are kept so.

The values of a span lie together, in the order of their tokens. The table begins with a word for each span,
which says where among the values they start.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from .layout import HAS_BIAS, LOSS_STARTS, REPEATED, SPAN
from .numerics import count_bits, load_words
from .row import Row, past_counts, scratch_array, slot_array


class Table(NamedTuple):
    bitset: tl.tensor
    starts: tl.tensor
    contents: tl.tensor  # the values. Triton keeps the name `values` for itself.


@triton.jit
def biases_of(row: Row) -> Table:
    starts = past_counts(row)
    if row.logits.first.dtype != tl.int1:
        starts += row.chunk_count
    return Table(slot_array(row, HAS_BIAS), starts, starts + row.chunk_count // SPAN)


@triton.jit
def losses_of(row: Row) -> Table:
    starts = scratch_array(row, LOSS_STARTS)
    return Table(scratch_array(row, REPEATED), starts, starts + row.chunk_count // SPAN)


@triton.jit
def find_values(
    table: Table,
    chunks: tl.tensor,
    lanes: tl.tensor,
    words: tl.tensor,  # the chunks' words of the bitset
    mask: tl.tensor,  # shaped as `chunks`
    CACHE: tl.constexpr,
) -> tl.tensor:
    """Pointers to these tokens' values. Each bit before a token's own in its span puts it one further on."""
    places = load_words(table.starts + chunks // SPAN, mask, 0, CACHE)
    for back in range(1, SPAN):
        in_span = mask & ((chunks & (SPAN - 1)) >= back)
        places += count_bits(load_words(table.bitset + chunks - back, in_span, 0, CACHE))
    return table.contents + (places + count_bits(words & ~(-1 << lanes)))
