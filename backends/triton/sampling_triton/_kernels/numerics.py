"""Arithmetic on logits: their order, their weights and their noise (specification, sections 3 and 4)."""

import triton
import triton.language as tl
from triton.language.target_info import is_cuda

from .._device import is_interpreted

INTERPRETED = tl.constexpr(is_interpreted())
INF = tl.constexpr(float("inf"))
LOG2_E = tl.constexpr(1.4426950408889634)
FLOAT_MAX = tl.constexpr(3.4028234663852886e38)

# Keys lie from LOWEST_KEY, which float32's lowest value passes and -inf does not, to HIGHEST_KEY.
LOWEST_KEY = tl.constexpr(-0x7F800000 << 32)
HIGHEST_KEY = tl.constexpr(0x7F800001 << 32)
NO_KEY = tl.constexpr(LOWEST_KEY.value - 1)
# Among `ordered` values: -inf, and less than any.
NOTHING = tl.constexpr(NO_KEY.value >> 32)
ABSENT = tl.constexpr(-(2**31))

# Weights are summed as integers, so that no sum depends on its order (4.5).
WEIGHT_ONE = tl.constexpr(2.0**40)
CHUNK_WEIGHT_ONE = tl.constexpr(2.0**23)


@triton.jit
def as_float(bits: tl.tensor) -> tl.tensor:
    return bits.to(tl.float32, bitcast=True)


@triton.jit
def as_mask(condition: tl.tensor) -> tl.tensor:
    """The interpreter gives a comparison of scalars the type of its operands, and refuses that as a mask."""
    return tl.where(condition, True, False) if INTERPRETED else condition


@triton.jit
def without_nans(values: tl.tensor) -> tl.tensor:
    """2.2. The interpreter's maximum would keep a NaN."""
    return tl.where(values == values, values, -INF) if INTERPRETED else tl.maximum(values, -INF)


@triton.jit
def ordered(value: tl.tensor) -> tl.tensor:
    """An int32 that orders as the float does. Adding zero turns -0.0 into 0.0."""
    bits = (value + 0.0).to(tl.int32, bitcast=True)
    return bits ^ ((bits >> 31) & 0x7FFFFFFF)


@triton.jit
def make_key(value: tl.tensor, token: tl.tensor) -> tl.tensor:
    """An int64 that is greater for the token that ranks first: higher value, then lower id."""
    return (ordered(value).to(tl.int64) << 32) | (0x7FFFFFFF - token).to(tl.uint32).to(tl.int64)


@triton.jit
def unordered(bits: tl.tensor) -> tl.tensor:
    return (bits ^ ((bits >> 31) & 0x7FFFFFFF)).to(tl.float32, bitcast=True)


@triton.jit
def key_order(key: tl.tensor) -> tl.tensor:
    return (key >> 32).to(tl.int32)


@triton.jit
def key_value(key: tl.tensor) -> tl.tensor:
    return unordered(key_order(key))


@triton.jit
def key_token(key: tl.tensor) -> tl.tensor:
    return 0x7FFFFFFF - key.to(tl.int32)


@triton.jit
def midpoint(low: tl.tensor, high: tl.tensor) -> tl.tensor:
    """Rounded up, and without overflow."""
    return (low >> 1) + (high >> 1) + ((low | high) & 1)


@triton.jit
def least_reaching(floor: tl.tensor, ties_reach: tl.tensor) -> tl.tensor:
    """The least logit that reaches a key, for tokens that win a tie with it or lose one."""
    return tl.where(ties_reach, key_value(floor), unordered(key_order(floor) + 1))


@triton.jit
def half_gap(value: tl.tensor, best: tl.tensor) -> tl.tensor:
    """Halves cannot overflow, and a huge temperature may need the result."""
    return tl.fma(value, 0.5, best * -0.5)


@triton.jit
def log_weight(value: tl.tensor, best: tl.tensor, scale: tl.tensor) -> tl.tensor:
    """(value - best) / temperature."""
    return half_gap(value, best) * scale


@triton.jit
def fixed_weight(log_weights: tl.tensor) -> tl.tensor:
    return (tl.exp2(log_weights * LOG2_E) * WEIGHT_ONE).to(tl.int64)


@triton.jit
def chunk_weights(half_gaps: tl.tensor, scale: tl.tensor) -> tl.tensor:
    """Of tokens, relative to their chunk's best. The mantissa of 1 + w is w in fixed point."""
    return (tl.exp2(half_gaps * (scale * LOG2_E)) + 1.0).to(tl.int32, bitcast=True) - 0x3F800000


@triton.jit
def row_weight(chunk_weight: tl.tensor, lead: tl.tensor) -> tl.tensor:
    """A sum of `chunk_weights` in the row's units, where the chunk's best has the log-weight `lead`."""
    own = chunk_weight.to(tl.float32) * (WEIGHT_ONE / CHUNK_WEIGHT_ONE)
    return (own * tl.exp2(lead * LOG2_E)).to(tl.int64)


@triton.jit
def lowest_bit(word: tl.tensor) -> tl.tensor:
    """Its place. It is a power of two, so its exponent tells."""
    return (((word & -word).to(tl.float32).to(tl.int32, bitcast=True) >> 23) - 127) & 31


@triton.jit
def count_bits(word: tl.tensor) -> tl.tensor:
    bits = word.to(tl.uint32, bitcast=True)
    bits -= (bits >> 1) & 0x55555555
    bits = (bits & 0x33333333) + ((bits >> 2) & 0x33333333)
    return ((((bits + (bits >> 4)) & 0x0F0F0F0F) * 0x01010101) >> 24).to(tl.int32)


@triton.jit
def absorb(state: tl.tensor, word: tl.tensor) -> tl.tensor:
    """One round of MurmurHash3_x86_32. `state` is uint32."""
    mixed = word.to(tl.uint32, bitcast=True) * 0xCC9E2D51
    mixed = state ^ (((mixed << 15) | (mixed >> 17)) * 0x1B873593)
    return ((mixed << 13) | (mixed >> 19)) * 5 + 0xE6546B64


@triton.jit
def coarse_hash(stream: tl.tensor, token: tl.tensor) -> tl.tensor:
    """The hash of 4.3 less its last step, which changes only the low 16 bits."""
    state = absorb(stream, token) ^ 16
    state = (state ^ (state >> 16)) * 0x85EBCA6B
    return (state ^ (state >> 13)) * 0xC2B2AE35


@triton.jit
def noise(stream: tl.tensor, token: tl.tensor) -> tl.tensor:
    coarse = coarse_hash(stream, token)
    hashed = coarse ^ (coarse >> 16)
    # u and 1 - u each come straight from the hash, so each keeps its relative precision.
    u = (hashed.to(tl.float32) + 0.5) * 2.0**-32
    rest = tl.maximum(((hashed ^ 0xFFFFFFFF).to(tl.float32) + 0.5) * 2.0**-32, 2.0**-24)
    series = u * (1.0 + u * (1 / 2 + u * (1 / 3 + u * (1 / 4 + u * (1 / 5 + u * (1 / 6))))))
    return -tl.log(tl.where(u < 1 / 16, series, -tl.log(rest)))


@triton.jit
def rough_scores(half_gaps: tl.tensor, scale: tl.tensor, stream: tl.tensor, token: tl.tensor) -> tl.tensor:
    """What `score_ceiling` takes. The lowest is the best, which spares negating each."""
    hashed = coarse_hash(stream, token).to(tl.float32)
    if not INTERPRETED and is_cuda():
        log2 = tl.inline_asm_elementwise("lg2.approx.ftz.f32 $0, $1;", "=f,f", [hashed], tl.float32, True, 1)
    else:
        log2 = tl.log2(hashed)
    return tl.fma(half_gaps, scale * -LOG2_E, log2)


@triton.jit
def score_ceiling(rough_score: tl.tensor) -> tl.tensor:
    """More than the log-weight plus the noise.

    The noise is under -log(u), which is under 23, and the hash is at least half of the coarse one.
    """
    return tl.minimum((rough_score - 33.01) * (-1 / LOG2_E), 23.0)
