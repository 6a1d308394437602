"""How a program finds its row, its slot and its position.

The host has not read the caller's `rows` and `offsets`, so no address is made from them before it is checked.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from .arguments import Drafted, Pending, Rows, Scored, Slots
from .layout import ADMITTED, FLAGS
from .numerics import as_float, as_mask, prefetch, step_towards

# A launch that starts while an earlier one still runs could find a stale value in its multiprocessor's L1
# cache. What an earlier launch may have written is therefore loaded with this modifier.
PAST_L1 = tl.constexpr(".cg")
# This many earlier rows are searched for a row's slot at a time.
ROWS_SEARCHED = tl.constexpr(256)


class Program(NamedTuple):
    """What one program of a launch works on."""

    number: tl.tensor  # row * positions + position
    row: tl.tensor
    source_row: (
        tl.tensor
    )  # where the row starts in the logits. Only `verify_packed` makes it other than `row`.
    position: tl.tensor
    positions: tl.tensor  # how many the row has. A program at a later one has no logits.
    first_pending: tl.tensor  # where the row's pending tokens start. It is 0 outside `verify_packed`.
    pending_count: tl.tensor  # how many of them come before this position


@triton.jit
def load_integers(start: tl.tensor, places: tl.tensor, words: tl.tensor, mask: tl.tensor) -> tl.tensor:
    """Elements of a `Words` tensor as int32. They are negative where `mask` is off, or if they do not fit.

    `places` counts words, and `words` is how many an element has.
    """
    pointers = start.to(tl.pointer_type(tl.int32)) + places
    low = tl.load(pointers, mask=mask, other=-1)
    high = tl.load(pointers + 1, mask=mask & as_mask(words == 2), other=0)
    return tl.where(high == 0, low, -1)


@triton.jit
def load_temperature(group: Scored | Drafted, entry: tl.tensor) -> tl.tensor:
    """An entry's temperature, where a call takes one number or a tensor."""
    is_own = as_mask(group.temperature_bits == 0)
    own = tl.load(group.temperatures + entry * group.temperature_stride, mask=is_own, other=1.0)
    return tl.where(is_own, own, as_float(group.temperature_bits.to(tl.int32)))


@triton.jit
def program_of_row(row: tl.tensor) -> Program:
    """For a call in which a row has one position, and nothing is pending."""
    row, zero = row.to(tl.int64), tl.zeros((), tl.int32)
    return Program(row, row, row, zero, zero + 1, zero, zero)


@triton.jit
def locate(pending: Pending, SPECULATES: tl.constexpr) -> Program:
    """Find this program's work from the first axis of the grid."""
    number = tl.program_id(0)
    if SPECULATES:
        row, position = (number // pending.positions).to(tl.int64), number % pending.positions
        source_row, positions = row, pending.positions
        if pending.offset_words != 0:
            stride, words, wanted = pending.offset_stride, pending.offset_words, as_mask(row >= 0)
            first = load_integers(pending.offsets, row * stride, words, wanted)
            end = load_integers(pending.offsets, (row + 1) * stride, words, wanted)
            has_logits = (first >= 0) & (first < end) & (end <= pending.packed_rows)
            source_row = tl.where(has_logits, first, 0).to(tl.int64)
            positions = tl.where(has_logits, tl.minimum(end - first, positions), 0)
        pending_count = pending.token_count - (pending.positions - 1 - position)
        # No draft leads to a packed row's first position, so its drafts start one row after its logits.
        first_pending = tl.where(pending.offset_words != 0, 1, 0)
        program = Program(
            number.to(tl.int64), row, source_row, position, positions, first_pending, pending_count
        )
    else:
        program = program_of_row(number)
    return program


@triton.jit
def slot_at(slots: Slots, number: tl.tensor) -> tl.tensor:
    """A pointer to a slot's first word."""
    return slots.start + number.to(tl.int64) * slots.slot_size


@triton.jit
def _slot_entry(rows: Rows, row: tl.tensor) -> tl.tensor:
    return rows.slot_numbers.to(tl.pointer_type(tl.int32)) + row * rows.slot_stride


@triton.jit
def named_slot(rows: Rows, slots: Slots, program: Program) -> tl.tensor:
    """The slot that the low word of the row's entry names. It is -1 for none, or without logits.

    The row may still be idle. The scan does not ask, since it only reads the slot.
    """
    is_there = as_mask(program.row < rows.row_count) & as_mask(program.position < program.positions)
    number = tl.load(_slot_entry(rows, program.row), mask=is_there, other=-1)
    return tl.where(number.to(tl.uint32) < slots.slot_count.to(tl.uint32), number, -1)


@triton.jit
def prefetch_header(rows: Rows, slots: Slots, row: tl.tensor) -> None:
    """For a launch that must still wait. The row's entry may be stale, which only wastes the hint."""
    entry = _slot_entry(rows, row.to(tl.int64))
    number = tl.load(entry, mask=row < rows.row_count, other=0, cache_modifier=PAST_L1)
    prefetch(slot_at(slots, tl.minimum(tl.maximum(number, 0), slots.slot_count - 1)) + tl.arange(0, 32))


@triton.jit
def slot_of(rows: Rows, slots: Slots, program: Program) -> tl.tensor:
    """`named_slot`, but -1 too if the slot holds no request or an earlier row names it (4.5)."""
    number = named_slot(rows, slots, program)
    if (rows.is_unchecked != 0) & (number >= 0):
        flags = tl.load(slot_at(slots, number) + FLAGS)
        times_named, start = tl.zeros((ROWS_SEARCHED,), tl.int32), 0
        while program.row >= start:
            others = (start + tl.arange(0, ROWS_SEARCHED)).to(tl.int64)
            named = load_integers(
                rows.slot_numbers, others * rows.slot_stride, rows.slot_words, others <= program.row
            )
            # An earlier row counts double, so the sum is 1 only if this row alone names the slot.
            times_named += tl.where(named == number, tl.where(others == program.row, 1, 2), 0)
            start = step_towards(start, ROWS_SEARCHED, program.row.to(tl.int32) + 1)
        number = tl.where(((flags & ADMITTED) != 0) & (tl.sum(times_named) == 1), number, -1)
    return number


@triton.jit
def given_position(rows: Rows, program: Program) -> tl.tensor:
    """The low word of the caller's position (4.4), if the call has any."""
    place = program.source_row * rows.noise_row_stride + program.position * rows.noise_position_stride
    is_there = as_mask(rows.has_noise_positions != 0) & as_mask(program.position < program.positions)
    return tl.load(rows.noise_positions.to(tl.pointer_type(tl.int32)) + place, mask=is_there, other=0)
