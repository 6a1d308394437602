"""Reduces a block's logits to the summaries of its chunks, and those to the block's own."""

import triton
import triton.language as tl

from .keys import from_order, to_order
from .layout import BLOCK_BEST, BLOCK_NAN, MAX_BLOCKS
from .numerics import INF, INTERPRETED, without_nans
from .row import Row
from .weights import half_gap, log_weight, rescale_chunk_weight, weights_in_chunk


@triton.jit
def per_chunk(values: tl.tensor, REDUCE: tl.constexpr) -> tl.tensor:
    """Reduce `[chunks, PIECES, PIECE]` or `[chunks, n]` to `[chunks]`."""
    if len(values.shape) == 3:
        values = REDUCE(values, 2)
    return REDUCE(values, 1)


@triton.jit
def bests_of_chunks(values: tl.tensor) -> tl.tensor:
    """On a GPU the maximum passes over NaNs, so only a chunk with nothing else needs mending."""
    if INTERPRETED:
        values = without_nans(values)
    return without_nans(per_chunk(values, tl.max))


@triton.jit
def half_gaps_in_chunks(values: tl.tensor, bests: tl.tensor) -> tl.tensor:
    """Each token's `half_gap` to its chunk's best. An infinite best would give NaNs, so 0 stands in."""
    reference = tl.where(tl.abs(bests) == INF, 0.0, bests)[:, None]
    if len(values.shape) == 3:
        reference = reference[:, :, None]
    return half_gap(values, reference)


@triton.jit
def weights_of_chunks(half_gaps: tl.tensor, scale: tl.tensor) -> tl.tensor:
    return per_chunk(weights_in_chunk(without_nans(half_gaps), scale), tl.sum)


@triton.jit
def magnitudes_of_chunks(values: tl.tensor) -> tl.tensor:
    """Each chunk's sum of magnitudes. It is NaN only if a logit is, and costs less than testing each."""
    return per_chunk(tl.abs(values), tl.sum)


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
    total = tl.sum(weights_in_block(weights, bests, from_order(best_order), scale))
    tl.store(best_pointer + MAX_BLOCKS, total.to(tl.float32).to(tl.int32, bitcast=True))


@triton.jit
def store_block_best(row: Row, block: tl.tensor, bests: tl.tensor, magnitudes: tl.tensor) -> tl.tensor:
    """Store the block's best logit, and whether it has a NaN. Returns the best logit's order."""
    # Joined, the two maxima take one reduction across the threads.
    best_order, has_nan = tl.split(
        tl.max(tl.join(to_order(bests), (magnitudes != magnitudes).to(tl.int32)), 0)
    )
    tl.store(row.scratch + BLOCK_BEST + block, best_order)
    tl.store(row.scratch + BLOCK_NAN + block, has_nan)
    return best_order
