"""TokenSpeed's parameters as the library's."""

from typing import Any

from sampling_core import SamplingParams

_SHARED_FIELDS = (
    *("temperature", "top_k", "top_p", "min_p"),
    *("repetition_penalty", "frequency_penalty", "presence_penalty"),
)


def translate(params: Any) -> SamplingParams:
    """All but the seed, so that requests which differ in that alone are encoded once."""
    shared = {name: getattr(params, name) for name in _SHARED_FIELDS}
    return SamplingParams(**shared, logit_bias=params.logit_bias or None)


def seed_of(params: Any) -> int:
    """TokenSpeed has given every request one. To it, -1 is a seed like any other."""
    return int(params.seed) % 2**64
