"""Stands in for vLLM's compiled extension, on a GPU machine that has only vLLM's Python files.

Copy it to `vllm/_C_stable_libtorch.py`. Its one operator shows pinned host memory to the GPU.
"""

import torch


class _PinnedMemory:
    def __init__(self, tensor: torch.Tensor) -> None:
        self.tensor = tensor  # The view holds this object, and so the memory.
        self.__cuda_array_interface__ = tensor.numpy().__array_interface__ | {"version": 2}


_library = torch.library.Library("_C", "FRAGMENT")
_library.define("get_cuda_view_from_cpu_tensor(Tensor pinned) -> Tensor")
_library.impl(
    "get_cuda_view_from_cpu_tensor",
    lambda pinned: torch.as_tensor(_PinnedMemory(pinned), device="cuda"),
    "CPU",
)
