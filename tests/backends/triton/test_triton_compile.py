"""The kernels compile for real GPUs, which the interpreter cannot show."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

KERNELS = {"scan", "finish", "write_adjusted", "append", "clear_histories", "scatter_words", "start_bans"}


def run_for(target, program):
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    command = [sys.executable, Path(__file__).with_name(program), *target.split()]
    finished = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert finished.returncode == 0, finished.stderr
    return json.loads(finished.stdout)


@pytest.mark.parametrize("target", ["cuda 90 32", "hip gfx942 64"])
def test_launches_that_share_our_key_share_tritons(target):
    pairs = run_for(target, "compare_keys.py")
    ours = [key for key, _ in pairs]
    assert len(ours) == len(set(ours)) > 50


@pytest.mark.parametrize("target", ["cuda 80 32", "cuda 90 32", "hip gfx942 64"])
def test_every_kernel_compiles_ahead_of_time(target):
    binary_sizes = run_for(target, "compile_ahead.py")
    assert binary_sizes.keys() == KERNELS
    assert min(binary_sizes.values()) > 1000
