"""Finds out whether ttnn can run here, without importing it or opening a device."""

import importlib.util
import os
import sys
from pathlib import Path

from sampling_core import BackendUnavailable, DeviceInfo

_TTNN_VERSION = "0.81.1"
_SFPI_FROM = "https://github.com/tenstorrent/sfpi/releases"
_SIMULATOR_FROM = "https://github.com/tenstorrent/ttsim/releases"
_SYSTEM_SFPI = Path("/opt/tenstorrent/sfpi")
_CARDS = Path("/dev/tenstorrent")


def probe(device: object) -> DeviceInfo:
    # Whoever holds a mesh has imported ttnn.
    if device is not None and not (
        "ttnn" in sys.modules and isinstance(device, sys.modules["ttnn"].MeshDevice)
    ):
        raise BackendUnavailable(f"it takes a ttnn mesh device, not {device!r}")
    found = _device()
    missing = [*_missing_software(), *([found] if isinstance(found, str) else [])]
    if missing or isinstance(found, str):
        raise BackendUnavailable("; ".join(missing))
    return found


def is_simulated() -> bool:
    return bool(os.environ.get("TT_METAL_SIMULATOR"))


def set_defaults() -> None:
    """Settings that ttnn reads as it loads. A program that has loaded it already has made its own."""
    if "ttnn" not in sys.modules:
        os.environ.setdefault("LOGURU_LEVEL", "WARNING")
        os.environ.setdefault("TT_LOGGER_LEVEL", "error")
        # It would write a folder of logs into the working directory.
        os.environ.setdefault("TT_METAL_INSPECTOR", "0")
        if is_simulated():
            os.environ.setdefault("TT_METAL_DISABLE_SFPLOADMACRO", "1")


def _missing_software() -> list[str]:
    spec = importlib.util.find_spec("ttnn")
    if spec is None or not spec.submodule_search_locations:
        install = (
            f"ttnn {_TTNN_VERSION} is missing: install the extra, with pip install '.[tt]' in a checkout"
        )
        if sys.version_info[:2] in ((3, 10), (3, 12)):
            return [install]
        return [
            f"ttnn needs Python 3.10 or 3.12, not {sys.version_info.major}.{sys.version_info.minor}",
            install,
        ]
    roots = [
        spec.submodule_search_locations[0],
        *map(os.environ.get, ["TT_METAL_RUNTIME_ROOT", "TT_METAL_HOME"]),
    ]
    if not _SYSTEM_SFPI.exists() and not any(Path(root, "runtime/sfpi").exists() for root in roots if root):
        return [f"SFPI, ttnn's kernel compiler, is missing: install it in {_SYSTEM_SFPI}, from {_SFPI_FROM}"]
    return []


def _device() -> DeviceInfo | str:
    """The device, or why there is none."""
    if is_simulated():
        library = Path(os.environ["TT_METAL_SIMULATOR"])
        if not library.is_file():
            return f"TT_METAL_SIMULATOR names {library}, which is not a file"
        if not library.with_name("soc_descriptor.yaml").is_file():
            return f"the simulator needs a soc_descriptor.yaml beside {library}"
        return DeviceInfo(f"ttsim ({library})", "simulator")
    if cluster := os.environ.get("TT_METAL_MOCK_CLUSTER_DESC_PATH"):
        return DeviceInfo(f"mock cluster ({Path(cluster).stem}), which computes nothing", "mock")
    if _CARDS.is_dir() and any(entry.name.isdigit() for entry in _CARDS.iterdir()):
        return DeviceInfo("Tenstorrent card")
    return f"there is no card in {_CARDS}: to simulate one, set TT_METAL_SIMULATOR (see {_SIMULATOR_FROM})"
