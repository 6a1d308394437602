"""Named ranges for torch's profiler."""

import contextlib
from typing import Any

import torch

_UNRECORDED = contextlib.nullcontext()


def phase(name: str) -> contextlib.AbstractContextManager[Any]:
    """A context that torch's profiler shows as `sampling_core::name`."""
    # Opening a range costs microseconds even while no profiler runs.
    if torch.autograd._profiler_enabled():  # type: ignore[attr-defined]
        return torch.profiler.record_function(f"sampling_core::{name}")
    return _UNRECORDED
