"""Lets transformers' `generate` sample through any backend.

The loop stays transformers' own, with its caches and stopping criteria. It is given one logits processor,
which draws each token and leaves the loop's argmax no other choice.
"""

import contextlib
import copy
import inspect
import sys
from collections.abc import Sequence
from typing import Any

import torch

from sampling_core import InvalidParams, ThinkingMarkers, Unsupported

from ._params import RowParams, read_rows
from ._plan import make_plan
from ._step import RowCriteria, SamplingProcessor

# The options that can make `generate` choose a loop other than the one that draws a token at a time.
_LOOP_OPTIONS = (
    "penalty_alpha",
    "prompt_lookup_num_tokens",
    "assistant_early_exit",
    "use_mtp",
    "dola_layers",
    "constraints",
    "force_words_ids",
)


def custom_generate(
    model: Any,
    input_ids: torch.Tensor,
    logits_processor: Sequence[Any],
    stopping_criteria: Any,
    generation_config: Any,
    sampling_params: RowParams | Sequence[RowParams] | None = None,
    sampling_backend: str = "auto",
    sampling_thinking: ThinkingMarkers | None = None,
    **model_kwargs: Any,
) -> Any:
    """Pass this to `model.generate(..., custom_generate=custom_generate)`, with any argument of its own.

    `sampling_params` is one value, or a list with one for each prompt. A dict changes some of what the
    generation config says; a `SamplingParams` replaces every option that it has a field for. One seed for
    several rows gives them seed + i. A `thinking_token_budget` needs `sampling_thinking`.
    """
    import transformers

    streamer, assistant, synced_gpus = _generate_arguments(
        model_kwargs, "streamer", "assistant_model", "synced_gpus"
    )
    try:
        _refuse_other_loops(model, generation_config, assistant)
        mask = None if model.config.is_encoder_decoder else model_kwargs.get("attention_mask")
        if mask is None or mask.shape != input_ids.shape:
            mask = torch.ones_like(input_ids)
        mask = mask.to(input_ids.device, torch.bool)
        rows = read_rows(
            sampling_params, generation_config, len(input_ids), stopping_criteria.max_length or sys.maxsize
        )
        if sampling_thinking is None and any(row.params.thinking_token_budget is not None for row in rows):
            raise InvalidParams("thinking_token_budget needs sampling_thinking=ThinkingMarkers(start, end)")
        plan = make_plan(model, logits_processor, generation_config, rows, mask)
        prompts = [row[kept] for row, kept in zip(input_ids, mask, strict=True)]

        config = copy.copy(generation_config)
        config.do_sample = False
        if config._pad_token_tensor is None and (stops := [each for row in rows for each in row.stop_ids]):
            # `generate` too pads with the first end token where the config names no padding.
            config._pad_token_tensor = input_ids.new_tensor(stops[0])
        sampling = SamplingProcessor(sampling_backend, plan, prompts, sampling_thinking)
        with contextlib.closing(sampling):
            return transformers.GenerationMixin._sample(
                model,
                input_ids,
                logits_processor=transformers.LogitsProcessorList([sampling]),
                stopping_criteria=RowCriteria(stopping_criteria, rows, sampling),
                generation_config=config,
                # This turns on an unset synced_gpus if the model is sharded among ranks.
                **model._extract_generation_mode_kwargs(None, {}, synced_gpus, None, streamer),
                **model_kwargs,
            )
    except BaseException:
        # A thread that reads the streamer would otherwise wait for ever.
        if streamer is not None:
            streamer.end()
        raise


def _generate_arguments(model_kwargs: dict[str, Any], *names: str) -> list[Any]:
    """The values of these arguments of `generate`, which it does not pass on to a custom function.

    They are taken out of `model_kwargs` if a wrapper put them there. Otherwise they are read from the stack
    frame of `generate`, however far up that is.
    """
    import transformers

    code = inspect.unwrap(transformers.GenerationMixin.generate).__code__
    frame = inspect.currentframe()
    while frame is not None and frame.f_code is not code:
        frame = frame.f_back
    arguments = {} if frame is None else frame.f_locals
    passed = {name: model_kwargs.pop(name, None) for name in names}
    return [arguments.get(name) if value is None else value for name, value in passed.items()]


def _refuse_other_loops(model: Any, config: Any, assistant: Any) -> None:
    import transformers

    if type(model)._sample is not transformers.GenerationMixin._sample:
        raise Unsupported(f"{type(model).__name__} has a loop of its own, which custom_generate cannot run")
    mode = config.get_generation_mode(assistant).value
    if mode not in ("greedy_search", "sample"):
        causes = [name for name in _LOOP_OPTIONS if getattr(config, name, None) not in (None, False)]
        causes += ["num_beams"] * ((config.num_beams or 1) > 1)
        causes += ["assistant_model"] * (assistant is not None)
        raise Unsupported(f"sampling-core's custom_generate lacks {mode}: turn off {', '.join(causes)}")
