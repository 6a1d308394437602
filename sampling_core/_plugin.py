"""How a package offers its backend to the registry."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal

import pluggy

if TYPE_CHECKING:
    from ._backend import Backend

ENTRY_POINT_GROUP = "sampling_core"

INTERFACE_VERSION = 2
"""It rises whenever `Backend` or the plan gains something. Backends for earlier versions keep working."""

hookimpl = pluggy.HookimplMarker(ENTRY_POINT_GROUP)


@dataclass(frozen=True)
class DeviceInfo:
    """What a backend would run on. `"auto"` takes only hardware."""

    name: str
    kind: Literal["hardware", "simulator", "interpreter", "mock"] = "hardware"


@dataclass(frozen=True, kw_only=True)
class BackendEntry:
    """How a plugin offers its backend. Building one should import nothing heavy."""

    name: str
    interface_version: int
    """The value of `INTERFACE_VERSION` that the backend was written for."""
    probe: Callable[[Any], DeviceInfo]
    """Given the caller's `device` or None: describe it, or raise `BackendUnavailable` with the remedy."""
    load: Callable[[], type[Backend[Any]]]
    priority: int = -1
    """`"auto"` tries the highest first: tt has 20, triton 10, torch_ref 0."""
