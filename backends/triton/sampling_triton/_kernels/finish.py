"""A step's second launch, one program per row and position: draws the token, reports on it, and appends it.

Each program branches on its own row's flags, so one recorded launch serves every mix of parameters.
"""

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from sampling_core import Status

from .draw import draw
from .filters import Filters
from .history import move_bans, noise_stream, pending_length, record
from .inputs import UNSPECIALISED_INPUTS, locate, logits_at
from .layout import (
    BLOCK_BEST,
    CHUNK_BEST,
    LOG_MIN_P,
    LOGPROBS,
    MOVING_BANS,
    OUTPUT_LENGTH,
    SCALE,
    TOP_K,
    TOP_P_CUT,
    VERDICT,
)
from .logprobs import Report, clear_report, report_at, report_processed, report_raw
from .numerics import INF, as_float
from .row import Run, has_raw_bests, open_row, slot_of, summary, unadjusted
from .speculation import end_run, finishes_last
from .summaries import Ranking, best_of_blocks

OK = tl.constexpr(int(Status.OK))
NAN = tl.constexpr(int(Status.NAN))
EMPTY = tl.constexpr(int(Status.EMPTY))
IDLE = tl.constexpr(int(Status.IDLE))

_OUTPUTS = [
    *("tokens", "token_stride", "statuses", "lengths", "logprobs", "ranks", "top_ids", "top_logprobs"),
    *("max_logprobs", "commit"),
]


@triton.jit(do_not_specialize=[*_OUTPUTS, *UNSPECIALISED_INPUTS])
def finish(
    tokens: tl.tensor,  # [rows * positions]
    token_stride: tl.int64,
    statuses: tl.tensor,  # int32 [rows]
    lengths: tl.tensor,  # int32 [rows], for `verify`
    logprobs: tl.tensor,  # float32 [rows * positions]
    ranks: tl.tensor,  # int32 [rows * positions]
    top_ids: tl.tensor,  # int64 [rows * positions, max_logprobs]
    top_logprobs: tl.tensor,  # float32 [rows * positions, max_logprobs]
    max_logprobs: tl.int32,
    commit: tl.int32,  # if it SPECULATES too, this is `verify`
    logits: tl.tensor,  # from here on, as for `scan`
    row_stride: tl.int64,
    position_stride: tl.int64,
    column_stride: tl.tensor,
    raw: tl.tensor,
    raw_row_stride: tl.int64,
    raw_column_stride: tl.tensor,
    grammar: tl.tensor,
    grammar_row_stride: tl.int64,
    grammar_position_stride: tl.int64,
    grammar_stride: tl.int64,
    grammar_words: tl.int32,
    pending: tl.tensor,
    pending_row_stride: tl.int64,
    pending_stride: tl.int64,
    pending_count: tl.int32,
    positions: tl.int32,
    scratch: tl.tensor,
    scratch_size: tl.int32,
    state: tl.tensor,
    row_slots: tl.tensor,
    max_rows: tl.int32,
    slot_size: tl.int32,
    pitch: tl.int32,
    vocab_size: tl.int32,
    ALIGNED: tl.constexpr,
    SPECULATES: tl.constexpr,
    OVERLAP: tl.constexpr,
    PROCESSED: tl.constexpr,
) -> None:
    if OVERLAP:
        gdc_launch_dependents()
    place, index, position, pending_count = locate(positions, pending_count, SPECULATES)
    verifies = (commit != 0) & SPECULATES
    report = report_at(Report(logprobs, ranks, top_ids, top_logprobs, max_logprobs), place)
    clear_report(report)
    slot = slot_of(row_slots, max_rows, index)
    if slot >= 0:
        mask_start = grammar + index * grammar_row_stride + position * grammar_position_stride
        offset = index * row_stride + position * position_stride
        row = open_row(
            logits_at(logits, offset, column_stride, vocab_size, ALIGNED),
            Run(mask_start, grammar_stride, grammar_words),
            Run(pending + index * pending_row_stride, pending_stride, pending_count),
            state + slot * slot_size, scratch + (place if SPECULATES else slot) * scratch_size,
            pitch, raw is None, SPECULATES,
        )  # fmt: skip
        filters = Filters(
            tl.load(row.slot + TOP_K),
            as_float(tl.load(row.slot + TOP_P_CUT)),
            as_float(tl.load(row.slot + LOG_MIN_P)),
        )
        scale = as_float(tl.load(row.slot + SCALE))
        wanted = tl.load(row.slot + LOGPROBS)
        length = pending_length(row)
        stream = noise_stream(row.slot, length)
        if OVERLAP:
            gdc_wait()  # All of the above ran beside the scan, which writes none of it.

        best, has_nan = best_of_blocks(row, BLOCK_BEST)
        ranking = Ranking(row, summary(row, CHUNK_BEST), best, scale)
        token, status = 0, tl.where(best == -INF, EMPTY, tl.where(has_nan, NAN, OK))
        if status != EMPTY:
            drawn = draw(ranking, filters, stream)
            token = drawn.token
            if wanted >= 0:
                if PROCESSED:
                    report_processed(report, ranking, filters, drawn, wanted)
                elif raw is None:
                    report_raw(report, unadjusted(row, row.logits), token, wanted, has_raw_bests(row))
                else:
                    raw_row = logits_at(raw, index * raw_row_stride, raw_column_stride, vocab_size, ALIGNED)
                    report_raw(report, unadjusted(row, raw_row), token, wanted, False)
        tl.store(tokens + place * token_stride, token)
        tl.store(statuses + index, status, mask=~verifies)

        if SPECULATES:
            tl.store(row.scratch + VERDICT, status)
            first_scratch = scratch + (place - position) * scratch_size
            if verifies:  # noqa: SIM102  (Triton's `and` would evaluate both sides.)
                if finishes_last(first_scratch, positions):
                    status, emitted = end_run(
                        row, first_scratch, scratch_size, positions, tokens + place - position,
                        report_at(report, -position), wanted >= 0,
                    )  # fmt: skip
                    tl.store(statuses + index, status)
                    tl.store(lengths + index, emitted)
        elif (commit != 0) & (status != EMPTY):
            tl.debug_barrier()
            record(row.slot, pitch, token, length, None)
            tl.store(row.slot + OUTPUT_LENGTH, length + 1)
            if (row.flags & MOVING_BANS) != 0:
                move_bans(row.slot, pitch, length + 1)
    else:
        if OVERLAP:
            gdc_wait()  # Or the next launch could start while the scan still reads the logits.
        tl.store(tokens + place * token_stride, tl.where(verifies, -1, 0))
        tl.store(statuses + index, IDLE, mask=position == 0)
        tl.store(lengths + index, 0, mask=verifies & (position == 0))
