"""SamplingParams against section 1 of the specification."""

import copy
import dataclasses
import json
import math
import pickle

import numpy as np
import pytest
import torch

from sampling_core import InvalidParams, Request, SamplingError, SamplingParams

FLOAT32_MAX = float(np.finfo(np.float32).max)
REALS = ["temperature", "top_p", "min_p", "repetition_penalty", "frequency_penalty", "presence_penalty"]
REALS += ["dry_multiplier", "dry_base"]
INTEGERS = ["top_k", "min_tokens", "logprobs", "seed", "dry_allowed_length", "dry_window"]
INTEGERS += ["no_repeat_ngram_size", "no_repeat_ngram_window", "thinking_token_budget"]

EVERYTHING = SamplingParams(
    temperature=0.7,
    top_k=5,
    top_p=0.9,
    min_p=0.1,
    repetition_penalty=1.1,
    frequency_penalty=-0.5,
    presence_penalty=0.5,
    logit_bias={"3": 1, 4: -math.inf},
    allowed_token_ids=[1, 2, 3],
    bad_words=[[1, 2]],
    min_tokens=2,
    stop_token_ids=[2],
    logprobs=0,
    seed=0,
    dry_multiplier=0.8,
    dry_base=2,
    dry_allowed_length=3,
    dry_breaker_ids=[1],
    dry_window=9,
    no_repeat_ngram_size=4,
    no_repeat_ngram_exempt_ids=[2],
    no_repeat_ngram_window=8,
    thinking_token_budget=0,
)


@pytest.mark.parametrize(
    ("field", "value"),
    [
        *[(field, value) for field in REALS for value in [math.nan, math.inf, 1e39, True, "1", None, [1]]],
        *[(field, value) for field in INTEGERS for value in [math.nan, 1.5, True, "1", torch.tensor(True)]],
        ("temperature", -1e-40),
        ("temperature", np.True_),
        ("temperature", 1j),
        ("temperature", torch.ones(2)),
        pytest.param("temperature", 10**5000, id="huge"),
        ("top_k", -2),
        ("top_p", 1.000001),
        ("min_p", -0.1),
        ("repetition_penalty", 0),
        ("repetition_penalty", 1e-46),
        ("frequency_penalty", -1e39),
        ("min_tokens", -1),
        ("min_tokens", 1),
        ("logprobs", -1),
        ("seed", 2**64),
        ("seed", -(2**63) - 1),
        ("seed", float(2**53 + 1)),
        *[("logit_bias", {1: bias}) for bias in [math.nan, math.inf, 1e39, True, "1", None]],
        *[("logit_bias", {key: 1.0}) for key in [-1, "-1", "a", "", "²", True, 1.5, 2**31]],
        ("logit_bias", {1: 1.0, "1": 2.0}),
        ("logit_bias", [(1, 1.0)]),
        *[("allowed_token_ids", ids) for ids in [[], 1, "12", [-1], [True], [[1]], torch.tensor([True])]],
        *[("bad_words", words) for words in [[[]], [1, 2], ["word"], "word", [{1, 2}], [[0.5]]]],
        ("stop_token_ids", 2),
        ("dry_multiplier", -0.1),
        ("dry_base", 0.99),
        *[("dry_allowed_length", length) for length in [0, 129]],
        *[("no_repeat_ngram_size", size) for size in [-1, 129]],
        *[(field, size) for field in ["dry_window", "no_repeat_ngram_window"] for size in [0, -1]],
        *[(field, ids) for field in ["dry_breaker_ids", "no_repeat_ngram_exempt_ids"] for ids in [1, ["\n"]]],
        ("thinking_token_budget", -2),
    ],
)
def test_a_bad_value_is_refused_by_name(field, value):
    with pytest.raises(InvalidParams, match=field) as caught:
        SamplingParams(**{field: value})
    assert isinstance(caught.value, ValueError)
    assert isinstance(caught.value, SamplingError)
    assert len(str(caught.value)) < 200


def test_a_refusal_gives_the_value_and_what_is_accepted():
    with pytest.raises(InvalidParams, match=r"a finite number > 0 once rounded to float32, got 1e-46"):
        SamplingParams(repetition_penalty=1e-46)


@pytest.mark.parametrize(
    ("field", "value"),
    [
        ("temperature", FLOAT32_MAX),
        ("temperature", 1e-50),
        ("top_p", 1 + 1e-9),
        ("repetition_penalty", 1e-45),
        ("frequency_penalty", -FLOAT32_MAX),
        ("top_k", 2**70),
        ("dry_base", 1),
        ("dry_allowed_length", 128),
        ("no_repeat_ngram_size", 128),
        ("thinking_token_budget", 2**70),
        ("seed", 2**64 - 1),
        ("seed", -(2**63)),
    ],
)
def test_values_at_the_edges_are_accepted(field, value):
    assert getattr(SamplingParams(**{field: value}), field) == value


@pytest.mark.parametrize("wrap", [np.float32, np.float16, np.array, torch.tensor, lambda x: np.array([x])[0]])
def test_numpy_and_torch_scalars_become_plain_numbers(wrap):
    params = SamplingParams(temperature=wrap(0.5), top_k=wrap(5), logit_bias={wrap(3).item(): wrap(2.0)})
    assert repr(params) == repr(SamplingParams(temperature=0.5, top_k=5, logit_bias={3: 2.0}))


@pytest.mark.parametrize(
    "wrap", [list, set, iter, np.array, torch.tensor, lambda ids: list(torch.tensor(ids))]
)
def test_token_ids_come_in_any_collection(wrap):
    assert repr(SamplingParams(allowed_token_ids=wrap([1, 2])).allowed_token_ids) == "(1, 2)"


def test_a_numpy_seed_keeps_all_64_bits():
    assert SamplingParams(seed=np.uint64(2**64 - 2)).seed == 2**64 - 2


def test_later_changes_to_the_callers_lists_have_no_effect():
    bias, words = {1: 1.0}, [[1, 2]]
    params = SamplingParams(logit_bias=bias, bad_words=words)
    bias[2] = 1.0
    words[0].append(3)
    assert params == SamplingParams(logit_bias={1: 1.0}, bad_words=[[1, 2]])


@pytest.mark.parametrize(
    "duplicate",
    [
        copy.copy,
        copy.deepcopy,
        dataclasses.replace,
        lambda params: pickle.loads(pickle.dumps(params)),
        lambda params: SamplingParams(**dataclasses.asdict(params)),
        lambda params: SamplingParams.from_dict(json.loads(json.dumps(dataclasses.asdict(params)))),
    ],
)
def test_a_duplicate_is_equal_and_frozen(duplicate):
    twin = duplicate(EVERYTHING)
    assert twin == EVERYTHING
    assert hash(twin) == hash(EVERYTHING)
    with pytest.raises(dataclasses.FrozenInstanceError):
        twin.top_k = 1
    with pytest.raises(TypeError, match="read-only"):
        twin.logit_bias[3] = 2.0
    with pytest.raises(TypeError, match="read-only"):
        twin.logit_bias.update({3: 2.0})


def test_replace_checks_again():
    with pytest.raises(InvalidParams, match="stop_token_ids"):
        dataclasses.replace(EVERYTHING, stop_token_ids=None)


@pytest.mark.parametrize(
    ("seed", "seeds"),
    [
        (0, [0, 1, 2]),
        (None, [None] * 3),
        (-1, [-1] * 3),
        (-2, [-2, 2**64 - 1, 0]),  # Counting up must not land on -1, which means unseeded.
        (2**64 - 1, [2**64 - 1, 0, 1]),
    ],
)
def test_fork_changes_only_the_seed(seed, seeds):
    params = dataclasses.replace(EVERYTHING, seed=seed)
    assert params.fork(3) == [dataclasses.replace(params, seed=each) for each in seeds]


def test_fork_needs_a_positive_count():
    with pytest.raises(InvalidParams, match="n must be"):
        EVERYTHING.fork(0)


def test_forks_share_their_lists():
    assert all(fork.logit_bias is EVERYTHING.logit_bias for fork in EVERYTHING.fork(3))


def test_a_list_that_rows_share_is_read_and_stored_once():
    bias = {1: 1.0}
    rows = Request.from_fields(range(3), allowed_token_ids=iter([1, 2]), logit_bias=[bias] * 3, seed=range(3))
    assert [row.params for row in rows] == [
        SamplingParams(allowed_token_ids=[1, 2], logit_bias=bias, seed=seed) for seed in range(3)
    ]
    assert len({(id(row.params.allowed_token_ids), id(row.params.logit_bias)) for row in rows}) == 1


def test_each_row_needs_stop_ids_for_its_min_tokens():
    with pytest.raises(InvalidParams, match="row 1: min_tokens=2 needs stop_token_ids"):
        Request.from_fields(["a", "b"], min_tokens=2, stop_token_ids=[[1], None])
