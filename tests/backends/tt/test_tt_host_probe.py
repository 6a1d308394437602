"""What `sampling-core backends` says is missing. The probe looks only at files, so the tests set up files."""

import collections
import sys
import types

import pytest

from sampling_core import BackendUnavailable
from sampling_tools import main
from sampling_tt import _setup

Version = collections.namedtuple("Version", "major minor")


@pytest.fixture
def machine(tmp_path, monkeypatch):
    """A machine that has nothing, with its files in `tmp_path`."""
    for name in ("SIMULATOR", "MOCK_CLUSTER_DESC_PATH", "RUNTIME_ROOT", "HOME"):
        monkeypatch.delenv(f"TT_METAL_{name}", raising=False)
    monkeypatch.setattr(_setup, "_SYSTEM_SFPI", tmp_path / "sfpi")
    monkeypatch.setattr(_setup, "_CARDS", tmp_path / "cards")
    monkeypatch.setattr(_setup, "_ttnn_folder", lambda: None)
    return tmp_path


@pytest.fixture
def installed(machine, monkeypatch):
    monkeypatch.setattr(_setup, "_ttnn_folder", lambda: str(machine))
    (machine / "sfpi").mkdir()
    return machine


def complaint(device=None):
    with pytest.raises(BackendUnavailable) as refusal:
        _setup.probe(device)
    return str(refusal.value)


@pytest.mark.parametrize(("minor", "is_wrong"), [(10, False), (11, True), (12, False), (13, True)])
def test_a_python_without_a_wheel_is_named(machine, monkeypatch, minor, is_wrong):
    monkeypatch.setattr(
        _setup, "sys", types.SimpleNamespace(version_info=Version(3, minor), modules=sys.modules)
    )
    assert (f"needs Python 3.10 or 3.12, not 3.{minor}" in complaint()) == is_wrong


def test_the_command_names_all_that_is_missing(machine, capsys):
    assert main(["backends"]) == 0
    (line,) = [line for line in capsys.readouterr().out.splitlines() if line.split()[:2] == ["tt", "no"]]
    for part in (
        "ttnn 0.81.1 is missing",
        ".[tt]",
        "SFPI",
        "tenstorrent/sfpi",
        "no card",
        "tenstorrent/ttsim",
    ):
        assert part in line


def test_sfpi_may_lie_in_ttnn_or_in_the_system(installed):
    assert "SFPI" not in complaint()
    (installed / "sfpi").rmdir()
    assert "SFPI" in complaint() and "ttnn 0.81.1 is missing" not in complaint()
    (installed / "runtime/sfpi").mkdir(parents=True)
    assert "SFPI" not in complaint()


def test_a_card_is_hardware(installed):
    (installed / "cards/by-id").mkdir(parents=True)
    assert "no card" in complaint()
    (installed / "cards/0").touch()
    assert _setup.probe(None).kind == "hardware"


def test_a_simulator_needs_its_two_files(installed, monkeypatch):
    monkeypatch.setenv("TT_METAL_SIMULATOR", str(installed / "libttsim.so"))
    assert "not a file" in complaint()
    (installed / "libttsim.so").touch()
    assert "soc_descriptor.yaml" in complaint()
    (installed / "soc_descriptor.yaml").touch()
    assert _setup.probe(None).kind == "simulator"


def test_a_mock_cluster_is_not_hardware(installed, monkeypatch):
    monkeypatch.setenv("TT_METAL_MOCK_CLUSTER_DESC_PATH", "cluster.yaml")
    assert _setup.probe(None).kind == "mock"


def test_a_torch_device_is_refused(installed):
    assert "takes a ttnn mesh device, not 'cpu'" in complaint("cpu")
