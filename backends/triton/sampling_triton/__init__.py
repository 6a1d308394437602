"""The `triton` backend's registration. Triton itself is imported only when the backend is probed."""

import torch

from sampling_core.backend import Backend, BackendEntry, DeviceInfo, hookimpl

from ._device import resolve_device

__all__: list[str] = []


def _probe(device: object) -> DeviceInfo:
    resolved = resolve_device(device)
    if resolved.type == "cpu":
        return DeviceInfo("Triton's interpreter", "interpreter")
    return DeviceInfo(torch.cuda.get_device_name(resolved))


def _load() -> type[Backend[torch.Tensor]]:
    from ._backend import TritonBackend

    return TritonBackend


@hookimpl
def sampling_core_backend() -> BackendEntry:
    return BackendEntry(name="triton", interface_version=2, probe=_probe, load=_load, priority=10)
