"""Converts between torch's tensors and those on the chips, and describes the caller's."""

import torch

from sampling_core.backend import InvalidParams

from ._chips import Chips, Tensor

_LOGITS = ("logits", "adjusted", "raw")
_LISTS = (
    *("out", "tokens", "pending", "rows", "positions", "inputs", "offsets", "parents"),
    *("temperature", "top_k", "top_p", "min_p"),
)


class Tensors:
    """Tiled tensors are logits, and a mesh shards them. Row-major ones are the same on every chip."""

    def __init__(self, chips: Chips, vocab_size: int, shard_width: int) -> None:
        self._chips, self._vocab_size, self._shard_width = chips, vocab_size, shard_width

    def from_torch(self, tensor: torch.Tensor) -> Tensor:
        tensor = tensor.detach().cpu()
        if not tensor.is_floating_point():
            return self._send_integers(tensor)
        if tensor.dtype == torch.float32 and tensor.ndim == 1:
            return self._chips.send([tensor])
        if tensor.dtype == torch.float16:  # ttnn has no such type, and float32 holds every value.
            tensor = tensor.float()
        if tensor.dtype not in (torch.bfloat16, torch.float32) or tensor.ndim < 2:
            raise InvalidParams(
                "from_torch takes logits of two axes or more in bfloat16, float16 or float32, or "
                f"parameters in float32, got {tensor.dtype} of shape {list(tensor.shape)}"
            )
        return self._chips.send(self._split(tensor[None, None] if tensor.ndim == 2 else tensor), tiled=True)

    def to_torch(self, tensor: Tensor) -> torch.Tensor:
        parts, spec = self._chips.fetch(tensor), self._chips.spec_of("to_torch's argument", tensor)
        whole = parts[0].view(torch.int32) if spec.dtype == "uint32" else parts[0]
        if spec.tiled and len(parts) > 1:
            whole = torch.cat(parts, dim=-1)[..., : self._vocab_size]
        return whole.reshape(_without_leading_ones(whole.shape, is_list=spec.dtype == "uint32"))

    def describe(self, name: str, tensor: object) -> tuple[tuple[int, ...], str]:
        shape, dtype, tiled = self._chips.spec_of(name, tensor)
        if tiled != (name in _LOGITS):
            raise InvalidParams(f"{name} must be in {'row-major' if tiled else 'tile'} layout")
        if name in _LOGITS and self._chips.shards > 1:
            if shape[-1] != self._shard_width:
                raise InvalidParams(
                    f"{name} has {shape[-1]} columns on each chip, but the sampler's shard_width is "
                    f"{self._shard_width}"
                )
            shape = (*shape[:-1], self._vocab_size)
        # A bfloat8_b value is a bfloat16 value.
        dtype = "bfloat16" if dtype == "bfloat8_b" else dtype
        return _without_leading_ones(shape, is_list=name in _LISTS), dtype

    def _send_integers(self, tensor: torch.Tensor) -> Tensor:
        if tensor.dtype in (torch.int64, torch.uint32):
            # ttnn has no wider integers. An id outside the vocabulary must stay outside it (7.2).
            wide = tensor.long()
            tensor = torch.where((wide >= -(2**31)) & (wide < 2**32), wide, -1).int()
        if tensor.dtype != torch.int32:
            raise InvalidParams(f"from_torch takes bitmasks and ids in int32 or int64, got {tensor.dtype}")
        return self._chips.send([tensor])

    def _split(self, logits: torch.Tensor) -> list[torch.Tensor]:
        if self._chips.shards == 1:
            return [logits]
        if logits.shape[-1] < self._vocab_size:
            raise InvalidParams(
                f"logits has {logits.shape[-1]} columns, but vocab_size is {self._vocab_size}"
            )
        # This cuts off padding that no chip has room for, or adds what is missing.
        padding = self._chips.shards * self._shard_width - logits.shape[-1]
        return list(torch.split(torch.nn.functional.pad(logits, (0, padding)), self._shard_width, dim=-1))


def _without_leading_ones(shape: tuple[int, ...], is_list: bool) -> tuple[int, ...]:
    """Models give four axes: `[1, 1, rows, width]`, and `[1, 1, 1, rows]` for a list of tokens."""
    if len(shape) != 4 or shape[:2] != (1, 1):
        return tuple(shape)
    return tuple(shape[3:] if is_list and shape[2] == 1 else shape[2:])
