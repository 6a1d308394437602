"""What a step gives back."""

from __future__ import annotations

import enum
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

import torch

T = TypeVar("T")


class Status(enum.IntEnum):
    """What became of a row (specification, section 5)."""

    OK = 0
    NAN = 1
    """The row held a NaN; the token is drawn from the rest."""
    EMPTY = 2
    """Nothing was left to draw: token 0, and no history changes."""
    IDLE = 3
    """The row has no request: token 0."""


@dataclass(kw_only=True, eq=False)
class StepResult(Generic[T]):
    """One entry per row of the logits, in the backend's tensors on its device.

    From `verify`, all but `status` and `lengths` have a second axis of n + 1 positions.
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
    """From `verify` only: how many tokens each row emitted."""

    def __post_init__(self) -> None:
        # Not a field, so that dataclasses.asdict and fields give the tensors alone.
        self._to_torch: Callable[[Any], torch.Tensor] = torch.as_tensor

    def cpu(self) -> StepResult[torch.Tensor]:
        """A copy on the host, which waits for the device. Ids are int64, other integers int32."""

        def copy(tensor: T, dtype: torch.dtype) -> torch.Tensor:
            return self._to_torch(tensor).detach().to("cpu", dtype, copy=True)

        return StepResult(
            tokens=copy(self.tokens, torch.int64),
            status=copy(self.status, torch.int32),
            logprobs=copy(self.logprobs, torch.float32),
            ranks=copy(self.ranks, torch.int32),
            top_ids=copy(self.top_ids, torch.int64),
            top_logprobs=copy(self.top_logprobs, torch.float32),
            lengths=None if self.lengths is None else copy(self.lengths, torch.int32),
        )
