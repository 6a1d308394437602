"""The kernel of `apply_penalties`, which writes the adjusted logits out."""

import triton
import triton.language as tl

from .adjust import read_chunks
from .arguments import Bitmask, Logits, Pending, Scratch, Slots
from .layout import CHUNK
from .numerics import INF
from .row import Program, bitmask_of, logits_of, open_row, slot_number_of

PROGRAM_CHUNKS = tl.constexpr(32)
PROGRAM_TOKENS = tl.constexpr(PROGRAM_CHUNKS.value * CHUNK.value)


@triton.jit
def write_adjusted(
    adjusted: Logits,  # float32, with a column stride of 1
    logits: Logits,
    bitmask: Bitmask,
    pending: Pending,  # Nothing is pending, and no scratch space is used, but every `Row` has both.
    scratch: Scratch,
    slots: Slots,
    ALIGNED: tl.constexpr,
) -> None:
    """The grid has one axis, with a program for every PROGRAM_TOKENS tokens of every row."""
    programs_per_row = (slots.vocab_size + PROGRAM_TOKENS - 1) // PROGRAM_TOKENS
    row_number = (tl.program_id(0) // programs_per_row).to(tl.int64)
    program = Program(row_number, row_number, 0, 0)
    chunks = (tl.program_id(0) % programs_per_row * PROGRAM_CHUNKS + tl.arange(0, PROGRAM_CHUNKS))[:, None]
    tokens = chunks * CHUNK + tl.arange(0, CHUNK)[None, :]
    values = tl.full((PROGRAM_CHUNKS, CHUNK), -INF, tl.float32)
    slot_number = slot_number_of(slots, row_number)
    if slot_number >= 0:
        own_logits = logits_of(logits, program, slots.vocab_size, ALIGNED)
        own_bitmask = bitmask_of(bitmask, program)
        row = open_row(program, own_logits, own_bitmask, pending, scratch, slots, slot_number, True, False)
        values, tokens = read_chunks(row, chunks, chunks < slots.chunk_count)
    target = logits_of(adjusted, program, slots.vocab_size, ALIGNED)
    tl.store(target.start + tokens, values, mask=tokens < target.length)
