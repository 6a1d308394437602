"""What the backend needs of its chips. `_mesh.py` provides it through ttnn."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

import torch

from ._layout import Buffer

Tensor = Any
"""A `ttnn.Tensor` on the chips."""


class Kernel(NamedTuple):
    name: str
    processors: int
    """How many of each core's two data-movement processors run it."""
    workspace_bytes: int
    """Of L1, for each processor."""
    helped: bool = False
    """Whether the core's three compute processors run `helper.cpp` beside it."""


SCAN = Kernel("scan", 2, 88 * 1024)
PENALTIES = Kernel("penalties", 2, 72 * 1024)
SHORTLIST = Kernel("shortlist", 1, 112 * 1024)
FINISH = Kernel("finish", 1, 112 * 1024)
UPDATE = Kernel("update", 1, 8 * 1024)


class Layout(NamedTuple):
    shape: tuple[int, ...]
    """On each chip."""
    dtype: str
    tiled: bool


class Chips(Protocol):
    device: Any
    shards: int
    cores: int
    can_capture: bool

    def empty(self, layout: Layout) -> Tensor: ...

    def send(self, parts: Sequence[torch.Tensor], tiled: bool = False) -> Tensor:
        """One part for each shard, or a single one for all."""

    def overwrite(self, target: Tensor, parts: Sequence[torch.Tensor]) -> None: ...

    def fetch(self, tensor: Tensor) -> list[torch.Tensor]:
        """Each shard's part."""

    def layout_of(self, name: str, tensor: object) -> Layout:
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
