"""Tokens' weights (section 3), as logarithms and in fixed point."""

import torch
from torch import Tensor

# The weight 1. The largest vocabulary, 2^20, sums to at most 2^62, and loses under 2^-22 to truncation.
UNIT = 2.0**42


def log_weights(logits: Tensor, best: Tensor, temperature: Tensor) -> Tensor:
    """`(logits - best) / temperature`, for a finite `best`."""
    # In halves: the difference may overflow although its quotient by a huge temperature does not.
    return (logits * 0.5).sub_(best * 0.5).div_(temperature * 0.5)


def fixed_weights(logits: Tensor, best: Tensor, temperature: Tensor) -> Tensor:
    """The weights in int64, whose sums are the same in any order and on any number of threads (4.5)."""
    # Anything below the clamp truncates to 0 as well, and exp is slow where it underflows.
    return log_weights(logits, best, temperature).clamp_(min=-40.0).exp_().mul_(UNIT).to(torch.int64)
