"""Request lines as other engines write them."""

import pytest

from sampling_core import SamplingParams
from sampling_core._requests import envelopes
from sampling_core._requests.options import OPTIONS, Read
from sampling_tools.generate import request_keys
from sampling_tools.generate.order import read_order

FLAGS = {"max_tokens": 12, "stop": []}


def test_the_command_knows_every_key_and_envelope_that_from_dict_does():
    assert set(envelopes.ENVELOPES) == set(request_keys.ENVELOPES)
    names = {key.rpartition(".")[2] for key, rule in OPTIONS.items() if isinstance(rule, Read)}
    others = names - set(vars(SamplingParams()))
    # These three fit any value of a flag.
    assert others - {"do_sample", "include", "details"} == {
        *request_keys.REPLACED_FIELDS,
        *request_keys.EXTENDED_FIELDS,
    }


@pytest.mark.parametrize(
    ("key", "field"), [*request_keys.REPLACED_FIELDS.items(), *request_keys.EXTENDED_FIELDS.items()]
)
def test_each_key_sets_the_field_that_the_command_expects(key, field):
    values = {"top_p": 0.5, "bad_words": [[3]], "logit_bias": [3], "dry_breaker_ids": [3]}
    values |= {"no_repeat_ngram_exempt_ids": [3], "dry_sequence_breakers": ["a"]}
    value = True if key.startswith(("return_", "enable_")) else values.get(key, values.get(field, 3))
    base = {
        "stop_token_ids": [1],
        "dry_multiplier": 1,
        "no_repeat_ngram_size": 2,
        "no_repeat_ngram_window": 9,
    }
    given = {key if key in OPTIONS else f"vllm_xargs.{key}": value}
    bodies = (base, base | ({field: None} if field.startswith("no_repeat") else {}) | given)
    before, after = (vars(SamplingParams.from_dict(body, token_texts=["a"])) for body in bodies)
    assert [name for name in before if before[name] != after[name]] == [field]


@pytest.mark.parametrize(
    "line",
    [
        {
            "prompt": "hi",
            "max_tokens": 3,
            "stop": "x",
            "return_token_ids": True,
            "cache_salt": "a",
            "seed": 1,
        },
        {"text": "hi", "sampling_params": {"max_new_tokens": 3, "stop": "x", "sampling_seed": 4}},
        {"inputs": "hi", "parameters": {"max_new_tokens": 3, "stop_sequences": ["x"], "do_sample": False}},
        {"inputs": "hi", "parameters": {"max_new_tokens": 3, "stop": "x", "do_sample": False, "top_k": 5}},
        {
            "prompt": "hi",
            "options": {"num_predict": 3, "stop": ["x"], "repeat_penalty": 2, "mirostat_tau": 5},
        },
        {"prompt": "hi", "n_predict": 3, "stop": ["x"], "logit_bias": [[6, False]], "seed": 2**32 - 1},
        {"text_input": "hi", "max_tokens": 3, "stop_words": ["x"], "bad_words": [""], "top_k": 4, "top_p": 0},
        {
            "body": {
                "prompt": "hi",
                "max_tokens": 9,
                "extra_body": {"max_tokens": 3, "stop": "x", "min_p": 0.5},
            }
        },
    ],
)
def test_a_line_means_what_it_means_to_from_dict_and_keeps_its_nested_limits(line):
    order = read_order(line, FLAGS, "model", None)
    assert (order.prompt, order.max_tokens, order.stop_texts) == ("hi", 3, ("x",))
    assert order.params([7], None) == SamplingParams.from_dict(line | {"stop_token_ids": [7]})


def test_another_engines_key_replaces_the_flag_and_no_limit_leaves_it():
    flags = FLAGS | {"seed": 1, "repetition_penalty": 2, "logprobs": 5, "top_k": 9}
    line = {"prompt": "hi", "sampling_seed": 2, "repeat_penalty": 1, "n_probs": 3, "n_predict": -1}
    order = read_order(line, flags, "model", None)
    assert order.params([7], None) == SamplingParams(seed=2, logprobs=3, top_k=9, stop_token_ids=[7])
    assert order.max_tokens == 12


def test_without_min_tokens_there_may_be_any_number_of_stop_ids(run_requests):
    (choice,) = run_requests([{"prompt": "hi", "stop_token_ids": list(range(256))}]).choices
    assert (len(choice["token_ids"]), choice["finish_reason"]) == (1, "stop")
