"""Decides what becomes of each key of a request: it is honoured, passed over as harmless, or refused."""

from typing import Any

from .._errors import InvalidParams, Unsupported, closest, invalid
from .._params import FIELD_NAMES
from .._request_body import _ALIASES, _LACKING, _NESTED, _TRANSLATED

SAMPLING_KEYS = {*FIELD_NAMES, *_TRANSLATED, *_LACKING}
"""Those that SamplingParams.from_dict reads or refuses."""

_OWN_KEYS = {"prompt", "messages", "max_tokens", "n", "stop", "ignore_eos", "id", "model"}

_SYNONYMS = _ALIASES | {
    "max_completion_tokens": "max_tokens",
    "max_new_tokens": "max_tokens",
    "custom_id": "id",
}

_HARMLESS = {"metadata", "user", "stream", "stream_options", "store", "service_tier", "priority"}
_HARMLESS |= {"request_id", "prompt_cache_key", "safety_identifier", "parallel_tool_calls"}

# Options that would change the output, each with the values that turn it off.
_NOT_OFFERED: dict[str, tuple[object, ...]] = {
    "response_format": ({"type": "text"},),
    "modalities": (["text"],),
    "suffix": ("",),
    "chat_template_kwargs": ({},),
    **dict.fromkeys(["tools", "functions", "documents"], ([],)),
    **dict.fromkeys(["tool_choice", "function_call"], ("none", "auto")),
    **dict.fromkeys(["echo", "include_stop_str_in_output", "continue_final_message"], (False,)),
    **dict.fromkeys(["skip_special_tokens", "add_generation_prompt"], (True,)),
    **dict.fromkeys(["guided_json", "guided_regex", "guided_choice", "guided_grammar"], ()),
    **dict.fromkeys(["structured_outputs", "json_schema", "grammar", "chat_template", "max_length"], ()),
    **dict.fromkeys(["reasoning_effort", "verbosity", "audio", "truncate_prompt_tokens"], ()),
}

_SUGGESTED = sorted((SAMPLING_KEYS - _LACKING.keys()) | _OWN_KEYS | _SYNONYMS.keys() | _HARMLESS | {*_NESTED})


def honoured_keys(request: object) -> dict[str, Any]:
    """The request without nulls and harmless keys, and with one name for each option."""
    honoured: dict[str, Any] = {}
    spelt: dict[str, str] = {}
    for key, value in _flattened(request).items():
        name = _SYNONYMS.get(key, key)
        if value is None or key in _HARMLESS:
            continue
        if name not in SAMPLING_KEYS and name not in _OWN_KEYS:
            _refuse_unless_off(key, value)
        elif spelt.setdefault(name, key) != key and honoured[name] != value:
            raise InvalidParams(f"{spelt[name]} and {key} are the same option, and they disagree")
        else:
            honoured[name] = value
    return honoured


def _flattened(request: object) -> dict[str, Any]:
    if not isinstance(request, dict):
        raise invalid("a request", request, 'a JSON object such as {"prompt": "Hello"}')
    keys = dict(request)
    if "body" in keys:  # A line of OpenAI's batch files, which also says where to send the body.
        keys.pop("method", None)
        keys.pop("url", None)
    for wrapper in ("body", *_NESTED):
        inner = keys.pop(wrapper, None)
        if inner is not None and not isinstance(inner, dict):
            raise invalid(wrapper, inner, "a JSON object")
        keys |= {key: value for key, value in (inner or {}).items() if value is not None}
    return keys


def _refuse_unless_off(key: str, value: object) -> None:
    if key not in _NOT_OFFERED:
        meant = closest(key, _SUGGESTED, cutoff=0.7)
        advice = f"did you mean {meant!r}?" if meant else "remove it, or move it under 'metadata'"
        raise InvalidParams(f"unknown parameter {key!r}; {advice}")
    if value not in _NOT_OFFERED[key]:
        raise Unsupported(f"{key} would change the output, and this command cannot honour it; remove it")
