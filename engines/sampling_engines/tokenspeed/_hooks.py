"""The places where the plugin enters TokenSpeed."""

import functools
from typing import Any

from tokenspeed.runtime.sampling import registry
from tokenspeed.runtime.sampling.sampling_params import SamplingParams

from sampling_core import SamplingError, check_request

from .._wrapping import run_after_if_loaded
from ._backend import CoreSamplingBackend
from ._params import translate
from ._warm_up import warm_up

_NAME = "sampling_core"


def install_hooks() -> None:
    registry.register_backend(_NAME, CoreSamplingBackend)
    # The command line takes only the built-in names, and fills in a default before any plugin is loaded.
    registry._resolve_backend_name = _choose_ours
    stock_verify = SamplingParams.verify

    # A request that failed at admission would end the engine. Refused here, it gets an error of its own.
    @functools.wraps(stock_verify)
    def verify(params: Any, vocab_size: int) -> None:
        stock_verify(params, vocab_size)
        if params.thinking_budget not in (None, -1):
            raise ValueError(
                "thinking_budget cannot be applied: TokenSpeed tells a sampler neither a request's prompt "
                "nor the tokens that open and close a thought. Remove it."
            )
        try:
            check_request(translate(params), vocab_size=vocab_size)
        except SamplingError as error:
            raise ValueError(str(error)) from None

    SamplingParams.verify = verify


def _choose_ours(server_args: Any) -> str:
    """A worker asks this just before it builds its executor, which it tunes once before any request."""
    run_after_if_loaded("tokenspeed.runtime.execution.model_executor", "ModelExecutor", "autotune", warm_up)
    return _NAME
