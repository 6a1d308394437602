"""SamplingParams.from_dict on each engine's way to ask for DRY, an n-gram ban or a thinking budget."""

import json

import pytest

from sampling_core import CapacityError, InvalidParams, SamplingParams, Unsupported, check_request

read = SamplingParams.from_dict

DRY = {"dry_multiplier": 0.8}
TEXTS = ["a", "\n", ".\n\n", ":", "a:b", ""]
OCR_KEYS = {"ngram_size": 30, "window_size": 90, "whitelist_token_ids": [128821, 128822]}
OCR = {
    "no_repeat_ngram_size": 30,
    "no_repeat_ngram_window": 90,
    "no_repeat_ngram_exempt_ids": [128821, 128822],
}


def sglang_processor(name, module="sglang.srt.sampling.custom_logit_processor"):
    """A class as SGLang's clients send it: a pickle of its module and its name."""
    names = b"".join(b"\x8c" + bytes([len(text)]) + text.encode() for text in (module, name))
    return {"custom_logit_processor": json.dumps({"callable": (b"\x80\x04" + names + b"\x93.").hex()})}


SGLANG_OCR = sglang_processor("DeepseekOCRNoRepeatNGramLogitProcessor")


@pytest.mark.parametrize(
    ("body", "fields"),
    [
        (DRY | {"dry_base": 2, "dry_penalty_last_n": 64}, DRY | {"dry_base": 2, "dry_window": 64}),
        (
            DRY | {"dry_range": 9, "dry_sequence_breaker_ids": [4]},
            DRY | {"dry_window": 9, "dry_breaker_ids": [4]},
        ),
        (DRY | {"dry_sequence_breakers": []}, DRY),
        (DRY | {"samplers": "edskypmxt", "top_k": 4}, DRY | {"top_k": 4}),
        ({"vllm_xargs": DRY | {"dry_allowed_length": 3, "top_k": 4}}, DRY | {"dry_allowed_length": 3}),
        ({"no_repeat_ngram_size": 3}, {"no_repeat_ngram_size": 3}),
        ({"extra_body": {"vllm_xargs": OCR_KEYS}}, OCR),
        (
            {"sampling_params": {"extra_args": OCR_KEYS | {"whitelist_token_ids": {128821}}}},
            OCR | {"no_repeat_ngram_exempt_ids": [128821]},
        ),
        ({"extra_args": {"ngram_size": 30}}, {"no_repeat_ngram_size": 30, "no_repeat_ngram_window": 100}),
        (SGLANG_OCR | {"sampling_params": {"custom_params": OCR_KEYS}}, OCR),
    ],
)
def test_each_engines_way_to_curb_repeats(body, fields):
    assert read(body) == SamplingParams(**fields)


@pytest.mark.parametrize("budget", [0, 512, -1])
def test_each_engines_way_to_set_a_budget(budget):
    keys = "thinking_token_budget thinking_budget max_thinking_tokens"
    keys += " reasoning_budget_tokens thinking_budget_tokens"
    bodies = [{key: budget} for key in keys.split()]
    for processor in ({}, sglang_processor("Qwen3ThinkingBudgetLogitProcessor")):
        bodies.append(processor | {"custom_params": {"thinking_budget": budget}})
    assert {read(body) for body in bodies} == {SamplingParams(thinking_token_budget=budget)}


@pytest.mark.parametrize(
    "body",
    [
        {"dry_multiplier": 0, "dry_base": 0, "dry_allowed_length": 0, "dry_sequence_breakers": '["\\n"]'},
        {"dry_base": 2, "dry_penalty_last_n": -1, "dry_range": 0, "no_repeat_ngram_window": 0},
        DRY | {"dry_penalty_last_n": 0, "dry_sequence_breakers": ["\n"]},
        {"vllm_xargs": DRY | {"dry_penalty_last_n": 0}},
        {"dry_multiplier": False, "no_repeat_ngram_size": "", "max_thinking_tokens": []},
        {"no_repeat_ngram_size": 2**30, "end_id": -1},
        {"reasoning_budget_tokens": -1, "reasoning_budget_start_tag": "<think>"},
        {"vllm_xargs": {"window_size": -4, "temperature": 0, 5: 5}, "extra_args": "none"},
        {"custom_params": OCR_KEYS},
        SGLANG_OCR | {"custom_params": {"ngram_size": 30}},
    ],
)
def test_the_settings_of_a_stage_that_is_off_are_passed_over(body):
    assert read(body) == SamplingParams()


@pytest.mark.parametrize(
    ("body", "key", "field"),
    [
        (DRY | {"dry_penalty_last_n": -1}, "dry_penalty_last_n", "dry_window"),
        (DRY | {"dry_range": 0}, "dry_range", "dry_window"),
        (
            {"no_repeat_ngram_size": 3, "transformers_version": "4.27"},
            "no_repeat_ngram_size",
            "no_repeat_ngram_window",
        ),
        ({"no_repeat_ngram_size": 3, "beam_width": 1}, "no_repeat_ngram_size", "no_repeat_ngram_window"),
        (
            {"vllm_xargs": {"no_repeat_ngram_size": 100}},
            "vllm_xargs.no_repeat_ngram_size",
            "no_repeat_ngram_window",
        ),
    ],
)
def test_the_whole_history_is_the_context_and_is_never_cut(body, key, field):
    with pytest.raises(InvalidParams, match=f"^{key} asks for the whole history.*context_length.*{field}"):
        read(body)
    params = read(body, context_length=4096)
    assert getattr(params, field) == 4096
    with pytest.raises(CapacityError, match="raise the sampler's history_window"):
        check_request(params, vocab_size=8)
    check_request(params, vocab_size=8, history_window=4096)


def test_a_known_context_bounds_every_window():
    params = read(DRY | {"dry_window": 9000, "no_repeat_ngram_size": 2}, context_length=50)
    assert (params.dry_window, params.no_repeat_ngram_window) == (50, 50)
    assert read({"vllm_xargs": OCR_KEYS}, context_length=500).no_repeat_ngram_window == 90


def test_a_breaker_stands_for_every_token_that_holds_it():
    body = DRY | {"dry_sequence_breakers": ["\n", ":"], "dry_breaker_ids": [5, 1]}
    assert read(body, token_texts=TEXTS).dry_breaker_ids == (1, 2, 3, 4, 5)
    with pytest.raises(InvalidParams, match=r"^dry_sequence_breakers is text.*token_texts.*dry_breaker_ids"):
        read(body)


@pytest.mark.parametrize(
    ("body", "arguments", "message"),
    [
        ({"dry_sequence_breakers": ["User:"]}, {}, "'User:', which no single token holds"),
        ({"dry_sequence_breakers": '["\\n"]'}, {}, "dry_sequence_breakers must be a list"),
        ({"dry_sequence_breakers": [":", ""]}, {}, "none of them empty"),
        ({"dry_sequence_breakers": [13]}, {}, "texts"),
        ({"dry_sequence_breakers": [":"] * 129}, {}, "up to 128 texts"),
        ({"dry_base": 0.5}, {}, "dry_base must be"),
        ({"dry_penalty_last_n": -2}, {}, "dry_penalty_last_n must be"),
        ({"dry_penalty_last_n": 5, "dry_window": 6}, {}, "disagree"),
        ({"thinking_budget": 5, "max_thinking_tokens": 6}, {}, "disagree"),
        ({"body": {"vllm_xargs": {"ngram_size": 129}}}, {}, r"body\.vllm_xargs\.ngram_size must be"),
        ({}, {"context_length": 0}, "context_length must be"),
        ({}, {"token_texts": {"a": 0}}, "token_texts must be"),
    ],
)
def test_a_mistake_is_refused_under_its_own_key(body, arguments, message):
    with pytest.raises(InvalidParams, match=message):
        read(DRY | body, **{"token_texts": TEXTS} | arguments)


@pytest.mark.parametrize(
    "body",
    [
        sglang_processor("DisallowedTokensLogitsProcessor"),
        sglang_processor("MyThinkingBudgetLogitProcessor", "mine"),
        SGLANG_OCR | {"custom_params": OCR_KEYS | {"page_token_id": 7}},
        {"custom_logit_processor": '{"callable": "80"}'},
        {"custom_logit_processor": "[1]"},
    ],
)
def test_any_other_processor_of_sglang_is_refused(body):
    with pytest.raises(Unsupported, match=r"^custom_logit_processor="):
        read(body)
