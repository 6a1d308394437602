"""Translates other engines' request bodies and generation configs into SamplingParams' fields."""

import functools
import math
from collections import ChainMap
from collections.abc import Mapping
from typing import Any, NamedTuple

from .._errors import InvalidParams, Unsupported, shorten
from . import checks
from .conditions import Body
from .envelopes import ENVELOPES, open_envelopes
from .options import OPTIONS, Lacking, Read, Rule
from .spelling import Speller
from .values import is_empty

# Bodies carry these values for options that are not set, so they give way to another spelling.
_UNSET = {"min_tokens": 0, "bad_words": (), "repetition_penalty": 1, "seed": -1}


class _Given(NamedTuple):
    """An option's checked value, and the key that gave it, with the envelopes around that."""

    name: str
    value: Any


def read_request_body(body: Mapping[str, Any], fields: tuple[str, ...]) -> dict[str, Any]:
    """The keyword arguments for SamplingParams that `body` amounts to. The first bad key is reported."""
    rules, speller = _rules_for(fields)
    layers = open_envelopes(body, fields)
    whole = {key: value for _, layer in layers for key, value in layer.items()}
    refuse_misspelling = speller.checker()
    options: dict[str, _Given] = {}
    for path, layer in layers:
        for key, value in layer.items():
            rule = rules.get(key)
            if isinstance(rule, Read) and not rule.unless(whole):
                check = rule.check or checks.FIELDS[rule.option]
                _set(options, rule.option, _Given(path + key, check(path + key, checks.plain(value))))
            elif isinstance(rule, Lacking):
                _refuse_unless_off(path, key, rule, ChainMap({key: value}, whole))
            elif rule is None and isinstance(key, str) and key not in ENVELOPES:
                refuse_misspelling(path, key)
    # A subclass of SamplingParams checks the fields that it adds.
    added = {
        name: checks.plain(whole[name]) for name in fields if name in whole and name not in checks.FIELDS
    }
    return _arguments(options) | added


@functools.cache
def _rules_for(fields: tuple[str, ...]) -> tuple[dict[str, Rule], Speller]:
    """The table and its speller. A field that a subclass adds is neither lacking nor misspelt."""
    added = [name for name in fields if not isinstance(OPTIONS.get(name), Read)]
    rules = OPTIONS | {name: Read(name, lambda key, value: None) for name in added}
    # A key of one word, such as "details" or "samplers", is too close to other plain words.
    names = [key for key in [*rules, *ENVELOPES] if key in fields or "_" in key]
    # Real keys lie close to the options that the library lacks: guidance_rescale is not guidance_scale.
    read = [key for key in names if key in ENVELOPES or isinstance(rules[key], Read)]
    return rules, Speller(read, rare=names)


def _refuse_unless_off(path: str, key: str, rule: Lacking, body: Body) -> None:
    value = checks.plain(body[key])
    is_off = isinstance(value, int | float | str) and value in rule.off
    if not (is_off or (rule.empty_is_off and is_empty(value)) or rule.unless(body)):
        raise Unsupported(
            f"{path}{key}={shorten(value)} is a sampling option that sampling-core lacks; {rule.advice}"
        )


def _set(options: dict[str, _Given], option: str, given: _Given) -> None:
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
