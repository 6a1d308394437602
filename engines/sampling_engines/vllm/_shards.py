"""Decides whether a tensor-parallel runner samples from shards, and if so takes vLLM's gather out."""

from typing import Any

from vllm.distributed import get_tp_group
from vllm.model_executor.layers.logits_processor import LogitsProcessor
from vllm.model_executor.layers.vocab_parallel_embedding import VocabParallelEmbedding
from vllm.v1.worker.gpu.model_states.interface import ModelState

from sampling_core import SlotSampler

from ._columns import ShardColumns
from ._grammars import ShardGrammars
from ._log import logger


def choose_shard(runner: Any, backend: str) -> ShardColumns | None:
    """None if the sampler is to get whole rows. Only the server's settings count, so all ranks agree."""
    if runner.sampler is None or runner.parallel_config.tensor_parallel_size == 1:
        return None
    if (
        reason := _setting_needs_rows(runner)
        or _model_needs_rows(runner)
        or _backend_needs_rows(runner, backend)
    ):
        logger.info("sampling-core samples from the logits that vLLM gathers, because %s.", reason)
        return None
    width = _language_model(runner.model).lm_head.num_embeddings_per_partition
    logger.info("sampling-core samples from this rank's %d columns of the logits, without a gather.", width)
    return ShardColumns(runner.vocab_size, width, get_tp_group())


def leave_out_gather(runner: Any, columns: ShardColumns) -> None:
    """`GPUModelRunner.sample` asks its model state for logits, masks them twice, and calls the sampler."""
    runner.model_state.compute_sample_logits = runner.model.compute_logits_local
    runner.structured_outputs_worker = ShardGrammars(runner.structured_outputs_worker, columns)
    if runner.masked_token_ids is not None:
        places = runner.masked_token_ids - columns.first
        runner.masked_token_ids = places[(places >= 0) & (places < columns.width)]


def _setting_needs_rows(runner: Any) -> str | None:
    if runner.lora_config is not None:
        return "LoRA adds to the logits after the gather"
    if runner.speculative_config is not None and runner.speculative_config.draft_sample_method != "greedy":
        return "sampled drafts are judged against whole rows"
    return None


def _model_needs_rows(runner: Any) -> str | None:
    inner = _language_model(runner.model)
    for model in (runner.model, inner):
        if not _has_local_logits(model):
            return f"{type(model).__name__} has no compute_logits_local for its compute_logits"
    if type(runner.model_state).compute_sample_logits is not ModelState.compute_sample_logits:
        return f"{type(runner.model_state).__name__} computes them in its own way"
    head, processor = getattr(inner, "lm_head", None), getattr(inner, "logits_processor", None)
    is_plain = (
        isinstance(head, VocabParallelEmbedding)
        and isinstance(processor, LogitsProcessor)
        and head.parallel_group is None
        and head.tp_size == runner.parallel_config.tensor_parallel_size
        and not head.num_added_embeddings
        and head.num_embeddings_per_partition < processor.org_vocab_size == runner.vocab_size
    )
    return None if is_plain else "the model's head does not split just its vocabulary over the ranks"


def _backend_needs_rows(runner: Any, backend: str) -> str | None:
    # Only an open sampler tells its features, and this one takes next to no memory.
    with SlotSampler(backend, vocab_size=32, max_requests=1, device=runner.device) as probe:
        takes_shards = "shard_summaries" in probe.capabilities.features
        return None if takes_shards else f"the backend {probe.backend_name} lacks the feature shard_summaries"


def _language_model(model: Any) -> Any:
    return getattr(model, "language_model", model)


def _has_local_logits(model: Any) -> bool:
    """A class that overrides only `compute_logits`, say for a cap, inherits a local form without it."""
    for owner in (model, *type(model).__mro__):
        if "compute_logits_local" in vars(owner):
            return True
        if "compute_logits" in vars(owner):
            break
    return False
