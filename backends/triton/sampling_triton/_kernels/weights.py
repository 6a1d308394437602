"""Tokens' weights (section 3), in fixed point.

A sum of floats depends on its order, and so on how the work was shared out. A sum of integers does not, which
keeps a token independent of the batch and of the strides (4.5).

A row's total is rounded for each chunk and each block, since the scan does not know the row's best logit.
Every other sum that decides anything is that of `fixed_weight`, token by token.
"""

import triton
import triton.language as tl

from .numerics import LOG2_E

# The weight of the row's best token. With at most 2^20 tokens, a row's total fits an int64.
WEIGHT_ONE = tl.constexpr(2.0**40)
# The weight of a chunk's best token, while the chunk is summed on its own. That total fits an int32.
CHUNK_WEIGHT_ONE = tl.constexpr(2.0**23)


@triton.jit
def half_gap(value: tl.tensor, best: tl.tensor) -> tl.tensor:
    """(value - best) / 2. The whole difference could overflow, although a huge temperature may need it."""
    return tl.fma(value, 0.5, best * -0.5)


@triton.jit
def log_weight(value: tl.tensor, best: tl.tensor, scale: tl.tensor) -> tl.tensor:
    """(value - best) / temperature, where `scale` is 2 / temperature."""
    return half_gap(value, best) * scale


@triton.jit
def fixed_weight(log_weights: tl.tensor) -> tl.tensor:
    return (tl.exp2(log_weights * LOG2_E) * WEIGHT_ONE).to(tl.int64)


@triton.jit
def in_chunk_units(fractions: tl.tensor, factors: tl.tensor = None) -> tl.tensor:
    """Numbers from 0 to 1, or such products, as int32 in units of 1 / CHUNK_WEIGHT_ONE.

    Floats from 1 to 2 are spaced by just that unit. So the bits of 1 + w, less the bits of 1, are w in fixed
    point, rounded to nearest, and no slow conversion is needed.
    """
    plus_one = fractions + 1.0 if factors is None else tl.fma(fractions, factors, 1.0)
    return plus_one.to(tl.int32, bitcast=True) - 0x3F800000


@triton.jit
def weights_in_chunk(half_gaps: tl.tensor, scale: tl.tensor) -> tl.tensor:
    """Tokens' weights relative to their chunk's best."""
    return in_chunk_units(tl.exp2(half_gaps * (scale * LOG2_E)))


@triton.jit
def rescale_chunk_weight(chunk_weight: tl.tensor, log_weight_of_best: tl.tensor) -> tl.tensor:
    """Bring a sum of `weights_in_chunk` to the units of `fixed_weight`, relative to the overall best."""
    own = chunk_weight.to(tl.float32) * (WEIGHT_ONE / CHUNK_WEIGHT_ONE)
    return rescale_block_weight(own, log_weight_of_best)


@triton.jit
def rescale_block_weight(block_weight: tl.tensor, log_weight_of_best: tl.tensor) -> tl.tensor:
    """The same for a float32 that is in those units already."""
    return (block_weight * tl.exp2(log_weight_of_best * LOG2_E)).to(tl.int64)
