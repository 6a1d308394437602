"""The kernel that follows a shard's scan, and writes its offer."""

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from ..adjust import read_keys
from ..arguments import Bitmask, Logits, Messages, Pending, Rows, Scratch, Slots, Trees
from ..batch import slot_of
from ..filters import Filters, apply_min_p, load_filters
from ..keys import LOWEST_KEY, key_token, make_key, to_order
from ..layout import BLOCK_BEST, LOGPROBS, RAW_BLOCK_BEST, SCALE, SCAN_RAW, SCAN_WEIGHTS
from ..logprobs import raw_ranking
from ..noise import noise_stream
from ..numerics import INF, as_float
from ..recent import count_pending, output_length
from ..rescan import rank_row
from ..row import Row, holds
from ..summaries import Ranking
from ..thinking import forced_token
from ..top_k import take_best
from ..turn import find_program
from .edges import offer_bests
from .first_keys import write_first_keys
from .layout import (
    BESTS,
    HAS_NAN,
    HAS_NOTHING,
    HAS_STOP_IDS,
    HAS_TOKENS,
    OFFERED,
    OFFERED_COUNT,
    OFFERED_RAW,
    RAW_BESTS,
    ROOM,
    STANDING,
    TOP_COUNT,
)
from .messages import is_short, open_shard, own_message, takes_first
from .staircase import write_staircase


@triton.jit
def _write_candidates(target: tl.tensor, ranking: Ranking, filters: Filters, stream: tl.tensor) -> tl.tensor:
    """Returns their number."""
    if is_short(ranking.row, filters, ranking.best):
        wanted, token = (
            tl.where(takes_first(ranking.row, ranking.best), 1, filters.top_k),
            tl.full((), -1, tl.int32),
        )
        if wanted == 1:
            token = take_best(ranking)
        if token >= 0:
            tl.store(target, make_key(ranking.best, token))
            offered = wanted
        else:
            offered = write_first_keys(target, ranking, wanted)
    else:
        # The row's best logit is no lower than the shard's, so neither is its floor of min-p.
        floor = apply_min_p(ranking, filters, ranking.best, tl.full((), LOWEST_KEY, tl.int64))[0]
        offered = write_staircase(target, ranking, stream, floor)
    return offered


@triton.jit
def offer_top(messages: Messages, ranking: Ranking, top_n: tl.tensor) -> None:
    """The offers of `kept` have no room for a list, whatever the request asks for."""
    message, listed = own_message(messages.offers, messages.offer_size), tl.zeros((), tl.int32)
    top_n = tl.minimum(top_n, messages.offer_size - messages.top_start)
    if (top_n > 0) & (ranking.best > -INF):
        listed = write_first_keys(message + messages.top_start, ranking, top_n)
    tl.store(message + TOP_COUNT, listed)


@triton.jit
def _offer_raw(messages: Messages, raw_row: Row, offered: tl.tensor, top_n: tl.tensor) -> None:
    tl.debug_barrier()
    message = own_message(messages.offers, messages.offer_size)
    places, ranking = tl.arange(0, ROOM), raw_ranking(raw_row, False)
    tokens = key_token(tl.load(message + OFFERED + places, mask=places < offered, other=0))
    tl.store(
        message + OFFERED_RAW + places,
        read_keys(raw_row, tl.where(places < offered, tokens, 0), places < offered),
    )
    offer_bests(message + RAW_BESTS, ranking, RAW_BLOCK_BEST)
    offer_top(messages, ranking, top_n)


@triton.jit
def offer(
    messages: Messages,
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
    YIELDS: tl.constexpr,
) -> None:
    """The grid is (rows * positions,)."""
    if OVERLAPS:
        gdc_launch_dependents()
    program = find_program(pending, trees, SPECULATES)[0]
    slot_number, message = slot_of(rows, slots, program), own_message(messages.offers, messages.offer_size)
    if slot_number >= 0:
        row, raw_row = open_shard(
            program, slot_number, logits, raw, bitmask, pending, scratch, slots, ALIGNED, SPECULATES
        )
        filters, scale, top_n = (
            load_filters(row.slot),
            as_float(tl.load(row.slot + SCALE)),
            tl.load(row.slot + LOGPROBS),
        )
        length = output_length(row.slot) + count_pending(row)
        stream, forced = noise_stream(row.slot, length, rows, program), forced_token(row, slots)
        if OVERLAPS:
            gdc_wait()

        ranking, has_nan, is_lifted = rank_row(
            row, slots, forced >= 0, scale, stream, length, YIELDS and raw.start is None
        )
        offered = tl.zeros((), tl.int32)
        if forced >= 0:
            tl.store(message + OFFERED, make_key(tl.full((), INF, tl.float32), forced))
            tl.store(message + BESTS, to_order(tl.full((), INF, tl.float32)))
            offered = tl.where(holds(row.logits, forced), 1, 0)
        elif ranking.best > -INF:
            if (row.flags & SCAN_WEIGHTS) != 0:
                offer_bests(message + BESTS, ranking, BLOCK_BEST)
            else:
                tl.store(message + BESTS, to_order(ranking.best))
            offered = _write_candidates(message + OFFERED, ranking, filters, stream)
        tl.store(
            message + STANDING,
            tl.where(offered == 0, HAS_NOTHING, tl.where(is_lifted, HAS_STOP_IDS, HAS_TOKENS)),
        )
        tl.store(message + HAS_NAN, has_nan)
        tl.store(message + OFFERED_COUNT, offered)
        if PROCESSED_LOGPROBS:
            offer_top(messages, ranking, top_n)
        elif (row.flags & SCAN_RAW) != 0:
            _offer_raw(messages, raw_row, offered, top_n)
    elif OVERLAPS:
        gdc_wait()
