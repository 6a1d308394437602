"""How `verify` and `verify_packed` accept a row's drafts (section 8).

`verify` draws all of a row's positions at once, each as if the drafts before it had been appended. Up to the
first draw that differs from its draft, that is just what decoding one token at a time would have seen. So
those draws are emitted, and the later ones are thrown away.
"""

import triton
import triton.language as tl

from .arguments import Outputs, Slots
from .bans import update_moving_bans
from .batch import PAST_L1, Program
from .history import MAX_APPENDED, append_tokens
from .layout import NAN, POSITION_REJECTED, POSITION_STATUS, POSITIONS_DRAWN
from .logprobs import clear_report, report_of
from .recent import End
from .row import Row


@triton.jit
def _finishes_last(first_scratch: tl.tensor, positions: tl.tensor) -> tl.tensor:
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
def _append_emitted(
    row: Row,
    slots: Slots,
    end: End,
    first_scratch: tl.tensor,  # the scratch space of the row's first position
    scratch_size: tl.tensor,
    positions: tl.tensor,
    tokens: tl.tensor,  # a pointer to the first position's token
    JUDGES_DRAFTS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Returns the row's status, and the number of tokens that it emits."""
    last, status, start = positions - 1, 0, 0
    while start <= last:
        places = start + tl.arange(0, MAX_APPENDED)
        drawn, statuses = _read_draws(tokens, first_scratch, scratch_size, places, places <= last)
        drafts = tl.load(row.pending.start + places * row.pending.stride, mask=places < last, other=0)
        # The last position that counts is the first one that is empty or differs from its draft.
        ends = (statuses > NAN) | (drawn != drafts.to(tl.int64))
        if JUDGES_DRAFTS:
            rejections = first_scratch + places.to(tl.int64) * scratch_size + POSITION_REJECTED
            ends |= tl.load(rejections, mask=places < last, other=0, cache_modifier=PAST_L1) != 0
        last = tl.min(tl.where(ends, tl.minimum(places, last), last))
        status = tl.maximum(status, tl.max(tl.where(places <= last, statuses, 0)))
        emits = (places <= last) & (statuses <= NAN)
        count = tl.minimum(last + (status <= NAN).to(tl.int32) - start, MAX_APPENDED)
        end = append_tokens(row.slot, slots, end, drawn.to(tl.int32), places - start, emits, count)
        start += MAX_APPENDED
    update_moving_bans(row.slot, slots, row.flags, end)
    return status, last + (status <= NAN).to(tl.int32)


@triton.jit
def accept_drafts(
    outputs: Outputs,
    row: Row,
    slots: Slots,
    end: End,  # without the drafts
    program: Program,
    scratch_size: tl.tensor,
    status: tl.tensor,  # of this position, whose token is stored already
    has_logprobs: tl.tensor,
    is_packed: tl.tensor,
    JUDGES_DRAFTS: tl.constexpr,  # Whether 8.2 applies. POSITION_REJECTED is then stored already.
) -> None:
    """Every position calls this. The last one to do so appends what is emitted, and blanks the rest."""
    tl.store(row.scratch + POSITION_STATUS, status)
    tl.store(outputs.reached + program.number, program.source_row + program.position, mask=is_packed)
    first, first_scratch = (
        program.number - program.position,
        row.scratch - program.position.to(tl.int64) * scratch_size,
    )
    if _finishes_last(first_scratch, program.positions):
        tokens = outputs.tokens + first
        row_status, emitted = _append_emitted(
            row, slots, end, first_scratch, scratch_size, program.positions, tokens, JUDGES_DRAFTS
        )
        tl.store(outputs.statuses + program.row, row_status)
        tl.store(outputs.lengths + program.row, emitted)
        place = emitted
        while place < program.positions:
            tl.store(tokens + place, -1)
            tl.store(outputs.reached + first + place, -1, mask=is_packed)
            if has_logprobs:
                clear_report(report_of(outputs, first + place))
            place += 1
