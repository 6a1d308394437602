"""Two kernels that read off what a launch costs on Tenstorrent's simulator (docs/tt.md).

In each *round*, the simulator runs one instruction on every processor of a core. Its clock counts only the
rounds in which that core's matrix and vector units did nothing.
"""

import contextlib
from collections.abc import Iterator
from typing import Any
from unittest import mock

import ttnn

_REPORTING = """
#include "api/dataflow/dataflow_api.h"

inline uint32_t now() { return *reinterpret_cast<volatile uint32_t*>(RISCV_DEBUG_REG_WALL_CLOCK_L); }

inline void report(uint32_t clocks, uint32_t rounds) {
    const InterleavedAddrGen<true> readings{get_common_arg_val<uint32_t>(0), 64};
    auto* words = reinterpret_cast<volatile uint32_t*>(get_write_ptr(PROBE_ROOM));
    words[0] = clocks, words[1] = rounds;
    noc_async_write(get_write_ptr(PROBE_ROOM), readings.get_noc_addr(get_arg_val<uint32_t>(0)), 8);
    noc_async_write_barrier();
}
"""
_CLOCK = "void kernel_main() { report(now(), 0); }"
# This runs on the processor that the backend leaves free, and takes three rounds for each turn of its loop.
_ROUND_COUNTER = r"""
void kernel_main() {
    uint32_t start = now(), turns = 0, done;
    asm volatile("1: lw %1, 0(%2)\n addi %0, %0, 1\n beqz %1, 1b"
                 : "+r"(turns), "=&r"(done) : "r"(get_semaphore(0)));
    report(now() - start, 3 * turns);
}
"""
_THEN_STOP_THE_COUNTER = """
#include "api/dataflow/dataflow_api.h"
#define kernel_main counted_main
{}
#undef kernel_main
void kernel_main() {{
    counted_main();
    *reinterpret_cast<volatile uint32_t*>(get_semaphore(0)) = 1;
}}
"""
_PROBE_ROOM = 31


class Probes:
    def __init__(self, mesh: Any, cores: Any) -> None:
        self._cores, shape = cores, ttnn.Shape([cores.num_cores(), 16])
        self._readings = ttnn.allocate_tensor_on_device(
            shape, ttnn.int32, ttnn.ROW_MAJOR_LAYOUT, mesh, ttnn.DRAM_MEMORY_CONFIG
        )

    def clock(self) -> int:
        kernel, room = self._probe(_CLOCK)
        program = ttnn.ProgramDescriptor(kernels=[kernel], semaphores=[], cbs=[room])
        ttnn.generic_op([self._readings, self._readings], program)
        return int(self._readings.cpu().to_torch()[0, 0])

    @contextlib.contextmanager
    def counting_uncharged(self) -> Iterator[list[int]]:
        """Gives a list that gets, for each launch, its longest core's rounds less the clocks that it took."""
        uncharged: list[int] = []
        launch = ttnn.generic_op

        def counted(tensors: list[Any], program: Any, **options: Any) -> None:
            mover, *others = program.kernels
            mover.kernel_source = _THEN_STOP_THE_COUNTER.format(mover.kernel_source)
            counter, room = self._probe(_ROUND_COUNTER)
            done = ttnn.SemaphoreDescriptor(id=0, core_ranges=self._cores, initial_value=0)
            program = ttnn.ProgramDescriptor([mover, *others, counter], [done], [*program.cbs, room])
            launch(tensors, program, **options)
            clocks, rounds = self._readings.cpu().to_torch()[:, :2].amax(0).tolist()
            uncharged.append(max(rounds - clocks, 0))

        with mock.patch.object(ttnn, "generic_op", counted):
            yield uncharged

    def _probe(self, source: str) -> tuple[Any, Any]:
        numbers = ttnn.RuntimeArgs()
        for number, core in enumerate(ttnn.corerange_to_cores(self._cores)):
            numbers[core.x][core.y] = [number]
        kernel = ttnn.KernelDescriptor(
            kernel_source=_REPORTING + source,
            source_type=ttnn.KernelDescriptor.SourceType.SOURCE_CODE,
            core_ranges=self._cores,
            defines=[("PROBE_ROOM", str(_PROBE_ROOM))],
            runtime_args=numbers,
            common_runtime_args=[self._readings.buffer_address()],
            config=ttnn.DataMovementConfigDescriptor(ttnn.DataMovementProcessor.RISCV_1, ttnn.NOC.NOC_1),
        )
        formats = [ttnn.CBFormatDescriptor(_PROBE_ROOM, ttnn.uint32, 64)]
        return kernel, ttnn.CBDescriptor(total_size=64, core_ranges=self._cores, format_descriptors=formats)
