"""Which columns of the logits this worker's sampler takes: all of them, or its rank's shard."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad
from vllm.v1.worker.gpu.metrics.logits import get_num_nans

from sampling_core import Status


class AllColumns:
    def __init__(self, vocab_size: int) -> None:
        self.vocab_size = self.width = vocab_size

    def sampler_arguments(self) -> dict[str, Any]:
        return {}

    def own(self, logits: Tensor) -> Tensor:
        """What the library takes, from whole rows or from a shard."""
        return logits

    def whole(self, logits: Tensor) -> Tensor:
        """What vLLM's own code takes, from whole rows or from a shard."""
        return logits

    def count_nans(self, own: Tensor) -> Any:
        return get_num_nans(own)

    def has_no_token(self, status: Tensor) -> Tensor:
        return status == Status.EMPTY


class ShardColumns(AllColumns):
    """`group` is vLLM's tensor-parallel group. A shard is known by being narrower than a whole row."""

    def __init__(self, vocab_size: int, width: int, group: Any) -> None:
        super().__init__(vocab_size)
        self.width, self._group = width, group
        self.first = group.rank_in_group * width
        self._unpadded_width = min(max(vocab_size - self.first, 0), width)

    def sampler_arguments(self) -> dict[str, Any]:
        return {"process_group": self._group.device_group, "shard_width": self.width}

    def own(self, logits: Tensor) -> Tensor:
        if logits.shape[1] != self.vocab_size:
            return logits
        columns = logits[:, self.first : self.first + self.width]
        return pad(columns, (0, self.width - self._unpadded_width), value=-torch.inf)

    def whole(self, logits: Tensor) -> Tensor:
        if logits.shape[1] == self.vocab_size:
            return logits
        gathered: Tensor = self._group.all_gather(logits)
        return gathered[:, : self.vocab_size]

    def count_nans(self, own: Tensor) -> Any:
        # vLLM's fast all-reduces are made for floats, so the counts are gathered and then summed.
        counts = get_num_nans(own[:, : self._unpadded_width])
        return self._group.all_gather(counts[None], dim=0).sum(0, dtype=counts.dtype)

    def has_no_token(self, status: Tensor) -> Tensor:
        return (status == Status.EMPTY) | (status == Status.OVERFLOW)
