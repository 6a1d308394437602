"""The kernels compile for real GPUs, which the interpreter cannot show."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

KERNELS = {"scan", "finish", "write_adjusted", "append", "clear_histories", "scatter_words", "start_bans"}


@pytest.mark.parametrize("target", ["cuda 80 32", "cuda 90 32", "hip gfx942 64"])
def test_every_kernel_compiles_ahead_of_time(target):
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    command = [sys.executable, Path(__file__).with_name("compile_ahead.py"), *target.split()]
    finished = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert finished.returncode == 0, finished.stderr
    binary_sizes = json.loads(finished.stdout)
    assert binary_sizes.keys() == KERNELS
    assert min(binary_sizes.values()) > 1000
