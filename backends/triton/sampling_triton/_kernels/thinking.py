"""Follows a request's thoughts, and finds the token that a spent budget forces (2.10).

A thought's start may lie further back than the ring reaches. So the slot keeps THOUGHT_START, and whatever
appends the last token of a marker brings it up to date.
"""

from typing import Any

import triton
import triton.language as tl

from .arguments import Slots
from .batch import PAST_L1
from .layout import (
    BUDGET,
    END_MARKER,
    FORCED_END,
    FORCED_TOKEN,
    MARKER_LENGTH,
    START_MARKER,
    THINKING_BUDGET,
    THOUGHT_START,
)
from .numerics import INT32_MAX
from .recent import End, Recent, recent_of_row, recent_of_slot, tokens_back
from .row import Row

# This many new tokens are searched for markers at a time.
SEARCHED = tl.constexpr(32)


@triton.jit
def _nearest(
    READ: tl.constexpr, history: "Any", marker: tl.tensor, distances: tl.tensor, mask: tl.tensor
) -> tl.tensor:
    """The least of the distances at which the marker ends, or INT32_MAX."""
    length, matched = tl.load(marker), 0
    while length > matched:
        mask &= READ(history, distances + matched, mask) == tl.load(marker + length - matched)
        matched += 1
    return tl.min(tl.where(mask, distances, INT32_MAX))


@triton.jit
def find_thought_start(
    READ: tl.constexpr,  # It reads `history` as `tokens_back` does.
    history: "Any",
    slots: Slots,
    searched: tl.tensor,  # how many of the last tokens may have ended a marker
    before: tl.tensor,  # the thought's start before those
    AT_A_TIME: tl.constexpr,
) -> tl.tensor:
    """Only the latest marker matters, so the search goes backwards and stops there."""
    thought_start, done = before, tl.zeros_like(searched)
    while done < searched:
        distances = done + 1 + tl.arange(0, AT_A_TIME)
        start = _nearest(READ, history, slots.markers + START_MARKER, distances, distances <= searched)
        end = _nearest(READ, history, slots.markers + END_MARKER, distances, distances <= searched)
        done += tl.minimum(searched - done, AT_A_TIME)
        if tl.minimum(start, end) < INT32_MAX:
            thought_start, done = tl.where(start < end, history.length + 1 - start, -1), searched
    return thought_start


@triton.jit(noinline=True)
def update_thought_start(slot: tl.tensor, slots: Slots, end: End, appended: tl.tensor) -> None:
    tl.debug_barrier()
    recent, before = recent_of_slot(slot, slots, end), tl.load(slot + THOUGHT_START)
    thought_start = find_thought_start(tokens_back, recent, slots, appended, before, SEARCHED)
    tl.debug_barrier()
    tl.store(slot + THOUGHT_START, thought_start)


@triton.jit
def _early_tokens_back(recent: Recent, distances: tl.tensor, mask: tl.tensor) -> tl.tensor:
    return tokens_back(recent, distances, mask, EARLY=True)


@triton.jit(noinline=True)
def _find_forced_token(row: Row, slots: Slots) -> tl.tensor:
    slot, recent = row.slot, recent_of_row(row, slots)
    thought_start = tl.load(slot + THOUGHT_START, cache_modifier=PAST_L1)
    if recent.pending.length > 0:
        thought_start = find_thought_start(
            _early_tokens_back, recent, slots, recent.pending.length, thought_start, SEARCHED
        )
    thought_length, token = recent.length - thought_start, tl.full((), -1, tl.int32)
    if (thought_start >= 0) & (thought_length >= tl.load(slot + THINKING_BUDGET)):
        # Row j compares the first j tokens of the forced end with the last j of the thought.
        length, tokens = tl.load(slots.markers + FORCED_END), slots.markers + FORCED_END + 1
        emitted, distances = tl.arange(0, MARKER_LENGTH), 1 + tl.arange(0, MARKER_LENGTH)[None, :]
        is_compared = distances <= emitted[:, None]
        expected = tl.load(tokens + emitted[:, None] - distances, mask=is_compared, other=0)
        differs = is_compared & (expected != _early_tokens_back(recent, distances, distances < length))
        fits = (tl.max(differs.to(tl.int32), 1) == 0) & (emitted < length) & (emitted <= thought_length)
        token = tl.load(tokens + tl.max(tl.where(fits, emitted, 0)))
    tl.store(row.scratch + FORCED_TOKEN, token)
    return token


@triton.jit
def forced_token(row: Row, slots: Slots) -> tl.tensor:
    """-1 unless the request is thinking and its budget is spent. A finish may ask beside the scan."""
    token = tl.full((), -1, tl.int32)
    if (row.flags & BUDGET) != 0:
        token = _find_forced_token(row, slots)
    return token


@triton.jit
def stored_forced_token(row: Row) -> tl.tensor:
    """What `forced_token` gave in an earlier launch."""
    return tl.load(row.scratch + FORCED_TOKEN, mask=(row.flags & BUDGET) != 0, other=-1)
