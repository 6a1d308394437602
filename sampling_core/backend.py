"""All that a vendor needs to write a backend. Clause numbers refer to docs/semantics.md.

The interface only grows. No signature changes, a new method of `Backend` has a default, and whatever an older
backend could not do is a named feature, which the sampler refuses unless `Capabilities.features` lists it.
"""

from ._backend import Backend, Capabilities, RowSelection
from ._drafts import DraftProbs, Drafts
from ._errors import BackendUnavailable, CapacityError, InvalidParams, StepOrderError, Unsupported
from ._exchanges import Exchanges
from ._plan import (
    CONVENTIONS,
    BackendConfig,
    Conventions,
    Dry,
    History,
    NgramBan,
    Settings,
    StepPlan,
    TokenHistory,
)
from ._plugin import INTERFACE_VERSION, BackendEntry, DeviceInfo, hookimpl
from ._profiling import phase
from ._result import ScoreResult, Status, StepResult
from ._row_params import RowParams
from ._sampler import backend_of
from ._shard import Shard
from ._thinking import ThinkingMarkers

__all__ = [
    "CONVENTIONS",
    "INTERFACE_VERSION",
    "Backend",
    "BackendConfig",
    "BackendEntry",
    "BackendUnavailable",
    "Capabilities",
    "CapacityError",
    "Conventions",
    "DeviceInfo",
    "DraftProbs",
    "Drafts",
    "Dry",
    "Exchanges",
    "History",
    "InvalidParams",
    "NgramBan",
    "RowParams",
    "RowSelection",
    "ScoreResult",
    "Settings",
    "Shard",
    "Status",
    "StepOrderError",
    "StepPlan",
    "StepResult",
    "ThinkingMarkers",
    "TokenHistory",
    "Unsupported",
    "backend_of",
    "hookimpl",
    "phase",
]
