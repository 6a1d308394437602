"""Checks the backend's options against the mesh."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from sampling_core.backend import InvalidParams

from ._ttnn import cause_of, ttnn


class Options(NamedTuple):
    vocab_axis: int
    sub_core_grids: Any
    cores: list[Any]
    sub_device_id: Any
    command_queue: int

    @classmethod
    def of(cls, device: Any, given: Mapping[str, Any]) -> "Options":
        axis, grids = _vocab_axis(tuple(device.shape), given.get("vocab_axis")), given.get("sub_core_grids")
        sub_device, queue = given.get("sub_device_id"), given.get("command_queue", 0)
        if type(sub_device) is int and 0 <= sub_device < 256:
            sub_device = ttnn.SubDeviceId(sub_device)
        if not isinstance(sub_device, ttnn.SubDeviceId | None):
            raise InvalidParams(
                f"backend_options['sub_device_id'] must be a sub-device's id, got {sub_device!r}"
            )
        if type(queue) is not int or queue not in (0, 1):
            raise InvalidParams(f"backend_options['command_queue'] must be 0 or 1, got {queue!r}")
        if queue or sub_device is not None:
            _require_on_mesh(device, queue, sub_device)
        return cls(axis, grids, _cores(device, grids), sub_device, queue)


def _require_on_mesh(device: Any, queue: int, sub_device: Any) -> None:
    """ttnn cannot list a mesh's queues or sub-devices, but it refuses to wait for one that is not there."""
    try:
        ttnn.synchronize_device(
            device, cq_id=queue, sub_device_ids=[] if sub_device is None else [sub_device]
        )
    except RuntimeError as error:
        raise InvalidParams(
            f"the mesh lacks backend_options' command_queue or sub_device_id: {cause_of(error)}"
        ) from error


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
