import pytest
import torch
import transformers

from sampling_core import Sampler

END = 256
# In transformers 4, Mamba has a cache of its own kind, which the command refuses.
RECURRENT = [] if transformers.__version__.startswith("4.") else ["recurrent"]

MIXED = [
    {"prompt": "a long opening, this one", "max_tokens": 3},
    {"prompt": "b", "max_tokens": 20},
    {"prompt": "cc cc", "max_tokens": 1},
    {"prompt": "the longest of all comes late", "max_tokens": 9},
    {"prompt": "e", "max_tokens": 14},
    {"prompt": "ff", "max_tokens": 5},
]


@pytest.mark.parametrize(
    ("model", "rows", "draft"),
    [
        *[(model, 3, None) for model in ("chat", "plain", "sliding", "longrope", "dynamic", "tuned")],
        *[(model, 1, None) for model in (*RECURRENT, "longrope", "offset")],
        *[(model, 1, model) for model in ("longrope", "tuned")],
    ],
)
def test_a_batch_follows_the_model_run_without_cache_or_padding(run_requests, models, model, rows, draft):
    requests = [request | {"seed": 1, "ignore_eos": True, "logprobs": 0} for request in MIXED]
    flags = ["--draft-model", models[draft], "--draft-tokens", 5] if draft else ["--batch-size", rows]
    choices = run_requests(requests, *flags, "--no-chat-template", model=model).choices
    network = transformers.AutoModelForCausalLM.from_pretrained(models[model])
    for request, choice in zip(requests, choices, strict=True):
        prompt, tokens = list(request["prompt"].encode()), choice["token_ids"]
        assert len(tokens) == request["max_tokens"]
        with torch.no_grad():
            texts = [torch.tensor([prompt + tokens[:drawn]]) for drawn in range(len(tokens))]
            logits = torch.stack([network(text, use_cache=False).logits[0, -1, : END + 1] for text in texts])
        expected = logits.log_softmax(1)[range(len(tokens)), tokens].tolist()
        assert [entry["logprob"] for entry in choice["logprobs"]] == pytest.approx(expected, abs=1e-3)


def test_each_request_gets_the_text_that_it_gets_alone(run_requests, generate):
    requests = [request | {"seed": seed} for seed, request in enumerate(MIXED)]
    flags = ("--top-p", 0.9, "--repetition-penalty", 1.3)
    together = [choice["text"] + "\n" for choice in run_requests(requests, "--batch-size", 3, *flags).choices]
    assert together == [
        generate(each["prompt"], "--seed", each["seed"], "--max-tokens", each["max_tokens"], *flags).out
        for each in requests
    ]


def test_a_free_row_is_taken_at_the_next_step_and_results_keep_their_order(run_requests, monkeypatch):
    rows = []
    step = Sampler.step

    def counting_step(self, logits, bitmask):
        rows.append(len(logits))
        return step(self, logits, bitmask)

    monkeypatch.setattr(Sampler, "step", counting_step)
    requests = [{"id": n, "prompt": "x", "max_tokens": n, "ignore_eos": True} for n in (8, 1, 2, 3)]
    results = run_requests(requests, "--batch-size", 2).results
    assert rows == [2] * 6 + [1] * 2
    assert [(each["line"], each["id"]) for each in results] == [(1, 8), (2, 1), (3, 2), (4, 3)]
    assert [each["usage"]["completion_tokens"] for each in results] == [8, 1, 2, 3]


@pytest.mark.parametrize(("max_tokens", "is_alone"), [(14, False), (15, True)])
def test_requests_share_a_batch_until_one_may_pass_a_switch_of_positions(run_requests, max_tokens, is_alone):
    outcome = run_requests([{"prompt": "abc", "n": 2, "max_tokens": max_tokens}], model="longrope")
    assert outcome.status == 0
    assert ("one request at a time: the model's positions change past 16 tokens" in outcome.err) == is_alone


@pytest.mark.parametrize("model", [*RECURRENT, "offset"])
def test_a_model_that_cannot_be_padded_is_refused_with_the_remedy(run_requests, model):
    outcome = run_requests(MIXED, model=model)
    assert (outcome.status, outcome.out) == (2, "")
    assert "--batch-size 1" in outcome.err


@pytest.mark.parametrize("seed", [5, None])
def test_each_of_n_choices_has_a_seed_that_repeats_it(run_requests, seed):
    choices = run_requests([{"prompt": "hi", "n": 3, "best_of": 3, "seed": seed}], "--batch-size", 2).choices
    first = choices[0]["seed"] if seed is None else seed
    assert [(choice["index"], choice["seed"]) for choice in choices] == [(i, first + i) for i in range(3)]
    again = run_requests([{"prompt": "hi", "seed": choice["seed"]} for choice in choices]).choices
    assert [choice["token_ids"] for choice in again] == [choice["token_ids"] for choice in choices]


def test_flags_are_defaults_that_null_keeps_and_a_value_replaces(run_requests):
    requests = [
        {"prompt": "hi", "max_tokens": None, "allowed_token_ids": None},
        {"prompt": "hi", "max_completion_tokens": 2, "min_new_tokens": 2, "allowed_token_ids": [98]},
    ]
    outcome = run_requests(requests, "--max-tokens", 4, "--min-tokens", 3, "--allowed-token-ids", 97)
    assert [choice["text"] for choice in outcome.choices] == ["aaaa", "bb"]


def test_every_way_to_write_one_prompt_gives_one_text(run_requests):
    chat = [{"role": "user", "content": "hi"}]
    requests = [
        {"prompt": "hi"},
        {"prompt": list(b"user:hi|assistant:")},
        {"messages": chat, "stream": True, "tools": [], "best_of": 1, "metadata": {"kind": "greeting"}},
        {"messages": [{"role": "user", "content": [{"type": "text", "text": "hi"}]}]},
        {"custom_id": "e", "method": "POST", "url": "/v1/chat/completions", "body": {"messages": chat}},
    ]
    outcome = run_requests(requests, "--seed", 4)
    assert [choice["token_ids"] for choice in outcome.choices] == [outcome.choices[0]["token_ids"]] * 5
    assert outcome.results[-1]["id"] == "e"


def test_finish_reasons(run_requests):
    ending = {"prompt": "hi", "allowed_token_ids": [END]}
    letters = {"prompt": "hi", "allowed_token_ids": [97]}
    requests = [
        ending,
        ending | {"ignore_eos": True, "max_tokens": 2},
        letters | {"stop_token_ids": [97]},
        letters | {"stop": "aa", "min_tokens": 4},
        letters | {"prompt": [120] * 62},
    ]
    assert [(c["text"], len(c["token_ids"]), c["finish_reason"]) for c in run_requests(requests).choices] == [
        ("", 1, "stop"),
        ("", 2, "length"),
        ("", 1, "stop"),
        ("aaa", 5, "stop"),
        ("aa", 2, "context"),
    ]


def test_an_empty_request_fails_the_run_and_spares_the_others(run_requests):
    outcome = run_requests(
        [{"prompt": "hi", "bad_words": [[97]]}, {"prompt": "hi"}], "--allowed-token-ids", 97
    )
    assert outcome.status == 1
    assert "line 1: status EMPTY" in outcome.err
    first, second = outcome.out.splitlines()
    assert '"finish_reason": "empty"' in first
    assert f'"text": "{"a" * 12}"' in second


def test_logprobs_can_list_more_than_the_samplers_default(run_requests):
    request = {"prompt": "hi", "max_tokens": 1, "temperature": 0, "logprobs": True, "top_logprobs": 30}
    wide, silent = run_requests([request, {"prompt": "hi"}]).choices
    (entry,) = wide["logprobs"]
    assert len(entry["top_logprobs"]) == 30
    assert (entry["id"], entry["rank"]) == (entry["top_logprobs"][0]["id"], 1)
    assert "logprobs" not in silent


def test_a_requests_own_count_of_logprobs_replaces_the_flags(run_requests):
    choices = run_requests([{"prompt": "hi"}, {"prompt": "hi", "top_logprobs": 2}], "--show-probs").choices
    assert [len(choice["logprobs"][0]["top_logprobs"]) for choice in choices] == [5, 2]


def test_a_terminal_gets_a_progress_bar(run_requests, monkeypatch):
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "xterm")
    outcome = run_requests(MIXED)
    assert "6/6" in outcome.err
    assert len(outcome.results) == 6
