"""A step's first launch, which reads each logit once and leaves a summary of every chunk and block.

Every chunk and every block gets its best logit. The row's flags may also ask for an upper bound on each
chunk's scores, for each block's weight, and for the best logits and the weights of the raw row.

No program knows the row's best logit yet. So a chunk's score bound is relative to the chunk's best logit, and
a block's weight to the block's. `finish` shifts both.
"""

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from .adjust import (
    MARKED_PER_ROUND,
    adjust_next_marked,
    combine_bans,
    marked_words,
    read_chunks,
    scan_adjusts_marked,
)
from .arguments import Bitmask, Drafted, Logits, Params, Pending, Rows, Scratch, Slots, Trees
from .bans import write_own_bans
from .batch import given_position, locate, named_slot, slot_at
from .drafted import next_draft, summarise_draft
from .keys import to_order
from .layout import (
    BANS,
    BITMASK,
    BLOCK_BEST,
    BLOCK_CHUNKS,
    CHUNK,
    CHUNK_BEST,
    CHUNK_LIST,
    CHUNK_SCORE_BOUND,
    FLAGS,
    MOVING_BANS,
    OUTPUT_LENGTH,
    PENALTIES,
    POSITIONS_DRAWN,
    RAW_BLOCK_BEST,
    RAW_CHUNK_BEST,
    REPEATS,
    SCALE,
    SCAN_RAW,
    SCAN_SCORES,
    SCAN_WEIGHTS,
    UPPER_BOUNDS,
)
from .noise import Seeding, load_seeding, rough_costs, score_bound, stream_of
from .numerics import INF, INTERPRETED, as_float, as_mask, count_bits, without_nans
from .params import header_from_params
from .recent import count_pending, recent_of_row
from .reduce import (
    bests_of_chunks,
    half_gaps_in_chunks,
    magnitudes_of_chunks,
    per_chunk,
    store_block_best,
    store_block_weight,
    weights_of_chunks,
)
from .repeats import write_losses
from .row import (
    Row,
    bitmask_of,
    for_weighing,
    lanes_in_pieces,
    load_bitmask,
    load_logits,
    logits_of,
    open_row,
    scratch_array,
    without_flag,
)
from .trees import in_its_tree, with_path

# A block is *crowded* if one of its chunks has more marked tokens than this. It is then quicker to adjust all
# its tokens, CROWDED_CHUNKS chunks at a time.
MAX_MARKED = tl.constexpr(6)
CROWDED_CHUNKS = tl.constexpr(16)


@triton.jit
def _weights_and_costs(
    row: Row, values: tl.tensor, tokens: tl.tensor, bests: tl.tensor, scale: tl.tensor, stream: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """Each chunk's weight and its lowest rough cost, as far as the row needs them."""
    weights, costs = tl.zeros(bests.shape, tl.int32), tl.full(bests.shape, INF, tl.float32)
    if (row.flags & (SCAN_WEIGHTS | SCAN_SCORES)) != 0:
        gaps = half_gaps_in_chunks(values, bests)
        if (row.flags & SCAN_WEIGHTS) != 0:
            weights = weights_of_chunks(gaps, scale)
        if (row.flags & SCAN_SCORES) != 0:
            token_costs = rough_costs(gaps, scale, stream, tokens)
            if INTERPRETED:
                token_costs = -without_nans(-token_costs)
            costs = per_chunk(token_costs, tl.min)
    return weights, costs


@triton.jit
def _store_chunks(row: Row, chunks: tl.tensor, bests: tl.tensor, costs: tl.tensor) -> None:
    tl.store(scratch_array(row, CHUNK_BEST) + chunks, bests.to(tl.int32, bitcast=True))
    if (row.flags & SCAN_SCORES) != 0:
        tl.store(
            scratch_array(row, CHUNK_SCORE_BOUND) + chunks, score_bound(costs).to(tl.int32, bitcast=True)
        )


@triton.jit
def _summarise_raw(row: Row, chunks: tl.tensor, values: tl.tensor) -> None:
    """Raw logprobs have a temperature of 1, which is a scale of 2."""
    if (row.flags & SCAN_RAW) != 0:
        bests = bests_of_chunks(values)
        tl.store(scratch_array(row, RAW_CHUNK_BEST) + chunks, bests.to(tl.int32, bitcast=True))
        best_order, best_pointer = tl.max(to_order(bests)), row.scratch + RAW_BLOCK_BEST + tl.program_id(1)
        tl.store(best_pointer, best_order)
        weights = weights_of_chunks(half_gaps_in_chunks(values, bests), 2.0)
        store_block_weight(best_pointer, best_order, bests, weights, 2.0)


@triton.jit
def summarise_in_parts(
    row: Row, first_chunk: tl.tensor, scale: tl.tensor, stream: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """Adjust all of a block's tokens, store its chunks' summaries, and return their bests and weights.

    It goes in parts, or this rare branch would decide how many registers every program needs. The parts'
    weights wait in CHUNK_LIST, which only `finish` uses otherwise.
    """
    stored_weights, start = scratch_array(row, CHUNK_LIST), first_chunk
    while start < first_chunk + BLOCK_CHUNKS:
        part = start + tl.arange(0, CROWDED_CHUNKS)
        adjusted, tokens = read_chunks(row, part[:, None], part[:, None] >= 0)
        bests = bests_of_chunks(adjusted)
        weights, costs = _weights_and_costs(row, adjusted, tokens, bests, scale, stream)
        _store_chunks(row, part, bests, costs)
        tl.store(stored_weights + part, weights)
        start += CROWDED_CHUNKS
    tl.debug_barrier()
    chunks = first_chunk + tl.arange(0, BLOCK_CHUNKS)
    return as_float(tl.load(scratch_array(row, CHUNK_BEST) + chunks)), tl.load(stored_weights + chunks)


@triton.jit
def store_block(
    row: Row, block: tl.tensor, bests: tl.tensor, weights: tl.tensor, magnitudes: tl.tensor, scale: tl.tensor
) -> None:
    best_order = store_block_best(row, block, bests, magnitudes)
    if (row.flags & SCAN_WEIGHTS) != 0:
        store_block_weight(row.scratch + BLOCK_BEST + block, best_order, bests, weights, scale)


@triton.jit
def _summarise(
    row: Row,
    scale: tl.tensor,
    stream: tl.tensor,
    first_chunk: tl.tensor,
    loaded: tl.tensor,  # the block's logits in their own type, [BLOCK_CHUNKS, PIECES, PIECE]
    raw: tl.tensor,  # the raw logits likewise, or None if `loaded` are the raw ones
    bitmask_words: tl.tensor,  # [BLOCK_CHUNKS]
) -> None:
    """Summarise one block.

    Marked tokens are adjusted twice: before the others for the chunks' best logits, and after them for the
    weights and the scores. At both times few registers are in use, so this costs less than keeping them.
    """
    chunks = first_chunk + tl.arange(0, BLOCK_CHUNKS)
    allowed = combine_bans(row, bitmask_words, chunks, chunks >= 0)
    seen, biased, most_marked = tl.zeros_like(chunks), tl.zeros_like(chunks), tl.zeros_like(first_chunk)
    if scan_adjusts_marked(row):
        seen, biased = marked_words(row, chunks, chunks >= 0)
        most_marked = tl.max(count_bits((seen | biased) & allowed))
    marked, is_crowded = (seen | biased) & allowed, most_marked > MAX_MARKED
    bests, remaining, taken = tl.full(chunks.shape, -INF, tl.float32), marked, 0
    while ~is_crowded & (most_marked > taken):
        adjusted, _, remaining = adjust_next_marked(row, chunks, remaining, seen, biased)
        bests = tl.maximum(bests, tl.max(adjusted, 1))
        taken += MARKED_PER_ROUND

    values = loaded.to(tl.float32)
    magnitudes = magnitudes_of_chunks(values)
    if raw is None:
        _summarise_raw(row, chunks, values)
    else:
        magnitudes += magnitudes_of_chunks(raw.to(tl.float32))
        _summarise_raw(row, chunks, raw.to(tl.float32))
    if is_crowded:
        bests, weights = summarise_in_parts(row, first_chunk, scale, stream)
    else:
        if ((row.flags & (BANS | BITMASK)) | most_marked) != 0:
            is_plain = ((allowed & ~marked)[:, None, None] & (1 << lanes_in_pieces())) != 0
            values = tl.where(is_plain, values, -INF)
        bests = tl.maximum(bests, bests_of_chunks(values))
        tokens = chunks[:, None, None] * CHUNK + lanes_in_pieces()
        weights, costs = _weights_and_costs(row, values, tokens, bests, scale, stream)
        while ((row.flags & (SCAN_WEIGHTS | SCAN_SCORES)) != 0) & (taken > 0):
            adjusted, ids, marked = adjust_next_marked(row, chunks, marked, seen, biased)
            more_weights, more_costs = _weights_and_costs(row, adjusted, ids, bests, scale, stream)
            weights, costs = weights + more_weights, tl.minimum(costs, more_costs)
            taken -= MARKED_PER_ROUND
        _store_chunks(row, chunks, bests, costs)
    store_block(row, tl.program_id(1), bests, weights, magnitudes, scale)


@triton.jit(noinline=True)
def _summarise_with_losses(
    row: Row, slots: Slots, scale: tl.tensor, stream: tl.tensor, first_chunk: tl.tensor
) -> None:
    """It loads the logits again, so that no value outlives its call and costs other rows a register."""
    end_chunk = first_chunk + BLOCK_CHUNKS
    write_losses(row, recent_of_row(row, slots), first_chunk, end_chunk, BLOCK_CHUNKS, BLOCK_CHUNKS)
    chunks = first_chunk + tl.arange(0, BLOCK_CHUNKS)
    loaded = load_logits(row.logits, chunks[:, None, None] * CHUNK + lanes_in_pieces(), True)
    _summarise(row, scale, stream, first_chunk, loaded, None, load_bitmask(row.bitmask, chunks, chunks >= 0))


@triton.jit
def scan(
    logits: Logits,
    raw: Logits,  # If its `start` is None, `logits` are raw. If not, they are adjusted already.
    bitmask: Bitmask,
    pending: Pending,
    scratch: Scratch,
    rows: Rows,
    slots: Slots,
    ALIGNED: tl.constexpr,  # See `logits_of`.
    SPECULATES: tl.constexpr,  # If not, a row has one position, and nothing is pending.
    OVERLAPS: tl.constexpr,  # Whether a launch may start while the one before it still runs.
    trees: Trees,  # This and the next two are None unless the call has them.
    params: Params,
    drafted: Drafted,
    JUDGES_DRAFTS: tl.constexpr,  # Whether there is a `drafted`, which Triton 3.6 cannot compare with None.
    WRITES_PROBS: tl.constexpr,  # Whether `write_probs` follows, and needs the distribution drawn from.
) -> None:
    """The grid is (rows * positions, blocks)."""
    if OVERLAPS:
        # Waiting comes first, so that `finish` too starts only after all that came before this launch.
        gdc_wait()
        gdc_launch_dependents()
    program = locate(pending, SPECULATES)
    own_logits = logits_of(logits, program, slots.vocab_size, ALIGNED)
    first_chunk = tl.program_id(1) * BLOCK_CHUNKS
    chunks = first_chunk + tl.arange(0, BLOCK_CHUNKS)
    tokens = chunks[:, None, None] * CHUNK + lanes_in_pieces()
    own_bitmask = bitmask_of(bitmask, program)
    has_logits = as_mask(program.position < program.positions)
    loaded = load_logits(own_logits, tokens, has_logits)
    bitmask_words = load_bitmask(own_bitmask, chunks, (chunks >= 0) & has_logits)
    position = given_position(rows, program)
    if trees is not None:
        program = in_its_tree(trees, program)
    if params is None:
        slot_number = named_slot(rows, slots, program)
    else:
        header = header_from_params(params, slots, program.row)
        slot_number, flags, scale, seeding = header.slot_number, header.flags, header.scale, header.seeding
    # The logits should travel while the slot is looked up. Without a barrier, the assembler loads them later.
    tl.debug_barrier()
    if slot_number >= 0:
        if params is None:
            # Not every row needs its seed, but waiting for the flags before loading it would cost more.
            slot = slot_at(slots, slot_number)
            flags, scale = tl.load(slot + FLAGS), as_float(tl.load(slot + SCALE))
            seeding = load_seeding(slot, tl.load(slot + OUTPUT_LENGTH))
        if trees is not None:  # noqa: SIM102  (Only the first test is made while compiling.)
            if ((flags & (MOVING_BANS | SCAN_SCORES)) != 0) | (
                (flags & (PENALTIES | UPPER_BOUNDS)) == PENALTIES
            ):
                program = with_path(trees, pending, program)
        ADJUSTS: tl.constexpr = raw.start is None
        row = open_row(
            program, own_logits, own_bitmask, pending, scratch, slots, slot_number, ADJUSTS, SPECULATES, flags
        )
        if WRITES_PROBS or JUDGES_DRAFTS:
            row = for_weighing(row)
        if SPECULATES:
            tl.store(row.scratch + POSITIONS_DRAWN, 0, mask=first_chunk == 0)
            if (row.flags & MOVING_BANS) != 0:
                write_own_bans(row, slots, first_chunk, first_chunk + BLOCK_CHUNKS, ALLOWS_STOP_IDS=False)
        stream = tl.full((), 0, tl.uint32)
        if ((row.flags & SCAN_SCORES) != 0) | JUDGES_DRAFTS:
            own_position = seeding.position + count_pending(row)
            stream = stream_of(Seeding(seeding.low, seeding.high, own_position), rows, position)
        if not ADJUSTS:
            loaded_raw = load_logits(logits_of(raw, program, slots.vocab_size, ALIGNED), tokens, True)
            _summarise(row, scale, stream, first_chunk, loaded, loaded_raw, bitmask_words)
        elif (row.flags & (REPEATS | UPPER_BOUNDS)) != REPEATS:
            _summarise(without_flag(row, REPEATS), scale, stream, first_chunk, loaded, None, bitmask_words)
        else:
            _summarise_with_losses(row, slots, scale, stream, first_chunk)
        if JUDGES_DRAFTS:
            draft = next_draft(drafted, row, program, slot_number, scratch, ALIGNED)
            if draft.token >= 0:
                summarise_draft(draft, tl.program_id(1), stream)
