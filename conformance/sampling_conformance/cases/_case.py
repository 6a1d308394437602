"""What a conformance case is, and what it is given to work with."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Literal

from sampling_core import Capabilities, DeviceInfo

from ..spec.shadow import ShadowedSampler

Profile = Literal["quick", "full"]


@dataclass(frozen=True, kw_only=True)
class Needs:
    """What a case uses of the features that a backend may declare unsupported."""

    capture: bool = False
    bitmask: bool = False
    bad_words: bool = False
    logprobs: bool = False
    logit_dtype: str | None = None
    conventions: str = "vllm"
    vocab_size: int = 1
    rows: int = 1


@dataclass
class Trial:
    """One case meeting one backend. The runner closes its samplers and adds up their draws."""

    backend: str
    device: Any
    """An open device, which every sampler borrows."""
    device_info: DeviceInfo
    capabilities: Capabilities
    profile: Profile
    seed: int
    samplers: list[ShadowedSampler] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    """Lines for the report, such as a p-value or a reproducer."""
    checks: int = 0
    """Comparisons that the case made without a shadowed sampler. A case with none of either kind fails."""

    def open(self, vocab_size: int, max_requests: int = 8, **options: Any) -> ShadowedSampler:
        """A sampler whose every output is compared with the specification."""
        shadow = ShadowedSampler(
            self.backend, vocab_size=vocab_size, max_requests=max_requests, device=self.device, **options
        )
        self.samplers.append(shadow)
        return shadow


@dataclass(frozen=True, kw_only=True)
class Case:
    name: str
    clauses: tuple[str, ...]
    run: Callable[[Trial], None]
    """Raises an AssertionError, best a Mismatch, if the backend is wrong."""
    needs: Needs = Needs()
    profile: Profile = "quick"
    """`full` runs the quick cases too."""
    runs_on: Callable[[Any], bool] | None = None
    """Given the open device. Where it says no, the case is reported as unavailable."""
