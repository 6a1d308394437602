"""A distribution over a whole row, of which one shard holds some tokens."""

import math
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from .._keys import ids_of, logits_of
from .._weights import fixed_weights, log_weights, real_total
from .keys import first_keys, padded


@dataclass(frozen=True)
class Softmax:
    first: Tensor
    """The key of the first-ranked token as `[1]`, or `[0]` if the row is empty."""
    temperature: Tensor

    @cached_property
    def is_certain(self) -> bool:
        """Whether the best logit is +inf, so that the first token has all the probability (6.4)."""
        return bool((logits_of(self.first) == math.inf).any())

    @cached_property
    def best(self) -> Tensor:
        """It is 0 for an empty row."""
        return self.logits(self.first).sum(0, keepdim=True)

    def logits(self, keys: Tensor) -> Tensor:
        return torch.where(keys == self.first, 0.0, -math.inf).float() if self.is_certain else logits_of(keys)

    def log_weights(self, keys: Tensor) -> Tensor:
        return log_weights(self.logits(keys), self.best, self.temperature)

    def weights(self, keys: Tensor) -> Tensor:
        return fixed_weights(self.logits(keys), self.best, self.temperature)

    def logprobs(self, keys: Tensor, total: Tensor) -> Tensor:
        return self.log_weights(keys) - real_total(total).log()

    def top_list(self, keys: Tensor, length: int, total: Tensor) -> tuple[Tensor, Tensor]:
        """The ids and the logprobs of the first `length` among `keys` (6.3)."""
        keys = first_keys(keys, length)
        keys = keys[self.logits(keys) > -math.inf]
        is_used, keys = torch.arange(length, device=keys.device) < len(keys), padded(keys, length)
        return torch.where(is_used, ids_of(keys), -1), torch.where(
            is_used, self.logprobs(keys, total), -math.inf
        )
