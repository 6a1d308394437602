"""Has an engine call a plugin at a place where it offers no hook."""

import functools
import sys
from collections.abc import Callable
from typing import Any


def run_after(owner: Any, name: str, hook: Callable[..., object]) -> None:
    """Make a method call `hook` with its own positional arguments, once it has done its work."""
    method = getattr(owner, name)

    @functools.wraps(method)
    def followed(*arguments: Any, **options: Any) -> Any:
        result = method(*arguments, **options)
        hook(*arguments)
        return result

    setattr(owner, name, followed)


def run_after_if_loaded(module: str, owner: str, name: str, hook: Callable[..., object]) -> None:
    """The same, at most once, for a class that only workers load. Importing it would load GPU kernels."""
    if module in sys.modules:
        _run_after_once(getattr(sys.modules[module], owner), name, hook)


_run_after_once = functools.cache(run_after)
