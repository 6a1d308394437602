"""Lets transformers' `generate` sample through any backend.

The loop stays transformers' own, with its caches and stopping criteria. One logits processor replaces
all others: it draws each token, and leaves the loop's argmax no other choice.
"""

import contextlib
import copy
import dataclasses
import inspect
import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from ._errors import BackendUnavailable, InvalidParams, SamplingError, Unsupported, invalid
from ._fields import refuse_unknown
from ._params import FIELD_NAMES, Request, SamplingParams, fixed_seed
from ._result import Status
from ._sampler import Sampler
from ._transformers_options import lacking, read_options

RowParams = SamplingParams | Mapping[str, Any]
# Most versions of `generate` keep these from a custom function, which would then ignore them in silence.
_WITHHELD = ("assistant_model", "synced_gpus", "streamer")


def custom_generate(
    model: Any,
    input_ids: torch.Tensor,
    logits_processor: Sequence[Any],
    stopping_criteria: Any,
    generation_config: Any,
    sampling_params: RowParams | Sequence[RowParams] | None = None,
    sampling_backend: str = "auto",
    **model_kwargs: Any,
) -> Any:
    """Pass this to `model.generate(..., custom_generate=custom_generate)`, with either argument of its own.

    `sampling_params` is one value, or a list with one for each prompt. A dict changes some of what the
    generation config says; a `SamplingParams` replaces it all. One seed for several rows gives them seed + i.
    """
    import transformers

    frame = inspect.currentframe()
    callers = frame.f_back.f_locals if frame and frame.f_back else {}
    withheld = {name: model_kwargs.pop(name, callers.get(name)) for name in _WITHHELD}
    for name in ("assistant_model", "synced_gpus"):
        if withheld[name]:
            raise lacking(name, "remove it")
    defaults = read_options(generation_config, logits_processor, input_ids.shape[1])
    params = _params_by_row(
        sampling_params, defaults, len(input_ids), generation_config.num_return_sequences or 1
    )
    mask = None if model.config.is_encoder_decoder else model_kwargs.get("attention_mask")
    prompts = list(input_ids)
    if mask is not None and mask.shape == input_ids.shape:
        prompts = [row[kept.bool()] for row, kept in zip(input_ids, mask, strict=True)]
    requests = [Request(row, *each) for row, each in enumerate(zip(params, prompts, strict=True))]
    greedy_config = copy.copy(generation_config)
    greedy_config.do_sample = False
    with contextlib.closing(_Drawer(sampling_backend, requests)) as drawer:
        return transformers.GenerationMixin._sample(
            model,
            input_ids,
            logits_processor=transformers.LogitsProcessorList([drawer]),
            stopping_criteria=stopping_criteria,
            generation_config=greedy_config,
            synced_gpus=False,
            streamer=withheld["streamer"],
            **model_kwargs,
        )


class _Drawer:
    def __init__(self, backend: str, requests: list[Request]) -> None:
        self._backend, self._requests = backend, requests
        self._sampler: Sampler | None = None

    def __call__(self, input_ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        if self._sampler is None:
            self._sampler = self._open(scores)
            self._sampler.prepare_step(self._requests)
        result = self._sampler.step(self._sampler.from_torch(scores))
        tokens, status = (self._sampler.to_torch(each) for each in (result.tokens, result.status))
        if empty := (status == Status.EMPTY).nonzero().flatten().tolist():
            raise SamplingError(f"row {empty[0]} has no token left to draw: every one is banned or NaN")
        return torch.full_like(scores, -math.inf).scatter_(1, tokens.to(scores.device).long()[:, None], 0.0)

    def close(self) -> None:
        if self._sampler is not None:
            self._sampler.close()

    def _open(self, scores: torch.Tensor) -> Sampler:
        options: dict[str, Any] = {
            "vocab_size": scores.shape[1],
            "max_requests": len(scores),
            "conventions": "transformers",
            "max_logprobs": 0,
            "max_biased_ids": max(len(request.params.logit_bias or ()) for request in self._requests),
        }
        try:
            return Sampler(self._backend, device=scores.device, **options)
        except BackendUnavailable:
            return Sampler(self._backend, **options)  # The model is elsewhere, so its logits are moved.


def _params_by_row(given: object, defaults: dict[str, Any], rows: int, copies: int) -> list[SamplingParams]:
    """`generate` has repeated each prompt `copies` times."""
    if given is None or isinstance(given, SamplingParams | Mapping):
        return _seeded(_read(given, defaults)).fork(rows)
    if not isinstance(given, Sequence) or isinstance(given, str):
        raise invalid("sampling_params", given, "a SamplingParams, a dict, or a list of them")
    if len(given) * copies != rows:
        raise InvalidParams(
            f"sampling_params has {len(given)} entries, but there are {rows // copies} prompts"
        )
    return [params for each in given for params in _seeded(_read(each, defaults)).fork(copies)]


def _read(given: object, defaults: dict[str, Any]) -> SamplingParams:
    if given is not None and not isinstance(given, SamplingParams | Mapping):
        raise invalid("an entry of sampling_params", given, "a SamplingParams, a dict or None")
    if isinstance(given, Mapping):
        # from_dict would pass over a key such as max_tokens, which nothing here could honour.
        refuse_unknown(given, FIELD_NAMES)
    params = (
        given
        if isinstance(given, SamplingParams)
        else SamplingParams.from_dict({**defaults, **(given or {})})
    )
    if params.logprobs is not None:
        raise Unsupported("logprobs have no place in generate's output: use output_logits=True")
    return params


def _seeded(params: SamplingParams) -> SamplingParams:
    """A missing seed comes from torch's generator, so that `transformers.set_seed` still repeats a run."""
    if fixed_seed(params) is not None:
        return params
    return dataclasses.replace(params, seed=int(torch.randint(2**62, (), device="cpu")))
