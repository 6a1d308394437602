"""Clause 10's judge accepts what rounding can give, and nothing else."""

import dataclasses
import itertools
import math
import pickle

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sampling_conformance.spec.judge import Judge
from sampling_conformance.spec.mismatch import Mismatch
from sampling_conformance.spec.noise import noise
from sampling_conformance.spec.twin import FLOAT32_MAX, PRESETS, Logprobs, Row
from sampling_core import SamplingParams

INF, NAN, MAX = math.inf, math.nan, FLOAT32_MAX
HALF, THIRD = math.log(1 / 2), math.log(1 / 3)
pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")


def judge(logits, output=(), preset="vllm", mode="processed", **params):
    return Judge(Row(np.array(logits, np.float32), SamplingParams(**params), (), output, preset, None, mode))


def seed_where(agreement, token):
    return agreement.row.tokens(range(1000)).tolist().index(token)


def refused_clause(check, *arguments, **options):
    with pytest.raises(Mismatch) as caught:
        check(*arguments, **options)
    return caught.value.clause


@pytest.mark.parametrize(
    ("agreement", "expected"),
    [
        (judge([1, 1, 1], temperature=0), {0}),
        (judge([1, 1 + 2**-23], temperature=0), {1}),
        (judge([0, 1e-45], temperature=0), {1}),
        (judge([1, 1], [0, 1], temperature=0, logit_bias={1: 0}), {0}),
        (judge([2, 2, 1], [0, 1], temperature=0, repetition_penalty=1.5), {0}),
        (judge([2, 2], [0, 1, 1], temperature=0, presence_penalty=1), {0}),
        (judge([2, 2, 1], [0, 1], temperature=0, repetition_penalty=2), {0, 2}),
        (judge([2, 1.00001], [0], temperature=0, repetition_penalty=2), {1}),
        (judge([-MAX] * 3, [0, 1, 2], temperature=0, repetition_penalty=1.1), {0}),
        (judge([1, INF, INF], [1, 2], presence_penalty=MAX), {1}),
        (judge([NAN, -INF]), {0}),
    ],
)
def test_tokens_accepted_for_the_first_place(agreement, expected):
    assert agreement.accepted_tokens(0) == expected


@pytest.mark.parametrize(
    ("agreement", "expected"),
    [
        (judge([1, 1, 1, 1], top_p=0.5), [2, 3]),
        (judge([1, 1, 1, 1], top_p=0.5001), [3]),
        (judge([1, 1, 1, 1], top_p=0.4999), [2]),
        (judge([1, 1, 1, 1], top_k=2), [2]),
        (judge([1, 1, 1, 1], min_p=1), [4]),
        (judge([3, 3, 3, 0], [0, 1, 2], min_p=1, presence_penalty=1), [3]),
        (judge([3, 2], [0], min_p=1, presence_penalty=1), [1, 2]),
        (judge([0, HALF, HALF, -5], min_p=0.5), [1, 3]),
        (judge([0, HALF, HALF, -5], min_p=0.4999), [3]),
        (judge([0, HALF, HALF], min_p=0.5, top_p=0.6), [1, 2]),
        (judge([0, HALF, HALF], min_p=0.5, top_p=0.9), [1, 3]),
        (judge([0, -20, -30, -INF], top_p=1 - 2**-24), [1, 2, 3]),
        (judge([0, 0], top_p=1e-40), [1]),
    ],
)
def test_possible_sizes_of_the_kept_set(agreement, expected):
    assert agreement.near_ties.kept_sizes.tolist() == expected


@pytest.mark.parametrize(("gap", "expected"), [(-2e-5, {0}), (-5e-6, {0, 1}), (5e-6, {0, 1}), (2e-5, {1})])
def test_scores_are_near_tied_within_1e_5(gap, expected):
    first, second = noise(3, 0, [0, 1])
    assert judge([0, first - second + gap], [0]).accepted_tokens(3) == expected


def test_a_token_is_excused_only_by_a_near_tie_and_never_when_exact():
    agreement = judge([1, 1, 1, 1], top_p=0.5)
    seed = seed_where(judge([1, 1, 1, 1], top_k=3), 2)
    right = agreement.row.token(seed)
    assert agreement.check_token(right, seed) is False
    assert agreement.check_token(2, seed) is True
    assert refused_clause(agreement.check_token, 2, seed, exact=True) == "3"
    assert refused_clause(agreement.check_token, 1 - right, seed) == "4.2"
    assert {refused_clause(agreement.check_token, token, seed) for token in (3, 4, -1)} == {"3"}


@pytest.mark.parametrize(
    ("token", "value", "clause"),
    [(0, 1 + 2**-23, "10.1"), (1, 2.00001, "10.1"), (1, NAN, "2"), (2, 2.000001, "10.2"), (3, -MAX, "2.6")],
)
def test_wrong_adjusted_logits_are_refused(token, value, clause):
    agreement = judge([1, 4, 4, 0], [1, 2], repetition_penalty=2, bad_words=[[3]])
    agreement.check_adjusted(np.array([1, 2.000001, 2.000001, -INF], np.float32))
    wrong = agreement.row.adjusted.astype(np.float32)
    wrong[token] = value
    assert refused_clause(agreement.check_adjusted, wrong) == clause


def test_a_saturated_logit_may_not_be_infinite():
    agreement = judge([-MAX], [0], repetition_penalty=2)
    assert refused_clause(agreement.check_adjusted, np.array([-INF], np.float32)) == "2"


def test_a_late_repetition_penalty_scales_the_error_of_terms_that_cancelled():
    frequency, penalty = np.float32(0.1), np.float32(1e-6)
    logit = frequency * np.float32(3) + np.float32(1e-6)
    agreement = judge([logit], [0] * 3, "tt-metal", frequency_penalty=0.1, repetition_penalty=1e-6)
    in_float32 = np.array([(logit - frequency * np.float32(3)) / penalty])
    assert abs(in_float32[0] - agreement.row.adjusted[0]) > 1e-3
    agreement.check_adjusted(in_float32)


def test_processed_logprobs_must_come_from_one_possible_kept_set():
    agreement = judge([1, 1, 1, 1], top_p=0.5, logprobs=4)
    seed = seed_where(judge([1, 1, 1, 1]), 0)
    agreement.check_logprobs(Logprobs(HALF, 1, [0, 1], [HALF] * 2), 0, seed)
    agreement.check_logprobs(Logprobs(THIRD, 1, [0, 1, 2], [THIRD] * 3), 0, seed)
    for wrong, clause in [
        (Logprobs(HALF, 1, [0, 1, 2], [HALF] * 3), "6.2"),
        (Logprobs(THIRD, 1, [0, 1], [THIRD] * 2), "6.2"),
        (Logprobs(HALF, 1, [0, 1], [HALF, THIRD]), "6.2"),
        (Logprobs(-0.9, 1, [0, 1], [-0.9] * 2), "6.2"),
        (Logprobs(2 * HALF, 1, [0, 1, 2, 3], [2 * HALF] * 4), "6.3"),
        (Logprobs(HALF, 2, [1, 0], [HALF] * 2), "6.3"),
        (Logprobs(HALF, 2, [0, 1], [HALF] * 2), "6.3"),
        (Logprobs(HALF, 1, [0, 0], [HALF] * 2), "6.3"),
    ]:
        assert refused_clause(agreement.check_logprobs, wrong, 0, seed) == clause


def test_logprobs_may_not_come_from_a_kept_set_that_draws_another_token():
    agreement = judge([1, 1, 1, 1], top_p=0.5, logprobs=0)
    seed = seed_where(judge([1, 1, 1, 1]), 2)
    token = agreement.row.token(seed)
    assert refused_clause(agreement.check_logprobs, Logprobs(THIRD, token + 1, [], []), token, seed) == "6.2"


def test_a_near_tie_reorders_processed_lists_but_not_raw_ones():
    arguments = {"output": [0], "logprobs": 2, "repetition_penalty": 2}
    processed, raw = judge([0, 0], **arguments), judge([0, 0], mode="raw", **arguments)
    seed, swapped = seed_where(raw, 0), Logprobs(HALF, 2, [1, 0], [HALF] * 2)
    processed.check_logprobs(swapped, 0, seed)
    assert refused_clause(raw.check_logprobs, swapped, 0, seed) == "6.3"
    assert refused_clause(raw.check_logprobs, Logprobs(HALF + 2e-4, 1, [0, 1], [HALF] * 2), 0, seed) == "6.1"


@pytest.mark.parametrize("mode", ["raw", "processed"])
def test_only_a_logprob_below_float32s_range_may_be_minus_infinity(mode):
    overflowed = Logprobs(0, 1, [0, 1], [0, -INF])
    agreement = judge([MAX, -MAX], mode=mode, logprobs=2)
    agreement.check_logprobs(overflowed, 0, 0)
    assert refused_clause(agreement.check_logprobs, Logprobs(0, 1, [0], [0]), 0, 0) == "6.3"
    in_range = judge([0, -200], mode=mode, logprobs=2)
    assert refused_clause(in_range.check_logprobs, overflowed, 0, 0) in ("6.1", "6.2")


def test_a_mismatch_survives_a_trip_between_processes():
    mismatch = Mismatch("4.2", "token", 1, 2)
    mismatch.context["request"] = "a"
    assert str(pickle.loads(pickle.dumps(mismatch))) == str(mismatch)


def rounded_variants(agreement, steps):
    """The row with each set of lookalikes moved by a share of its error, and the filters by theirs."""
    row, ties = agreement.row, agreement.near_ties
    groups = np.unique(ties.first_lookalike[ties.inexact])
    top_ps, min_ps = [
        {min(max(value * scale + shift, 1e-45), 1 - 2**-24) for scale, shift in nudges}
        if 0 < value < 1
        else {value}
        for value, nudges in [
            (row.params.top_p, [(1, 0), (1, -4e-6), (1, 4e-6)]),
            (row.params.min_p, [(1, 0), (1 - 4e-6, 0), (1 + 4e-6, 0)]),
        ]
    ]
    for shares in itertools.product(steps, repeat=len(groups)):
        share = np.zeros(len(row.adjusted))
        share[groups] = shares
        adjusted = np.clip(row.adjusted + share[ties.first_lookalike] * ties.error, ties.low, ties.high)
        for top_p, min_p in itertools.product(top_ps, min_ps):
            params = dataclasses.replace(row.params, top_p=top_p, min_p=min_p)
            yield dataclasses.replace(row, params=params, given_adjusted=adjusted)


@st.composite
def tiny_rows(draw, logits, amounts, penalties, temperatures):
    size = draw(st.integers(2, 5))
    tokens = st.lists(st.integers(0, min(size - 1, 2)), max_size=4)
    return judge(
        draw(st.lists(st.sampled_from(logits), min_size=size, max_size=size)),
        draw(tokens),
        draw(st.sampled_from(list(PRESETS))),
        temperature=draw(st.sampled_from(temperatures)),
        top_k=draw(st.sampled_from([0, 0, 1, 2, 3])),
        top_p=draw(st.sampled_from([1, 1, 0.25, 0.5, 0.75])),
        min_p=draw(st.sampled_from([0, 0, math.exp(-1), 0.5, 1])),
        repetition_penalty=draw(st.sampled_from(penalties)),
        frequency_penalty=draw(st.sampled_from(amounts)),
        logit_bias={token: draw(st.sampled_from(amounts)) for token in draw(tokens)},
        logprobs=draw(st.integers(0, 5)),
    )


HOSTILE_ROWS = tiny_rows(
    logits=[0, -0.0, 1, 2, 1e-45, 1e6, 1e6 + 1, 1e30, MAX, -MAX, INF, -INF, NAN],
    amounts=[0, 1, -1, 1e-40, 1e6, MAX, -MAX],
    penalties=[1, 2, 1.1, 1e-38, 1e38],
    temperatures=[1, 1, 0, 1e-5, 1e30, MAX],
)
TIED_ROWS = tiny_rows(logits=[0, 1, 2], amounts=[0, 1, -1], penalties=[1, 2], temperatures=[1, 1, 1, 0])


@settings(derandomize=True, deadline=None, max_examples=150)
@given(HOSTILE_ROWS | TIED_ROWS, st.integers(0, 1000))
def test_whatever_rounding_gives_is_accepted(agreement, seed):
    accepted = agreement.accepted_tokens(seed)
    assert accepted == {token for token in range(-1, 6) if agreement.accepts(token, seed)}
    for variant in rounded_variants(agreement, [-0.99, 0, 0.99]):
        token = variant.token(seed)
        assert token in accepted
        agreement.check_logprobs(variant.logprobs(token), token, seed)


@settings(derandomize=True, deadline=None, max_examples=100)
@given(TIED_ROWS.filter(lambda agreement: agreement.row.params.min_p in (0, 0.5)))
def test_every_accepted_token_is_one_that_rounding_gives(agreement):
    seeds = range(12)
    # Steps of unlike sizes, so that tokens with unlike errors can come in every order.
    variants = rounded_variants(agreement, [-1, -0.01, 0, 0.01, 1])
    drawn = np.array([variant.tokens(seeds) for variant in variants])
    assert [agreement.accepted_tokens(seed) for seed in seeds] == [set(column) for column in drawn.T.tolist()]
