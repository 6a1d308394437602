"""Allocates the result of a step. Each allocation costs the host as much as a tenth of an eager step."""

import functools
import math
from dataclasses import fields
from typing import Any

import torch

from sampling_core.backend import StepResult

Tensor = torch.Tensor


class ResultWithoutLogprobs(StepResult[Tensor]):
    """The result of a step in which no row asks for logprobs. Their blank tensors are made when read."""

    max_logprobs: int

    @classmethod
    def of(cls, tokens: Tensor, status: Tensor, max_logprobs: int) -> "ResultWithoutLogprobs":
        result = cls.__new__(cls)
        result.tokens, result.status, result.max_logprobs = tokens, status, max_logprobs
        result.__post_init__()
        return result

    def __getattr__(self, name: str) -> Tensor:
        if name not in _BLANKS:
            raise AttributeError(name)
        value, dtype = _BLANKS[name]
        shape = (*self.tokens.shape, self.max_logprobs) if name.startswith("top_") else self.tokens.shape
        setattr(self, name, blank := self.status.new_full(shape, value, dtype=dtype))
        return blank

    def __reduce__(self) -> tuple[Any, ...]:
        """A pickle should open where this backend cannot be imported."""
        return functools.partial(
            StepResult, **{each.name: getattr(self, each.name) for each in fields(self)}
        ), ()


_BLANKS = {
    "logprobs": (-math.inf, torch.float32),
    "ranks": (0, torch.int32),
    "top_ids": (-1, torch.int64),
    "top_logprobs": (-math.inf, torch.float32),
}


class Results:
    def __init__(self, device: torch.device, max_logprobs: int) -> None:
        self._max_logprobs = max_logprobs
        # `new_empty` is quicker than `torch.empty`, which has a type and a device to parse.
        self._new_ids, self._new_integers, self._new_floats = (
            torch.empty(0, dtype=dtype, device=device).new_empty
            for dtype in (torch.int64, torch.int32, torch.float32)
        )

    def new(self, shape: tuple[int, ...], out: Tensor | None, has_logprobs: bool) -> StepResult[Tensor]:
        """`shape` is `[rows]`, or `[rows, positions]` for a call that verifies."""
        tokens, status = self._new_ids(shape) if out is None else out, self._new_integers(shape[0])
        if has_logprobs:
            logprobs, top_ids = self._new_floats(shape), self._new_ids((*shape, self._max_logprobs))
            result = StepResult(
                tokens=tokens,
                status=status,
                logprobs=logprobs,
                ranks=self._new_integers(shape),
                top_ids=top_ids,
                top_logprobs=self._new_floats(top_ids.shape),
            )
        else:
            result = ResultWithoutLogprobs.of(tokens, status, self._max_logprobs)
        if len(shape) == 2:
            result.lengths = self._new_integers(shape[0])
        return result

    def new_reached(self, shape: tuple[int, ...]) -> Tensor:
        return self._new_integers(shape)
