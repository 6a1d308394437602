"""Arithmetic on logits: their order, their weights and their noise (specification, sections 3 and 4)."""

import triton
import triton.language as tl

from .._device import is_interpreted

INTERPRETED = tl.constexpr(is_interpreted())
INF = tl.constexpr(float("inf"))
FLOAT_MAX = tl.constexpr(3.4028234663852886e38)

# Keys lie from LOWEST_KEY, which float32's lowest value passes and -inf does not, to HIGHEST_KEY.
LOWEST_KEY = tl.constexpr(-0x7F800000 << 32)
HIGHEST_KEY = tl.constexpr(0x7F800001 << 32)
NO_KEY = tl.constexpr(LOWEST_KEY.value - 1)

# Weights are summed as integers, so that no sum depends on its order (4.5).
WEIGHT_ONE = tl.constexpr(2.0**40)
CHUNK_WEIGHT_ONE = tl.constexpr(2.0**23)


@triton.jit
def as_float(bits: tl.tensor) -> tl.tensor:
    return bits.to(tl.float32, bitcast=True)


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
def key_value(key: tl.tensor) -> tl.tensor:
    bits = (key >> 32).to(tl.int32)
    return (bits ^ ((bits >> 31) & 0x7FFFFFFF)).to(tl.float32, bitcast=True)


@triton.jit
def key_token(key: tl.tensor) -> tl.tensor:
    return 0x7FFFFFFF - key.to(tl.int32)


@triton.jit
def log_weight(value: tl.tensor, best: tl.tensor, scale: tl.tensor) -> tl.tensor:
    """(value - best) / temperature. Halves cannot overflow, and a huge temperature may need the result."""
    return (value * 0.5 - best * 0.5) * scale


@triton.jit
def fixed_weight(log_weights: tl.tensor) -> tl.tensor:
    return (tl.exp(log_weights) * WEIGHT_ONE).to(tl.int64)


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
def noise_ceiling(least_coarse_hash: tl.tensor) -> tl.tensor:
    """More than the noise of any token whose coarse hash is at least this.

    The noise is below -log(u), and a float's bits, read as a fixed-point number, are at most 127 + log2.
    """
    least = (least_coarse_hash.to(tl.uint32, bitcast=True) >> 16).to(tl.float32) * 65536.0 + 0.5
    log2 = least.to(tl.int32, bitcast=True).to(tl.float32) * 2.0**-23 - 127.0
    return (32.001 - log2) * 0.6931472
