"""The kernel that writes `probs_out` for `propose`, from the distribution that `finish` has stored."""

import triton
import triton.language as tl

from .adjust import read_chunks
from .arguments import Bitmask, Logits, Pending, Rows, Scratch, Slots
from .batch import locate, slot_of
from .distribution import kept_weights, load_distribution
from .layout import CHUNK, SCALE
from .numerics import as_float
from .row import bitmask_of, logits_of, open_row
from .thinking import stored_forced_token
from .write_adjusted import PROGRAM_CHUNKS


@triton.jit
def write_probs(
    probs: Logits,
    logits: Logits,  # From here on, the arguments are those of `scan`.
    raw: Logits,
    bitmask: Bitmask,
    pending: Pending,
    scratch: Scratch,
    rows: Rows,
    slots: Slots,
    ALIGNED: tl.constexpr,
    SPECULATES: tl.constexpr,
    OVERLAPS: tl.constexpr,
) -> None:
    """The grid is (rows, as many programs as it takes to cover a row with PROGRAM_CHUNKS each)."""
    tl.static_assert(SPECULATES)  # So the row reads its own bans, which 2.9 may have lifted.
    program = locate(pending, SPECULATES)
    chunks = (tl.program_id(1) * PROGRAM_CHUNKS + tl.arange(0, PROGRAM_CHUNKS))[:, None]
    tokens = chunks * CHUNK + tl.arange(0, CHUNK)[None, :]
    shares = tl.zeros((PROGRAM_CHUNKS, CHUNK), tl.float32)
    slot_number = slot_of(rows, slots, program)
    if slot_number >= 0:
        own_logits = logits_of(logits, program, slots.vocab_size, ALIGNED)
        own_bitmask = bitmask_of(bitmask, program)
        ADJUSTS: tl.constexpr = raw.start is None
        row = open_row(program, own_logits, own_bitmask, pending, scratch, slots, slot_number, ADJUSTS, True)
        forced = stored_forced_token(row)
        if forced >= 0:
            shares = tl.where(tokens == forced, 1.0, 0.0)
        else:
            p, values = load_distribution(row), read_chunks(row, chunks, chunks < slots.chunk_count)[0]
            shares = tl.div_rn(kept_weights(p, as_float(tl.load(row.slot + SCALE)), values, tokens), p.total)
    target = logits_of(probs, program, slots.vocab_size, ALIGNED)
    columns = tokens if probs.column_stride is None else tokens * target.stride
    tl.store(target.start + columns, shares, mask=tokens < target.length)
