"""The device's memory, and the launches that work on it. Nothing here waits for the device."""

import contextlib
import contextvars
import math
from collections.abc import Hashable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import numpy as np
import torch
import triton

from sampling_core import BackendConfig, StepPlan, StepResult
from sampling_core.backend import phase

from ._kernels.finish import finish
from ._kernels.history import UPLOAD_BLOCK, append, clear_histories, scatter_words, start_bans
from ._kernels.layout import BLOCK_CHUNKS, CHUNK, PIECE
from ._kernels.penalties import PENALTY_CHUNKS, write_adjusted
from ._kernels.scan import scan
from ._kernels.summaries import THREADS
from ._upload import Geometry, has_moving_bans, pack

_SCAN_WARPS = 4
_FINISH_WARPS = THREADS.value // 32
# Left alone, the rare branches decide the registers, and fewer programs run at once.
_SCAN_REGISTERS = 72
_PAIRED_REGISTERS = 128
# Two programs of `finish` that share a multiprocessor are slower than each would be on its own. With so many
# registers, none shares.
_LONE_REGISTERS = 255


class Draw(NamedTuple):
    logits: torch.Tensor
    """`[rows, width]`, or for `verify` `[rows, positions, width]`, as the bitmask is then too."""
    commit: bool
    bitmask: torch.Tensor | None = None
    raw: torch.Tensor | None = None
    """If given, the logits are adjusted already."""
    pending: torch.Tensor | None = None
    """`[rows, m]`, with as many rows as the logits. With `commit`, they are drafts."""
    scratch: torch.Tensor | None = None
    """From `Launcher.new_scratch`, if there is `pending`."""


class _Kernel:
    """Launches a kernel's binary directly once it is known: Triton's look-up would check every argument."""

    def __init__(self, function: Any, **options: Any) -> None:
        self._function, self._options = function, options | {"enable_fp_fusion": False}
        self._binaries: dict[Hashable, Any] = {}
        # Its key in Triton's disk cache depends on which kernels were keyed before it, so fix that order.
        getattr(function, "cache_key", None)

    def start_compiling(self, *arguments: Any) -> None:
        self._function.warmup(*arguments, grid=(1,), **self._options)

    def launch(self, variant: Hashable, grid: tuple[int, int, int], *arguments: Any) -> None:
        """`variant` must differ wherever Triton would compile again."""
        binary = self._binaries.get(variant)
        if binary is None:  # Always, under the interpreter.
            self._binaries[variant] = self._function[grid](*arguments, **self._options)
        else:
            binary[grid](*arguments)


class Launcher:
    def __init__(self, config: BackendConfig, device: torch.device, nvidia_arch: int | None) -> None:
        """`nvidia_arch` is 90 for sm_90, and None for an AMD GPU or the interpreter."""
        self._config = config
        self._device = device
        # From sm_90 on, a launch can start while the one before it still runs.
        self._overlap = nvidia_arch is not None and nvidia_arch >= 90

        def kernel(function: Any, warps: int, registers: int) -> _Kernel:
            options = {} if nvidia_arch is None else {"maxnreg": registers, "launch_pdl": self._overlap}
            return _Kernel(function, num_warps=warps, **options)

        self._scan = kernel(scan, _SCAN_WARPS, _SCAN_REGISTERS)
        self._paired_finish = kernel(finish, _FINISH_WARPS, _PAIRED_REGISTERS)
        self._lone_finish = kernel(finish, _FINISH_WARPS, _LONE_REGISTERS)
        on_nvidia = device.type == "cuda" and nvidia_arch is not None
        self._processors = torch.cuda.get_device_properties(device).multi_processor_count if on_nvidia else 0
        self._geometry = geometry = Geometry.of(config)
        # Uploads and scans write whatever a kernel reads, so the slots need no first value.
        words = geometry.scratch_start + config.max_requests * geometry.scratch_size
        self._memory = torch.empty(words, dtype=torch.int32, device=device)
        self._row_slots = self._memory[geometry.row_slots_start : geometry.scratch_start].fill_(-1)
        scratch = self._memory[geometry.scratch_start :]
        self._nothing_pending = (self._memory, 0, 0, 0, 1, scratch, geometry.scratch_size)
        self._position_scratch_size = geometry.scratch_size + geometry.pitch
        self._slot_arguments = (self._memory, geometry.slot_size, geometry.pitch)
        self._state_arguments = (
            *(self._memory, self._row_slots, config.max_rows),
            *(geometry.slot_size, geometry.pitch, config.vocab_size),
        )
        self._blocks = geometry.pitch // BLOCK_CHUNKS.value
        self._compiled: set[Hashable] = set()
        self._declared_rows = 0

    def idle_row(self, row: int) -> None:
        self._row_slots[row].fill_(-1)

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
        mask, mask_row_stride, _, *mask_words = self._grammar_arguments(bitmask)
        with self._on_device():
            write_adjusted[(logits.shape[0] * blocks,)](
                adjusted,
                logits,
                *logits.stride(),
                *(mask, mask_row_stride, *mask_words),
                *self._state_arguments,
                enable_fp_fusion=False,
            )

    def new_scratch(self, logits: torch.Tensor) -> torch.Tensor:
        """Room for every row and position of the logits, since a recorded call may later serve them all."""
        words = math.prod(logits.shape[:-1]) * self._position_scratch_size
        return torch.empty(words, dtype=torch.int32, device=self._device)

    def draw(self, draw: Draw, result: StepResult[torch.Tensor]) -> None:
        logits, raw, pending = draw.logits, draw.raw, draw.pending
        positions = logits.shape[1] if logits.ndim == 3 else 1
        programs = logits.shape[0] * positions
        if not programs:
            return
        row_stride, position_stride, column_stride = _strides(logits)
        raw_row_stride, _, raw_column_stride = (0, 0, 1) if raw is None else _strides(raw)
        aligned = (self._config.vocab_size | row_stride | position_stride | raw_row_stride) % PIECE.value == 0
        inputs = (
            *(logits, row_stride, position_stride, None if column_stride == 1 else column_stride),
            *(raw, raw_row_stride, None if raw_column_stride == 1 else raw_column_stride),
            *self._grammar_arguments(draw.bitmask),
            *(
                self._nothing_pending
                if pending is None
                else (
                    pending,
                    *pending.stride(),
                    pending.shape[1],
                    positions,
                    draw.scratch,
                    self._position_scratch_size,
                )
            ),
            *self._state_arguments,
            *(aligned, pending is not None, self._overlap),
        )
        tokens, lengths = result.tokens, result.status if result.lengths is None else result.lengths
        outputs = (
            *(tokens, tokens.stride(-1), result.status, lengths, result.logprobs, result.ranks),
            *(result.top_ids, result.top_logprobs, self._config.max_logprobs, int(draw.commit)),
        )
        variant = aligned, _form(logits), _form(raw), None if pending is None else pending.dtype, tokens.dtype
        to_finish = *outputs, *inputs, self._config.processed_logprobs
        with self._on_device():
            if self._processors and variant not in self._compiled:
                # In a context of its own: Triton leaves its mode on after an interrupt, and allows only one.
                contextvars.Context().run(self._compile, inputs, to_finish)
                self._compiled.add(variant)
            with phase("scan"):
                self._scan.launch(variant, (programs, self._blocks, 1), *inputs)
            finishing = self._lone_finish if programs <= self._processors else self._paired_finish
            with phase("finish"):
                finishing.launch(variant, (programs, 1, 1), *to_finish)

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

    def _compile(self, to_scan: tuple[Any, ...], to_finish: tuple[Any, ...]) -> None:
        """Side by side, and both forms of `finish`, so that no change of rows waits for the compiler."""
        with ThreadPoolExecutor() as threads, triton.AsyncCompileMode(threads):
            self._scan.start_compiling(*to_scan)
            self._lone_finish.start_compiling(*to_finish)
            self._paired_finish.start_compiling(*to_finish)

    def _grammar_arguments(self, bitmask: torch.Tensor | None) -> tuple[Any, ...]:
        # A stand-in pointer rather than None, so that a bitmask needs no compilation of its own.
        if bitmask is None:
            return self._memory, 0, 0, 0, -1
        return bitmask, *_strides(bitmask), min(bitmask.shape[-1], self._geometry.pitch)

    def _on_device(self) -> contextlib.AbstractContextManager[Any]:
        """Triton launches on the current GPU. The interpreter would warn of overflows that are meant."""
        if self._device.type != "cuda":
            return np.errstate(all="ignore")
        is_current = torch.cuda.current_device() == self._device.index
        return contextlib.nullcontext() if is_current else torch.cuda.device(self._device)


def _strides(tensor: torch.Tensor) -> tuple[int, ...]:
    """Of rows, positions and columns."""
    strides = tensor.stride()
    return strides if len(strides) == 3 else (strides[0], 0, strides[1])


def _form(logits: torch.Tensor | None) -> Hashable:
    """All that Triton tells apart in them, on any GPU. A test compares this with Triton's own key."""
    if logits is None:
        return None
    column_stride = logits.stride(-1)
    # On AMD, a kernel reaches a storage under 2 GiB through 32-bit offsets.
    is_small = logits.untyped_storage().nbytes() < 2**31
    return logits.dtype, logits.data_ptr() % 16 == 0, column_stride == 1, column_stride >= 2**31, is_small
