"""What both samplers offer alike: their device, and the calls that need no request."""

from __future__ import annotations

from typing import Any, TypeVar

import torch

from ._backend import Capabilities
from ._errors import InvalidParams
from ._open_backend import OpenBackend
from ._plugin import DeviceInfo
from ._profiling import phase
from ._requests import checks
from ._requests.encode import GREEDY_BELOW
from ._result import ScoreResult, StepResult
from ._row_params import RowParams
from ._tensors import TensorChecks

Result = TypeVar("Result", StepResult[Any], ScoreResult[Any])
AnySampler = TypeVar("AnySampler", bound="SamplerBase")


class SamplerBase:
    def __init__(self, opened: OpenBackend) -> None:
        self._open, self._backend, self._offer = opened, opened.backend, opened.offer
        self._config, self._hand_on = opened.backend.config, opened.logits.hand_on
        self._check = TensorChecks(self._offer, self._config, opened.logits.describe)

    @property
    def backend_name(self) -> str:
        """The backend in use; never "auto"."""
        return self._open.name

    @property
    def device(self) -> Any:
        """The torch device or ttnn mesh that tensors must be on."""
        return self._backend.device

    @property
    def device_info(self) -> DeviceInfo:
        """The device's name, and whether it is real hardware."""
        return self._open.device_info

    @property
    def capabilities(self) -> Capabilities:
        """What the backend offers."""
        return self._backend.capabilities

    def score(
        self, logits: Any, tokens: Any, temperature: Any = 1.0, bitmask: Any = None, top: int = 0
    ) -> ScoreResult[Any]:
        """The logprobs and ranks of `tokens`, `[rows]` or `[rows, m]`, in any logits (6.5).

        It needs no request and changes nothing. `temperature` is a number, or float32 `[rows]`.
        """
        self._open.require_whole()
        self._offer.require_feature("score", "score")
        leading = self._check.logits("logits", logits)
        self._check.scored_tokens(tokens, leading[0])
        self._check.bitmask(bitmask, leading)
        temperature = self._check.temperature("temperature", temperature, leading[0])
        if isinstance(temperature, float) and temperature < GREEDY_BELOW:
            temperature = 1.0
        top = checks.integer("top", top, 0, self._config.max_vocab_size)
        with phase("score"):
            return self._bound(self._backend.score(self._hand_on(logits), tokens, temperature, bitmask, top))

    def draw(
        self,
        logits: Any,
        seeds: Any,
        positions: Any,
        temperature: Any = None,
        top_k: Any = None,
        top_p: Any = None,
        min_p: Any = None,
        bitmask: Any = None,
    ) -> StepResult[Any]:
        """Draw a token from each row, with parameters that are tensors of one value a row (4.6).

        It needs no request and changes nothing. A row with a value that `SamplingParams` would refuse has
        the status `INVALID`.
        """
        self._open.require_whole()
        self._offer.require_feature("draw", "draw")
        leading = self._check.logits("logits", logits)
        params = RowParams(seeds, positions, temperature, top_k, top_p, min_p)
        self._check.row_params(params, leading[0])
        self._check.bitmask(bitmask, leading)
        with phase("draw"):
            return self._bound(self._backend.draw(self._hand_on(logits), params, bitmask))

    def from_torch(self, tensor: torch.Tensor) -> Any:
        """Logits, a bitmask or token ids in the backend's own layout, on its device."""
        self._open.require_open()
        if not isinstance(tensor, torch.Tensor):
            raise InvalidParams(f"from_torch takes a torch.Tensor, got {type(tensor).__name__}")
        return self._backend.from_torch(tensor)

    def to_torch(self, tensor: Any) -> torch.Tensor:
        """One of the backend's tensors as a torch tensor, which may be on the device still."""
        self._open.require_open()
        return self._backend.to_torch(tensor)

    def close(self) -> None:
        """Free the device's memory. Closing again is harmless; any other call is then refused."""
        self._open.close()

    def __enter__(self: AnySampler) -> AnySampler:
        self._open.require_open()
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _bound(self, result: Result) -> Result:
        # A result of torch tensors needs no tie to its backend, whose state a pickle would drag along.
        if self._open.converts_tensors:
            result._to_torch = self._backend.to_torch
        return result
