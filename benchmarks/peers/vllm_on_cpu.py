"""Lets vLLM's CUDA wheel run on a CPU, for the tests and for dry runs of the benchmarks.

The real `GPUModelRunner` and its samplers run, with their Triton kernels interpreted. Only attention, which
the wheel has no CPU build of, is replaced. `adapt` is also a vLLM plugin, for the processes of a server.
"""

import dataclasses
import functools
import types
from typing import Any

import torch

ENVIRONMENT = {
    "VLLM_TARGET_DEVICE": "cpu",
    "CUDA_VISIBLE_DEVICES": "",
    "TRITON_INTERPRET": "1",
    "TORCHDYNAMO_DISABLE": "1",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
}
"""These must be set before vLLM or Triton is imported."""


@functools.cache
def adapt() -> torch.library.Library:
    """The cache keeps the returned library, and so its operator, alive."""
    import vllm.v1.worker.cpu.shm  # noqa: F401  (vLLM's own stand-ins for streams and pinned memory)
    from vllm import _cpu_ops
    from vllm.triton_utils import tl
    from vllm.v1.sample.ops import topk_topp_sampler
    from vllm.v1.worker.gpu.metrics import logits
    from vllm.v1.worker.gpu.spec_decode import rejection_sampler_utils

    _cpu_ops.cpu_attn_get_scheduler_metadata = lambda **_: None
    _cpu_ops.cpu_attn_reshape_and_cache = _write_cache
    _cpu_ops.cpu_attention_with_kv_cache = _attention
    # The top-p kernel takes seconds a row when it is interpreted, and vLLM has a torch version of it.
    topk_topp_sampler.HAS_TRITON = False
    # The interpreter has no libdevice.
    logits.libdevice = types.SimpleNamespace(isnan=lambda values: values != values)
    rejection_sampler_utils.tldevice = types.SimpleNamespace(log1p=lambda values: tl.log(1 + values))
    _adapt_interpreter()
    _keep_scheduling()
    library = torch.library.Library("_C", "FRAGMENT")
    library.define("init_cpu_memory_env(int[] nodes) -> ()")
    library.impl("init_cpu_memory_env", lambda nodes: None, "CompositeExplicitAutograd")
    return library


def _keep_scheduling() -> None:
    """The CPU platform turns asynchronous scheduling off, and gives even one worker a process of its own."""
    from vllm.platforms.cpu import CpuPlatform

    update = CpuPlatform.check_and_update_config

    def update_the_rest(config: Any) -> None:
        scheduler, parallel = config.scheduler_config, config.parallel_config
        kept = scheduler.async_scheduling, parallel.distributed_executor_backend
        update(config)
        scheduler.async_scheduling, parallel.distributed_executor_backend = kept

    CpuPlatform.check_and_update_config = staticmethod(update_the_rest)


def _adapt_interpreter() -> None:
    import triton.language as tl
    from triton.runtime import interpreter

    patch_language = interpreter._patch_lang

    def patch_with_tensor_counters(kernel: Any) -> Any:
        # vLLM's kernels call `.to` on a loop's counter, which the interpreter gives as a plain int.
        scope = patch_language(kernel)
        counters = tl.range
        scope.set_attr(
            tl, "range", lambda *a, **k: (tl.full([], int(i), tl.int32) for i in counters(*a, **k))
        )
        return scope

    interpreter._patch_lang = patch_with_tensor_counters
    # It checks each integer operation for overflow, but reports none outside its debug mode.
    builder = interpreter.interpreter_builder
    builder.options = dataclasses.replace(builder.options, sanitize_overflow=False)


def _write_cache(
    keys: torch.Tensor,
    values: torch.Tensor,
    key_cache: torch.Tensor,
    value_cache: torch.Tensor,
    places: torch.Tensor,
    *_: Any,
    **__: Any,
) -> None:
    """A cache is `[blocks, heads, block_size, head_size]`. A padding token has the place -1."""
    is_real, block_size = places >= 0, key_cache.shape[2]
    blocks, offsets = places[is_real] // block_size, places[is_real] % block_size
    for cache, new in ((key_cache, keys), (value_cache, values)):
        cache[blocks, :, offsets] = new[: len(places)][is_real]


def _attention(**call: Any) -> None:
    """Causal attention over the paged cache, one request at a time."""
    bounds, block_size = call["query_start_loc"].tolist(), call["key_cache"].shape[2]
    for request, length in enumerate(call["seq_lens"].tolist()):
        rows, history = slice(*bounds[request : request + 2]), torch.arange(length)
        queries = call["query"][rows]
        blocks, offsets = call["block_table"][request, history // block_size], history % block_size
        keys, values = (call[name][blocks, :, offsets] for name in ("key_cache", "value_cache"))
        call["output"][rows] = torch.nn.functional.scaled_dot_product_attention(
            *(heads.transpose(0, 1) for heads in (queries, keys, values)),
            attn_mask=history <= history[length - len(queries) :, None],
            scale=call["scale"],
            enable_gqa=True,
        ).transpose(0, 1)
