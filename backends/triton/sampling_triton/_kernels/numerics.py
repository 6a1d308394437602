"""Small pieces of arithmetic, and the places where Triton's interpreter differs from a GPU."""

import triton
import triton.language as tl
from triton.language.target_info import is_cuda

from .._device import is_interpreted

INTERPRETED = tl.constexpr(is_interpreted())
INF = tl.constexpr(float("inf"))
MINUS_INF_BITS = tl.constexpr(-0x800000)
LOG2_E = tl.constexpr(1.4426950408889634)
FLOAT_MAX = tl.constexpr(3.4028234663852886e38)
INT32_MIN = tl.constexpr(-(2**31))
INT32_MAX = tl.constexpr(2**31 - 1)
THROUGH_L1 = tl.constexpr("")  # the cache modifier of an ordinary load

# A loop's condition, with which the compiler can be told to move nothing out of the loop. What it moves out
# of a large loop stays in registers, or is spilled. The interpreter does not know this class.
condition = (lambda holds, **_: holds) if INTERPRETED else tl.condition


@triton.jit
def as_float(bits: tl.tensor) -> tl.tensor:
    return bits.to(tl.float32, bitcast=True)


@triton.jit
def as_mask(condition: tl.tensor) -> tl.tensor:
    """The interpreter gives a comparison of scalars the type of its operands, and refuses that as a mask."""
    return tl.where(condition, True, False) if INTERPRETED else condition


@triton.jit
def prefetch(pointers: tl.tensor) -> None:
    """Start these words on their way to the L2 cache. It is only a hint, which other devices go without."""
    if not INTERPRETED and is_cuda():
        tl.inline_asm_elementwise(
            "prefetch.global.L2 [$1]; mov.b32 $0, 0;", "=r,l", [pointers], tl.int32, False, 1
        )


@triton.jit
def load_words(
    pointers: tl.tensor, mask: tl.tensor, OTHER: tl.constexpr, CACHE: tl.constexpr = THROUGH_L1
) -> tl.tensor:
    """`tl.load` of a word for each chunk, which compiles sooner.

    For each `tl.load`, the search for a layout takes time with the square of the calling function's length.
    """
    if not INTERPRETED and is_cuda():
        CODE: tl.constexpr = (
            "{ .reg .pred p; setp.ne.b32 p, $2, 0; mov.b32 $0, $3; @p ld.global" + CACHE + ".b32 $0, [$1]; }"
        )
        words = tl.inline_asm_elementwise(
            CODE, "=r,l,r,r", [pointers, mask.to(tl.int32), tl.full((), OTHER, tl.int32)], tl.int32, False, 1
        )
    else:
        words = tl.load(pointers, mask=mask, other=OTHER, cache_modifier=CACHE)
    return words


@triton.jit
def without_nans(values: tl.tensor) -> tl.tensor:
    """Turn NaN into -inf (2.2). A GPU's maximum passes over a NaN, but the interpreter's would keep it."""
    return tl.where(values == values, values, -INF) if INTERPRETED else tl.maximum(values, -INF)


@triton.jit
def step_towards(start: tl.tensor, STEP: tl.constexpr, end: tl.tensor) -> tl.tensor:
    """The next start of a loop that seldom repeats. The compiler cannot unroll that into longer code."""
    return tl.minimum(start + STEP, end)


@triton.jit
def midpoint(low: tl.tensor, high: tl.tensor) -> tl.tensor:
    """The mean of two integers, rounded up. Halving first keeps the sum from overflowing."""
    return (low >> 1) + (high >> 1) + ((low | high) & 1)


@triton.jit
def lowest_bit(word: tl.tensor) -> tl.tensor:
    """The number of the lowest bit that is set.

    `word & -word` is that bit alone. As a power of two it is an exact float, whose exponent is the answer.
    """
    return (((word & -word).to(tl.float32).to(tl.int32, bitcast=True) >> 23) - 127) & 31


@triton.jit
def count_bits(word: tl.tensor) -> tl.tensor:
    bits = word.to(tl.uint32, bitcast=True)
    bits -= (bits >> 1) & 0x55555555
    bits = (bits & 0x33333333) + ((bits >> 2) & 0x33333333)
    return ((((bits + (bits >> 4)) & 0x0F0F0F0F) * 0x01010101) >> 24).to(tl.int32)


@triton.jit
def count(conditions: tl.tensor, AXIS: tl.constexpr) -> tl.tensor:
    return tl.sum(conditions.to(tl.int32), AXIS)


@triton.jit
def count_below(values: tl.tensor, others: tl.tensor, AXIS: tl.constexpr) -> tl.tensor:
    """Count where `values < others` by adding up the differences' sign bits, which beats comparing.

    That is exact but for two cases: -0.0 counts as below 0.0, and an infinity may count as below itself.
    """
    return tl.sum((values - others).to(tl.uint32, bitcast=True) >> 31, AXIS).to(tl.int32)
