"""The results of a case and of a backend, and whether a run passes. Their fields are the JSON report's."""

from collections import Counter
from dataclasses import dataclass, field
from typing import Literal

from sampling_core import Capabilities, DeviceInfo

Outcome = Literal["passed", "failed", "unsupported", "unavailable"]
OUTCOMES: tuple[Outcome, ...] = ("failed", "passed", "unsupported", "unavailable")


@dataclass(kw_only=True)
class CaseResult:
    name: str
    clauses: tuple[str, ...]
    outcome: Outcome
    message: str = ""
    notes: list[str] = field(default_factory=list)
    command: str = ""
    """The command that runs a failed case again, alone."""
    script: str = ""
    """Python that shows a failure on one row."""
    output: str = ""
    """What the worker process printed during a failed case."""
    steps: int = 0
    draws_compared: int = 0
    draws_excused: int = 0
    seconds: float = 0.0


@dataclass(kw_only=True)
class BackendResult:
    backend: str
    required: bool
    """Whether it was asked for by name, so that being unavailable fails the run."""
    device: DeviceInfo | None = None
    capabilities: Capabilities | None = None
    unavailable: str = ""
    """Why it cannot run here, if it cannot."""
    faults: list[str] = field(default_factory=list)
    """Failures outside any case: a worker process that did not start, or did not end well."""
    cases: list[CaseResult] = field(default_factory=list)

    @property
    def counts(self) -> Counter[Outcome]:
        return Counter(case.outcome for case in self.cases)

    @property
    def totals(self) -> dict[str, int]:
        names = "steps", "draws_compared", "draws_excused"
        return {name: sum(getattr(case, name) for case in self.cases) for name in names}


def objections(results: list[BackendResult]) -> list[str]:
    """The reasons why a run does not pass. It passes if there are none."""
    found = []
    for result in results:
        if result.counts["failed"] or result.faults:
            found.append(f"{result.backend} failed")
        elif result.required and result.unavailable:
            found.append(f"{result.backend} is unavailable")
        elif result.required and not result.counts["passed"]:
            found.append(f"no case ran on {result.backend}")
    if not found and not any(result.counts["passed"] for result in results):
        found.append("no case ran")
    return found
