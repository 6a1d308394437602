"""Turns the caller's `device` into a torch device that is present."""

import torch

from sampling_core import BackendUnavailable, DeviceInfo


def probe(device: object) -> DeviceInfo:
    found = resolve_device(device)
    return DeviceInfo(torch.cuda.get_device_name(found) if found.type == "cuda" else str(found))


def resolve_device(device: object) -> torch.device:
    """The device as its tensors report it: "cuda" gains its index, and "cpu:0" loses it."""
    asked = _parse("cpu" if device is None else device)
    if asked.type == "meta":
        raise BackendUnavailable("tensors on the meta device hold no values; use a device such as 'cpu'")
    if asked.type == "cuda":
        _require_cuda(asked)
    try:
        return torch.empty(0, device=asked).device
    except (RuntimeError, AssertionError, ImportError) as error:  # Each kind of device fails its own way.
        cause = str(error).partition("\n")[0].partition(". ")[0]
        raise BackendUnavailable(f"device '{asked}' is not present: {cause}") from error


def _parse(device: object) -> torch.device:
    if isinstance(device, torch.device):
        return device
    expected = "a torch.device or its name, such as 'cpu' or 'cuda:0'"
    if not isinstance(device, str):
        raise BackendUnavailable(f"device must be {expected}, got {type(device).__name__}")
    try:
        parsed = torch.device(device)
    except RuntimeError:
        parsed = None
    # torch wraps an index past 127 around, so that "cuda:256" would be the first GPU.
    if parsed is None or str(parsed) != device:
        raise BackendUnavailable(f"device must be {expected}, got {device!r}")
    return parsed


def _require_cuda(device: torch.device) -> None:
    absent = f"device '{device}' is not present"
    if not torch.backends.cuda.is_built():  # type: ignore[no-untyped-call]
        raise BackendUnavailable(
            f"{absent}: this torch has no GPU support; install one that has, or use 'cpu'"
        )
    if not torch.cuda.is_available():
        raise BackendUnavailable(f"{absent}: torch finds no GPU; check the driver, or use 'cpu'")
    if (device.index or 0) >= torch.cuda.device_count():
        raise BackendUnavailable(f"{absent}: the last GPU is 'cuda:{torch.cuda.device_count() - 1}'")
