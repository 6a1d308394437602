"""Clause 4.3 of the specification: Gumbel noise that depends on the seed, position and token alone."""

import numpy as np
from numpy.typing import NDArray

from .state import Floats, Ids


def gumbel_noise(seed: int, position: int, tokens: Ids) -> Floats:
    words = np.empty((4, len(tokens)), dtype=np.uint32)
    words[0], words[1], words[2], words[3] = seed % 2**32, seed >> 32, position, tokens
    u = np.minimum((murmur3(words).astype(np.float64) + 0.5) / 2**32, 1 - 2**-24)
    # Winners have u near 0, where log(1 - u) would round its digits away.
    noise: Floats = -np.log(-np.log1p(-u))
    return noise


def murmur3(words: NDArray[np.uint32]) -> NDArray[np.uint32]:
    """MurmurHash3_x86_32, with hash seed 0, of each column."""
    hashes = np.zeros(words.shape[1], dtype=np.uint32)
    for block in rotate(words * np.uint32(0xCC9E2D51), 15) * np.uint32(0x1B873593):
        hashes = rotate(hashes ^ block, 13) * np.uint32(5) + np.uint32(0xE6546B64)
    hashes ^= np.uint32(4 * len(words))
    for shift, factor in ((16, 0x85EBCA6B), (13, 0xC2B2AE35), (16, 1)):
        hashes = (hashes ^ (hashes >> np.uint32(shift))) * np.uint32(factor)
    return hashes


def rotate(words: NDArray[np.uint32], bits: int) -> NDArray[np.uint32]:
    return (words << np.uint32(bits)) | (words >> np.uint32(32 - bits))
