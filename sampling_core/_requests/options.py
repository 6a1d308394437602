"""The table of sampling options in other engines' request bodies. docs/request-bodies.md describes it."""

import dataclasses
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from . import checks, values
from . import conditions as when
from .conditions import Condition


@dataclass(frozen=True)
class Read:
    """A key that sets `option`: a field of SamplingParams, or something that is then folded into one."""

    option: str
    check: Callable[[str, Any], object] | None = None
    """Gives the option's value, or None if the key says nothing. The default is the field's own check."""
    unless: Condition = when.never
    """Whether the rest of the body takes the key's effect away."""


SWITCHES = {
    **dict.fromkeys(["dry_base", "dry_allowed_length", "dry_window"], "dry_multiplier"),
    **dict.fromkeys(["dry_breaker_ids", "dry_breaker_texts"], "dry_multiplier"),
    **dict.fromkeys(["no_repeat_ngram_exempt_ids", "no_repeat_ngram_window"], "no_repeat_ngram_size"),
}
"""Options that are read only while another one is on. Clients send any value for them while it is off."""


@dataclass(frozen=True)
class Lacking:
    """An option that the library lacks. It is refused unless it is empty or off, or has no effect."""

    off: tuple[object, ...] = ()
    unless: Condition = when.never
    advice: str = "remove it"
    empty_is_off: bool = True


@dataclass(frozen=True)
class Detail:
    """A setting of an option that the library lacks. It passes, since that option is refused if it is on."""


Rule = Read | Lacking | Detail

_TOKENIZE = "tokenize the text, and give the ids as "
_PROCESSED = "build the sampler with the logprobs_mode that you want, and remove it"
_MARKERS = "give the markers to the sampler, as thinking=ThinkingMarkers(start, end, forced_end)"
_OWN_STAGE = "apply it between apply_penalties and sample, as docs/serving.md#a-stage-of-your-own shows"

_BUDGET = Read("thinking_token_budget", values.unless_off("thinking_token_budget"))
_NGRAM_SIZE = Read("no_repeat_ngram_size", values.unless_off("no_repeat_ngram_size", 0, 2**30))
_DRY_MULTIPLIER = Read("dry_multiplier", values.unless_off("dry_multiplier", 0), when.dry_window_is_empty)
_BREAKER_TEXTS = Read("dry_breaker_texts", values.breaker_texts)
_OCR_SETTINGS = {
    "window_size": Read("no_repeat_ngram_window"),
    "whitelist_token_ids": Read("no_repeat_ngram_exempt_ids"),
}
# vLLM has no fields for these two stages, so its clients send them among a request's extra arguments.
_VLLM_EXTRAS = {
    **{name: Read(name) for name in SWITCHES if name in checks.FIELDS},
    "dry_multiplier": _DRY_MULTIPLIER,
    "dry_penalty_last_n": Read("dry_window", values.last_n),
    "dry_sequence_breakers": _BREAKER_TEXTS,
    "no_repeat_ngram_size": _NGRAM_SIZE,
    "ngram_size": _NGRAM_SIZE,
    **_OCR_SETTINGS,
}


def _within(objects: str, rules: Mapping[str, Rule]) -> dict[str, Rule]:
    """Keys of objects that also hold much that is not about sampling, and so are no envelopes."""
    return {f"{name}.{key}": rule for name in objects.split() for key, rule in rules.items()}


def _each(keys: str, rule: Rule) -> dict[str, Rule]:
    return dict.fromkeys(keys.split(), rule)


OPTIONS: dict[str, Rule] = {
    # The fields of SamplingParams. The entries after this one say more about some of them.
    **{name: Read(name) for name in checks.FIELDS},
    "top_p": Read("top_p", unless=when.tensorrt_top_p_is_unset),
    "repetition_penalty": Read("repetition_penalty", unless=when.tt_penalty_is_unset),
    "frequency_penalty": Read("frequency_penalty", unless=when.window_is_empty),
    "presence_penalty": Read("presence_penalty", unless=when.window_is_empty),
    "logit_bias": Read("logit_bias", values.logit_bias),
    "bad_words": Read("bad_words", values.bad_words),
    "logprobs": Read("logprobs", values.switch_or_count),
    "seed": Read("seed", unless=when.llama_seed_is_random),
    "dry_multiplier": _DRY_MULTIPLIER,
    "no_repeat_ngram_size": _NGRAM_SIZE,  # TensorRT-LLM's default is 2^30.
    "thinking_token_budget": _BUDGET,
    # OpenAI
    "top_logprobs": Read("top_logprobs", values.positive_count),
    "include": Read("return_logprobs", values.includes_logprobs),
    "best_of": Lacking((1,), unless=when.all_candidates_are_returned),
    # transformers
    "do_sample": Read("do_sample", values.switch, unless=when.tgi_samples_anyway),
    "min_new_tokens": Read("min_tokens"),
    "bad_words_ids": Read("bad_words", values.bad_words),
    "eos_token_id": Read("eos_token_id", values.end_tokens),
    "suppress_tokens": Read("suppress_tokens", checks.token_tuple),
    # It counts the prompt in transformers, and does not in TensorRT-LLM.
    "min_length": Lacking((0, 1), when.given("min_new_tokens"), "use min_tokens, which counts the output"),
    "typical_p": Lacking((1,), when.transformers_is_greedy, _OWN_STAGE),
    "top_h": Lacking(unless=when.transformers_is_greedy),
    **_each("epsilon_cutoff eta_cutoff", Lacking((0,), unless=when.transformers_is_greedy)),
    **_each("num_beams num_beam_groups guidance_scale encoder_repetition_penalty", Lacking((1,))),
    **_each("penalty_alpha encoder_no_repeat_ngram_size", Lacking((0,))),
    **_each("sequence_bias begin_suppress_tokens force_words_ids constraints dola_layers", Lacking()),
    **_each("forced_bos_token_id forced_eos_token_id forced_decoder_ids", Lacking()),
    **_each("exponential_decay_length_penalty watermarking_config", Lacking()),
    **_each("length_penalty early_stopping diversity_penalty", Detail()),
    # vLLM
    **_each("use_beam_search watermarking", Lacking((False,))),
    **_each("prompt_logprobs logprob_token_ids prompt_logprob_token_ids", Lacking()),
    **_each("logits_processors trace_decode_token_ids", Lacking()),
    **_within("vllm_xargs extra_args", _VLLM_EXTRAS),
    "prompt_logprob_start": Detail(),
    # SGLang
    "sampling_seed": Read("seed"),
    "return_logprob": Read("return_logprobs", values.switch),
    "top_logprobs_num": Read("top_logprobs", values.positive_count, when.equals("return_logprob", False)),
    "logprob_start_len": Lacking((-1,), when.no_logprobs, "-1 asks for the output's logprobs alone"),
    **_each("token_ids_logprob token_ids_logprob_rows", Lacking(unless=when.no_logprobs)),
    **_each("return_sampling_mask return_entropy", Lacking((False,))),
    "custom_logit_processor": Lacking(unless=when.sglang_processor_is_a_stage),
    **_each("max_thinking_tokens custom_params.thinking_budget", _BUDGET),
    "custom_params.ngram_size": dataclasses.replace(_NGRAM_SIZE, unless=when.sglang_bans_no_ngrams),
    **_within("custom_params", _OCR_SETTINGS),
    **_each("sampling_logprobs_mode custom_params", Detail()),
    # TokenSpeed
    "thinking_budget": _BUDGET,
    # TGI
    "details": Read("return_logprobs", values.true_or_nothing),
    "top_n_tokens": Read("top_logprobs", values.positive_count),
    "watermark": Lacking((False,), unless=when.watermark_is_disabled),
    "decoder_input_details": Lacking((False,)),
    # llama.cpp and Ollama
    "repeat_penalty": Read("repetition_penalty", unless=when.window_is_empty),
    "n_probs": Read("top_logprobs", values.positive_count),
    "repeat_last_n": Lacking((-1, 0), when.no_penalties, "penalties here have no window, which is -1"),
    **_each("penalize_nl penalize_newline", Lacking((True,), unless=when.no_penalties)),
    "samplers": Lacking((), when.order_is_usual, "the steps and their order are fixed", empty_is_off=False),
    "min_keep": Lacking((0, 1), unless=when.no_cut_by_probability),
    "post_sampling_probs": Lacking((False,), when.no_logprobs, _PROCESSED),
    **_each("tfs tfs_z", Lacking((1,))),
    "typ_p": Lacking((1,), advice=_OWN_STAGE),
    **_each("mirostat mirostat_mode dynatemp_range top_a smoothing_factor", Lacking((0,))),
    "top_n_sigma": Lacking((0,), when.below("top_n_sigma", 0), _OWN_STAGE),
    "adaptive_target": Lacking(unless=when.below("adaptive_target", 0)),
    "xtc_probability": Lacking((0,), when.above("xtc_threshold", 0.5), _OWN_STAGE),
    "dry_penalty_last_n": Read("dry_window", values.last_n),
    "dry_sequence_breakers": _BREAKER_TEXTS,
    **_each("reasoning_budget_tokens thinking_budget_tokens", _BUDGET),
    **_each(
        " ".join(f"reasoning_budget_{part}" for part in ("start_tag", "end_tag", "end_tags", "message")),
        Lacking((), when.no_llama_budget, _MARKERS),
    ),
    **_each("mirostat_tau mirostat_eta dynatemp_exponent adaptive_decay xtc_threshold", Detail()),
    # Aphrodite
    "dry_range": Read("dry_window", values.token_range),
    "dry_sequence_breaker_ids": Read("dry_breaker_ids"),
    # TensorRT-LLM, and its backend for Triton Inference Server
    "random_seed": Read("seed"),
    "runtime_top_k": Read("top_k"),
    "runtime_top_p": Read("top_p", unless=when.tensorrt_top_p_is_unset),
    "end_id": Read("eos_token_id", values.end_tokens),
    "bad_token_ids": Read("bad_token_ids", values.some_tokens_or_nothing),
    "return_log_probs": Read("return_logprobs", values.switch),
    "bad": Lacking(advice=_TOKENIZE + "bad_words"),
    "bad_words_list": Lacking(advice="use bad_words"),
    "embedding_bias": Lacking(advice="use logit_bias"),
    "embedding_bias_words": Lacking(advice=_TOKENIZE + "keys of logit_bias"),
    **_each("beam_width top_p_decay runtime_top_p_decay", Lacking((1,))),
    **_each("beam_width_array logits_processor", Lacking()),
    "apply_batched_logits_processor": Lacking((False,)),
    "prompt_ignore_length": Lacking((0,), unless=when.no_penalties),
    "logprobs_mode": Lacking(("raw",), when.no_logprobs, _PROCESSED),
    **_each("top_p_min top_p_reset_ids runtime_top_p_min runtime_top_p_reset_ids", Detail()),
    **_each("len_penalty beam_search_diversity_rate embedding_bias_weights", Detail()),
    # tt-metal
    "enable_log_probs": Read("return_logprobs", values.switch),
    "num_logprobs": Read("top_logprobs", values.positive_count, when.tt_logprobs_are_off),
}

REQUEST_BODY_KEYS = frozenset(OPTIONS)
"""The keys that `from_dict` reads or refuses, for a program that has keys of its own to tell them from.

A key that is read only within another object has that object's name and a dot before it.
"""
