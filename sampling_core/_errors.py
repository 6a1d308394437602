"""The errors that the library raises on purpose. A call that raises one has changed nothing."""

import difflib
from collections.abc import Iterable


class SamplingError(Exception):
    """Base class of every error below."""


class InvalidParams(SamplingError, ValueError):
    """A parameter, request or tensor that no backend accepts."""


class Unsupported(SamplingError):
    """A valid feature that this backend, or the library, lacks."""


class BackendUnavailable(SamplingError):
    """A backend that cannot run here. The message says why, and what to install."""


class CapacityError(SamplingError):
    """More than the sampler was sized for. The message names the size to raise."""


class StepOrderError(SamplingError):
    """A call that is valid, but not now."""


def invalid(field: str, value: object, accepted: str) -> InvalidParams:
    """The error for one bad value."""
    return InvalidParams(f"{field} must be {accepted}, got {shorten(value)}")


def shorten(value: object) -> str:
    """`value` as a message shows it: cut short if it is long."""
    try:
        shown = repr(value)
    except ValueError:  # Python refuses to print integers of thousands of digits.
        return "a huge number"
    except RecursionError:
        return "a value that is nested too deeply"
    return shown if len(shown) <= 80 else shown[:77] + "..."


def closest(word: str, known: Iterable[str], cutoff: float = 0.6) -> str | None:
    """The known word that `word` is most likely a misspelling of."""
    # No known word is this long, and the comparison's cost grows with the length.
    matches = difflib.get_close_matches(word[:200].lower(), list(known), n=1, cutoff=cutoff)
    return matches[0] if matches else None
