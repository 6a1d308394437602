"""Carries `_layout.py` over to the kernels: its declarations as C++, and its values as words."""

import enum
import functools
import typing
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from sampling_core.backend import Status

from . import _layout

KERNELS = Path(__file__).with_name("kernels")


@functools.cache
def source_of(entry_point: Path) -> str:
    """What to compile for a C++ file: the declarations, and then that file.

    No header is written, so the package's folder may be read-only. ttnn's kernel cache is keyed by this text
    and checks every included file, so a change on either side makes it compile again.
    """
    public = {name: value for name, value in vars(_layout).items() if not name.startswith("_")}
    declarations = [_declaration(name, value) for name, value in {"Status": Status, **public}.items()]
    lines = ["#include <cstdint>", "namespace sampling {", *filter(None, declarations), "}"]
    return "\n".join([*lines, f'#include "{entry_point}"', ""])


def words_of(fields: tuple[Any, ...]) -> Iterator[int]:
    """One of `_layout.py`'s named tuples, as it lies in a kernel's memory."""
    for field in fields:
        if isinstance(field, tuple):
            yield from words_of(field)
        else:
            yield int(field)


def _declaration(name: str, value: object) -> str | None:
    """None for what `_layout.py` merely imports."""
    if isinstance(value, int):
        return f"constexpr {'int32_t' if value < 0 else 'uint32_t'} {_constant_name(name)} = {value};"
    if isinstance(value, type) and issubclass(value, enum.Enum):
        members = ", ".join(f"{_constant_name(member.name)} = {member.value}" for member in value)
        return f"enum {name} : uint32_t {{ {members} }};"
    if isinstance(value, type) and issubclass(value, tuple):
        hints = typing.get_type_hints(value, include_extras=True)
        fields = " ".join(f"{_type_name(hint)} {field};" for field, hint in hints.items())
        return f"struct {name} {{ {fields} }};"
    return None


def _constant_name(name: str) -> str:
    return "k" + name.title().replace("_", "")


def _type_name(hint: Any) -> str:
    if hint == _layout.Signed:
        return "int32_t"
    return "uint32_t" if hint in (int, bool) else str(hint.__name__)
