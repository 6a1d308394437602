"""The thinking budget, long bad words, DRY and n-gram bans run in the library, and are never lost."""

import dataclasses
from types import SimpleNamespace

import pytest
from vllm.exceptions import VLLMValidationError
from vllm_decoding import (
    MAX_DRAFTS,
    PROMPT,
    VOCAB_SIZE,
    assert_same,
    decode,
    drafter_from,
    ids_of,
    model,
    ours,
    params,
    stock,
)

from sampling_core import Request, Sampler, SamplingParams, Unsupported
from sampling_core._offer import Offer
from sampling_engines.vllm._front_end import check_stages

THINKING = SimpleNamespace(
    reasoning_start_token_ids=[1, 5],
    reasoning_end_token_ids=[601, 600],
    natural_reasoning_end_token_ids=[600],
)
DRY = {"dry_multiplier": 9, "dry_allowed_length": 1}


def by_hand(length, **fields):
    tokens = list(PROMPT)
    with Sampler("torch_ref", vocab_size=VOCAB_SIZE, max_requests=1) as sampler:
        sampler.prepare_step([Request(0, SamplingParams(temperature=0, **fields), PROMPT)])
        for _ in range(length):
            tokens.append(sampler.step(model(tokens)[None]).tokens.item())
    return tokens[len(PROMPT) :]


@pytest.mark.parametrize("drafts", [0, MAX_DRAFTS])
def test_budgets_and_long_bad_words_give_stocks_tokens_without_stock(drafts, log):
    requests = {
        "budget": params(thinking_token_budget=2),
        "resumed within the forced end": (params(thinking_token_budget=1), PROMPT, [2, 601]),
        "not thinking": (params(thinking_token_budget=0), [*PROMPT, 600]),
        "long word": (params(logit_bias={2: 50.0}, bad_words=[[2] * 20]), PROMPT, [2] * 17),
    }
    expected = decode(stock(reasoning_config=THINKING), requests, 5)
    assert ids_of(expected["budget"])[2:4] == [601, 600] and ids_of(expected["long word"])[2] != 2
    runner = ours(max_drafts=drafts, reasoning_config=THINKING)
    assert_same(decode(runner, requests, 5, drafter=drafter_from(expected) if drafts else None), expected)
    assert "vLLM's own" not in log.text


def test_a_backend_without_the_feature_hands_a_budget_over(monkeypatch, log):
    check = Offer.check_config

    def check_without_features(offer, config):
        lacking = dataclasses.replace(offer.capabilities, features=("min_tokens_yields",))
        check(Offer(offer.name, lacking), config)

    monkeypatch.setattr(Offer, "check_config", check_without_features)
    tokens = decode(ours(reasoning_config=THINKING), {"a": params(thinking_token_budget=0)}, 2)
    assert ids_of(tokens["a"]) == [601, 600]
    assert "because of thinking_token_budget, which the backend" in log.text


def test_extra_args_switch_the_stages_on_with_or_without_drafts():
    requests = {
        "dry": params(temperature=0, extra_args=DRY | {"dry_penalty_last_n": -1, "dry_breaker_ids": [2]}),
        "ocr": params(
            temperature=0, extra_args={"ngram_size": 1, "window_size": 4, "whitelist_token_ids": {3}}
        ),
        "plain": params(temperature=0, extra_args={"dry_base": 0, "min_p": 9}),
    }
    ocr = {"no_repeat_ngram_size": 1, "no_repeat_ngram_window": 4, "no_repeat_ngram_exempt_ids": [3]}
    expected = [by_hand(8, **fields) for fields in (DRY | {"dry_breaker_ids": [2]}, ocr, {})]
    assert len(set(map(tuple, expected))) == 3
    tokens = decode(ours(), requests, 8)
    assert list(map(ids_of, tokens.values())) == expected
    assert_same(decode(ours(max_drafts=MAX_DRAFTS), requests, 8, drafter=drafter_from(tokens)), tokens)


def test_a_worker_says_so_if_a_front_end_let_through_what_it_cannot_serve(monkeypatch, log):
    monkeypatch.setenv("SAMPLING_CORE_HISTORY_WINDOW", "104")
    decode(ours(), {"a": params(extra_args={"no_repeat_ngram_size": 2})}, 1)
    assert "no_repeat_ngram_window that is past its limits, and so leaves the DRY or n-gram ban" in log.text


def test_a_window_that_is_no_number_stops_the_start_up(monkeypatch):
    monkeypatch.setenv("SAMPLING_CORE_HISTORY_WINDOW", "32k")
    with pytest.raises(Unsupported, match="SAMPLING_CORE_HISTORY_WINDOW='32k'"):
        ours()


def at_the_door(extra_args, resumable=False, **fields):
    config = SimpleNamespace(reasoning_config=None, speculative_config=None, logprobs_mode="raw_logprobs")
    config.max_model_len, config.max_logprobs, config.get_vocab_size = 2**17, -1, lambda: VOCAB_SIZE
    own = params(extra_args=extra_args, **{"watermarking": False} | fields)
    request = SimpleNamespace(sampling_params=own, prompt_token_ids=PROMPT, resumable=resumable)
    check_stages(SimpleNamespace(vllm_config=config, model_config=config, tokenizer=None), request)


@pytest.mark.parametrize(
    ("extra_args", "fine", "refused", "message"),
    [
        ({"no_repeat_ngram_size": 100}, {"max_tokens": 32763}, {"max_tokens": 32764}, "HISTORY_WINDOW"),
        (DRY | {"dry_penalty_last_n": -1}, {}, {"resumable": True}, "dry_window has 131072 tokens"),
        (DRY, {"max_tokens": 10**5}, {"logprobs": -1}, "logprobs=-1 needs vLLM's own sampler"),
        (DRY, {}, {"watermarking": True}, "watermarking needs vLLM's own sampler"),
        (DRY, {"logprobs": 128}, {"logprobs": 129}, "logprobs has 129"),
    ],
)
def test_a_request_that_would_lose_its_stage_is_refused(extra_args, fine, refused, message):
    at_the_door(extra_args, **fine)
    at_the_door({"dry_multiplier": 0}, **refused)
    with pytest.raises(VLLMValidationError, match=message):
        at_the_door(extra_args, **refused)


def test_breakers_as_text_are_refused_by_a_server_without_a_tokenizer():
    with pytest.raises(VLLMValidationError, match="as dry_breaker_ids"):
        at_the_door(DRY | {"dry_sequence_breakers": ["\n"]})
