"""The variable that switches an engine's plugin on. An engine loads this even while it is off."""

import contextlib
import os
from collections.abc import Iterator
from typing import NoReturn

_VARIABLE = "SAMPLING_CORE_BACKEND"


def chosen_backend() -> str:
    """Empty if the plugins are off."""
    return os.environ.get(_VARIABLE, "").strip()


def require_version(engine: str, found: str, wanted: str) -> None:
    """A plugin stands on its engine's internals, which change with every release."""
    if found.partition("+")[0] != wanted:  # A suffix names only the build.
        _fail(
            f"sampling-core's plugin is made for {engine} {wanted}, and this is {engine} {found}: "
            f"install {engine.lower()}=={wanted}, or unset {_VARIABLE}"
        )


def refuse(what: str) -> NoReturn:
    _fail(f"sampling-core cannot serve {what}. Change that, or unset {_VARIABLE}.")


def require_features(engine: str, backend: str, offered: tuple[str, ...], needed: dict[str, bool]) -> None:
    """`needed` says of each feature whether this engine, as it is set up, uses it."""
    if missing := [name for name, is_needed in needed.items() if is_needed and name not in offered]:
        refuse(f"{engine} with the backend {backend!r}, which lacks the features {', '.join(missing)}")


@contextlib.contextmanager
def ending_the_process_on_failure() -> Iterator[None]:
    """For an engine that only logs a plugin's error, and would then go on with its own sampler."""
    try:
        yield
    except Exception as error:
        raise SystemExit(f"{_VARIABLE} is set, but the plugin failed: {error}") from error


def _fail(message: str) -> NoReturn:
    from sampling_core import Unsupported  # A plugin that is off must not even load the library.

    raise Unsupported(message)
