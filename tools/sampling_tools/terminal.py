"""Everything that is not a subcommand's output: notes and errors, on stderr."""

import contextlib
import os
import sys
from collections.abc import Callable, Iterable, Iterator
from typing import TypeVar

import torch
from rich.console import Console

from sampling_core import CapacityError, SamplingError

FAILURE = 1
"""The exit status when the work could not be done."""
MISTAKE = 2
"""The exit status when a flag or an input is wrong."""

_MOST_PROBLEMS = 20

T = TypeVar("T")
U = TypeVar("U")


class CommandError(Exception):
    """Ends the command with a line for each problem, and no traceback."""

    def __init__(self, *problems: str, status: int = MISTAKE) -> None:
        super().__init__("\n".join(problems))
        self.problems = problems
        self.status = status


def stderr_console() -> Console:
    # Messages quote the user's text, in which brackets and colons are not markup.
    return Console(stderr=True, markup=False, emoji=False, highlight=False)


def note(message: str, style: str = "dim") -> None:
    stderr_console().print(message, style=style, soft_wrap=True)


def divert_native_output() -> None:
    """Keep stdout for `sys.stdout` alone, and send what native libraries print there to stderr.

    It is never undone, since a simulator prints as the process exits.
    """
    original = sys.__stdout__
    if original is None or sys.stdout is not original or sys.stderr is None:
        return  # A calling program has replaced the stream, so we leave its file descriptors alone.
    original.flush()
    descriptor = original.fileno()
    sys.stdout = os.fdopen(os.dup(descriptor), "w", encoding=original.encoding, errors=original.errors)
    os.dup2(sys.stderr.fileno(), descriptor)


@contextlib.contextmanager
def memory_for(demand: str) -> Iterator[None]:
    """Report a lack of memory in terms of the user's flags, which `demand` quotes."""
    try:
        yield
    except Exception as error:
        if not is_lack_of_memory(error):
            raise
        raise CommandError(f"there is not enough memory for {demand}", status=FAILURE) from None


def is_lack_of_memory(error: Exception) -> bool:
    # Two cases show only in the message. torch's CPU allocator has no error type of its own, and a
    # CapacityError is about memory only if it advises on max_requests.
    sign = "max_requests" if isinstance(error, CapacityError) else "DefaultCPUAllocator"
    return isinstance(error, MemoryError | torch.OutOfMemoryError) or sign in str(error)


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}" + ("" if count == 1 else "s")


def check_all(items: Iterable[T], check: Callable[[T], U], place_of: Callable[[T], object]) -> list[U]:
    """Return `check` of each item, or raise one error that lists the refused items by their places."""
    checked: list[U] = []
    problems: list[str] = []
    for item in items:
        try:
            checked.append(check(item))
        except SamplingError as error:
            # Explaining a refusal can cost far more than accepting an item, so their number is capped.
            if len(problems) == _MOST_PROBLEMS:
                raise CommandError(*problems, "and more; the rest was not checked") from None
            place = place_of(item)
            problems.append(f"{place}: {error}" if place else str(error))
    if problems:
        raise CommandError(*problems)
    return checked
