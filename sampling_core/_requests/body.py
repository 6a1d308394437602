"""Translates other engines' request bodies and generation configs into SamplingParams' fields."""

import functools
import math
from collections import ChainMap
from collections.abc import Mapping
from typing import Any, NamedTuple

from .._errors import InvalidParams, Unsupported, shorten
from . import checks
from .conditions import Body, ngrams_span_the_history
from .envelopes import ENVELOPES, open_envelopes
from .model_facts import ModelFacts
from .options import OPTIONS, SWITCHES, Lacking, Read, Rule
from .spelling import Speller
from .values import WHOLE_HISTORY, is_empty, is_off

# Bodies carry these values for options that are not set, so they give way to another spelling.
_UNSET = {"min_tokens": 0, "bad_words": (), "repetition_penalty": 1, "seed": -1}
# The objects of which the table names some keys, such as vllm_xargs.
_EXTRAS = dict.fromkeys(key.partition(".")[0] for key in OPTIONS if "." in key)
# This is the default of vLLM's processor for DeepSeek-OCR, whose name for the size is ngram_size.
_OCR_WINDOW = 100


class _Given(NamedTuple):
    """An option's checked value, and the key that gave it, with the envelopes around that."""

    name: str
    value: Any


def read_request_body(body: Mapping[str, Any], fields: tuple[str, ...], model: ModelFacts) -> dict[str, Any]:
    """The keyword arguments for SamplingParams that `body` amounts to. The first bad key is reported."""
    rules, speller = _rules_for(fields)
    layers = [(path, layer | _extra_keys(layer)) for path, layer in open_envelopes(body, fields)]
    whole = {key: value for _, layer in layers for key, value in layer.items()}
    refuse_misspelling = speller.checker()
    options: dict[str, _Given] = {}
    settings: list[tuple[Read, str, object]] = []
    for path, layer in layers:
        for key, value in layer.items():
            rule = rules.get(key)
            if isinstance(rule, Read) and rule.option in SWITCHES:
                settings.append((rule, path + key, value))
            elif isinstance(rule, Read) and not rule.unless(whole):
                _read(options, rule, path + key, value)
            elif isinstance(rule, Lacking):
                _refuse_unless_off(path, key, rule, ChainMap({key: value}, whole))
            elif rule is None and isinstance(key, str) and key not in ENVELOPES:
                refuse_misspelling(path, key)
    for rule, name, value in settings:
        if SWITCHES[rule.option] in options:
            _read(options, rule, name, value)
    # A subclass of SamplingParams checks the fields that it adds.
    added = {
        name: checks.plain(whole[name]) for name in fields if name in whole and name not in checks.FIELDS
    }
    return _arguments(options) | _model_arguments(options, whole, model) | added


def _extra_keys(layer: Mapping[str, Any]) -> dict[str, Any]:
    return {
        name: value
        for extra in _EXTRAS
        if isinstance(layer.get(extra), Mapping)
        for key, value in layer[extra].items()
        if value is not None and isinstance(key, str) and (name := f"{extra}.{key}") in OPTIONS
    }


@functools.cache
def _rules_for(fields: tuple[str, ...]) -> tuple[dict[str, Rule], Speller]:
    """The table and its speller. A field that a subclass adds is neither lacking nor misspelt."""
    added = [name for name in fields if not isinstance(OPTIONS.get(name), Read)]
    rules = OPTIONS | {name: Read(name, lambda key, value: None) for name in added}
    # A key of one word, such as "details" or "samplers", is too close to other plain words.
    names = [key for key in [*rules, *ENVELOPES] if key in fields or ("_" in key and "." not in key)]
    # Real keys lie close to the options that the library lacks: guidance_rescale is not guidance_scale.
    read = [key for key in names if key in ENVELOPES or isinstance(rules[key], Read)]
    return rules, Speller(read, rare=names)


def _refuse_unless_off(path: str, key: str, rule: Lacking, body: Body) -> None:
    value = checks.plain(body[key])
    if not (is_off(value, rule.off) or (rule.empty_is_off and is_empty(value)) or rule.unless(body)):
        raise Unsupported(
            f"{path}{key}={shorten(value)} is a sampling option that sampling-core lacks; {rule.advice}"
        )


def _read(options: dict[str, _Given], rule: Read, name: str, value: object) -> None:
    option, check = rule.option, rule.check or checks.FIELDS[rule.option]
    given = _Given(name, check(name, checks.plain(value)))
    if given.value is None:
        return
    earlier = options.setdefault(option, given)
    if earlier is given or earlier.value == given.value:
        return
    unset = _UNSET.get(option)
    is_same_key = earlier.name.rpartition(".")[2] == given.name.rpartition(".")[2]
    if is_same_key or unset not in (earlier.value, given.value):
        raise _disagreement(earlier, given)
    if earlier.value == unset:
        options[option] = given


def _disagreement(one: _Given, other: _Given) -> InvalidParams:
    return InvalidParams(
        f"{one.name} and {other.name} are the same option, and they disagree: "
        f"{shorten(one.value)} and {shorten(other.value)}"
    )


def _arguments(options: Mapping[str, _Given]) -> dict[str, Any]:
    """Folds the options that are no fields into those that are."""
    values = {option: given.value for option, given in options.items()}
    if values.get("do_sample") is False:
        values["temperature"] = 0.0
    if "eos_token_id" in values:
        values["stop_token_ids"] = [*dict.fromkeys(values.get("stop_token_ids", ()) + values["eos_token_id"])]
    for option in ("suppress_tokens", "bad_token_ids"):
        if option in values:  # As biases, bans need none of a sampler's room for bad words.
            values["logit_bias"] = values.get("logit_bias", {}) | dict.fromkeys(values[option], -math.inf)
    if "min_tokens" in options:
        checks.stops_for_min_tokens(*options["min_tokens"], values.get("stop_token_ids"))
    values["logprobs"] = _logprobs(options)
    return {name: values[name] for name in checks.FIELDS if name in values}


def _model_arguments(options: Mapping[str, _Given], body: Body, model: ModelFacts) -> dict[str, Any]:
    """The windows in tokens, and the breakers as ids."""
    windows = {field: options.get(field) for field in ("dry_window", "no_repeat_ngram_window")}
    if (size := options.get("no_repeat_ngram_size")) and "no_repeat_ngram_window" not in options:
        is_extra = any(f"{extra}." in size.name for extra in _EXTRAS)
        if size.name.endswith(".ngram_size"):
            windows["no_repeat_ngram_window"] = _Given(size.name, _OCR_WINDOW)
        elif is_extra or model.context_length or ngrams_span_the_history(body):
            windows["no_repeat_ngram_window"] = _Given(size.name, WHOLE_HISTORY)
    arguments: dict[str, Any] = {
        field: model.window(*given, field) for field, given in windows.items() if given
    }
    if texts := options.get("dry_breaker_texts"):
        ids = options["dry_breaker_ids"].value if "dry_breaker_ids" in options else ()
        arguments["dry_breaker_ids"] = sorted({*ids, *model.tokens_holding(*texts)})
    return arguments


def _logprobs(options: Mapping[str, _Given]) -> int | None:
    """Engines ask with a switch, a count or both. `logprobs` itself may be either."""
    own, switch, top = (options.get(option) for option in ("logprobs", "return_logprobs", "top_logprobs"))
    if own and switch and switch.value != (own.value is not False):
        raise _disagreement(own, switch)
    asked = own or switch
    if asked is None or asked.value is True:
        return int(top.value) if top else 0 if asked else None
    if top and top.value != asked.value:
        raise InvalidParams(
            f"{top.name}={shorten(top.value)} needs {asked.name} to be true, got {shorten(asked.value)}"
        )
    return None if asked.value is False else int(asked.value)
