"""vLLM's sampling kernels, read unmodified from its wheel, with stand-ins for the rest of vLLM."""

import importlib.util
import sys
import types
import zipfile
from unittest import mock

import triton.language as tl
from peers.stand_ins import for_vllm

VERSION = "0.35.0"
METADATA = f"vllm-{VERSION}.dist-info/METADATA"
MEMBERS = {
    "logit_bias": "vllm/v1/worker/gpu/sample/logit_bias.py",
    "penalties": "vllm/v1/worker/gpu/sample/penalties.py",
    "min_p": "vllm/v1/worker/gpu/sample/min_p.py",
    "gumbel": "vllm/v1/worker/gpu/sample/gumbel.py",
    "top_k_top_p": "vllm/v1/sample/ops/topk_topp_triton.py",
}


def load_kernels(wheel, folder, device):
    """The modules of `MEMBERS`, as attributes. Triton reads their source, so `folder` must outlive them."""
    with zipfile.ZipFile(wheel) as archive:
        if METADATA not in archive.namelist():
            raise ValueError(f"{wheel} is not the wheel of vLLM {VERSION}")
        paths = {name: archive.extract(member, folder) for name, member in MEMBERS.items()}
    stand_ins = for_vllm(device)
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
