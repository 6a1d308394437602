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

from .layout import (
    BANNED,
    BLOCK_CHUNKS,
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
from .numerics import INT32_MAX, INT32_MIN, as_mask, lowest_bit, prefetch
from .recent import Recent, tokens_back, wrap_down
from .row import Row, load_counts, past_counts

# A program of the scan has a thread for each chunk of its block.
THREADS = BLOCK_CHUNKS
# A thread sifts a *stretch* of the ring, and keeps a bit for each of its tokens.
STRETCH = tl.constexpr(32)
# A thread loads this many tokens of a stretch at once, and compares this many tokens of a match at a time.
LOADED = tl.constexpr(4)
COMPARED = tl.constexpr(12)


class Rules(NamedTuple):
    """A request's parameters, with each window cut to its history. A stage that is off has a window of 0."""

    dry_window: tl.tensor
    dry_allowed_length: tl.tensor
    ngram_window: tl.tensor
    ngram_length: tl.tensor  # n - 1
    after_breaker: tl.tensor  # the R of 2.7, up to MAX_MATCH


class Found(NamedTuple):
    """The list of what matches do to their followers. An entry is a token, and its L or BANNED in 8 bits."""

    entries: tl.tensor
    length: tl.tensor
    # The distance of the nearest match that is as long as it can count, or INT32_MAX. No match that lies
    # further back can do more to its follower. A loop has thousands of those, which need no comparing.
    full_match: tl.tensor


@triton.jit
def _token_back(recent: Recent, distance: tl.tensor) -> tl.tensor:
    return tokens_back(recent, distance, as_mask(distance < INT32_MAX))


@triton.jit
def _has_role(row: Row, ROLE: tl.constexpr, FLAG: tl.constexpr, tokens: tl.tensor) -> tl.tensor:
    mask = (tokens >= 0) & as_mask((row.flags & FLAG) != 0)
    if row.logits.first.dtype != tl.int1 and ROLE == IS_BREAKER:
        # A breaker ends a match whichever shard it belongs to.
        roles = tl.load(past_counts(row) + (tokens >> 5), mask=mask, other=0) >> (tokens & 31) & 1
    else:
        roles = load_counts(row, tokens, mask) & ROLE
    return roles != 0


@triton.jit
def _load_rules(row: Row, recent: Recent) -> Rules:
    after = tl.arange(0, MAX_MATCH)
    is_breaker = _has_role(row, IS_BREAKER, BREAKERS, tokens_back(recent, after + 1, after >= 0))
    return Rules(
        tl.minimum(tl.load(row.slot + DRY_WINDOW), recent.length),
        tl.load(row.slot + DRY_ALLOWED_LENGTH),
        tl.minimum(tl.load(row.slot + NGRAM_WINDOW), recent.length),
        tl.load(row.slot + NGRAM_SIZE) - 1,
        tl.min(tl.where(is_breaker, after, MAX_MATCH)),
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
            is_same = (earlier >= 0) & (earlier == _token_back(recent, back))
            lengths += ((lengths == done + place) & is_same).to(tl.int32)
        done += COMPARED
    return lengths


@triton.jit
def _add_matches(
    found: Found, row: Row, recent: Recent, rules: Rules, distances: tl.tensor, mask: tl.tensor
) -> Found:
    """Measure one match for each thread, and list those that lower their followers."""
    followers = tokens_back(recent, distances, mask)
    is_outdone = (followers == _token_back(recent, found.full_match)) & (distances > found.full_match)
    mask = (followers >= 0) & ~is_outdone
    is_breaker = _has_role(row, IS_BREAKER, BREAKERS, followers)
    is_exempt = _has_role(row, IS_EXEMPT, EXEMPTIONS, followers)

    dry_limits = tl.minimum(rules.dry_window - distances, rules.after_breaker)
    may_ban = distances + rules.ngram_length <= rules.ngram_window
    limits = tl.maximum(dry_limits, tl.where(may_ban, rules.ngram_length, 0))
    lengths = _lengths_of(recent, distances, tl.where(mask, limits, 0))

    levels = tl.where(is_breaker, 0, tl.minimum(lengths, dry_limits))
    levels = tl.where(may_ban & (lengths >= rules.ngram_length) & ~is_exempt, BANNED, levels)
    lowers = (mask & (levels >= rules.dry_allowed_length)).to(tl.int32)
    places = found.length + tl.cumsum(lowers, 0) - 1
    tl.store(found.entries + places, (followers << 8) | levels, mask=lowers != 0)
    full = tl.where(mask & (lengths == limits), distances, INT32_MAX)
    return Found(found.entries, found.length + tl.sum(lowers), tl.minimum(found.full_match, tl.min(full)))


@triton.jit
def _stretch_starts(recent: Recent, stretches: tl.tensor) -> tl.tensor:
    """Stretches count backwards from the one that holds the ring's head."""
    firsts = wrap_down((recent.head // STRETCH - stretches) * STRETCH, recent.ring_size)
    return recent.ring + firsts // STRETCH * STRETCH


@triton.jit
def _places_of(token: tl.tensor, tokens: tl.tensor, lanes: tl.tensor) -> tl.tensor:
    """A bit for each place of a stretch that holds this token. The latest place has the lowest bit."""
    return tl.sum(tl.sum(tl.where(tokens == token, 1 << (-lanes + STRETCH - 1), 0), 2), 1)


@triton.jit
def _bits_past(nearest: tl.tensor, distance: tl.tensor) -> tl.tensor:
    """The bits of the matches that lie further back than `distance`, if bit 0 is the match at `nearest`."""
    skipped = tl.maximum(distance + 1 - nearest, 0)
    return tl.where(skipped < STRETCH, -1 << (skipped & 31), 0)


@triton.jit
def _sift(
    recent: Recent,
    stretches: tl.tensor,
    nearest: tl.tensor,
    left: tl.tensor,
    shortest: tl.tensor,  # No shorter match lowers a token.
    full_match: tl.tensor,
) -> tl.tensor:
    """The bits of `left` that may be worth comparing. A bit stands for the match that ends at its place."""
    # This shape lets each thread load its own stretch.
    lanes = tl.arange(0, STRETCH // LOADED)[None, :, None] * LOADED + tl.arange(0, LOADED)[None, None, :]
    pointers = _stretch_starts(recent, stretches)[:, None, None] + lanes
    tokens = tl.load(pointers, mask=(left != 0)[:, None, None], other=-1)
    one = tl.full((), 1, tl.int32)
    last, last_but_one, outdone = (
        _token_back(recent, one),
        _token_back(recent, one + 1),
        _token_back(recent, full_match),
    )
    if shortest > 0:
        left &= _places_of(last, tokens, lanes)
    if shortest > 1:
        # The token before a stretch's oldest is another thread's, so that bit passes unseen.
        left &= (_places_of(last_but_one, tokens, lanes) >> 1) | INT32_MIN
    if full_match < INT32_MAX:
        # The follower of the match at the ring's head is not in the ring.
        is_farther = _bits_past(nearest, tl.maximum(full_match, recent.pending.length))
        left &= ~((_places_of(outdone, tokens, lanes) << 1) & is_farther)
    return left


@triton.jit
def _search_ring(found: Found, row: Row, recent: Recent, rules: Rules) -> Found:
    """Add the matches that end in the ring.

    Comparing takes as long for one thread's match as for all. So each thread holds one back, until some
    thread has a second one or the window ends.
    """
    window = tl.maximum(rules.dry_window, rules.ngram_window)
    shortest = tl.minimum(
        tl.where(rules.dry_window > 0, rules.dry_allowed_length, MAX_MATCH),
        tl.where(rules.ngram_window > 0, rules.ngram_length, MAX_MATCH),
    )
    # The first stretch reaches past the head, so its bit 0 may stand for no match yet.
    first_distance, start = recent.pending.length + recent.head % STRETCH - STRETCH, 0
    held = tl.zeros((THREADS,), tl.int32)
    while first_distance + start * STRETCH <= window:
        stretches = start + tl.arange(0, THREADS)
        nearest = first_distance + stretches * STRETCH
        left = _bits_past(nearest, tl.maximum(recent.pending.length - 1, 0)) & ~_bits_past(nearest, window)
        start += THREADS
        is_last = first_distance + start * STRETCH > window
        sifted_for, most_matches = tl.zeros_like(window), tl.full((), 2, tl.int32)
        while most_matches > 1:
            if found.full_match != sifted_for:
                left, sifted_for = (
                    _sift(recent, stretches, nearest, left, shortest, found.full_match),
                    found.full_match,
                )
            takes = (held == 0) & (left != 0)
            held, left = (
                tl.where(takes, nearest + lowest_bit(left), held),
                tl.where(takes, left & (left - 1), left),
            )
            most_matches = tl.max((held != 0).to(tl.int32) + (left != 0).to(tl.int32))
            if most_matches > tl.where(is_last, 0, 1):
                found, held = _add_matches(found, row, recent, rules, held, held != 0), tl.zeros_like(held)
    return found


@triton.jit
def _prefetch_window(row: Row, recent: Recent) -> None:
    """The ring can travel while the breakers are looked up."""
    window = tl.maximum(tl.load(row.slot + DRY_WINDOW), tl.load(row.slot + NGRAM_WINDOW))
    last, start = tl.minimum(window, recent.length) // STRETCH, 0
    while last >= start:
        prefetch(_stretch_starts(recent, tl.minimum(start + tl.arange(0, THREADS), last)))
        start += THREADS


@triton.jit(noinline=True)
def list_matches(entries: tl.tensor, row: Row, recent: Recent) -> tl.tensor:
    """Fill the list that `Found` describes, and return its length. It has at most an entry a distance."""
    _prefetch_window(row, recent)
    rules = _load_rules(row, recent)
    found, start = Found(entries, tl.zeros((), tl.int32), tl.full((), INT32_MAX, tl.int32)), 1
    if recent.pending.length > 1:
        # These matches end among the pending tokens.
        farthest = tl.minimum(recent.pending.length - 1, tl.maximum(rules.dry_window, rules.ngram_window))
        while farthest >= start:
            distances = start + tl.arange(0, THREADS)
            found = _add_matches(found, row, recent, rules, distances, distances <= farthest)
            start += THREADS
    return _search_ring(found, row, recent, rules).length
