"""Finds where the history's last tokens have stood before, which both 2.7 and 2.8 need.

A *match* is an earlier copy of the last few tokens, and its *follower* is the token directly behind it. A
match is named by its follower's distance. Each step searches the whole window afresh, so nothing has to be
kept up when tokens are appended, taken back or only pending.

The search first sifts the ring, 32 tokens to a thread, for copies of the last one or two tokens. Only there
does it compare any further.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from .batch import PAST_L1
from .layout import (
    BANNED,
    BREAKERS,
    DRY_ALLOWED_LENGTH,
    DRY_WINDOW,
    EXEMPTIONS,
    IS_BREAKER,
    IS_EXEMPT,
    MAX_MATCH,
    NGRAM_SIZE,
    NGRAM_WINDOW,
)
from .numerics import INT32_MAX, INT32_MIN, as_mask, lowest_bit
from .recent import Recent, tokens_back, wrap_down
from .row import Row, slot_array

# A thread sifts a *stretch* of the ring, and keeps a bit for each of its tokens.
STRETCH = tl.constexpr(32)
# A thread loads this many tokens of a stretch at once, and compares this many tokens of a match at a time.
LOADED = tl.constexpr(4)
COMPARED = tl.constexpr(12)
NO_FULL_MATCH = tl.constexpr(INT32_MAX.value << 32)


class Rules(NamedTuple):
    """A request's parameters, with each window cut to its history. A stage that is off has a window of 0."""

    dry_window: tl.tensor
    dry_allowed_length: tl.tensor
    ngram_window: tl.tensor
    ngram_length: tl.tensor  # n - 1
    ends_in_breakers: tl.tensor  # whether the token at each distance up to MAX_MATCH is a breaker


class Found(NamedTuple):
    """The list of what matches do to their followers. An entry is a token, and its L or BANNED in 8 bits."""

    entries: tl.tensor
    length: tl.tensor
    # The distance and the follower of the nearest match that is as long as it can count. No match that lies
    # further back can do more to that token. A loop has thousands of those, and this spares comparing them.
    full_match: tl.tensor


@triton.jit
def _is_in(row: Row, BITSET: tl.constexpr, FLAG: tl.constexpr, tokens: tl.tensor) -> tl.tensor:
    mask = (tokens >= 0) & as_mask((row.flags & FLAG) != 0)
    return (tl.load(slot_array(row, BITSET) + (tokens >> 5), mask=mask, other=0) & (1 << (tokens & 31))) != 0


@triton.jit
def _load_rules(row: Row, recent: Recent) -> Rules:
    distances = 1 + tl.arange(0, MAX_MATCH)
    return Rules(
        tl.minimum(tl.load(row.slot + DRY_WINDOW), recent.length),
        tl.load(row.slot + DRY_ALLOWED_LENGTH),
        tl.minimum(tl.load(row.slot + NGRAM_WINDOW), recent.length),
        tl.load(row.slot + NGRAM_SIZE) - 1,
        _is_in(row, IS_BREAKER, BREAKERS, tokens_back(recent, distances, distances > 0)),
    )


@triton.jit
def _lengths_of(recent: Recent, distances: tl.tensor, limits: tl.tensor) -> tl.tensor:
    """How long each match is, up to its limit."""
    lengths, done = tl.zeros_like(distances), tl.zeros((), tl.int32)
    while tl.max(tl.where(lengths == done, limits, 0)) > done:
        is_open = lengths == done
        for place in tl.static_range(COMPARED):
            back = done + place + 1
            earlier = tokens_back(recent, distances + back, is_open & (limits >= back))
            is_same = (earlier >= 0) & (earlier == tokens_back(recent, back, as_mask(back > 0)))
            lengths += ((lengths == done + place) & is_same).to(tl.int32)
        done += COMPARED
    return lengths


@triton.jit
def _add_matches(
    found: Found, row: Row, recent: Recent, rules: Rules, distances: tl.tensor, mask: tl.tensor
) -> Found:
    """Measure one match for each thread, and list those that lower their followers."""
    followers = tokens_back(recent, distances, mask)
    is_outdone = (followers == found.full_match.to(tl.int32)) & (distances > found.full_match >> 32)
    mask = (followers >= 0) & ~is_outdone
    is_breaker = _is_in(row, IS_BREAKER, BREAKERS, followers)
    is_exempt = _is_in(row, IS_EXEMPT, EXEMPTIONS, followers)

    after_breaker = tl.min(tl.where(rules.ends_in_breakers, tl.arange(0, MAX_MATCH), MAX_MATCH))
    dry_limits = tl.minimum(rules.dry_window - distances, after_breaker)
    may_ban = distances + rules.ngram_length <= rules.ngram_window
    limits = tl.maximum(dry_limits, tl.where(may_ban, rules.ngram_length, 0))
    lengths = _lengths_of(recent, distances, tl.where(mask, limits, 0))

    levels = tl.where(is_breaker, 0, tl.minimum(lengths, dry_limits))
    levels = tl.where(may_ban & (lengths >= rules.ngram_length) & ~is_exempt, BANNED, levels)
    lowers = (mask & (levels >= rules.dry_allowed_length)).to(tl.int32)
    places = found.length + tl.cumsum(lowers, 0) - 1
    tl.store(found.entries + places, (followers << 8) | levels, mask=lowers != 0)
    full = tl.where(mask & (lengths == limits), (distances.to(tl.int64) << 32) | followers, NO_FULL_MATCH)
    return Found(found.entries, found.length + tl.sum(lowers), tl.minimum(found.full_match, tl.min(full)))


@triton.jit
def _load_stretches(recent: Recent, stretches: tl.tensor, mask: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The tokens of each thread's stretch, and each token's bit. The latest has the lowest bit.

    Stretches count backwards from the one that holds the ring's head. The shape lets a thread load its own.
    """
    firsts = wrap_down((recent.head // STRETCH - stretches) * STRETCH, recent.ring_size) // STRETCH * STRETCH
    lanes = tl.arange(0, STRETCH // LOADED)[None, :, None] * LOADED + tl.arange(0, LOADED)[None, None, :]
    pointers = recent.ring + firsts[:, None, None] + lanes
    tokens = tl.load(pointers, mask=mask[:, None, None], other=-1, cache_modifier=PAST_L1)
    return tokens, 1 << (-lanes + STRETCH - 1)


@triton.jit
def _places_of(token: tl.tensor, tokens: tl.tensor, bits: tl.tensor) -> tl.tensor:
    return tl.sum(tl.sum(tl.where(tokens == token, bits, 0), 2), 1)


@triton.jit
def _bits_past(nearest: tl.tensor, distance: tl.tensor) -> tl.tensor:
    """The bits of the matches that lie further back than `distance`, if bit 0 is the match at `nearest`."""
    skipped = tl.minimum(tl.maximum(distance.to(tl.int64) + 1 - nearest, 0), STRETCH)
    return (tl.full((), -1, tl.int64) << skipped).to(tl.int32)


@triton.jit
def _search_ring(found: Found, row: Row, recent: Recent, rules: Rules, THREADS: tl.constexpr) -> Found:
    """Add the matches that end in the ring. A bit stands for the match whose last token is that bit's."""
    window = tl.maximum(rules.dry_window, rules.ngram_window)
    shortest = tl.minimum(
        tl.where(rules.dry_window > 0, rules.dry_allowed_length, MAX_MATCH),
        tl.where(rules.ngram_window > 0, rules.ngram_length, MAX_MATCH),
    )
    one = tl.full((), 1, tl.int32)
    last, last_but_one = (
        tokens_back(recent, one, as_mask(one > 0)),
        tokens_back(recent, one + 1, as_mask(one > 0)),
    )
    # The first stretch reaches past the head, so its bit 0 may stand for no match yet.
    first_distance, start = recent.pending.length + recent.head % STRETCH - STRETCH, 0
    while first_distance + start * STRETCH <= window:
        stretches = start + tl.arange(0, THREADS)
        nearest = first_distance + stretches * STRETCH
        left = _bits_past(nearest, tl.maximum(recent.pending.length - 1, 0)) & ~_bits_past(nearest, window)
        tokens, bits = _load_stretches(recent, stretches, left != 0)
        if shortest > 0:
            left &= _places_of(last, tokens, bits)
        if shortest > 1:
            # The token before a stretch's oldest is another thread's, so that bit passes unseen.
            left &= (_places_of(last_but_one, tokens, bits) >> 1) | INT32_MIN
        full_match = tl.full((), NO_FULL_MATCH, tl.int64)
        while tl.max((left != 0).to(tl.int32)) != 0:
            if found.full_match < full_match:
                full_match = found.full_match
                again, _ = _load_stretches(recent, stretches, left != 0)
                has_its_follower = _places_of(full_match.to(tl.int32), again, bits) << 1
                # The followers of matches at the ring's head are not in the ring.
                outdone = _bits_past(nearest, tl.maximum(full_match >> 32, recent.pending.length))
                left &= ~(has_its_follower & outdone)
            distances = nearest + lowest_bit(left)
            found = _add_matches(found, row, recent, rules, distances, left != 0)
            left &= left - 1
        start += THREADS
    return found


@triton.jit
def list_matches(entries: tl.tensor, row: Row, recent: Recent, THREADS: tl.constexpr) -> tl.tensor:
    """Fill the list that `Found` describes, and return its length. It has at most an entry a distance."""
    rules = _load_rules(row, recent)
    found, start = Found(entries, tl.zeros((), tl.int32), tl.full((), NO_FULL_MATCH, tl.int64)), 1
    if recent.pending.length > 1:
        # These matches end among the pending tokens.
        farthest = tl.minimum(recent.pending.length - 1, tl.maximum(rules.dry_window, rules.ngram_window))
        while farthest >= start:
            distances = start + tl.arange(0, THREADS)
            found = _add_matches(found, row, recent, rules, distances, distances <= farthest)
            start += THREADS
    return _search_ring(found, row, recent, rules, THREADS).length
