"""The adapter's own tensors on the mesh. Each keeps its address, so that any trace may hold it."""

import math
from typing import Any

import torch
import ttnn

from sampling_core import InvalidParams, Unsupported

from ._layout import Layout


class Tensors:
    def __init__(self, layout: Layout) -> None:
        self._layout = layout
        lanes = layout.lanes
        self.bitmask = self._sent(self._all_allowed())
        self.positions = self._sent(torch.zeros(lanes, dtype=torch.int32))
        # Every chip has all the slots, and a group's chips are told to use only those of its own lanes.
        self.rows = range(lanes) if layout.groups == 1 else self._sent(torch.arange(lanes, dtype=torch.int32))
        self.traced_tokens = self.new_tokens()
        grids = layout.sub_core_grids
        first = None if grids is None else ttnn.corerange_to_cores(grids)[0]
        self._one_core = None if first is None else ttnn.CoreRangeSet([ttnn.CoreRange(first, first)])
        self.advance_positions()  # This compiles it, before any trace exists.

    def new_tokens(self) -> Any:
        shape, layout = ttnn.Shape([1, 1, 1, self._layout.group_lanes]), ttnn.ROW_MAJOR_LAYOUT
        mesh = self._layout.mesh
        return ttnn.allocate_tensor_on_device(shape, ttnn.uint32, layout, mesh, ttnn.DRAM_MEMORY_CONFIG)

    def write_positions(self, positions: list[int]) -> None:
        self._write(self._on_host(torch.tensor(positions).int()), self.positions)

    def advance_positions(self) -> None:
        """A model may replay its own trace without calling us, and must still get new noise each time."""
        with ttnn.command_queue(self._layout.command_queue):
            ttnn.plus_one(self.positions, sub_core_grids=self._one_core)

    def write_bitmask(self, given: Any) -> None:
        """Lanes past the end of `given` may draw any token."""
        whole = self._all_allowed()
        lanes, words = whole.shape
        is_table = isinstance(given, torch.Tensor) and given.ndim == 2 and given.dtype == torch.int32
        if not is_table or len(given) > lanes or given.shape[1] < words:
            got = f"{given.dtype} {list(given.shape)}" if isinstance(given, torch.Tensor) else type(given)
            raise InvalidParams(
                f"grammar_bitmask must be a torch.int32 tensor with {words} words for each of up to {lanes} "
                f"lanes, got {got}"
            )
        whole[: len(given)] = given[:, :words]
        self._write(self._on_host(whole), self.bitmask)

    def copy_tokens(self, tokens: Any, into: Any) -> None:
        """This goes through the host, since `ttnn.copy` cannot be kept to the sampler's cores."""
        if self.is_recording():
            raise Unsupported("a draw that counts no token cannot be recorded in a trace")
        on_host = ttnn.from_device(ttnn.reshape(tokens, into.shape), queue_id=self._layout.command_queue)
        self._write(on_host, into)

    def is_recording(self) -> bool:
        return bool(ttnn.is_trace_capture_active(self._layout.mesh))

    def _all_allowed(self) -> torch.Tensor:
        words = math.ceil(self._layout.vocab_size / 32)
        return torch.full((self._layout.lanes, words), -1, dtype=torch.int32)

    def _write(self, on_host: Any, target: Any) -> None:
        ttnn.copy_host_to_device_tensor(on_host, target, cq_id=self._layout.command_queue)

    def _sent(self, values: torch.Tensor) -> Any:
        mesh, queue = self._layout.mesh, self._layout.command_queue
        return ttnn.to_device(self._on_host(values), mesh, ttnn.DRAM_MEMORY_CONFIG, queue_id=queue)

    def _on_host(self, values: torch.Tensor) -> Any:
        """Each group gets its own lanes of `values`."""
        layout = self._layout
        dims = [0 if layout.groups > 1 and axis != layout.vocab_axis else None for axis in range(2)]
        return ttnn.from_torch(
            values, mesh_mapper=ttnn.ShardTensor2dMesh(layout.mesh, tuple(layout.mesh.shape), dims)
        )
