"""Fetches the peers' wheels, and unpacks the files that sampling needs."""

import fnmatch
import subprocess
import sys
import zipfile
from pathlib import Path

VERSIONS = {
    "flashinfer-python": "0.7.8",
    "tokenspeed-kernel": "0.1.4",
    "vllm": "0.35.0",
    "apache-tvm-ffi": "0.1.16",
}
_MEMBERS = [
    "_flashinfer_filelock.py",
    *(f"flashinfer/{folder}/*" for folder in ("jit", "trace", "data/include", "data/spdlog", "data/cccl")),
    "flashinfer/data/cutlass/include/*",
    "flashinfer/data/csrc/cake_sampling/*",
    "tokenspeed_kernel/ops/sampling/triton/*",
    "vllm/v1/sample/ops/topk_topp_triton.py",
    "vllm/v1/worker/gpu/sample/*",
    "tvm_ffi/*",
    "apache_tvm_ffi*",
]
_WITHOUT_SUBFOLDERS = ["flashinfer", "flashinfer/data/csrc"]
# These import every kernel of their package, and all that those need.
_EMPTIED = ["flashinfer", "flashinfer/jit", "tokenspeed_kernel/ops/sampling/triton"]


def unpack(wheels: Path, site: Path) -> None:
    wanted = [f"{name}=={version}" for name, version in VERSIONS.items()]
    download = ["download", "--no-deps", "--only-binary=:all:", "--dest", str(wheels), *wanted]
    subprocess.run([sys.executable, "-m", "pip", *download], check=True)
    for wheel in wheels.glob("*.whl"):
        with zipfile.ZipFile(wheel) as archive:
            archive.extractall(site, filter(_is_needed, archive.namelist()))
    for package in _EMPTIED:
        (site / package / "__init__.py").write_text("")


def _is_needed(member: str) -> bool:
    in_folder = member.rpartition("/")[0] in _WITHOUT_SUBFOLDERS
    return in_folder or any(fnmatch.fnmatch(member, pattern) for pattern in _MEMBERS)
