"""Stands in for vLLM's compiled extensions, on a GPU machine that has only vLLM's Python files.

Copy it to `vllm/_C_stable_libtorch.py`. Only one operator does any work: it shows pinned host memory to the
GPU. The rest is what vLLM looks up while it starts, and does not call if it runs on torch's own operators.
"""

import sys
import types

import torch


class _PinnedMemory:
    def __init__(self, tensor: torch.Tensor) -> None:
        self.tensor = tensor  # The view holds this object, and so the memory.
        self.__cuda_array_interface__ = tensor.numpy().__array_interface__ | {"version": 2}


_operators = torch.ops._C
_operators.get_cuda_view_from_cpu_tensor = lambda host: torch.as_tensor(_PinnedMemory(host), device="cuda")
_operators.weak_ref_tensor = lambda tensor: tensor
_operators.silu_and_mul = None
for _kind in ("fp8", "block_fp8", "fp4"):
    setattr(_operators, f"cutlass_scaled_mm_supports_{_kind}", lambda capability: False)
torch.accelerator.empty_host_cache = getattr(torch.accelerator, "empty_host_cache", lambda: None)
sys.modules["vllm.vllm_flash_attn._vllm_fa2_C"] = types.ModuleType("_vllm_fa2_C")
