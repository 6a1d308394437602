"""The cases, one module for each area of the specification. Each lists its own in `CASES`.

A case's name is its module's and its function's, and reports cite it, so neither is renamed. The modules that
begin with an underscore are what cases are written with:

- `_case` and `_declare`: what a case is, what it needs of a backend, and the decorator that lists it.
- `_examples`: rows whose right result is written out. `_decoding`: requests that are followed for some steps.
- `_tours`: one batch, taken through every kind of call.
- `_inputs` makes logits and bitmasks, and `_seeds` finds the seed at which a chosen token wins.
- `_expect` compares results, `_fences` shows a write out of bounds, and `_graphs` records as a caller does.
- `_fuzzing`: the random inputs and calls of the `fuzz` cases.
"""

import importlib
import pkgutil

from ._case import Case


def all_cases() -> list[Case]:
    """The `CASES` of every module here whose name does not begin with an underscore."""
    names = sorted(module.name for module in pkgutil.iter_modules(__path__))
    modules = [importlib.import_module(f"{__name__}.{name}") for name in names if name[0] != "_"]
    return [case for module in modules for case in module.CASES]
