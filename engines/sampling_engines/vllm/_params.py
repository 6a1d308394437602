"""Translates a request's parameters, and keeps from the worker those that it could not hold."""

import copy
import dataclasses
import functools
import operator
from collections.abc import Iterator
from typing import Any

from vllm.exceptions import VLLMValidationError

from sampling_core import SamplingParams

from ._extra_args import asks_for_stages, stage_fields

_NUMBERS = (
    *("temperature", "top_k", "top_p", "min_p"),
    *("repetition_penalty", "frequency_penalty", "presence_penalty", "thinking_token_budget"),
)
_numbers_of = operator.attrgetter(*_NUMBERS)


def translate(params: Any, context_length: int) -> SamplingParams:
    """`params` are vLLM's. The seed is left out, so that most requests get parameters that exist already."""
    # Named ids take the place of the top-n list, and are scored apart from the step.
    numbers, logprobs = _numbers_of(params), 0 if params.logprob_token_ids else params.logprobs
    stop_ids = params.all_stop_token_ids if params.min_tokens else None
    stages = stage_fields(params, context_length) if params.extra_args and asks_for_stages(params) else {}
    if not (
        params.logit_bias or params.allowed_token_ids or params.bad_words_token_ids or stop_ids or stages
    ):
        return _without_lists(numbers, logprobs)
    return dataclasses.replace(
        _without_lists(numbers, logprobs),
        logit_bias=params.logit_bias or None,
        allowed_token_ids=params.allowed_token_ids or None,
        bad_words=params.bad_words_token_ids or None,
        min_tokens=params.min_tokens if stop_ids else 0,
        stop_token_ids=list(stop_ids) if stop_ids else None,
        **stages,
    )


@functools.lru_cache(maxsize=256)
def _without_lists(numbers: tuple[Any, ...], logprobs: int | None) -> SamplingParams:
    return SamplingParams(**dict(zip(_NUMBERS, numbers, strict=True)), logprobs=logprobs)


def context_of(params: Any, prompt_length: int, max_model_len: int) -> int:
    """The most tokens that a request's prompt and output can come to."""
    return min(prompt_length + int(params.max_tokens or max_model_len), max_model_len)


def what_only_stock_does(params: Any, mode: str, speculates: bool, watermarks: bool = True) -> str | None:
    """The name of a parameter of the request that only vLLM's own sampler has, if there is one."""
    if watermarks and params.watermarking:
        return "watermarking"
    if params.trace_decode_token_ids is not None:
        return "trace_decode_token_ids"
    if params.logprobs == -1:
        return "logprobs=-1"
    if mode.endswith("_logits") and params.num_logprobs is not None:
        return f"logprobs in the mode {mode}"
    if params.logprob_token_ids and speculates and mode == "processed_logprobs":
        return "processed logprob_token_ids under speculation"
    return None


def with_signed_seed(params: Any) -> Any:
    """vLLM stores seeds as int64, yet adds to them for `n`. The noise reads only their low 64 bits."""
    if params.seed is None or -(2**63) <= params.seed < 2**63:
        return params
    params = copy.copy(params)
    params.seed = (params.seed + 2**63) % 2**64 - 2**63
    return params


def refuse_past_worker_limits(params: Any, *_: object) -> None:
    """vLLM checks these sizes only in the worker, where an error ends the engine."""
    for field, size, limit in _oversized(params):
        raise VLLMValidationError(f"{field} has {size} ids, and the limit is {limit}", parameter=field)


def without_oversized_lists(params: Any) -> tuple[Any, list[str]]:
    """The worker's last resort, for a front end that let such a request through. Names what it left out."""
    fields = [field for field, _, _ in _oversized(params)]
    params = copy.copy(params) if fields else params
    for field in fields:
        if field == "stop_token_ids":
            params.min_tokens = 0  # The scheduler still stops at them; only their ban is lost.
        else:
            setattr(params, field, None)
    return params, fields


def _oversized(params: Any) -> Iterator[tuple[str, int, int]]:
    # A worker on the CPU patches vLLM before it imports this module, so it must not be loaded any sooner.
    from vllm.v1.worker.gpu.sample import logit_bias

    stop_ids = params.all_stop_token_ids if params.min_tokens else None
    for field, ids, limit in (
        ("allowed_token_ids", params.allowed_token_ids, logit_bias.MAX_NUM_ALLOWED_TOKEN_IDS),
        ("logit_bias", params.logit_bias, logit_bias.MAX_NUM_LOGIT_BIAS_TOKENS),
        ("stop_token_ids", stop_ids, logit_bias.MAX_NUM_STOP_TOKEN_IDS),
    ):
        if ids and len(ids) > limit:
            yield field, len(ids), limit
