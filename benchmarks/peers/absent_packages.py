"""Lets an engine's own Python be imported without packages that need a GPU, or that sampling never calls."""

import importlib.abc
import importlib.machinery
import sys
from collections.abc import Mapping, Sequence
from types import ModuleType
from typing import Any
from unittest import mock


class _MockFinder(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    def __init__(self, packages: Mapping[str, Any]) -> None:
        self._packages = packages

    def find_spec(self, name: str, path: Any, target: Any = None) -> importlib.machinery.ModuleSpec | None:
        # The most specific entry decides.
        entries = [package for package in self._packages if f"{name}.".startswith(f"{package}.")]
        if not entries:
            return None
        if (folder := self._packages[max(entries, key=len)]) is not None:
            return importlib.machinery.PathFinder.find_spec(name, path or [str(folder)])
        return importlib.machinery.ModuleSpec(name, self, is_package=True)

    def create_module(self, spec: importlib.machinery.ModuleSpec) -> Any:
        return mock.MagicMock(name=spec.name, __path__=[], __spec__=spec)

    def exec_module(self, module: ModuleType) -> None:
        pass


def mock_packages(names: Sequence[str], but: Mapping[str, Any] = {}) -> None:
    """Every module under `names` is a mock from now on, except the packages that `but` gives a folder for."""
    sys.meta_path.insert(0, _MockFinder({**dict.fromkeys(names), **but}))
