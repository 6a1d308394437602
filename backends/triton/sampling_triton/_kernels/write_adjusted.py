"""The kernels of `apply_penalties`, which write the adjusted logits out. They run in this order."""

import triton
import triton.language as tl

from .adjust import read_chunks, read_tokens
from .arguments import Bitmask, Logits, Pending, Rows, Scratch, Slots
from .bans import load_stop_ids
from .batch import Program, program_of_row, slot_of
from .layout import CHUNK, REPEATS
from .numerics import INF
from .recent import output_length, recent_of_row
from .repeats import write_losses
from .rescan import allow_stop_ids, bans_stop_ids
from .row import Row, bitmask_of, holds, load_logits, logits_of, open_row, scanned_chunks, with_own_bans
from .thinking import forced_token, stored_forced_token

PROGRAM_CHUNKS = tl.constexpr(32)
PROGRAM_TOKENS = tl.constexpr(PROGRAM_CHUNKS.value * CHUNK.value)
# A row is searched for a token that is left this many tokens at a time.
SEARCHED_TOKENS = tl.constexpr(8192)


@triton.jit
def _open(
    program: Program,
    logits: Logits,
    bitmask: Bitmask,
    pending: Pending,
    scratch: Scratch,
    slots: Slots,
    slot_number: tl.tensor,
    ALIGNED: tl.constexpr,
) -> Row:
    own_logits, own_bitmask = (
        logits_of(logits, program, slots.vocab_size, ALIGNED),
        bitmask_of(bitmask, program),
    )
    return open_row(program, own_logits, own_bitmask, pending, scratch, slots, slot_number, True, False)


@triton.jit
def write_from_history(
    adjusted: Logits,  # float32, with a column stride of 1. All three kernels take the same arguments.
    logits: Logits,
    bitmask: Bitmask,
    pending: Pending,  # Nothing is pending, but every `Row` has this.
    scratch: Scratch,
    rows: Rows,
    slots: Slots,
    ALIGNED: tl.constexpr,
) -> None:
    """Leave each row's losses and its forced token in its scratch space. The grid is (rows,)."""
    program = program_of_row(tl.program_id(0))
    slot_number = slot_of(rows, slots, program)
    if slot_number >= 0:
        row = _open(program, logits, bitmask, pending, scratch, slots, slot_number, ALIGNED)
        if (row.flags & REPEATS) != 0:
            first_chunk, end_chunk = scanned_chunks(row)
            write_losses(row, recent_of_row(row, slots), first_chunk, end_chunk)
        forced_token(row, slots)


@triton.jit
def write_adjusted(
    adjusted: Logits,
    logits: Logits,
    bitmask: Bitmask,
    pending: Pending,
    scratch: Scratch,
    rows: Rows,
    slots: Slots,
    ALIGNED: tl.constexpr,
) -> None:
    """The grid has one axis, with a program for every PROGRAM_TOKENS tokens of every row."""
    programs_per_row = (slots.vocab_size + PROGRAM_TOKENS - 1) // PROGRAM_TOKENS
    program = program_of_row(tl.program_id(0) // programs_per_row)
    chunks = (tl.program_id(0) % programs_per_row * PROGRAM_CHUNKS + tl.arange(0, PROGRAM_CHUNKS))[:, None]
    tokens = chunks * CHUNK + tl.arange(0, CHUNK)[None, :]
    values = tl.full((PROGRAM_CHUNKS, CHUNK), -INF, tl.float32)
    slot_number = slot_of(rows, slots, program)
    if slot_number >= 0:
        row = _open(program, logits, bitmask, pending, scratch, slots, slot_number, ALIGNED)
        forced = stored_forced_token(row)
        if forced >= 0:
            values = tl.where(tokens == forced, 0.0, values)
        else:
            values = read_chunks(row, chunks, chunks < slots.chunk_count)[0]
    target = logits_of(adjusted, program, slots.vocab_size, ALIGNED)
    tl.store(target.start + tokens, values, mask=holds(target, tokens))


@triton.jit
def write_stop_ids(
    adjusted: Logits,
    logits: Logits,
    bitmask: Bitmask,
    pending: Pending,
    scratch: Scratch,
    rows: Rows,
    slots: Slots,
    ALIGNED: tl.constexpr,
) -> None:
    """Give the stop ids back to each row that has nothing else left (2.9). The grid is (rows,)."""
    program = program_of_row(tl.program_id(0))
    slot_number = slot_of(rows, slots, program)
    if slot_number >= 0:
        row = _open(program, logits, bitmask, pending, scratch, slots, slot_number, ALIGNED)
        target = logits_of(adjusted, program, slots.vocab_size, ALIGNED)
        lifts, start = bans_stop_ids(row, output_length(row.slot)), 0
        while lifts & (start < slots.vocab_size):
            lifts = tl.max(load_logits(target, start + tl.arange(0, SEARCHED_TOKENS), True)) == -INF
            start += SEARCHED_TOKENS
        if lifts:
            lifted = with_own_bans(row, lifts)
            allow_stop_ids(lifted, slots)
            ids = load_stop_ids(row.slot)
            tl.store(
                target.start + ids,
                read_tokens(lifted, ids >> 5, ids & 31, ids >= 0),
                mask=(ids >= 0) & holds(target, ids),
            )
