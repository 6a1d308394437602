"""What the backend needs of its chips. `_mesh.py` provides it through ttnn, and the tests on the host."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

import torch

from ._layout import Buffer

Tensor = Any
"""A `ttnn.Tensor` on the chips."""


class Kernel(NamedTuple):
    name: str
    """That of its header in `kernels/`."""
    processors: int
    """How many of each core's two data-movement processors run it."""
    workspace_bytes: int
    """The L1 memory that each processor gets for the kernel's variables."""
    has_helpers: bool = False
    """Whether the core's three compute processors run `helper.cpp` beside it."""


class TensorSpec(NamedTuple):
    shape: tuple[int, ...]
    """The shape of the part on each chip."""
    dtype: str
    tiled: bool


class Chips(Protocol):
    device: Any
    shards: int
    cores: int
    can_capture: bool

    def empty(self, spec: TensorSpec) -> Tensor: ...

    def send(self, parts: Sequence[torch.Tensor], tiled: bool = False) -> Tensor:
        """A new tensor, from one part for each shard, or from a single part that every chip gets."""

    def overwrite(self, target: Tensor, parts: Sequence[torch.Tensor]) -> None: ...

    def fetch(self, tensor: Tensor) -> list[torch.Tensor]:
        """Each shard's part."""

    def spec_of(self, name: str, tensor: object) -> TensorSpec:
        """Raises `InvalidParams`, naming the tensor, unless it is on these chips."""

    def readable(self, logits: Tensor) -> Tensor:
        """The logits themselves, or a copy made on the device in a form that the kernels read."""

    def buffer(self, tensor: Tensor) -> Buffer: ...

    def launch(self, kernel: Kernel, cores: int, arguments: list[int], state: Tensor) -> None: ...

    def gather(self, tensor: Tensor, axis: int) -> Tensor:
        """All shards' parts, joined along `axis`, on every chip."""

    def is_recording(self) -> bool: ...

    def record(self, work: Callable[[], None]) -> Callable[[], None]:
        """Trace `work`, which has run before, and return what replays it."""

    def close(self, owned: Sequence[Tensor]) -> None: ...
