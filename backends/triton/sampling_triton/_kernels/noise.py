"""The noise in a token's score (4.3), and a cheap upper bound on that score.

A *stream* is the state of the hash once it has taken in the seed and the position. Only the token id is left
to hash, so any thread can compute any token's noise.
"""

import triton
import triton.language as tl
from triton.language.target_info import is_cuda

from .arguments import Rows
from .batch import Program, given_position
from .layout import PROMPT_LENGTH, SEED_HIGH, SEED_LOW
from .numerics import INTERPRETED, LOG2_E


@triton.jit
def _absorb(state: tl.tensor, word: tl.tensor) -> tl.tensor:
    """One round of MurmurHash3_x86_32. `state` is uint32."""
    mixed = word.to(tl.uint32, bitcast=True) * 0xCC9E2D51
    mixed = state ^ (((mixed << 15) | (mixed >> 17)) * 0x1B873593)
    return ((mixed << 13) | (mixed >> 19)) * 5 + 0xE6546B64


@triton.jit
def stream_of(seed_low: tl.tensor, seed_high: tl.tensor, position: tl.tensor) -> tl.tensor:
    return _absorb(_absorb(_absorb(tl.full((), 0, tl.uint32), seed_low), seed_high), position)


@triton.jit
def noise_stream(slot: tl.tensor, output_length: tl.tensor, rows: Rows, program: Program) -> tl.tensor:
    """The stream for the token that follows an output of this length, or for the caller's position (4.4)."""
    own_position = tl.load(slot + PROMPT_LENGTH) + output_length - 1
    position = tl.where(rows.has_noise_positions != 0, given_position(rows, program), own_position)
    return stream_of(tl.load(slot + SEED_LOW), tl.load(slot + SEED_HIGH), position)


@triton.jit
def _coarse_hash(stream: tl.tensor, token: tl.tensor) -> tl.tensor:
    """The hash of 4.3 without its last step, which changes only the low 16 bits."""
    state = _absorb(stream, token) ^ 16
    state = (state ^ (state >> 16)) * 0x85EBCA6B
    return (state ^ (state >> 13)) * 0xC2B2AE35


@triton.jit
def _hash(stream: tl.tensor, token: tl.tensor) -> tl.tensor:
    coarse = _coarse_hash(stream, token)
    return coarse ^ (coarse >> 16)


@triton.jit
def uniform(stream: tl.tensor, token: tl.tensor) -> tl.tensor:
    """The u of 4.3."""
    return tl.minimum((_hash(stream, token).to(tl.float32) + 0.5) * 2.0**-32, 1 - 2.0**-24)


@triton.jit
def noise(stream: tl.tensor, token: tl.tensor) -> tl.tensor:
    """-log(-log(1 - u)). Winners have u near 0, where 1 - u would round, so a series stands in there."""
    hashed = _hash(stream, token)
    # u and 1 - u each come straight from the hash, so each keeps its relative precision.
    u = (hashed.to(tl.float32) + 0.5) * 2.0**-32
    rest = tl.maximum(((hashed ^ 0xFFFFFFFF).to(tl.float32) + 0.5) * 2.0**-32, 2.0**-24)
    series = u * (1.0 + u * (1 / 2 + u * (1 / 3 + u * (1 / 4 + u * (1 / 5 + u * (1 / 6))))))
    return -tl.log(tl.where(u < 1 / 16, series, -tl.log(rest)))


@triton.jit
def rough_costs(half_gaps: tl.tensor, scale: tl.tensor, stream: tl.tensor, token: tl.tensor) -> tl.tensor:
    """log2(coarse hash / weight): a quick stand-in for a token's score, where lower is better.

    The scan computes this for every token, so it takes one approximate logarithm and no negation.
    `score_bound` turns a chunk's lowest cost into an upper bound on its scores.
    """
    hashed = _coarse_hash(stream, token).to(tl.float32)
    if not INTERPRETED and is_cuda():
        log2 = tl.inline_asm_elementwise("lg2.approx.ftz.f32 $0, $1;", "=f,f", [hashed], tl.float32, True, 1)
    else:
        log2 = tl.log2(hashed)
    return tl.fma(half_gaps, scale * -LOG2_E, log2)


@triton.jit
def score_bound(rough_cost: tl.tensor) -> tl.tensor:
    """A number above the score of any token with this rough cost.

    The noise is under -log(u), and u is above hash / 2^32. The hash is at least half of the coarse hash,
    since the last step leaves the highest set bit alone. So the score is under (33 - cost) * log(2), and
    0.01 more covers the rounding. No noise reaches 23, which keeps the bound finite when the hash is 0.
    """
    return tl.minimum((rough_cost - 33.01) * (-1 / LOG2_E), 23.0)
