"""A step's first launch, which reads each logit once and leaves a summary of every chunk and block.

Its time is that of the instructions in its usual path, and a register that is spilled there slows every row.
So what reads the ordered history lies behind one call, which comes last.
"""

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from .arguments import Bitmask, Drafted, Logits, Params, Pending, Rows, Scratch, Slots, Trees
from .batch import given_position, locate, named_slot, prefetch_header, slot_at
from .block import (
    chunks_of_block,
    load_block,
    needs_only_bests,
    scan_writes_losses,
    summarise,
    summarise_with_history,
)
from .drafted import next_draft, summarise_draft
from .layout import (
    FLAGS,
    MOVING_BANS,
    PENALTIES,
    POSITIONS_DRAWN,
    REPEATS,
    SCALE,
    SCAN_SCORES,
    UPPER_BOUNDS,
)
from .noise import noise_stream, stream_of
from .numerics import as_float, as_mask
from .params import header_from_params
from .recent import count_pending, output_length
from .row import (
    bitmask_of,
    for_weighing,
    load_bitmask,
    logits_of,
    open_row,
    with_bans_alone,
    without_ordered_history,
)
from .trees import in_its_tree, with_path


@triton.jit
def _reads_pending(flags: tl.tensor) -> tl.tensor:
    """Whether pending tokens change any logit that the scan summarises."""
    return ((flags & (PENALTIES | UPPER_BOUNDS)) == PENALTIES) | ((flags & MOVING_BANS) != 0)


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
        if params is None and not SPECULATES:  # noqa: SIM102  (Only the first test is made while compiling.)
            if tl.program_id(1) == 0:
                prefetch_header(rows, slots, tl.program_id(0))
        # Waiting comes first, so that `finish` too starts only after all that came before this launch.
        gdc_wait()
        gdc_launch_dependents()
    program = locate(pending, SPECULATES and trees is None)
    own_logits = logits_of(logits, program, slots.vocab_size, ALIGNED)
    chunks = chunks_of_block(own_logits)
    own_bitmask = bitmask_of(bitmask, program)
    has_logits = as_mask(program.position < program.positions)
    loaded = load_block(own_logits, has_logits)
    bitmask_words = load_bitmask(own_bitmask, chunks, (chunks >= 0) & has_logits)
    if trees is not None:
        program = in_its_tree(trees, program)
    if params is None:
        slot_number = named_slot(rows, slots, program)
    else:
        header, position = header_from_params(params, slots, program.row), given_position(rows, program)
        slot_number, flags = header.slot_number, header.flags
    # The logits should travel while the slot is looked up. Without a barrier, the assembler loads them later.
    tl.debug_barrier()
    if slot_number >= 0:
        if params is None:
            flags = tl.load(slot_at(slots, slot_number) + FLAGS)
        if trees is not None:  # noqa: SIM102
            if _reads_pending(flags) | ((flags & (SCAN_SCORES | REPEATS)) != 0):
                program = with_path(trees, pending, program)
        ADJUSTS: tl.constexpr = raw.start is None
        row = open_row(
            program, own_logits, own_bitmask, pending, scratch, slots, slot_number, ADJUSTS, SPECULATES, flags
        )
        if WRITES_PROBS or JUDGES_DRAFTS:
            row = for_weighing(row)
        reads_history = scan_writes_losses(row)
        if SPECULATES:
            tl.store(row.scratch + POSITIONS_DRAWN, 0, mask=tl.program_id(1) == 0)
            reads_history |= _reads_pending(row.flags)
        stream = tl.full((), 0, tl.uint32)
        if ADJUSTS and not JUDGES_DRAFTS:  # noqa: SIM102
            if needs_only_bests(row) & ~reads_history:
                # This copy is the shortest, and nothing that the others keep in registers is loaded yet.
                summarise(with_bans_alone(row), bitmask_words, 1.0, stream, loaded, None)
                return
        scale = as_float(tl.load(row.slot + SCALE)) if params is None else header.scale
        if ((row.flags & SCAN_SCORES) != 0) | JUDGES_DRAFTS:
            if params is None:
                stream = noise_stream(row.slot, output_length(row.slot) + count_pending(row), rows, program)
            else:
                stream = stream_of(header.seed_low, header.seed_high, position)
        usual = without_ordered_history(row)
        if not ADJUSTS:
            loaded_raw = load_block(logits_of(raw, program, slots.vocab_size, ALIGNED), has_logits)
            summarise(usual, bitmask_words, scale, stream, loaded, loaded_raw)
        elif params is not None or ~reads_history:
            summarise(usual, bitmask_words, scale, stream, loaded, None)
        else:
            summarise_with_history(row, slots, scale, stream, SPECULATES)
        if JUDGES_DRAFTS:
            draft = next_draft(drafted, row, program, slot_number, scratch, ALIGNED)
            if draft.token >= 0:
                summarise_draft(draft, stream)
