"""What a vendor does: install the wheel and a version-1 backend outside this checkout, and run the suite."""

import json
import os
import shutil
import subprocess
import sys
import zipfile
from importlib import metadata
from pathlib import Path
from typing import NamedTuple

import pytest
import torch

ROOT = Path(__file__).parents[2]
LEFTOVERS = shutil.ignore_patterns(".*", "__pycache__", "*.egg-info", "build", "dist")
PACKAGES = {
    "sampling_core": ".",
    "sampling_conformance": "conformance",
    "sampling_engines": "engines",
    "sampling_tools": "tools",
    "sampling_torch_ref": "backends/torch_ref",
    "sampling_triton": "backends/triton",
    "sampling_tt": "backends/tt",
}
INSPECT = """
import importlib, json, sys
from importlib import metadata
points = [point for each in metadata.distributions() for point in each.entry_points]
print(json.dumps({
    "files": [importlib.import_module(name).__file__ for name in sys.argv[1:]],
    "backends": sorted(point.name for point in points if point.group == "sampling_core"),
}))
"""


class Installation(NamedTuple):
    wheel: Path
    programs: Path
    site: Path


def run(*command, cwd):
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    done = subprocess.run(list(map(str, command)), cwd=cwd, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def build_wheel(project, output):
    # Isolation downloads setuptools, which is needless where one that writes wheels is at hand.
    versions = [each.version for each in metadata.distributions(name="setuptools")]
    offline = ["--no-isolation"] if versions and int(versions[0].split(".")[0]) > 70 else []
    run(sys.executable, "-m", "build", "--wheel", *offline, "--outdir", output, project, cwd=project.parent)
    (wheel,) = output.iterdir()
    return wheel


def link_dependencies(folder):
    """The running environment's packages, without this project in any form: torch is too large to install."""
    folder.mkdir()
    sites = [path for path in map(Path, sys.path) if path.name in ("site-packages", "dist-packages")]
    for site in filter(Path.is_dir, [Path(torch.__file__).parents[1], *sites]):
        for entry in site.iterdir():
            is_ours = entry.name.startswith(("sampling_", "__editable__", "numpy_backend"))
            if not is_ours and not os.path.lexists(folder / entry.name):
                (folder / entry.name).symlink_to(entry)


@pytest.fixture(scope="module")
def installation(tmp_path_factory):
    folder = tmp_path_factory.mktemp("vendor")
    source = shutil.copytree(ROOT, folder / "source", ignore=LEFTOVERS)
    wheel = build_wheel(source, folder / "wheel")
    example = build_wheel(source / "examples" / "numpy_backend", folder / "example")
    shutil.rmtree(source)

    run(sys.executable, "-m", "venv", "venv", cwd=folder)
    programs = folder / "venv" / ("Scripts" if os.name == "nt" else "bin")
    where = "import sysconfig; print(sysconfig.get_path('purelib'))"
    site = Path(run(programs / "python", "-c", where, cwd=folder).strip())
    run(programs / "python", "-m", "pip", "install", "--no-index", "--no-deps", wheel, example, cwd=folder)
    link_dependencies(folder / "dependencies")
    (site / "dependencies.pth").write_text(f"{folder / 'dependencies'}\n")
    return Installation(wheel, programs, site)


def test_the_wheel_holds_the_packages_whole_and_nothing_else(installation):
    with zipfile.ZipFile(installation.wheel) as wheel:
        held = {name for name in wheel.namelist() if not name.split("/")[0].endswith(".dist-info")}
    sources = {
        path.relative_to(ROOT / parent).as_posix()
        for package, parent in PACKAGES.items()
        for path in (ROOT / parent / package).rglob("[!.]*")
        if path.is_file() and "__pycache__" not in path.parts
    }
    assert held == sources


def test_only_the_installed_files_are_seen(installation, tmp_path):
    names = [*PACKAGES, "numpy_backend"]
    seen = json.loads(run(installation.programs / "python", "-c", INSPECT, *names, cwd=tmp_path))
    assert list(map(Path, seen["files"])) == [installation.site / name / "__init__.py" for name in names]
    assert seen["backends"] == ["numpy", "torch_ref", "triton", "tt"]


def test_the_example_passes_the_suite(installation, tmp_path):
    command = ["conformance", "--backend", "numpy", "--json", "report.json"]
    run(installation.programs / "sampling-core", *command, cwd=tmp_path)
    report = json.loads((tmp_path / "report.json").read_text("utf-8"))
    (backend,) = report["backends"]
    assert report["passed"]
    assert backend["backend"] == "numpy"
    assert backend["draws_compared"] > 0
    outcomes = {case["name"]: case["outcome"] for case in backend["cases"]}
    assert {outcome for name, outcome in outcomes.items() if name.startswith("slots.")} == {"passed"}
    # All else that it is spared is what it lacks: capture, and what came after version 1 of the interface.
    refusals = [case["message"].split("; ") for case in backend["cases"] if case["outcome"] != "passed"]
    lacking = {refusal.rpartition(" ")[2].strip("'") for each in refusals for refusal in each}
    assert lacking == {
        "capture",
        "device_rows",
        "positions",
        "min_tokens_yields",
        "verify_packed",
        "kept",
        "score",
        "trees",
        "draft_probs",
        "draw",
        "ordered_history",
        "thinking",
    }
