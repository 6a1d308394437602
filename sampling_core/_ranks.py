"""Tensor parallelism on torch.distributed, for every backend whose tensors are torch's.

Each rank computes the whole step. So ranks agree without a word, given the same logits and the same seeds.
"""

import contextlib
import hashlib
import secrets
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
import torch.distributed as dist

from ._backend import Backend
from ._errors import BackendUnavailable, InvalidParams, invalid
from ._plan import StepPlan
from ._profiling import phase
from ._result import StepResult

Tensor = torch.Tensor


class Ranks:
    def __init__(self, group: Any) -> None:
        if not (dist.is_available() and dist.is_initialized() and isinstance(group, dist.ProcessGroup)):
            raise invalid("process_group", group, "a torch.distributed group that this rank is in")
        self._group, self.count = group, dist.get_world_size(group)
        self._secret = b""

    def agree(self, settings: Mapping[str, Any]) -> None:
        """The one exchange that whole logits need: it compares the samplers, and shares a secret."""
        offers: list[Any] = [None] * self.count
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

    def gather(self, shard: Tensor, whole: Tensor | None = None) -> Tensor:
        """All ranks' columns, side by side."""
        # As bytes, since not every kind of group takes bfloat16.
        own = shard.detach().contiguous()
        parts = own.new_empty((self.count, *own.shape))
        if own.numel():
            with phase("gather"), _reporting_lost_ranks():
                dist.all_gather([_bytes(part) for part in parts], _bytes(own), self._group)
        return torch.cat(list(parts), dim=-1, out=whole)


class GatheringBackend(Backend[Tensor]):
    """Stands before a backend, which then sees whole logits where the caller gives one rank's shard."""

    def __init__(self, inner: Backend[Tensor], ranks: Ranks, shard_width: int) -> None:
        super().__init__(inner.config)
        self._inner, self._ranks, self._shard_width = inner, ranks, shard_width
        self.device, self.capabilities = inner.device, inner.capabilities

    def prepare_step(self, plan: StepPlan) -> None:
        self._inner.prepare_step(plan)

    def apply_penalties(self, logits: Tensor, bitmask: Tensor | None) -> Tensor:
        return self._inner.apply_penalties(self._ranks.gather(logits), bitmask)

    def sample(self, adjusted: Tensor, raw: Tensor | None) -> StepResult[Tensor]:
        return self._inner.sample(adjusted, None if raw is None else self._ranks.gather(raw))

    def accumulate_counts(self, tokens: Tensor, status: Tensor | None = None, undo: bool = False) -> None:
        self._inner.accumulate_counts(tokens, status, undo)

    def step(self, logits: Tensor, bitmask: Tensor | None, out: Tensor | None) -> StepResult[Tensor]:
        return self._inner.step(self._ranks.gather(logits), bitmask, out)

    def propose(self, logits: Tensor, pending: Tensor | None, bitmask: Tensor | None) -> StepResult[Tensor]:
        return self._inner.propose(self._ranks.gather(logits), pending, bitmask)

    def verify(self, logits: Tensor, drafts: Tensor, bitmask: Tensor | None) -> StepResult[Tensor]:
        return self._inner.verify(self._ranks.gather(logits), drafts, bitmask)

    def capture(
        self, logits: Tensor, bitmask: Tensor | None, out: Tensor | None
    ) -> Callable[[], StepResult[Tensor]]:
        with torch.inference_mode(False):  # A replay may come outside it.
            whole = torch.zeros(
                len(logits), self._ranks.count * self._shard_width, dtype=logits.dtype, device=logits.device
            )
        recording = self._inner.capture(whole, bitmask, out)

        def replay() -> StepResult[Tensor]:
            self._ranks.gather(logits, whole)
            return recording()

        return replay

    def close(self) -> None:
        self._inner.close()

    def describe(self, name: str, tensor: object) -> tuple[tuple[int, ...], str]:
        shape, dtype = self._inner.describe(name, tensor)
        if name not in ("logits", "raw") or not shape:
            return shape, dtype
        if shape[-1] != self._shard_width:
            raise InvalidParams(
                f"{name} has {shape[-1]} columns on this rank, but the sampler's shard_width is "
                f"{self._shard_width}: pad the last shards"
            )
        return (*shape[:-1], self._ranks.count * self._shard_width), dtype


def _bytes(tensor: Tensor) -> Tensor:
    return tensor.reshape(-1).view(torch.uint8)


@contextlib.contextmanager
def _reporting_lost_ranks() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        if isinstance(error, torch.OutOfMemoryError):
            raise
        raise BackendUnavailable(f"another rank of process_group has failed or is late: {error}") from error
