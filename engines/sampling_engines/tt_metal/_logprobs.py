"""Logprobs in the forms that tt-metal's models read."""

import functools
from typing import Any

import torch
import ttnn

from sampling_core import StepResult

from ._layout import Layout


def logprobs_of(result: StepResult[Any], layout: Layout) -> Any:
    """Views of the result's tensors, with the four axes that models expect."""
    drawn = ttnn.reshape(result.logprobs, (1, 1, 1, layout.group_lanes))
    if not layout.lists_logprobs:
        return drawn
    top = [ttnn.reshape(each, (1, 1, *each.shape)) for each in (result.top_logprobs, result.top_ids)]
    return LogProbsResult(top[0], top[1], drawn=(drawn, result.tokens), mesh_shape=layout.mesh.shape)


class LogProbsResult:
    """Each lane's 32 best logprobs and their tokens, on the device or, after `cpu`, on the host.

    Callers look the drawn token up in these lists. Without a cap on top-k it may be less likely than all
    32, so on the host it then takes the last place.
    """

    def __init__(
        self,
        topk_logprobs: Any,
        topk_indices: Any,
        topk_logprobs_host: Any = None,
        topk_indices_host: Any = None,
        *,
        drawn: tuple[Any, ...] = (),
        mesh_shape: Any = None,
    ) -> None:
        self.topk_logprobs, self.topk_indices = topk_logprobs, topk_indices
        self._on_host = (topk_logprobs_host, topk_indices_host)
        self._drawn, self._mesh_shape = drawn, mesh_shape

    @property
    def topk_logprobs_host(self) -> Any:
        return self._host_lists[0]

    @property
    def topk_indices_host(self) -> Any:
        return self._host_lists[1]

    def cpu(self, blocking: bool = True) -> "LogProbsResult":
        tensors = (self.topk_logprobs, self.topk_indices, *self._drawn)
        logprobs, ids, *drawn = (each.cpu(blocking=blocking) for each in tensors)
        return LogProbsResult(None, None, logprobs, ids, drawn=tuple(drawn), mesh_shape=self._mesh_shape)

    def extract_user(self, user_batch_idx: int) -> "LogProbsResult":
        logprobs, ids = (_on_each_chip(each)[0][0, 0, user_batch_idx][None] for each in self._host_lists)
        return LogProbsResult(None, None, logprobs, ids)

    def to_torch_pair(self) -> tuple[torch.Tensor, torch.Tensor]:
        """The first lane's lists."""
        logprobs, ids = (_on_each_chip(each)[0].flatten(0, -2)[0] for each in self._host_lists)
        return logprobs.float(), ids.int()

    # After `cpu(blocking=False)` the values arrive later, so they are read only when the caller asks.
    @functools.cached_property
    def _host_lists(self) -> tuple[Any, ...]:
        if not self._drawn or self._on_host[0] is None:
            return self._on_host
        lists = [_on_each_chip(each) for each in self._on_host]
        for logprobs, ids, drawn, tokens in zip(*lists, *map(_on_each_chip, self._drawn), strict=True):
            tokens = tokens.flatten().int()
            is_missing = (ids[0, 0] != tokens[:, None]).all(-1)
            logprobs[0, 0, is_missing, -1] = drawn.flatten()[is_missing]
            ids[0, 0, is_missing, -1] = tokens[is_missing]
        return tuple(
            ttnn.from_host_shards([ttnn.from_torch(part) for part in parts], self._mesh_shape)
            for parts in lists
        )


def _on_each_chip(tensor: Any) -> list[torch.Tensor]:
    if isinstance(tensor, torch.Tensor):
        return [tensor]
    return [ttnn.to_torch(part).clone() for part in ttnn.get_device_tensors(tensor)]
