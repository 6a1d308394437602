"""The kernels of `prepare_step`, which write a plan into the slots. They run in the order they stand in.

A plan arrives as words, followed by three tables. Each entry of a table has a program, or several that take
its rounds in turn. Admission waits for each launch, so the first kernel serves two of the tables.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from .arguments import Slots, Upload
from .bans import update_moving_bans
from .batch import load_integers, slot_at
from .history import find_counts, store_end
from .layout import (
    ARRAYS,
    CHUNK,
    FLAGS,
    IN_PROMPT,
    IS_BREAKER,
    IS_EXEMPT,
    ONE_IN_OUTPUT,
    PROMPT_LENGTH,
    SEED_HIGH,
    SEED_LOW,
    SEEN,
    THOUGHT_START,
)
from .numerics import as_mask
from .recent import End, load_end, ring_of
from .thinking import find_thought_start

# How many words or tokens a program takes at a time. It divides a block, so a row is made of whole rounds.
ROUND = tl.constexpr(2048)


class Write(NamedTuple):
    """An entry of `Upload.writes`: words that go from the plan into the backend's memory."""

    target: tl.tensor
    length: tl.tensor
    source: tl.tensor


class Change(NamedTuple):
    """The start of an entry of `Upload.changes`, which gives a slot's COUNTS new roles or a new history.

    The prompt's `Tokens` follow, and then the output's.
    """

    slot: tl.tensor
    breakers: tl.tensor  # where this bitset starts in the plan, or -1
    exempt: tl.tensor
    has_history: tl.tensor  # If not, the slot keeps its own, and the rest of the entry means nothing.
    seed: tl.tensor
    counts_prompt: tl.tensor  # whether the repetition penalty sees it


class Tokens(NamedTuple):
    """Ids that are to be counted."""

    length: tl.tensor
    address: tl.tensor  # of a tensor that was on the device already. If it is 0, the ids are in the plan.
    source: tl.tensor  # where they start there
    stride: tl.tensor  # in words
    words: tl.tensor  # in an element


class Ids(NamedTuple):
    """`Tokens`, wherever they lie."""

    length: tl.tensor
    address: tl.tensor
    stride: tl.tensor
    words: tl.tensor


class History(NamedTuple):
    prompt: Ids
    output: Ids
    length: tl.tensor
    vocab_size: tl.tensor


WRITE_FIELDS = tl.constexpr(len(Write._fields))
PROMPT_FIELD = tl.constexpr(len(Change._fields))
OUTPUT_FIELD = tl.constexpr(PROMPT_FIELD.value + len(Tokens._fields))
CHANGE_FIELDS = tl.constexpr(OUTPUT_FIELD.value + len(Tokens._fields))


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
def _role_bits(plan: tl.tensor, bitset: tl.tensor, tokens: tl.tensor, mask: tl.tensor) -> tl.tensor:
    words = tl.load(plan + bitset + (tokens >> 5), mask=mask & as_mask(bitset >= 0), other=0)
    return (words >> (tokens & 31)) & 1


@triton.jit
def _rewrite_own_counts(plan: tl.tensor, change: Change, slot: tl.tensor, slots: Slots) -> None:
    """Set the roles, and clear all else if a new history comes."""
    seen = slot + ARRAYS + slots.chunk_count * SEEN
    start = tl.program_id(1) * ROUND
    while start < slots.chunk_count * CHUNK:
        tokens, words = start + tl.arange(0, ROUND), tl.zeros((ROUND,), tl.int32)
        counts, is_counted = find_counts(slot, slots, tokens, None)
        if change.has_history != 0:
            tl.store(seen + start // CHUNK + tl.arange(0, ROUND // CHUNK), 0)
        else:
            words = tl.load(counts, mask=is_counted, other=0) & ~(IS_BREAKER | IS_EXEMPT)
        if (change.breakers >= 0) | (change.exempt >= 0):
            words |= IS_BREAKER * _role_bits(plan, change.breakers, tokens, tokens < slots.vocab_size)
            words |= IS_EXEMPT * _role_bits(plan, change.exempt, tokens, tokens < slots.vocab_size)
        tl.store(counts, words, mask=is_counted)
        start += tl.num_programs(1) * ROUND


@triton.jit
def _find_ids(plan: tl.tensor, fields: tl.tensor) -> Ids:
    tokens = Tokens(
        tl.load(fields), tl.load(fields + 1), tl.load(fields + 2), tl.load(fields + 3), tl.load(fields + 4)
    )
    address = tl.where(tokens.address == 0, (plan + tokens.source).to(tl.int64), tokens.address)
    return Ids(tokens.length, address, tokens.stride, tokens.words)


@triton.jit
def _load_ids(ids: Ids, vocab_size: tl.tensor, places: tl.tensor, mask: tl.tensor) -> tl.tensor:
    """-1 where `mask` is off, outside the ids, and for a placeholder."""
    mask &= (places >= 0) & (places < ids.length)
    tokens = load_integers(ids.address, places * ids.stride, ids.words, mask)
    return tl.where((tokens >= 0) & (tokens < vocab_size), tokens, -1)


@triton.jit
def _tokens_back(history: History, distances: tl.tensor, mask: tl.tensor) -> tl.tensor:
    """As `tokens_back` reads a slot."""
    in_prompt = _load_ids(history.prompt, history.vocab_size, history.length - distances, mask)
    return tl.maximum(
        in_prompt, _load_ids(history.output, history.vocab_size, history.output.length - distances, mask)
    )


@triton.jit
def _count_own_tokens(ids: Ids, slot: tl.tensor, slots: Slots, counts_prompt: tl.tensor) -> None:
    """`counts_prompt` is None for an output.

    A prompt sets a bit of its own, and an output adds to the bits above it, so their order is free.
    """
    seen = slot + ARRAYS + slots.chunk_count * SEEN
    start = tl.zeros((), tl.int64)
    while start < ids.length:
        places = start + tl.arange(0, ROUND)
        tokens = _load_ids(ids, slots.vocab_size, places, places >= 0)
        counts, is_own = find_counts(
            slot, slots, tokens, tokens // ROUND % tl.num_programs(1) == tl.program_id(1)
        )
        tl.atomic_or(seen + (tokens >> 5), 1 << (tokens & 31), mask=is_own, sem="relaxed")
        if counts_prompt is None:
            tl.atomic_add(counts, ONE_IN_OUTPUT, mask=is_own, sem="relaxed")
        else:
            tl.atomic_or(counts, IN_PROMPT, mask=is_own & as_mask(counts_prompt != 0), sem="relaxed")
        start += ROUND


@triton.jit
def _fill_ring(history: History, slot: tl.tensor, slots: Slots) -> None:
    """The last token takes the ring's last place, so that the head is at 0."""
    kept, start = tl.minimum(history.length, slots.ring_size), tl.program_id(1) * ROUND
    while kept > start:
        distances = start + 1 + tl.arange(0, ROUND)
        tokens = _tokens_back(history, distances, distances <= kept)
        tl.store(ring_of(slot, slots) + slots.ring_size - distances, tokens, mask=distances <= kept)
        start += tl.num_programs(1) * ROUND


@triton.jit
def _fill_history(history: History, change: Change, slot: tl.tensor, slots: Slots) -> None:
    prompt, output = history.prompt, history.output
    _count_own_tokens(prompt, slot, slots, change.counts_prompt)
    _count_own_tokens(output, slot, slots, None)
    _fill_ring(history, slot, slots)
    if tl.program_id(1) == tl.num_programs(1) - 1:
        tl.store(slot + SEED_LOW, change.seed.to(tl.int32))
        tl.store(slot + SEED_HIGH, (change.seed >> 32).to(tl.int32))
        tl.store(slot + PROMPT_LENGTH, prompt.length.to(tl.int32))
        store_end(slot, End(output.length.to(tl.int32), 0))
        searched, none = tl.where(slots.last_of_start >= 0, history.length, 0), tl.full((), -1, tl.int64)
        thought_start = find_thought_start(_tokens_back, history, slots, searched, none, ROUND)
        tl.store(slot + THOUGHT_START, thought_start.to(tl.int32))


@triton.jit
def _make_change(plan: tl.tensor, entry: tl.tensor, slots: Slots) -> None:
    """A count must be cleared before it is added to, and the programs of a launch cannot wait for each other.

    So they share out the vocabulary, and not the history. Each reads every id, and counts only those whose
    words it has cleared itself.
    """
    change = Change(
        tl.load(entry),
        tl.load(entry + 1),
        tl.load(entry + 2),
        tl.load(entry + 3),
        tl.load(entry + 4),
        tl.load(entry + 5),
    )
    slot = slot_at(slots, change.slot)
    prompt, output = _find_ids(plan, entry + PROMPT_FIELD), _find_ids(plan, entry + OUTPUT_FIELD)
    _rewrite_own_counts(plan, change, slot, slots)
    if change.has_history != 0:
        tl.debug_barrier()
        _fill_history(
            History(prompt, output, prompt.length + output.length, slots.vocab_size), change, slot, slots
        )


@triton.jit
def write_plan(upload: Upload, slots: Slots) -> None:
    """The grid is (writes and then changes, programs for each)."""
    plan, number = upload.buffer + upload.start, tl.program_id(0)
    if number < upload.write_count:
        _copy_words(plan, _entry(plan + upload.writes, number, WRITE_FIELDS), slots)
    else:
        _make_change(plan, _entry(plan + upload.changes, number - upload.write_count, CHANGE_FIELDS), slots)


@triton.jit
def start_moving_bans(upload: Upload, slots: Slots) -> None:
    """Decide new stop ids and bad words by the output so far. The grid is (slots with moving bans,)."""
    entry = _entry(upload.buffer + upload.start + upload.with_moving_bans, tl.program_id(0), 1)
    slot = slot_at(slots, tl.load(entry))
    update_moving_bans(slot, slots, tl.load(slot + FLAGS), load_end(slot))
