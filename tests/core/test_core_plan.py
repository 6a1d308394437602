"""What a backend is told about a request, up to the documented limits."""

import math

import numpy as np
import pytest
import torch

from sampling_core import CapacityError, InvalidParams, Request, SamplingParams

MAX_VOCAB = 2**20


@pytest.fixture
def admit(recorded):
    def encode(params=None, prompt=(), output=(), **sizes):
        sampler, backend = recorded(**sizes)
        sampler.prepare_step([Request("a", SamplingParams(**params or {}), prompt, output)])
        (plan,) = backend.plans
        return plan.settings[plan.slots[0]], plan.histories[plan.slots[0]]

    return encode


def allowed_ids(settings):
    return np.flatnonzero(np.unpackbits(settings.allowed.view(np.uint8), bitorder="little")).tolist()


@pytest.mark.parametrize(
    ("params", "expected"),
    [
        ({}, (False, 1, 0, 1)),
        ({"temperature": 0, "top_k": 5, "top_p": 0.5}, (True, 1, 0, 1)),
        ({"temperature": 9.99999e-6}, (True, 1, 0, 1)),
        ({"temperature": 1e-5 - 1e-14}, (False, float(np.float32(1e-5)), 0, 1)),
        ({"top_k": 1, "temperature": 2}, (True, 2, 1, 1)),
        ({"top_p": 1e-46}, (True, 1, 1, 1)),
        ({"top_p": 1 - 1e-9}, (False, 1, 0, 1)),
        ({"top_p": 0.5}, (False, 1, 0, 0.5 - 2**-21)),
        ({"top_k": 63}, (False, 1, 63, 1)),
        *[({"top_k": off}, (False, 1, 0, 1)) for off in [-1, 64, 2**70]],
    ],
)
def test_greedy_and_off_are_resolved_after_rounding(admit, params, expected):
    settings, _ = admit(params)
    assert (settings.greedy, settings.temperature, settings.top_k, settings.top_p_cut) == expected


@pytest.mark.filterwarnings("error")
def test_lasting_bans_become_one_bitset(admit):
    settings, _ = admit(
        {
            "allowed_token_ids": [1, 2, 3, 4, 31, 32],
            "logit_bias": {32: 0.1, 1: -math.inf, 2: -1e39, 31: -1, 4: 1e-50},
            "bad_words": [[3], [5, 1], [5, 4], [5, 4]],
            "stop_token_ids": [4, 1, 4],
            "min_tokens": 2**40,
        },
        vocab_size=33,
    )
    assert allowed_ids(settings) == [4, 31, 32]
    assert settings.bias_ids.tolist() == [31, 32]
    assert settings.bias_values.tolist() == [-1, float(np.float32(0.1))]
    assert settings.bad_words == ((5, 4),)
    assert settings.stop_ids.tolist() == [4]
    assert settings.min_tokens == 2**31 - 1


@pytest.mark.parametrize("wrap", [list, tuple, np.array, np.uint8, torch.tensor])
def test_a_history_is_distinct_ids_with_counts(admit, wrap):
    output = [7] * 20 + [2]
    _, history = admit({"seed": -2}, wrap([9, 4, 9]), wrap(output), vocab_size=1000)
    assert (history.seed, history.prompt_length, history.output_length) == (2**64 - 2, 3, 21)
    assert history.prompt_ids.tolist() == [4, 9]
    assert (history.output_ids.tolist(), history.output_counts.tolist()) == ([2, 7], [1, 20])
    assert history.tail.tolist() == output[-15:]


def test_a_history_does_not_share_the_callers_memory(admit):
    output = np.array([1, 2], dtype=np.int32)
    _, history = admit(output=output)
    output[:] = 0
    assert history.tail.tolist() == [1, 2]


def test_a_prompt_that_repetition_does_not_see_still_sets_the_position(admit):
    _, history = admit(prompt=[1, 2], conventions="tokenspeed")
    assert (history.prompt_length, len(history.prompt_ids)) == (2, 0)


@pytest.mark.parametrize(
    "prompt",
    [
        *[[64], [-1], [1.5], [True], [[1]], "text", None, 3, {1, 2}, iter([1])],
        *[np.array([2**32 + 1]), torch.tensor([[1, 2]]), torch.tensor(1), torch.tensor([True])],
    ],
)
def test_a_bad_prompt_is_refused(admit, prompt):
    with pytest.raises(InvalidParams, match="request 'a': prompt"):
        admit(prompt=prompt)


@pytest.mark.parametrize(
    ("field", "value"),
    [
        ("logit_bias", {64: 0}),
        ("allowed_token_ids", [64]),
        ("bad_words", [[64, 1]]),
        ("stop_token_ids", [64]),
    ],
)
def test_an_id_outside_the_vocabulary_is_refused(admit, field, value):
    with pytest.raises(InvalidParams, match=f"{field} must be token ids from 0 to 63.*got 64"):
        admit({field: value})


@pytest.mark.parametrize(
    ("field", "of_size", "limit", "advice"),
    [
        ("logprobs", int, 20, "max_logprobs"),
        ("logit_bias", lambda n: dict.fromkeys(range(n), 1.0), 1024, "max_biased_ids"),
        ("stop_token_ids", range, 128, "fixed"),
        ("bad_words", lambda n: [[token] * 16 for token in range(n)], 128, "fixed"),
        ("bad_words", lambda n: [[1] * n], 16, "lacks the feature 'ordered_history'"),
        ("dry_window", int, 2048, "history_window"),
        ("no_repeat_ngram_window", int, 2048, "history_window"),
    ],
)
def test_each_limit_is_exact(admit, field, of_size, limit, advice):
    admit({field: of_size(limit)}, vocab_size=2000)
    with pytest.raises(CapacityError, match=f"{field} has {limit + 1} .* room for {limit}: .*{advice}"):
        admit({field: of_size(limit + 1)}, vocab_size=2000)


def test_bans_take_no_room_among_the_biases(admit):
    settings, _ = admit({"logit_bias": dict.fromkeys(range(1, 64), -math.inf)}, max_biased_ids=0)
    assert allowed_ids(settings) == [0]


def test_a_history_past_the_limit_is_refused_unread(admit):
    with pytest.raises(CapacityError, match="the history has 2147483648 tokens"):
        admit(prompt=[1], output=range(2**31 - 1))


def test_a_million_tokens_of_history(admit):
    _, history = admit(prompt=list(range(1_000_000)), output=[5] * 1_000_000, vocab_size=MAX_VOCAB)
    assert len(history.prompt_ids) == 1_000_000
    assert history.output_counts.tolist() == [1_000_000]


def test_an_allow_list_and_a_bias_as_large_as_the_vocabulary(admit):
    params = {"allowed_token_ids": range(MAX_VOCAB), "logit_bias": dict.fromkeys(range(MAX_VOCAB), 0.5)}
    settings, _ = admit(params, vocab_size=MAX_VOCAB, max_biased_ids=MAX_VOCAB)
    assert len(allowed_ids(settings)) == len(settings.bias_ids) == MAX_VOCAB


def test_a_vocabulary_of_one(admit):
    settings, _ = admit({"top_k": 1, "allowed_token_ids": [0]}, vocab_size=1)
    assert (settings.greedy, settings.top_k, allowed_ids(settings)) == (True, 0, [0])
