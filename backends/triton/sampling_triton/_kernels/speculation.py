"""What pending tokens do to a row's bans, and how `verify` ends a row's run (specification, section 8)."""

import triton
import triton.language as tl

from sampling_core import Status

from .history import (
    move_bans,
    output_length,
    pending_length,
    read_tail,
    recent_places,
    record,
    set_moving_bans,
)
from .layout import ALLOWED, BLOCK_CHUNKS, CHUNK, FINISHED, MOVING_BANS, OUTPUT_LENGTH, TAIL_LENGTH, VERDICT
from .logprobs import Report, clear_report, report_at
from .row import Row, array, pending_token

NAN = tl.constexpr(int(Status.NAN))


@triton.jit
def apply_pending_bans(row: Row, first: tl.tensor) -> None:
    """Fill this block of the row's own copy of the bans. The slot's are shared by all positions."""
    if (row.flags & MOVING_BANS) != 0:
        block = first + tl.arange(0, BLOCK_CHUNKS)
        tl.store(row.allowed + block, tl.load(array(row, ALLOWED) + block))
        places = recent_places(pending_length(row))
        ending, length, place = read_tail(row.slot, places), output_length(row.slot), 0
        while place < row.pending.length:
            token = pending_token(row, place)
            ending = tl.where((places == length) & (token >= 0), token, ending)
            length += (token >= 0).to(tl.int32)
            place += 1
        tl.debug_barrier()
        set_moving_bans(row.slot, row.allowed, first * CHUNK, (first + BLOCK_CHUNKS) * CHUNK, length, ending)
        tl.debug_barrier()


@triton.jit
def finishes_last(first_scratch: tl.tensor, positions: tl.tensor) -> tl.tensor:
    """True in one of a row's programs, which can then read what the others stored before this call."""
    tl.debug_barrier()
    return tl.atomic_add(first_scratch + FINISHED, 1) == positions - 1


@triton.jit
def _read_draws(
    tokens: tl.tensor, first_scratch: tl.tensor, scratch_size: tl.tensor, places: tl.tensor, mask: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    verdicts = first_scratch + places.to(tl.int64) * scratch_size + VERDICT
    drawn = tl.load(tokens + places, mask=mask, other=0, cache_modifier=".cg")
    return drawn, tl.load(verdicts, mask=mask, other=0, cache_modifier=".cg")


@triton.jit
def end_run(
    row: Row,
    first_scratch: tl.tensor,
    scratch_size: tl.tensor,
    positions: tl.tensor,
    tokens: tl.tensor,  # the row's first
    report: Report,  # likewise
    reports: tl.tensor,
) -> tuple[tl.tensor, tl.tensor]:
    """Append the tokens that are emitted, and blank the rest. Returns the status, and how many they are."""
    length, last, status, start = output_length(row.slot), positions - 1, 0, 0
    while start <= last:
        # No more than the ring holds, so that no two of them share a place in it.
        places = start + tl.arange(0, TAIL_LENGTH)
        drawn, verdicts = _read_draws(tokens, first_scratch, scratch_size, places, places <= last)
        drafts = tl.load(row.pending.start + places * row.pending.stride, mask=places < last, other=0)
        last = tl.min(
            tl.where((verdicts > NAN) | (drawn != drafts.to(tl.int64)), tl.minimum(places, last), last)
        )
        status = tl.maximum(status, tl.max(tl.where(places <= last, verdicts, 0)))
        record(row.slot, row.pitch, drawn.to(tl.int32), length + places, (places <= last) & (verdicts <= NAN))
        tl.debug_barrier()
        start += TAIL_LENGTH
    emitted = last + (status <= NAN).to(tl.int32)
    place = emitted
    while place < positions:
        tl.store(tokens + place, -1)
        if reports:
            clear_report(report_at(report, place))
        place += 1
    tl.store(row.slot + OUTPUT_LENGTH, length + emitted)
    move_bans(row.slot, row.pitch, length + emitted)
    return status, emitted
