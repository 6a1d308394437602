"""A step's second launch, which draws each row's token, reports its logprobs, and appends it.

Each program branches on its own row's flags, so one recorded launch serves every mix of parameters.

The usual ways are inlined, and take just under 64 KB of code. On Hopper, code past that point runs at about
half the speed the first time through, and so does every function that is not inlined.
"""

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from .adjust import chunk_bests_are_raw
from .arguments import Bitmask, Drafted, Logits, Outputs, Params, Pending, Rows, Scratch, Slots, Trees
from .batch import slot_of
from .distribution import distribution_of, no_distribution, store_distribution
from .drafted import next_draft
from .draw import draw
from .filters import Drawn, load_filters
from .layout import (
    EMPTY,
    IDLE,
    INVALID,
    LOGPROBS,
    NAN,
    OK,
    POSITION_REJECTED,
    SCALE,
)
from .logprobs import clear_report, report_forced, report_of, report_processed, report_raw
from .noise import noise_stream
from .numerics import INF, as_float
from .params import slot_from_params
from .recent import count_pending, load_end
from .rejection import judge
from .rescan import rank_row
from .row import bitmask_of, for_weighing, logits_of, open_row
from .thinking import forced_token
from .turn import find_program, hand_back, hand_back_nothing


@triton.jit
def finish(
    outputs: Outputs,
    logits: Logits,  # From here to WRITES_PROBS, the arguments are those of `scan`.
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
    params: Params,
    drafted: Drafted,
    JUDGES_DRAFTS: tl.constexpr,
    WRITES_PROBS: tl.constexpr,
    PROCESSED_LOGPROBS: tl.constexpr,
    YIELDS: tl.constexpr,  # Whether 2.9 applies.
) -> None:
    """The grid is (rows * positions,)."""
    if OVERLAPS:
        gdc_launch_dependents()
    report = report_of(outputs, tl.program_id(0).to(tl.int64))
    if outputs.has_reports != 0:
        clear_report(report)
    program, result_row = find_program(pending, trees, SPECULATES)
    slot_number = (
        slot_of(rows, slots, program) if params is None else slot_from_params(params, slots, program)
    )
    if slot_number >= 0:
        own_bitmask = bitmask_of(bitmask, program)
        own_logits = logits_of(logits, program, slots.vocab_size, ALIGNED)
        ADJUSTS: tl.constexpr = raw.start is None
        row = open_row(
            program, own_logits, own_bitmask, pending, scratch, slots, slot_number, ADJUSTS, SPECULATES
        )
        if WRITES_PROBS or JUDGES_DRAFTS:
            row = for_weighing(row)
        filters = load_filters(row.slot)
        scale = as_float(tl.load(row.slot + SCALE))
        top_n = tl.load(row.slot + LOGPROBS)
        end = load_end(row.slot)
        length = end.output_length + count_pending(row)
        stream = noise_stream(row.slot, length, rows, program)
        forced = forced_token(row, slots) if ADJUSTS and params is None else tl.full((), -1, tl.int32)
        if OVERLAPS:
            gdc_wait()  # All of the above ran beside the scan, which writes nothing that it reads.

        token, is_forced = tl.maximum(forced, 0), forced >= 0
        ranking, has_nan, _ = rank_row(row, slots, is_forced, scale, stream, length, YIELDS and ADJUSTS)
        status = tl.where((ranking.best == -INF) & ~is_forced, EMPTY, tl.where(has_nan, NAN, OK))
        if JUDGES_DRAFTS:
            tl.store(row.scratch + POSITION_REJECTED, 0)
        if WRITES_PROBS:
            store_distribution(row, no_distribution())
        if (status != EMPTY) & ~is_forced:
            drawn = draw(ranking, filters, stream)
            if JUDGES_DRAFTS:
                draft = next_draft(drafted, row, program, slot_number, scratch, ALIGNED)
                if (draft.token >= 0) & (ranking.best < INF):
                    emitted, is_rejected = judge(ranking, filters, drawn, draft, stream)
                    tl.store(row.scratch + POSITION_REJECTED, is_rejected)
                    drawn = Drawn(emitted, drawn.floor, drawn.weight_limit)
            if WRITES_PROBS:
                store_distribution(row, distribution_of(ranking, filters, drawn))
            token = drawn.token
            if PROCESSED_LOGPROBS:  # noqa: SIM102  (Only the first test is made while compiling.)
                if top_n >= 0:
                    report_processed(report, ranking, filters, drawn, top_n)
        if (status != EMPTY) & (top_n >= 0):
            if PROCESSED_LOGPROBS:
                if is_forced:
                    report_forced(report, token, top_n)
            elif ADJUSTS:
                report_raw(report, row, row.logits, token, top_n, chunk_bests_are_raw(row))
            else:
                own_raw = logits_of(raw, program, slots.vocab_size, ALIGNED)
                report_raw(report, row, own_raw, token, top_n, False)
        hand_back(
            outputs,
            program,
            result_row,
            row,
            end,
            token,
            status,
            top_n >= 0,
            pending,
            scratch,
            slots,
            SPECULATES,
            JUDGES_DRAFTS,
        )
    else:
        if OVERLAPS:
            gdc_wait()  # Without this, the next launch could start while the scan still reads the logits.
        hand_back_nothing(
            outputs, program, result_row, pending, IDLE if params is None else INVALID, SPECULATES
        )
