"""Describes a call that draws, and makes the arguments that its scan and its finish share."""

from collections.abc import Hashable
from typing import NamedTuple

import torch

from sampling_core.backend import DraftProbs, Exchanges, RowParams, RowSelection

from ._compile import Arguments
from ._groups import NO_LOGITS, Groups, group_logits, variant_of
from ._kernels.arguments import Scratch, Trees
from ._state import State

Tensor = torch.Tensor


class Draw(NamedTuple):
    """One call of `step`, `sample`, `propose`, `draw`, `kept`, or of a verification."""

    logits: Tensor
    """`[rows, width]`, or for `verify` `[rows, positions, width]`. A bitmask has the same leading axes."""
    selection: RowSelection
    commit: bool = False
    """Whether the finish appends the tokens that it draws."""
    bitmask: Tensor | None = None
    raw: Tensor | None = None
    """The raw logits, if `logits` are adjusted already."""
    pending: Tensor | None = None
    """`[rows, m]`, with as many rows as the logits. With `commit`, these tokens are drafts."""
    offsets: Tensor | None = None
    """Those of packed chains, whose `inputs` are then `pending`."""
    trees: Trees | None = None
    """With these, `pending` is room for the drafts that lead to each row."""
    draft_probs: DraftProbs | None = None
    probs_out: Tensor | None = None
    """A call with this has `pending`, even if that holds no tokens."""
    params: RowParams | None = None
    """Those of `draw`, whose rows have no slots."""
    out: Tensor | None = None
    """The caller's buffer for the tokens."""
    tokens: range | None = None
    """If `logits` and `raw` are a shard, the tokens of their columns."""
    exchanges: Exchanges = Exchanges()
    """Those that a shard makes."""
    scratch: Scratch | None = None
    """For a caller that will read it."""


class DrawArguments(NamedTuple):
    variant: Hashable
    common: Arguments
    """What `scan` takes up to OVERLAPS. So does every kernel that follows it."""
    optional: Arguments
    """The rest of what `scan` takes, which `finish` takes too."""


def arguments_of(
    draw: Draw, row_count: int, positions: int, groups: Groups, state: State, overlaps: bool
) -> DrawArguments:
    logits = group_logits(draw.logits, draw.tokens)
    raw = NO_LOGITS if draw.raw is None else group_logits(draw.raw, draw.tokens)
    if draw.pending is None:
        pending = groups.nothing_pending
    elif draw.offsets is None:
        pending = groups.pending(draw.pending, positions)
    else:
        pending = groups.packed_drafts(draw.pending, draw.offsets, positions)
    rows, slots = groups.rows(draw.selection), state.slots
    # A recorded call may later serve all rows that can have a request, so each of those needs room.
    has_row_per_slot = draw.trees is None and draw.params is None
    programs = (min(row_count, rows.row_count) if has_row_per_slot else row_count) * positions
    scratch, probs = draw.scratch or state.scratch_for(programs), draw.probs_out
    params = drafted = None
    if draw.params is not None:
        params = groups.params(draw.params)
        slots = slots._replace(start=scratch.start, slot_count=row_count, slot_size=scratch.size)
    if draw.draft_probs is not None:
        drafted, probs = (
            groups.drafted(draw.draft_probs, state.new_scratch(programs)),
            draw.draft_probs.values,
        )
    optional = draw.trees, params, drafted, drafted is not None, draw.probs_out is not None
    other = NO_LOGITS if probs is None else group_logits(probs)
    aligned, speculates = groups.are_aligned(logits, raw, other), draw.pending is not None
    variant = (
        aligned,
        variant_of(logits),
        variant_of(raw),
        variant_of(other),
        None if draw.pending is None else draw.pending.dtype,
        torch.int64 if draw.out is None else draw.out.dtype,
        (draw.trees is None, params is None, drafted is None, probs is None),
    )
    common = (
        logits,
        raw,
        groups.bitmask(draw.bitmask),
        pending,
        scratch,
        rows,
        slots,
        aligned,
        speculates,
        overlaps,
    )
    return DrawArguments(variant, common, optional)
