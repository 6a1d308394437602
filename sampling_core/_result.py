"""What a step gives back."""

from __future__ import annotations

import enum
from collections.abc import Callable
from dataclasses import dataclass, fields
from typing import Any, Generic, TypeVar

import torch

T = TypeVar("T")

_HOST_DTYPES = {
    **dict.fromkeys(["tokens", "top_ids"], torch.int64),
    **dict.fromkeys(["logprobs", "top_logprobs", "entropy"], torch.float32),
}


class Status(enum.IntEnum):
    """What became of a row (specification, section 5)."""

    OK = 0
    NAN = 1
    """The row held a NaN; the token is drawn from the rest."""
    EMPTY = 2
    """Nothing was left to draw: token 0, and no history changes."""
    IDLE = 3
    """The row has no request: token 0."""
    INVALID = 4
    """A row of `draw` has a parameter that section 1 refuses: token 0."""
    OVERFLOW = 5
    """The row has more candidates than shards can exchange: token 0, and no history changes."""


class _DeviceTensors:
    """What the results share: they can copy their backend's tensors to the host."""

    def __post_init__(self) -> None:
        # Not a field, so that dataclasses.asdict and fields give the tensors alone.
        self._to_torch: Callable[[Any], torch.Tensor] = torch.as_tensor

    def _on_host(self, *names: str) -> dict[str, Any]:
        present = {name: tensor for name in names if (tensor := getattr(self, name)) is not None}
        return {
            name: self._to_torch(tensor).detach().to("cpu", _HOST_DTYPES.get(name, torch.int32), copy=True)
            for name, tensor in present.items()
        }


@dataclass(kw_only=True, eq=False)
class StepResult(_DeviceTensors, Generic[T]):
    """One entry per row of the logits, in the backend's tensors on its device.

    From `verify` and `verify_packed` there is one per request, and all but `status` and `lengths` have a
    second axis for the places in its run.
    """

    tokens: T
    status: T
    logprobs: T
    """The chosen token's; -inf where the row did not ask."""
    ranks: T
    """The chosen token's place, from 1; 0 where the row did not ask."""
    top_ids: T
    """`[rows, max_logprobs]`; unused places hold -1."""
    top_logprobs: T
    """`[rows, max_logprobs]`; unused places hold -inf."""
    lengths: T | None = None
    """From `verify` and `verify_packed` only: how many tokens each request emitted."""
    reached: T | None = None
    """From `verify_packed` only: the row of logits that each emitted token was drawn from, and else -1."""

    def cpu(self) -> StepResult[torch.Tensor]:
        """A copy on the host, which waits for the device. Ids are int64, other integers int32."""
        return StepResult(**self._on_host(*(field.name for field in fields(StepResult))))


@dataclass(kw_only=True, eq=False)
class ScoreResult(_DeviceTensors, Generic[T]):
    """What `score` gives (6.5), in the backend's tensors on its device."""

    logprobs: T
    """Shaped as the tokens; -inf for one of probability 0, or outside the vocabulary."""
    ranks: T
    """Shaped as the tokens, from 1; 0 for one of probability 0, or outside the vocabulary."""
    top_ids: T
    """`[rows, top]`; unused places hold -1."""
    top_logprobs: T
    """`[rows, top]`; unused places hold -inf."""
    entropy: T
    """`[rows]`, in nats; 0 for an `EMPTY` row."""
    status: T

    def cpu(self) -> ScoreResult[torch.Tensor]:
        """A copy on the host, which waits for the device. Ids are int64, other integers int32."""
        return ScoreResult(**self._on_host(*(field.name for field in fields(ScoreResult))))
