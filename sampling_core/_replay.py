"""What `capture` returns."""

from collections.abc import Callable
from typing import Any

from ._errors import StepOrderError
from ._result import StepResult


class Replay:
    """Call it to take the recorded step again."""

    def __init__(self, step: Callable[[], StepResult[Any]], free: Callable[[], None]) -> None:
        self._recording: tuple[Callable[[], StepResult[Any]], Callable[[], None]] | None = step, free

    def __call__(self) -> StepResult[Any]:
        if self._recording is None:
            raise StepOrderError("this replay has been released: capture another")
        return self._recording[0]()

    def release(self) -> None:
        """Free the recording, and let go of its tensors. Releasing again, or after `close`, is harmless."""
        if self._recording is not None:
            self._recording[1]()
            self._recording = None
