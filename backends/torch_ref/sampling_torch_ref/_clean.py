"""Clause 2.2: logits of any type and layout as float32 without NaN."""

import math

import torch
from torch import Tensor


def clean(logits: Tensor) -> tuple[Tensor, list[bool]]:
    """A contiguous float32 copy with -inf for NaN, and which rows held one."""
    copy = logits.to(torch.float32, memory_format=torch.contiguous_format, copy=True)
    had_nan = holds_nan(copy)
    if any(had_nan):
        copy.nan_to_num_(nan=-math.inf, posinf=math.inf, neginf=-math.inf)
    return copy, had_nan


def holds_nan(logits: Tensor) -> list[bool]:
    """A flag for each row. The maximum passes a NaN on, and needs no mask as large as the logits."""
    return [math.isnan(best) for best in logits.amax(1).tolist()]
