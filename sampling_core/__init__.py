"""Logits to tokens, with the same seeded tokens on any hardware and in any batch."""

from ._backend import INTERFACE_VERSION, Backend, Capabilities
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
from ._registry import BackendEntry, DeviceInfo, available_backends, hookimpl
from ._result import Status, StepResult
from ._sampler import Sampler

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
    "hookimpl",
]
