"""The kernels of `prepare_step`, which write a plan into the slots. They run in the order they stand in."""

import triton
import triton.language as tl

from .arguments import Slots, Upload
from .history import update_moving_bans
from .layout import ARRAYS, CHUNK, OUTPUT_LENGTH, SEEN

PROGRAM_WORDS = tl.constexpr(1024)


@triton.jit
def clear_histories(upload: Upload, slots: Slots) -> None:
    """Zero SEEN and COUNTS, which are neighbours. The grid is (admitted slots, words / PROGRAM_WORDS)."""
    slot = slots.start + tl.load(upload.admitted + tl.program_id(0)) * slots.slot_size
    start = slot + ARRAYS + slots.chunk_count * SEEN
    places = tl.program_id(1) * PROGRAM_WORDS + tl.arange(0, PROGRAM_WORDS)
    tl.store(start + places, 0, mask=places < slots.chunk_count * (1 + CHUNK))


@triton.jit
def scatter_words(upload: Upload, slots: Slots) -> None:
    """The grid is (word_count / PROGRAM_WORDS,). The backend's memory begins with the slots."""
    entries = tl.program_id(0).to(tl.int64) * PROGRAM_WORDS + tl.arange(0, PROGRAM_WORDS)
    mask = entries < upload.word_count
    pointers = slots.start + tl.load(upload.places + entries, mask=mask)
    tl.store(pointers, tl.load(upload.words + entries, mask=mask), mask=mask)


@triton.jit
def start_moving_bans(upload: Upload, slots: Slots) -> None:
    """Decide new stop ids and bad words by the output so far. The grid is (slots with moving bans,)."""
    slot = slots.start + tl.load(upload.with_moving_bans + tl.program_id(0)) * slots.slot_size
    update_moving_bans(slot, slots.chunk_count, tl.load(slot + OUTPUT_LENGTH))
