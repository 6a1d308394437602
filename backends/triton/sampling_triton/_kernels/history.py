"""Changes a slot: uploads, appended tokens, and the bans that follow from them (specification, section 7)."""

import triton
import triton.language as tl

from sampling_core import Status

from .layout import (
    ALLOWED,
    ARRAYS,
    BAD_WORD_COUNT,
    BAD_WORD_LENGTH,
    BAD_WORDS,
    CHUNK,
    COUNTS,
    FLAGS,
    MAX_BAD_WORDS,
    MAX_STOP_IDS,
    MIN_TOKENS,
    MOVING_BANS,
    OUTPUT_LENGTH,
    PROMPT_LENGTH,
    SEED_HIGH,
    SEED_LOW,
    SEEN,
    STOP_ID_COUNT,
    STOP_IDS,
    TAIL,
    TAIL_LENGTH,
)
from .numerics import absorb, as_mask
from .row import PAST_L1, Row, pending_token, slot_of

NAN = tl.constexpr(int(Status.NAN))
UPLOAD_BLOCK = tl.constexpr(1024)


@triton.jit
def record(slot: tl.tensor, pitch: tl.tensor, tokens: tl.tensor, places: tl.tensor, mask: tl.tensor) -> None:
    """Count `tokens`, which take these places in the output. `mask` may be None."""
    tl.atomic_add(slot + ARRAYS + pitch * COUNTS + tokens, 2, mask=mask, sem="relaxed")
    tl.atomic_or(
        slot + ARRAYS + pitch * SEEN + tokens // CHUNK, 1 << tokens % CHUNK, mask=mask, sem="relaxed"
    )
    tl.store(slot + TAIL + places % TAIL_LENGTH, tokens, mask=mask)


@triton.jit
def recent_places(length: tl.tensor) -> tl.tensor:
    """The places in an output of this length that a bad word's tokens would take if it came next."""
    return length - (BAD_WORD_LENGTH - 1) + tl.arange(0, BAD_WORD_LENGTH)[None, :]


@triton.jit
def read_tail(slot: tl.tensor, places: tl.tensor) -> tl.tensor:
    return tl.load(slot + TAIL + (places & (TAIL_LENGTH - 1)), mask=places >= 0, other=-1)


@triton.jit
def set_moving_bans(
    slot: tl.tensor,
    allowed: tl.tensor,
    first: tl.tensor,
    end: tl.tensor,
    length: tl.tensor,
    ending: tl.tensor,
) -> None:
    """Set the bits of stop ids and of bad words' last tokens, from `first` to before `end`.

    No lasting ban covers any of them, so all can be allowed first, and those due banned again.
    """
    places = tl.arange(0, MAX_STOP_IDS)
    stops = tl.load(slot + STOP_IDS + places, mask=places < tl.load(slot + STOP_ID_COUNT), other=-1)
    is_stop = (stops >= first) & (stops < end)
    too_short = as_mask(length < tl.load(slot + MIN_TOKENS))

    words = tl.arange(0, MAX_BAD_WORDS)
    starts = slot + BAD_WORDS + words * BAD_WORD_LENGTH
    lasts = tl.load(starts + BAD_WORD_LENGTH - 1, mask=words < tl.load(slot + BAD_WORD_COUNT), other=-1)
    is_word = (lasts >= first) & (lasts < end)
    columns = tl.arange(0, BAD_WORD_LENGTH)[None, :]
    prefixes = tl.load(
        starts[:, None] + columns, mask=is_word[:, None] & (columns < BAD_WORD_LENGTH - 1), other=-1
    )
    matches = tl.sum(((prefixes >= 0) & (prefixes != ending)).to(tl.int32), 1) == 0

    tl.atomic_or(allowed + (stops >> 5), 1 << (stops & 31), mask=is_stop)
    tl.atomic_or(allowed + (lasts >> 5), 1 << (lasts & 31), mask=is_word)
    tl.debug_barrier()
    tl.atomic_and(allowed + (stops >> 5), ~(1 << (stops & 31)), mask=is_stop & too_short)
    tl.atomic_and(allowed + (lasts >> 5), ~(1 << (lasts & 31)), mask=is_word & matches)


@triton.jit
def move_bans(slot: tl.tensor, pitch: tl.tensor, length: tl.tensor) -> None:
    """Bring the slot's bans up to date with an output of this length."""
    if (tl.load(slot + FLAGS) & MOVING_BANS) != 0:
        tl.debug_barrier()
        ending = read_tail(slot, recent_places(length))
        set_moving_bans(slot, slot + ARRAYS + pitch * ALLOWED, 0, pitch * CHUNK, length, ending)


@triton.jit
def output_length(slot: tl.tensor) -> tl.tensor:
    return tl.load(slot + OUTPUT_LENGTH, cache_modifier=PAST_L1)


@triton.jit
def pending_length(row: Row) -> tl.tensor:
    """The output's length, with the pending tokens."""
    length, place = output_length(row.slot), 0
    while place < row.pending.length:
        length += (pending_token(row, place, True) >= 0).to(tl.int32)
        place += 1
    return length


@triton.jit
def noise_stream(slot: tl.tensor, length: tl.tensor) -> tl.tensor:
    """The hash's state after the seed and the position (4.3, 4.4)."""
    state = absorb(tl.full((), 0, tl.uint32), tl.load(slot + SEED_LOW))
    return absorb(absorb(state, tl.load(slot + SEED_HIGH)), tl.load(slot + PROMPT_LENGTH) + length - 1)


@triton.jit(
    do_not_specialize=["tokens", "row_stride", "stride", "count", "status", "has_status", "undo", "max_rows"]
)
def append(
    tokens: tl.tensor,  # [rows, count]
    row_stride: tl.int64,
    stride: tl.int64,
    count: tl.int32,
    status: tl.tensor,  # int32 [rows]
    has_status: tl.int32,
    undo: tl.int32,
    state: tl.tensor,  # int32 [slots, slot_size]
    row_slots: tl.tensor,  # int32 [max_rows]
    max_rows: tl.int32,
    slot_size: tl.int32,
    pitch: tl.int32,
    vocab_size: tl.int32,
) -> None:
    index = tl.program_id(0).to(tl.int64)
    slot_index = slot_of(row_slots, max_rows, index)
    if (slot_index >= 0) & (tl.load(status + index, mask=has_status != 0, other=0) <= NAN):
        slot = state + slot_index * slot_size
        length = tl.load(slot + OUTPUT_LENGTH)
        start = 0
        while start < count:
            # No more than the ring holds, so that no two of them share a place in it.
            columns = start + tl.arange(0, TAIL_LENGTH)
            given = tl.load(tokens + index * row_stride + columns.to(tl.int64) * stride, mask=columns < count)
            valid = (columns < count) & (given.to(tl.int64) >= 0) & (given.to(tl.int64) < vocab_size)
            ids = tl.where(valid, given.to(tl.int32), 0)
            ones = valid.to(tl.int32)
            if undo != 0:
                tl.atomic_add(slot + ARRAYS + pitch * COUNTS + ids, -2, mask=valid, sem="relaxed")
                length -= tl.sum(ones)
            else:
                record(slot, pitch, ids, length + tl.cumsum(ones, 0) - 1, valid)
                length += tl.sum(ones)
            tl.debug_barrier()
            start += TAIL_LENGTH
        tl.store(slot + OUTPUT_LENGTH, length)
        move_bans(slot, pitch, length)


@triton.jit(do_not_specialize=["slots"])
def clear_histories(slots: tl.tensor, state: tl.tensor, slot_size: tl.int32, pitch: tl.int32) -> None:
    """Zero SEEN and COUNTS, which are neighbours. The grid is (slots, blocks)."""
    start = state + tl.load(slots + tl.program_id(0)) * slot_size + ARRAYS + pitch * SEEN
    places = tl.program_id(1) * UPLOAD_BLOCK + tl.arange(0, UPLOAD_BLOCK)
    tl.store(start + places, 0, mask=places < pitch * (1 + CHUNK))


@triton.jit(do_not_specialize=["places", "words", "count"])
def scatter_words(places: tl.tensor, words: tl.tensor, count: tl.int64, memory: tl.tensor) -> None:
    entries = tl.program_id(0).to(tl.int64) * UPLOAD_BLOCK + tl.arange(0, UPLOAD_BLOCK)
    mask = entries < count
    tl.store(memory + tl.load(places + entries, mask=mask), tl.load(words + entries, mask=mask), mask=mask)


@triton.jit(do_not_specialize=["slots"])
def start_bans(slots: tl.tensor, state: tl.tensor, slot_size: tl.int32, pitch: tl.int32) -> None:
    slot = state + tl.load(slots + tl.program_id(0)) * slot_size
    move_bans(slot, pitch, tl.load(slot + OUTPUT_LENGTH))
