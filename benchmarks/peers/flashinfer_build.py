"""Compiles FlashInfer's sampling libraries for a Hopper GPU, which need not be there.

Two of them take far too long to compile whole, so the unpacked sources lose the kernels that no benchmark
launches. Those that are left, and the choice among them, are FlashInfer's own.
"""

import itertools
import json
import re
import shutil
import types
from collections.abc import Iterable
from pathlib import Path
from typing import Any
from unittest import mock

_H100 = types.SimpleNamespace(
    multi_processor_count=132, shared_memory_per_block_optin=232_448, major=9, minor=0
)
# The bit of a launch plan's flags that asks for each trait of a first-stage kernel.
_TRAIT_BITS = {
    "fused_block_tail": 3,
    "coarse_sample": 4,
    "spec_sample": 6,
    "slab_tail": 7,
    "coarse_push": 8,
    "leader_push": 9,
    "local_select": 10,
    "int_tail": 11,
    "no_tail": 12,
    "compact_list": 13,
    "lean": 14,
    "l2_prefetch": 16,
}
_TWO_TYPES = """
#undef DISPATCH_DLPACK_DTYPE_TO_CTYPE_FP32_FP16
#define DISPATCH_DLPACK_DTYPE_TO_CTYPE_FP32_FP16(type, name, ...) \\
  if (type.bits == 32) { using name = float; __VA_ARGS__(); } \\
  else { using name = nv_bfloat16; __VA_ARGS__(); }
"""


def build(libraries: Path, vocab_sizes: Iterable[int], rows: Iterable[int], top_k: int) -> None:
    from flashinfer.jit import cake_sampling, core, env, sampling

    sources = env.FLASHINFER_CSRC_DIR
    _prune_cake(sources / "cake_sampling/generated", _cake_plans(vocab_sizes, rows, top_k))
    cake_sampling.load_manifest.cache_clear()
    specifications = {
        "sampling": sampling.gen_sampling_module(),
        "cake": cake_sampling.gen_cake_sampling_module(),
        "topk": core.gen_jit_spec("radix_topk", [_radix_topk_alone(sources)]),
    }
    libraries.mkdir(exist_ok=True)
    for name, specification in specifications.items():
        print(f"compiling FlashInfer's {name} library", flush=True)
        specification.build(verbose=False)
        shutil.copy(specification.jit_library_path, libraries / f"{name}.so")


def _cake_plans(vocab_sizes: Iterable[int], rows: Iterable[int], top_k: int) -> list[Any]:
    from flashinfer import cake_sampling

    with mock.patch.multiple(
        "torch.cuda",
        is_available=lambda: True,
        current_device=lambda: 0,
        get_device_capability=lambda *_: (_H100.major, _H100.minor),
        get_device_properties=lambda *_: _H100,
    ):
        return [
            cake_sampling._launch_plan(0, *shape, top_k) for shape in itertools.product(rows, vocab_sizes)
        ]


def _prune_cake(generated: Path, plans: list[Any]) -> None:
    def serves_first(kernel: dict[str, Any], plan: Any) -> bool:
        traits = all(
            bool(kernel.get(name)) == bool(plan.launch_flags >> bit & 1) for name, bit in _TRAIT_BITS.items()
        )
        return traits and all(kernel[name] == getattr(plan, name) for name in ("cluster", "ept", "stream"))

    def serves_second(kernel: dict[str, Any], plan: Any) -> bool:
        shape = kernel["threads"], kernel["items"], kernel["variant_flags"]
        # The dispatcher always looks up a form for GPUs that it does not know.
        is_fallback = kernel["capabilities"] is None and shape[:2] == (plan.threads, plan.items)
        return is_fallback or shape == (plan.threads, plan.items, plan.stage23_flags)

    manifest = json.loads((generated / "manifest.json").read_text())
    dropped = set()
    for stage, serves in (("stage1", serves_first), ("stage23", serves_second)):
        kept = [kernel for kernel in manifest[stage] if any(serves(kernel, plan) for plan in plans)]
        dropped |= {kernel["symbol"] for kernel in manifest[stage] if kernel not in kept}
        manifest[stage] = kept
    (generated / "manifest.json").write_text(json.dumps(manifest))
    for part in generated.glob("*.cuh"):
        # Each kernel has an extern "C" block to itself.
        pieces = re.split(r'(extern "C" \{.*?\} // extern "C")', part.read_text(), flags=re.DOTALL)
        part.write_text(
            "".join(each for each in pieces if dropped.isdisjoint(re.findall(r"(kernel_\w+)\(", each)))
        )


def _radix_topk_alone(sources: Path) -> Path:
    preamble, start, rest = (sources / "topk.cu").read_text().partition("void radix_topk(")
    function = start + rest[: rest.index("\n}\n") + 3]
    path = sources / "radix_topk_alone.cu"
    path.write_text(
        preamble + _TWO_TYPES + function + "TVM_FFI_DLL_EXPORT_TYPED_FUNC(radix_topk, radix_topk);\n"
    )
    return path
