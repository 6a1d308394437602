"""Gives a row of `draw` the header that a request with its parameters would have (4.6).

`_upload.py` works out the same words on the host. The scan keeps the few that it needs in registers. The
finish writes them all to the start of the row's scratch space. The call's `Slots` lie there, so row r has
slot r.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from .arguments import Params, Slots
from .batch import Program, slot_at
from .layout import (
    FLAGS,
    GREEDY,
    GREEDY_BELOW,
    LOG_MIN_P,
    LOGPROBS,
    MAX_GATHERED_K,
    MIN_P_AFTER_TOP_P,
    MIN_P_HALF_GAP,
    MIN_TOKENS,
    OUTPUT_LENGTH,
    PROMPT_LENGTH,
    SCALE,
    SCAN_SCORES,
    SCAN_WEIGHTS,
    SEED_HIGH,
    SEED_LOW,
    TOP_K,
    TOP_P_CUT,
)
from .numerics import FLOAT_MAX, INF, as_mask


class Header(NamedTuple):
    slot_number: tl.tensor  # -1 if the row is INVALID
    flags: tl.tensor
    scale: tl.tensor
    seed_low: tl.tensor
    seed_high: tl.tensor
    temperature: tl.tensor
    top_k: tl.tensor
    top_p_cut: tl.tensor
    min_p: tl.tensor


@triton.jit
def _load_top_k(params: Params, row: tl.tensor) -> tl.tensor:
    words = params.top_ks.to(tl.pointer_type(tl.int32)) + row * params.top_k_stride
    low = tl.load(words).to(tl.int64)
    high = tl.load(words + 1, mask=as_mask(params.top_k_words == 2), other=0).to(tl.int64)
    return tl.where(params.top_k_words == 2, (high << 32) | low.to(tl.uint32).to(tl.int64), low)


@triton.jit
def _store_real(word: tl.tensor, value: tl.tensor) -> None:
    tl.store(word, value.to(tl.float32).to(tl.int32, bitcast=True))


@triton.jit
def header_from_params(params: Params, slots: Slots, row: tl.tensor) -> Header:
    seed = params.seeds.to(tl.pointer_type(tl.int32)) + row * params.seed_stride
    seed_low, seed_high = tl.load(seed), tl.load(seed + params.seed_word_stride)
    temperature, given_k = (
        tl.load(params.temperatures + row * params.temperature_stride),
        _load_top_k(params, row),
    )
    top_p, min_p = (
        tl.load(params.top_ps + row * params.top_p_stride),
        tl.load(params.min_ps + row * params.min_p_stride),
    )
    is_valid = (temperature >= 0) & (temperature < INF) & (given_k >= -1)
    is_valid &= (top_p >= 0) & (top_p <= 1) & (min_p >= 0) & (min_p <= 1)

    # A greedy row needs none of the other parameters, since `draw` reports no logprobs.
    is_greedy = (temperature < GREEDY_BELOW) | (given_k == 1) | (top_p == 0)
    top_k = tl.where(~is_greedy & (given_k > 0) & (given_k < slots.vocab_size), given_k, 0).to(tl.int32)
    temperature, min_p = tl.where(is_greedy, 1.0, temperature), tl.where(is_greedy, 0.0, min_p)
    top_p_cut = tl.where(is_greedy | (top_p == 1), 1.0, top_p * (1 - 2.0**-20))
    weighs_row = (top_k == 0) & (top_p_cut < 1) & ((min_p == 0) | (params.min_p_after_top_p != 0))
    flags = tl.where(is_greedy, GREEDY, tl.where((top_k > 0) & (top_k <= MAX_GATHERED_K), 0, SCAN_SCORES))
    flags |= tl.where(weighs_row, SCAN_WEIGHTS, 0) | tl.where(
        params.min_p_after_top_p != 0, MIN_P_AFTER_TOP_P, 0
    )
    slot_number = tl.where(is_valid, row, -1).to(tl.int32)
    return Header(
        slot_number,
        flags,
        tl.div_rn(2.0, temperature),
        seed_low,
        seed_high,
        temperature,
        top_k,
        top_p_cut,
        min_p,
    )


@triton.jit
def slot_from_params(params: Params, slots: Slots, program: Program) -> tl.tensor:
    """Write the row's header, and return its slot's number."""
    header, slot = header_from_params(params, slots, program.row), slot_at(slots, program.row)
    log_min_p = tl.full((), -INF, tl.float64)
    if header.min_p > 0:
        log_min_p = tl.log(header.min_p.to(tl.float64))
    min_p_half_gap = tl.maximum((log_min_p * header.temperature * 0.5).to(tl.float32), -FLOAT_MAX)

    tl.store(slot + FLAGS, header.flags)
    _store_real(slot + SCALE, header.scale)
    tl.store(slot + TOP_K, header.top_k)
    _store_real(slot + TOP_P_CUT, header.top_p_cut)
    _store_real(slot + LOG_MIN_P, log_min_p)
    _store_real(slot + MIN_P_HALF_GAP, min_p_half_gap)
    tl.store(slot + LOGPROBS, -1)
    tl.store(slot + MIN_TOKENS, 0)
    tl.store(slot + SEED_LOW, header.seed_low)
    tl.store(slot + SEED_HIGH, header.seed_high)
    tl.store(slot + PROMPT_LENGTH, 0)
    tl.store(slot + OUTPUT_LENGTH, 0)
    tl.debug_barrier()
    return header.slot_number
