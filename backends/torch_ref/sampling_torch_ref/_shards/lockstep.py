"""Runs each row's side of the protocol as a generator, so that all rows share each collective."""

from collections.abc import Generator, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor

from sampling_core.backend import Shard

R = TypeVar("R")
Talk = Generator[Tensor, Tensor, R]
"""It yields this shard's int64 message, is sent those of all shards, and in the end returns an R."""


def exchange(*parts: Tensor) -> Talk[Sequence[Tensor]]:
    """Send tensors of one axis. Each comes back as `[shards, length]`."""
    gathered = yield torch.cat(parts)
    return gathered.split_with_sizes([len(part) for part in parts], dim=1)


def in_lockstep(talks: Sequence[Talk[R]], shard: Shard) -> list[R]:
    """The talks must agree in the number of their messages, and in the length of each."""
    replies: Sequence[Any] = [None] * len(talks)
    while True:
        messages, results = [], []
        for talk, reply in zip(talks, replies, strict=True):
            try:
                messages.append(talk.send(reply))
            except StopIteration as end:
                results.append(end.value)
        if not messages:
            return results
        replies = shard.gather(torch.stack(messages)).unbind(1)
