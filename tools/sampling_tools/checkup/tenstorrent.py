"""All that the checkup knows of Tenstorrent's cards: which there are, how to choose some, what to report."""

import contextlib
import os
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from sampling_core import BackendUnavailable, probe_backend

BACKEND = "tt"
_CHOICE = "TT_VISIBLE_DEVICES"
_SYSFS = Path("/sys")


def card_choices() -> dict[str, str]:
    """The PCI addresses of each card by its name, if there are several cards and the owner chose none."""
    try:
        if os.environ.get(_CHOICE) or probe_backend(BACKEND).kind != "hardware":
            return {}
    except BackendUnavailable:  # Opening the backend fails too, and puts the reason into the report.
        return {}
    cards: dict[str, list[str]] = {}
    for address, node in _nodes():
        # A P300 has an address for each of its two chips, and one serial number.
        cards.setdefault(_read(node / "tt_serial") or address, []).append(address)
    choices = {f"card {number}": ",".join(addresses) for number, addresses in enumerate(cards.values())}
    return choices if len(choices) > 1 else {}


@contextlib.contextmanager
def only_visible(addresses: str) -> Iterator[None]:
    """Child processes that start within this see only these cards. Without any, nothing changes."""
    if addresses:
        os.environ[_CHOICE] = addresses
    try:
        yield
    finally:
        if addresses:
            del os.environ[_CHOICE]


def host_facts() -> dict[str, Any]:
    """Serial numbers and the values of variables are left out, since they may identify the owner."""
    return {
        "driver": _read(_SYSFS / "module/tenstorrent/version"),
        "pci_devices": [
            {"type": _read(node / "tt_card_type"), "firmware": _read(node / "tt_fw_bundle_ver")}
            for _, node in _nodes()
        ],
        "variables_set": sorted(name for name in os.environ if name.startswith(("TT_", "TTNN_"))),
    }


def mesh_facts(mesh: Any) -> dict[str, Any]:
    ttnn = sys.modules["ttnn"]  # The backend has loaded it, with the settings that it needs.
    grid = mesh.compute_with_storage_grid_size()
    return {
        "architecture": mesh.arch().name,
        "cluster": ttnn.cluster.get_cluster_type().name,
        "mesh": "x".join(map(str, mesh.shape)),
        "grid": f"{grid.x}x{grid.y}",
        "fabric": ttnn.get_fabric_config().name,
    }


def _nodes() -> list[tuple[str, Path]]:
    """The driver's folder for each PCI device, with its address."""
    return sorted(((node / "device").resolve().name, node) for node in _SYSFS.glob("class/tenstorrent/*"))


def _read(path: Path) -> str | None:
    """None if an older driver lacks the file, or a stuck chip does not answer."""
    try:
        return path.read_text(errors="replace").strip()
    except OSError:
        return None
