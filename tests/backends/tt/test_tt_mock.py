"""The mock tier: the real backend, through real ttnn and SFPI, on clusters that compute nothing."""

import os
import subprocess
from pathlib import Path

import pytest
from tt_children import require, run_checks

require("mock", "SAMPLING_TT_ASSETS")

CLUSTERS = {
    "P150": "blackhole_P150.yaml",
    "N150": "wormhole_N150.yaml",
    "N300": "wormhole_N300.yaml",
    "T3K": "t3k_cluster_desc.yaml",
}


# ttnn refuses a larger program on a card, but not on the simulator.
MOST_PROGRAM_BYTES, ARGUMENT_BYTES = 70_656, 4096


@pytest.fixture(scope="module")
def kernel_cache(tmp_path_factory):
    return tmp_path_factory.mktemp("kernels")


@pytest.mark.parametrize(
    ("cluster", "checks"),
    [
        ("P150", "mock_one_chip.py"),
        ("P150", "mock_own_mesh.py"),
        ("P150", "mock_beside_a_model.py"),
        ("N150", "mock_one_chip.py"),
        ("N150", "mock_beside_a_model.py"),
        ("N300", "mock_own_mesh.py"),
        ("N300", "mock_fabric.py"),
        ("T3K", "mock_fabric.py"),
    ],
)
def test_on_a_mock_cluster(cluster, checks, kernel_cache, tmp_path):
    description = Path(os.environ["SAMPLING_TT_ASSETS"], CLUSTERS[cluster]).resolve(strict=True)
    simulators = ("TT_METAL_SIMULATOR", "TT_METAL_SLOW_DISPATCH_MODE", "TT_METAL_DISABLE_SFPLOADMACRO")
    environment = {name: value for name, value in os.environ.items() if name not in simulators}
    environment["TT_METAL_MOCK_CLUSTER_DESC_PATH"] = str(description)
    environment["TT_METAL_CACHE"] = str(kernel_cache)
    assert " passed" in run_checks(checks, environment, tmp_path, 900)
    assert list(tmp_path.iterdir()) == []
    # No launch has more than the largest binary of each processor.
    processors = ("brisc", "trisc0", "trisc1", "trisc2")
    code_bytes = sum(largest_binary(kernel_cache, each) for each in processors)
    assert 0 < code_bytes <= MOST_PROGRAM_BYTES - ARGUMENT_BYTES


def largest_binary(cache, processor):
    """The bytes of code and data. Our kernels are those that ttnn got as source text."""
    binaries = list(cache.glob(f"**/Kernel_Source_Code/**/{processor}.elf"))
    table = subprocess.check_output(["size", *binaries], text=True).splitlines()[1:] if binaries else []
    return max((sum(map(int, line.split()[:2])) for line in table), default=0)
