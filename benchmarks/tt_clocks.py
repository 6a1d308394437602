"""Counts the simulator clocks of a step of the tt backend, beside those of one plain pass over the logits.

The simulator prints its clock count as it exits, so each figure is a run of N + 1 steps less a run of N.
It runs one instruction a clock on every RISC-V core and moves data at once: these are not times on silicon.
Every step's tokens are checked against the specification.
"""

import argparse
import os
import re
import runpy
import subprocess
import sys
from typing import Any

import torch

from sampling_conformance import ShadowedSampler
from sampling_tools.bench.workloads import COMMON_MODES, Mode, make_batch

BASELINE = "one pass"

# Each row's maximum, if positive: a load and a comparison for each logit, on one processor of each core.
ONE_PASS = """
#include "api/dataflow/dataflow_api.h"

void kernel_main() {
    const InterleavedAddrGen<true> logits{get_common_arg_val<uint32_t>(0), 2048};
    const uint32_t first = get_arg_val<uint32_t>(0), count = get_arg_val<uint32_t>(1);
    const uint32_t tiles = get_write_ptr(0);
    for (uint32_t i = 0; i < count; i++)
        noc_async_read(logits.get_noc_addr(first + i), tiles + 2048 * i, 2048);
    noc_async_read_barrier();
    for (uint32_t row = 0; row < 32; row++) {
        const auto* line = reinterpret_cast<const int16_t*>(tiles) + (row & 16) * 32 + (row & 15) * 16;
        int32_t most = 0;
        for (const int16_t* end = line + 1024 * count; line != end; line += 1024) {
#pragma GCC unroll 32
            for (uint32_t i = 0; i < 32; i++) most = std::max<int32_t>(most, line[(i & 16) * 16 + (i & 15)]);
        }
        reinterpret_cast<volatile int32_t*>(tiles + 2048 * count)[row] = most;
    }
}
"""


def run_one_pass(mesh: Any, logits: Any) -> None:
    import ttnn

    grid, tiles = mesh.compute_with_storage_grid_size(), logits.padded_shape[-1] // 32
    share = -(-tiles // (grid.x * grid.y))
    arguments, starts = ttnn.RuntimeArgs(), range(0, tiles, share)
    for core, first in enumerate(starts):
        arguments[core % grid.x][core // grid.x] = [first, min(share, tiles - first)]
    cores = ttnn.num_cores_to_corerangeset(len(starts), grid, row_wise=True)
    kernel = ttnn.KernelDescriptor(
        kernel_source=ONE_PASS,
        source_type=ttnn.KernelDescriptor.SourceType.SOURCE_CODE,
        core_ranges=cores,
        runtime_args=arguments,
        common_runtime_args=[logits.buffer_address()],
        config=ttnn.ReaderConfigDescriptor(),
    )
    formats = [ttnn.CBFormatDescriptor(0, ttnn.bfloat16, 2048)]
    room = ttnn.CBDescriptor(total_size=2048 * (share + 1), core_ranges=cores, format_descriptors=formats)
    ttnn.generic_op([logits, logits], ttnn.ProgramDescriptor(kernels=[kernel], semaphores=[], cbs=[room]))
    ttnn.synchronize_device(mesh)


def run_steps(mode: str, steps: int, vocab_size: int) -> None:
    batch = make_batch(COMMON_MODES.get(mode, Mode()), 32, vocab_size, torch.device("cpu"))
    with ShadowedSampler("tt", vocab_size=vocab_size, max_requests=32) as shadow:
        sampler = shadow.sampler
        on_device = sampler.from_torch(batch.logits)
        shadow.prepare_step(batch.requests)
        for _ in range(steps):
            if mode == BASELINE:
                run_one_pass(sampler.device, on_device)
            else:
                shadow.check_step(sampler.step(on_device), batch.logits)


def run_script(path: str, launches: int, vocab_size: int) -> None:
    import ttnn

    launch = ttnn.generic_op
    ttnn.generic_op = lambda *arguments: [launch(*arguments) for _ in range(launches)]
    sys.argv = [path, str(vocab_size)]
    runpy.run_path(path, run_name="__main__")


def clocks_of_run(mode: str, steps: int) -> int:
    command = [sys.executable, *sys.argv, "--modes", mode, "--run", str(steps)]
    finished = subprocess.run(command, capture_output=True, text=True, timeout=1800)
    if finished.returncode:
        sys.exit(finished.stdout + finished.stderr)
    return int(re.findall(r"^\[(\d+)\]", finished.stdout, re.MULTILINE)[-1])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    modes = ["full", "temperature", "greedy"]
    parser.add_argument("--modes", nargs="+", choices=[BASELINE, *COMMON_MODES], default=modes)
    parser.add_argument(
        "--baseline", metavar="SCRIPT", help="another one pass: it takes the vocabulary, and calls generic_op"
    )
    parser.add_argument("--vocab-size", type=int, default=131_072)
    parser.add_argument("--run", type=int, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if not os.environ.get("TT_METAL_SIMULATOR"):
        sys.exit("this benchmark needs the simulator: set TT_METAL_SIMULATOR, as docs/tt.md describes")
    if arguments.run and arguments.baseline and arguments.modes == [BASELINE]:
        return run_script(arguments.baseline, arguments.run, arguments.vocab_size)
    if arguments.run:
        return run_steps(arguments.modes[0], arguments.run, arguments.vocab_size)
    print(f"simulator clocks of one step, 32 rows by {arguments.vocab_size:,} in bfloat16")
    clocks = {}
    for mode in dict.fromkeys([BASELINE, *arguments.modes]):
        shorter, longer = (clocks_of_run(mode, steps) for steps in (1, 2))
        clocks[mode] = longer - shorter
        print(f"{mode:<14}{clocks[mode]:>10,}{clocks[mode] / clocks[BASELINE]:>7.2f} passes", flush=True)


if __name__ == "__main__":
    main()
