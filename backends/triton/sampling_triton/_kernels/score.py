"""The two kernels of `score` (6.5), which read each logit once and need no request.

The scored tokens are known beforehand, so the scan itself counts how many tokens rank before each. A token's
*surprise* is minus its log-weight. The entropy is the logarithm of the row's weight plus the mean surprise.
So beside the weights, the scan sums each weight times its surprise, in the same fixed point.
"""

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from .adjust import allowed_words, read_chunks
from .arguments import Bitmask, Logits, Scored, Scores, Scratch, Slots
from .batch import Program, load_integers, load_temperature, program_of_row
from .block import chunks_of_block, load_block, store_bests
from .chunks import only_lanes, widen
from .keys import LOWEST_KEY, MINUS_INF_ORDER, from_order, key_token, least_logit_reaching, make_key
from .layout import (
    BITMASK,
    BLOCK_BEST,
    BLOCK_CHUNKS,
    BLOCK_NAN,
    BLOCK_SURPRISE,
    CHUNK_BEST,
    EMPTY,
    GREEDY_BELOW,
    MAX_BLOCKS,
    NAN,
    OK,
)
from .logprobs import Listing, Report, clear_top, log_of_weight, logprobs_of, write_top
from .numerics import INF, LOG2_E, as_float, as_mask, count, without_nans
from .reduce import (
    bests_of_block,
    clean_block,
    count_in_chunks,
    half_gaps_in_chunks,
    per_chunk,
    store_block_weight,
)
from .row import (
    Row,
    bitmask_of,
    load_logits,
    logits_of,
    open_row_without_request,
    scanned_block,
    scratch_array,
)
from .summaries import Ranking, best_of_blocks, has_few_blocks, read_blocks, row_weight
from .warps import WARP, total_of
from .weights import CHUNK_WEIGHT_ONE, WEIGHT_ONE, in_chunk_units, log_weight

# A token with a lower log-weight weighs nothing. Stopping here keeps 0 times infinity out of the sums.
LEAST_LOG_WEIGHT = tl.constexpr(-80.0)
TOKENS_PER_ROUND = tl.constexpr(8)


@triton.jit
def scale_of(scored: Scored, program: Program) -> tl.tensor:
    temperature = load_temperature(scored, program.row)
    return tl.div_rn(2.0, tl.where((temperature >= GREEDY_BELOW) & (temperature < INF), temperature, 1.0))


@triton.jit
def load_scored(scored: Scored, program: Program, columns: tl.tensor) -> tl.tensor:
    """A negative id stands for one that is past the columns or does not fit."""
    places = program.row * scored.row_stride + columns.to(tl.int64) * scored.token_stride
    return load_integers(scored.tokens, places, scored.token_words, as_mask(columns < scored.token_count))


@triton.jit
def shift_surprises(
    bests: tl.tensor, weights: tl.tensor, surprises: tl.tensor, best: tl.tensor, scale: tl.tensor
) -> tl.tensor:
    """Make the float sums of sets of tokens, which are each relative to their own best, relative to `best`.

    Against `best`, every token of a set is more surprising by the surprise of the set's best.
    """
    shifts = tl.maximum(without_nans(log_weight(bests, best, scale)), LEAST_LOG_WEIGHT)
    return ((surprises - shifts * weights) * tl.exp2(shifts * LOG2_E)).to(tl.int64)


@triton.jit
def surprises_in_block(
    weights: tl.tensor, surprises: tl.tensor, bests: tl.tensor, block_best: tl.tensor, scale: tl.tensor
) -> tl.tensor:
    """As `weights_in_block`."""
    unit: tl.constexpr = WEIGHT_ONE / CHUNK_WEIGHT_ONE
    return shift_surprises(
        bests, weights.to(tl.float32) * unit, surprises.to(tl.float32) * (unit / LOG2_E), block_best, scale
    )


@triton.jit
def sum_chunks(values: tl.tensor, bests: tl.tensor, scale: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Each chunk's weight and its surprise in bits, relative to its best logit. There may be no NaNs."""
    exponents = tl.maximum(half_gaps_in_chunks(values, bests) * (scale * LOG2_E), LEAST_LOG_WEIGHT)
    weights = tl.exp2(exponents)
    return per_chunk(in_chunk_units(weights), tl.sum), per_chunk(in_chunk_units(weights, -exponents), tl.sum)


@triton.jit
def open_scored_row(
    logits: Logits, bitmask: Bitmask, scratch: Scratch, slots: Slots, ALIGNED: tl.constexpr
) -> tuple[Program, Row]:
    program = program_of_row(tl.program_id(0))
    own_logits = logits_of(logits, program, slots.vocab_size, ALIGNED)
    return program, open_row_without_request(
        program, own_logits, bitmask_of(bitmask, program), scratch, slots
    )


@triton.jit
def _load_key(row: Row, scored: Scored, program: Program, column: tl.tensor) -> tl.tensor:
    """The key of a scored token, whatever the bitmask says."""
    token = load_scored(scored, program, column)
    return make_key(load_logits(row.logits, token, as_mask(token >= 0)).to(tl.float32), token)


@triton.jit
def scan_scored(
    logits: Logits,
    bitmask: Bitmask,
    scored: Scored,
    scratch: Scratch,
    slots: Slots,
    ALIGNED: tl.constexpr,
    OVERLAPS: tl.constexpr,
) -> None:
    """The grid is (rows, blocks). A shard cannot count ranks yet, since it lacks the other shards' logits."""
    if OVERLAPS:
        gdc_wait()
        gdc_launch_dependents()
    program, row = open_scored_row(logits, bitmask, scratch, slots, ALIGNED)
    block, chunks, loaded = (
        scanned_block(row.logits),
        chunks_of_block(row.logits),
        load_block(row.logits, True),
    )
    scale, column = scale_of(scored, program), tl.zeros((), tl.int32)
    if logits.first_token is None:
        key = _load_key(row, scored, program, column)
    values, bests, best_order, has_nan = clean_block(widen(loaded))
    if (row.flags & BITMASK) != 0:
        values = only_lanes(values, allowed_words(row, chunks, chunks >= 0))
        bests, best_order = bests_of_block(values)
    store_bests(row, bests, best_order)
    tl.store(row.scratch + BLOCK_NAN + block, has_nan.to(tl.int32))
    if logits.first_token is None:
        while column < scored.token_count:
            # The ties within the token's own chunk are left to the finish.
            least = least_logit_reaching(key, chunks < key_token(key) >> 5)[:, None, None]
            place = (program.row * scored.token_count + column) * tl.num_programs(1) + tl.program_id(1)
            tl.store(scored.ranked_before + place, tl.sum(count_in_chunks(values >= least)))
            column += 1
            if column < scored.token_count:
                key = _load_key(row, scored, program, column)
    weights, surprises = sum_chunks(values, bests, scale)
    store_block_weight(row.scratch + BLOCK_BEST + block, best_order, bests, weights, scale)
    total = total_of(surprises_in_block(weights, surprises, bests, from_order(best_order), scale))
    tl.store(row.scratch + BLOCK_SURPRISE + block, total.to(tl.float32).to(tl.int32, bitcast=True))


@triton.jit
def _surprise_of_blocks(ranking: Ranking, COUNT: tl.constexpr) -> tl.tensor:
    bests = from_order(read_blocks(ranking.row, BLOCK_BEST, COUNT, MINUS_INF_ORDER))
    weights = as_float(read_blocks(ranking.row, BLOCK_BEST + MAX_BLOCKS, COUNT, 0))
    surprises = as_float(read_blocks(ranking.row, BLOCK_SURPRISE, COUNT, 0))
    return total_of(shift_surprises(bests, weights, surprises, ranking.best, ranking.scale))


@triton.jit
def row_surprise(ranking: Ranking) -> tl.tensor:
    """As `row_weight`."""
    if has_few_blocks(ranking.row):
        total = _surprise_of_blocks(ranking, WARP)
    else:
        total = _surprise_of_blocks(ranking, MAX_BLOCKS)
    return total


@triton.jit
def write_row(
    scores: Scores, ranking: Ranking, has_nan: tl.tensor, total: tl.tensor, surprise: tl.tensor
) -> Report:
    """Write the status and the entropy. Returns a report for the top-n list alone, which is still blank."""
    row, best = tl.program_id(0).to(tl.int64), ranking.best
    tl.store(scores.statuses + row, tl.where(best == -INF, EMPTY, tl.where(has_nan, NAN, OK)))
    entropy = log_of_weight(total) + surprise.to(tl.float32) / total.to(tl.float32)
    tl.store(scores.entropies + row, tl.where(tl.abs(best) == INF, 0.0, entropy))
    top = row * scores.top
    report = Report(
        scores.logprobs, scores.ranks, scores.top_ids + top, scores.top_logprobs + top, scores.top
    )
    clear_top(report)
    return report


@triton.jit
def write_columns(
    scores: Scores,
    scored: Scored,
    ranking: Ranking,
    total: tl.tensor,
    columns: tl.tensor,
    keys: tl.tensor,
    ranks: tl.tensor,
) -> None:
    """Write the logprobs and the ranks of the scored tokens in these columns."""
    places = tl.program_id(0).to(tl.int64) * scored.token_count + columns
    is_possible = (keys >= LOWEST_KEY) & ((ranks == 1) | as_mask(ranking.best < INF))  # 6.4
    logprobs = tl.where(is_possible, logprobs_of(ranking, log_of_weight(total), keys, ranks), -INF)
    tl.store(scores.logprobs + places, logprobs, mask=columns < scored.token_count)
    tl.store(scores.ranks + places, tl.where(is_possible, ranks, 0), mask=columns < scored.token_count)


@triton.jit
def _write_tokens(
    scores: Scores, scored: Scored, program: Program, ranking: Ranking, total: tl.tensor
) -> None:
    row, blocks, start = ranking.row, tl.arange(0, MAX_BLOCKS)[None, :], 0
    block_count = row.chunk_count // BLOCK_CHUNKS
    while start < scored.token_count:
        columns = start + tl.arange(0, TOKENS_PER_ROUND)
        tokens, places = load_scored(scored, program, columns), program.row * scored.token_count + columns
        is_token = (tokens >= 0) & (tokens < row.logits.length)
        pointers = scored.ranked_before + places[:, None] * block_count + blocks
        ranks = tl.sum(tl.load(pointers, mask=is_token[:, None] & (blocks < block_count), other=0), 1) + 1
        values, ids = read_chunks(row, (tokens >> 5)[:, None], is_token[:, None])
        own = tl.max(tl.where(ids == tokens[:, None], values, -INF), 1)
        ranks += count((values == own[:, None]) & (ids < tokens[:, None]), 1)
        write_columns(scores, scored, ranking, total, columns, make_key(own, tokens), ranks)
        start += TOKENS_PER_ROUND


@triton.jit
def finish_scored(
    scores: Scores,
    logits: Logits,  # From here on, the arguments are those of `scan_scored`.
    bitmask: Bitmask,
    scored: Scored,
    scratch: Scratch,
    slots: Slots,
    ALIGNED: tl.constexpr,
    OVERLAPS: tl.constexpr,
) -> None:
    """The grid is (rows,)."""
    if OVERLAPS:
        gdc_launch_dependents()
        gdc_wait()
    program, row = open_scored_row(logits, bitmask, scratch, slots, ALIGNED)
    best, has_nan = best_of_blocks(row, BLOCK_BEST)
    ranking = Ranking(row, scratch_array(row, CHUNK_BEST), best, scale_of(scored, program))
    total = row_weight(ranking, BLOCK_BEST)
    report = write_row(scores, ranking, has_nan, total, row_surprise(ranking))
    _write_tokens(scores, scored, program, ranking, total)
    if (scores.top > 0) & (best > -INF):
        # No token was drawn, so the best logit stands in for one.
        best_key, floor = make_key(best, program.position), tl.full((), LOWEST_KEY, tl.int64)
        write_top(report, ranking, Listing(best_key, scores.top, floor, log_of_weight(total)))
