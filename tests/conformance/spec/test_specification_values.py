"""The executable specification against values worked out from docs/semantics.md."""

import math
import struct

import mmh3
import numpy as np
import pytest

from sampling_conformance.spec.twin import FLOAT32_MAX, Logprobs, Row
from sampling_core import SamplingParams, Status

INF, NAN, MAX = math.inf, math.nan, FLOAT32_MAX
pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")


def row(logits, prompt=(), output=(), preset="vllm", bitmask=None, mode="raw", **params):
    words = None if bitmask is None else np.array(bitmask, dtype=np.int32)
    return Row(np.array(logits, np.float32), SamplingParams(**params), prompt, output, preset, words, mode)


ALL_THREE = {"repetition_penalty": 2, "frequency_penalty": 0.5, "presence_penalty": 0.5}
BIASED = {"logit_bias": {0: 2}, "repetition_penalty": 2}
STOPS = {"min_tokens": 2, "stop_token_ids": [1]}


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        (row([1, 1.25, 1.5, 0], output=[0] * 256, frequency_penalty=2), [-511, 1.25, 1.5, 0]),
        (row([0, 0.25], output=[0] * 256 + [1] * 257, frequency_penalty=0.5), [-128, -128.25]),
        (row([3, 0.5, -0.5, 0, 1], output=[0, 1, 1, 2, 3], repetition_penalty=2), [1.5, 0.25, -1, 0, 1]),
        (row([2.5], output=[0], **ALL_THREE), [0.25]),
        (row([2.5], output=[0], preset="transformers", **ALL_THREE), [0.25]),
        (row([2.5], output=[0], preset="tt-metal", **ALL_THREE), [0.75]),
        (row([2.5], prompt=[0], **ALL_THREE), [1.25]),
        (row([2.5], prompt=[0], preset="tokenspeed", **ALL_THREE), [2.5]),
        (row([2], output=[0], **BIASED), [2]),
        (row([2], output=[0], preset="tokenspeed", **BIASED), [3]),
        (row([0], logit_bias={"0": 0.1}), [13421773 / 2**27]),
        (row([NAN, INF, -INF], output=[0, 1, 2], **ALL_THREE), [-INF, INF, -INF]),
        (row([MAX], output=[0], logit_bias={0: MAX}, repetition_penalty=2), [MAX / 2]),
        (row([-MAX], output=[0], repetition_penalty=4, presence_penalty=-MAX), [0]),
        (row([MAX], output=[0, 0], frequency_penalty=MAX), [-MAX]),
        (row([INF, 1, 2], logit_bias={0: -INF, 1: -1e39}), [-INF, -INF, 2]),
        (row([INF, 1, 2], allowed_token_ids=[1]), [-INF, 1, -INF]),
        (row([1] * 33, bitmask=[1 - 2**31]), [1, *[-INF] * 30, 1, -INF]),
        (row([1, 1], bitmask=[]), [-INF, -INF]),
        (row([1, 1], prompt=[0, 0], output=[0], **STOPS), [1, -INF]),
        (row([1, 1], output=[0, 0], **STOPS), [1, 1]),
        (row([1] * 4, output=[1, 0], bad_words=[[0], [1, 0, 1], [1, 2], [2, 1, 0, 3]]), [-INF, -INF, 1, 1]),
        (row([1, 1], prompt=[0], bad_words=[[0, 1]]), [1, 1]),
    ],
)
def test_adjusted_logits(given, expected):
    assert given.adjusted.tolist() == expected


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        (row(np.log([0.45, 0.25, 0.2, 0.1]), top_k=2, top_p=0.6), [0]),
        (row([1, 1, 1, 1], top_p=0.5), [0, 1]),
        (row([20, 20, 0], top_p=0.5), [0]),
        (row(np.log([0.5, 0.3, 0.1, 0.1]), min_p=0.3, top_p=0.6), [0]),
        (row(np.log([0.5, 0.3, 0.1, 0.1]), min_p=0.3, top_p=0.6, preset="transformers"), [0, 1]),
        (row([-0.0, 0, 1, 0], top_k=2), [0, 2]),
        (row([1, 0, 1], min_p=1), [0, 2]),
        (row([0, -1], min_p=0.5, temperature=2), [0, 1]),
        (row([0, -INF, -1e30], top_k=3), [0, 2]),
        (row([0, -INF, -INF], top_k=2), [0]),
        (row([0, -1e30], top_p=1 - 1e-9), [0, 1]),
        (row([0, 0], temperature=1e-5), [0, 1]),
        (row([0, 0], temperature=9.9e-6), [0]),
        (row([NAN, NAN], top_p=0.5, min_p=0.5), []),
    ],
)
def test_kept_tokens(given, expected):
    assert given.kept.tolist() == expected


@pytest.mark.parametrize(
    ("given", "status", "token"),
    [
        (row([-4, -2, -3], temperature=0), Status.OK, 1),
        (row([0] * 20 + [512] + [0] * 79 + [512], temperature=0), Status.OK, 20),
        (row([0] * 65_535 + [9], top_k=2, top_p=0.6), Status.OK, 65_535),
        (row([4, 3, 0], prompt=[0], repetition_penalty=2, temperature=0), Status.OK, 1),
        (row([NAN, NAN, NAN], temperature=0), Status.EMPTY, 0),
        (row([NAN, 5, 1], temperature=0), Status.NAN, 1),
        (row([1] * 4, output=[0, 0], bitmask=[8], min_tokens=6, stop_token_ids=[3]), Status.EMPTY, 0),
        (row([20, 24, -8], temperature=0.0002), Status.OK, 1),
        (row([20, 24, -8], temperature=1e-38), Status.OK, 1),
        (row([0, -60, -INF]), Status.OK, 0),
        (row([1e37, 2e37], temperature=0.01), Status.OK, 1),
        (row([-MAX] * 3, prompt=[0, 1, 2], repetition_penalty=1.1, temperature=0), Status.OK, 0),
        (row([MAX, INF, INF]), Status.OK, 1),
        (row([0, 1, 1], top_p=0), Status.OK, 1),
    ],
)
def test_rows_that_leave_no_choice(given, status, token):
    assert given.status == status
    assert set(given.tokens(range(50)).tolist()) == {token}


@pytest.mark.parametrize(
    ("logits", "probabilities"),
    [([-4, -2, -3], [0.090, 0.665, 0.245]), ([1e30, 1e30], [0.5, 0.5]), ([0] * 64, [1 / 64] * 64)],
)
def test_draws_follow_the_softmax(logits, probabilities):
    draws = 100_000
    shares = np.bincount(row(logits).tokens(range(draws))) / draws
    assert shares == pytest.approx(probabilities, abs=0.005)


@pytest.mark.parametrize(("prompt", "output", "position"), [([], [], 2**32 - 1), ([1, 2], [3], 2)])
@pytest.mark.parametrize("seed", [0, 1, -2, 2**64 - 1])
def test_the_lowest_hash_wins_among_equal_logits(prompt, output, position, seed):
    keys = [struct.pack("<QII", seed % 2**64, position, token) for token in range(4096)]
    lowest = np.argmin([mmh3.hash(key, 0, signed=False) for key in keys])
    assert row([0] * 4096, prompt, output).token(seed) == lowest


def test_many_draws_equal_single_ones():
    given = row(np.linspace(0, 1, 5000))
    assert given.tokens(range(20)).tolist() == [given.token(seed) for seed in range(20)]
    later = [row(given.logits, prompt=[0] * (position + 1)).token(7) for position in range(20)]
    assert given.tokens([7], range(20)).tolist() == later


@pytest.mark.parametrize(
    ("given", "token", "expected"),
    [
        (row([2, 1, 0], temperature=0.5, logprobs=0), 0, (-0.408, 1, [], [])),
        (row([2, 1, 0], temperature=0.5, logprobs=0, mode="processed"), 0, (-0.143, 1, [], [])),
        (row([2, 1, 0], logit_bias={2: 9}, logprobs=1), 2, (-2.408, 3, [0], [-0.408])),
        (
            row([2, 1, 0], temperature=0, top_k=1, logprobs=2, mode="processed"),
            0,
            (-0.408, 1, [0, 1], [-0.408, -1.408]),
        ),
        (row([2, 1, 0], top_k=1, logprobs=2, mode="processed"), 0, (0, 1, [0], [0])),
        (row([2, 1, 0], top_p=0, logprobs=2, mode="processed"), 0, (0, 1, [0], [0])),
        (row([1, 1, 1], top_k=2, logprobs=3, mode="processed"), 1, (-0.693, 2, [0, 1], [-0.693] * 2)),
        (row([NAN, 1, -INF, 1], logprobs=4), 3, (-0.693, 2, [1, 3], [-0.693] * 2)),
        (row([MAX, -MAX], logprobs=2), 0, (0, 1, [0, 1], [0, -2 * MAX])),
        (row([1, INF, INF], logprobs=3), 1, (0, 1, [1], [0])),
        (row([1, INF, INF], allowed_token_ids=[0], logprobs=3), 0, (-INF, 3, [1], [0])),
        (row([1, 2], bitmask=[0], logprobs=2), 0, (-INF, 0, [], [])),
        (row([1, 2]), 1, (-INF, 0, [], [])),
    ],
)
def test_logprobs(given, token, expected):
    actual, expected = given.logprobs(token), Logprobs(*expected)
    assert (actual.rank, actual.top_ids) == (expected.rank, expected.top_ids)
    assert actual.logprob == pytest.approx(expected.logprob, abs=1e-3)
    assert actual.top_logprobs == pytest.approx(expected.top_logprobs, abs=1e-3)


def test_given_adjusted_logits_stand_for_section_2():
    params = SamplingParams(temperature=0, allowed_token_ids=[0], logprobs=0)
    given = Row(np.array([3.0, 2.0, 1.0]), params, given_adjusted=np.array([NAN, 0.0, 1.0]))
    assert (given.status, given.token(0), given.logprobs(2).rank) == (Status.NAN, 2, 3)
