"""Reductions of int64 across a program's threads.

A warp reduces 32-bit integers in one instruction, but wider ones in five rounds of shuffles. So these reduce
the two halves within each warp, and leave just one wide number for each warp to the slow way.
"""

import triton
import triton.language as tl

WARP = tl.constexpr(32)
LOW_BITS = tl.constexpr(27)  # A warp's sum of so many bits fits in 32.


@triton.jit
def highest_key(keys: tl.tensor) -> tl.tensor:
    by_warp = tl.reshape(keys, (keys.shape[0] // WARP, WARP))
    highs = (by_warp >> 32).to(tl.int32)
    high = tl.max(highs, 1)
    low = tl.max(tl.where(highs == high[:, None], by_warp.to(tl.uint32), 0), 1)
    return tl.max((high.to(tl.int64) << 32) | low.to(tl.int64))


@triton.jit
def total_of(amounts: tl.tensor) -> tl.tensor:
    """The sum of numbers from 0 to under 2^54."""
    by_warp = tl.reshape(amounts, (amounts.shape[0] // WARP, WARP))
    low = tl.sum(by_warp.to(tl.uint32) & (2**LOW_BITS - 1), 1)
    high = tl.sum((by_warp >> LOW_BITS).to(tl.uint32), 1)
    return tl.sum((high.to(tl.int64) << LOW_BITS) + low.to(tl.int64))
