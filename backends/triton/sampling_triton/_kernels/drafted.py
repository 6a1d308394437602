"""Finds and summarises q, the distribution that a position's next draft was drawn from (8.2).

q gets a scratch space of its own. The scan leaves there its blocks' best logits and weights, and whether it
is no distribution at all. It also leaves an upper bound on each chunk's noise in the draw of a replacement.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from .arguments import Drafted, Scratch
from .batch import Program, load_temperature
from .block import chunks_of_block, load_block
from .chunks import widen
from .layout import (
    BLOCK_BEST,
    BLOCK_NAN,
    CHUNK,
    CHUNK_SCORE_BOUND,
    GREEDY,
    GREEDY_BELOW,
    PACKED_ROWS,
    SLOTS,
)
from .noise import rough_costs, score_bound
from .numerics import INF
from .reduce import clean_block, half_gaps_in_chunks, per_chunk, store_block_weight, weights_of_chunks
from .row import Row, lanes_in_pieces, logits_of, pending_token, scratch_array

# No vocabulary reaches these ids, so their noise is apart from that which a draft was drawn with.
ACCEPTANCE_ID = tl.constexpr(2**20)
RESIDUAL_IDS = tl.constexpr(2**21)


class Draft(NamedTuple):
    token: tl.tensor  # -1 if the position follows 8.1. The other members may then not be used.
    row: Row  # Its logits are q's values, and its scratch space is q's.
    scale: tl.tensor  # 2 / temperature, or 0 if the values are probabilities


@triton.jit
def next_draft(
    drafted: Drafted,
    row: Row,
    program: Program,
    slot_number: tl.tensor,
    scratch: Scratch,
    ALIGNED: tl.constexpr,
) -> Draft:
    """A greedy row has none, since 8.1 gives it the same token."""
    is_packed = drafted.entries_are == PACKED_ROWS
    entry = tl.where(drafted.entries_are == SLOTS, slot_number.to(tl.int64), program.row)
    entry = tl.where(is_packed, program.source_row + program.position + 1, entry)
    place = tl.where(is_packed, 0, program.position)
    is_there = (program.position + 1 < program.positions) & (entry < drafted.entry_count)
    token, scale = tl.full((), -1, tl.int32), tl.zeros((), tl.float32)
    if is_there & (place < drafted.draft_count) & ((row.flags & GREEDY) == 0):
        token = pending_token(row, program.position, EARLY=True)
        if drafted.are_logits != 0:
            temperature = load_temperature(drafted, entry)
            token = tl.where((temperature >= GREEDY_BELOW) & (temperature < INF), token, -1)
            scale = tl.div_rn(2.0, temperature)
    at_entry = Program(
        program.number, entry, entry, place, program.positions, program.first_pending, program.pending_count
    )
    values = logits_of(drafted, at_entry, row.logits.length, ALIGNED)
    own_scratch, flags = drafted.scratch + program.number * scratch.size, tl.zeros_like(row.flags)
    own = Row(values, row.bitmask, row.pending, row.slot, own_scratch, row.allowed, row.chunk_count, flags)
    return Draft(token, own, scale)


@triton.jit
def summarise_draft(draft: Draft, stream: tl.tensor) -> None:
    row, block, chunks = draft.row, tl.program_id(1), chunks_of_block(draft.row.logits)
    tokens, values = chunks[:, None, None] * CHUNK + lanes_in_pieces(), widen(load_block(row.logits, True))
    if draft.scale == 0:
        # A value that is no probability counts as a NaN.
        is_sound = ((values >= 0) & (values <= 1)) | (tokens >= row.logits.length)
        values = tl.where(is_sound, 0.0, float("nan"))
    values, bests, best_order, has_nan = clean_block(values)
    tl.store(row.scratch + BLOCK_BEST + block, best_order)
    tl.store(row.scratch + BLOCK_NAN + block, has_nan.to(tl.int32))
    if draft.scale != 0:
        weights = weights_of_chunks(half_gaps_in_chunks(values, bests), draft.scale)
        store_block_weight(row.scratch + BLOCK_BEST + block, best_order, bests, weights, draft.scale)
    costs = per_chunk(rough_costs(tl.zeros_like(values), draft.scale, stream, tokens + RESIDUAL_IDS), tl.min)
    tl.store(scratch_array(row, CHUNK_SCORE_BOUND) + chunks, score_bound(costs).to(tl.int32, bitcast=True))
