"""Makes every call that an executor can cause under its settings, and no other, before it serves.

TokenSpeed's own trial steps never prefill, and some servers make none.
"""

from types import SimpleNamespace
from typing import Any

import torch
from tokenspeed.runtime.sampling.sampling_batch_info import SamplingBatchInfo
from tokenspeed.runtime.sampling.tree_verify import TreeVerifyBatch


def warm_up(executor: Any) -> None:
    config, backend = executor.config, executor.sampling_backend
    if config.pp_rank != config.pp_size - 1:  # Only a pipeline's last stage samples.
        return
    width, device = backend.config.max_draft_tokens_per_req, executor.device
    logits = torch.zeros(width, config.vocab_size, dtype=_logits_dtype(executor.model_runner), device=device)
    candidates = executor.input_buffers.input_ids_buf.new_zeros(1, width)
    # No request ever has pool index 0, so this row is idle.
    batch = SamplingBatchInfo(
        req_pool_indices=torch.zeros(1, dtype=torch.int64, device=device),
        draft_probs=executor.runtime_states.draft_probs,
    )
    # A server with trees has no mixed batches, which alone would verify chains there.
    trees = executor.tree_spec
    tree = None if trees is None else TreeVerifyBatch(trees.parent_buf[:1], trees.depth_buf[:1])

    def calls() -> list[Any]:
        results = [backend.sample(SimpleNamespace(next_token_logits=logits[:1]), batch)]
        if width > 1 and not config.prefill_only:
            output = SimpleNamespace(next_token_logits=logits)
            results.append(backend.verify(output, batch, candidates, tree=tree))
        return results

    backend.core.warm_up(calls)


def _logits_dtype(model_runner: Any) -> Any:
    """Logits have the type of the head's weights, or the model's if those are quantized."""
    weights = getattr(getattr(model_runner.model, "lm_head", None), "weight", None)
    if weights is not None and weights.dtype in (torch.bfloat16, torch.float16, torch.float32):
        return weights.dtype
    return model_runner.model_config.dtype
