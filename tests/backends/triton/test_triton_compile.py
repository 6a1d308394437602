"""The kernels compile for real GPUs, which the interpreter cannot show."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

KERNELS = {
    "scan",
    "finish",
    "write_adjusted",
    "write_from_history",
    "write_stop_ids",
    "keep",
    "scan_scored",
    "finish_scored",
    "append",
    "write_plan",
    "start_moving_bans",
}


def run_for(target, program):
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    command = [sys.executable, Path(__file__).with_name(program), *target.split()]
    finished = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert finished.returncode == 0, finished.stderr
    return json.loads(finished.stdout)


@pytest.mark.parametrize("target", ["cuda 90 32", "hip gfx942 64"])
def test_a_binary_fits_every_launch_that_uses_it_and_no_other_size_compiles_again(target):
    added = run_for(target, "check_signatures.py")
    assert added["first_calls"] >= len(KERNELS)
    assert added["other_sizes_strides_and_bitmasks"] == 0
    assert added["other_types_and_alignments"] > 50


@pytest.mark.parametrize("target", ["cuda 80 32", "cuda 90 32", "hip gfx942 64"])
def test_every_kernel_compiles_ahead_of_time(target):
    binary_sizes = run_for(target, "compile_ahead.py")
    assert binary_sizes.keys() == KERNELS
    assert min(binary_sizes.values()) > 1000


SHARD_KERNELS = {"scan", "offer", "settle", "decide"}
ONLY_SOME_CALLS = {"cut", "keep_own", "offer_scored", "settle_scored", "decide_scored"}


@pytest.mark.parametrize(
    ("target", "kernels"),
    [("hip gfx942 64 shard", SHARD_KERNELS | ONLY_SOME_CALLS), ("cuda 90 32 rest-of-shard", SHARD_KERNELS)],
)
def test_a_shards_kernels_compile_ahead_of_time(target, kernels):
    binary_sizes = run_for(target, "compile_ahead.py")
    assert binary_sizes.keys() >= kernels
    assert min(binary_sizes.values()) > 1000


@pytest.mark.parametrize("target", ["cuda 90 32", "hip gfx942 64"])
def test_trees_rejection_sampling_and_draw_compile_ahead_of_time(target):
    binary_sizes = run_for(f"{target} optional", "compile_ahead.py")
    assert binary_sizes.keys() == {"scan", "finish", "follow", "write_probs"}
    assert min(binary_sizes.values()) > 1000
