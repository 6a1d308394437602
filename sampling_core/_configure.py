"""Checks a sampler's sizes, and a request against them. Neither needs a device."""

from collections.abc import Mapping
from typing import Any

from ._errors import CapacityError, InvalidParams, invalid
from ._params import SamplingParams, require_params
from ._plan import CONVENTIONS, BackendConfig
from ._requests import checks
from ._requests.checks import TokenIds
from ._requests.encode import encode_settings, engine_history
from ._thinking import ThinkingMarkers

_NOT_IN_CONFIG = ("backend", "salt_duplicate_seeds", "process_group")


def configure(
    *,
    vocab_size: int,
    max_requests: int = 256,
    device: object = None,
    conventions: str = "vllm",
    logprobs_mode: str = "raw",
    max_logprobs: int = 20,
    max_biased_ids: int = 1024,
    min_tokens_yields: bool = False,
    history_window: int = 2048,
    thinking: ThinkingMarkers | None = None,
    shard_width: int | None = None,
    extra_exchanges: bool = True,
    backend_options: Mapping[str, Any] | None = None,
) -> BackendConfig:
    vocab_size = checks.integer("vocab_size", vocab_size, 1)
    if vocab_size > BackendConfig.max_vocab_size:
        raise CapacityError(f"vocab_size is {vocab_size}, and the limit is {BackendConfig.max_vocab_size}")
    max_requests = checks.integer("max_requests", max_requests, 1, 2**30 - 1)
    if backend_options is not None and not isinstance(backend_options, Mapping):
        raise invalid("backend_options", backend_options, "a mapping")
    mode = checks.choice("logprobs_mode", logprobs_mode, ["raw", "processed"])
    return BackendConfig(
        vocab_size=vocab_size,
        max_requests=max_requests,
        # A row costs four bytes, so there is ample room for idle ones between the requests.
        max_rows=max(2 * max_requests, 1024),
        max_logprobs=checks.integer("max_logprobs", max_logprobs, 0, BackendConfig.max_vocab_size),
        max_biased_ids=min(checks.integer("max_biased_ids", max_biased_ids, 0), vocab_size),
        conventions=CONVENTIONS[checks.choice("conventions", conventions, CONVENTIONS)],
        processed_logprobs=mode == "processed",
        device=device,
        shard_width=None if shard_width is None else checks.integer("shard_width", shard_width, 1),
        options=dict(backend_options or {}),
        min_tokens_yields=checks.switch("min_tokens_yields", min_tokens_yields),
        extra_exchanges=checks.switch("extra_exchanges", extra_exchanges),
        history_window=checks.integer("history_window", history_window, 1, BackendConfig.max_history_window),
        thinking=None if thinking is None else _checked_markers(thinking, vocab_size),
    )


def _checked_markers(thinking: object, vocab_size: int) -> ThinkingMarkers:
    if not isinstance(thinking, ThinkingMarkers):
        raise invalid("thinking", thinking, "a ThinkingMarkers(start, end)")
    for name, marker in vars(thinking).items():
        checks.token_array(f"thinking.{name}", marker, vocab_size)
    return thinking


def check_request(
    params: SamplingParams, *, vocab_size: int, prompt: TokenIds = (), output: TokenIds = (), **sizes: Any
) -> None:
    """Raise what `SlotSampler.admit` would, without a device: for the process that takes the requests.

    `sizes` are the sampler's own arguments, of which `max_logprobs`, `max_biased_ids`, `history_window`,
    `thinking` and `extra_exchanges` matter. What one backend lacks is not known here.
    """
    sizes = {name: value for name, value in sizes.items() if name not in _NOT_IN_CONFIG}
    if unknown := sizes.keys() - configure.__annotations__.keys():
        raise InvalidParams(f"check_request takes a sampler's arguments, and {min(unknown)!r} is none")
    config = configure(vocab_size=vocab_size, **sizes)
    engine_history(prompt, output, config.vocab_size, None)
    encode_settings(require_params(params), config)
