"""Runs vLLM's own sampler on the rows of the handed-over requests alone, and merges what it gives."""

import dataclasses
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from vllm.utils.gpu_sync_debug import gpu_sync_allowed
from vllm.utils.torch_utils import async_tensor_h2d
from vllm.v1.outputs import LogprobsTensors

from ._logprobs import widened

Call = Callable[[Tensor, Any], Any]
"""One of vLLM's samplers: it takes logits and an `InputBatch`, and returns a `SamplerOutput`."""


def sample_into(output: Any, logits: Tensor, batch: Any, chosen: NDArray[np.intp], by_stock: Call) -> None:
    """Replace the `chosen` requests' entries in `output`, whose tensors are shared and stay unwritten."""

    def on_device(indices: NDArray[Any], dtype: torch.dtype = torch.int64) -> Any:
        return async_tensor_h2d(indices, logits.device, dtype)

    offsets = _offsets_on_host(batch, len(logits))
    lengths = np.diff(offsets)[chosen]
    own_offsets = np.concatenate(([0], lengths.cumsum())).astype(np.int32)
    # For each row of logits that is handed over: its request, and its place in that request's run.
    owners = chosen.repeat(lengths)
    places = np.arange(len(owners)) - own_offsets[:-1].repeat(lengths)
    requests, rows = on_device(chosen), on_device(offsets[owners] + places)
    # These are all the fields that vLLM's samplers read by request or by row.
    own_batch = dataclasses.replace(
        batch,
        num_reqs=len(chosen),
        idx_mapping=batch.idx_mapping[requests],
        idx_mapping_np=batch.idx_mapping_np[chosen],
        seq_lens=batch.seq_lens[requests],
        seq_lens_cpu_upper_bound=torch.from_numpy(batch.seq_lens_cpu_upper_bound.numpy()[chosen]),
        cu_num_logits=on_device(own_offsets, torch.int32),
        cu_num_logits_np=own_offsets,
        expanded_idx_mapping=batch.expanded_idx_mapping[rows],
        expanded_local_pos=batch.expanded_local_pos[rows],
        logits_indices=batch.logits_indices[rows],
    )
    theirs = by_stock(logits[rows], own_batch)

    for name in ("sampled_token_ids", "num_sampled", "num_rejected"):
        setattr(output, name, _replaced(getattr(output, name), requests, getattr(theirs, name)))
    shape = output.sampled_token_ids.shape
    if theirs.logprobs_tensors is not None:
        targets = on_device(owners * shape[1] + places)
        output.logprobs_tensors = _merged_logprobs(
            output.logprobs_tensors, targets, theirs.logprobs_tensors, shape
        )
    if theirs.sampling_mask_tensors is not None:
        targets = on_device((chosen[:, None] * shape[1] + np.arange(shape[1])).ravel())
        output.sampling_mask_tensors = _merged_masks(
            output.sampling_mask_tensors, targets, theirs.sampling_mask_tensors
        )


def _offsets_on_host(batch: Any, total: int) -> Any:
    # Adaptive verification shares out the drafts on the device, and only it sets this field.
    if batch.max_query_len is None and batch.cu_num_logits_np[-1] == total:
        return batch.cu_num_logits_np
    with gpu_sync_allowed():
        return batch.cu_num_logits.cpu().numpy()


def _merged_logprobs(ours: Any, targets: Tensor, theirs: Any, shape: tuple[int, int]) -> Any:
    if ours is None:
        rows = shape[0] * shape[1]
        ours = LogprobsTensors(
            *(tensor.new_zeros(rows, *tensor.shape[1:]) for tensor in theirs[:3]),
            list(range(0, rows + 1, shape[1])),
        )
    width = max(ours.logprobs.shape[1], theirs.logprobs.shape[1])
    mine, others = (
        (*widened(each.logprob_token_ids, each.logprobs, width), each.selected_token_ranks)
        for each in (ours, theirs)
    )
    merged = (_replaced(old, targets, new) for old, new in zip(mine, others, strict=True))
    return LogprobsTensors(*merged, ours.cu_num_generated_tokens)


def _merged_masks(ours: Any, targets: Tensor, theirs: Any) -> Any:
    # vLLM reads a set from the bitmask if the list of ids is too narrow for it, so narrowing loses nothing.
    width = min(ours.token_ids.shape[1], theirs.token_ids.shape[1])
    return ours._replace(
        token_ids=_replaced(ours.token_ids[:, :width], targets, theirs.token_ids[:, :width]),
        packed_mask=_replaced(ours.packed_mask, targets, theirs.packed_mask),
        counts=_replaced(ours.counts, targets, theirs.counts),
    )


def _replaced(tensor: Tensor, rows: Tensor, values: Tensor) -> Tensor:
    return tensor.index_copy(0, rows, values.to(tensor.dtype))
