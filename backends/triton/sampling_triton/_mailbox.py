"""Pinned memory on the host, from which the kernels read a plan where it lies.

Starting a copy to the GPU would cost the host more than all of the packing does. Asking the GPU how far it
has come is dear too, so plans fill a buffer one after the other, and we ask only when it is full.
"""

from collections import deque
from collections.abc import Callable
from typing import NamedTuple

import torch

_LEAST_BYTES = 2**16
# No two plans share a line of the GPU's caches.
_ALIGNMENT = 128


class _Buffer(NamedTuple):
    words: torch.Tensor
    contents: memoryview


class Mailbox:
    """It keeps each buffer that the GPU has yet to read, so the host never waits."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._on_gpu = device, device.type == "cuda"
        self._filling, self._used = _Buffer(torch.empty(0, dtype=torch.int32), memoryview(bytearray())), 0
        self._full: deque[tuple[_Buffer, Callable[[], bool]]] = deque()

    def post(self, plan: bytearray) -> tuple[torch.Tensor, int]:
        """The int32 buffer that now holds the plan, and its first word there.

        Launch the kernels that read it before you post another.
        """
        if self._used + len(plan) > len(self._filling.contents):
            self._change_buffer(len(plan))
        start = self._used
        self._filling.contents[start : start + len(plan)] = plan
        self._used += len(plan) + -len(plan) % _ALIGNMENT
        return self._filling.words, start // 4

    def _change_buffer(self, size: int) -> None:
        free = None
        while self._full and self._full[0][1]():
            free, _ = self._full.popleft()
        if free is None or len(free.contents) < size:
            free = self._new_buffer(max(size, _LEAST_BYTES))
        self._full.append((self._filling, self._mark_stream()))
        self._filling, self._used = free, 0

    def _mark_stream(self) -> Callable[[], bool]:
        """Returns a test of whether every kernel that was launched before this call has ended."""
        if not self._on_gpu:
            return lambda: True
        event: torch.cuda.Event = torch.cuda.current_stream(self._device).record_event()
        return event.query

    def _new_buffer(self, size: int) -> _Buffer:
        words = torch.empty(size // 4, dtype=torch.int32, device="cpu", pin_memory=self._on_gpu)
        # A sampler may be dropped with a plan still unread. Once a stream has copied from a pinned buffer,
        # torch lets that stream catch up before it hands the buffer out again.
        words[:1].to(self._device, non_blocking=True)
        return _Buffer(words, words.numpy().data.cast("B"))
