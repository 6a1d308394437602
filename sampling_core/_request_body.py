"""Translates other engines' request bodies and generation configs into SamplingParams' fields."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from . import _checks
from ._errors import InvalidParams, Unsupported, invalid, shorten
from ._spelling import intended_option

_ALIASES = {"min_new_tokens": "min_tokens", "bad_words_ids": "bad_words"}
# These put both spellings in one form, and refuse a value under the name that it came with.
_ALIAS_CHECKS: dict[str, Callable[[str, object], object]] = {
    "min_tokens": lambda field, value: _checks.integer(field, value, 0),
    "bad_words": _checks.token_sequences,
}
# Where OpenAI's client and vLLM's token endpoint keep further options.
_NESTED = ("extra_body", "sampling_params")
_TRANSLATED = ("do_sample", "top_logprobs", "eos_token_id", "suppress_tokens")

# Options that change which token is drawn, or what is reported, each with the value that turns it off.
_LACKING: dict[str, object] = {
    **dict.fromkeys(
        ["typical_p", "tfs", "tfs_z", "num_beams", "num_beam_groups", "best_of", "guidance_scale"], 1
    ),
    **dict.fromkeys(["length_penalty", "encoder_repetition_penalty", "repeat_penalty"], 1),
    **dict.fromkeys(["top_a", "epsilon_cutoff", "eta_cutoff", "penalty_alpha", "diversity_penalty"], 0),
    **dict.fromkeys(["no_repeat_ngram_size", "encoder_no_repeat_ngram_size", "min_length"], 0),
    **dict.fromkeys(["mirostat", "mirostat_mode", "dry_multiplier", "xtc_probability", "dynatemp_range"], 0),
    **dict.fromkeys(["top_n_sigma", "smoothing_factor", "use_beam_search"], 0),
    **dict.fromkeys(["top_h", "sequence_bias", "begin_suppress_tokens", "force_words_ids", "constraints"]),
    **dict.fromkeys(["forced_bos_token_id", "forced_eos_token_id", "forced_decoder_ids", "dola_layers"]),
    **dict.fromkeys(["exponential_decay_length_penalty", "watermarking_config", "logits_processors"]),
    **dict.fromkeys(["prompt_logprobs", "logprob_token_ids", "prompt_logprob_token_ids"]),
    "trace_decode_token_ids": None,
    "thinking_token_budget": -1,
    "watermarking": False,
}


def read_request_body(body: Mapping[str, Any], fields: Sequence[str]) -> dict[str, Any]:
    """The keyword arguments for SamplingParams that `body` amounts to. The first bad key is reported."""
    given = _without_nulls("a request body", body)
    for key in _NESTED:
        given |= _without_nulls(key, given.pop(key, {}))
    known = [*fields, *_ALIASES, *_TRANSLATED]
    for key in given:
        if key in _LACKING:
            _refuse_unless_off(key, given)
        elif isinstance(key, str) and key not in known and (meant := intended_option(key, known)):
            raise InvalidParams(f"unknown parameter {key!r}; did you mean {meant!r}?")

    arguments = {key: given[key] for key in fields if key in given}
    for alias, name in _ALIASES.items():
        if alias in given:
            check = _ALIAS_CHECKS[name]
            arguments[name] = check(alias, given[alias])
            # vLLM's bodies carry 0 and [] for these when they are not set.
            if name in given and check(name, given[name]) not in (arguments[name], 0, ()):
                raise InvalidParams(f"{alias} and {name} are the same option, and they disagree")
    if not isinstance(given.get("do_sample", True), bool):
        raise invalid("do_sample", given["do_sample"], "true or false")
    if given.get("do_sample") is False:
        arguments["temperature"] = 0.0
    if "eos_token_id" in given:
        arguments["stop_token_ids"] = _with_eos(given.get("stop_token_ids", ()), given["eos_token_id"])
    if "suppress_tokens" in given:
        arguments["logit_bias"] = _with_suppressed(given.get("logit_bias", {}), given["suppress_tokens"])
    arguments["logprobs"] = _logprobs(given.get("logprobs"), given.get("top_logprobs"))
    return arguments


def _without_nulls(name: str, body: object) -> dict[str, Any]:
    if not isinstance(body, Mapping):
        raise invalid(name, body, "a mapping (a JSON object)")
    return {key: _checks.plain(value) for key, value in body.items() if value is not None}


def _refuse_unless_off(key: str, given: Mapping[str, Any]) -> None:
    value = given[key]
    # With as many candidates as completions, best_of chooses nothing.
    off = (1, given.get("n")) if key == "best_of" else (_LACKING[key],)
    if isinstance(value, int | float) and value in off:
        return
    if isinstance(value, list | tuple | Mapping) and not value:
        return
    advice = "use repetition_penalty" if key == "repeat_penalty" else "remove it"
    raise Unsupported(f"{key}={shorten(value)} is a sampling option that sampling-core lacks; {advice}")


def _with_eos(stop_token_ids: object, eos: object) -> tuple[int, ...]:
    if isinstance(eos, int | float | str):
        eos = [_checks.token_id("eos_token_id", eos)]
    eos_ids = _checks.token_tuple("eos_token_id", eos)
    return tuple(dict.fromkeys(_checks.token_tuple("stop_token_ids", stop_token_ids) + eos_ids))


def _with_suppressed(logit_bias: object, suppressed: object) -> dict[object, object]:
    if not isinstance(logit_bias, Mapping):
        raise invalid("logit_bias", logit_bias, "a mapping from token id to bias")
    bans = dict.fromkeys(_checks.token_tuple("suppress_tokens", suppressed), -math.inf)
    spellings = {*bans, *map(str, bans)}
    return {key: bias for key, bias in logit_bias.items() if key not in spellings} | bans


def _logprobs(logprobs: object, top_logprobs: object) -> int | None:
    """OpenAI's completions give a count, its chat a switch and `top_logprobs`, its responses that alone."""
    top = 0 if top_logprobs is None else _checks.integer("top_logprobs", top_logprobs, 0)
    if logprobs is None:
        return top or None
    if logprobs is True:
        return top
    count = None if logprobs is False else _checks.integer("logprobs", logprobs, 0)
    if top and count != top:
        raise InvalidParams(f"top_logprobs={top} needs logprobs to be true, got {logprobs!r}")
    return count
