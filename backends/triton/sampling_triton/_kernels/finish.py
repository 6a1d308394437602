"""A step's second launch, one program per row: draws the token, reports on it, and appends it.

Each program branches on its own row's flags, so one recorded launch serves every mix of parameters.
"""

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_wait

from sampling_core import Status

from .draw import Filters, draw
from .history import move_bans, record
from .layout import (
    CHUNK_BEST,
    GREEDY,
    LOG_MIN_P,
    LOGPROBS,
    MAX_SCAN_BLOCKS,
    MOVING_BANS,
    NAN_BLOCKS,
    OUTPUT_LENGTH,
    SCALE,
    TOP_K,
    TOP_P_CUT,
)
from .logprobs import Report, clear_report, report_processed, report_raw
from .numerics import INF, LOWEST_KEY, as_float, key_token
from .row import array, noise_stream, open_row, slot_of, unadjusted
from .scan import UNSPECIALISED_INPUTS, show_alignment
from .summaries import Ranking, group_bests, leading_chunk, read_keys

OK = tl.constexpr(int(Status.OK))
NAN = tl.constexpr(int(Status.NAN))
EMPTY = tl.constexpr(int(Status.EMPTY))
IDLE = tl.constexpr(int(Status.IDLE))


@triton.jit(do_not_specialize=["tokens", "token_stride", "max_logprobs", "commit", *UNSPECIALISED_INPUTS])
def finish(
    tokens: tl.tensor,  # [rows]
    token_stride: tl.int64,
    statuses: tl.tensor,  # int32 [rows]
    logprobs: tl.tensor,  # float32 [rows]
    ranks: tl.tensor,  # int32 [rows]
    top_ids: tl.tensor,  # int64 [rows, max_logprobs]
    top_logprobs: tl.tensor,  # float32 [rows, max_logprobs]
    max_logprobs: tl.int32,
    commit: tl.int32,
    logits: tl.tensor,  # from here on, as for `scan`
    row_stride: tl.int64,
    column_stride: tl.tensor,
    raw: tl.tensor,
    raw_row_stride: tl.int64,
    raw_column_stride: tl.tensor,
    grammar: tl.tensor,
    grammar_row_stride: tl.int64,
    grammar_stride: tl.int64,
    grammar_words: tl.int32,
    state: tl.tensor,
    row_slots: tl.tensor,
    max_rows: tl.int32,
    slot_size: tl.int32,
    pitch: tl.int32,
    vocab_size: tl.int32,
    ALIGNED: tl.constexpr,
    BLOCK_CHUNKS: tl.constexpr,
    OVERLAP: tl.constexpr,
    PROCESSED: tl.constexpr,
) -> None:
    row_stride, raw_row_stride, vocab_size = show_alignment(row_stride, raw_row_stride, vocab_size, ALIGNED)
    index = tl.program_id(0).to(tl.int64)
    first_top = index * max_logprobs
    report = Report(logprobs + index, ranks + index, top_ids + first_top, top_logprobs + first_top)
    clear_report(report, max_logprobs)
    token = 0
    status = tl.full((), IDLE, tl.int32)
    slot = slot_of(row_slots, max_rows, index)
    if slot >= 0:
        row = open_row(
            logits + index * row_stride, column_stride, vocab_size, state + slot * slot_size, pitch,
            grammar + index * grammar_row_stride, grammar_stride, grammar_words, raw is None,
        )  # fmt: skip
        filters = Filters(
            tl.load(row.slot + TOP_K),
            as_float(tl.load(row.slot + TOP_P_CUT)),
            as_float(tl.load(row.slot + LOG_MIN_P)),
        )
        scale = as_float(tl.load(row.slot + SCALE))
        wanted = tl.load(row.slot + LOGPROBS)
        length = tl.load(row.slot + OUTPUT_LENGTH)
        stream = noise_stream(row)
        if OVERLAP:
            gdc_wait()  # All of the above ran beside the scan, which writes none of it.

        blocks = tl.arange(0, MAX_SCAN_BLOCKS)
        nans = tl.load(row.slot + NAN_BLOCKS + blocks, mask=blocks < pitch // BLOCK_CHUNKS, other=0)
        groups = group_bests(row, array(row, CHUNK_BEST))
        ranking = Ranking(row, array(row, CHUNK_BEST), tl.max(groups), scale)
        status = tl.where(ranking.best == -INF, EMPTY, tl.where(tl.max(nans) != 0, NAN, OK))
        if status != EMPTY:
            if ((row.flags & GREEDY) != 0) | (ranking.best == INF):
                first = tl.max(read_keys(row, leading_chunk(row, ranking.bests)))
                token = key_token(first)
                cutoff = tl.where(filters.top_k == 1, first, LOWEST_KEY)
                limit = tl.zeros_like(first)
            else:
                token, cutoff, limit = draw(ranking, filters, stream, groups)

            if wanted >= 0:
                if PROCESSED:
                    report_processed(report, ranking, filters, token, wanted, cutoff, limit)
                elif raw is None:
                    report_raw(report, unadjusted(row, row.logits, column_stride), token, wanted)
                else:
                    raw_row = unadjusted(row, raw + index * raw_row_stride, raw_column_stride)
                    report_raw(report, raw_row, token, wanted)

            if commit != 0:
                tl.debug_barrier()
                record(row.slot, pitch, token, length, None)
                tl.store(row.slot + OUTPUT_LENGTH, length + 1)
                if (row.flags & MOVING_BANS) != 0:
                    move_bans(row.slot, pitch, length + 1)
    elif OVERLAP:
        gdc_wait()  # Or the next launch could start while the scan still reads the logits.
    tl.store(tokens + index * token_stride, token)
    tl.store(statuses + index, status)
