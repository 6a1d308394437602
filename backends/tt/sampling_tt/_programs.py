"""Describes each kernel's program to ttnn: its source, its processors and its rooms in L1."""

from typing import Any

from ._chips import Kernel
from ._declarations import KERNELS, source_of
from ._layout import JOB_TILES, TILE, Room
from ._setup import is_simulated
from ._ttnn import ttnn

_TILE_BYTES = {"bfloat8_b": 64 + TILE * TILE, "bfloat16": 2 * TILE * TILE, "uint16": 2 * TILE * TILE}
_CIRCULAR_BUFFERS = 64


class Programs:
    def __init__(self, cores: list[Any]) -> None:
        singles = ttnn.CoreRangeSet([ttnn.CoreRange(core, core) for core in cores])
        self.core_set = singles.merge(singles)
        self._core_numbers = ttnn.RuntimeArgs()
        for number, core in enumerate(cores):
            self._core_numbers[core.x][core.y] = [number]

    def describe(self, kernel: Kernel, arguments: list[int]) -> Any:
        """Kernels get every address as an argument, so one cached program serves all tensors."""
        # The scan needs every bit of a logit, which 16-bit formats keep only while the units work in 16 bits.
        is_32_bit = kernel.name != "scan" or kernel.logit_dtype == "float32"
        logic = f"{kernel.name}::Kernel" + (f"<{1 + is_32_bit}>" if kernel.name == "scan" else "")
        defines = {
            "SAMPLING_KERNEL": logic,
            "SAMPLING_KERNEL_HEADER": f"<{KERNELS / kernel.name}.hpp>",
            "SAMPLING_HAS_JOBS": str(int(bool(kernel.logit_dtype))),
            "WORKSPACE_BYTES": str(kernel.workspace_bytes),
        }
        # Scattered reads are quicker on NoC 0, and only the first processor has room for the larger kernels.
        mover = ttnn.DataMovementConfigDescriptor(ttnn.DataMovementProcessor.RISCV_0, ttnn.NOC.NOC_0)
        kernels = [
            self._kernel(
                "device.cpp", defines, mover, runtime_args=self._core_numbers, common_runtime_args=arguments
            )
        ]
        rooms = [self._room(Room.WORKSPACE, "uint32", kernel.workspace_bytes // 1024, 1024)]
        if kernel.logit_dtype:
            defines = {
                "SAMPLING_IS_SCAN": str(int(kernel.name == "scan")),
                "SAMPLING_IS_SIMULATED": str(int(is_simulated())),
            }
            kernels.append(self._kernel("compute.cpp", defines, _compute_config(kernel, is_32_bit)))
            rooms += self._job_rooms(kernel, "uint32" if is_32_bit else "uint16")
        return ttnn.ProgramDescriptor(kernels=kernels, semaphores=[], cbs=rooms)

    def _job_rooms(self, kernel: Kernel, words: str) -> list[Any]:
        rooms = [
            self._room(Room.JOBS, "uint32", 4, 64),
            self._room(Room.RESULTS, words, 2),
            self._room(Room.LOGITS, kernel.logit_dtype, 2 * JOB_TILES),
            self._room(Room.MASKS, "bfloat16" if words == "uint16" else words, 2 * JOB_TILES),
        ]
        if kernel.name == "weigh":
            rooms += [self._room(Room.CONSTANTS, words, 1), self._room(Room.LISTED, words, 1)]
        return rooms

    def _kernel(self, entry_point: str, defines: dict[str, str], config: Any, **arguments: Any) -> Any:
        return ttnn.KernelDescriptor(
            kernel_source=source_of(KERNELS / entry_point),
            source_type=ttnn.KernelDescriptor.SourceType.SOURCE_CODE,
            core_ranges=self.core_set,
            defines=list(defines.items()),
            config=config,
            **arguments,
        )

    def _room(self, room: Room, dtype: str, pages: int, page_bytes: int = 0) -> Any:
        page_bytes = page_bytes or _TILE_BYTES.get(dtype, 4 * TILE * TILE)
        formats = [ttnn.CBFormatDescriptor(room, getattr(ttnn, dtype), page_bytes)]
        return ttnn.CBDescriptor(
            total_size=pages * page_bytes, core_ranges=self.core_set, format_descriptors=formats
        )


def _compute_config(kernel: Kernel, is_32_bit: bool) -> Any:
    config = ttnn.ComputeConfigDescriptor()
    config.fp32_dest_acc_en, config.math_approx_mode = is_32_bit, False
    # On their usual way through the matrix unit's inputs, float32 logits would lose 13 bits.
    modes = [ttnn.UnpackToDestMode.Default] * _CIRCULAR_BUFFERS
    if kernel.logit_dtype == "float32":
        modes[Room.LOGITS] = ttnn.UnpackToDestMode.UnpackToDestFp32
    config.unpack_to_dest_mode = modes
    return config
