"""Which tokens a tensor's columns stand for: the whole vocabulary, or one shard of it."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True)
class Columns:
    tokens: range

    @property
    def width(self) -> int:
        """torch cannot reduce over no columns, so a shard that is all padding has one, which is -inf."""
        return max(len(self.tokens), 1)

    def without_padding(self, logits: Tensor) -> Tensor:
        """Clause 2.1, for logits that begin with these columns."""
        return (
            logits.detach()[:, : self.width] if self.tokens else logits.new_full((len(logits), 1), -math.inf)
        )

    def holds(self, ids: Tensor) -> Tensor:
        return (ids >= self.tokens.start) & (ids < self.tokens.stop)

    def find(self, rows: Tensor, ids: Tensor) -> tuple[tuple[Tensor, Tensor], Tensor]:
        """Where those of the (row, token) pairs lie that these columns hold, and which pairs they are."""
        is_held = self.holds(ids)
        return (rows[is_held], ids[is_held] - self.tokens.start), is_held

    def ban_zero_bits(self, logits: Tensor, words: Tensor) -> None:
        """`words` is a bitmask of the whole vocabulary. Tokens past its end are banned (2.6)."""
        first_word, lane = divmod(self.tokens.start, 32)
        words = words[:, first_word : math.ceil(self.tokens.stop / 32), None]
        shifts = torch.arange(32, dtype=torch.int32, device=words.device)
        bits = (words >> shifts).bitwise_and_(1).flatten(1)[:, lane : lane + self.width]
        logits[:, : bits.shape[1]].masked_fill_(bits.logical_not(), -math.inf)
        logits[:, bits.shape[1] :] = -math.inf
