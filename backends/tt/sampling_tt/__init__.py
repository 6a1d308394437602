"""The `tt` backend's registration. ttnn itself is imported only when a sampler is built."""

from typing import Any

from sampling_core.backend import Backend, BackendEntry, hookimpl

from ._setup import probe

__all__: list[str] = []


def _load() -> type[Backend[Any]]:
    from ._backend import TTBackend

    return TTBackend


@hookimpl
def sampling_core_backend() -> BackendEntry:
    return BackendEntry(name="tt", interface_version=2, probe=probe, load=_load, priority=20)
