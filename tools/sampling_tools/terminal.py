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
        return  # A caller has replaced the stream, and the process's descriptors are its own affair.
    original.flush()
    descriptor = original.fileno()
    sys.stdout = os.fdopen(os.dup(descriptor), "w", encoding=original.encoding, errors=original.errors)
    os.dup2(sys.stderr.fileno(), descriptor)


@contextlib.contextmanager
def memory_for(demand: str) -> Iterator[None]:
    """Blame a lack of memory on `demand`, the flags that asked for it, and not on a sampler's arguments."""
    try:
        yield
    except Exception as error:
        if not is_lack_of_memory(error):
            raise
        raise CommandError(f"there is not enough memory for {demand}", status=FAILURE) from None


def is_lack_of_memory(error: Exception) -> bool:
    # torch's CPU allocator has no error type of its own, and a CapacityError names the size to lower.
    sign = "max_requests" if isinstance(error, CapacityError) else "DefaultCPUAllocator"
    return isinstance(error, MemoryError | torch.OutOfMemoryError) or sign in str(error)


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}" + ("" if count == 1 else "s")


def check_all(items: Iterable[T], check: Callable[[T], U], place_of: Callable[[T], object]) -> list[U]:
    """`check` of each item; or, if any is refused, one error that names the first ones by their places."""
    checked: list[U] = []
    problems: list[str] = []
    for item in items:
        try:
            checked.append(check(item))
        except SamplingError as error:
            if (
                len(problems) == _MOST_PROBLEMS
            ):  # A refusal can cost much more than a pass, so these are the last.
                raise CommandError(*problems, "and more; the rest was not checked") from None
            place = place_of(item)
            problems.append(f"{place}: {error}" if place else str(error))
    if problems:
        raise CommandError(*problems)
    return checked
