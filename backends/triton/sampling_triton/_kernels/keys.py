"""Keys, which turn the ranking of tokens (section 3) into a comparison of integers.

The *order* of a float32 is an int32 that compares as the float does. A token's *key* is an int64 with the
order of its logit in the high half, and its id, reversed, in the low half. So of two tokens, the one that
ranks first has the greater key, and no two keys are equal.

Every filter keeps the start of the ranking, so one key describes what it keeps. Such a key is a *floor*, and
a token *reaches* it if its own key is at least as great. `order << 32` is the floor that all tokens with
that logit reach, whatever their ids.
"""

import triton
import triton.language as tl

from .numerics import INT32_MIN

LOWEST_KEY = tl.constexpr(-0x7F800000 << 32)  # Every logit above -inf reaches this floor.
HIGHEST_KEY = tl.constexpr(0x7F800001 << 32)  # Even +inf does not reach this one.
NO_KEY = tl.constexpr(LOWEST_KEY.value - 1)  # This fills the empty places of a list. Its logit reads as -inf.
MINUS_INF_ORDER = tl.constexpr(NO_KEY.value >> 32)


@triton.jit
def to_order(value: tl.tensor) -> tl.tensor:
    """A float's bits already compare rightly if it is positive. If it is negative, they must be reversed.

    Adding zero first turns -0.0 into 0.0, so that the two tie.
    """
    bits = (value + 0.0).to(tl.int32, bitcast=True)
    return bits ^ ((bits >> 31) & 0x7FFFFFFF)


@triton.jit
def from_order(order: tl.tensor) -> tl.tensor:
    return (order ^ ((order >> 31) & 0x7FFFFFFF)).to(tl.float32, bitcast=True)


@triton.jit
def make_key(value: tl.tensor, token: tl.tensor) -> tl.tensor:
    """`value` is a logit, or else a score, whose ties go to the lower id as well (4.2)."""
    return (to_order(value).to(tl.int64) << 32) | (0x7FFFFFFF - token).to(tl.uint32).to(tl.int64)


@triton.jit
def key_order(key: tl.tensor) -> tl.tensor:
    return (key >> 32).to(tl.int32)


@triton.jit
def key_value(key: tl.tensor) -> tl.tensor:
    return from_order(key_order(key))


@triton.jit
def key_token(key: tl.tensor) -> tl.tensor:
    return 0x7FFFFFFF - key.to(tl.int32)


@triton.jit
def orders_of(keys: tl.tensor) -> tl.tensor:
    """The orders of a list of keys, with INT32_MIN at its empty places."""
    return tl.where(keys > NO_KEY, key_order(keys), INT32_MIN)


@triton.jit
def least_logit_reaching(floor: tl.tensor, ties_reach: tl.tensor) -> tl.tensor:
    """The least logit with which a token reaches `floor`, so that whole chunks can be compared as floats.

    `ties_reach` says whether the token's id is low enough for a logit equal to the floor's to do. If it is
    not, the token needs the next float up.
    """
    return tl.where(ties_reach, key_value(floor), from_order(key_order(floor) + 1))
