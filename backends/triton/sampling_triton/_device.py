"""Decides which device the kernels would run on, or why they cannot."""

import re

import torch

from sampling_core.backend import BackendUnavailable

_OLDEST_TRITON = (3, 6)


def is_interpreted() -> bool:
    """Whether TRITON_INTERPRET=1 was set when Triton was imported, which is when it counts."""
    import triton
    import triton.language as tl

    return not isinstance(tl.sum, triton.JITFunction)


def resolve_device(device: object) -> torch.device:
    wanted = _parse(device)
    _require_triton()
    if is_interpreted():
        if wanted is not None and wanted.type != "cpu":
            raise BackendUnavailable(f"TRITON_INTERPRET=1 runs on the CPU: unset it to use {wanted}")
        return torch.device("cpu")
    if wanted is not None and wanted.type != "cuda":
        raise BackendUnavailable(f"it needs a GPU, not {wanted}; TRITON_INTERPRET=1 tests it on the CPU")
    if not torch.cuda.is_available():
        raise BackendUnavailable(
            "torch sees no GPU: install a CUDA or ROCm build of torch and its driver, "
            "or set TRITON_INTERPRET=1 to test on the CPU"
        )
    index = torch.cuda.current_device() if wanted is None or wanted.index is None else wanted.index
    if index >= torch.cuda.device_count():
        raise BackendUnavailable(f"there is no cuda:{index}; torch sees {torch.cuda.device_count()} GPUs")
    if torch.version.hip is None and torch.cuda.get_device_capability(index) < (8, 0):
        raise BackendUnavailable(f"{torch.cuda.get_device_name(index)} is below compute capability 8.0")
    return torch.device("cuda", index)


def _parse(device: object) -> torch.device | None:
    if device is None or isinstance(device, torch.device):
        return device
    if isinstance(device, str):
        try:
            return torch.device(device)
        except RuntimeError:
            pass
    raise BackendUnavailable(f"it takes a torch device, such as 'cuda:0', not {device!r}")


def _require_triton() -> None:
    try:
        import triton
    except ImportError as error:
        raise BackendUnavailable(
            f"Triton is missing ({error}): install the extra, with pip install '.[triton]' in a checkout"
        ) from error
    if tuple(map(int, re.findall(r"\d+", triton.__version__)[:2])) < _OLDEST_TRITON:
        raise BackendUnavailable(
            f"it needs Triton 3.6 or later, not {triton.__version__}: install torch 2.10 or later"
        )
