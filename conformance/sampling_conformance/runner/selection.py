"""Which cases a run takes."""

from collections import Counter
from collections.abc import Sequence
from fnmatch import fnmatchcase
from typing import get_args

from sampling_core import InvalidParams

from ..cases._case import Case, Profile


def select(cases: list[Case], profile: Profile, patterns: Sequence[str]) -> list[Case]:
    """The profile's cases; with patterns, those that any of them picks."""
    if profile not in get_args(Profile):
        raise InvalidParams(f"profile must be 'quick' or 'full', got {profile!r}")
    if isinstance(patterns, str):
        raise InvalidParams(f"patterns must be a list of strings, such as [{patterns!r}]")
    repeated = [name for name, count in Counter(case.name for case in cases).items() if count > 1]
    if repeated:
        raise RuntimeError(f"cases share a name: {', '.join(repeated)}")
    offered = [case for case in cases if profile == "full" or case.profile == "quick"]
    picked = set()
    for pattern in patterns:
        names = _picked(cases, pattern) & {case.name for case in offered}
        if not names:
            hint = "; --profile full has one" if _picked(cases, pattern) else "; --list shows them"
            raise InvalidParams(f"no case of the {profile} profile matches {pattern!r}{hint}")
        picked |= names
    return [case for case in offered if case.name in picked or not patterns]


def _picked(cases: list[Case], pattern: str) -> set[str]:
    """A whole name picks that case alone, even if it holds brackets or is part of another name."""
    names = {case.name for case in cases}
    if pattern in names:
        return {pattern}
    return {name for name in names if pattern in name or fnmatchcase(name, pattern)}
