"""The sampling half of TokenSpeed's executor, around its real registry and backends. It has no model.

Of `tokenspeed-kernel`, only the Triton sampling kernels are loaded, on the Triton that is installed.
"""

import atexit
import contextlib
import functools
import importlib.metadata
import shutil
import sys
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from types import SimpleNamespace
from typing import Any
from unittest import mock

import numpy as np
import torch
import triton

from . import stand_ins
from .absent_packages import mock_packages


@functools.cache
def load() -> Any:
    """Load the plugins as TokenSpeed does. Returns its own choice of a backend's name, from before that."""
    kernels = importlib.metadata.distribution("tokenspeed-kernel").locate_file(
        "tokenspeed_kernel/ops/sampling"
    )
    if not torch.cuda.is_available():
        kernels = _copy_for_the_interpreter(Path(str(kernels)))
    mock_packages(["tokenspeed_kernel", "nvtx"], but={"tokenspeed_kernel.ops.sampling.triton": kernels})
    sys.modules["tokenspeed_kernel._triton"] = stand_ins.for_tokenspeed()["tokenspeed_kernel._triton"]
    sys.modules["tokenspeed_triton"], sys.modules["tokenspeed_triton.language"] = triton, triton.language
    importlib.import_module("tokenspeed_kernel.platform").pdl_enabled = torch.cuda.is_available
    from tokenspeed.runtime import plugins
    from tokenspeed.runtime.sampling import registry

    resolve_name = registry._resolve_backend_name
    plugins.ensure_loaded()
    return resolve_name


class Runner:
    """With `stock` the backend is TokenSpeed's own of that name, and without it the plugin's."""

    def __init__(
        self, stock: str | None, device: str, vocab_size: int, max_bs: int, width: int = 1, **options: Any
    ) -> None:
        own_choice = load()
        from tokenspeed.runtime.sampling import registry

        arguments = {
            "sampling_backend": stock or "flashinfer",
            "sampling_stream": "batch",
            "logprob_order": "torch",
            "spec_reject_draft_prob_threshold": 2.0,
            "disable_sampling_tp_sync": False,
            **dict.fromkeys(
                ["enable_nan_detection", "enable_output_logprobs", "enable_speculative_sampling"], False
            ),
        }
        with _choosing(registry, own_choice if stock else registry._resolve_backend_name, device):
            self.backend = registry.create_sampling_backend(
                SimpleNamespace(**arguments | options),
                max_bs=max_bs,
                max_draft_tokens_per_req=width,
                device=device,
                max_req_pool_size=max_bs + 1,
                vocab_size=vocab_size,
            )
        self._width = width
        self.cache_lengths = torch.zeros(max_bs + 2, dtype=torch.int32, device=device)
        self.pool_indices = torch.zeros(max_bs, dtype=torch.int64, device=device)

    def prepare(self, requests: Sequence[tuple[str, int, Any]]) -> None:
        """Each request is its id, its pool index and its parameters. Later rows are padding."""
        ids, indices, params = map(list, zip(*requests, strict=True))
        self.pool_indices.zero_()[: len(indices)] = torch.tensor(indices)
        self.backend.prepare_step(ids, indices, params, self._width)

    def run(
        self, logits: torch.Tensor, candidates: torch.Tensor | None = None, tree: Any = None, **info: Any
    ) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor | None]:
        """Sample, or with `candidates` verify. Returns the tokens, the accepted lengths and the logprobs."""
        from tokenspeed.runtime.sampling.sampling_batch_info import SamplingBatchInfo

        count = len(logits if candidates is None else candidates)
        batch = SamplingBatchInfo(
            req_pool_indices=self.pool_indices[:count], valid_cache_lengths=self.cache_lengths, **info
        )
        output = SimpleNamespace(next_token_logits=logits, next_token_logprobs=None)
        if candidates is None:
            tokens, lengths = self.backend.sample(output, batch)
        else:
            tokens, lengths = self.backend.verify(output, batch, candidates, tree=tree)
        return tokens, lengths, output.next_token_logprobs


@contextlib.contextmanager
def _choosing(registry: Any, resolve_name: Any, device: str) -> Iterator[None]:
    """On a CPU, TokenSpeed's Triton backends also need an answer about a GPU's multiprocessors."""
    with contextlib.ExitStack() as stack:
        stack.enter_context(mock.patch.object(registry, "_resolve_backend_name", resolve_name))
        if device == "cpu":
            one = SimpleNamespace(multi_processor_count=1)
            stack.enter_context(mock.patch("torch.cuda.get_device_properties", return_value=one))
        yield


def _copy_for_the_interpreter(kernels: Path) -> Path:
    """The launchers refuse any tensor that is not on a GPU. In this copy they ask for the CPU instead."""
    from triton.runtime import interpreter

    # The kernels invert unsigned integers, for which the interpreter's own all-ones value overflows.
    interpreter.InterpreterBuilder.get_all_ones_value = lambda builder, kind: interpreter.TensorHandle(
        ~np.zeros(1, interpreter._get_np_dtype(kind)), kind.scalar
    )
    copy = Path(tempfile.mkdtemp())
    atexit.register(shutil.rmtree, copy)
    (copy / "triton").mkdir()
    for file in (kernels / "triton").glob("*.py"):
        (copy / "triton" / file.name).write_bytes(file.read_bytes().replace(b'!= "cuda"', b'!= "cpu"'))
    return copy
