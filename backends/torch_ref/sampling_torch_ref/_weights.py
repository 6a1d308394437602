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


def real_total(total: Tensor) -> Tensor:
    """A sum of fixed weights in float32. It is 1 for an empty row, which keeps NaN out of its logprobs."""
    return (total.float() / FIXED_POINT_ONE).clamp(min=1.0)


def top_p_limit(total: Tensor, top_p_cut: Tensor) -> Tensor:
    """Top-p keeps a token while the weight before it is under this. It is never 0, so the first stays."""
    return (total.float() * top_p_cut).long().clamp(min=1)


def fixed_surprises(weights: Tensor, log_weights: Tensor) -> Tensor:
    """Each fixed weight times minus its logarithm, in integers too. None weighs more than 1 / e."""
    return (weights.float() * -log_weights.clamp(min=-40.0)).long()


def entropy_of(total: Tensor, surprise: Tensor) -> Tensor:
    """From the sums of fixed weights and of fixed surprises."""
    return real_total(total).log() + surprise.float() / FIXED_POINT_ONE / real_total(total)


def softmax(logits: Tensor, best: Tensor, temperature: Tensor) -> Tensor:
    """The weights over their sum, in float32."""
    total = real_total(fixed_weights(logits, best, temperature).sum(1, keepdim=True))
    return log_weights(logits, best, temperature).exp_().div_(total)
