"""How a kernel with one program for each position finds its request, and how it hands back the token."""

import triton
import triton.language as tl

from .arguments import Outputs, Pending, Scratch, Slots, Trees
from .bans import update_moving_bans
from .batch import Program, locate
from .history import append_tokens
from .layout import NAN
from .numerics import as_mask
from .recent import End
from .row import Row
from .speculation import accept_drafts
from .trees import in_its_tree, with_path


@triton.jit
def find_program(pending: Pending, trees: Trees, SPECULATES: tl.constexpr) -> tuple[Program, tl.tensor]:
    """Also returns the row of the result's statuses. In a tree, each node has one of its own."""
    program = locate(pending, SPECULATES and trees is None)
    result_row = program.row
    if trees is not None:
        program = with_path(trees, pending, in_its_tree(trees, program))
    return program, result_row


@triton.jit
def hand_back(
    outputs: Outputs,
    program: Program,
    result_row: tl.tensor,
    row: Row,
    end: End,
    token: tl.tensor,
    status: tl.tensor,
    has_logprobs: tl.tensor,
    pending: Pending,
    scratch: Scratch,
    slots: Slots,
    SPECULATES: tl.constexpr,
    JUDGES_DRAFTS: tl.constexpr,
) -> None:
    """Store the token and the status, and append what the call commits."""
    verifies = (outputs.commit != 0) & SPECULATES
    tl.store(outputs.tokens + program.number * outputs.token_stride, token)
    tl.store(outputs.statuses + result_row, status, mask=~verifies)
    if SPECULATES:
        if verifies:
            is_packed = as_mask(pending.offset_words != 0)
            accept_drafts(
                outputs,
                row,
                slots,
                end,
                program,
                scratch.size,
                status,
                has_logprobs,
                is_packed,
                JUDGES_DRAFTS,
            )
    elif (outputs.commit != 0) & (status <= NAN):
        end = append_tokens(row.slot, slots, end, token, 0, None, tl.full((), 1, tl.int32))
        update_moving_bans(row.slot, slots, row.flags, end)


@triton.jit
def hand_back_nothing(
    outputs: Outputs,
    program: Program,
    result_row: tl.tensor,
    pending: Pending,
    STATUS: tl.constexpr,
    SPECULATES: tl.constexpr,
) -> None:
    """For a position without a request."""
    verifies = (outputs.commit != 0) & SPECULATES
    tl.store(outputs.tokens + program.number * outputs.token_stride, tl.where(verifies, -1, 0))
    tl.store(outputs.reached + program.number, -1, mask=as_mask(pending.offset_words != 0) & SPECULATES)
    tl.store(outputs.statuses + result_row, STATUS, mask=program.position == 0)
    tl.store(outputs.lengths + program.row, 0, mask=verifies & (program.position == 0))
