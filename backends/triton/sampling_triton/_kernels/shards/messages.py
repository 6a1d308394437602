"""How a program finds its messages and its notes, and opens its row."""

from typing import NamedTuple

import triton
import triton.language as tl

from ..arguments import Bitmask, Logits, Messages, Pending, Scratch, Slots
from ..batch import Program
from ..filters import Filters
from ..keys import MINUS_INF_ORDER, from_order, to_order
from ..layout import CHUNK_BEST, GREEDY, SCALE
from ..numerics import INF, as_float
from ..row import Row, bitmask_of, logits_of, open_row, scratch_array, unadjusted, with_own_bans
from ..summaries import Ranking
from .layout import HAS_STOP_IDS, NOTE_SIZE, ROOM, STANDING


class Received(NamedTuple):
    """One position's message from every shard."""

    start: tl.tensor
    shard_stride: tl.tensor
    shard_count: tl.tensor


class Choice(NamedTuple):
    """What all offers together tell about a row. It is the same on every shard."""

    status: tl.tensor
    best: tl.tensor  # It is +inf for a forced token too, since 6.4 then gives the right logprobs.
    floor: tl.tensor  # That of min-p. For a short row, that of all filters.
    summed_floor: tl.tensor  # where the total starts that top-p or processed logprobs take
    finalist_count: tl.tensor


@triton.jit
def own_message(start: tl.tensor, size: tl.tensor) -> tl.tensor:
    return start + tl.program_id(0).to(tl.int64) * size


@triton.jit
def received(start: tl.tensor, size: tl.tensor, messages: Messages) -> Received:
    return Received(own_message(start, size), tl.num_programs(0).to(tl.int64) * size, messages.shard_count)


@triton.jit
def received_offers(messages: Messages) -> Received:
    return received(messages.offers, messages.offer_size, messages)


@triton.jit
def received_sums(messages: Messages) -> Received:
    return received(messages.sums, messages.sums_size, messages)


@triton.jit
def read(
    sent: Received, shards: tl.tensor, words: tl.tensor, mask: tl.tensor, other: tl.constexpr
) -> tl.tensor:
    """These words of these shards' messages, with `other` where `mask` is off and past the last shard."""
    pointers = sent.start + shards * sent.shard_stride + words
    return tl.load(pointers, mask=(shards < sent.shard_count) & mask, other=other)


@triton.jit
def read_each(sent: Received, WORD: tl.constexpr, RANKS: tl.constexpr) -> tl.tensor:
    """One word of every shard, or 0, as `[RANKS]`."""
    return read(sent, tl.arange(0, RANKS), WORD, True, 0)


@triton.jit
def least_standing(offers: Received, RANKS: tl.constexpr) -> tl.tensor:
    """That with which a shard counts for the adjusted row. Every shard counts for the raw row."""
    return tl.max(read_each(offers, STANDING, RANKS).to(tl.int32))


@triton.jit
def read_counted(
    offers: Received, shards: tl.tensor, words: tl.tensor, standing: tl.tensor, other: tl.constexpr
) -> tl.tensor:
    """Small words as int32, with `other` for a shard that does not count. The two loads travel together."""
    counts = read(offers, shards, STANDING, True, -1).to(tl.int32) >= standing
    return tl.where(counts, read(offers, shards, words, True, 0).to(tl.int32), other)


@triton.jit
def best_offered(offers: Received, WORD: tl.constexpr, standing: tl.tensor, RANKS: tl.constexpr) -> tl.tensor:
    return from_order(tl.max(read_counted(offers, tl.arange(0, RANKS), WORD, standing, MINUS_INF_ORDER)))


@triton.jit
def notes_of(messages: Messages) -> tl.tensor:
    return own_message(messages.notes, NOTE_SIZE)


@triton.jit
def store_choice(notes: tl.tensor, choice: Choice) -> None:
    tl.store(notes, choice.status)
    tl.store(notes + 1, to_order(choice.best))
    tl.store(notes + 2, choice.floor)
    tl.store(notes + 3, choice.summed_floor)
    tl.store(notes + 4, choice.finalist_count)


@triton.jit
def load_choice(notes: tl.tensor) -> Choice:
    status, best = tl.load(notes).to(tl.int32), from_order(tl.load(notes + 1).to(tl.int32))
    return Choice(status, best, tl.load(notes + 2), tl.load(notes + 3), tl.load(notes + 4).to(tl.int32))


@triton.jit
def takes_first(row: Row, best: tl.tensor) -> tl.tensor:
    """Clause 4.1."""
    return ((row.flags & GREEDY) != 0) | (best == INF)


@triton.jit
def is_short(row: Row, filters: Filters, best: tl.tensor) -> tl.tensor:
    return takes_first(row, best) | ((filters.top_k > 0) & (filters.top_k <= ROOM))


@triton.jit
def unsettled(row: Row, filters: Filters, best: tl.tensor) -> Filters:
    """The filters that the offers alone do not settle."""
    is_settled = is_short(row, filters, best)
    return Filters(
        tl.where(is_settled, 0, filters.top_k),
        tl.where(is_settled, 1.0, filters.top_p_cut),
        filters.log_min_p,
    )


@triton.jit
def open_shard(
    program: Program,
    slot_number: tl.tensor,
    logits: Logits,
    raw: Logits,
    bitmask: Bitmask,
    pending: Pending,
    scratch: Scratch,
    slots: Slots,
    ALIGNED: tl.constexpr,
    SPECULATES: tl.constexpr,
) -> tuple[Row, Row]:
    """The row, and the same over its raw logits."""
    own_logits, own_bitmask = (
        logits_of(logits, program, slots.vocab_size, ALIGNED),
        bitmask_of(bitmask, program),
    )
    ADJUSTS: tl.constexpr = raw.start is None
    row = open_row(
        program, own_logits, own_bitmask, pending, scratch, slots, slot_number, ADJUSTS, SPECULATES
    )
    return row, unadjusted(row, own_logits if ADJUSTS else logits_of(raw, program, slots.vocab_size, ALIGNED))


@triton.jit
def ranking_after_offer(row: Row, best: tl.tensor, messages: Messages) -> Ranking:
    """This shard's part of the adjusted row, as `offer` has left it, against the whole row's best logit."""
    standing = read(received_offers(messages), messages.rank, STANDING, True, 0)
    row = with_own_bans(row, standing == HAS_STOP_IDS)
    return Ranking(row, scratch_array(row, CHUNK_BEST), best, as_float(tl.load(row.slot + SCALE)))
