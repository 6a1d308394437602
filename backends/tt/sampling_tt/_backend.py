"""The Backend interface on Tenstorrent chips: it checks and converts tensors, and orders the launches."""

import dataclasses
from collections.abc import Callable, Sequence

import torch

from sampling_core.backend import (
    Backend,
    BackendConfig,
    Capabilities,
    InvalidParams,
    StepOrderError,
    StepPlan,
    StepResult,
    Unsupported,
)

from ._chips import Chips, Tensor
from ._exchange import Exchange, widest_exchange
from ._launch import Draw, Launcher
from ._state import State

_LOGITS = ("logits", "adjusted", "raw")


class TTBackend(Backend[Tensor]):
    """Tiled tensors are logits, and a mesh shards them. Row-major ones are the same on every chip."""

    capabilities = Capabilities(
        capture=True, shards=True, options=("sub_core_grids", "vocab_axis"), features=("caller_graphs",)
    )

    def __init__(self, config: BackendConfig) -> None:
        super().__init__(config)
        self._chips = chips = self._open_chips()
        self._owned: list[Tensor] = []
        try:
            self._state = State(chips, config, self._owned)
            self._launcher = Launcher(chips, config, self._state)
        except BaseException:
            self.close()
            raise
        self._shard_width = self._state.geometry.shard_width
        self.device = chips.device
        if not chips.can_capture:
            self.capabilities = dataclasses.replace(self.capabilities, capture=False, features=())

    def _open_chips(self) -> Chips:
        from ._mesh import Mesh

        return Mesh(self.config.device, self.config.options)

    def prepare_step(self, plan: StepPlan) -> None:
        self._refuse_while_recording("prepare_step and release")
        self.begin_change()
        if plan.settings:
            self._launcher.store_patches(self._state.send_patches(plan))
        self._state.set_rows(plan)
        if any(settings.has_moving_bans for settings in plan.settings.values()):
            self._launcher.update_bans(len(plan.slots))

    def idle_row(self, row: int, slots: Sequence[int]) -> None:
        self._refuse_while_recording("prepare_step and release")
        self.begin_change()
        self._state.idle_row(row)

    def apply_penalties(self, logits: Tensor, bitmask: Tensor | None) -> Tensor:
        return self._launcher.adjust(logits, bitmask)

    def sample(self, adjusted: Tensor, raw: Tensor | None) -> StepResult[Tensor]:
        return self._draw(Draw(adjusted, adjust=False, raw=raw))

    def accumulate_counts(self, tokens: Tensor, status: Tensor | None = None, undo: bool = False) -> None:
        self.begin_change()
        self._launcher.append(tokens, self.describe("tokens", tokens)[0], status, undo)

    def step(self, logits: Tensor, bitmask: Tensor | None, out: Tensor | None) -> StepResult[Tensor]:
        return self._draw(Draw(logits, adjust=True, commit=True, bitmask=bitmask), out)

    def propose(self, logits: Tensor, pending: Tensor | None, bitmask: Tensor | None) -> StepResult[Tensor]:
        if pending is not None:
            self._exchange()  # If this refuses, it must do so before anything is appended.
            return super().propose(logits, pending, bitmask)
        return self._draw(Draw(logits, adjust=True, bitmask=bitmask))

    def verify(self, logits: Tensor, drafts: Tensor, bitmask: Tensor | None) -> StepResult[Tensor]:
        exchange = self._exchange()
        self.begin_change()
        return self._launcher.verify(logits, drafts, bitmask, exchange)

    def capture(
        self, logits: Tensor, bitmask: Tensor | None, out: Tensor | None
    ) -> Callable[[], StepResult[Tensor]]:
        self._refuse_while_recording("capture")
        launcher, rows = self._launcher, self._launcher.rows_of(logits)
        result, spare = launcher.new_result(rows, out), launcher.new_result(rows, None)
        draw = Draw(logits, adjust=True, commit=True, bitmask=bitmask)
        # A mesh gets a trace for each exchange, and a replay takes the smallest that serves the batch.
        exchanges = [each for each in Exchange if each <= widest_exchange(self.config)]
        if self._chips.shards == 1:
            exchanges = exchanges[-1:]
        # ttnn cannot compile while it records, so each launch runs once before, and appends nothing.
        for exchange in exchanges:
            launcher.draw(draw._replace(commit=False), spare, exchange)

        def record(exchange: Exchange) -> Callable[[], None]:
            return self._chips.record(lambda: launcher.draw(draw, result, exchange))

        traces = {exchange: record(exchange) for exchange in exchanges}

        def replay() -> StepResult[Tensor]:
            traces[max(self._state.exchange, exchanges[0])]()
            return result

        return replay

    def close(self) -> None:
        self._chips.close(self._owned)

    def from_torch(self, tensor: torch.Tensor) -> Tensor:
        tensor = tensor.detach().cpu()
        if not tensor.is_floating_point():
            return self._send_integers(tensor)
        if tensor.dtype == torch.float16:  # ttnn has no such type, and float32 holds every value.
            tensor = tensor.float()
        if tensor.dtype not in (torch.bfloat16, torch.float32) or tensor.ndim < 2:
            raise InvalidParams(
                "from_torch takes logits of two axes or more in bfloat16, float16 or float32, "
                f"got {tensor.dtype} of shape {list(tensor.shape)}"
            )
        return self._chips.send(self._split(tensor[None, None] if tensor.ndim == 2 else tensor), tiled=True)

    def to_torch(self, tensor: Tensor) -> torch.Tensor:
        parts, spec = self._chips.fetch(tensor), self._chips.spec_of("to_torch's argument", tensor)
        whole = parts[0].view(torch.int32) if spec.dtype == "uint32" else parts[0]
        if spec.tiled and len(parts) > 1:
            whole = torch.cat(parts, dim=-1)[..., : self.config.vocab_size]
        return whole.reshape(_without_leading_ones(whole.shape, is_list=spec.dtype == "uint32"))

    def describe(self, name: str, tensor: object) -> tuple[tuple[int, ...], str]:
        shape, dtype, tiled = self._chips.spec_of(name, tensor)
        if tiled != (name in _LOGITS):
            raise InvalidParams(f"{name} must be in {'row-major' if tiled else 'tile'} layout")
        if name in _LOGITS and self._chips.shards > 1:
            if shape[-1] != self._shard_width:
                raise InvalidParams(
                    f"{name} has {shape[-1]} columns on each chip, but the sampler's shard_width is "
                    f"{self._shard_width}"
                )
            shape = (*shape[:-1], self.config.vocab_size)
        # A bfloat8_b value is a bfloat16 value, and is converted on the device.
        dtype = "bfloat16" if dtype == "bfloat8_b" else dtype
        return _without_leading_ones(shape, is_list=name in ("out", "tokens", "pending")), dtype

    def copy_into(self, source: Tensor, target: Tensor) -> None:
        self._chips.overwrite(target, self._chips.fetch(source))

    def _draw(self, draw: Draw, out: Tensor | None = None) -> StepResult[Tensor]:
        exchange = self._exchange()
        result = self._launcher.new_result(self._launcher.rows_of(draw.logits), out)
        if draw.commit:
            self.begin_change()
        self._launcher.draw(draw, result, exchange)
        return result

    def _exchange(self) -> Exchange:
        if not self._chips.is_recording():
            return self._state.exchange
        if not self._chips.can_capture:
            raise Unsupported(
                "a step cannot be recorded in a trace on a mock cluster, or on a mesh whose fabric is off"
            )
        # The caller's trace must serve whatever requests come later.
        return widest_exchange(self.config)

    def _send_integers(self, tensor: torch.Tensor) -> Tensor:
        if tensor.dtype in (torch.int64, torch.uint32):
            # An id outside the vocabulary must stay outside it (7.2).
            tensor = tensor.long().clamp(-1, 2**31 - 1).int()
        if tensor.dtype != torch.int32:
            raise InvalidParams(f"from_torch takes bitmasks and ids in int32 or int64, got {tensor.dtype}")
        return self._chips.send([tensor])

    def _split(self, logits: torch.Tensor) -> list[torch.Tensor]:
        if self._chips.shards == 1:
            return [logits]
        if logits.shape[-1] < self.config.vocab_size:
            raise InvalidParams(
                f"logits has {logits.shape[-1]} columns, but vocab_size is {self.config.vocab_size}"
            )
        # This cuts off padding that no chip has room for, or adds what is missing.
        padding = self._chips.shards * self._shard_width - logits.shape[-1]
        return list(torch.split(torch.nn.functional.pad(logits, (0, padding)), self._shard_width, dim=-1))

    def _refuse_while_recording(self, call: str) -> None:
        if self._chips.is_recording():
            raise StepOrderError(f"{call} cannot be recorded in a trace: call before or between replays")


def _without_leading_ones(shape: tuple[int, ...], is_list: bool) -> tuple[int, ...]:
    """Models give four axes: `[1, 1, rows, width]`, and `[1, 1, 1, rows]` for a list of tokens."""
    if len(shape) != 4 or shape[:2] != (1, 1):
        return tuple(shape)
    return tuple(shape[3:] if is_list and shape[2] == 1 else shape[2:])
