"""Translates other engines' request bodies and generation configs into SamplingParams' fields."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from . import _checks
from ._errors import InvalidParams, Unsupported, closest, invalid

_ALIASES = {"min_new_tokens": "min_tokens", "bad_words_ids": "bad_words"}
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
    **dict.fromkeys(["prompt_logprobs", "logprob_token_ids"]),
}

# Keys that are spelt much like a sampling option, but are the engine's business.
_LOOKALIKES = ("max_", "bos_", "pad_", "sep_", "unk_", "cls_", "mask_", "num_", "prompt_", "return_")
_UNRELATED = ("token_ids", "tokens", "speed", "stop_tokens")


def read_request_body(body: Mapping[str, Any], fields: Sequence[str]) -> dict[str, Any]:
    """The keyword arguments for SamplingParams that `body` amounts to."""
    if not isinstance(body, Mapping):
        raise invalid("a request body", body, "a mapping (a JSON object)")
    given = {key: value for key, value in body.items() if value is not None}
    known = [*fields, *_ALIASES, *_TRANSLATED]
    for key in given.keys() - known:
        _refuse_if_about_sampling(key, given[key], known)

    arguments = {key: given[key] for key in fields if key in given}
    for alias, name in _ALIASES.items():
        if alias in given and arguments.setdefault(name, given[alias]) != given[alias]:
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


def _refuse_if_about_sampling(key: object, value: object, known: Sequence[str]) -> None:
    if key in _LACKING:
        if value not in (_LACKING[str(key)], [], {}):
            raise Unsupported(f"{key}={value!r} is a sampling option that sampling-core lacks; remove it")
    elif isinstance(key, str) and not key.startswith(_LOOKALIKES) and key not in _UNRELATED:
        meant = closest(key, known, cutoff=0.8)
        if meant:
            raise InvalidParams(f"unknown parameter {key!r}; did you mean {meant!r}?")


def _with_eos(stop_token_ids: object, eos: object) -> tuple[int, ...]:
    eos_ids = _checks.token_tuple("eos_token_id", eos if isinstance(eos, list | tuple) else [eos])
    return tuple(dict.fromkeys(_checks.token_tuple("stop_token_ids", stop_token_ids) + eos_ids))


def _with_suppressed(logit_bias: object, suppressed: object) -> dict[object, object]:
    if not isinstance(logit_bias, Mapping):
        raise invalid("logit_bias", logit_bias, "a mapping from token id to bias")
    bans = dict.fromkeys(_checks.token_tuple("suppress_tokens", suppressed), -math.inf)
    spellings = {*bans, *map(str, bans)}
    return {key: bias for key, bias in logit_bias.items() if key not in spellings} | bans


def _logprobs(logprobs: object, top_logprobs: object) -> object:
    """OpenAI's completions give a count; its chat completions give a switch and `top_logprobs`."""
    top = 0 if top_logprobs is None else _checks.integer("top_logprobs", top_logprobs, 0)
    if logprobs is True:
        return top
    if top and logprobs != top:
        raise InvalidParams(f"top_logprobs={top} needs logprobs to be true, got {logprobs!r}")
    return None if logprobs is False else logprobs
