"""Reads a request's latest tokens, of prompt and output alike.

The slot keeps them in a ring, and a call's pending tokens follow them. A token's *distance* is how far back
it lies: 1 for the last. A finish reads some of them while the scan still runs, so such loads go
PAST_L1.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from .arguments import Slots
from .batch import PAST_L1
from .layout import CANDIDATES, MAX_PACKED, OUTPUT_LENGTH, PROMPT_LENGTH, RING_HEAD
from .numerics import as_mask, count
from .row import Row, Strided

# One warp counts this many pending tokens at a time, and needs no barrier for it.
PENDING_COUNTED = tl.constexpr(32)


class End(NamedTuple):
    """Where a slot's history ends."""

    output_length: tl.tensor
    head: tl.tensor


class Recent(NamedTuple):
    ring: tl.tensor
    ring_size: tl.tensor
    head: tl.tensor
    pending: Strided
    vocab_size: tl.tensor
    output_length: tl.tensor  # These two count the pending tokens too.
    length: tl.tensor


@triton.jit
def output_length(slot: tl.tensor) -> tl.tensor:
    return tl.load(slot + OUTPUT_LENGTH, cache_modifier=PAST_L1)


@triton.jit
def load_end(slot: tl.tensor) -> End:
    return End(output_length(slot), tl.load(slot + RING_HEAD, cache_modifier=PAST_L1))


@triton.jit
def ring_of(slot: tl.tensor, slots: Slots) -> tl.tensor:
    return slot + (slots.slot_size - slots.ring_size)


@triton.jit
def wrap_down(places: tl.tensor, ring_size: tl.tensor) -> tl.tensor:
    """The ring's places for numbers that are less than one turn below them."""
    return tl.where(places < 0, places + ring_size, places)


@triton.jit
def _load_pending(pending: Strided, vocab_size: tl.tensor, places: tl.tensor, mask: tl.tensor) -> tl.tensor:
    """-1 where `mask` is off, and for an id outside the vocabulary."""
    given = tl.load(pending.start + places * pending.stride, mask=mask, other=0, cache_modifier=PAST_L1)
    given = given.to(tl.int64)
    return tl.where(mask & (given >= 0) & (given < vocab_size), given, -1).to(tl.int32)


@triton.jit
def count_pending(row: Row) -> tl.tensor:
    """Ids outside the vocabulary append nothing (7.2), so they are not counted."""
    found, start, length = tl.zeros((), tl.int32), 0, row.pending.length
    # Triton 3.6 cannot compile a loop over tensors that it knows never to run, but it drops such a branch.
    if length > 0:
        while length > start:
            places = start + tl.arange(0, PENDING_COUNTED)
            found += count(_load_pending(row.pending, row.logits.length, places, places < length) >= 0, 0)
            start += PENDING_COUNTED
    return found


@triton.jit
def _recent(slot: tl.tensor, slots: Slots, end: End, pending: Strided) -> Recent:
    outputs = end.output_length + pending.length
    length = tl.load(slot + PROMPT_LENGTH) + outputs
    return Recent(ring_of(slot, slots), slots.ring_size, end.head, pending, slots.vocab_size, outputs, length)


@triton.jit
def recent_of_slot(slot: tl.tensor, slots: Slots, end: End) -> Recent:
    """With nothing pending."""
    return _recent(slot, slots, end, Strided(slot, tl.zeros((), tl.int64), tl.zeros((), tl.int32)))


@triton.jit
def recent_of_row(row: Row, slots: Slots) -> Recent:
    """If some pending ids lie outside the vocabulary, the others are first packed into the scratch space.

    A longer run of drafts loses some that way, but no verification gets past such an id.
    """
    end, start, stride, length = load_end(row.slot), row.pending.start, row.pending.stride, row.pending.length
    stride = stride.to(tl.int64)
    if count_pending(row) < length:
        places = tl.arange(0, MAX_PACKED)
        tokens = _load_pending(row.pending, slots.vocab_size, places, places < length)
        start, stride = (row.scratch + CANDIDATES).to(start.dtype), tl.full((), 1, tl.int64)
        tl.store(start + tl.cumsum((tokens >= 0).to(tl.int32), 0) - 1, tokens, mask=tokens >= 0)
        length = count(tokens >= 0, 0)
        tl.debug_barrier()
    return _recent(row.slot, slots, end, Strided(start, stride, length))


@triton.jit
def tokens_back(
    recent: Recent, distances: tl.tensor, mask: tl.tensor, EARLY: tl.constexpr = False
) -> tl.tensor:
    """-1 where `mask` is off, before the history's start, and for a placeholder.

    No distance may reach further back than the ring does. EARLY loads it PAST_L1.
    """
    places = recent.pending.length - distances
    mask = mask & as_mask(distances <= recent.length)
    # The last test lets the compiler drop the second load where it knows that nothing is pending.
    in_ring, is_pending = (
        mask & as_mask(places < 0),
        mask & as_mask(places >= 0) & as_mask(recent.pending.length > 0),
    )
    pointers = recent.ring + wrap_down(recent.head + places, recent.ring_size)
    kept = tl.load(pointers, mask=in_ring, other=-1, cache_modifier=PAST_L1 if EARLY else "")
    return tl.maximum(kept, _load_pending(recent.pending, recent.vocab_size, places, is_pending))
