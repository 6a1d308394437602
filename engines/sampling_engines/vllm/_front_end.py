"""Refuses a request whose DRY or n-gram ban would be lost, while an error can still reach its client."""

from typing import Any

from vllm.exceptions import VLLMValidationError

from sampling_core import SamplingError, Unsupported, check_request

from ._extra_args import asks_for_stages, tokenize_breakers
from ._params import context_of, translate, what_only_stock_does
from ._sizes import WINDOW_VARIABLE, sampler_sizes, thinking_markers


def check_stages(processor: Any, request: Any) -> None:
    """`processor` is vLLM's `InputProcessor`, and `request` has its own copy of the parameters."""
    params = request.sampling_params
    if params is None or not asks_for_stages(params):
        return
    config, model = processor.vllm_config, processor.model_config
    vocab_size, context_length = model.get_vocab_size(), model.max_model_len
    if request.prompt_token_ids and not request.resumable:  # The prompt of a resumable one goes on growing.
        context_length = context_of(params, len(request.prompt_token_ids), context_length)
    markers = thinking_markers(config.reasoning_config, vocab_size)
    try:
        if cause := what_only_stock_does(params, model.logprobs_mode, config.speculative_config is not None):
            raise Unsupported(f"{cause} needs vLLM's own sampler, which has neither DRY nor n-gram bans")
        tokenize_breakers(params, processor.tokenizer, vocab_size, context_length)
        check_request(translate(params, context_length), thinking=markers, **sampler_sizes(model, vocab_size))
    except SamplingError as error:
        advice = f"give a shorter window, lower max_tokens, or raise the server's {WINDOW_VARIABLE}"
        message = str(error).replace("raise the sampler's history_window", advice)
        raise VLLMValidationError(message, parameter="vllm_xargs") from None
