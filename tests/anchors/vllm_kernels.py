"""vLLM's sampling kernels, read unmodified from its wheel, with stand-ins for the rest of vLLM."""

import contextlib
import importlib.util
import inspect
import sys
import types
import zipfile
from unittest import mock

import torch
import triton
import triton.language as tl

VERSION = "0.35.0"
METADATA = f"vllm-{VERSION}.dist-info/METADATA"
MEMBERS = {
    "logit_bias": "vllm/v1/worker/gpu/sample/logit_bias.py",
    "penalties": "vllm/v1/worker/gpu/sample/penalties.py",
    "min_p": "vllm/v1/worker/gpu/sample/min_p.py",
    "gumbel": "vllm/v1/worker/gpu/sample/gumbel.py",
    "top_k_top_p": "vllm/v1/sample/ops/topk_topp_triton.py",
}
# Imported by the members, for work that the comparison never reaches.
_UNUSED = [
    "model_executor.warmup.jit_warmup",
    "sampling_params",
    "utils.torch_utils",
    "v1.worker.gpu.buffer_utils",
    "v1.worker.gpu.sample.logits_processor.interface",
]


def load_kernels(wheel, folder, device):
    """The modules of `MEMBERS`, as attributes. Triton reads their source, so `folder` must outlive them."""
    with zipfile.ZipFile(wheel) as archive:
        if METADATA not in archive.namelist():
            raise ValueError(f"{wheel} is not the wheel of vLLM {VERSION}")
        paths = {name: archive.extract(member, folder) for name, member in MEMBERS.items()}
    stand_ins = {f"vllm.{name}": _StandIn(name, members) for name, members in _stand_ins(device).items()}
    try:
        sys.modules.update(stand_ins)
        return types.SimpleNamespace(**{name: _run_module(name, path) for name, path in paths.items()})
    finally:
        for name in stand_ins:
            del sys.modules[name]


def interpretable_loops():
    """Makes the loops of Triton 3.6's interpreter act as compiled ones do, which vLLM's kernels rely on."""
    from triton.runtime import interpreter

    patch_language = interpreter._patch_lang

    def patch_language_and_loops(kernel):
        scope = patch_language(kernel)
        # Its own bound is `int` of an array with one axis, which numpy 2.5 refuses.
        scope.set_attr(tl.tensor, "__index__", lambda self: int(self.handle.data.item()))
        # Its own counter is a Python int, which has no `to`.
        scope.set_attr(tl, "range", lambda *bounds: (tl.full((), i, tl.int32) for i in range(*bounds)))
        return scope

    return mock.patch.object(interpreter, "_patch_lang", patch_language_and_loops)


def _run_module(name, path):
    spec = importlib.util.spec_from_file_location(f"vllm_{name}", path)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


class _StandIn(types.ModuleType):
    """Any name that it was not given is an empty class, which will do for a base or an annotation."""

    def __init__(self, name, members):
        super().__init__(name)
        vars(self).update(members)

    def __getattr__(self, name):
        if name.startswith("__"):
            raise AttributeError(name)
        return type(name, (), {})


def _stand_ins(device):
    on_gpu = device.type == "cuda"
    processors = torch.cuda.get_device_properties(device).multi_processor_count if on_gpu else 1
    return {name: {} for name in _UNUSED} | {
        "triton_utils": {"triton": triton, "tl": tl},
        "platforms": {"current_platform": types.SimpleNamespace(is_cuda_alike=lambda: on_gpu)},
        "utils.gpu_sync_debug": {"gpu_sync_allowed": contextlib.nullcontext},
        "utils.math_utils": {"cdiv": triton.cdiv, "next_power_of_2": triton.next_power_of_2},
        "utils.platform_utils": {"num_compute_units": lambda index=0: processors},
        "v1.worker.gpu.spec_decode.draft_logits": {"draft_logits_row": _no_draft_row},
        "model_executor.warmup.jit_warmup_triton_helper": {
            "triton_kernel_dispatcher_with_warmup": lambda kernel, warmup_inputs: _launcher(kernel)
        },
    }


@triton.jit
def _no_draft_row(request, mapping):
    return -1


def _launcher(kernel):
    """vLLM's planning functions give a grid and some arguments. The others are their own, in capitals."""

    def decorate(plan):
        def launch(*arguments):
            grid, planned = plan(*arguments)
            own = inspect.signature(plan).bind(*arguments).arguments
            own["logits_stride_0"] = own["logits"].stride(0)
            passed = {name: own[name.lower()] for name in kernel.arg_names if name.lower() in own}
            kernel[grid](**passed | planned)

        return launch

    return decorate
