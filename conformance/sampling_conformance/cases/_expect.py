"""What a case requires of results, beyond the comparison with the specification."""

from collections.abc import Sequence
from typing import TypeVar

import torch

from sampling_core import Status, StepResult

from ..spec.mismatch import Mismatch, require_equal
from ..spec.result_checks import HostResult, HostScores

_FIELDS = ("tokens", "status", "logprobs", "ranks", "top_ids", "top_logprobs")
_SCORE_FIELDS = (*_FIELDS[1:], "entropy")

Result = TypeVar("Result", HostResult, HostScores)


def require_tokens(clause: str, result: HostResult, expected: Sequence[int | Sequence[int]]) -> None:
    require_equal(clause, "tokens", result.tokens.tolist(), list(expected))


def require_statuses(clause: str, result: HostResult, expected: Sequence[Status]) -> None:
    actual = [Status(code).name for code in result.status.tolist()]
    require_equal(clause, "statuses", actual, [status.name for status in expected])


def require_reached(result: HostResult, expected: list[list[int]]) -> None:
    reached = None if result.reached is None else result.reached.tolist()
    require_equal("8.1", "rows reached", reached, expected)


def require_drawn_from(kept: torch.Tensor, result: HostResult) -> None:
    """A backend's token is in its own kept set, whichever way it settles a near-tie."""
    for row, token in enumerate(result.tokens.tolist()):
        if result.status[row] <= Status.NAN and not int(kept[row, token // 32]) >> token % 32 & 1:
            raise Mismatch("6.6", f"kept set of row {row}", f"without the drawn token {token}", "with it")


def require_different(clause: str, subject: str, one: object, other: object) -> None:
    if one == other:
        raise Mismatch(clause, subject, f"{one} both times", "a difference")


def require_close(clause: str, subject: str, actual: float, expected: float, tolerance: float) -> None:
    if actual != expected and not abs(actual - expected) <= tolerance:
        raise Mismatch(clause, subject, actual, f"{expected} +- {tolerance:.3g}")


def require_same_bits(clause: str, subject: str, actual: Result, expected: Result) -> None:
    for name in _FIELDS if isinstance(actual, StepResult) else _SCORE_FIELDS:
        one, other = getattr(actual, name), getattr(expected, name)
        if not torch.equal(_bits(one), _bits(other)):
            raise Mismatch(clause, f"{name} of {subject}", one.tolist(), other.tolist())


def part_of(result: HostResult, *where: int) -> HostResult:
    """One row of a result; of `verify`'s, one place in a row."""
    parts = {name: getattr(result, name)[where[:1] if name == "status" else where] for name in _FIELDS}
    return HostResult(**parts)


def _bits(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.view(torch.int32) if tensor.is_floating_point() else tensor
