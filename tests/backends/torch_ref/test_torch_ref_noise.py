"""The hash in int32 and the noise in float32, against independent references."""

import math
import random
import struct

import mmh3
import torch

from sampling_torch_ref._noise import gumbel, hashes_of


def test_int32_arithmetic_gives_murmur3():
    choose = random.Random(0)
    seeds = [0, 2**31, 2**63, 2**64 - 1, *(choose.getrandbits(64) for _ in range(60))]
    positions = [0, -1, 2**31, 2**32 + 5, *(choose.getrandbits(32) for _ in range(60))]
    ids = [0, -1, -(2**31), *(choose.getrandbits(22) for _ in range(20))]
    expected = [
        [mmh3.hash(struct.pack("<QIi", seed, position % 2**32, token)) for token in ids]
        for seed, position in zip(seeds, positions, strict=True)
    ]
    assert hashes_of(seeds, positions, torch.tensor([ids], dtype=torch.int32)).tolist() == expected


def test_noise_is_precise_at_both_ends_and_in_the_middle():
    offsets = [0, *(2**bits + step for bits in range(31) for step in (-1, 0, 1))]
    hashes = [
        h for offset in offsets for h in (offset, 2**31 - 1 - offset, 2**31 + offset, 2**32 - 1 - offset)
    ]
    hashes += [int(2 ** (step / 256)) for step in range(32 * 256)]
    expected = [-math.log(-math.log1p(-min((h + 0.5) / 2**32, 1 - 2**-24))) for h in hashes]
    noise = gumbel(torch.tensor(hashes).int())
    torch.testing.assert_close(noise.double(), torch.tensor(expected, dtype=torch.float64), rtol=0, atol=2e-6)
