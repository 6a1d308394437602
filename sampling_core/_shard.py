"""One rank's share of the vocabulary, and its way to the other ranks."""

from collections.abc import Callable
from dataclasses import dataclass

import torch

Tensor = torch.Tensor


@dataclass(frozen=True, kw_only=True)
class Shard:
    """What a backend with the feature "shard_summaries" is told of its `process_group`."""

    rank: int
    count: int
    width: int
    """Of every rank's logits, padding included."""
    vocab_size: int
    gather: Callable[[Tensor], Tensor]
    """One collective: every rank's tensor, along a new first axis. It raises if a rank is lost."""
    can_record: bool = False
    """Whether a CUDA graph can hold `gather`."""

    @property
    def tokens(self) -> range:
        """The ids of this rank's columns. There are none if all of them are padding."""
        first, end = (min(each * self.width, self.vocab_size) for each in (self.rank, self.rank + 1))
        return range(first, end)

    def gather_columns(self, own: Tensor, whole: Tensor | None = None) -> Tensor:
        """All ranks' columns side by side, in one collective."""
        return torch.cat(list(self.gather(own)), dim=-1, out=whole)

    def gather_adjusted(self, own: Tensor, is_lifted: Tensor | None) -> Tensor:
        """The result of `apply_penalties`, from each rank's float32 `[rows, len(tokens)]`.

        Where 2.9 applies, a rank has lifted the ban on its stop ids in the rows in which it had nothing else
        left, and `is_lifted` flags those. That stands only if the other ranks have nothing else either.
        """
        own = torch.nn.functional.pad(own, (0, self.width + 1 - own.shape[1]), value=-torch.inf)
        if is_lifted is not None:
            own[:, -1] = is_lifted
        gathered = self.gather(own)
        parts, lifted = gathered[..., :-1], gathered[..., -1:] == 1
        if is_lifted is not None:
            parts = parts.masked_fill(lifted & ~lifted.all(0), -torch.inf)
        return torch.cat(list(parts), dim=-1)[:, : self.vocab_size].contiguous()

    def gather_kept(self, own: Tensor) -> Tensor:
        """The result of `kept`, from each rank's bitmask of the whole vocabulary with only its own bits."""
        # Shards that are no multiple of 32 wide share a word with their neighbours.
        words, room = own.shape[1], self.width // 32 + 2
        firsts = [min(rank * self.width // 32, words) for rank in range(self.count)]
        whole = torch.nn.functional.pad(own, (0, room))
        parts = self.gather(whole[:, firsts[self.rank] : firsts[self.rank] + room])
        for first, part in zip(firsts, parts, strict=True):
            whole[:, first : first + room] |= part
        return whole[:, :words].contiguous()
