"""Clause 4.3 of docs/semantics.md: the noise of a seed, a position and a token."""

import numpy as np
from numpy.typing import ArrayLike, NDArray

Words = NDArray[np.uint32]


def noise(seeds: ArrayLike, positions: ArrayLike, tokens: ArrayLike) -> NDArray[np.float64]:
    """The arguments broadcast against each other. Seeds are from 0 to 2^64."""
    return noise_of_hash(token_hash(seeds, positions, tokens))


def noise_of_hash(hashes: Words) -> NDArray[np.float64]:
    gumbel: NDArray[np.float64] = -np.log(-np.log1p(-uniform_of_hash(hashes)))
    return gumbel


def uniform_of_hash(hashes: Words) -> NDArray[np.float64]:
    return np.minimum((hashes.astype(np.float64) + 0.5) / 2.0**32, 1 - 2.0**-24)


def token_hash(seeds: ArrayLike, positions: ArrayLike, tokens: ArrayLike) -> Words:
    """MurmurHash3_x86_32, with hash seed 0, of the 64-bit seed, the 32-bit position and the 32-bit token."""
    # Arrays wrap in silence, where numpy's scalars would warn.
    wide_seeds = np.atleast_1d(np.asarray(seeds, dtype=np.uint64))
    state = np.zeros(1, dtype=np.uint32)
    for word in (wide_seeds, wide_seeds >> np.uint64(32), positions, tokens):
        block = np.atleast_1d(word).astype(np.uint32) * np.uint32(0xCC9E2D51)
        block = _rotate_left(block, 15) * np.uint32(0x1B873593)
        state = _rotate_left(state ^ block, 13) * np.uint32(5) + np.uint32(0xE6546B64)
    state ^= np.uint32(16)  # This is the length of the key, in bytes.
    state ^= state >> np.uint32(16)
    state *= np.uint32(0x85EBCA6B)
    state ^= state >> np.uint32(13)
    state *= np.uint32(0xC2B2AE35)
    state ^= state >> np.uint32(16)
    return state


def _rotate_left(words: Words, bits: int) -> Words:
    return (words << np.uint32(bits)) | (words >> np.uint32(32 - bits))
