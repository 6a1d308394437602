"""All the chips, as one mesh for the samplers that were given none. A chip cannot be opened twice."""

from typing import Any

from sampling_core.backend import BackendUnavailable

from ._setup import is_simulated
from ._ttnn import cause_of, ttnn

_TRACE_REGION_BYTES = 16 * 2**20
# A collective keeps 64 bytes of semaphores for each shape that it has seen. In ordinary L1 a replay could
# overwrite them, and the next collective would then hang.
_SEMAPHORE_BYTES = 64 * 1024


class OwnMesh:
    device: Any = None
    _users = 0
    _started_fabric = False

    @classmethod
    def acquire(cls) -> Any:
        if not cls._users:
            try:
                cls._open(ttnn.get_num_devices())
            except RuntimeError as error:
                cls._stop_fabric()
                raise BackendUnavailable(
                    f"backend 'tt' could not open its chips as one mesh: {cause_of(error)}. "
                    "To use some of them, set TT_VISIBLE_DEVICES, or pass a mesh of your own as device"
                ) from error
        cls._users += 1
        return cls.device

    @classmethod
    def release(cls) -> None:
        cls._users -= 1
        if not cls._users:
            ttnn.close_mesh_device(cls.device)
            cls.device = None
            cls._stop_fabric()

    @classmethod
    def _open(cls, chips: int) -> None:
        # The simulator aborts if the fabric starts.
        if chips > 1 and not is_simulated() and ttnn.get_fabric_config() == ttnn.FabricConfig.DISABLED:
            ttnn.set_fabric_config(ttnn.FabricConfig.FABRIC_1D)
            cls._started_fabric = True
        cls.device = ttnn.open_mesh_device(
            ttnn.MeshShape(1, chips), trace_region_size=_TRACE_REGION_BYTES, l1_small_size=_SEMAPHORE_BYTES
        )

    @classmethod
    def _stop_fabric(cls) -> None:
        if cls._started_fabric:
            cls._started_fabric = False
            ttnn.set_fabric_config(ttnn.FabricConfig.DISABLED)
