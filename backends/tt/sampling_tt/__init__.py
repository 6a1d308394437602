"""The `tt` backend's registration. It has no kernels yet, so it always reports itself unavailable."""

from typing import NoReturn

from sampling_core import BackendEntry, BackendUnavailable, hookimpl

__all__: list[str] = []


def _refuse(device: object = None) -> NoReturn:
    raise BackendUnavailable("this version of sampling-core has no Tenstorrent kernels; use another backend")


@hookimpl
def sampling_core_backend() -> BackendEntry:
    return BackendEntry(name="tt", interface_version=1, probe=_refuse, load=_refuse, priority=20)
