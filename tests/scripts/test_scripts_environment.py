"""When the scripts install. venv and pip are stood in for, since a real install takes minutes."""

import runpy
import shutil
import subprocess
import sys
from pathlib import Path

import pytest


@pytest.fixture
def set_up(tmp_path, monkeypatch):
    """Sets up a checkout in `tmp_path` for an extra, and returns what it ran."""
    (tmp_path / "pyproject.toml").write_text("first")
    (tmp_path / "scripts").mkdir()
    script = shutil.copy(Path(__file__).parents[2] / "scripts" / "_environment.py", tmp_path / "scripts")
    environment = runpy.run_path(script)

    def run(extra, pip_status=0):
        ran = []

        def call(command, **options):
            if command[2] == "pip":
                ran.append(command[-1])
                return pip_status
            ran.append(command[2])
            environment["PYTHON"].parent.mkdir(parents=True, exist_ok=True)
            environment["PYTHON"].touch()
            return 0

        monkeypatch.setattr(subprocess, "call", call)
        environment["_ensure_installed"](extra)
        return ran

    return run


def test_it_installs_once_and_again_when_the_project_changes(set_up, tmp_path):
    assert set_up("hf") == ["venv", ".[hf]"]
    assert set_up("hf") == []
    assert set_up("dev") == [".[dev]"]
    (tmp_path / "pyproject.toml").write_text("second")
    assert set_up("dev") == [".[dev]"]
    assert set_up("hf") == []


def test_an_install_that_was_cut_short_is_made_again(set_up):
    with pytest.raises(SystemExit, match="set-up failed"):
        set_up("hf", pip_status=1)
    assert set_up("hf") == [".[hf]"]


@pytest.mark.parametrize(("tier", "source"), [("mock", "tt-umd"), ("simulator", "ttsim/releases")])
def test_a_tt_tier_that_cannot_run_fails_and_says_where_to_get_what_it_needs(tier, source, tmp_path):
    script = Path(__file__).parents[2] / "scripts" / "test-tt"
    environment = {"SAMPLING_TT_ASSETS": str(tmp_path / "absent")}
    finished = subprocess.run([sys.executable, script, tier], env=environment, capture_output=True, text=True)
    assert finished.returncode == 77
    assert f"https://github.com/tenstorrent/{source}" in finished.stderr
