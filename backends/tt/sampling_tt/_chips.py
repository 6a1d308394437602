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
    workspace_bytes: int
    """The L1 memory that each core needs for the kernel's variables."""
    logit_dtype: str = ""
    """For a kernel that gives jobs to the vector unit, the type of the logits in them."""


class TensorSpec(NamedTuple):
    shape: tuple[int, ...]
    """The shape of the part on each chip."""
    dtype: str
    tiled: bool


class Trace(Protocol):
    def replay(self) -> None: ...

    def release(self) -> None: ...


class Chips(Protocol):
    device: Any
    shards: int
    cores: int
    can_capture: bool

    def empty(self, spec: TensorSpec) -> Tensor: ...

    def send(self, parts: Sequence[torch.Tensor], tiled: bool = False) -> Tensor:
        """A new tensor, from one part for each shard, or from a single part that every chip gets."""

    def overwrite(self, target: Tensor, parts: Sequence[torch.Tensor]) -> None:
        """Parts with fewer rows than a row-major target overwrite its first ones."""

    def fetch(self, tensor: Tensor) -> list[torch.Tensor]:
        """Each shard's part."""

    def spec_of(self, name: str, tensor: object) -> TensorSpec:
        """Raises `InvalidParams`, naming the tensor, unless it is on these chips."""

    def readable(self, logits: Tensor, empty: Callable[[TensorSpec], Tensor]) -> Tensor:
        """The logits themselves, or if the kernels cannot read those, a copy in a tensor from `empty`."""

    def buffer(self, tensor: Tensor) -> Buffer: ...

    def launch(self, kernel: Kernel, arguments: list[int], state: Tensor) -> None:
        """Runs the kernel on all cores, so that its program is the same whatever its arguments are."""

    def gather(self, tensor: Tensor, axis: int, into: Tensor) -> None:
        """Joins all shards' parts along `axis`, on every chip."""

    def is_allocated(self, tensor: Tensor) -> bool: ...

    def is_recording(self) -> bool: ...

    def record(self, work: Callable[[], None], is_shared: Callable[[Tensor], bool]) -> Trace:
        """Trace `work`, which has run before. The trace holds all its tensors but the shared ones."""

    def close(self, owned: Sequence[Tensor]) -> None: ...
