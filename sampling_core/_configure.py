"""Checks a sampler's constructor arguments, alone and against what its backend offers."""

from collections.abc import Mapping
from typing import Any

from . import _checks
from ._backend import Capabilities
from ._errors import CapacityError, InvalidParams, Unsupported, invalid
from ._plan import PRESETS, BackendConfig

MAX_VOCAB_SIZE = 2**20


def configure(
    *,
    vocab_size: int,
    max_requests: int,
    device: object,
    conventions: str,
    logprobs_mode: str,
    max_logprobs: int,
    max_biased_ids: int,
    shard_width: int | None,
    backend_options: Mapping[str, Any] | None,
) -> BackendConfig:
    vocab_size = _checks.integer("vocab_size", vocab_size, 1)
    if vocab_size > MAX_VOCAB_SIZE:
        raise CapacityError(f"vocab_size is {vocab_size}, and the limit is {MAX_VOCAB_SIZE}")
    max_requests = _checks.integer("max_requests", max_requests, 1, 2**30 - 1)
    if backend_options is not None and not isinstance(backend_options, Mapping):
        raise invalid("backend_options", backend_options, "a mapping")
    mode = _checks.choice("logprobs_mode", logprobs_mode, ["raw", "processed"])
    return BackendConfig(
        vocab_size=vocab_size,
        max_requests=max_requests,
        # A row costs four bytes, so there is ample room for idle ones between the requests.
        max_rows=max(2 * max_requests, 1024),
        max_logprobs=_checks.integer("max_logprobs", max_logprobs, 0, MAX_VOCAB_SIZE),
        max_biased_ids=min(_checks.integer("max_biased_ids", max_biased_ids, 0), vocab_size),
        conventions=PRESETS[_checks.choice("conventions", conventions, PRESETS)],
        processed_logprobs=mode == "processed",
        device=device,
        shard_width=None if shard_width is None else _checks.integer("shard_width", shard_width, 1),
        options=dict(backend_options or {}),
    )


def check_offered(config: BackendConfig, offered: Capabilities, backend_name: str) -> None:
    backend = f"backend {backend_name!r}"
    if offered.max_vocab_size is not None and config.vocab_size > offered.max_vocab_size:
        raise Unsupported(
            f"{backend} supports a vocab_size of at most {offered.max_vocab_size}, got {config.vocab_size}"
        )
    preset = next(name for name, switches in PRESETS.items() if switches == config.conventions)
    if preset not in offered.conventions:
        raise Unsupported(
            f"{backend} does not support conventions={preset!r}, only {', '.join(offered.conventions)}"
        )
    if config.shard_width is not None and not offered.shards:
        raise Unsupported(f"{backend} does not support shard_width without a process_group")
    for option in config.options:
        if option not in offered.options:
            known = ", ".join(offered.options) or "none"
            raise InvalidParams(f"backend_options has {option!r}, which {backend} lacks; it takes: {known}")
