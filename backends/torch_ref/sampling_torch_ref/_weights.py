"""Tokens' weights (section 3), as logarithms and in fixed point."""

import torch
from torch import Tensor

# The integer that stands for a weight of 1, the best token's. The weights of the largest vocabulary, 2^20
# tokens, then sum to at most 2^62, which fits int64. Truncating them changes the sum by less than 2^-22.
FIXED_POINT_ONE = 2.0**42
GREEDY_BELOW = 1e-5


def log_weights(logits: Tensor, best: Tensor, temperature: Tensor) -> Tensor:
    """`(logits - best) / temperature`, for a finite `best`."""
    # All three are halved, because the difference may overflow although its quotient does not.
    return (logits * 0.5).sub_(best * 0.5).div_(temperature * 0.5)


def fixed_weights(logits: Tensor, best: Tensor, temperature: Tensor) -> Tensor:
    """The weights in int64, whose sums are the same in any order and on any number of threads (4.5)."""
    # Anything below the clamp truncates to 0 as well, and exp is slow where it underflows.
    return (
        log_weights(logits, best, temperature).clamp_(min=-40.0).exp_().mul_(FIXED_POINT_ONE).to(torch.int64)
    )


def softmax(logits: Tensor, best: Tensor, temperature: Tensor) -> Tensor:
    """The weights over their sum, in float32."""
    total = fixed_weights(logits, best, temperature).sum(1, keepdim=True).float() / FIXED_POINT_ONE
    return log_weights(logits, best, temperature).exp_().div_(total)
