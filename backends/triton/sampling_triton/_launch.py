"""Groups each call's arguments and launches its kernels. Nothing here waits for the device."""

import contextlib
import math
from collections.abc import Hashable
from typing import Any, NamedTuple

import numpy as np
import torch

from sampling_core.backend import BackendConfig, StepResult, phase

from ._compile import Kernel, compile_together
from ._kernels import layout
from ._kernels.append import append
from ._kernels.arguments import Bitmask, Logits, NewTokens, Outputs, Pending, Scratch, Upload
from ._kernels.finish import finish
from ._kernels.scan import scan
from ._kernels.summaries import THREADS, WARP
from ._kernels.upload import PROGRAM_WORDS, clear_histories, scatter_words, start_moving_bans
from ._kernels.write_adjusted import PROGRAM_TOKENS, write_adjusted
from ._state import State

_SCAN_WARPS = 4
_FINISH_WARPS = THREADS.value // WARP.value
# Without a limit, the rare branches decide how many registers a thread takes, and fewer programs run at once.
_SCAN_REGISTERS = 72
# `finish` is compiled twice. With 128 registers, two programs fit on a multiprocessor, but each is slower
# than it would be alone. With 255 only one fits, which is better while there is a multiprocessor for each.
_PAIRED_FINISH_REGISTERS = 128
_LONE_FINISH_REGISTERS = 255

_NO_LOGITS = Logits(start=None, row_stride=0, position_stride=0, column_stride=None)


class Draw(NamedTuple):
    """One call of `step`, `sample`, `propose` or `verify`."""

    logits: torch.Tensor
    """`[rows, width]`, or for `verify` `[rows, positions, width]`. A bitmask has the same leading axes."""
    commit: bool
    """Whether the tokens that are drawn are appended."""
    bitmask: torch.Tensor | None = None
    raw: torch.Tensor | None = None
    """The raw logits, if `logits` are adjusted already."""
    pending: torch.Tensor | None = None
    """`[rows, m]`, with as many rows as the logits. With `commit`, these tokens are drafts."""
    scratch: torch.Tensor | None = None
    """From `Launcher.new_scratch`, if there is `pending`."""


class Launcher:
    def __init__(self, config: BackendConfig, state: State, nvidia_arch: int | None) -> None:
        """`nvidia_arch` is 90 for sm_90, and None for an AMD GPU or the interpreter."""
        self._config = config
        self._device = device = state.device
        self._geometry = state.geometry
        self._slots, self._slots_scratch = state.slots, state.scratch
        self._blocks = state.geometry.chunk_count // layout.BLOCK_CHUNKS.value
        # From sm_90 on, a launch can start while the one before it still runs.
        self._overlaps = nvidia_arch is not None and nvidia_arch >= 90
        on_nvidia = device.type == "cuda" and nvidia_arch is not None
        self._processors = torch.cuda.get_device_properties(device).multi_processor_count if on_nvidia else 0

        def step_kernel(function: Any, warps: int, registers: int) -> Kernel:
            options = {} if nvidia_arch is None else {"maxnreg": registers, "launch_pdl": self._overlaps}
            return Kernel(function, num_warps=warps, **options)

        self._scan = step_kernel(scan, _SCAN_WARPS, _SCAN_REGISTERS)
        self._paired_finish = step_kernel(finish, _FINISH_WARPS, _PAIRED_FINISH_REGISTERS)
        self._lone_finish = step_kernel(finish, _FINISH_WARPS, _LONE_FINISH_REGISTERS)
        self._write_adjusted = Kernel(write_adjusted)
        self._append = Kernel(append)
        self._clear_histories = Kernel(clear_histories)
        self._scatter_words = Kernel(scatter_words)
        self._start_moving_bans = Kernel(start_moving_bans)

        # An int32 pointer that is never read stands in for a tensor that a call lacks.
        self._unread = unread = state.slots.start
        self._no_bitmask = Bitmask(unread, row_stride=0, position_stride=0, word_stride=0, word_count=-1)
        self._nothing_pending = Pending(unread, row_stride=0, token_stride=0, token_count=0, positions=1)

    def write_upload(self, upload: Upload) -> None:
        arguments = upload, self._slots
        with self._on_device():
            if admitted := upload.admitted.shape[0]:
                words = self._geometry.chunk_count * (1 + layout.CHUNK.value)
                grid = admitted, math.ceil(words / PROGRAM_WORDS.value), 1
                self._clear_histories.launch((), grid, arguments)
            grid = math.ceil(upload.word_count / PROGRAM_WORDS.value), 1, 1
            self._scatter_words.launch((), grid, arguments)
            if with_moving_bans := upload.with_moving_bans.shape[0]:
                self._start_moving_bans.launch((), (with_moving_bans, 1, 1), arguments)

    def write_adjusted(
        self, logits: torch.Tensor, bitmask: torch.Tensor | None, adjusted: torch.Tensor
    ) -> None:
        source, target = _group_logits(logits), _group_logits(adjusted)
        aligned = self._is_aligned(source, target)
        words, pending = self._group_bitmask(bitmask), self._nothing_pending
        arguments = target, source, words, pending, self._slots_scratch, self._slots, aligned
        grid = logits.shape[0] * math.ceil(self._config.vocab_size / PROGRAM_TOKENS.value), 1, 1
        with self._on_device():
            self._write_adjusted.launch((aligned, _variant_of(source), _variant_of(target)), grid, arguments)

    def append(self, tokens: torch.Tensor, status: torch.Tensor | None, undo: bool) -> None:
        """`tokens` is `[rows, m]`."""
        new_tokens = NewTokens(
            start=tokens,
            row_stride=tokens.stride(0),
            token_stride=tokens.stride(1),
            token_count=tokens.shape[1],
            statuses=self._unread if status is None else status,
            has_statuses=int(status is not None),
            undo=int(undo),
        )
        variant = tokens.dtype, new_tokens.statuses.dtype
        with self._on_device():
            self._append.launch(variant, (tokens.shape[0], 1, 1), (new_tokens, self._slots))

    def draw(self, draw: Draw, result: StepResult[torch.Tensor]) -> None:
        """Launch `scan` and `finish`, which fill `result`."""
        shape = draw.logits.shape
        positions = shape[1] if len(shape) == 3 else 1
        programs = shape[0] * positions
        if not programs:
            return
        logits = _group_logits(draw.logits)
        raw = _NO_LOGITS if draw.raw is None else _group_logits(draw.raw)
        bitmask = self._group_bitmask(draw.bitmask)
        pending, scratch, speculates = self._nothing_pending, self._slots_scratch, False
        if draw.pending is not None:
            pending, speculates = _group_pending(draw.pending, positions), True
            scratch = Scratch(draw.scratch, size=self._geometry.position_scratch_size)
        aligned = self._is_aligned(logits, raw)
        to_scan = logits, raw, bitmask, pending, scratch, self._slots, aligned, speculates, self._overlaps
        to_finish = self._group_outputs(result, draw.commit), *to_scan, self._config.processed_logprobs
        token_types = pending.start.dtype, result.tokens.dtype
        variant = aligned, speculates, _variant_of(logits), _variant_of(raw), token_types
        finisher = self._lone_finish if programs <= self._processors else self._paired_finish
        with self._on_device():
            if self._processors and self._scan.needs_compiling(variant):
                # Both forms of `finish` are compiled now, so that no change of rows waits for the compiler.
                finishers = (self._lone_finish, to_finish), (self._paired_finish, to_finish)
                compile_together(variant, [(self._scan, to_scan), *finishers])
            with phase("scan"):
                self._scan.launch(variant, (programs, self._blocks, 1), to_scan)
            with phase("finish"):
                finisher.launch(variant, (programs, 1, 1), to_finish)

    def new_scratch(self, logits: torch.Tensor) -> torch.Tensor:
        """Room for every row and position of the logits, since a recorded call may later serve them all."""
        words = math.prod(logits.shape[:-1]) * self._geometry.position_scratch_size
        return torch.empty(words, dtype=torch.int32, device=self._device)

    def _group_bitmask(self, bitmask: torch.Tensor | None) -> Bitmask:
        if bitmask is None:
            return self._no_bitmask
        row_stride, position_stride, word_stride = _strides(bitmask)
        word_count = min(bitmask.shape[-1], self._geometry.chunk_count)
        return Bitmask(bitmask, row_stride, position_stride, word_stride, word_count)

    def _group_outputs(self, result: StepResult[torch.Tensor], commit: bool) -> Outputs:
        return Outputs(
            tokens=result.tokens,
            token_stride=result.tokens.stride()[-1],
            statuses=result.status,
            lengths=result.status if result.lengths is None else result.lengths,
            logprobs=result.logprobs,
            ranks=result.ranks,
            top_ids=result.top_ids,
            top_logprobs=result.top_logprobs,
            max_logprobs=self._config.max_logprobs,
            commit=int(commit),
        )

    def _is_aligned(self, logits: Logits, other: Logits) -> bool:
        """The kernels' ALIGNED: whether every row of both tensors is made of whole pieces."""
        sizes: int = self._config.vocab_size | logits.row_stride | logits.position_stride
        sizes |= other.row_stride | other.position_stride
        return not sizes % layout.PIECE.value

    def _on_device(self) -> contextlib.AbstractContextManager[Any]:
        """Triton launches on the current GPU. The interpreter would warn of overflows that are meant."""
        if self._device.type != "cuda":
            return np.errstate(all="ignore")
        is_current = torch.cuda.current_device() == self._device.index
        return contextlib.nullcontext() if is_current else torch.cuda.device(self._device)


def _strides(tensor: torch.Tensor) -> tuple[int, ...]:
    """The strides of rows, positions and columns, also for a tensor that has no axis of positions."""
    strides = tensor.stride()
    return strides if len(strides) == 3 else (strides[0], 0, strides[1])


def _group_logits(logits: torch.Tensor) -> Logits:
    row_stride, position_stride, column_stride = _strides(logits)
    return Logits(logits, row_stride, position_stride, None if column_stride == 1 else column_stride)


def _group_pending(tokens: torch.Tensor, positions: int) -> Pending:
    row_stride, token_stride = tokens.stride()
    return Pending(tokens, row_stride, token_stride, token_count=tokens.shape[1], positions=positions)


def _variant_of(logits: Logits) -> Hashable:
    """All that a kernel's signature says about these logits."""
    if logits.start is None:
        return None
    return logits.start.dtype, logits.start.data_ptr() % 16 == 0, logits.column_stride is None
