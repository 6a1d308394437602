"""The sampling mask: for each emitted token, the set that it was drawn from."""

import functools
from typing import Any

import torch
from torch import Tensor
from vllm.v1.worker.gpu.sample.output import SamplingMaskTensors

from sampling_core import SlotSampler

from ._turn import Turn


def kept_as_logits(core: SlotSampler, turn: Turn, vocab_size: int) -> Tensor:
    """`[requests, places, vocab_size]`, finite for the kept tokens: the form that vLLM packs a mask from."""
    logits, drafts = turn.logits, turn.drafts
    if drafts is None:
        masks = [core.kept(logits, turn.rows)]
    else:
        # A place past a request's end reads some other row, but no run gets there.
        places = torch.arange(drafts.max_length, device=logits.device)
        runs = (drafts.offsets[:-1, None] + places).clamp_max_(len(logits) - 1)
        masks = [
            core.kept(
                logits[runs[:, place]],
                turn.rows,
                pending=drafts.inputs[runs[:, 1 : place + 1]] if place else None,
            )
            for place in range(drafts.max_length)
        ]
    as_bytes = torch.stack(masks, dim=1).view(torch.uint8)
    return _logits_of_bytes(logits.device)[as_bytes.int()].flatten(2)[..., :vocab_size]


def mask_for_vllm(kept: Tensor, num_sampled: Tensor, largest_top_k: int) -> Any:
    requests, places, _ = kept.shape
    starts = torch.arange(0, requests * places + 1, places, dtype=torch.int32, device=kept.device)
    return SamplingMaskTensors.from_logits(kept.flatten(0, 1), starts, num_sampled, largest_top_k, places)


@functools.cache
def _logits_of_bytes(device: torch.device) -> Tensor:
    """For each value of a bitmask's byte, eight logits: 0 where the bit is set, and else -inf."""
    bits = torch.arange(256, device=device)[:, None] >> torch.arange(8, device=device) & 1
    return bits.half().log()
