"""The chips, through ttnn: tensors, launches, the exchange between shards, and traces."""

import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from sampling_core.backend import BackendUnavailable, InvalidParams, StepOrderError

from ._chips import Kernel, Tensor, TensorSpec
from ._declarations import KERNELS, source_of
from ._layout import TILE, Buffer
from ._setup import is_mock, set_defaults

set_defaults()

import ttnn  # noqa: E402

_TRACE_REGION_BYTES = 16 * 2**20
_SOURCE_CODE = ttnn.KernelDescriptor.SourceType.SOURCE_CODE
_TILE = [TILE, TILE]


class _OwnMesh:
    """All the chips, opened for samplers that were given none. A chip cannot be opened twice."""

    device: Any = None
    users = 0

    @classmethod
    def acquire(cls) -> Any:
        if not cls.users:
            try:
                shape = ttnn.MeshShape(1, ttnn.get_num_devices())
                cls.device = ttnn.open_mesh_device(shape, trace_region_size=_TRACE_REGION_BYTES)
            except RuntimeError as error:
                raise BackendUnavailable(f"backend 'tt' could not open its chips: {_cause(error)}") from error
        cls.users += 1
        return cls.device

    @classmethod
    def release(cls) -> None:
        cls.users -= 1
        if not cls.users:
            ttnn.close_mesh_device(cls.device)
            cls.device = None


class Mesh:
    """The `Chips` of a ttnn mesh device, which is either borrowed from the caller or opened here."""

    def __init__(self, device: Any, options: Mapping[str, Any]) -> None:
        self._is_own = device is None or device is _OwnMesh.device
        self.device = _OwnMesh.acquire() if self._is_own else device
        self._traces: list[tuple[Any, list[Any]]] = []
        self._recorded: list[Any] | None = None
        self._core_sets: dict[int, tuple[Any, Any]] = {}
        try:
            self._shape = tuple(self.device.shape)
            self._axis = _vocab_axis(self._shape, options.get("vocab_axis"))
            self._sub_core_grids = options.get("sub_core_grids")
            self._cores = _cores(self.device, self._sub_core_grids)
        except BaseException:
            self.close([])
            raise
        self.shards, self.cores = self._shape[self._axis], len(self._cores)
        self._has_fabric = ttnn.get_fabric_config() != ttnn.FabricConfig.DISABLED
        # Traces are replayed by the dispatch cores, which slow dispatch leaves off.
        fast_dispatch = "TT_METAL_SLOW_DISPATCH_MODE" not in os.environ
        # On a mock cluster, ttnn ends the process when it records any launch.
        self.can_capture = fast_dispatch and not is_mock() and (self.shards == 1 or self._has_fabric)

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
                raise MemoryError(_cause(error)) from error
            raise
        return self._keep_for_trace(tensor)

    def send(self, parts: Sequence[torch.Tensor], tiled: bool = False) -> Tensor:
        return ttnn.to_device(self._on_host(parts, tiled), self.device, ttnn.DRAM_MEMORY_CONFIG)

    def overwrite(self, target: Tensor, parts: Sequence[torch.Tensor]) -> None:
        ttnn.copy_host_to_device_tensor(self._on_host(parts, target.layout == ttnn.TILE_LAYOUT), target)

    def fetch(self, tensor: Tensor) -> list[torch.Tensor]:
        if self._is_own and self.device is not _OwnMesh.device:
            raise StepOrderError("the sampler has closed the mesh that it opened: read results before that")
        self.spec_of("to_torch's argument", tensor)
        on_each_chip = ttnn.get_device_tensors(tensor.cpu())
        spacing = self._shape[1] if self._axis == 0 else 1
        parts = [on_each_chip[shard * spacing].to_torch() for shard in range(self.shards)]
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

    def readable(self, logits: Tensor) -> Tensor:
        if logits.is_sharded():
            logits = self._keep_for_trace(ttnn.sharded_to_interleaved(logits, ttnn.DRAM_MEMORY_CONFIG))
        if logits.dtype == ttnn.bfloat8_b:
            widened = ttnn.typecast(logits, ttnn.bfloat16, sub_core_grids=self._sub_core_grids)
            logits = self._keep_for_trace(widened)
        return logits

    def buffer(self, tensor: Tensor) -> Buffer:
        if not tensor.logical_volume():
            return Buffer()
        in_l1 = tensor.memory_config().buffer_type != ttnn.BufferType.DRAM
        return Buffer(self._keep_for_trace(tensor).buffer_address(), tensor.buffer_page_size(), in_l1)

    def launch(self, kernel: Kernel, cores: int, arguments: list[int], state: Tensor) -> None:
        core_set, core_numbers = self._core_set(cores)
        # The larger kernels need the first processor: Wormhole's second has 16 KiB for its code.
        configs = [ttnn.WriterConfigDescriptor(), ttnn.ReaderConfigDescriptor()][: kernel.processors]
        defines = [("SAMPLING_KERNEL", kernel.name), (f"SAMPLING_KERNEL_{kernel.name}", "1")]
        defines.append(("WORKSPACE_BYTES", str(kernel.workspace_bytes)))
        kernels = [
            ttnn.KernelDescriptor(
                kernel_source=source_of(KERNELS / "device.cpp"),
                source_type=_SOURCE_CODE,
                core_ranges=core_set,
                defines=[*defines, ("PROCESSOR", str(processor))],
                runtime_args=core_numbers,
                common_runtime_args=arguments,
                config=config,
            )
            for processor, config in enumerate(configs)
        ]
        if kernel.has_helpers:
            helper = ttnn.KernelDescriptor(
                kernel_source=source_of(KERNELS / "helper.cpp"),
                source_type=_SOURCE_CODE,
                core_ranges=core_set,
                config=ttnn.ComputeConfigDescriptor(),
            )
            kernels.append(helper)
        workspaces = [
            ttnn.CBDescriptor(
                total_size=kernel.workspace_bytes,
                core_ranges=core_set,
                format_descriptors=[ttnn.CBFormatDescriptor(processor, ttnn.uint32, 1024)],
            )
            for processor in range(kernel.processors)
        ]
        # Kernels get every address as an argument, so one cached program serves all tensors.
        ttnn.generic_op(
            [state, state], ttnn.ProgramDescriptor(kernels=kernels, semaphores=[], cbs=workspaces)
        )

    def gather(self, tensor: Tensor, axis: int) -> Tensor:
        if self._has_fabric:
            gathered = ttnn.all_gather(
                tensor,
                axis % len(tensor.shape),
                cluster_axis=self._axis,
                memory_config=ttnn.DRAM_MEMORY_CONFIG,
                sub_core_grids=self._sub_core_grids,
            )
            return self._keep_for_trace(gathered)
        return self.send([torch.cat(self.fetch(tensor), axis)], tensor.layout == ttnn.TILE_LAYOUT)

    def is_recording(self) -> bool:
        return bool(ttnn.is_trace_capture_active(self.device))

    def record(self, work: Callable[[], None]) -> Callable[[], None]:
        used: list[Any] = []
        self._recorded = used
        trace = ttnn.begin_trace_capture(self.device)
        try:
            try:
                work()
            finally:
                self._recorded = None
                ttnn.end_trace_capture(self.device, trace)
        except BaseException:
            ttnn.release_trace(self.device, trace)
            raise
        self._traces.append((trace, used))

        def replay() -> None:
            if not all(tensor.is_allocated() for tensor in used):
                raise StepOrderError("a tensor that this replay was captured on has been deallocated")
            ttnn.execute_trace(self.device, trace, blocking=False)

        return replay

    def close(self, owned: Sequence[Tensor]) -> None:
        try:
            if owned:
                ttnn.synchronize_device(self.device)
            for trace, used in self._traces:
                ttnn.release_trace(self.device, trace)
                used.clear()
            for tensor in owned:
                ttnn.deallocate(tensor)
        finally:
            if self._is_own:
                _OwnMesh.release()

    def _keep_for_trace(self, tensor: Tensor) -> Tensor:
        """A trace holds addresses, so what it uses must not be freed and given to something else."""
        if self._recorded is not None:
            self._recorded.append(tensor)
        return tensor

    def _on_host(self, parts: Sequence[torch.Tensor], tiled: bool) -> Tensor:
        if len(parts) == 1:
            mapper = ttnn.ReplicateTensorToMesh(self.device)
        else:
            dims = [-1 if axis == self._axis else None for axis in range(2)]
            mapper = ttnn.ShardTensor2dMesh(self.device, self._shape, dims)
        layout = ttnn.TILE_LAYOUT if tiled else ttnn.ROW_MAJOR_LAYOUT
        return ttnn.from_torch(torch.cat(list(parts), -1).contiguous(), layout=layout, mesh_mapper=mapper)

    def _core_set(self, count: int) -> tuple[Any, Any]:
        """The first `count` cores, and the runtime arguments that tell each core its number."""
        if count not in self._core_sets:
            cores, numbers = self._cores[:count], ttnn.RuntimeArgs()
            for number, core in enumerate(cores):
                numbers[core.x][core.y] = [number]
            singles = ttnn.CoreRangeSet([ttnn.CoreRange(core, core) for core in cores])
            self._core_sets[count] = singles.merge(singles), numbers
        return self._core_sets[count]


def _vocab_axis(shape: tuple[int, ...], given: object) -> int:
    if len(shape) != 2:
        raise InvalidParams(f"the mesh must have two axes, such as 1x8, got {list(shape)}")
    if given is None and min(shape) == 1:
        return int(shape[0] == 1)
    if type(given) is not int or given not in (0, 1):
        raise InvalidParams(
            f"backend_options['vocab_axis'] must be 0 or 1, the axis of the {shape[0]}x{shape[1]} mesh along "
            f"which logits are sharded, got {given!r}"
        )
    return given


def _cores(device: Any, sub_core_grids: object) -> list[Any]:
    grid = device.compute_with_storage_grid_size()
    if sub_core_grids is None:
        return [ttnn.CoreCoord(x, y) for y in range(grid.y) for x in range(grid.x)]
    is_set = isinstance(sub_core_grids, ttnn.CoreRangeSet)
    cores = ttnn.corerange_to_cores(sub_core_grids, row_wise=True) if is_set else []
    if not cores or any(core.x >= grid.x or core.y >= grid.y for core in cores):
        raise InvalidParams(
            "backend_options['sub_core_grids'] must be a non-empty ttnn.CoreRangeSet within the "
            f"{grid.x}x{grid.y} grid, got {sub_core_grids!r}"
        )
    return list(cores)


def _cause(error: RuntimeError) -> str:
    """ttnn's message, without its source location and its backtrace."""
    return str(error).partition("backtrace:")[0].rpartition("info:")[2].strip()
