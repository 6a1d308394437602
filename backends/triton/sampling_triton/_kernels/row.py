"""One row among a kernel's arguments, and how to load from it."""

from typing import NamedTuple

import triton
import triton.language as tl

from .arguments import Bitmask, Logits, Pending, Scratch, Slots
from .batch import PAST_L1, Program, slot_at
from .layout import (
    ADJUSTMENTS,
    ALLOWED,
    ARRAYS,
    BANS,
    BITMASK,
    BLOCK_CHUNKS,
    CHUNK,
    COUNTS,
    FLAGS,
    MOVING_BANS,
    OWN_ALLOWED,
    PIECE,
    PIECES,
    REPEATS,
    SCAN_WEIGHTS,
    SCRATCH_ARRAYS,
    UNFILTERED,
    UPPER_BOUNDS,
)
from .numerics import INF, INTERPRETED, load_words, prefetch


class Strided(NamedTuple):
    """Evenly spaced elements: one row of a bitmask or of pending tokens."""

    start: tl.tensor
    stride: tl.tensor
    length: tl.tensor


class Columns(NamedTuple):
    """One row of logits, or a shard of it. Tokens and chunks always go by their numbers in the whole row.

    A constant would not reach functions that are not inlined, so some facts are told by a member's type.
    """

    start: tl.tensor  # where token 0 is, or would be
    stride: tl.tensor  # The type int1 says that it is 1.
    length: tl.tensor  # of the vocabulary
    first: tl.tensor  # the first token that is there. The type int1 says that all are.
    end: tl.tensor
    shift: tl.tensor  # how many logits `start` lies past a multiple of 16 bytes. The type int1 says ALIGNED.


class Row(NamedTuple):
    """One position of one row, with its request."""

    logits: Columns
    bitmask: Strided
    pending: Strided
    slot: tl.tensor  # a pointer to the slot's first word
    scratch: tl.tensor
    allowed: tl.tensor  # ALLOWED, or OWN_ALLOWED if this position's bans may differ from the slot's
    chunk_count: tl.tensor
    flags: tl.tensor


@triton.jit
def logits_of(logits: Logits, program: Program, vocab_size: tl.tensor, ALIGNED: tl.constexpr) -> Columns:
    """ALIGNED says that every row is made of whole pieces, and starts at a multiple of 16 bytes."""
    offset = program.source_row * logits.row_stride + program.position * logits.position_stride
    stride = tl.full((), 1, tl.int1) if logits.column_stride is None else logits.column_stride.to(tl.int64)
    if logits.first_token is None:
        first, end = tl.full((), 0, tl.int1), vocab_size
    else:
        first, end = logits.first_token.to(tl.int32), logits.end_token.to(tl.int32)
        offset -= first * stride.to(tl.int64)
        first = first // PIECE * PIECE if ALIGNED else first
    start = logits.start + offset
    if ALIGNED:
        # These are the same numbers, in a form from which the compiler can tell that wide loads are safe.
        start, end = tl.multiple_of(start, 16), end // PIECE * PIECE
        shift = tl.full((), 0, tl.int1)
    else:
        shift = (start.to(tl.int64) & 15).to(tl.int32) // (start.dtype.element_ty.primitive_bitwidth // 8)
    return Columns(start, stride, end if logits.first_token is None else vocab_size, first, end, shift)


@triton.jit
def holds(logits: Columns, tokens: tl.tensor) -> tl.tensor:
    """Whether these tokens, which are not negative, have a column."""
    is_held = tokens < logits.end
    if logits.first.dtype != tl.int1:
        is_held &= tokens >= logits.first
    return is_held


@triton.jit
def first_block(logits: Columns) -> tl.tensor:
    return logits.first.to(tl.int32) // (BLOCK_CHUNKS * CHUNK)


@triton.jit
def scanned_block(logits: Columns) -> tl.tensor:
    """The block of this program of a scan."""
    return first_block(logits) + tl.program_id(1)


@triton.jit
def scanned_chunks(row: Row) -> tuple[tl.tensor, tl.tensor]:
    """The first chunk and the end of the blocks that a scan summarises. Other summaries are rubbish."""
    end = row.chunk_count
    if row.logits.first.dtype != tl.int1:
        end = tl.cdiv(row.logits.end, BLOCK_CHUNKS * CHUNK) * BLOCK_CHUNKS
    return first_block(row.logits) * BLOCK_CHUNKS, end


@triton.jit
def is_scanned(row: Row, chunks: tl.tensor) -> tl.tensor:
    first, end = scanned_chunks(row)
    return (chunks >= first) & (chunks < end)


@triton.jit
def bitmask_of(bitmask: Bitmask, program: Program) -> Strided:
    offset = program.source_row * bitmask.row_stride + program.position * bitmask.position_stride
    return Strided(bitmask.start + offset, bitmask.word_stride, bitmask.word_count)


@triton.jit
def open_row(
    program: Program,
    logits: Columns,
    bitmask: Strided,
    pending: Pending,
    scratch: Scratch,
    slots: Slots,
    slot_number: tl.tensor,
    ADJUSTS: tl.constexpr,  # If not, the logits are adjusted already.
    SPECULATES: tl.constexpr,
    flags: tl.tensor = None,  # the slot's, if the caller has them already
) -> Row:
    first_pending = (
        pending.start + program.source_row * pending.row_stride + program.first_pending * pending.token_stride
    )
    own_pending = Strided(first_pending, pending.token_stride, program.pending_count)
    slot = slot_at(slots, slot_number)
    own_scratch = scratch.start + program.number * scratch.size
    if flags is None:
        flags = tl.load(slot + FLAGS)
    flags |= tl.where(bitmask.length >= 0, BITMASK, 0)
    if not ADJUSTS:
        flags &= ~(ADJUSTMENTS | UPPER_BOUNDS)
    allowed = slot + ARRAYS + slots.chunk_count * ALLOWED
    row = Row(logits, bitmask, own_pending, slot, own_scratch, allowed, slots.chunk_count, flags)
    if SPECULATES:
        row = with_own_bans(row, (flags & MOVING_BANS) != 0)
    return row


@triton.jit
def open_row_without_request(
    program: Program, logits: Columns, bitmask: Strided, scratch: Scratch, slots: Slots
) -> Row:
    """No flag but BITMASK is set, so the pointers that stand in for a request's are never read."""
    nothing_pending = Strided(slots.start, program.row * 0, program.pending_count)
    own_scratch, flags = (
        scratch.start + program.number * scratch.size,
        tl.where(bitmask.length >= 0, BITMASK, 0),
    )
    return Row(
        logits, bitmask, nothing_pending, slots.start, own_scratch, slots.start, slots.chunk_count, flags
    )


@triton.jit
def with_own_bans(row: Row, has_own_bans: tl.tensor) -> Row:
    """The same row, which reads OWN_ALLOWED if `has_own_bans`."""
    allowed = tl.where(has_own_bans, scratch_array(row, OWN_ALLOWED), row.allowed)
    return Row(
        row.logits, row.bitmask, row.pending, row.slot, row.scratch, allowed, row.chunk_count, row.flags
    )


@triton.jit
def without_ordered_history(row: Row) -> Row:
    """The same row, for which the compiler leaves out the code for losses and for pending tokens."""
    pending, flags = (
        Strided(row.pending.start, row.pending.stride, tl.zeros((), tl.int32)),
        row.flags & ~REPEATS,
    )
    return Row(row.logits, row.bitmask, pending, row.slot, row.scratch, row.allowed, row.chunk_count, flags)


@triton.jit
def with_bans_alone(row: Row) -> Row:
    """The same row, for which the compiler leaves out all but the code for best logits."""
    flags = row.flags & (BANS | BITMASK)
    return Row(
        row.logits, row.bitmask, row.pending, row.slot, row.scratch, row.allowed, row.chunk_count, flags
    )


@triton.jit
def for_weighing(row: Row) -> Row:
    """The same row, whose scan leaves what `weigh_kept` needs: exact bests, and if unfiltered its weight."""
    flags = (row.flags & ~UPPER_BOUNDS) | tl.where((row.flags & UNFILTERED) != 0, SCAN_WEIGHTS, 0)
    return Row(
        row.logits, row.bitmask, row.pending, row.slot, row.scratch, row.allowed, row.chunk_count, flags
    )


@triton.jit
def unadjusted(row: Row, logits: Columns) -> Row:
    """The same request over `logits`, which are read as they are."""
    flags = tl.zeros_like(row.flags)
    return Row(logits, row.bitmask, row.pending, row.slot, row.scratch, row.allowed, row.chunk_count, flags)


@triton.jit
def slot_array(row: Row, which: tl.constexpr) -> tl.tensor:
    return row.slot + ARRAYS + row.chunk_count * which


@triton.jit
def load_counts(row: Row, tokens: tl.tensor, mask: tl.tensor) -> tl.tensor:
    """These tokens' words of COUNTS. Those of another shard's tokens read as 0."""
    if row.logits.first.dtype != tl.int1:
        tokens, mask = tokens - row.logits.first, mask & holds(row.logits, tokens)
    return tl.load(slot_array(row, COUNTS) + tokens, mask=mask, other=0)


@triton.jit
def prefetch_counts(row: Row, tokens: tl.tensor) -> None:
    """A negative id stands for none."""
    first = row.logits.first.to(tl.int32)
    prefetch(slot_array(row, COUNTS) + tl.maximum(tl.minimum(tokens, row.logits.end - 1) - first, 0))


@triton.jit
def past_counts(row: Row) -> tl.tensor:
    """A pointer to what follows COUNTS."""
    chunks = row.chunk_count
    if row.logits.first.dtype != tl.int1:
        chunks = tl.cdiv(row.logits.end - row.logits.first, CHUNK)
    return slot_array(row, COUNTS) + chunks * CHUNK


@triton.jit
def scratch_array(row: Row, which: tl.constexpr) -> tl.tensor:
    return row.scratch + SCRATCH_ARRAYS + row.chunk_count * which


@triton.jit
def pending_token(row: Row, place: tl.tensor, EARLY: tl.constexpr = False) -> tl.tensor:
    """-1 for an id outside the vocabulary, which appends nothing (7.2). EARLY loads it PAST_L1."""
    given = tl.load(
        row.pending.start + place * row.pending.stride, cache_modifier=PAST_L1 if EARLY else ""
    ).to(tl.int64)
    return tl.where((given >= 0) & (given < row.logits.length), given, -1).to(tl.int32)


@triton.jit
def lanes_in_pieces() -> tl.tensor:
    """The numbers 0 to 31 as `[1, PIECES, PIECE]`. A token's *lane* is its place in its chunk."""
    return tl.arange(0, PIECES)[None, :, None] * PIECE + tl.arange(0, PIECE)[None, None, :]


@triton.jit
def load_logits(logits: Columns, tokens: tl.tensor, mask: tl.tensor) -> tl.tensor:
    """Logits in their own type, with -inf where `mask` is off and for a token without a column."""
    if logits.stride.dtype == tl.int1:
        pointers = logits.start + tokens
    else:
        pointers = logits.start + tokens.to(tl.int64) * logits.stride
    mask = holds(logits, tokens) & mask
    if INTERPRETED and logits.start.dtype.element_ty == tl.bfloat16:
        # The interpreter's own conversion loses denormals, so the bits are widened by hand.
        bits = tl.load(pointers.to(tl.pointer_type(tl.int16)), mask=mask, other=-0x80)
        values = (bits.to(tl.int32) << 16).to(tl.float32, bitcast=True)
    else:
        values = tl.load(pointers, mask=mask, other=-INF)
    return values


@triton.jit
def load_bitmask(bitmask: Strided, chunks: tl.tensor, mask: tl.tensor) -> tl.tensor:
    """Each chunk's word. Chunks past the bitmask's end are banned (2.6)."""
    pointers = bitmask.start + chunks.to(tl.int64) * bitmask.stride
    return load_words(pointers, mask & (chunks < bitmask.length), 0)
