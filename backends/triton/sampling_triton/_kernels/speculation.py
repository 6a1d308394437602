"""What pending tokens do to a row's bans, and how `verify` accepts a row's drafts (section 8).

`verify` draws all of a row's positions at once, each as if the drafts before it had been appended. Up to the
first draw that differs from its draft, that is just what decoding one token at a time would have seen. So
those draws are emitted, and the later ones are thrown away.
"""

import triton
import triton.language as tl

from .history import (
    bad_word_places,
    length_with_pending,
    output_length,
    read_tail,
    record_tokens,
    update_moving_bans,
    write_moving_bans,
)
from .layout import (
    ALLOWED,
    BLOCK_CHUNKS,
    CHUNK,
    MOVING_BANS,
    NAN,
    OUTPUT_LENGTH,
    POSITION_STATUS,
    POSITIONS_DRAWN,
    TAIL_LENGTH,
)
from .logprobs import Report, clear_report, report_at
from .row import PAST_L1, Row, pending_token, slot_array


@triton.jit
def apply_pending_bans(row: Row, first_chunk: tl.tensor) -> None:
    """Fill one block of this position's PENDING_ALLOWED. The slot's own bans are shared by all positions."""
    if (row.flags & MOVING_BANS) != 0:
        chunks = first_chunk + tl.arange(0, BLOCK_CHUNKS)
        tl.store(row.allowed + chunks, tl.load(slot_array(row, ALLOWED) + chunks))
        places = bad_word_places(length_with_pending(row))
        ending, length, place = read_tail(row.slot, places), output_length(row.slot), 0
        while place < row.pending.length:
            token = pending_token(row, place)
            ending = tl.where((places == length) & (token >= 0), token, ending)
            length += (token >= 0).to(tl.int32)
            place += 1
        tl.debug_barrier()
        first_token, end_token = first_chunk * CHUNK, (first_chunk + BLOCK_CHUNKS) * CHUNK
        write_moving_bans(row.slot, row.allowed, first_token, end_token, length, ending)
        tl.debug_barrier()


@triton.jit
def finishes_last(first_scratch: tl.tensor, positions: tl.tensor) -> tl.tensor:
    """True in just one of a row's programs, which can then read what the others stored before this call."""
    tl.debug_barrier()
    return tl.atomic_add(first_scratch + POSITIONS_DRAWN, 1) == positions - 1


@triton.jit
def _read_draws(
    tokens: tl.tensor, first_scratch: tl.tensor, scratch_size: tl.tensor, places: tl.tensor, mask: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """The tokens and the statuses that other programs have stored for these positions."""
    statuses = first_scratch + places.to(tl.int64) * scratch_size + POSITION_STATUS
    drawn = tl.load(tokens + places, mask=mask, other=0, cache_modifier=PAST_L1)
    return drawn, tl.load(statuses, mask=mask, other=0, cache_modifier=PAST_L1)


@triton.jit
def accept_drafts(
    row: Row,
    first_scratch: tl.tensor,  # the scratch space of the row's first position
    scratch_size: tl.tensor,
    positions: tl.tensor,
    tokens: tl.tensor,  # a pointer to the first position's token
    first_report: Report,
    has_logprobs: tl.tensor,
) -> tuple[tl.tensor, tl.tensor]:
    """Append the tokens that are emitted, and blank the rest. Returns the row's status and their number."""
    length, last, status, start = output_length(row.slot), positions - 1, 0, 0
    while start <= last:
        places = start + tl.arange(0, TAIL_LENGTH)
        drawn, statuses = _read_draws(tokens, first_scratch, scratch_size, places, places <= last)
        drafts = tl.load(row.pending.start + places * row.pending.stride, mask=places < last, other=0)
        # The last position that counts is the first one that is empty or differs from its draft.
        ends = (statuses > NAN) | (drawn != drafts.to(tl.int64))
        last = tl.min(tl.where(ends, tl.minimum(places, last), last))
        status = tl.maximum(status, tl.max(tl.where(places <= last, statuses, 0)))
        record_tokens(
            row.slot,
            row.chunk_count,
            drawn.to(tl.int32),
            length + places,
            (places <= last) & (statuses <= NAN),
        )
        tl.debug_barrier()
        start += TAIL_LENGTH
    emitted = last + (status <= NAN).to(tl.int32)
    place = emitted
    while place < positions:
        tl.store(tokens + place, -1)
        if has_logprobs:
            clear_report(report_at(first_report, place))
        place += 1
    tl.store(row.slot + OUTPUT_LENGTH, length + emitted)
    update_moving_bans(row.slot, row.chunk_count, length + emitted)
    return status, emitted
