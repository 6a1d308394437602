"""The arguments and limits of DRY, n-gram bans and the budget, and what a backend is told of them."""

import pickle

import numpy as np
import pytest
from recording_backend import RecordingBackend

from sampling_core import (
    Capabilities,
    CapacityError,
    InvalidParams,
    Request,
    SamplingParams,
    ThinkingMarkers,
    Unsupported,
    check_request,
)

MARKERS = ThinkingMarkers([5, 4], [6], [9, 6])


@pytest.fixture
def admit(recorded, monkeypatch):
    """Admits a request to a backend that has both features, and returns its settings and its history."""
    offered = Capabilities(options=("log",), features=("ordered_history", "thinking"))
    monkeypatch.setattr(RecordingBackend, "capabilities", offered)

    def run(fields, prompt=(), output=(), **arguments):
        sampler, backend = recorded(**arguments)
        sampler.prepare_step([Request("a", SamplingParams(**fields), prompt, output)])
        (plan,) = backend.plans
        return plan.settings[0], plan.histories[0]

    return run


def test_markers_are_copied_and_the_forced_end_defaults_to_the_end():
    markers = ThinkingMarkers(np.array([5]), [6] * 64)
    assert markers == ThinkingMarkers((5,), [6] * 64, [6] * 64) == pickle.loads(pickle.dumps(markers))
    assert (markers.start, hash(markers)) == ((5,), hash(ThinkingMarkers([5], [6] * 64)))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (([], [6]), "start must be a list of 1 to 64"),
        (([5], [6] * 65), "end must be a list of 1 to 64"),
        (("<think>", [6]), "start must be .* as the tokenizer gives them"),
        (({5, 4}, [6]), "start must be"),
        (([5], 6), "end must be"),
        (([5], [-1]), r"end\[0\] must be a token id"),
        (([5], [6], [6, 9]), r"forced_end must be .* end with end, which is \[6\]"),
    ],
)
def test_bad_markers_are_refused_by_name(arguments, message):
    with pytest.raises(InvalidParams, match=message):
        ThinkingMarkers(*arguments)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"history_window": 0}, "history_window must be an integer from 1 to 1048576"),
        ({"history_window": 2**20 + 1}, "history_window must be"),
        ({"thinking": ([5], [6])}, "thinking must be a ThinkingMarkers"),
        (
            {"thinking": ThinkingMarkers([5], [6], [64, 6])},
            r"thinking\.forced_end must be token ids from 0 to 63",
        ),
    ],
)
def test_bad_arguments_are_refused_with_or_without_a_backend(recorded, arguments, message):
    with pytest.raises(InvalidParams, match=message):
        recorded(**arguments)
    with pytest.raises(InvalidParams, match=message):
        check_request(SamplingParams(), vocab_size=64, **arguments)


@pytest.mark.parametrize(
    ("field", "feature"),
    [
        ("dry_multiplier", "ordered_history"),
        ("no_repeat_ngram_size", "ordered_history"),
        ("thinking_token_budget", "thinking"),
    ],
)
def test_a_backend_without_the_feature_refuses_the_stage_and_hears_nothing(recorded, field, feature):
    sampler, backend = recorded()
    with pytest.raises(Unsupported, match=f"{field}: it lacks the feature '{feature}'"):
        sampler.prepare_step([Request("a", SamplingParams(**{field: 1}))])
    assert backend.plans == []


def test_such_a_backend_refuses_markers_and_takes_stages_that_are_off(recorded):
    with pytest.raises(Unsupported, match="lacks the feature 'thinking'"):
        recorded(thinking=MARKERS)
    sampler, backend = recorded()
    off = SamplingParams(dry_base=2, dry_breaker_ids=[1], no_repeat_ngram_window=5, thinking_token_budget=-1)
    sampler.prepare_step([Request("a", off)])
    settings = backend.plans[0].settings[0]
    assert (settings.dry, settings.ngram_ban, settings.thinking_budget) == (None, None, None)


def test_a_budget_without_markers_names_the_argument(admit):
    with pytest.raises(
        InvalidParams, match=r"thinking_token_budget is 0.*thinking=ThinkingMarkers\(start, end\)"
    ):
        admit({"thinking_token_budget": 0})
    assert admit({"thinking_token_budget": 2**70}, thinking=MARKERS)[0].thinking_budget == 2**31 - 1


def test_a_window_defaults_to_the_samplers_and_ids_become_bits(admit):
    dry = {"dry_multiplier": 0.5, "dry_base": 2, "dry_allowed_length": 3, "dry_breaker_ids": [0, 33]}
    settings, _ = admit(dry | {"no_repeat_ngram_size": 4, "no_repeat_ngram_window": 7}, history_window=99)
    assert (settings.dry.window, settings.dry.breakers.tolist()) == (99, [1, 2])
    assert settings.dry.losses[:6].tolist() == [0, 0, 0, 0.5, 1, 2]
    assert settings.ngram_ban == (4, 7, None)


def test_bad_words_may_have_2048_tokens_in_all_whatever_the_window(admit):
    words = [[1] * 2000, [2] * 48]
    assert admit({"bad_words": words}, history_window=1)[0].bad_words == tuple(map(tuple, words))
    with pytest.raises(CapacityError, match="bad_words has 2049 tokens in all, and there is room for 2048"):
        admit({"bad_words": [*words, [3]]})


@pytest.mark.parametrize(
    ("prompt", "output", "thought_start"),
    [
        ([1, 5], [4, 1], 3),
        ([5, 4, 6], [1], -1),
        ([5, 4, 6, 5, 4], [1] * 3000, 5),
        ([4], [5], -1),
        ([], [], -1),
    ],
)
def test_a_backend_gets_the_recent_tokens_and_the_open_thought(admit, prompt, output, thought_start):
    _, history = admit({}, prompt, output, thinking=MARKERS)
    assert (history.recent.tolist(), history.thought_start) == ([*prompt, *output][-2048:], thought_start)
