"""How a program of `scan` or of `finish` finds its row among their common arguments."""

import triton
import triton.language as tl

from .layout import PIECE
from .row import Run

# Each specialisation is a compilation of its own. ALIGNED stands for all that these could tell.
UNSPECIALISED_INPUTS = [
    *("row_stride", "position_stride", "column_stride", "raw_row_stride", "raw_column_stride"),
    *("grammar", "grammar_row_stride", "grammar_position_stride", "grammar_stride", "grammar_words"),
    *("pending", "pending_row_stride", "pending_stride", "pending_count", "positions"),
    *("vocab_size", "max_rows"),
    "scratch",  # Its loads then stay narrow unless told otherwise, as `read_segment` needs.
]


@triton.jit
def locate(
    positions: tl.tensor, pending_count: tl.tensor, SPECULATES: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """This program's place among all rows' positions, its row, its position and its pending tokens."""
    place = tl.program_id(0)
    if SPECULATES:
        index, position = place // positions, place % positions
        pending_count -= positions - 1 - position
    else:
        index, position, pending_count = place, 0, 0
    return place.to(tl.int64), index.to(tl.int64), position, pending_count


@triton.jit
def logits_at(
    logits: tl.tensor,
    offset: tl.tensor,
    column_stride: tl.tensor,
    vocab_size: tl.tensor,
    ALIGNED: tl.constexpr,
) -> Run:
    if ALIGNED:
        # The same numbers, in a form from which the compiler can tell that wide loads are safe.
        offset, vocab_size = offset // PIECE * PIECE, vocab_size // PIECE * PIECE
    stride = tl.full((), 1, tl.int1) if column_stride is None else column_stride.to(tl.int64)
    return Run(logits + offset, stride, vocab_size)
