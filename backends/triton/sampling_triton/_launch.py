"""The device's memory, and the launches that work on it. Nothing here waits for the device."""

import math
from contextlib import AbstractContextManager
from typing import Any

import numpy as np
import torch

from sampling_core import BackendConfig, StepPlan, StepResult

from ._kernels.finish import finish
from ._kernels.history import UPLOAD_BLOCK, append, clear_histories, scatter_words, start_bans
from ._kernels.layout import CHUNK
from ._kernels.penalties import PENALTY_CHUNKS, write_adjusted
from ._kernels.scan import PIECE, scan
from ._kernels.summaries import THREADS
from ._upload import Geometry, has_moving_bans, pack

_SCAN_CHUNKS = 128
_SCAN_WARPS = 4
# Left alone, the scan takes 128 registers, and fewer programs run at once. A limit of 80 is slower again.
_SCAN_REGISTERS = 96
_FINISH_WARPS = THREADS.value // 32


class Launcher:
    def __init__(self, config: BackendConfig, device: torch.device, nvidia_arch: int | None) -> None:
        """`nvidia_arch` is 90 for sm_90, and None for an AMD GPU or the interpreter."""
        self._config = config
        self._device = device
        # From sm_90 on, `finish` can start while `scan` still runs.
        self._overlap = nvidia_arch is not None and nvidia_arch >= 90
        self._scan_options = {} if nvidia_arch is None else {"maxnreg": _SCAN_REGISTERS}
        self._finish_options = {"launch_pdl": True} if self._overlap else {}
        self._geometry = geometry = Geometry.of(config)
        # Uploads write whatever a kernel reads, so the slots need no first value.
        self._memory = torch.empty(
            geometry.row_slots_start + config.max_rows, dtype=torch.int32, device=device
        )
        row_slots = self._memory[geometry.row_slots_start :].fill_(-1)
        self._slot_arguments = (self._memory, geometry.slot_size, geometry.pitch)
        self._state_arguments = (
            *(self._memory, row_slots, config.max_rows),
            *(geometry.slot_size, geometry.pitch, config.vocab_size),
        )
        self._declared_rows = 0

    def upload(self, plan: StepPlan) -> None:
        places, words = pack(plan, self._declared_rows, self._config, self._geometry)
        admitted = list(plan.histories)
        banning = [slot for slot, settings in plan.settings.items() if has_moving_bans(settings)]
        sizes = [len(admitted), len(banning), len(places), len(words)]
        # torch keeps a pinned buffer out of use until the stream has copied it.
        staged = torch.empty(
            sum(sizes), dtype=torch.int64, device="cpu", pin_memory=self._device.type == "cuda"
        )
        np.concatenate([admitted, banning, places, words], out=staged.numpy(), casting="unsafe")
        with self._on_device():
            sent = staged.to(self._device, non_blocking=True).split_with_sizes(sizes)
            if admitted:
                blocks = math.ceil(self._geometry.pitch * (1 + CHUNK.value) / UPLOAD_BLOCK.value)
                clear_histories[len(admitted), blocks](sent[0], *self._slot_arguments)
            scatter_words[(math.ceil(len(words) / UPLOAD_BLOCK.value),)](*sent[2:], len(words), self._memory)
            if banning:
                start_bans[(len(banning),)](sent[1], *self._slot_arguments)
        self._declared_rows = len(plan.slots)

    def adjust(self, logits: torch.Tensor, bitmask: torch.Tensor | None, adjusted: torch.Tensor) -> None:
        blocks = math.ceil(self._config.vocab_size / (PENALTY_CHUNKS.value * CHUNK.value))
        with self._on_device():
            write_adjusted[(logits.shape[0] * blocks,)](
                adjusted,
                logits,
                *logits.stride(),
                *self._grammar_arguments(bitmask),
                *self._state_arguments,
                enable_fp_fusion=False,
            )

    def draw(
        self,
        logits: torch.Tensor,
        raw: torch.Tensor | None,
        bitmask: torch.Tensor | None,
        result: StepResult[torch.Tensor],
        commit: bool,
    ) -> None:
        """Fill `result`. With `raw`, the logits are adjusted already; without, the kernels adjust them."""
        rows = logits.shape[0]
        sizes = self._config.vocab_size | logits.stride(0) | (0 if raw is None else raw.stride(0))
        inputs = (
            *(logits, *logits.stride()),
            *((None, 0, 1) if raw is None else (raw, *raw.stride())),
            *self._grammar_arguments(bitmask),
            *self._state_arguments,
            *(sizes % PIECE.value == 0, _SCAN_CHUNKS, self._overlap),
        )
        outputs = (
            *(result.tokens, result.tokens.stride(0), result.status, result.logprobs, result.ranks),
            *(result.top_ids, result.top_logprobs, self._config.max_logprobs, int(commit)),
        )
        with self._on_device():
            blocks = self._geometry.pitch // _SCAN_CHUNKS
            scan[rows, blocks](*inputs, num_warps=_SCAN_WARPS, **self._scan_options, enable_fp_fusion=False)
            finish[(rows,)](
                *outputs,
                *inputs,
                self._config.processed_logprobs,
                num_warps=_FINISH_WARPS,
                enable_fp_fusion=False,
                **self._finish_options,
            )

    def append(self, tokens: torch.Tensor, status: torch.Tensor | None, undo: bool) -> None:
        """`tokens` is `[rows, m]`."""
        with self._on_device():
            append[(tokens.shape[0],)](
                tokens,
                *tokens.stride(),
                tokens.shape[1],
                self._memory if status is None else status,
                int(status is not None),
                int(undo),
                *self._state_arguments,
            )

    def _grammar_arguments(self, bitmask: torch.Tensor | None) -> tuple[Any, ...]:
        # A stand-in pointer rather than None, so that a bitmask needs no compilation of its own.
        if bitmask is None:
            return self._memory, 0, 0, -1
        return bitmask, *bitmask.stride(), min(bitmask.shape[1], self._geometry.pitch)

    def _on_device(self) -> AbstractContextManager[Any]:
        """Triton launches on the current GPU. The interpreter would warn of overflows that are meant."""
        return torch.cuda.device(self._device) if self._device.type == "cuda" else np.errstate(all="ignore")
