"""Stands in for the parts of vLLM and TokenSpeed that their kernels import, but that do no sampling."""

import contextlib
import inspect
import types
from collections.abc import Callable
from typing import Any

import torch
import triton
import triton.language as tl

_UNUSED_OF_VLLM = [
    "model_executor.warmup.jit_warmup",
    "sampling_params",
    "utils.torch_utils",
    "v1.worker.gpu.buffer_utils",
    "v1.worker.gpu.sample.logits_processor.interface",
]


class _StandIn(types.ModuleType):
    """Any name that it was not given is an empty class, which will do for a base or an annotation."""

    def __init__(self, name: str, members: dict[str, Any]) -> None:
        super().__init__(name)
        vars(self).update(members)

    def __getattr__(self, name: str) -> type:
        if name.startswith("__"):
            raise AttributeError(name)
        return type(name, (), {})


def for_vllm(device: torch.device) -> dict[str, types.ModuleType]:
    """Entries for `sys.modules`."""
    on_gpu = device.type == "cuda"
    processors = torch.cuda.get_device_properties(device).multi_processor_count if on_gpu else 1
    modules: dict[str, dict[str, Any]] = {name: {} for name in _UNUSED_OF_VLLM} | {
        "triton_utils": {"triton": triton, "tl": tl, "HAS_TRITON": True},
        "platforms": {"current_platform": types.SimpleNamespace(is_cuda_alike=lambda: on_gpu)},
        "utils.gpu_sync_debug": {"gpu_sync_allowed": contextlib.nullcontext},
        "utils.math_utils": {"cdiv": triton.cdiv, "next_power_of_2": triton.next_power_of_2},
        "utils.platform_utils": {"num_compute_units": lambda index=0: processors},
        "v1.outputs": {"LogprobsTensors": types.SimpleNamespace},
        "v1.worker.gpu.spec_decode.draft_logits": {"draft_logits_row": _no_draft_row},
        "model_executor.warmup.jit_warmup_triton_helper": {
            "triton_kernel_dispatcher_with_warmup": lambda kernel, warmup_inputs: _launcher(kernel)
        },
    }
    return {f"vllm.{name}": _StandIn(name, members) for name, members in modules.items()}


def for_tokenspeed() -> dict[str, types.ModuleType]:
    modules: dict[str, dict[str, Any]] = {
        "_triton": {"triton": triton, "tl": tl},
        "platform": {"pdl_enabled": lambda: True},
    }
    return {f"tokenspeed_kernel.{name}": _StandIn(name, members) for name, members in modules.items()}


@triton.jit
def _no_draft_row(request: tl.tensor, mapping: tl.tensor) -> int:
    return -1


def _launcher(kernel: Any) -> Callable[..., Any]:
    """vLLM's planning functions give a grid and some arguments. The others are their own, in capitals."""

    def decorate(plan: Callable[..., Any]) -> Callable[..., None]:
        def launch(*arguments: Any) -> None:
            grid, planned = plan(*arguments)
            own = inspect.signature(plan).bind(*arguments).arguments
            own["logits_stride_0"] = own["logits"].stride(0)
            passed = {name: own[name.lower()] for name in kernel.arg_names if name.lower() in own}
            kernel[grid](**passed | planned)

        return launch

    return decorate
