"""SamplingParams.from_dict on what servers and model repositories really hold."""

import copy
import dataclasses
import math

import numpy as np
import pytest

from sampling_core import InvalidParams, SamplingParams, Unsupported
from sampling_core._requests import spelling

read = SamplingParams.from_dict

# The defaults of vLLM's chat request and of its SamplingParams that are not null.
VLLM_DEFAULTS = {
    **dict.fromkeys(["logprobs", "stream", "use_beam_search", "include_stop_str_in_output", "echo"], False),
    **dict.fromkeys(["ignore_eos", "flat_logprobs", "skip_clone", "_watermarking_skipped"], False),
    **dict.fromkeys(["skip_special_tokens", "spaces_between_special_tokens", "detokenize"], True),
    **dict.fromkeys(["top_logprobs", "min_tokens", "priority", "top_k", "min_p", "output_kind"], 0),
    **dict.fromkeys(["presence_penalty", "frequency_penalty", "output_text_buffer_length"], 0),
    **dict.fromkeys(["n", "length_penalty", "repetition_penalty", "temperature", "top_p"], 1),
    **dict.fromkeys(["stop", "stop_token_ids", "bad_words", "_all_stop_token_ids"], ()),
    **dict.fromkeys(["seed", "logit_bias", "allowed_token_ids", "prompt_logprobs", "watermarking"]),
    "max_tokens": 16,
}

UNRELATED = """
    model messages prompt suffix user tools tool_choice parallel_tool_calls functions function_call store
    metadata modalities audio prediction service_tier reasoning reasoning_effort verbosity response_format
    stream_options max_completion_tokens max_output_tokens max_new_tokens max_token safety_identifier input
    prompt_cache_key web_search_options instructions include text truncation include_reasoning documents
    truncate_prompt_tokens truncation_side add_generation_prompt continue_final_message add_special_tokens
    chat_template chat_template_kwargs mm_processor_kwargs structured_outputs guided_json guided_choice
    request_id session_id return_tokens_as_token_ids return_token_ids cache_salt kv_transfer_params
    vllm_xargs extra_args repetition_detection stream_interval prompt_embeds prompt_token_ids token_ids
    prompt_logprob_start _eos_token_id _bad_words_token_ids bos_token_id pad_token_id eot_token_id
    eoi_token_id sep_token_id decoder_start_token_id eos_token stop_strings stop_tokens num_tokens n_tokens
    min_pixels mean speed feed seen topic top_level type id step tokens template timeout guidance_rescale
    token_logprobs key_multiplier dry_run window_size ngram_size thinking
""".split()  # noqa: SIM905


def test_an_openai_chat_body():
    body = {
        "model": "m",
        "messages": [{"role": "user", "content": "Hello"}],
        "temperature": 0.2,
        "top_p": None,
        "logit_bias": {"50256": -100},
        "logprobs": True,
        "top_logprobs": 3,
        "seed": 7,
        "n": 2,
        "best_of": 2,
        "extra_body": {"top_k": 40},
    }
    before = copy.deepcopy(body)
    assert read(body) == SamplingParams(
        temperature=0.2, logit_bias={50256: -100}, logprobs=3, seed=7, top_k=40
    )
    assert body == before


def test_vllms_defaults_switch_nothing_on():
    assert read(VLLM_DEFAULTS) == SamplingParams(stop_token_ids=[], bad_words=[])
    assert read({"sampling_params": VLLM_DEFAULTS | {"top_k": 3}}).top_k == 3


def test_a_generation_config():
    config = {
        "bos_token_id": 1,
        "do_sample": True,
        "eos_token_id": [2, 3],
        "temperature": 0.6,
        "min_new_tokens": 4,
        "bad_words_ids": [[5, 6]],
        "suppress_tokens": [7],
        "transformers_version": "4.42.3",
    }
    assert read(config) == SamplingParams(
        temperature=0.6, stop_token_ids=[2, 3], min_tokens=4, bad_words=[[5, 6]], logit_bias={7: -math.inf}
    )
    assert read(config | {"do_sample": False}).temperature == 0
    assert read(VLLM_DEFAULTS | config) == read(config)


def test_no_option_of_the_installed_transformers_is_taken_for_a_misspelling():
    transformers = pytest.importorskip("transformers")
    config = transformers.GenerationConfig(do_sample=True, top_k=50).to_dict()
    assert read(config).top_k == 50
    for key in config:
        try:
            read({key: 2})
        except (InvalidParams, Unsupported) as error:
            assert "did you mean" not in str(error)


def test_unrelated_keys_are_passed_over():
    assert read(dict.fromkeys([*UNRELATED, "", 5, "x" * 100_000], 2)) == SamplingParams()


@pytest.mark.parametrize(
    ("meant", "keys"),
    [
        ("temperature", "temprature tempurature Temperature temp emperature temperatures"),
        ("top_p", "topp topP top-p top_pp tpo_p"),
        ("top_k", "topk TOP_K top_kk"),
        ("min_p", "minp"),
        ("seed", "sed seeed sede"),
        ("frequency_penalty", "frequency_penality freq_penalty frequencyPenalty"),
        ("repetition_penalty", "repitition_penalty rep_penalty"),
        ("logit_bias", "logits_bias"),
        ("logprobs", "logprob log_probs"),
        ("min_tokens", "min_token"),
        ("stop_token_ids", "stop_token_id stop_ids"),
        ("allowed_token_ids", "allowed_tokens"),
        ("eos_token_id", "eos_token_ids"),
        ("repeat_penalty", "repeatPenalty repeat_penality"),
        ("typical_p", "typicalP"),
        ("num_beams", "numBeams"),
        ("sampling_params", "samplingParams sampling_param"),
        ("n_probs", "nProbs"),
        ("dry_multiplier", "dry_multipler dryMultiplier"),
        ("no_repeat_ngram_size", "no_repeat_n_gram_size no_repeat_ngrams_size"),
        ("thinking_token_budget", "thinking_tokens_budget"),
    ],
)
def test_a_misspelling_gets_a_suggestion(meant, keys):
    for key in keys.split():
        with pytest.raises(InvalidParams, match=f"'{key}'; did you mean '{meant}'"):
            read({key: 1})


@pytest.mark.parametrize(
    ("key", "on", "off"),
    [
        ("typical_p", 0.9, 1.0),
        ("num_beams", 4, 1),
        ("best_of", 3, 1),
        ("use_beam_search", True, False),
        ("prompt_logprobs", 0, None),
        ("forced_eos_token_id", 0, None),
        ("begin_suppress_tokens", np.array([1, 2]), []),
        ("sequence_bias", [[[1], 2.0]] * 1000, {}),
        ("watermarking", True, False),
        ("trace_decode_token_ids", [1], ()),
    ],
)
def test_an_option_that_we_lack_is_refused_unless_it_is_off(key, on, off):
    assert read({key: off}) == SamplingParams()
    with pytest.raises(Unsupported, match=key) as caught:
        read({key: on})
    assert len(str(caught.value)) < 200


def test_the_first_bad_key_is_the_one_reported():
    keys = ["typical_p", "topk", "num_beams", "temprature", "top_a", "minp"]
    for start, first in enumerate(keys):
        with pytest.raises((InvalidParams, Unsupported), match=first):
            read(dict.fromkeys(keys[start:] + keys[:start], 2))


@pytest.mark.parametrize(
    ("body", "logprobs"),
    [
        ({"logprobs": True}, 0),
        ({"logprobs": False, "top_logprobs": 0}, None),
        ({"logprobs": 0}, 0),
        ({"logprobs": 1}, 1),
        ({"top_logprobs": 2}, 2),
        ({"top_logprobs": 0}, None),
    ],
)
def test_each_way_to_ask_for_logprobs(body, logprobs):
    assert read(body).logprobs == logprobs


def test_translated_keys_join_the_fields_that_they_stand_for():
    assert read({"eos_token_id": np.int64(0), "stop_token_ids": [4, 0]}).stop_token_ids == (4, 0)
    biases = read({"suppress_tokens": [1], "logit_bias": {"1": 5, "2": 5}}).logit_bias
    assert biases == {1: -math.inf, 2: 5}
    assert read({"bad_words": ((1, 2),), "bad_words_ids": [[1, 2]]}).bad_words == ((1, 2),)


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ([], "a mapping"),
        ({"extra_body": 1}, "extra_body must be"),
        ({"do_sample": "false"}, "do_sample must be"),
        ({"min_new_tokens": -1}, "min_new_tokens must be"),
        ({"bad_words_ids": [[]]}, r"bad_words_ids\[0\] must be"),
        ({"bad_words": ["word"]}, "tokenizer"),
        ({"eos_token_id": "</s>"}, "eos_token_id must be"),
        ({"min_tokens": 1, "min_new_tokens": 2}, "disagree"),
        ({"logprobs": False, "top_logprobs": 2}, "needs logprobs"),
    ],
)
def test_a_bad_body_is_refused_in_its_own_words(body, message):
    with pytest.raises(InvalidParams, match=message):
        read(body)


@pytest.mark.parametrize("envelope", ["extra_body", "sampling_params", "body", "options", "parameters"])
def test_an_envelope_wins_over_what_holds_it_and_errors_name_it(envelope):
    body = {"temperature": 2, "top_k": 3, envelope: {"temperature": 0, "top_k": None}}
    assert read(body) == SamplingParams(temperature=0, top_k=3)
    assert read({"body": body}) == read(body)
    assert read({"typical_p": 0.5, envelope: {"typical_p": 1}}) == SamplingParams()
    for key in ("sampling_seed", "typical_p", "temprature"):
        with pytest.raises((InvalidParams, Unsupported), match=rf"body\.{envelope}\.{key}"):
            read({"body": {envelope: {key: 0.5}}})


def test_envelopes_side_by_side_must_agree_but_extra_body_is_part_of_what_holds_it():
    assert read({"options": {"top_k": 2}, "parameters": {"top_k": 2.0, "seed": 1}}).top_k == 2
    assert read({"sampling_params": {"top_k": 2}, "extra_body": {"top_k": 3}}).top_k == 2
    with pytest.raises(InvalidParams, match=r"options\.seed and parameters\.seed .* disagree"):
        read({"options": {"seed": -1}, "parameters": {"seed": 3}})
    with pytest.raises(Unsupported, match=r"options\.top_n_sigma"):
        read({"options": {"top_n_sigma": 2}, "parameters": {"top_n_sigma": -1}})


def test_a_plain_word_is_an_envelope_only_if_it_holds_an_object():
    assert read({"options": ["yes", "no"], "body": "Dear all", "parameters": 7e9}) == SamplingParams()
    with pytest.raises(InvalidParams, match="body must be a mapping"):
        read({"body": '{"temperature": 0}'})


def test_nesting_has_a_limit():
    body = {"temperature": 0}
    for _ in range(8):
        body = {"body": body}
    assert read(body).temperature == 0
    circle = {}
    circle["options"] = circle["extra_body"] = circle
    for each in ({"body": body}, circle):
        with pytest.raises(InvalidParams, match="may hold 8 envelopes"):
            read(each)


def test_a_field_that_a_subclass_adds_is_read_as_it_stands():
    @dataclasses.dataclass(frozen=True, kw_only=True)
    class Wider(SamplingParams):
        max_tokens: int = 16
        options: object = None
        eos_token_id: int = 0

    body = {"max_tokens": 3, "options": {"top_k": 2}, "eos_token_id": 1}
    assert Wider.from_dict(body) == Wider(**body, stop_token_ids=[1])


@pytest.fixture
def comparisons(monkeypatch):
    words = []
    closest = spelling.closest

    def counted(word, *args, **kwargs):
        words.append(word)
        return closest(word, *args, **kwargs)

    monkeypatch.setattr(spelling, "closest", counted)
    return words


def test_many_unknown_keys_cost_no_comparisons_and_hide_no_misspelling(comparisons):
    body = {f"field_{index}": 1 for index in range(20_000)} | {"temperature" * 10_000: 1}
    assert read(body) == SamplingParams()
    with pytest.raises(InvalidParams, match="did you mean 'temperature'"):
        read(body | {"temprature": 1})
    assert comparisons == ["temprature"]


def test_keys_that_resemble_options_have_a_limit(comparisons, monkeypatch):
    monkeypatch.setattr(spelling, "MAX_LOOK_ALIKES", 50)
    keys = [f"tempo_{index:06}" for index in range(500)]
    assert read(dict.fromkeys(keys[:50], 1)) == SamplingParams()
    with pytest.raises(InvalidParams, match=r"may hold 50 unknown keys .* 'tempo_000050'"):
        read(dict.fromkeys(keys, 1))
    assert len(comparisons) == 100
