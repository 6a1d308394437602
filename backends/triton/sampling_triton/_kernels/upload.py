"""The kernels of `prepare_step`, which write a plan into the slots. They run in the order they stand in.

A plan arrives as words, followed by three tables. Each entry of a table has a program, or several that take
its rounds in turn. Admission waits for each launch, so the first kernel serves two of the tables.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from .arguments import Slots, Upload
from .batch import load_integers
from .history import update_moving_bans
from .layout import (
    ARRAYS,
    CHUNK,
    COUNTS,
    OUTPUT_LENGTH,
    PROMPT_LENGTH,
    SEED_HIGH,
    SEED_LOW,
    SEEN,
    TAIL,
    TAIL_LENGTH,
)

# How many words or tokens a program takes at a time. It divides a block, so COUNTS is made of whole rounds.
ROUND = tl.constexpr(2048)


class Write(NamedTuple):
    """An entry of `Upload.writes`: words that go from the plan into the backend's memory."""

    target: tl.tensor
    length: tl.tensor
    source: tl.tensor


class NewHistory(NamedTuple):
    """The start of an entry of `Upload.histories`. The prompt's `Tokens` follow, and then the output's."""

    slot: tl.tensor
    seed: tl.tensor
    prompt_length: tl.tensor  # The prompt's `Tokens` are empty if the repetition penalty does not see it.


class Tokens(NamedTuple):
    """Ids that are to be counted."""

    length: tl.tensor
    address: tl.tensor  # of a tensor that was on the device already. If it is 0, the ids are in the plan.
    source: tl.tensor  # where they start there
    stride: tl.tensor  # in words
    words: tl.tensor  # in an element


WRITE_FIELDS = tl.constexpr(len(Write._fields))
PROMPT_FIELD = tl.constexpr(len(NewHistory._fields))
OUTPUT_FIELD = tl.constexpr(PROMPT_FIELD.value + len(Tokens._fields))
HISTORY_FIELDS = tl.constexpr(OUTPUT_FIELD.value + len(Tokens._fields))


@triton.jit
def _entry(table: tl.tensor, number: tl.tensor, FIELDS: tl.constexpr) -> tl.tensor:
    """A pointer to the first field of an entry."""
    return table.to(tl.pointer_type(tl.int64)) + number.to(tl.int64) * FIELDS


@triton.jit
def _copy_words(plan: tl.tensor, entry: tl.tensor, slots: Slots) -> None:
    """The backend's memory begins with the slots."""
    write = Write(tl.load(entry), tl.load(entry + 1), tl.load(entry + 2))
    start = tl.program_id(1) * ROUND
    while write.length > start:
        places = start + tl.arange(0, ROUND)
        words = tl.load(plan + write.source + places, mask=places < write.length)
        tl.store(slots.start + write.target + places, words, mask=places < write.length)
        start += tl.num_programs(1) * ROUND


@triton.jit
def _clear_own_counts(slot: tl.tensor, slots: Slots) -> None:
    seen, counts = slot + ARRAYS + slots.chunk_count * SEEN, slot + ARRAYS + slots.chunk_count * COUNTS
    start = tl.program_id(1) * ROUND
    while start < slots.chunk_count * CHUNK:
        tl.store(seen + start // CHUNK + tl.arange(0, ROUND // CHUNK), 0)
        tl.store(counts + start + tl.arange(0, ROUND), 0)
        start += tl.num_programs(1) * ROUND


@triton.jit
def _count_own_tokens(
    plan: tl.tensor, fields: tl.tensor, slot: tl.tensor, slots: Slots, IS_OUTPUT: tl.constexpr
) -> tl.tensor:
    """Returns how many ids there are.

    A prompt sets a count's lowest bit, and an output adds to the bits above it, so their order is free.
    """
    tokens = Tokens(
        tl.load(fields), tl.load(fields + 1), tl.load(fields + 2), tl.load(fields + 3), tl.load(fields + 4)
    )
    seen, counts = slot + ARRAYS + slots.chunk_count * SEEN, slot + ARRAYS + slots.chunk_count * COUNTS
    address = tl.where(tokens.address == 0, (plan + tokens.source).to(tl.int64), tokens.address)
    start = tl.zeros((), tl.int64)
    while start < tokens.length:
        places = start + tl.arange(0, ROUND)
        ids = load_integers(address, places * tokens.stride, tokens.words, places < tokens.length)
        is_token = (ids >= 0) & (ids < slots.vocab_size)
        is_own = is_token & (ids // ROUND % tl.num_programs(1) == tl.program_id(1))
        tl.atomic_or(seen + (ids >> 5), 1 << (ids & 31), mask=is_own, sem="relaxed")
        if IS_OUTPUT:
            tl.atomic_add(counts + ids, 2, mask=is_own, sem="relaxed")
            if tl.program_id(1) == 0:
                is_recent = (places < tokens.length) & (places >= tokens.length - TAIL_LENGTH)
                tl.store(slot + TAIL + places % TAIL_LENGTH, tl.where(is_token, ids, -1), mask=is_recent)
        else:
            tl.atomic_or(counts + ids, 1, mask=is_own, sem="relaxed")
        start += ROUND
    return tokens.length


@triton.jit
def _replace_history(plan: tl.tensor, entry: tl.tensor, slots: Slots) -> None:
    """A count must be cleared before it is added to, and the programs of a launch cannot wait for each other.

    So they share out the vocabulary, and not the history. Each reads every id, and counts only those whose
    words it has cleared itself.
    """
    new = NewHistory(tl.load(entry), tl.load(entry + 1), tl.load(entry + 2))
    slot = slots.start + new.slot * slots.slot_size
    _clear_own_counts(slot, slots)
    tl.debug_barrier()
    _count_own_tokens(plan, entry + PROMPT_FIELD, slot, slots, False)
    output_length = _count_own_tokens(plan, entry + OUTPUT_FIELD, slot, slots, True)
    if tl.program_id(1) == 0:
        tl.store(slot + SEED_LOW, new.seed.to(tl.int32))
        tl.store(slot + SEED_HIGH, (new.seed >> 32).to(tl.int32))
        tl.store(slot + PROMPT_LENGTH, new.prompt_length.to(tl.int32))
        tl.store(slot + OUTPUT_LENGTH, output_length.to(tl.int32))


@triton.jit
def write_plan(upload: Upload, slots: Slots) -> None:
    """The grid is (writes and then histories, programs for each)."""
    plan, number = upload.buffer + upload.start, tl.program_id(0)
    if number < upload.write_count:
        _copy_words(plan, _entry(plan + upload.writes, number, WRITE_FIELDS), slots)
    else:
        _replace_history(
            plan, _entry(plan + upload.histories, number - upload.write_count, HISTORY_FIELDS), slots
        )


@triton.jit
def start_moving_bans(upload: Upload, slots: Slots) -> None:
    """Decide new stop ids and bad words by the output so far. The grid is (slots with moving bans,)."""
    entry = _entry(upload.buffer + upload.start + upload.with_moving_bans, tl.program_id(0), 1)
    slot = slots.start + tl.load(entry) * slots.slot_size
    update_moving_bans(slot, slots.chunk_count, tl.load(slot + OUTPUT_LENGTH))
