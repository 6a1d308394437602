"""The `torch_ref` backend's registration: plain batched torch, on any torch device."""

from typing import Any

from sampling_core import Backend, BackendEntry, hookimpl

from ._device import probe as _probe

__all__: list[str] = []


def _load() -> type[Backend[Any]]:
    from ._backend import TorchRefBackend

    return TorchRefBackend


@hookimpl
def sampling_core_backend() -> BackendEntry:
    return BackendEntry(name="torch_ref", interface_version=2, probe=_probe, load=_load, priority=0)
