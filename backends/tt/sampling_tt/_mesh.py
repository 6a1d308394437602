"""The chips, through ttnn: tensors, launches, the exchange between shards, and traces."""

import os
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from sampling_core.backend import CapacityError, InvalidParams, StepOrderError

from ._chips import Kernel, Tensor, TensorSpec
from ._layout import TILE, Buffer
from ._options import Options
from ._own_mesh import OwnMesh
from ._programs import Programs
from ._setup import is_mock
from ._ttnn import cause_of, ttnn

_TILE = [TILE, TILE]


class MeshTrace:
    """A trace holds addresses, so it keeps what it uses from being freed and given to something else."""

    def __init__(self, device: Any, queue: int) -> None:
        self._device, self._queue = device, queue
        self.used: list[Tensor] = []
        self._id = ttnn.begin_trace_capture(device, cq_id=queue)

    def end(self) -> None:
        ttnn.end_trace_capture(self._device, self._id, cq_id=self._queue)

    def replay(self) -> None:
        if not all(tensor.is_allocated() for tensor in self.used):
            raise StepOrderError("a tensor that this replay was captured on has been deallocated")
        ttnn.execute_trace(self._device, self._id, cq_id=self._queue, blocking=False)

    def release(self) -> None:
        ttnn.release_trace(self._device, self._id)
        self.used.clear()


class Mesh:
    """The `Chips` of a ttnn mesh device, which is either borrowed from the caller or opened here."""

    def __init__(self, device: Any, options: Mapping[str, Any]) -> None:
        self._is_own = device is None or device is OwnMesh.device
        self.device = OwnMesh.acquire() if self._is_own else device
        self._recording: MeshTrace | None = None
        try:
            self._options = chosen = Options.of(self.device, options)
        except BaseException:
            self.close([])
            raise
        self._shape, self._axis, self._queue = (
            tuple(self.device.shape),
            chosen.vocab_axis,
            chosen.command_queue,
        )
        self.shards, self.cores = self._shape[self._axis], len(chosen.cores)
        self._programs = Programs(chosen.cores)
        self._has_fabric = ttnn.get_fabric_config() != ttnn.FabricConfig.DISABLED
        # Traces are replayed by the dispatch cores, which slow dispatch leaves off.
        fast_dispatch = "TT_METAL_SLOW_DISPATCH_MODE" not in os.environ
        # On a mock cluster, ttnn ends the process when it records any launch.
        self.can_capture = fast_dispatch and not is_mock() and (self.shards == 1 or self._has_fabric)
        if self.shards > 1:
            self._warn_of_exchange()

    def empty(self, spec: TensorSpec) -> Tensor:
        try:
            tensor = ttnn.allocate_tensor_on_device(
                ttnn.Shape(spec.shape),
                getattr(ttnn, spec.dtype),
                ttnn.TILE_LAYOUT if spec.tiled else ttnn.ROW_MAJOR_LAYOUT,
                self.device,
                ttnn.DRAM_MEMORY_CONFIG,
            )
        except RuntimeError as error:
            if "Out of Memory" in str(error):
                raise MemoryError(cause_of(error)) from error
            raise
        return self._keep_for_trace(tensor)

    def send(self, parts: Sequence[torch.Tensor], tiled: bool = False) -> Tensor:
        return ttnn.to_device(
            self._on_host(parts, tiled, self._axis),
            self.device,
            ttnn.DRAM_MEMORY_CONFIG,
            queue_id=self._queue,
        )

    def overwrite(self, target: Tensor, parts: Sequence[torch.Tensor]) -> None:
        tiled = target.layout == ttnn.TILE_LAYOUT
        if not tiled and len(parts[0]) < target.shape[0]:
            target = ttnn.narrow(target, 0, 0, len(parts[0]))  # This is a view, and allocates nothing.
        ttnn.copy_host_to_device_tensor(self._on_host(parts, tiled, self._axis), target, cq_id=self._queue)

    def fetch(self, tensor: Tensor) -> list[torch.Tensor]:
        if self._is_own and self.device is not OwnMesh.device:
            raise StepOrderError("the sampler has closed the mesh that it opened: read results before that")
        self.spec_of("to_torch's argument", tensor)
        parts = [part.to_torch() for part in self._parts_by_group(tensor)[0]]
        return [part.bfloat16() for part in parts] if tensor.dtype == ttnn.bfloat8_b else parts

    def spec_of(self, name: str, tensor: object) -> TensorSpec:
        if not isinstance(tensor, ttnn.Tensor):
            raise InvalidParams(
                f"{name} must be a ttnn.Tensor, got {type(tensor).__name__}: move it with sampler.from_torch"
            )
        if tensor.storage_type() != ttnn.StorageType.DEVICE or not tensor.is_allocated():
            raise InvalidParams(
                f"{name} must be on the sampler's mesh, but is on the host or was deallocated"
            )
        if tensor.device().id() != self.device.id():
            raise InvalidParams(f"{name} is on another mesh than the sampler's")
        tiled = tensor.layout == ttnn.TILE_LAYOUT
        if tiled and list(tensor.tile.tile_shape) != _TILE:
            raise InvalidParams(f"{name} must have tiles of {_TILE}, got {list(tensor.tile.tile_shape)}")
        if not tiled and tensor.is_sharded():
            raise InvalidParams(f"{name} must be interleaved in DRAM or L1, not sharded among cores")
        shape = tuple(tensor.shape)
        if tiled and tuple(tensor.padded_shape)[-1] >= shape[-1] + _TILE[1]:
            raise InvalidParams(f"{name} has whole tiles of hidden padding: give it its padded shape")
        return TensorSpec(shape, tensor.dtype.name.lower(), tiled)

    def is_allocated(self, tensor: Tensor) -> bool:
        return bool(tensor.is_allocated())

    def readable(self, logits: Tensor, empty: Callable[[TensorSpec], Tensor]) -> Tensor:
        if not logits.is_sharded():
            return logits
        copy = empty(self.spec_of("logits", logits))
        with ttnn.command_queue(self._queue):
            ttnn.to_memory_config(self._keep_for_trace(logits), ttnn.DRAM_MEMORY_CONFIG, output_tensor=copy)
        return copy

    def buffer(self, tensor: Tensor) -> Buffer:
        if not tensor.logical_volume():
            return Buffer()
        in_l1 = tensor.memory_config().buffer_type != ttnn.BufferType.DRAM
        return Buffer(self._keep_for_trace(tensor).buffer_address(), tensor.buffer_page_size(), in_l1)

    def launch(self, kernel: Kernel, arguments: list[int], state: Tensor) -> None:
        try:
            ttnn.generic_op([state, state], self._programs.describe(kernel, arguments), cq_id=self._queue)
        except RuntimeError as error:
            cause = cause_of(error)
            if "clash with L1 buffers" in cause:
                raise CapacityError(
                    f"the tensors in L1 leave no room for the {kernel.name} kernel: {cause}"
                ) from error
            if "single sub-device" in cause or "sub device cores" in cause:
                raise InvalidParams(
                    "the sampler's cores must all lie in one sub-device: name them in "
                    f"backend_options['sub_core_grids'], and it in backend_options['sub_device_id'] ({cause})"
                ) from error
            raise

    def gather(self, tensor: Tensor, axis: int, into: Tensor) -> None:
        if not self._has_fabric:
            return self._gather_through_host(tensor, axis, into)
        ttnn.all_gather(
            tensor,
            axis % len(tensor.shape),
            cluster_axis=self._axis,
            output_tensor=self._keep_for_trace(into),
            subdevice_id=self._options.sub_device_id,
            sub_core_grids=self._options.sub_core_grids,
            cq_id=self._queue,
        )

    def is_recording(self) -> bool:
        return bool(ttnn.is_trace_capture_active(self.device))

    def record(self, work: Callable[[], None], is_shared: Callable[[Tensor], bool]) -> MeshTrace:
        self._recording = trace = MeshTrace(self.device, self._queue)
        try:
            try:
                work()
            finally:
                self._recording = None
                trace.end()
        except BaseException:
            trace.release()
            raise
        trace.used = [tensor for tensor in trace.used if not is_shared(tensor)]
        return trace

    def close(self, owned: Sequence[Tensor]) -> None:
        try:
            if owned:
                # Other sub-devices may never fall idle, as a prefetcher's does not.
                own = [] if self._options.sub_device_id is None else [self._options.sub_device_id]
                ttnn.synchronize_device(self.device, cq_id=self._queue, sub_device_ids=own)
            for tensor in owned:
                ttnn.deallocate(tensor)
        finally:
            if self._is_own:
                OwnMesh.release()

    def _parts_by_group(self, tensor: Tensor) -> list[list[Tensor]]:
        """Each chip's part, on the host. A group is a line of the mesh that holds one whole vocabulary."""
        parts = ttnn.get_device_tensors(ttnn.from_device(tensor, queue_id=self._queue))
        chips = torch.arange(len(parts)).view(self._shape).movedim(self._axis, 1)
        return [[parts[chip] for chip in group] for group in chips.tolist()]

    def _gather_through_host(self, tensor: Tensor, axis: int, into: Tensor) -> None:
        """Groups may serve different requests, so each gets its own parts alone, as from `all_gather`."""
        groups = self._parts_by_group(tensor)
        joined = [torch.cat([part.to_torch() for part in group], axis) for group in groups]
        on_host = self._on_host(joined, into.layout == ttnn.TILE_LAYOUT, 1 - self._axis, into.dtype)
        ttnn.copy_host_to_device_tensor(on_host, into, cq_id=self._queue)

    def _warn_of_exchange(self) -> None:
        if not self._has_fabric:
            message = "the fabric is off, so shards exchange through the host: slowly, and with no traces"
        elif not ttnn.get_memory_view(self.device, ttnn.BufferType.L1_SMALL).total_bytes_per_bank:
            message = "the mesh has no l1_small_size, so a trace may overwrite collectives' semaphores"
        else:
            return
        warnings.warn(f"backend 'tt': {message}", RuntimeWarning, stacklevel=1)

    def _keep_for_trace(self, tensor: Tensor) -> Tensor:
        if self._recording is not None:
            self._recording.used.append(tensor)
        return tensor

    def _on_host(self, parts: Sequence[torch.Tensor], tiled: bool, along: int, dtype: Any = None) -> Tensor:
        if len(parts) == 1:
            mapper = ttnn.ReplicateTensorToMesh(self.device)
        else:
            dims = [-1 if axis == along else None for axis in range(2)]
            mapper = ttnn.ShardTensor2dMesh(self.device, self._shape, dims)
        layout = ttnn.TILE_LAYOUT if tiled else ttnn.ROW_MAJOR_LAYOUT
        return ttnn.from_torch(
            torch.cat(list(parts), -1).contiguous(), dtype, layout=layout, mesh_mapper=mapper
        )
