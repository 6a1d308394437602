"""Clause 4.3 against the mmh3 package and plain Python arithmetic."""

import math
import struct

import mmh3
import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from sampling_conformance.spec.noise import noise_of_hash, token_hash


def outside_hash(seed, position, token):
    return mmh3.hash(struct.pack("<QII", seed, position, token), 0, signed=False)


@settings(derandomize=True, deadline=None)
@given(st.integers(0, 2**64 - 1), st.integers(0, 2**32 - 1), st.integers(0, 2**20))
@example(0, 0, 0)
@example(2**64 - 1, 2**32 - 1, 2**20)
def test_hash_is_murmur3(seed, position, token):
    assert token_hash(seed, position, token).tolist() == [outside_hash(seed, position, token)]


def test_hash_broadcasts_draws_against_tokens():
    draws, tokens = [(1, 7), (2**63 + 5, 2**31)], [0, 3, 65_536]
    seeds, positions = np.array(draws, dtype=np.uint64).T
    expected = [[outside_hash(*draw, token) for token in tokens] for draw in draws]
    assert token_hash(seeds[:, None], positions[:, None], tokens).tolist() == expected


def test_noise_is_finite_and_precise_at_both_ends():
    lowest, middle, highest = noise_of_hash(np.array([0, 2**31, 2**32 - 1], dtype=np.uint32))
    assert lowest == pytest.approx(33 * math.log(2), abs=1e-9)
    assert middle == pytest.approx(-math.log(math.log(2)), abs=1e-9)
    assert highest == pytest.approx(-math.log(24 * math.log(2)), abs=1e-9)
