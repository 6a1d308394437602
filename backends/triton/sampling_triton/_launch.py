"""Launches each call's kernels. Nothing here waits for the device."""

import math
from collections.abc import Callable, Hashable
from typing import Any

import numpy as np
import torch
import triton

from sampling_core.backend import BackendConfig, Drafts, RowSelection, ScoreResult, StepResult, phase

from ._compile import Arguments, Kernel
from ._draw import Draw, arguments_of
from ._groups import Groups, group_logits, variant_of
from ._kernels import layout
from ._kernels.append import append
from ._kernels.arguments import Outputs, Upload
from ._kernels.finish import finish
from ._kernels.follow import follow
from ._kernels.keep import keep
from ._kernels.scan import scan
from ._kernels.score import finish_scored, scan_scored
from ._kernels.summaries import THREADS
from ._kernels.upload import start_moving_bans, write_plan
from ._kernels.warps import WARP
from ._kernels.write_adjusted import PROGRAM_TOKENS, write_adjusted, write_from_history, write_stop_ids
from ._kernels.write_probs import write_probs
from ._state import State
from ._upload import SentPlan

Tensor = torch.Tensor
NewResult = Callable[[], StepResult[Tensor]]

_SCAN_WARPS = 4
_FINISH_WARPS = THREADS.value // WARP.value
# Without a limit, the rare branches decide how many registers a thread takes, and fewer programs run at once.
_SCAN_REGISTERS = 72
_SCORED_FINISH_REGISTERS = 64
# `finish` is compiled in two forms. With 128 registers, two programs fit on a multiprocessor, but each is
# slower than alone. With 255 only one fits, which is better while there is a multiprocessor for each.
_PAIRED_FINISH_REGISTERS = 128
_LONE_FINISH_REGISTERS = 255
# Each entry of a plan has a program for every this many tokens of the vocabulary.
_PLAN_SHARE = 16_384


class Launcher:
    def __init__(self, config: BackendConfig, state: State, nvidia_arch: int | None) -> None:
        """`nvidia_arch` is 90 for sm_90, and None for an AMD GPU or the interpreter."""
        self._config, self._state, self._slots = config, state, state.slots
        self._groups = Groups(config, state)
        self._device = device = state.device
        self._on_device = _OnDevice(device.index) if device.type == "cuda" else _InInterpreter()
        self._blocks = state.geometry.chunk_count // layout.BLOCK_CHUNKS.value
        self._row_shares = math.ceil(config.vocab_size / PROGRAM_TOKENS.value)
        self._plan_shares = math.ceil(config.vocab_size / _PLAN_SHARE)
        # From sm_90 on, a launch can start while the one before it still runs.
        self._overlaps = nvidia_arch is not None and nvidia_arch >= 90
        on_nvidia = device.type == "cuda" and nvidia_arch is not None
        self._processors = torch.cuda.get_device_properties(device).multi_processor_count if on_nvidia else 0

        self._compiled_ahead: set[Kernel] = set()
        self._is_nvidia = nvidia_arch is not None
        self._scan = self._row_kernel(scan, _SCAN_WARPS, _SCAN_REGISTERS)
        self._finish = self._forms_of(finish)
        self._finish_constants = config.processed_logprobs, config.min_tokens_yields
        self._keep = self._row_kernel(keep)
        self._scan_scored = self._row_kernel(scan_scored, _SCAN_WARPS, _SCAN_REGISTERS)
        self._finish_scored = self._row_kernel(finish_scored, registers=_SCORED_FINISH_REGISTERS)
        self._follow = self._row_kernel(follow, 1, _LONE_FINISH_REGISTERS)
        self._write_probs = Kernel(write_probs)
        self._write_from_history = Kernel(write_from_history, num_warps=_SCAN_WARPS)
        self._write_adjusted = Kernel(write_adjusted)
        self._write_stop_ids = Kernel(write_stop_ids)
        self._append = Kernel(append)
        self._write_plan = Kernel(write_plan)
        self._start_moving_bans = Kernel(start_moving_bans)

    def _row_kernel(
        self,
        function: Any,
        warps: int = _FINISH_WARPS,
        registers: int = _PAIRED_FINISH_REGISTERS,
        overlaps: bool = True,
    ) -> Kernel:
        options = {"maxnreg": registers, "launch_pdl": overlaps and self._overlaps} if self._is_nvidia else {}
        return Kernel(function, num_warps=warps, **options)

    def _forms_of(self, function: Any) -> list[Kernel]:
        """The paired form, and where there is one the lone form."""
        registers = [_PAIRED_FINISH_REGISTERS, _LONE_FINISH_REGISTERS][: 2 if self._processors else 1]
        return [self._row_kernel(function, registers=each) for each in registers]

    def _form_for(self, forms: list[Kernel], programs: int) -> Kernel:
        return forms[-1 if programs <= self._processors else 0]

    def write_plan(self, plan: SentPlan) -> None:
        arguments = plan.upload, self._slots
        with self._on_device as stream:
            if plan.entry_count:
                self._write_plan.launch((), (plan.entry_count, self._plan_shares, 1), stream, arguments)
            if plan.slots_with_moving_bans:
                self._start_moving_bans.launch((), (plan.slots_with_moving_bans, 1, 1), stream, arguments)

    def compile_admission(self) -> None:
        """A grid without programs runs nothing."""
        arguments = Upload(self._slots.start, 0, 0, 0, 0, 0), self._slots
        with self._on_device as stream:
            for kernel in (self._write_plan, self._start_moving_bans):
                kernel.launch((), (0, 1, 1), stream, arguments)

    def write_adjusted(self, draw: Draw, adjusted: Tensor) -> None:
        """All of section 2 but 2.9."""
        (variant, arguments), row_count = self._adjusted_arguments(draw, adjusted), adjusted.shape[0]
        with self._on_device as stream:
            self._write_from_history.launch(variant, (row_count, 1, 1), stream, arguments)
            self._write_adjusted.launch(variant, (row_count * self._row_shares, 1, 1), stream, arguments)

    def write_stop_ids(self, draw: Draw, adjusted: Tensor) -> None:
        """Clause 2.9, after `write_adjusted`."""
        variant, arguments = self._adjusted_arguments(draw, adjusted)
        with self._on_device as stream:
            self._write_stop_ids.launch(variant, (adjusted.shape[0], 1, 1), stream, arguments)

    def _adjusted_arguments(self, draw: Draw, adjusted: Tensor) -> tuple[Hashable, Arguments]:
        groups, rows = self._groups, self._groups.rows(draw.selection)
        source, target = group_logits(draw.logits, draw.tokens), group_logits(adjusted, draw.tokens)
        aligned = groups.are_aligned(source, target)
        bitmask, pending = groups.bitmask(draw.bitmask), groups.nothing_pending
        scratch = self._state.scratch_for(min(adjusted.shape[0], rows.row_count))
        arguments = target, source, bitmask, pending, scratch, rows, self._slots, aligned
        return (aligned, variant_of(source), variant_of(target)), arguments

    def append(self, tokens: Tensor, selection: RowSelection, status: Tensor | None, undo: bool) -> None:
        """`tokens` is `[rows, m]`."""
        new_tokens = self._groups.new_tokens(tokens, status, undo)
        variant = tokens.dtype, torch.int32 if status is None else status.dtype
        arguments = new_tokens, self._groups.rows(selection), self._slots
        with self._on_device as stream:
            self._append.launch(variant, (tokens.shape[0], 1, 1), stream, arguments)

    def draw(self, draw: Draw, shape: tuple[int, ...], new_result: NewResult) -> StepResult[Tensor]:
        """Launch `scan` and `finish`, which fill a result of this shape.

        The scan needs no result, so the host allocates it while the GPU is already scanning.
        """
        positions = shape[1] if len(shape) == 2 else 1
        if not (programs := shape[0] * positions):
            return new_result()
        variant, common, optional = arguments_of(
            draw, shape[0], positions, self._groups, self._state, self._overlaps
        )
        to_scan, outputs_of = common + optional, self._groups.outputs
        finisher = self._form_for(self._finish, programs)
        with self._on_device as stream:
            if finisher.needs_compiling(variant):
                self._compile_draw(variant, finisher, to_scan, outputs_of(new_result(), draw.commit))
            with phase("scan"):
                self._scan.launch(variant, (programs, self._blocks, 1), stream, to_scan)
            result = new_result()
            to_finish = outputs_of(result, draw.commit), *to_scan, *self._finish_constants
            with phase("finish"):
                finisher.launch(variant, (programs, 1, 1), stream, to_finish)
            if draw.probs_out is not None:
                to_write = group_logits(draw.probs_out), *common
                self._write_probs.launch(variant, (programs, self._row_shares, 1), stream, to_write)
        return result

    def _compile_draw(
        self, variant: Hashable, finisher: Kernel, to_scan: Arguments, outputs: Outputs
    ) -> None:
        to_finish = outputs, *to_scan, *self._finish_constants
        needed = [(finisher, to_finish), (self._scan, to_scan)]
        self._compile_ahead(variant, [*needed, *((each, to_finish) for each in self._finish)])

    def _compile_ahead(self, variant: Hashable, launches: list[tuple[Kernel, Arguments]]) -> None:
        """Compile a call's kernels side by side, and behind them those that other rows or requests need."""
        for kernel, arguments in launches:
            kernel.start_compiling(variant, arguments)
            self._compiled_ahead.add(kernel)

    def wait_for_compiler(self) -> None:
        for kernel in self._compiled_ahead:
            kernel.wait_for_compiler()

    def verify_trees(
        self,
        draw: Draw,
        drafts: Drafts,
        draws: StepResult[Tensor],
        result: StepResult[Tensor],
        before_appending: Callable[[], None] = lambda: None,
    ) -> None:
        """Draw at every row of logits into `draws`, and then follow each request's run into `result`."""
        if not (requests := result.tokens.shape[0]):
            return
        groups = self._groups
        trees = groups.trees(drafts.tokens, drafts.parents, drafts.offsets, drafts.max_length)
        paths = torch.empty((len(draw.logits), drafts.max_length), dtype=torch.int32, device=self._device)
        self.draw(draw._replace(pending=paths, trees=trees), draws.tokens.shape, lambda: draws)
        outputs = groups.outputs(result, commit=True), groups.outputs(draws, commit=False)
        arguments = *outputs, trees, groups.rows(draw.selection), self._slots, self._overlaps
        before_appending()
        with self._on_device as stream, phase("follow"):
            self._follow.launch((), (requests, 1, 1), stream, arguments)

    def write_kept(self, draw: Draw, kept: Tensor) -> None:
        if row_count := kept.shape[0]:
            variant, common, optional = arguments_of(
                draw, row_count, 1, self._groups, self._state, self._overlaps
            )
            to_keep = self._groups.bitmask(kept), *common, self._config.min_tokens_yields
            with self._on_device as stream:
                self._scan.launch(variant, (row_count, self._blocks, 1), stream, common + optional)
                self._keep.launch(variant, (row_count, 1, 1), stream, to_keep)

    def score(
        self,
        logits: Tensor,
        tokens: Tensor,
        temperature: float | Tensor,
        bitmask: Tensor | None,
        result: ScoreResult[Tensor],
    ) -> None:
        if not (row_count := logits.shape[0]):
            return
        variant, to_scan = self._score_arguments(logits, None, tokens, temperature, bitmask)
        to_scan += (self._overlaps,)
        with self._on_device as stream:
            self._scan_scored.launch(variant, (row_count, self._blocks, 1), stream, to_scan)
            self._finish_scored.launch(
                variant, (row_count, 1, 1), stream, (self._groups.scores(result), *to_scan)
            )

    def _score_arguments(
        self,
        logits: Tensor,
        held: range | None,
        tokens: Tensor,
        temperature: float | Tensor,
        bitmask: Tensor | None,
    ) -> tuple[Hashable, Arguments]:
        """The variant, and what `scan_scored` takes. `held` are the tokens of a shard's columns."""
        groups, source, row_count = self._groups, group_logits(logits, held), logits.shape[0]
        shape = row_count, math.prod(tokens.shape[1:]), self._blocks if held is None else 1
        scored = groups.scored(
            tokens, temperature, torch.empty(shape, dtype=torch.int32, device=self._device)
        )
        aligned, scratch = groups.are_aligned(source), self._state.scratch_for(row_count)
        return (aligned, variant_of(source)), (
            source,
            groups.bitmask(bitmask),
            scored,
            scratch,
            self._slots,
            aligned,
        )


class _OnDevice:
    """Makes a GPU the current one, since Triton launches there, and gives its current stream."""

    def __init__(self, gpu: int) -> None:
        self._gpu = self._before = gpu
        self._stream_of = triton.runtime.driver.active.get_current_stream

    def __enter__(self) -> int:
        self._before = torch.cuda.current_device()
        if self._before != self._gpu:
            torch.cuda.set_device(self._gpu)
        stream: int = self._stream_of(self._gpu)
        return stream

    def __exit__(self, *exception: object) -> None:
        if self._before != self._gpu:
            torch.cuda.set_device(self._before)


class _InInterpreter:
    """The interpreter has no streams, and would warn of overflows that are meant."""

    def __enter__(self) -> int:
        self._before = np.seterr(all="ignore")
        return 0

    def __exit__(self, *exception: object) -> None:
        np.seterr(**self._before)
