"""Extends a request's output (7.2). Whoever does so calls `update_moving_bans` afterwards."""

import triton
import triton.language as tl

from .arguments import Slots
from .layout import ARRAYS, CHUNK, COUNTS, ONE_IN_OUTPUT, OUTPUT_LENGTH, RING_HEAD, SEEN
from .numerics import as_mask
from .recent import End, ring_of, wrap_down
from .thinking import update_thought_start

# One call appends at most this many tokens. The ring has that much to spare, so none that is needed is lost.
MAX_APPENDED = tl.constexpr(128)


@triton.jit
def store_end(slot: tl.tensor, end: End) -> None:
    tl.store(slot + OUTPUT_LENGTH, end.output_length)
    tl.store(slot + RING_HEAD, end.head)


@triton.jit
def find_counts(
    slot: tl.tensor, slots: Slots, tokens: tl.tensor, mask: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """Pointers to these tokens' words of COUNTS, and `mask` without the tokens of other shards."""
    is_counted = as_mask(tokens >= slots.first_counted) & as_mask(tokens < slots.end_counted)
    pointers = slot + ARRAYS + slots.chunk_count * COUNTS + (tokens - slots.first_counted)
    return pointers, is_counted if mask is None else is_counted & mask


@triton.jit
def append_tokens(
    slot: tl.tensor,
    slots: Slots,
    end: End,
    tokens: tl.tensor,
    places: tl.tensor,  # where each token goes, counted from `end`
    mask: tl.tensor,  # None for a single token
    count: tl.tensor,
) -> End:
    # Other threads may still be reading what this changes.
    tl.debug_barrier()
    counts, is_counted = find_counts(slot, slots, tokens, mask)
    seen = slot + ARRAYS + slots.chunk_count * SEEN
    tl.atomic_add(counts, ONE_IN_OUTPUT, mask=is_counted, sem="relaxed")
    tl.atomic_or(seen + tokens // CHUNK, 1 << tokens % CHUNK, mask=is_counted, sem="relaxed")
    size = slots.ring_size
    tl.store(ring_of(slot, slots) + wrap_down(end.head + places - size, size), tokens, mask=mask)
    end = End(end.output_length + count, wrap_down(end.head + count - size, size))
    store_end(slot, end)
    if slots.last_of_start >= 0:
        may_end_marker = (tokens == slots.last_of_start) | (tokens == slots.last_of_end)
        if mask is not None:
            may_end_marker = tl.max((may_end_marker & mask).to(tl.int32)) != 0
        if may_end_marker:
            update_thought_start(slot, slots, end, count)
    return end
