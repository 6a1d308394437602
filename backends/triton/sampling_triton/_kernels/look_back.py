"""Works out what a row's ordered history does to one position: its losses, and any token that is forced.

A scan that needs exact logits writes its own block's losses. For a row with UPPER_BOUNDS it does not, and the
finish writes them all while it waits for the scan. A forced token is always the finish's business.
"""

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_wait

from .arguments import Slots
from .layout import BUDGET, FORCED_TOKEN, NGRAM_BAN, REPEATS, UPPER_BOUNDS
from .recent import recent_of_row
from .repeats import write_losses
from .rescan import mend_bounds
from .row import Row
from .summaries import SEGMENT, THREADS
from .thinking import forced_token


@triton.jit
def _writes_losses(flags: tl.tensor, FOLLOWS_SCAN: tl.constexpr) -> tl.tensor:
    WANTED: tl.constexpr = REPEATS | UPPER_BOUNDS if FOLLOWS_SCAN else REPEATS
    return (flags & WANTED) == WANTED


@triton.jit(noinline=True)
def _look_back(row: Row, slots: Slots, FOLLOWS_SCAN: tl.constexpr, OVERLAPS: tl.constexpr) -> tl.tensor:
    recent, forced = recent_of_row(row, slots), tl.full((), -1, tl.int32)
    if (row.flags & BUDGET) != 0:
        forced = forced_token(row.slot, slots, recent)
        tl.store(row.scratch + FORCED_TOKEN, forced)
    if _writes_losses(row.flags, FOLLOWS_SCAN) & (forced < 0):
        matches = write_losses(row, recent, tl.zeros_like(row.chunk_count), row.chunk_count, THREADS, SEGMENT)
        if (matches > 0) & ((row.flags & NGRAM_BAN) != 0) & FOLLOWS_SCAN:
            if OVERLAPS:
                gdc_wait()
            mend_bounds(row)
    return forced


@triton.jit
def look_back(row: Row, slots: Slots, FOLLOWS_SCAN: tl.constexpr, OVERLAPS: tl.constexpr) -> tl.tensor:
    """Returns the forced token, or -1. A forced row gets no losses, so its logits may not be adjusted."""
    forced = tl.full((), -1, tl.int32)
    if _writes_losses(row.flags, FOLLOWS_SCAN) | ((row.flags & BUDGET) != 0):
        forced = _look_back(row, slots, FOLLOWS_SCAN, OVERLAPS)
    return forced


@triton.jit
def stored_forced_token(row: Row) -> tl.tensor:
    """What `look_back` has found in an earlier launch, or -1."""
    return tl.load(row.scratch + FORCED_TOKEN, mask=(row.flags & BUDGET) != 0, other=-1)
