"""The simulator tier, on the simulator that the environment names: one chip, or two with their cluster."""

import json
import os
import re

import pytest
from tt_children import ADAPTER_TESTS, require, run_checks, run_python
from tt_lacks import needs_traces, needs_what_tt_lacks

from sampling_conformance.cases import all_cases
from sampling_conformance.runner.selection import select

require("simulator", "TT_METAL_SIMULATOR")

IS_MESH = bool(os.environ.get("TT_METAL_MOCK_CLUSTER_DESC_PATH"))
FAST_DISPATCH = {name: value for name, value in os.environ.items() if name != "TT_METAL_SLOW_DISPATCH_MODE"}
# The quicker way on a simulator, but it has no traces.
SLOW_DISPATCH = FAST_DISPATCH | {"TT_METAL_SLOW_DISPATCH_MODE": "1"}
# With this, ttnn refuses a replay that could overwrite a buffer which was allocated after its trace.
TRACKED = FAST_DISPATCH | {"TT_METAL_TRACE_ALLOC_TRACKING": "1"}
# The watcher checks every transfer's addresses, and each processor's stack.
WATCHED = SLOW_DISPATCH | {"TT_METAL_WATCHER": "1"}
CHECKS = (
    {"simulated_mesh.py": SLOW_DISPATCH}
    if IS_MESH
    else {
        "simulated_one_chip.py": SLOW_DISPATCH,
        "simulated_traces.py": TRACKED,
        "simulated_lone_shard.py": TRACKED,
        "simulated_beside_a_model.py": TRACKED,
    }
)


@pytest.mark.parametrize("checks", CHECKS)
def test_on_the_simulator(checks, tmp_path):
    assert " passed" in run_checks(checks, CHECKS[checks], tmp_path, 900)


@pytest.mark.parametrize(
    ("checks", "shape"),
    [("", "1x2"), ("simulated_groups.py", "2x1")]
    if IS_MESH
    else [("", "1x1"), ("simulated_in_traces.py", "1x1")],
)
def test_the_adapter_for_tt_metal(checks, shape, tmp_path):
    environment = (SLOW_DISPATCH if shape == "1x2" else TRACKED) | {"SAMPLING_TT_MESH": shape}
    assert " passed" in run_checks(ADAPTER_TESTS / checks, environment, tmp_path, 1800)


def test_the_watcher_finds_no_fault_in_any_kernel(tmp_path):
    environment = WATCHED | {"TT_METAL_LOGS_PATH": str(tmp_path)}
    assert " passed" in run_checks("simulated_watched.py", environment, tmp_path, 2400)
    (log,) = tmp_path.rglob("watcher.log")
    free_stack = re.findall(r"highest stack usage: (\d+) bytes free", log.read_text())
    assert min(map(int, free_stack)) >= 256


def conformance(environment, folder, *arguments):
    """The outcome of each case. The command must leave nothing but its report, on stdout or in its folder."""
    command = ["-m", "sampling_core", "conformance", "--backend", "tt", "--json", "report.json", *arguments]
    printed = run_python(command, environment, folder, 7200).splitlines()
    assert printed[0].split() == ["clause", "tt"] and printed[-1].startswith("PASSED")
    assert [path.name for path in folder.iterdir()] == ["report.json"]
    (backend,) = json.loads((folder / "report.json").read_text())["backends"]
    return {case["name"]: case["outcome"] for case in backend["cases"]}


def test_quick_conformance(tmp_path):
    outcomes = conformance(SLOW_DISPATCH, tmp_path)
    assert outcomes
    for name, outcome in outcomes.items():
        is_refused = needs_what_tt_lacks(name) or needs_traces(name)
        assert outcome == ("unsupported" if is_refused else "passed"), name


@pytest.mark.skipif(IS_MESH, reason="capture on a mesh needs the fabric, which the simulator lacks")
def test_trace_conformance(tmp_path):
    names = [case.name for case in select(all_cases(), "quick", []) if needs_traces(case.name)]
    outcomes = conformance(TRACKED, tmp_path, *(f"--case={name}" for name in names))
    assert outcomes == dict.fromkeys(names, "passed")
