"""Finds out whether ttnn can run here, without importing it or opening a device."""

import importlib.util
import os
import sys
from collections.abc import Iterator
from pathlib import Path

from sampling_core.backend import BackendUnavailable, DeviceInfo

_TTNN_VERSION = "0.81.1"
_SFPI_FROM = "https://github.com/tenstorrent/sfpi/releases"
_SIMULATOR_FROM = "https://github.com/tenstorrent/ttsim/releases"
_SYSTEM_SFPI = Path("/opt/tenstorrent/sfpi")
_CARDS = Path("/dev/tenstorrent")


def probe(device: object) -> DeviceInfo:
    # A caller who holds a mesh has imported ttnn, so this check need not import it.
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


def is_mock() -> bool:
    return not is_simulated() and bool(os.environ.get("TT_METAL_MOCK_CLUSTER_DESC_PATH"))


def set_defaults() -> None:
    """Sets what ttnn reads as it loads. A program that has loaded it already keeps its own settings."""
    if "ttnn" not in sys.modules:
        os.environ.setdefault("LOGURU_LEVEL", "WARNING")
        os.environ.setdefault("TT_LOGGER_LEVEL", "error")
        os.environ.setdefault("TT_METAL_INSPECTOR", "0")
        # Otherwise ttnn would write a folder of logs into the working directory.
        cache = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
        os.environ.setdefault("TT_METAL_LOGS_PATH", os.path.join(cache, "sampling-core", "tt-logs"))
        if is_simulated():  # The simulator aborts on this instruction.
            os.environ.setdefault("TT_METAL_DISABLE_SFPLOADMACRO", "1")


def _ttnn_folder() -> str | None:
    spec = importlib.util.find_spec("ttnn")
    return spec.submodule_search_locations[0] if spec and spec.submodule_search_locations else None


def _missing_software() -> Iterator[str]:
    folder = _ttnn_folder()
    if folder is None:
        if sys.version_info[:2] not in ((3, 10), (3, 12)):
            yield f"ttnn needs Python 3.10 or 3.12, not {sys.version_info.major}.{sys.version_info.minor}"
        yield f"ttnn {_TTNN_VERSION} is missing: install the extra, with pip install '.[tt]' in a checkout"
    roots = [folder, *map(os.environ.get, ["TT_METAL_RUNTIME_ROOT", "TT_METAL_HOME"])]
    if not _SYSTEM_SFPI.exists() and not any(Path(root, "runtime/sfpi").exists() for root in roots if root):
        yield f"SFPI, ttnn's kernel compiler, is missing: install it in {_SYSTEM_SFPI}, from {_SFPI_FROM}"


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
