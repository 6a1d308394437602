"""The specification as code, and the suite that holds backends to it. docs/conformance.md is the guide."""

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from .runner.pytest_entry import BackendTests
    from .runner.suite_run import SuiteRun
    from .spec.judge import Judge
    from .spec.mismatch import Mismatch
    from .spec.shadow import ShadowedSampler, ShadowedSlotSampler
    from .spec.twin import Row
else:
    _MODULES = {
        "BackendTests": ".runner.pytest_entry",
        "Judge": ".spec.judge",
        "Mismatch": ".spec.mismatch",
        "Row": ".spec.twin",
        "ShadowedSampler": ".spec.shadow",
        "ShadowedSlotSampler": ".spec.shadow",
        "SuiteRun": ".runner.suite_run",
    }

    # Names load on first use, so that a program which only shadows a sampler does not load the runner.
    def __getattr__(name: str) -> object:
        if name not in _MODULES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(importlib.import_module(_MODULES[name], __name__), name)

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})


__all__ = ["BackendTests", "Judge", "Mismatch", "Row", "ShadowedSampler", "ShadowedSlotSampler", "SuiteRun"]
