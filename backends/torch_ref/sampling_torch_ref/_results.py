"""Results, made blank and filled in parts."""

import math

import torch
from torch import Tensor

from sampling_core import Status, StepResult


def idle_result(rows: int, max_logprobs: int, device: torch.device) -> StepResult[Tensor]:
    """What section 5 and clause 6.4 give for idle rows."""
    return StepResult(
        tokens=torch.zeros(rows, dtype=torch.int64, device=device),
        status=torch.full((rows,), Status.IDLE, dtype=torch.int32, device=device),
        logprobs=torch.full((rows,), -math.inf, dtype=torch.float32, device=device),
        ranks=torch.zeros(rows, dtype=torch.int32, device=device),
        top_ids=torch.full((rows, max_logprobs), -1, dtype=torch.int64, device=device),
        top_logprobs=torch.full((rows, max_logprobs), -math.inf, dtype=torch.float32, device=device),
    )


def copy_rows(source: StepResult[Tensor], target: StepResult[Tensor], places: Tensor | slice) -> None:
    """`target[places] = source`, field by field."""
    target.tokens[places] = source.tokens
    target.status[places] = source.status
    target.logprobs[places] = source.logprobs
    target.ranks[places] = source.ranks
    target.top_ids[places] = source.top_ids
    target.top_logprobs[places] = source.top_logprobs
