"""A step's second launch, which draws each row's token, reports its logprobs, and appends it.

Each program branches on its own row's flags, so one recorded launch serves every mix of parameters.
"""

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from .adjust import chunk_bests_are_raw
from .arguments import Bitmask, Logits, Outputs, Pending, Scratch, Slots
from .draw import draw
from .filters import Filters
from .history import length_with_pending, record_tokens, update_moving_bans
from .layout import (
    BLOCK_BEST,
    CHUNK_BEST,
    EMPTY,
    IDLE,
    LOG_MIN_P,
    LOGPROBS,
    MOVING_BANS,
    NAN,
    OK,
    OUTPUT_LENGTH,
    POSITION_STATUS,
    SCALE,
    TOP_K,
    TOP_P_CUT,
)
from .logprobs import Report, clear_report, report_at, report_processed, report_raw
from .noise import noise_stream
from .numerics import INF, as_float
from .row import Row, bitmask_of, locate, logits_of, open_row, scratch_array, slot_number_of, unadjusted
from .speculation import accept_drafts, finishes_last
from .summaries import Ranking, best_of_blocks


@triton.jit
def _append_token(row: Row, token: tl.tensor, length: tl.tensor) -> None:
    # Other threads may still be reading the counts that this changes.
    tl.debug_barrier()
    record_tokens(row.slot, row.chunk_count, token, length, None)
    tl.store(row.slot + OUTPUT_LENGTH, length + 1)
    if (row.flags & MOVING_BANS) != 0:
        update_moving_bans(row.slot, row.chunk_count, length + 1)


@triton.jit
def finish(
    outputs: Outputs,
    logits: Logits,  # From here to OVERLAPS, the arguments are those of `scan`.
    raw: Logits,
    bitmask: Bitmask,
    pending: Pending,
    scratch: Scratch,
    slots: Slots,
    ALIGNED: tl.constexpr,
    SPECULATES: tl.constexpr,
    OVERLAPS: tl.constexpr,
    PROCESSED_LOGPROBS: tl.constexpr,
) -> None:
    """The grid is (rows * positions,)."""
    if OVERLAPS:
        gdc_launch_dependents()
    program = locate(pending, SPECULATES)
    verifies = (outputs.commit != 0) & SPECULATES
    report = report_at(
        Report(outputs.logprobs, outputs.ranks, outputs.top_ids, outputs.top_logprobs, outputs.max_logprobs),
        program.number,
    )
    clear_report(report)
    slot_number = slot_number_of(slots, program.row)
    if slot_number >= 0:
        own_bitmask = bitmask_of(bitmask, program)
        own_logits = logits_of(logits, program, slots.vocab_size, ALIGNED)
        ADJUSTS: tl.constexpr = raw.start is None
        row = open_row(
            program, own_logits, own_bitmask, pending, scratch, slots, slot_number, ADJUSTS, SPECULATES
        )
        filters = Filters(
            top_k=tl.load(row.slot + TOP_K),
            top_p_cut=as_float(tl.load(row.slot + TOP_P_CUT)),
            log_min_p=as_float(tl.load(row.slot + LOG_MIN_P)),
        )
        scale = as_float(tl.load(row.slot + SCALE))
        top_n = tl.load(row.slot + LOGPROBS)
        length = length_with_pending(row)
        stream = noise_stream(row.slot, length)
        if OVERLAPS:
            gdc_wait()  # All of the above ran beside the scan, which writes nothing that it reads.

        best, has_nan = best_of_blocks(row, BLOCK_BEST)
        ranking = Ranking(row, scratch_array(row, CHUNK_BEST), best, scale)
        token, status = 0, tl.where(best == -INF, EMPTY, tl.where(has_nan, NAN, OK))
        if status != EMPTY:
            drawn = draw(ranking, filters, stream)
            token = drawn.token
            if top_n >= 0:
                if PROCESSED_LOGPROBS:
                    report_processed(report, ranking, filters, drawn, top_n)
                elif ADJUSTS:
                    report_raw(report, unadjusted(row, row.logits), token, top_n, chunk_bests_are_raw(row))
                else:
                    own_raw = logits_of(raw, program, slots.vocab_size, ALIGNED)
                    report_raw(report, unadjusted(row, own_raw), token, top_n, False)
        tl.store(outputs.tokens + program.number * outputs.token_stride, token)
        tl.store(outputs.statuses + program.row, status, mask=~verifies)

        if SPECULATES:
            tl.store(row.scratch + POSITION_STATUS, status)
            first_scratch = scratch.start + (program.number - program.position) * scratch.size
            if verifies:  # noqa: SIM102  (Triton's `and` would evaluate both sides.)
                if finishes_last(first_scratch, pending.positions):
                    first_token = outputs.tokens + program.number - program.position
                    first_report = report_at(report, -program.position)
                    status, emitted = accept_drafts(
                        row,
                        first_scratch,
                        scratch.size,
                        pending.positions,
                        first_token,
                        first_report,
                        top_n >= 0,
                    )
                    tl.store(outputs.statuses + program.row, status)
                    tl.store(outputs.lengths + program.row, emitted)
        elif (outputs.commit != 0) & (status != EMPTY):
            _append_token(row, token, length)
    else:
        if OVERLAPS:
            gdc_wait()  # Without this, the next launch could start while the scan still reads the logits.
        tl.store(outputs.tokens + program.number * outputs.token_stride, tl.where(verifies, -1, 0))
        tl.store(outputs.statuses + program.row, IDLE, mask=program.position == 0)
        tl.store(outputs.lengths + program.row, 0, mask=verifies & (program.position == 0))
