"""Each peer's ways to take a step, put together from its own kernels. Import this after `loading.load`."""

import math
from collections.abc import Callable

import numpy as np
import torch
from flashinfer import cake_sampling as cake
from flashinfer import sampling as flashinfer
from flashinfer import topk
from tokenspeed_kernel.ops.sampling.triton import gumbel, min_p, penalties, topk_topp, topp
from vllm.v1.sample.ops.topk_topp_triton import apply_top_k_top_p_triton
from vllm.v1.worker.gpu.sample import greedy_argmax
from vllm.v1.worker.gpu.sample import gumbel as vllm_gumbel
from vllm.v1.worker.gpu.sample import min_p as vllm_min_p
from vllm.v1.worker.gpu.sample import penalties as vllm_penalties

from sampling_tools.bench.workloads import Batch

Tensor = torch.Tensor
# TokenSpeed's engine takes its one-block kernels up to this vocabulary.
_COMPACT_VOCAB = 32_768


class Engine:
    """What an engine would hold for one batch. All its requests have the first one's parameters."""

    def __init__(self, batch: Batch) -> None:
        rows, self.vocab_size = batch.logits.shape
        self.params = params = batch.requests[0].params

        def filled(value: float, dtype: torch.dtype = torch.float32) -> Tensor:
            return torch.full((rows,), value, dtype=dtype, device="cuda")

        def room(*shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
            return torch.empty((rows, *shape), dtype=dtype, device="cuda")

        int32, blocks = torch.int32, math.ceil(self.vocab_size / 1024)
        self.slots, self.out = torch.arange(rows, dtype=int32, device="cuda"), room(dtype=int32)
        self.temperature, self.top_k = filled(params.temperature), filled(params.top_k, int32)
        self.top_p, self.min_p = filled(params.top_p), filled(params.min_p)
        self.seeds, self.positions = torch.randint(2**62, (rows,), device="cuda"), filled(0, torch.int64)
        self.random = {"seed": self.seeds, "offset": self.positions}
        self.winners = room(blocks, dtype=int32), room(blocks)
        self.row_bests = room()
        self.candidates = room(blocks * 128, dtype=int32), room(blocks * 128)
        self.top_p_room = (
            *(room(blocks), room(blocks), room(blocks, dtype=int32)),
            *(room(blocks, 4), room(blocks, 4), room(blocks, 4, dtype=int32)),
            *(room(), room(), room(dtype=int32), room(4), room(4, dtype=int32), room(dtype=int32)),
        )
        if params.repetition_penalty != 1:
            history = torch.from_numpy(np.stack([request.output for request in batch.requests])).cuda()
            self.counts = room(self.vocab_size, dtype=int32).zero_()
            self.counts.scatter_add_(1, history, torch.ones_like(history, dtype=int32))
            self.bias = room(self.vocab_size, dtype=torch.bfloat16).zero_()
            self.in_prompt = room(math.ceil(self.vocab_size / 32), dtype=int32).zero_()
            self.ones, self.zeros = filled(1, int32), filled(0, int32)
            strengths = params.repetition_penalty, params.frequency_penalty, params.presence_penalty
            self.vllm_penalties = [filled(each) for each in strengths]
            self.tokenspeed_penalties = [filled(strengths[place], torch.bfloat16) for place in (1, 2, 0)]


Step = Callable[[Engine, Tensor], Tensor]


def _flashinfer_temperature(engine: Engine, logits: Tensor) -> Tensor:
    return flashinfer.sampling_from_probs(flashinfer.softmax(logits, engine.temperature), **engine.random)


def _flashinfer_top_p(engine: Engine, logits: Tensor) -> Tensor:
    odds = flashinfer.softmax(logits, engine.temperature)
    return flashinfer.top_p_sampling_from_probs(odds, engine.top_p, **engine.random)


def _flashinfer_min_p(engine: Engine, logits: Tensor) -> Tensor:
    odds = flashinfer.softmax(logits, engine.temperature)
    return flashinfer.min_p_sampling_from_probs(odds, engine.min_p, **engine.random)


def _flashinfer_cluster(engine: Engine, logits: Tensor) -> Tensor:
    odds = flashinfer.softmax(logits, engine.temperature)
    return cake.top_k_top_p_sampling_from_probs(
        odds, engine.top_k, engine.top_p, top_k_max=engine.params.top_k, out=engine.out
    )


def _flashinfer_top_k_first(engine: Engine, logits: Tensor) -> Tensor:
    values, ids = topk.top_k(logits, engine.params.top_k, sorted=True, deterministic=True)
    return ids.gather(1, _flashinfer_top_p(engine, values).long()[:, None])[:, 0]


def _tokenspeed_temperature(engine: Engine, logits: Tensor) -> Tensor:
    inputs = logits, engine.slots, engine.temperature, engine.seeds, engine.positions
    if engine.vocab_size <= _COMPACT_VOCAB:
        return gumbel.gumbel_sample_from_pools_compact(*inputs, engine.out, block_size=4096)
    return gumbel.gumbel_sample_from_pools(*inputs, *engine.winners, engine.out)


def _tokenspeed_min_p(engine: Engine, logits: Tensor) -> Tensor:
    inputs = logits, engine.slots, engine.temperature, engine.min_p, engine.seeds, engine.positions
    if engine.vocab_size <= _COMPACT_VOCAB:
        return min_p.gumbel_sample_min_p_from_pools(*inputs, engine.out)
    return min_p.gumbel_sample_min_p_from_pools_parallel(
        *inputs, *engine.winners, engine.row_bests, engine.out
    )


def _tokenspeed_top_p(engine: Engine, logits: Tensor) -> Tensor:
    inputs = logits, engine.slots, engine.temperature, engine.top_p, engine.seeds, engine.positions
    return topp.gumbel_sample_top_p_parallel_from_pools(
        *inputs, *engine.top_p_room, engine.out, block_size=1024, num_attempts=3
    )


def _tokenspeed_top_k(engine: Engine, logits: Tensor) -> Tensor:
    inputs = (
        logits,
        engine.slots,
        engine.temperature,
        engine.top_k,
        engine.top_p,
        engine.seeds,
        engine.positions,
    )
    return topk_topp.gumbel_sample_top_k_top_p_from_pools(
        *inputs, *engine.candidates, engine.out, block_size=1024, top_k_pad=64
    )


def _vllm_temperature(engine: Engine, logits: Tensor, divides: bool = True) -> Tensor:
    inputs = logits, engine.slots, engine.temperature, engine.seeds, engine.positions
    return vllm_gumbel.gumbel_sample(*inputs, divides, False)


def _vllm_filtered(engine: Engine, logits: Tensor) -> Tensor:
    logits, params = logits.float(), engine.params
    vllm_gumbel.apply_temperature(logits, engine.slots, engine.temperature)
    if params.min_p:
        vllm_min_p.apply_min_p(logits, engine.slots, engine.min_p)
    if params.top_p < 1:
        top_k = engine.top_k if params.top_k else None
        logits = apply_top_k_top_p_triton(logits, top_k, engine.top_p, has_topp_only_rows=top_k is None)
    return _vllm_temperature(engine, logits, divides=False)


def _with_penalties(draw: Step, of_vllm: bool) -> Step:
    def step(engine: Engine, logits: Tensor) -> Tensor:
        logits, slots = logits.float(), engine.slots
        if of_vllm:
            state = *engine.vllm_penalties, engine.in_prompt, engine.counts
            vllm_penalties.apply_penalties(logits, slots, engine.zeros, engine.zeros, *state)
        else:
            state = engine.counts, engine.bias, *engine.tokenspeed_penalties
            logits = penalties.apply_penalties_logit_bias_inplace(logits, slots, *state)
        tokens = draw(engine, logits)
        penalties.accumulate_counts_inplace(engine.counts, slots, tokens, engine.ones)
        return tokens

    return step


_TOP_P = {"FlashInfer": _flashinfer_top_p, "TokenSpeed": _tokenspeed_top_p, "vLLM": _vllm_filtered}
_TOP_K = {
    "FlashInfer cluster": _flashinfer_cluster,
    "FlashInfer top-k first": _flashinfer_top_k_first,
    "TokenSpeed": _tokenspeed_top_k,
    "vLLM": _vllm_filtered,
}
STEPS: dict[str, dict[str, Step]] = {
    # FlashInfer has no penalties, so it borrows TokenSpeed's kernel, or vLLM's.
    "full": {name: _with_penalties(draw, name == "vLLM") for name, draw in _TOP_K.items()}
    | {"FlashInfer cluster, vLLM's penalties": _with_penalties(_flashinfer_cluster, True)},
    "top-k+top-p": _TOP_K,
    "top-p": _TOP_P,
    "top-p-real": _TOP_P,
    "top-p-flat": _TOP_P,
    "min-p": {"FlashInfer": _flashinfer_min_p, "TokenSpeed": _tokenspeed_min_p, "vLLM": _vllm_filtered},
    "temperature": {
        "FlashInfer": _flashinfer_temperature,
        "TokenSpeed": _tokenspeed_temperature,
        "vLLM": _vllm_temperature,
    },
    "greedy": {"vLLM": lambda _, logits: greedy_argmax.greedy_argmax(logits)},
}
