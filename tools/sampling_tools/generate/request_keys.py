"""Decides what becomes of each key of a request: it is honoured, passed over as harmless, or refused."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from sampling_core import REQUEST_BODY_KEYS, InvalidParams, SamplingParams, Unsupported

from ..values import closest, invalid, shorten

# The next three tables repeat what from_dict knows, because the command has to merge a request with its
# flags before from_dict sees it. tests/tools/test_cli_request_keys.py holds them to the library's.
REPLACED_FIELDS = {
    "min_new_tokens": "min_tokens",
    "bad_words_ids": "bad_words",
    "repeat_penalty": "repetition_penalty",
    "runtime_top_k": "top_k",
    "runtime_top_p": "top_p",
    **dict.fromkeys(["sampling_seed", "random_seed"], "seed"),
    **dict.fromkeys(
        ["top_logprobs", "top_logprobs_num", "top_n_tokens", "n_probs", "num_logprobs"], "logprobs"
    ),
    **dict.fromkeys(["return_logprob", "return_log_probs", "enable_log_probs"], "logprobs"),
    **dict.fromkeys(["dry_penalty_last_n", "dry_range"], "dry_window"),
    "dry_sequence_breaker_ids": "dry_breaker_ids",
    "ngram_size": "no_repeat_ngram_size",
    "window_size": "no_repeat_ngram_window",
    "whitelist_token_ids": "no_repeat_ngram_exempt_ids",
    **dict.fromkeys(["thinking_budget", "max_thinking_tokens"], "thinking_token_budget"),
    **dict.fromkeys(["reasoning_budget_tokens", "thinking_budget_tokens"], "thinking_token_budget"),
}
"""Other engines' keys, each with the field of SamplingParams that it sets in place of that field's flag."""

EXTENDED_FIELDS = {
    **dict.fromkeys(["eos_token_id", "end_id"], "stop_token_ids"),
    **dict.fromkeys(["suppress_tokens", "bad_token_ids"], "logit_bias"),
    "dry_sequence_breakers": "dry_breaker_ids",
}
"""Other engines' keys that add to a field. The field's flag still applies."""

ENVELOPES = ("body", "extra_body", "sampling_params", "options", "parameters")
"""The objects that hold more keys. A later one wins, and may lie within an earlier one."""

# from_dict reads some keys of these objects, which it names as in "vllm_xargs.ngram_size".
_VLLM_EXTRAS = ("vllm_xargs", "extra_args")

# The keys that the command itself reads, and then other engines' names for them.
_OWN_KEYS = {"prompt", "messages", "max_tokens", "n", "stop", "ignore_eos", "id", "model"}

_SYNONYMS = {
    **dict.fromkeys(["max_completion_tokens", "max_new_tokens", "num_predict", "n_predict"], "max_tokens"),
    **dict.fromkeys(["inputs", "text", "text_input", "input_ids", "token_ids", "prompt_token_ids"], "prompt"),
    **dict.fromkeys(["stop_sequences", "stop_words"], "stop"),
    "custom_id": "id",
}

# Keys that cannot change the output, and so are ignored.
_HARMLESS = {"metadata", "user", "stream", "stream_options", "store", "service_tier", "priority"}
_HARMLESS |= {"request_id", "rid", "safety_identifier", "parallel_tool_calls", "keep_alive", "cache_prompt"}
_HARMLESS |= {"prompt_cache_key", "prompt_cache_retention", "cache_salt", "kv_transfer_params"}
_HARMLESS |= {"session_id", "stream_interval", "ec_transfer_params", "prompt_cache_options"}
# These have an effect only at vLLM's other endpoints, or beside an option that is refused.
_HARMLESS |= {"return_token_offsets", "return_mm_kwargs", "routed_experts_prompt_start", "truncation_side"}
# These ask for token ids, which every result has anyway.
_HARMLESS |= {"return_token_ids", "return_tokens"}

# Options that would change the output, each with the values that turn it off.
_NOT_OFFERED: dict[str, tuple[object, ...]] = {
    "response_format": ({"type": "text"},),
    "modalities": (["text"],),
    "suffix": ("",),
    **dict.fromkeys(["chat_template_kwargs", "mm_processor_kwargs", "media_io_kwargs"], ({},)),
    **dict.fromkeys(_VLLM_EXTRAS, ()),
    **dict.fromkeys(["tools", "functions", "documents"], ([],)),
    **dict.fromkeys(["tool_choice", "function_call"], ("none", "auto")),
    **dict.fromkeys(["echo", "include_stop_str_in_output", "continue_final_message"], (False,)),
    **dict.fromkeys(["return_tokens_as_token_ids", "return_full_text", "no_stop_trim", "raw"], (False,)),
    **dict.fromkeys(["skip_special_tokens", "add_generation_prompt"], (True,)),
    **dict.fromkeys(["spaces_between_special_tokens", "include_reasoning", "detokenize"], (True,)),
    **dict.fromkeys(["guided_json", "guided_regex", "guided_choice", "guided_grammar"], ()),
    **dict.fromkeys(["structured_outputs", "json_schema", "grammar", "chat_template", "max_length"], ()),
    **dict.fromkeys(["reasoning_effort", "verbosity", "audio", "truncate_prompt_tokens"], ()),
    **dict.fromkeys(["regex", "ebnf", "structural_tag", "format", "stop_regex", "prompt_embeds"], ()),
    "repetition_detection": (),
}

_FIELDS = [field.name for field in dataclasses.fields(SamplingParams)]
_SUGGESTED = sorted(
    {*_FIELDS, *REQUEST_BODY_KEYS.intersection(REPLACED_FIELDS), "dry_sequence_breakers"}
    | {*_OWN_KEYS, *_SYNONYMS, *_HARMLESS, *ENVELOPES}
)


def honoured_keys(request: object) -> tuple[dict[str, Any], dict[str, str]]:
    """The request without nulls and harmless keys, and with one name for each of the command's own options.

    The second value maps each name to the key that the request used for it, for error messages.
    """
    honoured: dict[str, Any] = {}
    key_used: dict[str, str] = {}
    keys = _flattened(request)
    for extra in _VLLM_EXTRAS:
        if isinstance(keys.get(extra), dict):
            keys |= {f"{extra}.{key}": value for key, value in keys.pop(extra).items()}
    for key, value in keys.items():
        name = _SYNONYMS.get(key, key)
        if value is None or key in _HARMLESS or (key in ("num_predict", "n_predict") and value == -1):
            continue
        if name not in REQUEST_BODY_KEYS and name not in _OWN_KEYS:
            _refuse_unless_off(key, keys)
        elif key_used.setdefault(name, key) != key and honoured[name] != value:
            raise InvalidParams(f"{key_used[name]} and {key} are the same option, and they disagree")
        else:
            honoured[name] = value
    return honoured, key_used


def replaced_flags(honoured: Mapping[str, Any]) -> dict[str, str]:
    """The flags that the request overrides under another name, each with the key that does so."""
    custom = honoured.get("custom_params")
    keys = [*honoured, *(f"custom_params.{key}" for key in (custom if isinstance(custom, dict) else ()))]
    names = {key: key.rpartition(".")[2] for key in keys if key in REQUEST_BODY_KEYS}
    return {
        REPLACED_FIELDS.get(name, name): key
        for key, name in names.items()
        if name in REPLACED_FIELDS or name != key
    }


def engine_hints(request: object) -> dict[str, Any]:
    """The keys by which from_dict tells which engine a request was written for.

    Engines give some keys different meanings. `honoured_keys` renames or flattens these hints, so they have
    to be put back before from_dict is called.
    """
    keys = _flattened(request)
    hints = {key: keys[key] for key in ("n_predict", "text_input") if key in keys}
    parameters = _flattened(request, ENVELOPES[:-1]).get("parameters") or {}
    return hints | {"parameters": {"do_sample": parameters.get("do_sample")}}


def _flattened(request: object, envelopes: tuple[str, ...] = ENVELOPES) -> dict[str, Any]:
    """The request with the keys of these envelopes moved up to its top level."""
    if not isinstance(request, dict):
        raise invalid("a request", request, 'a JSON object such as {"prompt": "Hello"}')
    keys = dict(request)
    if "body" in keys:  # A line of OpenAI's batch files, which also says where to send the body.
        keys.pop("method", None)
        keys.pop("url", None)
    for wrapper in envelopes:
        inner = keys.pop(wrapper, None)
        if inner is not None and not isinstance(inner, dict):
            raise invalid(wrapper, inner, "a JSON object")
        keys |= {key: value for key, value in (inner or {}).items() if value is not None}
    return keys


def _refuse_unless_off(key: str, keys: Mapping[str, Any]) -> None:
    # As in vLLM, the tokenizer adds its special tokens to a prompt, and not to a chat.
    off_values = _NOT_OFFERED | {"add_special_tokens": (keys.get("messages") is None,)}
    off_values |= {key: ()} if key.partition(".")[0] in _VLLM_EXTRAS else {}
    if key not in off_values:
        meant = closest(key, _SUGGESTED, cutoff=0.7)
        advice = f"did you mean {meant!r}?" if meant else "remove it, or move it under 'metadata'"
        raise InvalidParams(f"unknown parameter {shorten(key)}; {advice}")
    if keys[key] not in off_values[key]:
        raise Unsupported(f"{key} would change the output, and this command cannot honour it; remove it")
