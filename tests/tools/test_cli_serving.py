"""generate's --draft-model."""

import json
import re

import pytest
from engines.launches import recorded_launches

SAMPLING = ["--seed", 4, "--top-k", 20, "--frequency-penalty", 0.5]


def accepted(outcome):
    return tuple(map(int, re.search(r"accepted (\d+) of (\d+) draft tokens", outcome.err).groups()))


@pytest.mark.parametrize("draft", ["chat", "plain", "sliding"])
def test_drafts_change_no_result(run_requests, models, draft):
    requests = [
        {"prompt": "Hi", "n": 2, "logprobs": 1},
        {"prompt": "Hello", "max_tokens": 99, "ignore_eos": True},
    ]
    plain, drafted = (
        run_requests(requests, *SAMPLING, *more) for more in ([], ["--draft-model", models[draft]])
    )
    for expected, choice in zip(plain.choices, drafted.choices, strict=True):
        odds = [[entry.pop("logprob") for entry in each.pop("logprobs", [])] for each in (expected, choice)]
        assert choice == expected and odds[1] == pytest.approx(odds[0], abs=1e-3)
    assert drafted.choices[2]["finish_reason"] == "context"
    # A model that drafts for itself has its own noise, and so is never wrong.
    assert (accepted(drafted)[0] == accepted(drafted)[1] > 0) == (draft == "chat")


@pytest.mark.parametrize(("draft_tokens", "max_tokens"), [(2, 4), (1, 3), (4, 1)])
def test_the_warm_up_is_complete_and_wastes_nothing(run_requests, models, draft_tokens, max_tokens):
    pytest.importorskip("triton")
    requests = [{"prompt": "Hi", "max_tokens": 1}, {"prompt": "Ho", "max_tokens": max_tokens, "logprobs": 1}]
    flags = ["--backend", "triton", "--draft-model", models["plain"], "--draft-tokens", draft_tokens]
    with recorded_launches() as launches:
        assert len(run_requests(requests, *SAMPLING, *flags).choices) == 2
    launches.assert_warmed_exactly()


def test_without_drafts_the_first_step_compiles_all_that_the_later_ones_run(run_requests):
    pytest.importorskip("triton")
    first, served = {"prompt": "Hi", "max_tokens": 1}, []
    later = {"prompt": "Ho", "max_tokens": 2, "n": 2, "logprobs": 1, "bad_words": ["no"]}
    for requests in ([first], [first, later]):
        with recorded_launches() as launches:
            assert run_requests(requests, *SAMPLING, "--backend", "triton", "--batch-size", 2).choices
        served.append(launches.served)
    assert served[0] == served[1] != set()


def test_a_run_that_ends_empty_keeps_its_tokens(run_requests, models):
    requests = [{"prompt": "Hi", "allowed_token_ids": [7], "bad_words": [[7, 7, 7]]}]
    outcome = run_requests(requests, "--draft-model", models["plain"])
    (choice,) = json.loads(outcome.out)["choices"]
    assert (outcome.status, choice["token_ids"], choice["finish_reason"]) == (1, [7, 7], "empty")


@pytest.mark.model
def test_a_real_draft_model_gives_the_same_text(command):
    arguments = [
        "generate",
        "The lighthouse keeper",
        "--model",
        "openai-community/gpt2",
        "--max-tokens",
        24,
        *SAMPLING,
    ]
    drafted = command(*arguments, "--draft-model", "distilbert/distilgpt2")
    assert (drafted.status, drafted.out) == (0, command(*arguments).out)
    assert accepted(drafted)[0] > 0


def test_bad_draft_flags_are_named(generate, models):
    for flags, complaint in [
        (["--draft-tokens", 2], "needs --draft-model"),
        (["--draft-model", models["plain"], "--draft-tokens", 113], "--draft-tokens must be"),
        (["--draft-model", "./nowhere"], "--draft-model: there is no folder"),
        (["--draft-model", models["offset"]], "leave out --draft-model"),
    ]:
        outcome = generate("Hi", *flags)
        assert outcome.status == 2 and complaint in outcome.err, outcome.err
