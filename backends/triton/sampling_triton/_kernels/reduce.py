"""Reduces a block's logits to the summaries of its chunks, and those to the block's own."""

import triton
import triton.language as tl

from .keys import from_order, to_order
from .layout import MAX_BLOCKS
from .numerics import INF, INT32_MAX, INTERPRETED, without_nans
from .warps import total_of
from .weights import half_gap, log_weight, rescale_chunk_weight, weights_in_chunk


@triton.jit
def per_chunk(values: tl.tensor, REDUCE: tl.constexpr) -> tl.tensor:
    """Reduce `[chunks, PIECES, PIECE]` or `[chunks, n]` to `[chunks]`."""
    if len(values.shape) == 3:
        values = REDUCE(values, 2)
    return REDUCE(values, 1)


@triton.jit
def count_in_chunks(conditions: tl.tensor) -> tl.tensor:
    """It adds floats, since the compiler would pack integers into bits, which takes more instructions."""
    return per_chunk(tl.where(conditions, 1.0, 0.0), tl.sum).to(tl.int32)


@triton.jit
def _higher_or_nan(first: tl.tensor, second: tl.tensor) -> tl.tensor:
    return tl.maximum(first, second, propagate_nan=tl.PropagateNan.ALL)


@triton.jit
def bests_of_block(values: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Each chunk's best logit, and the order of the block's. There may be no NaNs."""
    bests = per_chunk(values, tl.max)
    return bests, tl.max(to_order(bests))


@triton.jit
def clean_block(values: tl.tensor) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """The logits with -inf for each NaN, their `bests_of_block`, and whether there was a NaN.

    A maximum that keeps NaNs finds them for free, and only a block that has some pays for the cleaning.
    """
    if INTERPRETED:  # There a reduction of our own would go element by element.
        bests = per_chunk(without_nans(values), tl.max)
        bests = tl.where(per_chunk(values != values, tl.max) != 0, float("nan"), bests)
    else:
        bests = tl.reduce(tl.reduce(values, 2, _higher_or_nan), 1, _higher_or_nan)
    best_order = tl.max(tl.where(bests != bests, INT32_MAX, to_order(bests)))
    has_nan = best_order == INT32_MAX
    if has_nan:
        values = without_nans(values)
        bests, best_order = bests_of_block(values)
    return values, bests, best_order, has_nan


@triton.jit
def half_gaps_in_chunks(values: tl.tensor, bests: tl.tensor) -> tl.tensor:
    """Each token's `half_gap` to its chunk's best. An infinite best would give NaNs, so 0 stands in."""
    reference = tl.where(tl.abs(bests) == INF, 0.0, bests)[:, None]
    if len(values.shape) == 3:
        reference = reference[:, :, None]
    return half_gap(values, reference)


@triton.jit
def weights_of_chunks(half_gaps: tl.tensor, scale: tl.tensor) -> tl.tensor:
    return per_chunk(weights_in_chunk(half_gaps, scale), tl.sum)


@triton.jit
def weights_in_block(
    weights: tl.tensor, bests: tl.tensor, block_best: tl.tensor, scale: tl.tensor
) -> tl.tensor:
    """Chunks' weights relative to their block's best logit."""
    log_weights = tl.where(tl.abs(block_best) == INF, -INF, log_weight(bests, block_best, scale))
    return rescale_chunk_weight(weights, log_weights)


@triton.jit
def store_block_weight(
    best_pointer: tl.tensor, best_order: tl.tensor, bests: tl.tensor, weights: tl.tensor, scale: tl.tensor
) -> None:
    """Add up the chunks' weights, relative to the block's best logit, which lies at `best_pointer`."""
    total = total_of(weights_in_block(weights, bests, from_order(best_order), scale))
    tl.store(best_pointer + MAX_BLOCKS, total.to(tl.float32).to(tl.int32, bitcast=True))
