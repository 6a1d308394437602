"""Logits to tokens, with the same seeded tokens on any hardware and in any batch."""

import importlib
from typing import TYPE_CHECKING

__version__ = "0.2.0"

if TYPE_CHECKING:
    from sampling_engines.transformers import custom_generate

    from ._backend import Backend, Capabilities
    from ._configure import check_request
    from ._drafts import DraftProbs
    from ._errors import (
        BackendUnavailable,
        CapacityError,
        InvalidParams,
        SamplingError,
        StepOrderError,
        Unsupported,
    )
    from ._params import Request, SamplingParams
    from ._plan import BackendConfig, Conventions, History, Settings, StepPlan
    from ._plugin import INTERFACE_VERSION, BackendEntry, DeviceInfo, hookimpl
    from ._registry import available_backends, probe_backend, registered_backends
    from ._requests.options import REQUEST_BODY_KEYS
    from ._result import ScoreResult, Status, StepResult
    from ._sampler import Sampler
    from ._slot_sampler import SlotSampler
    from ._thinking import ThinkingMarkers
else:
    # Names load on first use: torch takes seconds, and the command must be ready for Ctrl-C before that.
    # The light modules come first. The last is an adapter, which the library itself never needs.
    _HOMES = (
        *("._errors", "._plugin", "._plan", "._drafts", "._params", "._requests.options", "._result"),
        *(
            "._backend",
            "._configure",
            "._registry",
            "._slot_sampler",
            "._sampler",
            "sampling_engines.transformers",
        ),
    )

    def __getattr__(name: str) -> object:
        if name in __all__:
            for home in _HOMES:
                members = vars(importlib.import_module(home, __name__))
                if name in members:
                    return globals().setdefault(name, members[name])
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})


__all__ = [
    "INTERFACE_VERSION",
    "REQUEST_BODY_KEYS",
    "Backend",
    "BackendConfig",
    "BackendEntry",
    "BackendUnavailable",
    "Capabilities",
    "CapacityError",
    "Conventions",
    "DeviceInfo",
    "DraftProbs",
    "History",
    "InvalidParams",
    "Request",
    "Sampler",
    "SamplingError",
    "SamplingParams",
    "ScoreResult",
    "Settings",
    "SlotSampler",
    "Status",
    "StepOrderError",
    "StepPlan",
    "StepResult",
    "ThinkingMarkers",
    "Unsupported",
    "available_backends",
    "check_request",
    "custom_generate",
    "hookimpl",
    "probe_backend",
    "registered_backends",
]
