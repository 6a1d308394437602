"""Logits to tokens, with the same seeded tokens on any hardware and in any batch."""

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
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
    from ._registry import available_backends
    from ._result import Status, StepResult
    from ._sampler import Sampler
    from ._transformers import custom_generate
    from .backend import Backend, Capabilities
else:
    # Names load on first use: torch takes seconds, and the command must be ready for Ctrl-C before that.
    def __getattr__(name: str) -> object:
        if name in __all__:
            for home in (
                "_errors",
                "_params",
                "_plan",
                "_result",
                "_plugin",
                "backend",
                "_registry",
                "_sampler",
                "_transformers",
            ):
                members = vars(importlib.import_module(f"{__name__}.{home}"))
                if name in members:
                    return globals().setdefault(name, members[name])
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})


__all__ = [
    "INTERFACE_VERSION",
    "Backend",
    "BackendConfig",
    "BackendEntry",
    "BackendUnavailable",
    "Capabilities",
    "CapacityError",
    "Conventions",
    "DeviceInfo",
    "History",
    "InvalidParams",
    "Request",
    "Sampler",
    "SamplingError",
    "SamplingParams",
    "Settings",
    "Status",
    "StepOrderError",
    "StepPlan",
    "StepResult",
    "Unsupported",
    "available_backends",
    "custom_generate",
    "hookimpl",
]
