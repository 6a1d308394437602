"""Makes the peers importable from the folder that prepare_peers.py has filled."""

import functools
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


def load(folder: Path) -> None:
    sys.path.insert(0, str(folder / "site"))
    sys.modules.update(stand_ins.for_vllm(torch.device("cuda")) | stand_ins.for_tokenspeed())
    import tvm_ffi
    from flashinfer import cake_sampling, sampling, topk

    @functools.cache
    def library(name: str) -> Any:
        return tvm_ffi.load_module(str(folder / "libraries" / f"{name}.so"))

    sampling.gen_sampling_module = lambda: types.SimpleNamespace(build_and_load=lambda: library("sampling"))
    topk.gen_topk_module = lambda: types.SimpleNamespace(
        build_and_load=lambda: _RadixTopKAlone(library("topk"))
    )
    cake_sampling.load_cake_sampling_module = lambda: library("cake")
