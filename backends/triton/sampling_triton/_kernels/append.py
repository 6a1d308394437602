"""The kernel of `accumulate_counts`, which appends tokens to the rows' outputs or takes them back (7.2)."""

import triton
import triton.language as tl

from .arguments import NewTokens, Rows, Slots
from .bans import update_moving_bans
from .batch import program_of_row, slot_at, slot_of
from .history import MAX_APPENDED, append_tokens, find_counts, store_end
from .layout import FLAGS, NAN, ONE_IN_OUTPUT, THOUGHT_START, THOUGHT_START_BEFORE
from .recent import End, load_end, wrap_down


@triton.jit
def _take_back(slot: tl.tensor, slots: Slots, end: End, ids: tl.tensor, mask: tl.tensor) -> End:
    """SEEN keeps its bits, since a marked token with a count of zero is adjusted by nothing."""
    counts, is_counted = find_counts(slot, slots, ids, mask)
    tl.atomic_add(counts, -ONE_IN_OUTPUT, mask=is_counted, sem="relaxed")
    count = tl.sum(mask.to(tl.int32))
    end = End(end.output_length - count, wrap_down(end.head - count, slots.ring_size))
    tl.debug_barrier()
    store_end(slot, end)
    return end


@triton.jit
def append(tokens: NewTokens, rows: Rows, slots: Slots) -> None:
    """The grid is (rows,)."""
    row = tl.program_id(0).to(tl.int64)
    slot_number = slot_of(rows, slots, program_of_row(row))
    if (slot_number >= 0) & (tl.load(tokens.statuses + row, mask=tokens.has_statuses != 0, other=0) <= NAN):
        slot = slot_at(slots, slot_number)
        if tokens.undo != 0:
            tl.store(slot + THOUGHT_START, tl.load(slot + THOUGHT_START_BEFORE))
        else:
            tl.store(slot + THOUGHT_START_BEFORE, tl.load(slot + THOUGHT_START))
        end, start = load_end(slot), 0
        while start < tokens.token_count:
            columns = start + tl.arange(0, MAX_APPENDED)
            pointers = tokens.start + row * tokens.row_stride + columns.to(tl.int64) * tokens.token_stride
            given = tl.load(pointers, mask=columns < tokens.token_count)
            wide = given.to(tl.int64)
            valid = (columns < tokens.token_count) & (wide >= 0) & (wide < slots.vocab_size)
            ids, ones = tl.where(valid, given.to(tl.int32), 0), valid.to(tl.int32)
            if tokens.undo != 0:
                end = _take_back(slot, slots, end, ids, valid)
            else:
                end = append_tokens(slot, slots, end, ids, tl.cumsum(ones, 0) - 1, valid, tl.sum(ones))
            start += MAX_APPENDED
        update_moving_bans(slot, slots, tl.load(slot + FLAGS), end)
