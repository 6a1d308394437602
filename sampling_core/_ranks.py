"""Tensor parallelism on torch.distributed, for every backend whose tensors are torch's.

Every rank works out the result itself, from the same seeds and from what all of them have exchanged.
"""

import contextlib
import hashlib
import re
import secrets
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
import torch.distributed as dist

from ._backend import Backend
from ._errors import BackendUnavailable, InvalidParams, invalid
from ._profiling import phase
from ._result import StepResult
from ._shard import Shard

Tensor = torch.Tensor

# gloo and NCCL give these failures no type of their own, so only their words tell them from a local fault.
_LOST_RANK = re.compile(
    r"by peer|broken pipe|socket (unexpectedly )?closed|timed out|collective operation timeout|"
    r"application timeout|remote process exited",
    re.IGNORECASE,
)


class Ranks:
    def __init__(self, group: Any) -> None:
        if not (dist.is_available() and dist.is_initialized() and isinstance(group, dist.ProcessGroup)):
            raise invalid("process_group", group, "a torch.distributed group that this rank is in")
        self._group, self._count = group, dist.get_world_size(group)
        self._secret = b""
        # Newer versions of torch have renamed this call, and warn of the old name.
        self._all_gather = getattr(dist, "all_gather_single", dist.all_gather_into_tensor)

    def agree(self, settings: Mapping[str, Any]) -> None:
        """The one exchange that whole logits need: it compares the samplers, and shares a secret."""
        offers: list[Any] = [None] * self._count
        with _reporting_lost_ranks():
            dist.all_gather_object(offers, (dict(settings), secrets.token_bytes(32)), self._group)
        first, self._secret = offers[0]
        for rank, (theirs, _) in enumerate(offers):
            for name, value in theirs.items():
                if value != first[name]:
                    raise InvalidParams(f"{name} is {first[name]!r} on rank 0, but {value!r} on rank {rank}")

    def seed(self, admitted: int) -> int:
        """For an unseeded request that follows so many others."""
        digest = hashlib.blake2b(admitted.to_bytes(8, "little"), digest_size=8, key=self._secret).digest()
        return int.from_bytes(digest, "little")

    def shard(self, width: int, vocab_size: int) -> Shard:
        if width * self._count < vocab_size:
            raise InvalidParams(
                f"shard_width is {width}, so {self._count} ranks cannot hold a vocab_size of {vocab_size}"
            )
        return Shard(
            rank=dist.get_rank(self._group),
            count=self._count,
            width=width,
            vocab_size=vocab_size,
            gather=self._gather,
            can_record="nccl" in dist.get_backend(self._group),
        )

    def _gather(self, own: Tensor) -> Tensor:
        parts = own.new_empty((self._count, *own.shape))
        if own.numel():
            with phase("gather"), _reporting_lost_ranks():
                self._all_gather(_bytes(parts), _bytes(own.detach().contiguous()), self._group)
        return parts


class WholeLogits:
    """The way from the caller's logits to the backend, where the caller has every column."""

    def __init__(self, backend: Backend[Any]) -> None:
        self._backend = backend

    def describe(self, name: str, tensor: object) -> tuple[tuple[int, ...], str]:
        """A tensor's shape and type, with the columns of all ranks."""
        return self._backend.describe(name, tensor)

    def hand_on(self, logits: Any) -> Any:
        return logits

    def capture(self, logits: Any, bitmask: Any, out: Any) -> Callable[[], StepResult[Any]]:
        return self._backend.capture(logits, bitmask, out)


class ShardedLogits(WholeLogits):
    """The same where the caller has one rank's shard, and the backend takes that."""

    def __init__(self, backend: Backend[Tensor], shard: Shard) -> None:
        super().__init__(backend)
        self._shard = shard

    def describe(self, name: str, tensor: object) -> tuple[tuple[int, ...], str]:
        shape, dtype = super().describe(name, tensor)
        if name not in ("logits", "raw") or not shape:
            return shape, dtype
        if shape[-1] != self._shard.width:
            raise InvalidParams(
                f"{name} has {shape[-1]} columns on this rank, but the sampler's shard_width is "
                f"{self._shard.width}: pad the last shards"
            )
        return (*shape[:-1], self._shard.count * self._shard.width), dtype


class GatheredLogits(ShardedLogits):
    """The same for a backend that needs every column."""

    def hand_on(self, logits: Tensor) -> Tensor:
        return self._shard.gather_columns(logits)

    def capture(
        self, logits: Tensor, bitmask: Tensor | None, out: Tensor | None
    ) -> Callable[[], StepResult[Tensor]]:
        with torch.inference_mode(False):  # A replay may come outside it.
            whole = logits.new_zeros(len(logits), self._shard.count * self._shard.width)
        recording = super().capture(whole, bitmask, out)

        def replay() -> StepResult[Tensor]:
            self._shard.gather_columns(logits, whole)
            return recording()

        return replay


def _bytes(tensor: Tensor) -> Tensor:
    """Not every kind of group takes bfloat16."""
    return tensor.reshape(-1).view(torch.uint8)


@contextlib.contextmanager
def _reporting_lost_ranks() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        if not _LOST_RANK.search(str(error)):
            raise
        raise BackendUnavailable(f"another rank of process_group has failed or is late: {error}") from error
