"""SamplingParams.from_dict on each engine's own names, defaults and meanings."""

import json
import math
import re
from pathlib import Path

import numpy as np
import pytest

from sampling_core import InvalidParams, SamplingParams, Unsupported
from sampling_core._requests.options import OPTIONS, SWITCHES, Read

read = SamplingParams.from_dict

# Each engine's defaults, where they are not null.
BODIES = json.loads("""{
"llama.cpp": {
    "seed": 4294967295, "temperature": 0.8, "top_k": 40, "top_p": 0.95, "min_p": 0.05, "n_probs": 0,
    "min_keep": 0, "xtc_probability": 0, "xtc_threshold": 0.1, "dynatemp_range": 0, "dynatemp_exponent": 1,
    "mirostat": 0, "mirostat_tau": 5, "mirostat_eta": 0.1, "frequency_penalty": 0, "presence_penalty": 0,
    "repeat_penalty": 1, "repeat_last_n": 64, "typical_p": 1, "top_n_sigma": -1, "adaptive_target": -1,
    "adaptive_decay": 0.9, "dry_multiplier": 0, "dry_base": 1.75, "dry_allowed_length": 2,
    "dry_penalty_last_n": 64, "dry_sequence_breakers": [":", "*"], "logit_bias": [], "n_predict": -1,
    "reasoning_budget_tokens": -1, "post_sampling_probs": false, "ignore_eos": false, "grammar": "",
    "samplers": ["penalties", "dry", "top_n_sigma", "top_k", "typ_p", "top_p", "min_p", "xtc", "temperature"]
},
"Ollama": {"logprobs": false, "top_logprobs": 0, "options": {
    "num_predict": -1, "num_keep": 4, "temperature": 0.8, "top_k": 40, "top_p": 0.9, "typical_p": 1,
    "repeat_last_n": 64, "repeat_penalty": 1, "seed": -1, "min_p": 0
}},
"SGLang": {
    "return_logprob": false, "logprob_start_len": -1, "top_logprobs_num": 0, "return_sampling_mask": false,
    "return_entropy": false, "watermark": {"enabled": false},
    "sampling_params": {"max_new_tokens": 128, "top_k": 1073741824, "min_new_tokens": 0, "n": 1}
},
"TGI": {"inputs": "Hi", "parameters": {
    "do_sample": false, "watermark": false, "details": false, "decoder_input_details": false, "stop": []
}},
"TensorRT-LLM": {
    "use_beam_search": false, "early_stopping": false, "apply_batched_logits_processor": false, "best_of": 1,
    "top_p_min": 1e-6, "top_p_decay": 1, "top_p_reset_ids": 1, "length_penalty": 0, "logprobs_mode": "raw",
    "no_repeat_ngram_size": 1073741824, "prompt_ignore_length": 0, "bad_token_ids": [], "beam_width": 1,
    "end_id": -1, "beam_search_diversity_rate": 0
},
"TensorRT-LLM on Triton": {"text_input": "Hi", "bad_words": "", "stop_words": "", "min_length": 1},
"tt-metal": {
    "temperature": 0, "top_k": 1, "repetition_penalty": 1, "enable_log_probs": false, "num_logprobs": 0
}
}""")

# Those of the engines' other keys that look most like sampling options.
OTHER_KEYS = """
    adapter_id add_special_tokens backend_sampling conversation_id custom_id detokenize flat_logprobs
    include_stop_str_in_output logprobs_simple_format lora_id lora_task_id max_completion_tokens
    max_new_tokens max_output_tokens max_tokens min_dynamic_patch n_cache_reuse n_cmpl n_discard n_indent
    n_keep n_predict no_stop_trim num_batch num_ctx num_gpu num_items_assigned num_keep num_predict
    num_return_sequences num_thread pad_id preserved_tokens previous_response_id request_id
    return_cached_tokens_details return_context_logits return_flat_raw_output_top_logprobs
    return_flat_raw_sampling_mask return_flat_raw_sampling_mask_b64 return_flat_raw_top_logprobs
    return_flat_raw_top_logprobs_b64 return_generation_logits return_indexer_topk return_num_input_tokens
    return_prompt_token_ids return_spec_tokens_details return_text_in_logprobs return_token_ids
    return_token_offsets return_tokens return_tokens_as_token_ids session_id skip_special_tokens
    spaces_between_special_tokens stop stop_regex stop_regex_max_len stop_regex_strs stop_str_max_len
    stop_strs stop_words stop_words_list timings_per_token token_ids token_indices_to_pool token_offsets
    truncate_prompt_tokens
""".split()  # noqa: SIM905


@pytest.mark.parametrize(
    ("engine", "fields"),
    [
        ("llama.cpp", {"temperature": 0.8, "top_k": 40, "top_p": 0.95, "min_p": 0.05}),
        ("Ollama", {"temperature": 0.8, "top_k": 40, "top_p": 0.9, "seed": -1}),
        ("SGLang", {"top_k": 2**30}),
        ("TGI", {"temperature": 0}),
        ("TensorRT-LLM", {}),
        ("TensorRT-LLM on Triton", {"bad_words": []}),
        ("tt-metal", {"temperature": 0, "top_k": 1}),
    ],
)
def test_an_engines_defaults_pass(engine, fields):
    assert read(BODIES[engine]) == SamplingParams(**fields)


def test_no_other_key_of_an_engine_is_taken_for_an_option():
    assert read(dict.fromkeys(OTHER_KEYS, 2)) == SamplingParams()


@pytest.mark.parametrize(
    ("body", "fields"),
    [
        ({"sampling_seed": 5}, {"seed": 5}),
        ({"random_seed": 5, "seed": -1}, {"seed": 5}),
        ({"seed": 2**32 - 1}, {"seed": 2**32 - 1}),
        ({"seed": 2**32 - 1, "n_predict": 8}, {}),
        ({"logit_bias": [[4, 1.5], [6, False]]}, {"logit_bias": {4: 1.5, 6: -math.inf}}),
        ({"logit_bias": {"4": 0, "6": False}}, {"logit_bias": {4: 0, 6: -math.inf}}),
        ({"logit_bias": {}}, {"logit_bias": {}}),
        (
            {"bad_token_ids": [1], "suppress_tokens": [2], "logit_bias": [[1, 5], [3, 5]]},
            {"logit_bias": {1: -math.inf, 2: -math.inf, 3: 5}},
        ),
        ({"end_id": 2, "min_tokens": 3}, {"stop_token_ids": [2], "min_tokens": 3}),
        ({"repeat_penalty": 1.1, "repeat_last_n": -1}, {"repetition_penalty": 1.1}),
        ({"repeat_penalty": 1, "repetition_penalty": 1.2}, {"repetition_penalty": 1.2}),
        ({"repeat_penalty": 1.1, "presence_penalty": 1, "frequency_penalty": 1, "repeat_last_n": 0}, {}),
        ({"repetition_penalty": 0, "enable_log_probs": False}, {}),
        ({"top_k": 5, "top_p": 0}, {"top_k": 5, "top_p": 0}),
        ({"top_k": 5, "top_p": 0, "text_input": "Hi"}, {"top_k": 5}),
        ({"runtime_top_k": 5, "runtime_top_p": 0}, {"top_k": 5}),
        ({"runtime_top_k": 0, "runtime_top_p": 0}, {"top_p": 0}),
        ({"do_sample": False, "temperature": 0.7}, {"temperature": 0}),
        ({"parameters": {"do_sample": False, "temperature": 0.7}}, {"temperature": 0.7}),
        ({"parameters": {"do_sample": False, "top_k": 5}}, {"top_k": 5}),
        ({"parameters": {"do_sample": False, "temperature": 1}}, {"temperature": 0}),
    ],
)
def test_each_engines_way_to_set_a_field(body, fields):
    assert read(body) == SamplingParams(**fields)


@pytest.mark.parametrize(
    ("body", "logprobs"),
    [
        ({"include": ["message.output_text.logprobs"]}, 0),
        ({"include": ["message.output_text.logprobs"], "top_logprobs": 2}, 2),
        ({"include": ["reasoning.encrypted_content"]}, None),
        ({"n_probs": 3}, 3),
        ({"n_probs": 0}, None),
        ({"n_probs": 0, "logprobs": 2}, 2),
        ({"n_probs": 2, "logprobs": 2}, 2),
        ({"return_logprob": True}, 0),
        ({"return_logprob": True, "top_logprobs_num": 4}, 4),
        ({"return_logprob": False, "top_logprobs_num": 4}, None),
        ({"parameters": {"details": True}}, 0),
        ({"parameters": {"details": False, "top_n_tokens": 5}}, 5),
        ({"details": "of something else"}, None),
        ({"return_log_probs": True}, 0),
        ({"enable_log_probs": True, "num_logprobs": 0}, 0),
        ({"enable_log_probs": np.True_, "num_logprobs": 3}, 3),
        ({"enable_log_probs": False, "num_logprobs": 3}, None),
        ({"num_logprobs": -2}, None),
    ],
)
def test_each_engines_way_to_ask_for_logprobs(body, logprobs):
    assert read(body).logprobs == logprobs


@pytest.mark.parametrize(
    ("key", "value", "matters_with", "idle_with"),
    [
        ("repeat_last_n", 64, {"repeat_penalty": 1.1}, {"repeat_penalty": 1}),
        ("repeat_last_n", 64, {"frequency_penalty": 0.5}, {}),
        ("prompt_ignore_length", 9, {"presence_penalty": 0.5}, {}),
        ("min_keep", 3, {"min_p": 0.1}, {"top_k": 2}),
        ("logprob_start_len", 0, {"return_logprob": True}, {"return_logprob": False}),
        ("token_ids_logprob", [1], {"return_logprob": True}, {}),
        ("post_sampling_probs", True, {"n_probs": 2}, {"n_probs": 0}),
        ("logprobs_mode", "processed", {"logprobs": 0}, {}),
        ("xtc_probability", 0.5, {"xtc_threshold": 0.5}, {"xtc_threshold": 1}),
        ("reasoning_budget_message", "Enough.", {"reasoning_budget_tokens": 9}, {}),
        ("samplers", ["top_k"], {"dry_multiplier": 1}, {"dry_multiplier": 1, "dry_penalty_last_n": 0}),
        ("typical_p", 0.9, {"parameters": {"do_sample": False}}, {"do_sample": False}),
        ("min_length", 9, {}, {"min_new_tokens": 0}),
        ("best_of", 3, {"n": 2}, {"n": 3}),
        ("samplers", [], {"top_k": 2}, {}),
        ("samplers", ["top_p", "top_k"], {"top_k": 2, "top_p": 0.5}, {"top_k": 2}),
        ("samplers", "kt", {"min_p": 0.1}, {"top_k": 2, "temperature": 2}),
    ],
)
def test_an_option_is_refused_only_where_it_has_an_effect(key, value, matters_with, idle_with):
    assert read({key: value} | idle_with) == read(idle_with)
    with pytest.raises(Unsupported, match=f"^{key}="):
        read({key: value} | matters_with)


@pytest.mark.parametrize(
    ("setting", "option", "on", "off"),
    [
        ({"length_penalty": 2, "diversity_penalty": 1}, "num_beams", 2, 1),
        ({"len_penalty": 2}, "beam_width", 2, 1),
        ({"mirostat_tau": 3}, "mirostat", 2, 0),
        ({"adaptive_decay": 0.5}, "adaptive_target", 0, -0.5),
        ({"top_p_min": 0.5}, "top_p_decay", 0.9, 1),
        ({"embedding_bias_weights": [1]}, "embedding_bias_words", ["a"], [""]),
        ({"custom_params": {"a": 1}}, "custom_logit_processor", "code", ""),
    ],
)
def test_a_setting_passes_and_its_option_is_what_is_refused(setting, option, on, off):
    assert read(setting) == read(setting | {option: off}) == SamplingParams()
    with pytest.raises(Unsupported, match=f"^{option}="):
        read(setting | {option: on})


@pytest.mark.parametrize(
    "body",
    [
        {"seed": 1, "sampling_seed": 2},
        {"repeat_penalty": 1.1, "repetition_penalty": 1.2},
        {"end_id": 1, "eos_token_id": 2},
        {"n_probs": 1, "top_logprobs": 2},
        {"n_probs": 1, "logprobs": 2},
        {"n_probs": 1, "logprobs": False},
        {"return_logprob": True, "logprobs": False},
        {"return_logprob": True, "enable_log_probs": False},
    ],
)
def test_two_spellings_that_disagree_are_both_named(body):
    with pytest.raises(InvalidParams) as caught:
        read(body)
    assert set(body) <= set(re.findall(r"\w+", str(caught.value)))


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ({"min_new_tokens": 4}, "min_new_tokens=4 needs stop_token_ids"),
        ({"repeat_penalty": 0}, "repeat_penalty must be"),
        ({"logit_bias": [["Hello", 1]]}, "logit_bias must be a token id"),
        ({"logit_bias": [[1, True]]}, r"logit_bias\[1\] must be"),
        ({"logit_bias": [[1, 1], [1, 2]]}, "token 1 twice"),
        ({"logit_bias": [0.5, 0.5]}, "pairs"),
    ],
)
def test_a_bad_value_is_refused_under_the_key_that_it_came_with(body, message):
    with pytest.raises(InvalidParams, match=message):
        read(body)


@pytest.mark.parametrize(
    "value",
    [True, -3, 0.5, math.nan, 10**400, "x", [None], [[1], 2], {"a": {}}, np.ones(2), object()],
    ids=type,
)
def test_any_value_under_any_key_is_read_or_refused_by_name(value):
    for key, rule in OPTIONS.items():
        switch = SWITCHES.get(getattr(rule, "option", None))
        try:
            read({"options": {key: value}} | ({switch: 2} if switch else {}))
        except (InvalidParams, Unsupported) as error:
            assert f"options.{key}" in str(error)


def test_the_manual_names_every_key_that_is_read():
    manual = (Path(__file__).parents[2] / "docs/request-bodies.md").read_text(encoding="utf-8")
    keys = {part for key, rule in OPTIONS.items() if isinstance(rule, Read) for part in key.split(".")}
    assert [key for key in keys if not hasattr(read({}), key) and f"`{key}" not in manual] == []


@pytest.mark.parametrize("key", ["top_n_sigma", "xtc_probability", "typical_p", "typ_p"])
def test_the_refusal_of_a_rarer_stage_points_to_the_manuals_example(key):
    with pytest.raises(Unsupported, match=f"^{key}=") as caught:
        read({key: 0.5})
    page, anchor = re.search(r"(docs/\S+)#(\S+)", str(caught.value)).groups()
    manual = (Path(__file__).parents[2] / page).read_text(encoding="utf-8")
    assert f"## {anchor.replace('-', ' ').capitalize()}\n" in manual
