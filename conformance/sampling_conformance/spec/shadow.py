"""The two samplers, with every output compared with the specification. `ShadowedCalls` has their calls."""

from collections.abc import Hashable, Iterable
from typing import Any

from sampling_core import Request, Sampler, SamplingParams, SlotSampler

from .shadowed_calls import ShadowedCalls


class ShadowedSampler(ShadowedCalls[Sampler]):
    """A `Sampler` with the specification beside it. A wrong output raises `Mismatch`."""

    _sampler_type = Sampler

    def prepare_step(self, requests: Iterable[Request | None]) -> None:
        batch = list(requests)
        self.sampler.prepare_step(batch)
        self._live.prepare_step(batch)

    def release(self, request_id: Hashable) -> None:
        self.sampler.release(request_id)
        self._live.release(request_id)

    def release_all(self) -> None:
        self.sampler.release_all()
        self._live.release_all()


class ShadowedSlotSampler(ShadowedCalls[SlotSampler]):
    """The same for a `SlotSampler`. Its calls take `rows` and `positions` by keyword."""

    _sampler_type = SlotSampler

    def admit(self, slot: int, params: SamplingParams, prompt: Any = (), output: Any = ()) -> None:
        """Tensors go to the device if the backend counts there."""
        if "device_counts" in self.sampler.capabilities.features:
            prompt, output = self._to_device(prompt), self._to_device(output)
        self.sampler.admit(slot, params, prompt, output)
        self._live.admit(Request(slot, params, prompt, output))

    def update(self, slot: int, params: SamplingParams) -> None:
        self.sampler.update(slot, params)
        self.requests[slot].params = params

    def prepare_step(self) -> None:
        self.sampler.prepare_step()
