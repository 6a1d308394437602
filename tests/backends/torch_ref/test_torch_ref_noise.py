"""The hash in int32 and the noise in float32, against independent references."""

import math

import mmh3
import torch

from sampling_torch_ref._noise import gumbel, murmur3


def test_int32_arithmetic_gives_murmur3():
    words = torch.randint(-(2**31), 2**31, (4, 301), generator=torch.Generator().manual_seed(0)).int()
    words[:, :3] = torch.tensor([0, -1, -(2**31)])
    expected = [mmh3.hash(key.astype("<i4").tobytes()) for key in words.T.numpy()]
    assert murmur3(words.unbind()).tolist() == expected


def test_noise_is_precise_at_both_ends_and_in_the_middle():
    offsets = [0, *(2**bits + step for bits in range(31) for step in (-1, 0, 1))]
    hashes = [
        h for offset in offsets for h in (offset, 2**31 - 1 - offset, 2**31 + offset, 2**32 - 1 - offset)
    ]
    expected = [-math.log(-math.log1p(-min((h + 0.5) / 2**32, 1 - 2**-24))) for h in hashes]
    noise = gumbel(torch.tensor(hashes).int())
    torch.testing.assert_close(noise.double(), torch.tensor(expected, dtype=torch.float64), rtol=0, atol=2e-6)
