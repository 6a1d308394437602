"""The kernels of `prepare_step`, which write a plan into the slots. They run in the order they stand in.

A plan arrives as words, followed by three tables. Each kernel has a program, or several that share the work,
for every entry of its table.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from .arguments import Slots, Upload
from .batch import load_integers
from .history import update_moving_bans
from .layout import ARRAYS, COUNTS, OUTPUT_LENGTH, SEEN, TAIL, TAIL_LENGTH

WORDS_PER_ROUND = tl.constexpr(2048)
TOKENS_PER_ROUND = tl.constexpr(1024)


class Write(NamedTuple):
    """An entry of `Upload.writes`: words that go from the upload into the backend's memory."""

    target: int
    length: int
    source: int
    source_step: int  # 0 repeats one word


class Tokens(NamedTuple):
    """An entry of `Upload.histories`: a prompt or an output that is to be counted."""

    slot: int
    is_output: int
    length: int
    address: int  # of a tensor that was on the device already. If it is 0, the ids are in the upload.
    source: int  # where they start there
    stride: int  # in words
    words: int  # in an element


WRITE_FIELDS = tl.constexpr(len(Write._fields))
TOKENS_FIELDS = tl.constexpr(len(Tokens._fields))


@triton.jit
def _own_entry(upload: Upload, table: tl.tensor, FIELDS: tl.constexpr) -> tl.tensor:
    """A pointer to the first field of this program's entry."""
    return (upload.start + table).to(tl.pointer_type(tl.int64)) + tl.program_id(0).to(tl.int64) * FIELDS


@triton.jit
def write_words(upload: Upload, slots: Slots) -> None:
    """The grid is (writes, programs for each). The backend's memory begins with the slots."""
    entry = _own_entry(upload, upload.writes, WRITE_FIELDS)
    write = Write(tl.load(entry), tl.load(entry + 1), tl.load(entry + 2), tl.load(entry + 3))
    start = tl.program_id(1) * WORDS_PER_ROUND
    while write.length > start:
        places = start + tl.arange(0, WORDS_PER_ROUND)
        words = tl.load(upload.start + write.source + places * write.source_step, mask=places < write.length)
        tl.store(slots.start + write.target + places, words, mask=places < write.length)
        start += tl.num_programs(1) * WORDS_PER_ROUND


@triton.jit
def count_tokens(upload: Upload, slots: Slots) -> None:
    """Add tokens to SEEN and COUNTS, which are zero by now. The grid is (histories, programs for each).

    A prompt sets a count's lowest bit, and an output adds to the bits above it, so their order is free.
    """
    entry = _own_entry(upload, upload.histories, TOKENS_FIELDS)
    own = Tokens(
        tl.load(entry),
        tl.load(entry + 1),
        tl.load(entry + 2),
        tl.load(entry + 3),
        tl.load(entry + 4),
        tl.load(entry + 5),
        tl.load(entry + 6),
    )
    slot = slots.start + own.slot * slots.slot_size
    address = tl.where(own.address == 0, (upload.start + own.source).to(tl.int64), own.address)
    start = tl.program_id(1).to(tl.int64) * TOKENS_PER_ROUND
    while start < own.length:
        places = start + tl.arange(0, TOKENS_PER_ROUND)
        ids = load_integers(address, places * own.stride, own.words, places < own.length)
        is_token = (ids >= 0) & (ids < slots.vocab_size)
        seen, counts = slot + ARRAYS + slots.chunk_count * SEEN, slot + ARRAYS + slots.chunk_count * COUNTS
        tl.atomic_or(seen + (ids >> 5), 1 << (ids & 31), mask=is_token, sem="relaxed")
        if own.is_output != 0:
            tl.atomic_add(counts + ids, 2, mask=is_token, sem="relaxed")
            is_recent = (places < own.length) & (places >= own.length - TAIL_LENGTH)
            tl.store(slot + TAIL + places % TAIL_LENGTH, tl.where(is_token, ids, -1), mask=is_recent)
        else:
            tl.atomic_or(counts + ids, 1, mask=is_token, sem="relaxed")
        start += tl.num_programs(1) * TOKENS_PER_ROUND


@triton.jit
def start_moving_bans(upload: Upload, slots: Slots) -> None:
    """Decide new stop ids and bad words by the output so far. The grid is (slots with moving bans,)."""
    slot = slots.start + tl.load(_own_entry(upload, upload.with_moving_bans, 1)) * slots.slot_size
    update_moving_bans(slot, slots.chunk_count, tl.load(slot + OUTPUT_LENGTH))
