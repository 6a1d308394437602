"""Tokens a second of vLLM's whole offline engine, with and without the plugin (docs/vllm.md).

The model has the shape of Llama 3.2 1B, and random weights. It runs on torch's own operators and on Triton
attention, without torch.compile, so vLLM's compiled extension is not needed. Each side gets a process of its
own, and they take turns, so that a drift of the machine reaches them alike.
"""

import argparse
import contextlib
import gc
import itertools
import json
import multiprocessing
import os
import statistics
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import torch
from peers import vllm_on_cpu

ON_GPU = torch.cuda.is_available()
MODEL = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "vocab_size": 128_256,
    "hidden_size": 2048,
    "intermediate_size": 8192,
    "num_hidden_layers": 16,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
}
# Without a GPU this script can only show that it works.
DRY_RUN = {"vocab_size": 1000, "hidden_size": 128, "intermediate_size": 128, "num_hidden_layers": 1}
DRY_RUN |= {"num_attention_heads": 2, "num_key_value_heads": 2}
MODES: dict[str, dict[str, Any]] = {
    "greedy": {"temperature": 0},
    "top-p": {"temperature": 0.6, "top_p": 0.9},
    "full": {
        "temperature": 0.8,
        "top_k": 50,
        "top_p": 0.9,
        "repetition_penalty": 1.1,
        "frequency_penalty": 0.2,
    },
}
OPERATORS = ("rms_norm", "fused_add_rms_norm", "rotary_embedding", "rotary_embedding_query_only")
PROMPT_LENGTH = 32

engine: Any = None
"""In a side's process, its engine."""


def randomize(model: torch.nn.Module) -> None:
    """vLLM's dummy weights give logits that are all nearly equal. These give them a deviation of 3."""
    torch.manual_seed(0)
    for name, weight in model.named_parameters():
        if weight.ndim == 1:
            weight.data.fill_(1)
        else:
            weight.data.normal_(std=(3 if "lm_head" in name else 1) / weight.shape[1] ** 0.5)


def start_engine(backend: str, folder: str, options: argparse.Namespace) -> None:
    """An empty `backend` is stock."""
    global engine
    os.environ["SAMPLING_CORE_BACKEND"] = backend
    if not ON_GPU:
        vllm_on_cpu.adapt()
    from vllm import LLM

    graphs = (
        {"cudagraph_mode": "FULL_DECODE_ONLY", "cudagraph_capture_sizes": options.rows}
        if options.graphs
        else {}
    )
    engine = LLM(
        folder,
        load_format="dummy",
        skip_tokenizer_init=True,
        dtype="bfloat16" if ON_GPU else "float32",  # On some CPUs bfloat16 needs vLLM's extension.
        max_model_len=PROMPT_LENGTH + options.tokens,
        max_num_seqs=max(options.rows),
        max_num_batched_tokens=max(options.rows) * PROMPT_LENGTH + options.tokens,
        kv_cache_memory_bytes=2**32 if ON_GPU else 2**26,
        gpu_memory_utilization=0.2,  # vLLM wants this share to be free, and two engines share the GPU.
        enable_extensible_kv_cache=False,
        enable_prefix_caching=False,
        enforce_eager=not options.graphs,
        attention_backend="TRITON_ATTN" if ON_GPU else None,
        compilation_config={"mode": 0, "custom_ops": ["none"], **graphs},
        kernel_config={
            "enable_jit_warmup": False,
            "enable_flashinfer_autotune": False,
            "enable_cutedsl_warmup": False,
            "ir_op_priority": {operator: ["native"] for operator in OPERATORS},
        },
    )
    engine.apply_model(randomize)
    through_us = engine.collective_rpc(lambda worker: hasattr(worker.model_runner.sampler, "end_start_up"))
    assert through_us == [bool(backend)], "install sampling-core with pip, so that vLLM finds its plugin"


def generate(mode: str, rows: int, length: int) -> tuple[float, list[list[int]]]:
    """Tokens a second, and each request's tokens."""
    from vllm import SamplingParams

    prompts = [{"prompt_token_ids": list(range(row, row + PROMPT_LENGTH))} for row in range(rows)]
    options = {"max_tokens": length, "ignore_eos": True, "detokenize": False} | MODES[mode]
    params = [SamplingParams(seed=row, **options) for row in range(rows)]
    # Otherwise an earlier run's garbage might be collected within this one.
    gc.collect()
    start = time.perf_counter()
    outputs = engine.generate(prompts, params, use_tqdm=False)
    seconds = time.perf_counter() - start
    tokens = [list(output.outputs[0].token_ids) for output in outputs]
    return sum(map(len, tokens)) / seconds, tokens


def measure(
    sides: list[ProcessPoolExecutor], mode: str, rows: int, options: argparse.Namespace
) -> dict[str, Any]:
    def run_both() -> list[tuple[float, list[list[int]]]]:
        return [side.submit(generate, mode, rows, options.tokens).result() for side in sides]

    # The first run compiles kernels, so only its tokens count.
    (_, stock_tokens), (_, our_tokens) = run_both()
    stock, ours = zip(*([rate for rate, _ in run_both()] for _ in range(options.repeats)), strict=True)
    return {
        "mode": mode,
        "rows": rows,
        "stock": statistics.median(stock),
        "ours": statistics.median(ours),
        "ratios": sorted(mine / theirs for theirs, mine in zip(stock, ours, strict=True)),
        "equal_requests": sum(theirs == mine for theirs, mine in zip(stock_tokens, our_tokens, strict=True)),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--backend", default="auto")
    parser.add_argument("--rows", type=int, nargs="+", default=[1, 32, 256])
    parser.add_argument("--modes", nargs="+", choices=MODES, default=list(MODES))
    parser.add_argument("--tokens", type=int, default=96, help="that each request generates")
    parser.add_argument(
        "--graphs", action="store_true", help="replay the model's decode steps as CUDA graphs"
    )
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--json", type=Path)
    options = parser.parse_args()
    os.environ |= {
        "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
        "VLLM_NO_USAGE_STATS": "1",
        "VLLM_HOST_IP": "127.0.0.1",
    }
    os.environ |= {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}
    os.environ |= {} if ON_GPU else vllm_on_cpu.ENVIRONMENT
    device = torch.cuda.get_device_name() if ON_GPU else "the CPU, with a tiny model: no rates to report"
    entries = []
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
        Path(folder, "config.json").write_text(json.dumps(MODEL if ON_GPU else MODEL | DRY_RUN))
        sides = []
        for backend in ("", options.backend):
            sides.append(stack.enter_context(ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))))
            sides[-1].submit(start_engine, backend, folder, options).result()
        print(f"On {device}. Tokens a second: stock, ours, ours over stock, and that ratio's range.")
        for mode, rows in itertools.product(options.modes, options.rows):
            entries.append(entry := measure(sides, mode, rows, options))
            stock, ours, ratios = entry["stock"], entry["ours"], entry["ratios"]
            print(
                f"{mode:<8}{rows:4} rows{stock:9.0f}{ours:9.0f}{ours / stock:7.2f}",
                f"({ratios[0]:.2f} to {ratios[-1]:.2f})  | {entry['equal_requests']} equal",
                flush=True,
            )
    if options.json:
        report = {"device": device, "graphs": options.graphs, "tokens": options.tokens, "entries": entries}
        options.json.write_text(json.dumps(report, indent=1))


if __name__ == "__main__":
    main()
