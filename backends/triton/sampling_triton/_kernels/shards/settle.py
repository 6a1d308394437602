"""The kernel that follows the offers. It finds the finalists, and writes this shard's sums for them."""

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from ..arguments import Bitmask, Logits, Messages, Pending, Rows, Scratch, Slots, Stages, Trees
from ..batch import slot_of
from ..filters import Filters, load_filters
from ..keys import HIGHEST_KEY, LOWEST_KEY, key_token
from ..layout import BLOCK_BEST, LOGPROBS, NAN, RAW_BLOCK_BEST, RAW_CHUNK_BEST, SCAN_RAW, SCAN_WEIGHTS
from ..logprobs import count_before
from ..measure import measure
from ..noise import noise_stream
from ..numerics import INF
from ..recent import count_pending, output_length
from ..row import Row, scratch_array
from ..summaries import Ranking
from ..turn import find_program
from .choose import choose
from .edges import all_edges, send_weight, total_weight
from .layout import (
    BESTS,
    COUNTS_BEFORE,
    FINALISTS,
    HAS_NOTHING,
    OFFERED,
    OFFERED_COUNT,
    OFFERED_RAW,
    OWN_FLOOR,
    RAW_BESTS,
    RAW_TOTAL,
    ROOM,
    STANDING,
    TOTAL,
    WEIGHTS_BEFORE,
)
from .messages import (
    Choice,
    best_offered,
    least_standing,
    load_choice,
    notes_of,
    open_shard,
    own_message,
    ranking_after_offer,
    read,
    read_each,
    received_offers,
    received_sums,
    store_choice,
    unsettled,
)


@triton.jit
def shared_raw_ranking(raw_row: Row, messages: Messages, RANKS: tl.constexpr) -> Ranking:
    """This shard's part of the raw row, against the whole row's best logit."""
    best = best_offered(received_offers(messages), RAW_BESTS, HAS_NOTHING, RANKS)
    return Ranking(raw_row, scratch_array(raw_row, RAW_CHUNK_BEST), best, 2.0)


@triton.jit
def raw_key_of(key: tl.tensor, messages: Messages) -> tl.tensor:
    """That of a candidate, from the offer of the shard that owns it."""
    offers, places = received_offers(messages), tl.arange(0, ROOM)
    owner = tl.zeros((ROOM,), tl.int32) + key_token(key) // messages.shard_width
    is_offered = places < read(offers, owner, OFFERED_COUNT, True, 0)
    is_it = is_offered & (read(offers, owner, places + OFFERED, is_offered, 0) == key)
    return tl.sum(read(offers, owner, places + OFFERED_RAW, is_it, 0))


@triton.jit
def summed_total(ranking: Ranking, messages: Messages, RANKS: tl.constexpr) -> tl.tensor:
    """What the shards have sent as their TOTAL."""
    sums = received_sums(messages)
    if (ranking.row.flags & SCAN_WEIGHTS) != 0:
        total = total_weight(sums, TOTAL, all_edges(ranking.row, messages, TOTAL, RANKS), ranking)
    else:
        total = tl.sum(read_each(sums, TOTAL, RANKS))
    return total


@triton.jit
def _send_adjusted_sums(
    message: tl.tensor,
    ranking: Ranking,
    choice: Choice,
    filters: Filters,
    reports: tl.tensor,
    messages: Messages,
    RANKS: tl.constexpr,
) -> None:
    """`filters` are those still unsettled, and `reports` says that the row has processed logprobs."""
    notes, has_top_k, has_top_p = notes_of(messages), filters.top_k > 0, filters.top_p_cut < 1
    own_floor = tl.load(notes + OWN_FLOOR)
    if has_top_p | reports:
        if (ranking.row.flags & SCAN_WEIGHTS) != 0:
            standing = least_standing(received_offers(messages), RANKS)
            send_weight(message + TOTAL, ranking, BLOCK_BEST, messages, BESTS, standing, RANKS)
        else:
            tl.store(
                message + TOTAL, measure(ranking, tl.maximum(choice.summed_floor, own_floor), BY_WEIGHT=True)
            )
    # A whole staircase ends with the row's first token, which has nothing before it.
    place, measured = tl.zeros((), tl.int32), choice.finalist_count - tl.where(has_top_k | has_top_p, 1, 0)
    while place < measured:
        floor = tl.maximum(tl.load(notes + FINALISTS + place) + 1, own_floor)
        if has_top_p:
            tl.store(message + WEIGHTS_BEFORE + place, measure(ranking, floor, BY_WEIGHT=True))
        if has_top_k | reports:
            tl.store(message + COUNTS_BEFORE + place, measure(ranking, floor, BY_WEIGHT=False))
        place += 1


@triton.jit
def _send_raw_sums(
    message: tl.tensor, raw_row: Row, choice: Choice, messages: Messages, RANKS: tl.constexpr
) -> None:
    ranking, place = shared_raw_ranking(raw_row, messages, RANKS), tl.zeros((), tl.int32)
    send_weight(
        message + RAW_TOTAL,
        ranking,
        RAW_BLOCK_BEST,
        messages,
        RAW_BESTS,
        tl.full((), HAS_NOTHING, tl.int32),
        RANKS,
    )
    high_halves = (message + COUNTS_BEFORE).to(tl.pointer_type(tl.int32)) + 1
    while place < choice.finalist_count:
        key = raw_key_of(tl.load(notes_of(messages) + FINALISTS + place), messages)
        tl.store(high_halves + 2 * place, count_before(ranking, key))
        place += 1


@triton.jit
def settle(
    messages: Messages,
    stages: Stages,
    logits: Logits,  # From here to `trees`, the arguments are those of `scan`.
    raw: Logits,
    bitmask: Bitmask,
    pending: Pending,
    scratch: Scratch,
    rows: Rows,
    slots: Slots,
    ALIGNED: tl.constexpr,
    SPECULATES: tl.constexpr,
    OVERLAPS: tl.constexpr,
    trees: Trees,
    PROCESSED_LOGPROBS: tl.constexpr,
    RANKS: tl.constexpr,  # a power of two, no less than the number of shards
) -> None:
    """The grid is (rows * positions,)."""
    if OVERLAPS:
        gdc_launch_dependents()
    program = find_program(pending, trees, SPECULATES)[0]
    slot_number, notes = slot_of(rows, slots, program), notes_of(messages)
    if slot_number >= 0:
        row, raw_row = open_shard(
            program, slot_number, logits, raw, bitmask, pending, scratch, slots, ALIGNED, SPECULATES
        )
        filters, top_n = load_filters(row.slot), tl.load(row.slot + LOGPROBS)
        left = unsettled(row, filters, 0.0)
        needs_sums = (top_n >= 0) | (left.top_k > 0) | (left.top_p_cut < 1)
        stream = noise_stream(row.slot, output_length(row.slot) + count_pending(row), rows, program)
        if OVERLAPS:
            gdc_wait()

        if stages.chooses != 0:
            offers = received_offers(messages)
            standing = least_standing(offers, RANKS)
            offered = ranking_after_offer(row, best_offered(offers, BESTS, standing, RANKS), messages)
            store_choice(notes, choose(notes + FINALISTS, offers, standing, offered, filters, stream, RANKS))
            tl.store(
                notes + OWN_FLOOR,
                tl.where(read(offers, messages.rank, STANDING, True, 0) >= standing, LOWEST_KEY, HIGHEST_KEY),
            )
        if (stages.adds_up != 0) & needs_sums:
            tl.debug_barrier()
            message, choice = own_message(messages.sums, messages.sums_size), load_choice(notes)
            words = tl.arange(0, 4 * ROOM)
            tl.store(message + words, 0, mask=words < messages.sums_size)
            tl.debug_barrier()
            if (choice.status <= NAN) & (choice.best < INF):
                ranking, reports = (
                    ranking_after_offer(row, choice.best, messages),
                    (top_n >= 0) & PROCESSED_LOGPROBS,
                )
                _send_adjusted_sums(
                    message, ranking, choice, unsettled(row, filters, choice.best), reports, messages, RANKS
                )
            if not PROCESSED_LOGPROBS:  # noqa: SIM102  (Only the first test is made while compiling.)
                if (choice.status <= NAN) & ((row.flags & SCAN_RAW) != 0):
                    _send_raw_sums(message, raw_row, choice, messages, RANKS)
    elif OVERLAPS:
        gdc_wait()
