"""The Backend interface on top of the kernels."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

from sampling_core.backend import (
    Backend,
    BackendConfig,
    Capabilities,
    Drafts,
    RowParams,
    RowSelection,
    ScoreResult,
    StepOrderError,
    StepPlan,
    StepResult,
)

from ._device import resolve_device
from ._draw import Draw
from ._launch import Launcher
from ._results import Results
from ._state import State
from ._upload import Uploader

Tensor = torch.Tensor


class TritonBackend(Backend[Tensor]):
    capabilities = Capabilities(
        capture=True,
        features=(
            *("caller_graphs", "device_rows", "positions", "device_counts", "min_tokens_yields"),
            *("verify_packed", "trees", "draft_probs", "kept", "score", "draw"),
            *("ordered_history", "thinking", "shard_summaries"),
        ),
    )

    def __new__(cls, config: BackendConfig) -> "TritonBackend":
        from ._shard_backend import ShardBackend

        return super().__new__(cls if config.shard is None else ShardBackend)

    def __init__(self, config: BackendConfig) -> None:
        super().__init__(config)
        self.device = resolve_device(config.device)
        self._on_gpu = self.device.type == "cuda"
        nvidia_arch = None
        if self._on_gpu and torch.version.hip is None:
            major, minor = torch.cuda.get_device_capability(self.device)
            nvidia_arch = 10 * major + minor
        self._state = State(config, self.device)
        self._results = Results(self.device, config.max_logprobs)
        self._slots_with_logprobs: set[int] = set()
        self._uploader = Uploader(config, self._state)
        self._launcher = self._new_launcher(nvidia_arch)

    def prepare_step(self, plan: StepPlan) -> None:
        self._refuse_while_capturing("prepare_step, or a change of rows that are given as a list,")
        sent = self._uploader.send(plan)
        self.begin_change()
        self._launcher.write_plan(sent)
        for slot, settings in plan.settings.items():
            if settings.logprobs is None:
                self._slots_with_logprobs.discard(slot)
            else:
                self._slots_with_logprobs.add(slot)

    def idle_row(self, row: int, slots: Sequence[int]) -> None:
        self._refuse_while_capturing("release")
        self.begin_change()
        self._state.row_slots[row].fill_(-1)

    def apply_penalties(self, logits: Tensor, bitmask: Tensor | None) -> Tensor:
        adjusted = self._empty(torch.float32, logits.shape[0], self.config.vocab_size)
        draw = self._draw_of(logits, bitmask)
        self._launcher.write_adjusted(draw, adjusted)
        if self.config.min_tokens_yields:
            self._launcher.write_stop_ids(draw, adjusted)
        return adjusted

    def sample(self, adjusted: Tensor, raw: Tensor | None) -> StepResult[Tensor]:
        return self._draw(self._draw_of(adjusted, None, raw=adjusted if raw is None else raw))

    def accumulate_counts(self, tokens: Tensor, status: Tensor | None = None, undo: bool = False) -> None:
        self.begin_change()
        self._launcher.append(
            tokens[:, None] if tokens.ndim == 1 else tokens, self.row_selection, status, undo
        )

    def step(self, logits: Tensor, bitmask: Tensor | None, out: Tensor | None) -> StepResult[Tensor]:
        return self._draw(self._draw_of(logits, bitmask, commit=True, out=out))

    def propose(self, logits: Tensor, pending: Tensor | None, bitmask: Tensor | None) -> StepResult[Tensor]:
        pending = None if pending is None else _for_every_row(pending, len(logits))
        return self._draw(self._draw_of(logits, bitmask, pending=pending))

    def propose_with_probs(
        self, logits: Tensor, pending: Tensor | None, bitmask: Tensor | None, probs: Tensor
    ) -> StepResult[Tensor]:
        pending = (
            self._empty(torch.int64, len(logits), 0)
            if pending is None
            else _for_every_row(pending, len(logits))
        )
        return self._draw(self._draw_of(logits, bitmask, pending=pending, probs_out=probs))

    def verify_drafts(self, logits: Tensor, drafts: Drafts, bitmask: Tensor | None) -> StepResult[Tensor]:
        tokens, max_length, offsets, parents, probs = drafts
        shape = logits.shape[0] if offsets is None else offsets.shape[0] - 1, max_length
        if parents is None:
            draw = self._draw_of(
                logits, bitmask, commit=True, pending=tokens, offsets=offsets, draft_probs=probs
            )
            return self._draw(draw, shape)
        result, draws = (
            self._new_result(shape, None, is_packed=True),
            self._new_result(logits.shape[:1], None),
        )
        self._launcher.verify_trees(self._draw_of(logits, bitmask), drafts, draws, result, self.begin_change)
        return result

    def draw(self, logits: Tensor, params: RowParams, bitmask: Tensor | None) -> StepResult[Tensor]:
        shape = logits.shape[:1]
        draw = Draw(logits, RowSelection(positions=params.positions), bitmask=bitmask, params=params)
        return self._launcher.draw(draw, shape, lambda: self._results.new(shape, None, has_logprobs=False))

    def kept(self, logits: Tensor, bitmask: Tensor | None) -> Tensor:
        kept = self._empty(torch.int32, logits.shape[0], math.ceil(self.config.vocab_size / 32))
        self._launcher.write_kept(self._draw_of(logits, bitmask), kept)
        return kept

    def score(
        self, logits: Tensor, tokens: Tensor, temperature: float | Tensor, bitmask: Tensor | None, top: int
    ) -> ScoreResult[Tensor]:
        rows = logits.shape[0]
        result = ScoreResult(
            logprobs=self._empty(torch.float32, *tokens.shape),
            ranks=self._empty(torch.int32, *tokens.shape),
            top_ids=self._empty(torch.int64, rows, top),
            top_logprobs=self._empty(torch.float32, rows, top),
            entropy=self._empty(torch.float32, rows),
            status=self._empty(torch.int32, rows),
        )
        self._launcher.score(logits, tokens, temperature, bitmask, result)
        return result

    def capture(
        self, logits: Tensor, bitmask: Tensor | None, out: Tensor | None
    ) -> Callable[[], StepResult[Tensor]]:
        self._refuse_while_capturing("capture")
        result = self._results.new(logits.shape[:-1], out, has_logprobs=True)
        launch = self._recording(self._draw_of(logits, bitmask, commit=True, out=out), result)

        def replay() -> StepResult[Tensor]:
            launch()
            return result

        return replay

    def warm_up(self, calls: Callable[[], object]) -> None:
        self._launcher.compile_admission()
        calls()
        self._launcher.wait_for_compiler()

    def close(self) -> None:
        if self._on_gpu:
            # torch may hand the memory out again at once, while another stream still runs a step on it.
            torch.cuda.synchronize(self.device)
        del self._launcher, self._uploader, self._state

    def _new_launcher(self, nvidia_arch: int | None) -> Launcher:
        return Launcher(self.config, self._state, nvidia_arch)

    def _draw_of(self, logits: Tensor, bitmask: Tensor | None, **others: Any) -> Draw:
        return Draw(logits, self.row_selection, bitmask=bitmask, **others)

    def _recording(self, draw: Draw, result: StepResult[Tensor]) -> Callable[[], object]:
        launch = functools.partial(self._launch_into, draw, result)
        # The interpreter has no graphs, so there a replay launches the kernels again.
        if not (self._on_gpu and len(draw.logits)):
            return launch
        # Compile before recording, and leave the caller's `out` alone while doing so.
        self._draw(draw._replace(commit=False, out=None if draw.out is None else torch.empty_like(draw.out)))
        graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream(self.device)  # type: ignore[no-untyped-call]
        with torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"):
            launch()

        def replay(recorded: object = launch) -> None:
            """Holding what was `recorded` keeps its buffers alive."""
            self.begin_change()
            graph.replay()

        return replay

    def _launch_into(self, draw: Draw, result: StepResult[Tensor]) -> None:
        def given_result() -> StepResult[Tensor]:
            self.begin_change()
            return result

        self._launcher.draw(draw, draw.logits.shape[:-1], given_result)

    def _draw(self, draw: Draw, shape: tuple[int, ...] = ()) -> StepResult[Tensor]:
        """By default the result has a place for each row of logits."""
        shape = shape or draw.logits.shape[:-1]

        def new_result() -> StepResult[Tensor]:
            result = self._new_result(shape, draw.out, is_packed=draw.offsets is not None)
            if draw.commit:
                self.begin_change()  # The scan changes nothing, and the finish comes next.
            return result

        return self._launcher.draw(draw, shape, new_result)

    def _new_result(
        self, shape: tuple[int, ...], out: Tensor | None, is_packed: bool = False
    ) -> StepResult[Tensor]:
        # A recording must serve later requests too, and they may ask for logprobs.
        result = self._results.new(shape, out, bool(self._slots_with_logprobs) or self._is_capturing())
        if is_packed:
            result.reached = self._results.new_reached(shape)
        return result

    def _empty(self, dtype: torch.dtype, *shape: int) -> Tensor:
        return torch.empty(shape, dtype=dtype, device=self.device)

    def _is_capturing(self) -> bool:
        return self._on_gpu and torch.cuda.is_current_stream_capturing()

    def _refuse_while_capturing(self, call: str) -> None:
        if self._is_capturing():
            raise StepOrderError(f"{call} cannot be recorded in a graph: call before or between replays")


def _for_every_row(pending: Tensor, rows: int) -> Tensor:
    """`[rows, m]`. Rows that `pending` lacks are idle now, but a recording may later serve them."""
    pending = pending[:, None] if pending.ndim == 1 else pending
    missing = rows - len(pending)
    return torch.nn.functional.pad(pending.long(), (0, 0, 0, missing), value=-1) if missing > 0 else pending
