"""What a finish does first for a row with a budget, or with bans of 2.8 that the scan has left out."""

import triton
import triton.language as tl

from .arguments import Slots
from .layout import BUDGET, FORCED_TOKEN, NGRAM_BAN, UPPER_BOUNDS
from .recent import recent_of_row
from .rescan import mend_bounds
from .row import Row
from .thinking import forced_token


@triton.jit
def store_forced_token(row: Row, slots: Slots) -> tl.tensor:
    """Returns the token, or -1, and leaves it for a later launch too."""
    forced = tl.full((), -1, tl.int32)
    if (row.flags & BUDGET) != 0:
        forced = forced_token(row.slot, slots, recent_of_row(row, slots))
        tl.store(row.scratch + FORCED_TOKEN, forced)
    return forced


@triton.jit
def stored_forced_token(row: Row) -> tl.tensor:
    return tl.load(row.scratch + FORCED_TOKEN, mask=(row.flags & BUDGET) != 0, other=-1)


@triton.jit
def _has_unscanned_bans(row: Row) -> tl.tensor:
    return (row.flags & (NGRAM_BAN | UPPER_BOUNDS)) == NGRAM_BAN | UPPER_BOUNDS


@triton.jit(noinline=True)
def _look_back(row: Row, slots: Slots) -> tl.tensor:
    if _has_unscanned_bans(row):
        mend_bounds(row)
    return store_forced_token(row, slots)


@triton.jit
def look_back(row: Row, slots: Slots) -> tl.tensor:
    """Returns the forced token, or -1. The scan has ended."""
    forced = tl.full((), -1, tl.int32)
    if _has_unscanned_bans(row) | ((row.flags & BUDGET) != 0):
        forced = _look_back(row, slots)
    return forced
