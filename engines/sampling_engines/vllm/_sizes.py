"""The arguments of the library's sampler that decide which requests fit. Both kinds of process need them."""

import os
from typing import Any

from sampling_core import BackendConfig, InvalidParams, SamplingParams, ThinkingMarkers, check_request

from .._switch import refuse

WINDOW_VARIABLE = "SAMPLING_CORE_HISTORY_WINDOW"

# Every step makes room for this many alternatives a row, so vLLM's own code takes the rare longer lists.
_MOST_LOGPROBS = 128
# Every slot pays for its window, whether or not a request uses it, and contexts run to a million tokens.
_DEFAULT_WINDOW = 32768


def sampler_sizes(model_config: Any, vocab_size: int) -> dict[str, Any]:
    asked = model_config.max_logprobs
    return {
        "vocab_size": vocab_size,
        "max_logprobs": min(_MOST_LOGPROBS if asked == -1 else asked, _MOST_LOGPROBS, vocab_size),
        "history_window": min(_longest_window(), model_config.max_model_len),
    }


def thinking_markers(reasoning_config: Any, vocab_size: int) -> ThinkingMarkers | None:
    """None if the server has no markers, or has ones that the library does not take."""
    if reasoning_config is None:
        return None
    try:
        markers = ThinkingMarkers(
            reasoning_config.reasoning_start_token_ids,
            reasoning_config.natural_reasoning_end_token_ids,
            reasoning_config.reasoning_end_token_ids,
        )
        check_request(SamplingParams(), vocab_size=vocab_size, thinking=markers)
    except InvalidParams:
        return None
    return markers


def _longest_window() -> int:
    text, limit = os.environ.get(WINDOW_VARIABLE, "").strip(), BackendConfig.max_history_window
    if text and not (text.isdecimal() and 1 <= int(text) <= limit):
        refuse(f"{WINDOW_VARIABLE}={text!r}, which is no number of tokens from 1 to {limit}")
    return int(text or _DEFAULT_WINDOW)
