"""Checks of the flags and JSON values that are the command's own. The library checks sampling parameters."""

import difflib
import reprlib
from collections.abc import Iterable

from sampling_core import InvalidParams

_SHORT = reprlib.Repr()
_SHORT.maxstring, _SHORT.maxlevel = 80, 3


def shorten(value: object) -> str:
    return _SHORT.repr(value)


def invalid(name: str, value: object, accepted: str) -> InvalidParams:
    return InvalidParams(f"{name} must be {accepted}, got {shorten(value)}")


def integer(name: str, value: object, low: int, high: int | None = None) -> int:
    """Check an integer's range. A whole float is accepted too, since JSON writers turn 50 into 50.0."""
    number = int(value) if type(value) is float and value.is_integer() and abs(value) < 2**53 else value
    if type(number) is not int or number < low or (high is not None and number > high):
        raise invalid(
            name, value, f"an integer >= {low}" if high is None else f"an integer from {low} to {high}"
        )
    return number


def closest(word: str, known: Iterable[str], cutoff: float = 0.6) -> str | None:
    """The known word that `word` is most likely a misspelling of."""
    return next(iter(difflib.get_close_matches(word.lower(), list(known), 1, cutoff)), None)
