"""Guard values around the tensors that a backend allocates, which show a write out of bounds."""

from collections.abc import Callable
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from ..spec.mismatch import require_equal

# Wide enough that a stray write lands in the guard, and not in the memory behind it.
_GUARD_BYTES = 2**20
_GUARD = 0xA5
_ALLOCATORS = {
    *(torch.empty, torch.zeros, torch.full, torch.empty_like, torch.zeros_like, torch.full_like),
    *(torch.Tensor.new_empty, torch.Tensor.new_zeros, torch.Tensor.new_full),
}


class Fences(TorchFunctionMode):
    """Within this context, torch's allocators put each new tensor between two runs of guard bytes."""

    def __init__(self) -> None:
        super().__init__()
        self._buffers: list[torch.Tensor] = []

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, arguments: Any = (), options: Any = None
    ) -> Any:
        made = function(*arguments, **(options or {}))
        if function not in _ALLOCATORS or (options or {}).get("pin_memory") or "out" in (options or {}):
            return made
        if not made.numel() or not made.is_contiguous():
            return made
        buffer = made.new_full((made.nbytes + 2 * _GUARD_BYTES,), _GUARD, dtype=torch.uint8)
        self._buffers.append(buffer)
        return buffer[_GUARD_BYTES:-_GUARD_BYTES].view(made.dtype).view(made.shape).copy_(made)

    def require_intact(self, call: str) -> None:
        """Call this outside the context."""
        guards = (side for each in self._buffers for side in (each[:_GUARD_BYTES], each[-_GUARD_BYTES:]))
        overwritten = sum(int((guard != _GUARD).sum()) for guard in guards)
        require_equal("5", f"number of guard bytes overwritten by {call}", overwritten, 0)
