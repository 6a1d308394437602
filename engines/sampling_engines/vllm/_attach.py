"""Puts the library in the place of a model runner's samplers, or says why this engine cannot have it."""

import functools
from typing import Any

from vllm.v1.watermarking.gpu_sampler import GPUWatermarkSampler
from vllm.v1.worker.gpu.model_runner import GPUModelRunner
from vllm.v1.worker.gpu.sample.sampler import Sampler

from sampling_core import SlotSampler, Unsupported, __version__

from .._switch import refuse, require_features
from ._columns import AllColumns, ShardColumns
from ._log import logger
from ._prompt_logprobs import PromptScorer
from ._sampler import CoreRejectionSampler, CoreSampler
from ._shards import leave_out_gather
from ._sizes import sampler_sizes, thinking_markers


def check_runner(runner: Any) -> None:
    """This much is known before the weights are loaded."""
    if not isinstance(runner, GPUModelRunner):
        refuse(f"the model runner {type(runner).__name__}, which is not vLLM's GPUModelRunner")
    if runner.parallel_config.enable_batch_sharded_sampling:
        refuse(
            "--enable-batch-sharded-sampling, which moves a request away from the rank that has its history"
        )
    if runner.model_config.use_fp64_gumbel:
        refuse("--use-fp64-gumbel, which asks for other noise than the specification's")
    if (speculation := runner.speculative_config) is None:
        return
    if (method := speculation.rejection_sample_method) not in ("standard", "block"):
        refuse(f"rejection_sample_method={method!r}, which keeps drafts that the model would not have drawn")


def attach(runner: Any, backend: str, shard: ShardColumns | None = None) -> CoreSampler | None:
    """Returns None for a runner that samples nothing, such as an early stage of a pipeline."""
    stock, stock_verifier = runner.sampler, runner.rejection_sampler
    if stock is None:
        logger.info("sampling-core has nothing to do in this worker, which draws no tokens.")
        return None
    if type(stock) not in (Sampler, GPUWatermarkSampler):
        refuse(f"this model, which brings a sampler of its own ({type(stock).__name__})")
    sizes = sampler_sizes(runner.model_config, runner.vocab_size)
    columns = shard or AllColumns(runner.vocab_size)
    core, max_logprobs = (
        _open_sampler(runner, backend, sizes | columns.sampler_arguments()),
        sizes["max_logprobs"],
    )
    speculates = stock_verifier is not None
    samples_drafts = speculates and runner.speculative_config.draft_sample_method != "greedy"
    _require_features(core, stock, speculates, samples_drafts)
    draft_logits = getattr(getattr(runner, "speculator", None), "draft_logits", None)
    runner.sampler = sampler = CoreSampler(core, columns, stock, stock_verifier, draft_logits)
    shard_head = runner.model.compute_logits_local if shard else None
    runner.prompt_logprobs_worker = PromptScorer(
        core, columns, runner.prompt_logprobs_worker, max_logprobs, shard_head
    )
    if shard:
        leave_out_gather(runner, shard)
    logger.info(
        "Sampling through sampling-core %s, with the backend %s on %s.",
        *(__version__, core.backend_name, core.device_info.name),
    )
    if speculates:
        runner.rejection_sampler = CoreRejectionSampler(sampler, stock_verifier)
    if samples_drafts:
        logger.info("sampling-core accepts sampled drafts by rejection sampling, so they change seeded text.")
    elif speculates:
        logger.info("sampling-core keeps a draft only if it is the token drawn, so drafts change no text.")
    return sampler


def _open_sampler(runner: Any, backend: str, arguments: dict[str, Any]) -> SlotSampler:
    build = functools.partial(
        SlotSampler,
        backend,
        max_requests=runner.max_num_reqs,
        device=runner.device,
        logprobs_mode=runner.sampler.logprobs_mode.partition("_")[0],
        min_tokens_yields=True,
        **arguments,
    )
    try:
        return build(thinking=thinking_markers(runner.vllm_config.reasoning_config, runner.vocab_size))
    except Unsupported:
        # If it is the markers that the backend lacks, vLLM's own sampler can take the requests with a budget.
        return build()


def _require_features(core: SlotSampler, stock: Any, speculates: bool, samples_drafts: bool) -> None:
    needs_kept = stock.return_sampling_mask or stock.logprobs_mode == "processed_logprobs"
    needed = {"device_rows": True, "score": True, "verify_packed": speculates, "kept": needs_kept}
    needed["draft_probs"] = samples_drafts
    require_features("vLLM", core.backend_name, core.capabilities.features, needed)
