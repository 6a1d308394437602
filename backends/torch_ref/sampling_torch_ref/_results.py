"""Makes blank results, and copies one result into another."""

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


def copy_result(source: StepResult[Tensor], target: StepResult[Tensor]) -> None:
    for name in ("tokens", "status", "logprobs", "ranks", "top_ids", "top_logprobs"):
        getattr(target, name).copy_(getattr(source, name))
