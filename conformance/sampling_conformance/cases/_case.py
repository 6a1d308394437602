"""What a conformance case is, and what it is given to work with."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Literal

from sampling_core import Capabilities, DeviceInfo

from ..spec.shadow import ShadowedSampler, ShadowedSlotSampler
from ..spec.shadowed_calls import Shadow, ShadowedCalls

Profile = Literal["quick", "full"]

# Version 1 of the interface gave each of these a flag of its own. Later features are listed by name.
_FLAGGED_FEATURES = ("capture", "bitmask", "bad_words", "logprobs")


def offers(capabilities: Capabilities, feature: str) -> bool:
    """Whether a backend declares `feature`, be it by a flag or in `Capabilities.features`."""
    if feature in _FLAGGED_FEATURES:
        return bool(getattr(capabilities, feature))
    return feature in capabilities.features


@dataclass(frozen=True, kw_only=True)
class Needs:
    """What a case uses that a backend may lack. Such a backend must refuse it, and is spared the case."""

    features: tuple[str, ...] = ()
    """Names that `offers` takes. Each needs a line in runner/refusals.py, which tries it for a refusal."""
    logit_dtype: str | None = None
    conventions: str = "vllm"
    vocab_size: int = 1
    rows: int = 1


@dataclass
class Trial:
    """What a case is given for one run on one backend. The runner closes its samplers afterwards."""

    backend: str
    device: Any
    """An open device, which every sampler borrows."""
    device_info: DeviceInfo
    capabilities: Capabilities
    profile: Profile
    seed: int
    samplers: list[ShadowedCalls[Any]] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    """Lines for the report, such as p-values, or a program that shows a failure."""
    checks: int = 0
    """Comparisons that the case made without a shadowed sampler. A case with none of either kind fails."""

    def open(self, vocab_size: int, max_requests: int = 8, **options: Any) -> ShadowedSampler:
        """A sampler whose every output is compared with the specification."""
        return self.open_as(ShadowedSampler, vocab_size=vocab_size, max_requests=max_requests, **options)

    def open_slots(self, vocab_size: int, max_requests: int = 8, **options: Any) -> ShadowedSlotSampler:
        """The same for a `SlotSampler`."""
        return self.open_as(ShadowedSlotSampler, vocab_size=vocab_size, max_requests=max_requests, **options)

    def open_as(self, kind: type[Shadow], **options: Any) -> Shadow:
        shadow = kind(self.backend, device=self.device, **options)
        self.samplers.append(shadow)
        return shadow


@dataclass(frozen=True, kw_only=True)
class Case:
    """One test of a backend. Most are made by `CaseList.add`."""

    name: str
    clauses: tuple[str, ...]
    """The clauses of docs/semantics.md under which the report counts it."""
    run: Callable[[Trial], None]
    """Raises `Mismatch` if the backend is wrong. Any other exception fails the case too."""
    needs: Needs = Needs()
    profile: Profile = "quick"
    """`full` runs the quick cases too."""
    runs_on: Callable[[Any], bool] | None = None
    """Whether the case can run on an open device. Where it cannot, it is reported as unavailable."""
