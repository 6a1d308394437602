"""Turns a request into the settings and history that every backend takes."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from .._errors import CapacityError, InvalidParams, shorten
from .._exchanges import Exchanges
from .._params import SamplingParams
from .._plan import BackendConfig, Dry, History, NgramBan, Settings, TokenHistory
from .._thinking import thought_start
from .checks import to_float32, token_array, token_count

GREEDY_BELOW = to_float32(1e-5)
_TOP_P_MARGIN = 1 - 2**-20
_MAX_HISTORY = 2**31 - 1
_ID_DTYPES = (torch.int32, torch.int64)

_Ids = NDArray[np.int32]
_NO_IDS: _Ids = np.zeros(0, dtype=np.int32)
_NO_BIASES = np.zeros(0, dtype=np.float32)


def checked_history(prompt: object, output: object, vocab_size: int) -> tuple[_Ids, _Ids]:
    """A prompt and an output, all of whose ids lie within the vocabulary."""
    _check_length(prompt, output)
    return _ids("prompt", prompt, vocab_size), _ids("output", output, vocab_size)


def engine_history(prompt: object, output: object, vocab_size: int, device: object) -> tuple[Any, Any]:
    """The same, but the prompt may hold placeholders, and a tensor on `device` stays there unread."""
    _check_length(prompt, output)
    if not _lies_on(device, prompt):
        prompt = _ids("prompt", prompt, vocab_size, placeholders=True)
    return prompt, output if _lies_on(device, output) else _ids("output", output, vocab_size)


def count_on_host(history: TokenHistory, config: BackendConfig) -> History:
    """For a backend that does not count on its device. Both parts of `history` are arrays."""
    prompt, output = history.prompt, history.output
    seen = prompt[prompt >= 0] if config.conventions.repetition_sees_prompt else prompt[:0]
    # Without counts, numpy 2.3 and later take a hashing path that is many times slower.
    prompt_ids, _ = np.unique(seen, return_counts=True)
    output_ids, output_counts = np.unique(output, return_counts=True)
    both = np.concatenate((prompt, output))
    return History(
        seed=history.seed,
        prompt_length=len(prompt),
        output_length=len(output),
        prompt_ids=prompt_ids,
        output_ids=output_ids,
        output_counts=output_counts.astype(np.int32),
        tail=output[1 - config.max_bad_word_length :].copy(),
        recent=both[-config.recent_length :].copy(),
        thought_start=-1 if config.thinking is None else thought_start(both, config.thinking),
    )


def encode_settings(params: SamplingParams, config: BackendConfig) -> Settings:
    """Admission waits for this, so the lists that a request does not have cost nothing."""
    vocab_size = config.vocab_size
    distinct_stops = set(params.stop_token_ids or ())
    words = list(dict.fromkeys(map(tuple, params.bad_words or ())))
    _check_room("logprobs", params.logprobs or 0, config.max_logprobs, "alternatives", "max_logprobs")
    _check_room("stop_token_ids", len(distinct_stops), config.max_stop_ids, "ids")
    if words:
        _check_room("bad_words", len(words), config.max_bad_words, "words")
        _check_room("bad_words", sum(map(len, words)), config.max_bad_word_tokens, "tokens in all")
        token_array("bad_words", [token for word in words for token in word], vocab_size)
    stop_ids = _ids("stop_token_ids", sorted(distinct_stops), vocab_size)

    banned = [word[0] for word in words if len(word) == 1]
    bias_ids, bias_values = _NO_IDS, _NO_BIASES
    if params.logit_bias:
        bias_ids, bias_values = _sorted_biases(params.logit_bias, vocab_size)
        is_finite = np.isfinite(bias_values)
        _check_room(
            "logit_bias", int(is_finite.sum()), config.max_biased_ids, "finite biases", "max_biased_ids"
        )
        banned += bias_ids[~is_finite].tolist()
        has_effect = is_finite & (bias_values != 0)
        bias_ids, bias_values = bias_ids[has_effect], bias_values[has_effect]

    allowed = _allowed_tokens(params, banned, vocab_size)
    if allowed is not None:
        stop_ids = stop_ids[allowed[stop_ids]]
        words = [word for word in words if allowed[word[-1]]]
    settings = Settings(
        **_resolve_draw(params, vocab_size),
        repetition_penalty=to_float32(params.repetition_penalty),
        frequency_penalty=to_float32(params.frequency_penalty),
        presence_penalty=to_float32(params.presence_penalty),
        bias_ids=bias_ids,
        bias_values=bias_values,
        allowed=None if allowed is None else _packed(allowed),
        min_tokens=min(params.min_tokens, _MAX_HISTORY),  # No output gets that long.
        stop_ids=stop_ids if params.min_tokens else _NO_IDS,
        bad_words=tuple(words),
        logprobs=params.logprobs,
        dry=_dry(params, config),
        ngram_ban=_ngram_ban(params, config),
        thinking_budget=_thinking_budget(params.thinking_token_budget, config),
    )
    if not config.extra_exchanges:
        _refuse_cuts(settings, config)
    return settings


def _refuse_cuts(settings: Settings, config: BackendConfig) -> None:
    if Exchanges.of(settings, config).has_cuts:
        large_k = f"a top_k above {Exchanges.candidates}"
        if settings.top_k and settings.top_p_cut < 1:
            cause = f"top_p under {large_k}"
        else:
            cause = f"processed logprobs under {large_k if settings.top_k else 'top_p without a top_k'}"
        raise CapacityError(
            f"shards need more than two exchanges for {cause}, and the sampler has extra_exchanges=False: "
            f"give a top_k from 1 to {Exchanges.candidates}"
        )


def _dry(params: SamplingParams, config: BackendConfig) -> Dry | None:
    window = _window("dry_window", params.dry_window, config)
    breakers = _bitset("dry_breaker_ids", params.dry_breaker_ids, config.vocab_size)
    if not (params.dry_multiplier and (multiplier := to_float32(params.dry_multiplier))):
        return None
    return Dry(multiplier, to_float32(params.dry_base), params.dry_allowed_length, window, breakers)


def _ngram_ban(params: SamplingParams, config: BackendConfig) -> NgramBan | None:
    window = _window("no_repeat_ngram_window", params.no_repeat_ngram_window, config)
    exempt = _bitset("no_repeat_ngram_exempt_ids", params.no_repeat_ngram_exempt_ids, config.vocab_size)
    return NgramBan(params.no_repeat_ngram_size, window, exempt) if params.no_repeat_ngram_size else None


def _window(field: str, window: int | None, config: BackendConfig) -> int:
    if window is None:
        return config.history_window
    _check_room(field, window, config.history_window, "tokens", "history_window")
    return window


def _thinking_budget(budget: int | None, config: BackendConfig) -> int | None:
    if budget is None:
        return None
    if config.thinking is None:
        raise InvalidParams(
            f"thinking_token_budget is {shorten(budget)}, but the sampler does not know where a thought "
            "starts: give the sampler thinking=ThinkingMarkers(start, end)"
        )
    return min(budget, _MAX_HISTORY)  # No thought gets that long.


def _bitset(field: str, ids: Sequence[int] | None, vocab_size: int) -> _Ids | None:
    if not ids:
        return None
    flags = _no_flags(vocab_size)
    flags[token_array(field, ids, vocab_size)] = True
    return _packed(flags)


def _no_flags(vocab_size: int) -> NDArray[np.bool_]:
    """One flag for each token, padded to whole 32-bit words."""
    return np.zeros(math.ceil(vocab_size / 32) * 32, dtype=np.bool_)


def _packed(flags: NDArray[np.bool_]) -> _Ids:
    return np.packbits(flags, bitorder="little").view("<i4")


def _check_length(prompt: object, output: object) -> None:
    length = token_count("prompt", prompt) + token_count("output", output)
    _check_room("the history", length, _MAX_HISTORY, "tokens")


def _ids(field: str, value: Any, vocab_size: int, placeholders: bool = False) -> _Ids:
    return token_array(field, value, vocab_size, placeholders) if len(value) else _NO_IDS


def _lies_on(device: object, tokens: object) -> bool:
    return isinstance(tokens, torch.Tensor) and tokens.device == device and tokens.dtype in _ID_DTYPES


def _sorted_biases(
    biases: Mapping[int, float], vocab_size: int
) -> tuple[NDArray[np.int32], NDArray[np.float32]]:
    ids = token_array("logit_bias", np.fromiter(biases, np.int64, len(biases)), vocab_size)
    with np.errstate(over="ignore", under="ignore"):  # Below float32's lowest, a bias is a ban.
        values = np.fromiter(biases.values(), np.float64, len(biases)).astype(np.float32)
    order = ids.argsort()
    return ids[order], values[order]


def _resolve_draw(params: SamplingParams, vocab_size: int) -> dict[str, Any]:
    temperature, top_p = to_float32(params.temperature), to_float32(params.top_p)
    if temperature < GREEDY_BELOW:
        return {"greedy": True, "temperature": 1.0, "top_k": 0, "top_p_cut": 1.0, "min_p": 0.0}
    top_k = 1 if top_p == 0 else params.top_k
    return {
        "greedy": top_k == 1,
        "temperature": temperature,
        "top_k": top_k if 0 < top_k < vocab_size else 0,
        "top_p_cut": 1.0 if top_p == 1 or top_k == 1 else to_float32(top_p * _TOP_P_MARGIN),
        "min_p": to_float32(params.min_p),
    }


def _allowed_tokens(params: SamplingParams, banned: list[int], vocab_size: int) -> NDArray[np.bool_] | None:
    """A flag for each token, or None if nothing is banned for good."""
    if params.allowed_token_ids is None and not banned:
        return None
    allowed = _no_flags(vocab_size)
    if params.allowed_token_ids is None:
        allowed[:vocab_size] = True
    else:
        allowed[token_array("allowed_token_ids", params.allowed_token_ids, vocab_size)] = True
    allowed[banned] = False
    return allowed


def _check_room(field: str, size: int, limit: int, unit: str, argument: str = "") -> None:
    if size > limit:
        advice = f"raise the sampler's {argument}" if argument else "that limit is fixed"
        raise CapacityError(f"{field} has {shorten(size)} {unit}, and there is room for {limit}: {advice}")
