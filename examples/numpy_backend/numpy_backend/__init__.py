"""Registers the `numpy` backend. Every sampler imports this file, so it should load nothing heavy."""

from typing import Any

from sampling_core import Backend, BackendEntry, BackendUnavailable, DeviceInfo, hookimpl


def probe(device: object) -> DeviceInfo:
    if device is not None and str(device) != "cpu":
        raise BackendUnavailable(f"it runs on the CPU only, and device is {device!r}: pass device='cpu'")
    return DeviceInfo("CPU")


def load() -> type[Backend[Any]]:
    from .backend import NumpyBackend

    return NumpyBackend


@hookimpl
def sampling_core_backend() -> BackendEntry:
    return BackendEntry(name="numpy", interface_version=1, probe=probe, load=load)
