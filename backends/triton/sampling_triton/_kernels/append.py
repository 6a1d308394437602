"""The kernel of `accumulate_counts`, which appends tokens to the rows' outputs or takes them back (7.2)."""

import triton
import triton.language as tl

from .arguments import NewTokens, Rows, Slots
from .batch import program_of_row, slot_of
from .history import record_tokens, update_moving_bans
from .layout import ARRAYS, COUNTS, NAN, OUTPUT_LENGTH, TAIL_LENGTH


@triton.jit
def append(tokens: NewTokens, rows: Rows, slots: Slots) -> None:
    """The grid is (rows,)."""
    row = tl.program_id(0).to(tl.int64)
    slot_number = slot_of(rows, slots, program_of_row(row))
    if (slot_number >= 0) & (tl.load(tokens.statuses + row, mask=tokens.has_statuses != 0, other=0) <= NAN):
        slot = slots.start + slot_number.to(tl.int64) * slots.slot_size
        length = tl.load(slot + OUTPUT_LENGTH)
        start = 0
        while start < tokens.token_count:
            columns = start + tl.arange(0, TAIL_LENGTH)
            pointers = tokens.start + row * tokens.row_stride + columns.to(tl.int64) * tokens.token_stride
            given = tl.load(pointers, mask=columns < tokens.token_count)
            wide = given.to(tl.int64)
            valid = (columns < tokens.token_count) & (wide >= 0) & (wide < slots.vocab_size)
            ids = tl.where(valid, given.to(tl.int32), 0)
            ones = valid.to(tl.int32)
            if tokens.undo != 0:
                # SEEN keeps its bits, since a marked token with a count of zero is adjusted by nothing.
                tl.atomic_add(slot + ARRAYS + slots.chunk_count * COUNTS + ids, -2, mask=valid, sem="relaxed")
                length -= tl.sum(ones)
            else:
                record_tokens(slot, slots.chunk_count, ids, length + tl.cumsum(ones, 0) - 1, valid)
                length += tl.sum(ones)
            tl.debug_barrier()
            start += TAIL_LENGTH
        tl.store(slot + OUTPUT_LENGTH, length)
        update_moving_bans(slot, slots.chunk_count, length)
