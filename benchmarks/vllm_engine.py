"""Tokens a second of vLLM's whole offline engine, with and without the plugin (docs/vllm.md).

The model has the shape of Llama 3.2 1B, and random weights. It runs on torch's own operators and on Triton
attention, without torch.compile, so vLLM's compiled extension is not needed. Each side gets a new process.
"""

import argparse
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
PROMPT_LENGTH, REPEATS = 32, 3


def randomize(model: torch.nn.Module) -> None:
    """vLLM's dummy weights give logits that are all nearly equal. These give them a deviation of 3."""
    torch.manual_seed(0)
    for name, weight in model.named_parameters():
        if weight.ndim == 1:
            weight.data.fill_(1)
        else:
            weight.data.normal_(std=(3 if "lm_head" in name else 1) / weight.shape[1] ** 0.5)


def start_engine(folder: str, options: argparse.Namespace) -> Any:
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
        dtype="bfloat16",
        max_model_len=PROMPT_LENGTH + options.tokens,
        max_num_seqs=max(options.rows),
        max_num_batched_tokens=max(options.rows) * PROMPT_LENGTH + options.tokens,
        kv_cache_memory_bytes=2**32 if ON_GPU else 2**26,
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
    return engine


def run(backend: str, folder: str, options: argparse.Namespace) -> dict[tuple[str, int], tuple[float, Any]]:
    """For each workload, the median tokens a second and the tokens. An empty `backend` is stock."""
    os.environ["SAMPLING_CORE_BACKEND"] = backend
    engine = start_engine(folder, options)
    from vllm import SamplingParams

    through_us = engine.collective_rpc(lambda worker: hasattr(worker.model_runner.sampler, "end_start_up"))
    assert through_us == [bool(backend)], "install sampling-core with pip, so that vLLM finds its plugin"
    results = {}
    for mode in options.modes:
        for rows in options.rows:
            prompts = [{"prompt_token_ids": list(range(row, row + PROMPT_LENGTH))} for row in range(rows)]
            length = {"max_tokens": options.tokens, "ignore_eos": True, "detokenize": False}
            params = [SamplingParams(seed=row, **length, **MODES[mode]) for row in range(rows)]
            rates = []
            for _ in range(1 + REPEATS):  # The first one compiles kernels.
                start = time.perf_counter()
                outputs = engine.generate(prompts, params, use_tqdm=False)
                tokens = [list(output.outputs[0].token_ids) for output in outputs]
                rates.append(sum(map(len, tokens)) / (time.perf_counter() - start))
            results[mode, rows] = statistics.median(rates[1:]), tokens
            print(
                f"{backend or 'stock'}: {mode}, {rows} rows: {[round(rate) for rate in rates[1:]]}",
                flush=True,
            )
    return results


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--backend", default="auto")
    parser.add_argument("--rows", type=int, nargs="+", default=[1, 32, 256])
    parser.add_argument("--modes", nargs="+", choices=MODES, default=list(MODES))
    parser.add_argument("--tokens", type=int, default=96, help="that each request generates")
    parser.add_argument(
        "--graphs", action="store_true", help="replay the model's decode steps as CUDA graphs"
    )
    parser.add_argument("--json", type=Path)
    options = parser.parse_args()
    os.environ |= {
        "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
        "VLLM_NO_USAGE_STATS": "1",
        "VLLM_HOST_IP": "127.0.0.1",
    }
    os.environ |= {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}
    os.environ |= {} if ON_GPU else vllm_on_cpu.ENVIRONMENT
    sides = []
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(MODEL if ON_GPU else MODEL | DRY_RUN))
        for backend in ("", options.backend):
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
                sides.append(process.submit(run, backend, folder, options).result())

    device = torch.cuda.get_device_name() if ON_GPU else "the CPU, with a tiny model: no rates to report"
    print(f"On {device}. Tokens a second: stock, ours, and ours over stock.")
    entries = []
    for (mode, rows), (stock, stock_tokens) in sides[0].items():
        ours, our_tokens = sides[1][mode, rows]
        equal = sum(theirs == mine for theirs, mine in zip(stock_tokens, our_tokens, strict=True))
        entries.append({"mode": mode, "rows": rows, "stock": stock, "ours": ours, "equal_requests": equal})
        print(f"{mode:<8}{rows:4} rows{stock:9.0f}{ours:9.0f}{ours / stock:7.2f}  | {equal} equal")
    if options.json:
        report = {"device": device, "graphs": options.graphs, "tokens": options.tokens, "entries": entries}
        options.json.write_text(json.dumps(report, indent=1))


if __name__ == "__main__":
    main()
