"""Pinned memory on the host, from which the kernels read a plan where it lies.

Starting a copy to the GPU would cost the host more than all of the packing does.
"""

from collections import deque
from typing import NamedTuple

import torch

_LEAST_BYTES = 2**16


class _Buffer(NamedTuple):
    words: torch.Tensor
    contents: memoryview
    was_read: torch.Event


class Mailbox:
    """It has a buffer for each plan that the GPU has yet to read, so the host never waits."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._on_gpu = device, device.type == "cuda"
        self._buffers: deque[_Buffer] = deque()

    def post(self, plan: bytearray) -> torch.Tensor:
        """The plan as int32 words that a kernel can read. Call `mark_read` after the last such launch."""
        if not self._on_gpu:
            return torch.frombuffer(plan, dtype=torch.int32)
        oldest = self._buffers.popleft() if self._buffers and self._buffers[0].was_read.query() else None
        buffer = oldest if oldest and len(oldest.contents) >= len(plan) else self._new_buffer(len(plan))
        buffer.contents[: len(plan)] = plan
        self._buffers.append(buffer)
        return buffer.words

    def mark_read(self) -> None:
        """The last plan's buffer is free once the current stream has done all that it has been given."""
        if self._on_gpu:
            self._buffers[-1].was_read.record()

    def _new_buffer(self, size: int) -> _Buffer:
        words = torch.empty(max(size, _LEAST_BYTES) // 4, dtype=torch.int32, device="cpu", pin_memory=True)
        # A sampler may be dropped with a plan still unread. Once a stream has copied from a pinned buffer,
        # torch lets that stream catch up before it hands the buffer out again.
        words[:1].to(self._device, non_blocking=True)
        return _Buffer(words, words.numpy().data.cast("B"), torch.Event(self._device))
