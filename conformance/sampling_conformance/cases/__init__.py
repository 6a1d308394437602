"""The cases, one module for each area of the specification. Each lists its own in `CASES`."""

import importlib
import pkgutil

from ._case import Case


def all_cases() -> list[Case]:
    """The `CASES` of every module here whose name does not begin with an underscore."""
    names = sorted(module.name for module in pkgutil.iter_modules(__path__))
    modules = [importlib.import_module(f"{__name__}.{name}") for name in names if name[0] != "_"]
    return [case for module in modules for case in module.CASES]
