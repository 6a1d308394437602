"""Imports the peers from the folder that prepare_peers.py has filled.

Each is imported when it is first used, so that one which cannot be loaded does not stop the others.
"""

import functools
import importlib
import sys
import types
from pathlib import Path
from typing import Any

import torch

from . import stand_ins


class _RadixTopKAlone:
    """FlashInfer asks its top-k library for operations that were cut from it, and then calls none of them."""

    def __init__(self, library: Any) -> None:
        self.radix_topk = library.radix_topk

    def __getattr__(self, name: str) -> None:
        return None


def load(folder: Path, device: torch.device) -> None:
    sys.path.insert(0, str(folder / "site"))
    sys.modules.update(stand_ins.for_vllm(device) | stand_ins.for_tokenspeed())


def vllm(module: str) -> Any:
    return importlib.import_module(f"vllm.v1.{module}")


def tokenspeed(module: str) -> Any:
    return importlib.import_module(f"tokenspeed_kernel.ops.sampling.triton.{module}")


def flashinfer(module: str) -> Any:
    _use_compiled_libraries()
    return importlib.import_module(f"flashinfer.{module}")


@functools.cache
def _use_compiled_libraries() -> None:
    import tvm_ffi
    from flashinfer import cake_sampling, sampling, topk

    libraries = Path(sampling.__file__).parents[2] / "libraries"

    @functools.cache
    def library(name: str) -> Any:
        return tvm_ffi.load_module(str(libraries / f"{name}.so"))

    sampling.gen_sampling_module = lambda: types.SimpleNamespace(build_and_load=lambda: library("sampling"))
    topk.gen_topk_module = lambda: types.SimpleNamespace(
        build_and_load=lambda: _RadixTopKAlone(library("topk"))
    )
    cake_sampling.load_cake_sampling_module = lambda: library("cake")
